"""Learners: what turns the challengers' exploration rewards into a policy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.agents.optimism import bernstein, capped_bernstein, explore_optimistically
from bayes_pips.agents.parts import Part
from bayes_pips.checks import number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, best_value, choices, optimal_policy

_BONUSES = ("capped", "literal")
# The literal bonus of unvisited cells compounds over stages. This keeps its square finite on long horizons.
_CEILING = 1e140
# The paper's σ is 1, which keeps the exploration reward near t^α or below. With a small σ an unvisited cell earns
# hundreds, and those first gains would slow the learners for the rest of a run.
_REWARD_GROWTH = 0.1

Gains = Float[Array, "stage state action"]
Available = Bool[Array, "stage state action"]


class Learner(Part):
    """Subclass this and write `respond`."""

    def init(self, available: Available) -> Any:
        return ()

    def respond(
        self, state: Any, knowledge: Knowledge, reward: Gains, episode: Array, key: PRNGKeyArray
    ) -> tuple[Gains, Any]:
        """The action probabilities to play, and the next state, given this episode's exploration reward."""
        raise NotImplementedError


class BestResponse(Learner):
    """Plays the policy that earns most exploration reward under a posterior draw of the transitions.

    Without a horizon, the draw is moved halfway to the posterior mean.
    """

    def respond(
        self, state: Any, knowledge: Knowledge, reward: Gains, episode: Array, key: PRNGKeyArray
    ) -> tuple[Gains, Any]:
        structure, rows = knowledge.structure.of_visits, knowledge.draw(key).transitions
        if structure.criterion.infinite and not knowledge.restricted:
            # An episode repeats its choices many times, so chasing a draw's unseen outcomes would waste many steps.
            rows = (rows + knowledge.belief().mean().transitions) / 2
        return 1.0 * choices(structure, optimal_policy(structure, Parameters(rows, reward))), state


class LearnerState(NamedTuple):
    """`lags` are the cumulative gains less the leader's. Weights are ∝ exp(lags/temperature)."""

    lags: Gains
    temperature: Float[Array, "stage state 1"]


class _Step(NamedTuple):
    """One update, before the temperature changes. `lead` is the leader's gain over the last leader's total."""

    before: LearnerState
    after: LearnerState
    lead: Array
    gains: Gains
    available: Available
    log_actions: Array


class ExponentialWeights(Learner):
    """One learner for each (stage, state). A subclass says how the temperature grows; at 0 it follows the leader.

    Args:
        bonus: "capped" is Appendix M.1's, at most the steps left, for a reward capped at t^0.1. "literal" is Equation
            4's, which grows severalfold with each stage that has an unvisited state, and then swamps the reward.
    """

    bonus: str = "capped"

    def __post_init__(self) -> None:
        if self.bonus not in _BONUSES:
            raise ValueError(f"bonus must be one of {_BONUSES}, not {self.bonus!r}.")

    def respond(
        self, state: LearnerState, knowledge: Knowledge, reward: Gains, episode: Array, key: PRNGKeyArray
    ) -> tuple[Gains, LearnerState]:
        available = knowledge.structure.available
        weights = self.weights(state, available)
        return weights, self.update(state, self.gains(knowledge, reward, weights, episode), available)

    def gains(self, knowledge: Knowledge, reward: Gains, weights: Gains, episode: Array) -> Gains:
        """The optimistic Q of the exploration policy."""
        bonus = bernstein(episode)
        if self.bonus == "capped":
            bonus = capped_bernstein(episode, lambda stage: len(weights) - stage)
            reward = jnp.minimum(reward, episode**_REWARD_GROWTH)
        return explore_optimistically(knowledge, reward, bonus, _CEILING, weights).q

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
        return after._replace(temperature=self.temperature(_Step(state, after, lead, gains, available, log_actions)))

    def temperature(self, step: _Step) -> Array:
        raise NotImplementedError


def _scores(state: LearnerState, available: Available) -> Gains:
    return jnp.where(available, jnp.where(state.lags < 0, jnp.exp(state.lags / state.temperature), 1), 0)


class AdaHedge(ExponentialWeights):
    """De Rooij et al. (2014): the temperature is Δ/ln A, with Δ the cumulative mix gain less the expected gain."""

    def temperature(self, step: _Step) -> Array:
        before, after, lead, gains, available, log_actions = step
        masses = [jnp.maximum(_scores(state, available).sum(-1, keepdims=True), 1) for state in (after, before)]
        mix_gain = lead + before.temperature * jnp.log(masses[0] / masses[1])
        expected = (self.weights(before, available) * gains).sum(-1, keepdims=True)
        return before.temperature + jnp.maximum(mix_gain - expected, 0) / log_actions


class Hedge(ExponentialWeights):
    """The learning rate is `rate`·√(8 ln A / Σ span²), where a round's span is the range of its gains."""

    rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("rate", number, positive=True)

    def temperature(self, step: _Step) -> Array:
        span = (best_value(step.gains, step.available) + best_value(-step.gains, step.available))[..., None]
        return jnp.hypot(step.before.temperature, span / (self.rate * jnp.sqrt(8 * step.log_actions)))
