"""What an analysis of a log has found, apart from how it is shown."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import repeat

import numpy as np
import pandas as pd

from bayes_pips.logs import decisions
from bayes_pips.logs.checks import Check, markov_check, notes, observed_return, return_check
from bayes_pips.logs.claims import PolicyValue, Quantity, quantiles
from bayes_pips.logs.experience import shares
from bayes_pips.logs.fitted import FittedLog
from bayes_pips.logs.forecast import Forecaster
from bayes_pips.logs.one_step import Mean, Score
from bayes_pips.logs.value_draws import draw_values
from bayes_pips.precision import in_float64

_DRAWS = (200, 2000)
# In standard deviations: a lucky lead tends to shrink, so episodes are planned for its lower quartile. A close call's
# lead is within the second figure.
_LOWER_QUARTILE, _CLOSE = 0.67, 2.0


class Findings:
    """The numbers and tables of an `Analysis`.

    Attributes:
        policy: The recommended action indices, `([stage,] state)`. `table` has them in the log's labels.
        values: Posterior draws of the `optimal` value, the optimum among `tried` actions, and the values of the
            `recommended` policy and of the logged `behaviour`.
        recommended, behaviour: Those two policies' values, with their intervals.
        checks: The model against the log. If one fails, claims are `withheld`.
        doubts: The decisions in doubt, by their part of the expected loss.
        prior_alone: The decisions for which the log has no action at all.
        model: What was found. `notes` are cautions about this log.

    For a log of costs, values are costs, and a lead is a saving.
    """

    def __init__(
        self, log: FittedLog, epsilon: float | None, delta: float, draws: int | None, enforce_checks: bool
    ) -> None:
        self._log, self._forecaster, self.delta = log, Forecaster(log), delta
        self.statistics, self._policy, self.tolerance = log.statistics, log.recommendation.policy.copy(), log.tolerance
        self.shared_stages, self.model, self.notes = log.posterior.shared_stages, log.posterior.description, notes(log)
        self.policy, self._sign = log.objective.shown(self._policy), log.objective.signed(1)
        followed = log.followed(weights := log.weights(self._policy))
        reach, draws = followed.visits.sum(-1), draws or int(np.clip(log.affordable(4), *_DRAWS))
        self._returns, self._margins, contest = draw_values(log, reach, epsilon == 0, draws)
        self.values = log.objective.signed(self._returns)
        self.epsilon = self._default_epsilon(followed.weights) if epsilon is None else epsilon
        self._behaviour = shares(log.experience.behaviour)
        self.checks = self._checks()
        self.withheld = enforce_checks and any(check.passed is False for check in self.checks)
        self.behaviour = self._behaviour_value()
        earlier = (log.weights(log.recommended(estimate).policy) for estimate in log.earlier)
        self._held_out = log.held_out.score(log.earlier, earlier)
        self.recommended = self._chosen_value(self._returns["recommended"].to_numpy(), weights, self._held_out)
        self.table = decisions.policy_table(log.experience, self._policy, reach, contest, self.withheld)
        doubts = decisions.doubt_table(log.experience, self._policy, reach, contest, self.tolerance)
        self.doubts = doubts[:0] if self.withheld else doubts
        self.prior_alone = decisions.prior_alone_table(self.table)

    def _default_epsilon(self, visits: np.ndarray) -> float:
        """A twentieth of the rewards that the policy collects, or of the best policy's lead over the worst if less."""
        collected = float((visits * np.abs(self._log.estimate.parameters.rewards)).sum())
        lead, scale = self._returns["tried"].median() - self._log.worst_value(), np.ptp(self._log.bounds.single)
        wanted = min((size for size in (collected, lead) if size > 20 * self.tolerance), default=scale) / 20
        power = 10.0 ** math.floor(math.log10(wanted))
        return float(f"{min((1, 2, 5, 10), key=lambda digit: abs(math.log(digit * power / wanted))) * power:.1g}")

    @cached_property
    def _observed(self) -> Mean | None:
        steps, problem = self._log.episodes, self.statistics.problem
        shown = not problem.objective.infinite and (not self.statistics.stationary or problem.horizon == 1)
        return observed_return(steps, problem) if shown and np.bincount(steps.stage).all() else None

    def _checks(self) -> list[Check]:
        log, stages = self._log, self._log.episodes.stage.max() + 1
        followed = log.followed(self._behaviour, shares(log.experience.steps[0].sum(-1)))
        modelled = followed.collected(0) - followed.collected(stages)
        spread = np.ptp(quantiles(self._returns["behaviour"].to_numpy(), 0.98)) / 4.65 + 1e3 * self.tolerance
        markov = markov_check(log.episodes, self.statistics.problem, not log.posterior.stages_differ)
        return [return_check(self._observed, modelled, spread, log.objective), markov]

    def _behaviour_value(self) -> Quantity:
        """Where the log's own mean return is the behaviour's value, that needs no model."""
        log, draws, observed = self._log, self._returns["behaviour"].to_numpy(), self._observed
        last = log.episodes.stage == log.episodes.stage.max()
        whole = log.episodes.stage.max() == len(self._policy) - 1 or log.episodes.terminated[last].all()
        if observed is None or log.starts is None or not whole:
            return self._quantity(draws, log.in_sample.mean(self._fixed_score(self._behaviour)))
        if self.withheld:
            return Quantity(
                np.full(len(draws), observed.value), observed, log.limits, self.tolerance, None, False, self._sign
            )
        return self._quantity(draws, observed)

    def _quantity(self, draws: np.ndarray, one_step: Mean, modelled: float | None = None) -> Quantity:
        return Quantity(draws, one_step, self._limits(draws), self.tolerance, modelled, self.withheld, self._sign)

    def _limits(self, draws: np.ndarray) -> tuple[float, float]:
        """The user's own prior may know of rewards that the log does not."""
        ends = [*self._log.limits, draws.min(), self._returns["optimal"].max()]
        return float(min(ends)), float(max(ends))

    def _difference(self, first: Quantity, second: Quantity, one_step: Mean) -> Quantity:
        width, draws = float(np.ptp([*first.limits, *second.limits])), first.returns - second.returns
        other = second.estimate if second.modelled is None else second.modelled
        modelled = None if first.modelled is None else first.modelled - other
        return Quantity(draws, one_step, (-width, width), self.tolerance, modelled, self.withheld, 1)

    def _fixed_score(self, weights: np.ndarray) -> Score:
        return self._log.in_sample.score([self._log.estimate], [weights])

    @cached_property
    def _held_out_behaviour(self) -> Score:
        return self._log.held_out.score(self._log.earlier, repeat(self._behaviour))

    def _chosen_value(self, draws: np.ndarray, weights: np.ndarray, held_out: Score) -> PolicyValue:
        means = map(self._log.held_out.mean, (held_out, held_out.less(self._held_out_behaviour)))
        return self._policy_value(draws, means, self._log.followed(weights).value)

    def _policy_value(self, draws: np.ndarray, means: Iterable[Mean], modelled: float | None = None) -> PolicyValue:
        own, lead = means
        value = self._quantity(draws, own, modelled)
        return PolicyValue(**vars(value), lead=self._difference(value, self.behaviour, lead))

    @property
    def value(self) -> float:
        """The recommendation's estimated value."""
        return self.recommended.value

    @property
    def behaviour_value(self) -> float:
        return self.behaviour.value

    @property
    def optimism(self) -> float:
        """How far the recommendation's mean value in the posterior is better than its held-out estimate."""
        return float(self.recommended.returns.mean()) - self.recommended.one_step.value

    @property
    def beats_behaviour(self) -> float:
        """The chance that the recommendation beats the logged behaviour."""
        return self.recommended.beats_behaviour

    def policy_value_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the recommendation's value."""
        return self.recommended.interval(level)

    def behaviour_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the value of the logged behaviour."""
        return self.behaviour.interval(level)

    def value_interval(self, level: float = 0.9) -> tuple[float, float]:
        """For the optimal value V*.

        V* is the recommendation's value plus its loss. A maximum over noisy values runs high, so the posterior of V*
        gives no safe lower end, and the loss is taken as 0 there.
        """
        (low, high), optimal = self.recommended.return_interval(level), self._returns["optimal"].to_numpy()
        high += float(np.median(optimal - self.recommended.returns))
        high = min(max(high, quantiles(optimal, level)[1] + self.tolerance), self.recommended.limits[1])
        return self._log.objective.signed_range((low, high))

    @property
    def error_probability(self) -> float:
        """The share of draws in which the recommendation is more than ε from optimal."""
        return math.nan if self.withheld else float((self._margins[:, 0] > self.epsilon).mean())

    @property
    def error_probability_among_tried(self) -> float:
        """The same, against the best policy that takes only actions with data."""
        return math.nan if self.withheld else float((self._margins[:, 1] > self.epsilon).mean())

    @property
    @in_float64
    def exploration(self) -> np.ndarray:
        """Action probabilities for the next episodes, `([stage,] state, action)`."""
        return self._log.objective.shown(self._forecaster.plan.weights)

    @cached_property
    @in_float64
    def next_episodes(self) -> pd.DataFrame:
        """The cells whose data would settle most doubt."""
        return decisions.exploration_table(self._log.experience, self._forecaster.plan)

    @cached_property
    @in_float64
    def episodes_needed(self) -> int | None:
        """About how many episodes of `exploration` bring the error probability to `delta`.

        None is too many, or withheld.
        """
        if self.withheld or self.error_probability <= self.delta:
            return None if self.withheld else 0
        return self._forecaster.episodes_needed(self.epsilon, self.delta, _LOWER_QUARTILE)

    @cached_property
    @in_float64
    def episodes_if_tied(self) -> int | None:
        """The number if the close calls prove to be ties."""
        episodes = self.episodes_needed and self._forecaster.episodes_needed(self.epsilon, self.delta, _CLOSE)
        return episodes and max(episodes, self.episodes_needed or 0)
