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
    """A report on logged data. Make one with `analyze`, and print it. `Findings` describes its attributes."""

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
