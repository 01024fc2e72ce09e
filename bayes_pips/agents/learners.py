"""Online learners over actions, one for each (stage, state), fed with gains."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_pips.agents.base import Part
from bayes_pips.checks import number
from bayes_pips.mdp.planning import best_value

Gains = Float[Array, "stage state action"]
Available = Bool[Array, "stage state action"]


class LearnerState(NamedTuple):
    """`lags` are the cumulative gains less the leader's. Weights are ∝ exp(lags/temperature)."""

    lags: Gains
    temperature: Float[Array, "stage state 1"]


class Learner(Part):
    """Exponential weights. A subclass says how the temperature grows; at 0 it follows the leader."""

    def init(self, available: Available) -> LearnerState:
        return LearnerState(jnp.zeros(available.shape), jnp.zeros((*available.shape[:2], 1)))

    def weights(self, state: LearnerState, available: Available) -> Gains:
        scores = _scores(state, available)
        return scores / jnp.maximum(scores.sum(-1, keepdims=True), 1)

    def update(self, state: LearnerState, gains: Gains, available: Available) -> LearnerState:
        totals = state.lags + gains
        lead = best_value(totals, available)[..., None]
        after = LearnerState(jnp.where(available, totals - lead, 0), state.temperature)
        log_actions = jnp.log(jnp.maximum(available.sum(-1, keepdims=True), 2).astype(float))
        return after._replace(temperature=self.temperature(state, after, lead, gains, available, log_actions))

    def temperature(
        self,
        before: LearnerState,
        after: LearnerState,
        lead: Array,
        gains: Gains,
        available: Available,
        log_actions: Array,
    ) -> Array:
        raise NotImplementedError


def _scores(state: LearnerState, available: Available) -> Gains:
    return jnp.where(available, jnp.where(state.lags < 0, jnp.exp(state.lags / state.temperature), 1), 0)


class AdaHedge(Learner):
    """De Rooij et al. (2014): the temperature is Δ/ln A, with Δ the cumulative mix gain less the expected gain."""

    def temperature(
        self,
        before: LearnerState,
        after: LearnerState,
        lead: Array,
        gains: Gains,
        available: Available,
        log_actions: Array,
    ) -> Array:
        masses = [jnp.maximum(_scores(state, available).sum(-1, keepdims=True), 1) for state in (after, before)]
        mix_gain = lead + before.temperature * jnp.log(masses[0] / masses[1])
        expected = (self.weights(before, available) * gains).sum(-1, keepdims=True)
        return before.temperature + jnp.maximum(mix_gain - expected, 0) / log_actions


class Hedge(Learner):
    """The learning rate is `rate`·√(8 ln A / Σ span²), where a round's span is the range of its gains."""

    rate: float = 1.0

    def __post_init__(self) -> None:
        self._check("rate", number, positive=True)

    def temperature(
        self,
        before: LearnerState,
        after: LearnerState,
        lead: Array,
        gains: Gains,
        available: Available,
        log_actions: Array,
    ) -> Array:
        span = (best_value(gains, available) + best_value(-gains, available))[..., None]
        return jnp.hypot(before.temperature, span / (self.rate * jnp.sqrt(8 * log_actions)))
