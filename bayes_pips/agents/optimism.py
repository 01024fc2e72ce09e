"""The backup with a bonus that every optimistic agent and part shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import (
    Parameters,
    Structure,
    Values,
    at_stage,
    backward,
    best_value,
    outcome_values,
)

# (stage, variance of the next value, visits of at least 1, next values) -> a bonus for each (state, action)
Bonus = Callable[[Array, Array, Array, Array], Array]
# (stage, next values) -> the mean and the variance of what follows each (state, action)
Moments = Callable[[Array, Array], tuple[Array, Array]]
# (stage, Q) -> Q within its limits
Clip = Callable[[Array, Array], Array]


def bernstein(episode: Array, value_range: Any = None) -> Bonus:
    """√(2 Var β/n) + 2gβ/(3n), with β = log(t + 1). The range g defaults to the largest next value."""
    confidence = jnp.log(episode + 1.0)

    def bonus(stage: Array, variance: Array, visits: Array, next_values: Array) -> Array:
        span = next_values.max() if value_range is None else value_range
        return jnp.sqrt(2 * variance * confidence / visits) + 2 * span * confidence / (3 * visits)

    return bonus


def capped_bernstein(episode: Array, value_range: Callable[[Array], Array]) -> Bonus:
    """min(√(Var β/n) + gβ/n, g), for β = log(t + 1) and each stage's range g (Kone and Jamieson, 2026, M.1)."""
    confidence = jnp.log(episode + 1.0)

    def bonus(stage: Array, variance: Array, visits: Array, next_values: Array) -> Array:
        span = value_range(stage)
        return jnp.minimum((jnp.sqrt(variance * confidence * visits) + span * confidence) / visits, span)

    return bonus


def optimistic_backup(
    structure: Structure,
    moments: Moments,
    rewards: Float[Array, "#stage state action"],
    visits: Float[Array, "#stage state action"],
    bonus: Bonus,
    clip: Clip,
    policy: Float[Array, "stage state action"] | None = None,
) -> Callable[[Array, Array], tuple[Array, Array]]:
    """One stage of Q = r + pV + bonus. V averages the clipped Q over `policy`, or without one takes its maximum."""

    def backup(stage: Array, next_values: Array) -> tuple[Array, Array]:
        mean, variance = moments(stage, next_values)
        extra = bonus(stage, variance, jnp.maximum(at_stage(visits, stage), 1), next_values)
        q = (at_stage(rewards, stage) + mean + extra).reshape(structure.available.shape[1:])
        if policy is None:
            return q, best_value(clip(stage, q), at_stage(structure.available, stage))
        return q, (clip(stage, q) * at_stage(policy, stage)).sum(-1)

    return backup


def optimistic_values(
    structure: Structure,
    model: Parameters,
    visits: Float[Array, "#stage state action"],
    bonus: Bonus,
    clip: Clip,
    policy: Float[Array, "stage state action"] | None = None,
) -> Values:
    """The clipped Q and V of `optimistic_backup` in a model."""

    def moments(stage: Array, next_values: Array) -> tuple[Array, Array]:
        return structure.layout.moments(
            at_stage(model.transitions, stage), outcome_values(structure, stage, next_values)
        )

    q, v = backward(structure, optimistic_backup(structure, moments, model.rewards, visits, bonus, clip, policy), float)
    return Values(jax.vmap(clip)(jnp.arange(len(q)), q), v)


def explore_optimistically(
    knowledge: Knowledge, rewards: Array, bonus: Bonus, ceiling: float, policy: Array | None = None
) -> Values:
    """Optimistic values of an invented reward, under the empirical transitions."""
    model = knowledge.empirical()._replace(rewards=rewards)
    structure = knowledge.structure.of_visits
    return optimistic_values(
        structure, model, knowledge.row_visits, bonus, lambda _, q: jnp.minimum(q, ceiling), policy
    )
