"""A policy that leaves the logged behaviour only on evidence."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_pips.inference.estimate import Estimate, Moments
from bayes_pips.mdp.planning import Structure, at_stage, greedy
from bayes_pips.precision import compiled

# An action's lead over the behaviour is counted less this many standard deviations: its 10% quantile.
_CAUTION = 1.2816


class Recommendation(NamedTuple):
    """`q` and `values` are the policy's own in the mean MDP. `penalties` are what caution took from each action."""

    policy: Any
    values: Any
    q: Moments
    penalties: Any


@compiled()
def recommend(
    structure: Structure,
    estimate: Estimate,
    tried: Bool[Array, "stage state action"],
    habits: Float[Array, "stage state action"],
    tolerance: float,
) -> Recommendation:
    """In each state, the tried action whose lead over the behaviour's mixture has the highest lower bound.

    The lead of a state's usual action is near 0 for certain, so a rare one must show that it is better. Where the
    behaviour is uniform, all leads are about equally uncertain, and the best mean wins.
    """

    def backup(stage: Array, next_values: Array) -> tuple[tuple[Array, Moments, Array], Array]:
        q, habit, allowed = (
            estimate.backup(structure, stage, next_values),
            at_stage(habits, stage),
            at_stage(tried, stage),
        )
        of_mixture = (habit**2 * q.variance).sum(-1, keepdims=True)
        penalties = _CAUTION * jnp.sqrt(((1 - 2 * habit) * q.variance + of_mixture).clip(0))
        # Ties go to the commoner action, and then to the first, whatever the rounding.
        penalties -= tolerance * (habit - 1e-3 * jnp.linspace(0, 1, habit.shape[-1]))
        action = greedy(q.mean - penalties, allowed)
        value = jnp.take_along_axis(q.mean, action[:, None], -1)[:, 0]
        return (action, q, penalties), jnp.where(allowed.any(-1), value, 0)

    def taken(output: tuple[Array, Moments, Array], _: Array) -> tuple[Any, Array]:
        return estimate.parameters.transitions, (output[0][:, None] == jnp.arange(tried.shape[-1])) & tried[0]

    (policy, q, penalties), values = structure.criterion.recurse(structure, backup, taken)
    return Recommendation(policy, values, q, penalties)
