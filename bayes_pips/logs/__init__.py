"""From a log to a report: a recommendation, the claims that it bears, and checks of the model."""
