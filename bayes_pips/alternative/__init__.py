"""The error event, its probability, draws given it, and the optimal rate."""
