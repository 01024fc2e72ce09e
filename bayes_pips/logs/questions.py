"""The analyst's own questions of a log: other policies, a simpler one, and more episodes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from bayes_pips.checks import whole_number
from bayes_pips.io import text
from bayes_pips.io.files import FilePath
from bayes_pips.io.labels import listing
from bayes_pips.io.policies import read_policy, spelled_out
from bayes_pips.logs import decisions
from bayes_pips.logs.claims import PolicyValue, Quantity
from bayes_pips.logs.findings import Findings
from bayes_pips.logs.one_rule import best_rule
from bayes_pips.logs.one_step import Mean, Score
from bayes_pips.logs.value_draws import policy_draws
from bayes_pips.precision import in_float64

Otherwise = Literal["behaviour", "recommended"] | None


@dataclass(frozen=True, eq=False, repr=False)
class OneRule:
    """A `policy` of shape `(state,)`, its `table` in labels, its `value`, and its `cost` beside the recommendation."""

    policy: np.ndarray
    table: pd.DataFrame
    value: PolicyValue
    cost: Quantity

    def export(self, path: FilePath) -> None:
        text.export(self.table, path)

    def __repr__(self) -> str:
        return f"One rule for each state is worth {self.value}, and costs {self.cost}."


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Means over what so many more `episodes` may show, if their actions have the probabilities in `table`.

    `gain` is how much better the recommendation would be than the present one, and `loss` how far from optimal.
    """

    episodes: int
    error_probability: float
    gain: float
    loss: float
    table: pd.DataFrame

    def export(self, path: FilePath) -> None:
        text.export(self.table, path)

    def __repr__(self) -> str:
        if math.isnan(self.gain):
            return f"What {self.episodes:,} more episodes would buy is withheld, as a check failed."
        return (
            f"After {self.episodes:,} more episodes, expect a recommendation that is better by {self.gain:.2g} and "
            f"{self.loss:.2g} from optimal, with an error probability of {self.error_probability:.0%}."
        )


class Questions(Findings):
    def evaluate(self, policy: Any, *, otherwise: Otherwise = None) -> PolicyValue:
        """The value of a policy that was fixed without looking at this log's outcomes.

        Args:
            policy: An action's label, a mapping from states or (stage, state) to an action or to `{action: chance}`,
                a function of stage and state, a table or its file, or an array of indices or of probabilities.
            otherwise: Where it says nothing, follow the logged "behaviour" or the "recommended" policy.
        """
        return self._evaluated([policy], otherwise)[0][0]

    def compare(self, policies: Mapping[str, Any], *, otherwise: Otherwise = None, level: float = 0.9) -> pd.DataFrame:
        """A row for each named policy: its value, its lead over the first, and its chance of being their best."""
        if not isinstance(policies, Mapping) or not policies:
            raise ValueError("compare takes a mapping from names to policies, such as {'always treat': 'treat'}.")
        values, leads = self._evaluated(list(policies.values()), otherwise)
        draws, rows = np.array([value.returns for value in values]), []
        best = draws >= draws.max(0) - self.tolerance
        for value, one_step, chance in zip(values, leads, (best / best.sum(0)).mean(1), strict=True):
            lead = self._difference(value, values[0], one_step)
            figures = (value.value, *value.interval(level), value.beats_behaviour, lead.value, *lead.interval(level))
            rows.append((*figures, math.nan if self.withheld else chance))
        columns = ["value", "low", "high", "beats_behaviour", "lead", "lead_low", "lead_high", "chance_best"]
        return text.TextFrame(rows, pd.Index(list(policies), name="policy", tupleize_cols=False), columns)

    @in_float64
    def _evaluated(self, policies: list[Any], otherwise: Otherwise) -> tuple[list[PolicyValue], list[Mean]]:
        """Each policy's value, and the one-step estimate of its lead over the first."""
        log, tables = self._log, np.array([self._weights(policy, otherwise) for policy in policies])
        draws = policy_draws(log, tables, len(self.values))
        # The recommendation, read back from its export, was still chosen on this log.
        chosen = np.isclose(draws, self.recommended.returns, 0, self.tolerance).all(1) | (otherwise == "recommended")
        scorer = log.held_out if chosen.any() else log.in_sample
        scores = list(map(self._held_out_score, tables, chosen) if chosen.any() else map(self._fixed_score, tables))
        values = [
            self._chosen_value(own, weights, score) if was_chosen else self._fixed_value(own, weights)
            for own, weights, score, was_chosen in zip(draws, tables, scores, chosen, strict=True)
        ]
        return values, [scorer.mean(score.less(scores[0])) for score in scores]

    def _fixed_value(self, draws: np.ndarray, weights: np.ndarray) -> PolicyValue:
        score, behaviour = map(self._fixed_score, (weights, self._behaviour))
        return self._policy_value(draws, map(self._log.in_sample.mean, (score, score.less(behaviour))))

    def _held_out_score(self, weights: np.ndarray, chosen: bool) -> Score:
        """A chosen policy's forerunners follow the recommendation's, wherever it follows the recommendation."""
        log = self._log
        same = chosen & (weights == log.weights(self._policy)).all(-1, keepdims=True)
        earlier = (np.where(same, log.weights(log.recommended(estimate).policy), weights) for estimate in log.earlier)
        return log.held_out.score(log.earlier, earlier)

    def _weights(self, policy: Any, otherwise: Otherwise) -> np.ndarray:
        if otherwise not in (None, "behaviour", "recommended"):
            raise ValueError(f"otherwise must be 'behaviour' or 'recommended', not {otherwise!r}.")
        log, given = self._log, read_policy(policy, self.statistics)
        silent: Any = ~given.any(-1)
        weights = np.where(
            silent[..., None], log.weights(self._policy) if otherwise == "recommended" else self._behaviour, given
        )
        met = silent & log.experience.steps.any(-1) & log.followed(weights).visits.any(-1)
        if otherwise is None and met.any():
            states = listing([self.statistics.problem.labels.states[at] for at in np.flatnonzero(met.any(0))], 5)
            first = f", first at stage {met.any(1).argmax()}" * (not log.objective.infinite)
            raise ValueError(
                f"The policy gives no action in the states {states}{first}. "
                "Add them, or pass otherwise='behaviour' or 'recommended'."
            )
        return weights

    @in_float64
    def one_rule(self) -> OneRule:
        """The best policy that takes one action in each state at every stage, and what that simplicity costs."""
        log, (rule, policy) = self._log, best_rule(self._log, self._log.estimate)
        score = log.held_out.score(log.earlier, (log.weights(best_rule(log, estimate)[1]) for estimate in log.earlier))
        weights = log.weights(policy)
        value = self._chosen_value(policy_draws(log, weights[None], len(self.values))[0], weights, score)
        cost = self._difference(self.recommended, value, log.held_out.mean(self._held_out.less(score)))
        table = decisions.rule_table(log.experience, rule, log.followed(weights).visits)
        return OneRule(rule, spelled_out(table, self.statistics), value, cost)

    @in_float64
    def forecast(self, episodes: int) -> Forecast:
        """What so many more episodes of `exploration` would buy."""
        episodes, log = whole_number("episodes", episodes), self._log
        weights = self._forecaster.plan.weights
        table = decisions.probability_table(log.experience, weights, log.followed(weights).visits)
        table = spelled_out(table, self.statistics)
        if self.withheld:
            return Forecast(episodes, math.nan, math.nan, math.nan, table)
        losses, gains = self._forecaster.after(episodes)
        errors = losses > self.epsilon + self.tolerance
        gain, loss = (mean * (mean > self.tolerance) + 0.0 for mean in (float(gains.mean()), float(losses.mean())))
        return Forecast(episodes, float(errors.mean()), gain, loss, table)
