"""The backup with a Bernstein bonus that every optimistic agent and part shares."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, Structure, Values, at_stage, backward, best_value, outcome_values

# (stage, variance of the next value, visits of at least 1, next values) -> a bonus for each (state, action)
Bonus = Callable[[Array, Array, Array, Array], Array]


def bernstein(episode: Array, value_range: Any = None) -> Bonus:
    """√(2 Var β/n) + 2gβ/(3n), with β = log(t + 1). The range g defaults to the largest next value."""
    confidence = jnp.log(episode + 1.0)

    def bonus(stage: Array, variance: Array, visits: Array, next_values: Array) -> Array:
        span = next_values.max() if value_range is None else value_range
        return jnp.sqrt(2 * variance * confidence / visits) + 2 * span * confidence / (3 * visits)

    return bonus


def optimistic_values(
    structure: Structure,
    model: Parameters,
    visits: Float[Array, "#stage state action"],
    bonus: Bonus,
    clip: Callable[[Array, Array], Array],
    policy: Float[Array, "stage state action"] | None = None,
) -> Values:
    """Q = clip(stage, r + pV + bonus). V averages Q over `policy`, or without one takes its maximum."""

    def backup(stage: Array, next_values: Array) -> tuple[Array, Array]:
        rows, ahead = at_stage(model.transitions, stage), outcome_values(structure, stage, next_values)
        mean = (rows * ahead).sum(-1)
        variance = (rows * (ahead - mean[..., None]) ** 2).sum(-1)
        extra = bonus(stage, variance, jnp.maximum(at_stage(visits, stage), 1), next_values)
        q = clip(stage, at_stage(model.rewards, stage) + mean + extra)
        if policy is None:
            return q, best_value(q, at_stage(structure.available, stage))
        return q, (q * at_stage(policy, stage)).sum(-1)

    return backward(structure, backup, float)


def explore_optimistically(
    knowledge: Knowledge, rewards: Array, bonus: Bonus, ceiling: float, policy: Array | None = None
) -> Values:
    """Optimistic values of an invented reward, under the empirical transitions."""
    model = knowledge.empirical()._replace(rewards=rewards)
    structure = knowledge.structure._replace(payoffs=None)
    return optimistic_values(
        structure, model, knowledge.row_visits, bonus, lambda _, q: jnp.minimum(q, ceiling), policy
    )
