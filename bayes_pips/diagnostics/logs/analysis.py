"""From a log's statistics to a policy, how sure to be of it, and what to try next."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtr, ndtri

from bayes_pips.checks import number, require_memory, whole_number
from bayes_pips.diagnostics.logs import analysis_plots, decisions, report
from bayes_pips.diagnostics.logs.decisions import Experience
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
from bayes_pips.io.labels import find_state, listing, match_labels
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.statistics import Statistics

# By default, draws get about this many operations, within these limits.
_EFFORT, _DRAWS = 3e8, (200, 2000)
# A problem far beyond that effort uses the posterior mean at the stages that less than this share of episodes reach.
_RARELY_REACHED = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """A report on logged data. Make one with `analyze`, and print it.

    Attributes:
        policy: The recommended action indices, `(stage, state)`. `table` has them in the log's labels.
        values: Posterior draws of the `optimal` value, the optimum among `tried` actions, and the values of the
            `recommended` policy and of the logged `behaviour`.
        cross_validated: The recommendation's value as held-out steps show it, and its standard error.
        behaviour_value: The logged behaviour's value, as the steps show it.
        doubts: The decisions in doubt, by their part of the expected loss.
        prior_alone: The decisions for which the log has no action at all.
        next_episodes: The cells whose data would settle most doubt.
        exploration: Action probabilities for the next episodes, `(stage, state, action)`.
        episodes_needed: About how many of those would bring the error probability to `delta`, if the estimates hold.
            `episodes_if_tied` is the number if the close calls prove to be ties. None is too many.
        model: What was chosen. `notes` are cautions about this log.
    """

    statistics: Statistics
    policy: np.ndarray
    epsilon: float
    delta: float
    values: pd.DataFrame
    cross_validated: tuple[float, float]
    behaviour_value: float
    tolerance: float
    table: pd.DataFrame
    doubts: pd.DataFrame
    prior_alone: pd.DataFrame
    next_episodes: pd.DataFrame
    exploration: np.ndarray
    episodes_needed: int | None
    episodes_if_tied: int | None
    shared_stages: bool
    model: list[str]
    notes: list[str]

    assumptions = report.ASSUMPTIONS

    @property
    def optimism(self) -> float:
        """How far the recommendation's mean value in the posterior lies above its cross-validated one."""
        return float(self.values["recommended"].mean()) - self.cross_validated[0]

    @property
    def value(self) -> float:
        """The recommendation's estimated value, less its optimism."""
        return float(self.values["recommended"].mean()) - self._credible(self.optimism)[0]

    def policy_value_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the recommendation's value: the posterior's interval, stretched to hold the cross-validated one."""
        low, high = self._quantiles("recommended", level)
        centre, reach = self.cross_validated[0], float(ndtri((1 + level) / 2)) * self.cross_validated[1]
        return min(low, low - self.optimism, centre - reach), max(high, high - self.optimism, centre + reach)

    def value_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the optimal value V*.

        A maximum over noisy values runs high, so the posterior of V* gives a safe upper end but not a lower one.
        V* is at least the recommendation's value, whose interval gives that.
        """
        low, high = self.policy_value_interval(level)
        return low, max(high, self._quantiles("optimal", level)[1])

    def behaviour_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the value of the logged behaviour."""
        low, high = self._quantiles("behaviour", level)
        return low - self._behaviour_bias, high - self._behaviour_bias

    @property
    def _behaviour_bias(self) -> float:
        return float(self.values["behaviour"].mean()) - self.behaviour_value

    def _quantiles(self, name: str, level: float) -> tuple[float, float]:
        tail = (1 - number("level", level, positive=True, maximum=1)) / 2
        if tail * len(self.values) < 1 - 1e-9:
            raise ValueError(
                f"{len(self.values):,} draws cannot give a level of {level}. Lower it, or pass more draws=."
            )
        low, high = np.quantile(self.values[name], [tail, 1 - tail], method="weibull")
        return float(low) - self.tolerance, float(high) + self.tolerance

    @property
    def error_probability(self) -> float:
        """The share of draws in which the recommendation is more than ε from optimal."""
        return _exceeds(self.values["optimal"] - self.values["recommended"], self.epsilon + self.tolerance)

    @property
    def error_probability_among_tried(self) -> float:
        """The same, against the best policy that takes only actions with data."""
        return _exceeds(self.values["tried"] - self.values["recommended"], self.epsilon + self.tolerance)

    @property
    def beats_behaviour(self) -> float:
        """The chance that the recommendation beats the logged behaviour, allowing for its optimism."""
        lead = self.values["recommended"] - self.values["behaviour"]
        margin, error = self._credible(self.optimism - self._behaviour_bias)
        allowing = float(ndtr((lead - margin) / max(error, self.tolerance)).mean())
        return min(_exceeds(lead, self.tolerance), allowing if margin else 1.0)

    def _credible(self, optimism: float) -> tuple[float, float]:
        """The part of a positive optimism that stands out from cross-validation's own noise, and its error."""
        error = self.cross_validated[1]
        weight = optimism**2 / (optimism**2 + error**2) if optimism > 0 else 0.0
        return weight * optimism, error * weight**0.5

    def action(self, stage: int, state: Hashable) -> Hashable:
        """The label of the recommended action, for a stage counted from 0 and a state's label."""
        labels = self.statistics.problem.labels
        if whole_number("stage", stage, 0) >= len(self.policy):
            raise ValueError(f"Stages run from 0 to {len(self.policy) - 1}, so there is no stage {stage}.")
        return labels.actions[self.policy[stage, find_state("state", state, labels.states)]]

    def policy_for(self, mdp: MDP) -> np.ndarray:
        """The policy in an MDP's indices, matched by label. A state that the log lacks takes its first action."""
        own = self.statistics.problem.labels
        if mdp.horizon != len(self.policy):
            raise ValueError(f"The MDP's horizon is {mdp.horizon}, and the policy's is {len(self.policy)}.")
        states = match_labels(list(map(str, own.states)), mdp.labels.states)[0]
        actions = match_labels(list(map(str, own.actions)), mdp.labels.actions)[0]
        used = np.flatnonzero(self.statistics.visits.any((0, 2)))
        strangers = [own.states[at] for at in used if states[at] < 0] + [
            own.actions[at] for at in np.flatnonzero(actions < 0)
        ]
        if strangers:
            raise ValueError(f"The log has the labels {listing(strangers)}, which the MDP lacks.")
        policy = mdp.available.argmax(-1)
        policy[:, states[states >= 0]] = actions[self.policy[:, states >= 0]]
        return policy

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


def _exceeds(values: pd.Series, limit: float) -> float:
    return float((values > limit).mean())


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
    if _exceeds(losses, epsilon + tolerance) > delta:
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
