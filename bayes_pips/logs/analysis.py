"""From a log's statistics to a policy, how sure to be of it, and what to try next."""

import warnings
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bayes_pips.checks import number, whole_number
from bayes_pips.inference.priors import Prior
from bayes_pips.io import text
from bayes_pips.io.files import FilePath
from bayes_pips.io.labels import listing, match_labels
from bayes_pips.io.policies import spelled_out, state_index
from bayes_pips.logs import report
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.logs.questions import Questions
from bayes_pips.logs.rendering import as_html, as_text
from bayes_pips.logs.report_data import as_data
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory
from bayes_pips.precision import in_float64
from bayes_pips.progress import counting_steps

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Analysis(Questions):
    """A report on logged data. Make one with `analyze`, and print it. `Findings` describes its attributes.

    `table` has each decision with its visits, its `basis`, its chances of being reached and of being best, and whether
    it `departs` from the log's `usual_action`. `error_probability` is the chance of losing more than `epsilon`, and
    `error_probability_among_tried` leaves out untried actions. `next_episodes` are the cells whose data would settle
    most doubt, and `exploration` goes there. `episodes_needed` such episodes bring that chance to `delta` if each lead
    is at its lower quartile, and `episodes_if_tied` if the close calls are ties.

    An exported CSV or TSV puts an apostrophe before text that a spreadsheet would run. A binned `age` gets the columns
    `age_from` and `age_below`, and a name that is taken gets "logged" in front.
    """

    assumptions = report.ASSUMPTIONS

    def action(self, stage: Any = None, state: Any = None) -> Hashable:
        """The label of the recommended action, for a stage counted from 0 and a state's label or measurements.

        Without a horizon, give the state alone.
        """
        if self._log.objective.infinite:
            stage, state = 0, stage if state is None else state
        labels = self.statistics.problem.labels
        if whole_number("stage", stage, 0) >= len(self._policy):
            raise ValueError(f"Stages run from 0 to {len(self._policy) - 1}, so there is no stage {stage}.")
        return labels.actions[self._policy[stage, state_index(self.statistics, state, stage)]]

    def policy_for(self, mdp: MDP) -> np.ndarray:
        """The policy in an MDP's indices, matched by label. A state that the log lacks takes its first action."""
        own = self.statistics.problem.labels
        if mdp.horizon != (horizon := None if self._log.objective.infinite else len(self.policy)):
            raise ValueError(f"The MDP's horizon is {mdp.horizon}, and the policy's is {horizon}.")
        states = match_labels(list(map(str, own.states)), mdp.labels.states)[0]
        actions = match_labels(list(map(str, own.actions)), mdp.labels.actions)[0]
        used = np.flatnonzero(self.statistics.visits.any((0, 2)))
        strangers = [own.states[at] for at in used if states[at] < 0] + [
            own.actions[at] for at in np.flatnonzero(actions < 0)
        ]
        if strangers:
            raise ValueError(f"The log has the labels {listing(strangers)}, which the MDP lacks.")
        policy = mdp.available.argmax(-1)
        policy[..., states[states >= 0]] = actions[self.policy[..., states >= 0]]
        return policy

    def export(self, path: FilePath) -> None:
        """Write `table` as .csv, .tsv, .json or .parquet, with the parts and bins of its states."""
        text.export(spelled_out(self.table, self.statistics), path)

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain data."""
        return as_data(self)

    def plot(self, axes: "Sequence[Axes] | None" = None) -> "list[Axes]":
        """The values, the policy, and where to spend the next episodes."""
        from bayes_pips.logs.analysis_plots import plot_analysis

        return plot_analysis(self, axes)

    def __repr__(self) -> str:
        return as_text(report.sections(self))

    def _repr_html_(self) -> str:
        return as_html(report.sections(self))


@in_float64
def analyze(
    statistics: Statistics,
    *,
    prior: Prior | None = None,
    epsilon: float | None = None,
    delta: float = 0.05,
    shared_stages: bool | None = None,
    only_tried: bool = False,
    reward_std: float | None = None,
    enforce_checks: bool = True,
    draws: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Analysis:
    """Recommend a policy from logged episodes, and say how sure to be of it.

    Args:
        statistics: From `read_episodes`, or any other `Statistics`.
        prior: A NumPyro model, as for `posterior`. By default the package's model for logs.
        epsilon: The loss in value that still counts as correct. By default a twentieth of the returns' scale.
        delta: The error probability that `episodes_needed` aims at.
        shared_stages: Whether stages share their parameters. By default the evidence decides.
        only_tried: Take an action that was never tried in a state as unavailable there, rather than as unknown.
        reward_std: The rewards' standard deviation. By default the log shows it.
        enforce_checks: Whether a failed check withholds the intervals and chances that rest on it.
        draws: The number of posterior draws. By default from 200 to 2,000, fewer for a larger problem.

    Note:
        **The default ε** is a twentieth of the smaller of two scales, rounded to 1, 2 or 5: the absolute rewards that
        the policy collects, and the lead of the best policy over the worst.

        **The model.** A step has four parts: whether it ends the episode, where it leads if not, and its reward in
        either case. Each has a hierarchical Dirichlet prior, sampled by Gibbs. An action's distribution is centred on
        its state's, and that on the log's. Each level's spread is integrated over, and one node in ten may stand far
        from its siblings. Stages are shared only at odds of 5 to 1. Rewards are split between their least, their
        greatest and a usual value, so 0/1 and rare rewards are counts. The tried actions share one imagined reward at
        each bound (Riou and Honda, 2020). An untried action's mean is uniform over the range, which is doubled upwards
        if it is undeclared and the best reward is above 1 or a sure 1.

        **The recommendation** is the tried action whose lead over the logged behaviour has the highest 10% quantile. An
        action is left out of a stage that never has it, though its overall share predicts ten.

        **The claims.** The recommendation's interval holds both the posterior's and the held-out one. `value` is its
        value in the posterior mean MDP, lowered halfway to the held-out estimate if that is less. `beats_behaviour` is
        the smaller of the two chances. The interval for V* adds the median loss, and reaches at least the posterior's
        quantile. Another policy's value is the doubly robust estimate, in an interval that also holds the posterior's.

        **The checks** fail if the mean return of the log and the model differ by 3 standard errors, or if the previous
        step predicts the next state or reward by 4.5 standard errors against shuffling. Without a horizon the mean
        return cannot be checked.
    """
    epsilon = None if epsilon is None else number("epsilon", epsilon)
    if not 0.01 <= number("delta", delta) <= 0.5:
        raise ValueError(f"delta must be from 0.01 to 0.5, not {delta}. A Study can certify a smaller one.")
    reward_std = None if reward_std is None else number("reward_std", reward_std, positive=True)
    draws, seed = None if draws is None else whole_number("draws", draws, 100), whole_number("seed", seed, 0)
    if isinstance(statistics, Statistics):
        size = "{:,} stages, {:,} states and {:,} actions".format(*statistics.problem.available.shape)
        require_memory(400.0 * statistics.problem.available.size, f"Analysing {size}", "Merge states or actions.")
    with counting_steps("Analysing", progress):
        log = FittedLog(statistics, prior, shared_stages, reward_std, only_tried, seed)
        analysis = Analysis(log, epsilon, delta, draws, enforce_checks)
    if analysis.withheld:
        failed = " ".join(check.statement for check in analysis.checks if check.passed is False)
        warnings.warn(f"{failed} {report.WITHHELD}", stacklevel=3)
    return analysis
