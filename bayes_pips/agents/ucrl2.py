"""UCRL2 (Jaksch, Ortner and Auer, 2010): optimism over confidence sets, for the average reward."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.agents.continuing import ActionWeights, ContinuingAgent, Plan
from bayes_pips.checks import number, whole_number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.mdp.planning import Structure, best_value, outcome_values

# Each iteration goes this share of the way, which makes every policy aperiodic and changes no gain.
_DAMPING = 0.8
# Actions within this share of the stopping tolerance are tied.
_TIE = 1e-6


class ConfidenceSet(NamedTuple):
    """Mean rewards up to `rewards`, and rows over the `possible` outcomes within `radius` of `rows` in L1."""

    rewards: Float[Array, "state action"]
    rows: Float[Array, "state action outcome"]
    radius: Float[Array, "state action"]
    possible: Bool[Array, "state action outcome"]


def inner_maximum(plausible: ConfidenceSet, values: Float[Array, "*cell outcome"]) -> Array:
    """The greatest mean of `values` in each row's set: half the radius moves from the worst outcomes to the best."""
    # Values that all cells share are sorted only once.
    values = jnp.array(values, ndmin=3)
    best = jnp.where(plausible.possible, values, -jnp.inf).max(-1, keepdims=True)
    order = jnp.argsort(values, -1)
    ascending, masses = jnp.take_along_axis(values, order, -1), jnp.take_along_axis(plausible.rows, order, -1)
    kept = jnp.clip(jnp.cumsum(masses, -1) - plausible.radius[..., None] / 2, 0, masses)
    return best[..., 0] - (kept * (best - ascending)).sum(-1)


def extended_value_iteration(
    structure: Structure, plausible: ConfidenceSet, tolerance: Array, max_iterations: int
) -> tuple[Float[Array, "state action"], Bool[Array, ""]]:
    """Each action's r + Pu − u in the most favourable MDP, and whether the best came within `tolerance` in span.

    Each state's best is then the optimistic gain, to that tolerance.
    """
    available = structure.available[0]
    in_task = available.any(-1)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        values, _, _, iterations = carry
        ahead = inner_maximum(plausible, outcome_values(structure, jnp.int32(0), values))
        gains = plausible.rewards + ahead - values[:, None]
        change = best_value(gains, available)
        span = change.max(where=in_task, initial=-jnp.inf) - change.min(where=in_task, initial=jnp.inf)
        values = jnp.where(in_task, values + _DAMPING * change, 0)
        # With a restart worth 0, the end of an episode is worth what it is in episodic planning.
        return values - (structure.initial * values).sum(), gains, span < tolerance, iterations + 1

    start: tuple[Array, ...] = (jnp.zeros(len(available)), jnp.zeros(available.shape), jnp.bool_(False), jnp.int32(0))
    _, gains, converged, _ = jax.lax.while_loop(lambda carry: ~carry[2] & (carry[3] < max_iterations), iterate, start)
    return jnp.where(available, gains, -jnp.inf), converged


def reward_scale(knowledge: Knowledge) -> Float[Array, ""]:
    """The unit in which mean rewards span at most 1 and their noise is as light as that of rewards in [0, 1]."""
    payoffs = knowledge.structure.payoffs
    lows = knowledge.reward_low[..., None] + (0 if payoffs is None else payoffs)
    counted = knowledge.structure.available[..., None] & (knowledge.concentration > 0)
    highest = jnp.where(counted, lows + knowledge.reward_width[..., None], -jnp.inf).max()
    return jnp.maximum(highest - jnp.where(counted, lows, jnp.inf).min(), 2 * knowledge.reward_std)


class UCRL2(ContinuingAgent):
    """Plays the policy with the greatest gain in any MDP within its confidence sets.

    It has no posterior. A `prior` gives it only a support, known rewards and bounds on the mean rewards.

    Args:
        delta: The confidence parameter δ.
        max_iterations: The cap on extended value iteration. `regret` warns if an episode reaches it.

    Note:
        This is Jaksch, Ortner and Auer (2010). With N⁺ = max(1, visits), the radii at step t are √(7 log(2SAt/δ)/(2N⁺))
        for a mean reward and √(14 S log(2At/δ)/N⁺) in L1 for a row. Iteration stops at a span of 1/√t. These choices
        are ours: rewards are scaled by their range, or by 2σ if that is more, and clipped to the range; each iteration
        moves 0.8 of the way, for periodic MDPs; ties go to the least visited action, and then to chance.
    """

    delta: float = 0.05
    max_iterations: int = 100_000

    def __post_init__(self) -> None:
        self._check("delta", number, positive=True, maximum=1)
        self._check("max_iterations", whole_number)

    def starting_knowledge(self, model: Model, reward_std: float) -> Knowledge:
        return jax.device_put(model.knowledge(reward_std))

    def confidence_set(self, knowledge: Knowledge, step: Array) -> ConfidenceSet:
        states, actions = knowledge.structure.available.shape[1:]
        visits = knowledge.tally.visits[0]
        counted, low, width = jnp.maximum(visits, 1), knowledge.reward_low[0], knowledge.reward_width[0]
        reward_radius = jnp.sqrt(7 * jnp.log(2 * states * actions * step / self.delta) / (2 * counted))
        upper = knowledge.tally.reward_sums[0] / counted + jnp.maximum(width, 2 * knowledge.reward_std) * reward_radius
        return ConfidenceSet(
            jnp.where(visits > 0, jnp.clip(upper, low, low + width), low + width),
            knowledge.tally.counts[0] / counted[..., None],
            jnp.sqrt(14 * states * jnp.log(2 * actions * step / self.delta) / counted),
            knowledge.concentration[0] > 0,
        )

    def plan(self, knowledge: Knowledge, previous: ActionWeights, step: Array, key: PRNGKeyArray) -> Plan:
        tolerance = reward_scale(knowledge) / jnp.sqrt(step)
        plausible = self.confidence_set(knowledge, step)
        gains, converged = extended_value_iteration(knowledge.structure, plausible, tolerance, self.max_iterations)
        tied = gains >= gains.max(-1, keepdims=True) - _TIE * tolerance
        least_tried = jnp.where(tied, knowledge.tally.visits[0] + jax.random.uniform(key, gains.shape), jnp.inf)
        return Plan(jax.nn.one_hot(least_tried.argmin(-1), gains.shape[-1]), converged)
