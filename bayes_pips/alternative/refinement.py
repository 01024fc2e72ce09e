"""Tilts fitted to draws in Alt, for the parts of it that the modes do not cover.

When many small losses add up, Alt is a crowd of similar modes, too many to list. One tilt along their
average gradient then covers them all. Averaging over groups of several sizes covers the cases in between.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_pips.alternative.descent import MAX_TILT, Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.tilting import dot, tilt_to, variances
from bayes_pips.inference.belief import Belief
from bayes_pips.precision import compiled

FITTED_DRAWS = 192
_GROUP_SIZES = (FITTED_DRAWS, 64, 24, 8, 1, 48, 16, 1)


@compiled(static_argnums=4)
def fit_tilts(
    belief: Belief, event: Event, points: Float[Array, "draw coordinate"], shares: Float[Array, "draw"], count: int
) -> Modes:
    """For each of the first `count` draws, the tilt whose mean matches those of the draws most like it.

    The cost is 0 for a usable tilt.
    """
    parameters = jax.vmap(belief.parameters)(points)
    gradients = jax.vmap(lambda draw: event.linearise(draw)[1])(parameters)
    directions = jax.vmap(lambda point, gradient: jax.vjp(belief.parameters, point)[1](gradient)[0])(points, gradients)
    directions *= jnp.sqrt(variances(belief, jnp.zeros(belief.size)))
    directions /= jnp.maximum(jnp.linalg.norm(directions, axis=-1, keepdims=True), 1e-300)
    likeness = directions[:count] @ directions.T
    ranks = (likeness[:, None, :] > likeness[:, :, None]).sum(-1)
    groups = shares * (ranks < np.resize(_GROUP_SIZES, count)[:, None])
    groups /= groups.sum(-1, keepdims=True)
    averages = jax.tree.map(lambda part: jnp.tensordot(groups, part, 1), (gradients, parameters))

    def fit(average: tuple) -> Modes:
        gradient, centre = average
        target = dot(gradient, centre)
        slack = 0.01 * jnp.abs(target - dot(gradient, belief.mean()))
        strength, tilt, mean = tilt_to(belief, gradient, target, jnp.zeros(()), slack, 1e-3)
        cost = jnp.where(jnp.abs(tilt).max() < MAX_TILT, 0, jnp.inf)
        return Modes(cost, event.leading_deviation(centre), strength, jnp.zeros(()), tilt, mean)

    return jax.lax.map(fit, averages)
