"""From a log's statistics to a policy, how sure to be of it, and what to try next."""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_pips.checks import number, whole_number
from bayes_pips.diagnostics.logs import analysis_plots, decisions, report
from bayes_pips.diagnostics.logs.decisions import Experience
from bayes_pips.diagnostics.logs.findings import Findings, share_above
from bayes_pips.diagnostics.logs.forecast import episodes_if_tied, episodes_needed, plan_exploration
from bayes_pips.diagnostics.logs.log_draws import draw_values
from bayes_pips.diagnostics.logs.log_values import (
    as_weights,
    corrected_value,
    cross_validated,
    occupancy,
    plan_mean,
    shares,
)
from bayes_pips.inference.pooled.fit import fit_model
from bayes_pips.inference.pooled.worlds import PooledPosterior
from bayes_pips.inference.samplers import seeded
from bayes_pips.io import text
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory

# By default, draws get about this many operations, within these limits.
_EFFORT, _DRAWS = 3e8, (200, 2000)
# A problem far beyond that effort uses the posterior mean at the stages that less than this share of episodes reach.
_RARELY_REACHED = 0.01


class Analysis(Findings):
    """A report on logged data. Make one with `analyze`, and print it. `Findings` describes its attributes."""

    assumptions = report.ASSUMPTIONS

    def export(self, path: str | PathLike[str]) -> None:
        """Write `table` as .csv, .tsv, .json or .parquet."""
        text.export(self.table, path)

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain data."""
        return report.as_data(self)

    def plot(self, axes: Sequence[Axes] | None = None) -> list[Axes]:
        """The values, the policy, and where to spend the next episodes."""
        return analysis_plots.plot_analysis(self, axes)

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.as_html(self)


def analyze(
    statistics: Statistics,
    *,
    epsilon: float | None = None,
    delta: float = 0.05,
    shared_stages: bool | None = None,
    only_tried: bool = False,
    reward_std: float | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Analysis:
    """Recommend a policy from logged episodes, under a model that the log chooses.

    Args:
        statistics: From `read_episodes`, or any other `Statistics`.
        epsilon: The loss in value that still counts as correct. By default a twentieth of the returns' scale.
        delta: The error probability that `episodes_needed` aims at.
        shared_stages: Whether stages share their parameters. By default the evidence decides.
        only_tried: Take an action that was never tried in a state as unavailable there, rather than as unknown.
        reward_std: The rewards' standard deviation. By default the log shows it.
        draws: The number of posterior draws. By default from 200 to 2,000, fewer for a larger problem.
    """
    epsilon = None if epsilon is None else number("epsilon", epsilon)
    if not 0.01 <= number("delta", delta) <= 0.5:
        raise ValueError(f"delta must be from 0.01 to 0.5, not {delta}. A Study can certify a smaller one.")
    draws, generator = None if draws is None else whole_number("draws", draws, 100), seeded(seed)
    if isinstance(statistics, Statistics):
        size = "{:,} stages, {:,} states and {:,} actions".format(*statistics.problem.available.shape)
        require_memory(250.0 * statistics.problem.available.size, f"Analysing {size}", "Merge states or actions.")
    model = fit_model(statistics, shared_stages, reward_std)
    posterior, experience = PooledPosterior(model), Experience.of(model, statistics.stationary)
    problem, tried, tolerance = statistics.problem, experience.tried, model.data.tolerance
    _require_resolvable(statistics, tolerance)
    allowed = tried if only_tried else problem.available
    policy = plan_mean(posterior, tried)[0]
    visits = occupancy(posterior, as_weights(policy, problem))
    affordable = _EFFORT / (posterior.size * (problem.horizon + 30 if model.shared_stages else 16 * problem.horizon))
    draws = draws or int(np.clip(affordable, *_DRAWS))
    if affordable < _DRAWS[0] / 4:
        going = np.maximum(visits.sum((1, 2)), experience.steps.sum((1, 2)) / experience.steps.sum((1, 2)).max())
        posterior.drawn_stages = int(np.flatnonzero(going >= _RARELY_REACHED)[-1]) + 1

    values, contest, rivals = draw_values(posterior, experience, policy, allowed, statistics, draws, generator)
    epsilon = _default_epsilon(posterior, visits, values) if epsilon is None else epsilon
    plan = plan_exploration(posterior, policy, rivals, allowed)
    losses = values["optimal"] - values["recommended"]
    needed: int | None = 0
    if_tied: int | None = 0
    if share_above(losses, epsilon + tolerance) > delta:
        repeats = int(np.clip(affordable / 20, draws // 15, draws))
        needed = episodes_needed(posterior, plan, allowed, epsilon, delta, repeats, seed)
        if_tied = episodes_if_tied(posterior, plan, epsilon / losses.quantile(1 - delta))
    reach = visits.sum(-1)
    table = decisions.policy_table(experience, policy, reach, contest)
    return Analysis(
        statistics=statistics,
        policy=policy,
        epsilon=epsilon,
        delta=delta,
        values=values,
        cross_validated=cross_validated(model, tried, int(np.clip(draws // 100, 2, 6)), generator),
        behaviour_value=corrected_value(posterior, shares(experience.behaviour), model.layout.sample),
        tolerance=tolerance,
        table=table,
        doubts=decisions.doubt_table(experience, policy, reach, contest, tolerance),
        prior_alone=decisions.prior_alone_table(table),
        next_episodes=decisions.exploration_table(experience, plan),
        exploration=plan.weights,
        episodes_needed=needed,
        episodes_if_tied=if_tied and needed and max(if_tied, needed),
        shared_stages=model.shared_stages,
        model=model.description,
        notes=report.notes(statistics, posterior, experience, only_tried),
    )


def _require_resolvable(statistics: Statistics, tolerance: float) -> None:
    """The model rounds in proportion to the rewards' range, which one huge penalty may set."""
    means, visits, squares = statistics.reward_means, statistics.visits, statistics.reward_squares
    sizes = np.abs(means) if squares is None else np.sqrt(squares / np.maximum(visits, 1))
    best = np.where(visits > 0, means, -np.inf).argmax(-1, keepdims=True)
    lost = sizes < 10 * tolerance
    if np.take_along_axis(lost, best, -1).all() and (largest := sizes.max(where=lost, initial=0)):
        raise ValueError(
            f"The rewards' range is so wide that differences below {tolerance:.2g} count as rounding, and the best "
            f"actions' rewards are at most {largest:.2g} in size. If a huge penalty marks forbidden actions, replace "
            "it with one a few times the best return."
        )


def _default_epsilon(posterior: PooledPosterior, visits: np.ndarray, values: pd.DataFrame) -> float:
    """A twentieth of the rewards that the policy collects, or of how far the best policy leads the worst if less."""
    data = posterior.data
    collected = sum(
        float((own * np.abs(stage.rewards[0])).sum()) for own, stage in zip(visits, posterior.mean, strict=True)
    )
    lead = values["optimal"].mean() - data.problem.initial @ plan_mean(posterior, data.problem.available, -1)[1][0]
    wanted = min((size for size in (collected, lead) if size > 1e-3 * data.scale), default=data.scale) / 20
    power = 10.0 ** math.floor(math.log10(wanted))
    return float(f"{min((1, 2, 5, 10), key=lambda digit: abs(math.log(digit * power / wanted))) * power:.1g}")
