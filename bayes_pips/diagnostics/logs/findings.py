"""What an analysis of a log has found, apart from how it is shown."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from bayes_pips.checks import number, whole_number
from bayes_pips.io.labels import find_state, listing, match_labels
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.statistics import Statistics


@dataclass(frozen=True, eq=False, repr=False)
class Findings:
    """The numbers and tables of an `Analysis`.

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
        return share_above(self.values["optimal"] - self.values["recommended"], self.epsilon + self.tolerance)

    @property
    def error_probability_among_tried(self) -> float:
        """The same, against the best policy that takes only actions with data."""
        return share_above(self.values["tried"] - self.values["recommended"], self.epsilon + self.tolerance)

    @property
    def beats_behaviour(self) -> float:
        """The chance that the recommendation beats the logged behaviour, allowing for its optimism."""
        lead = self.values["recommended"] - self.values["behaviour"]
        margin, error = self._credible(self.optimism - self._behaviour_bias)
        allowing = float(ndtr((lead - margin) / max(error, self.tolerance)).mean())
        return min(share_above(lead, self.tolerance), allowing if margin else 1.0)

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


def share_above(values: pd.Series, limit: float) -> float:
    return float((values > limit).mean())
