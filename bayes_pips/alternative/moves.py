"""Hamiltonian moves under a conjugate belief times any factor, at a step size that does not shrink with the dimension.

Each coordinate follows the belief's own force, and pays its error in energy from a reserve of its own (Creutz, 1983),
or turns back if that is empty. So only the error from the factor decides whether a move is accepted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.samplers import uniform_pair

# The log of each gamma variate over its shape, then the logit of each unit reward.
Position = Float[Array, "coordinate"]
# position -> the log of the factor, its gradient, and anything else to keep of that position
Factor = Callable[[Position], tuple[Array, Position, Any]]


def point_at(belief: Belief, position: Position) -> Point:
    logs, logits = belief.split(position)
    return belief.join(belief.concentration * jnp.exp(logs), jax.nn.sigmoid(logits))


def position_of(belief: Belief, point: Point) -> Position:
    (gammas, units), shapes = belief.split(point), belief.concentration
    logs = jnp.where(shapes > 0, jnp.log(jnp.maximum(gammas, 1e-300) / shapes), 0)
    return belief.join(logs, jax.scipy.special.logit(jnp.clip(units, 1e-300, 1 - 1e-16)))


def scales(belief: Belief, tilts: Float[Array, "tilt coordinate"]) -> Position:
    """About the least standard deviation that each coordinate has under these tilts. One that is idle has 0."""

    def of_rewards(tilt: Point) -> Array:
        mean, variance = belief.rewards.tilted(belief.split(tilt)[1]).rough_moments()
        return jnp.minimum(jnp.sqrt(variance) / (mean * (1 - mean)), 1.2)

    shapes = belief.concentration
    # Where a tilt stretches a variate, the belief's force on its log is stiffer by as much.
    stretch = 1 / (1 - belief.split(tilts.max(0))[0].clip(0))
    rows = jnp.where(shapes > 0, jnp.maximum(shapes * stretch, 1) ** -0.5, 0)
    return belief.join(rows, jnp.where(belief.width > 0, jax.vmap(of_rewards)(tilts).min(0), 0))


class _Phase(NamedTuple):
    """`energy` is minus the belief's log density in each coordinate, and `force` is minus its slope."""

    position: Position
    energy: Position
    force: Position

    @classmethod
    def at(cls, belief: Belief, position: Position) -> "_Phase":
        (logs, logits), shapes, rewards = belief.split(position), belief.concentration, belief.rewards
        growth, units = jnp.exp(logs) - 1, jax.nn.sigmoid(logits)
        jacobian = units * (1 - units)
        slope = (rewards.slope - rewards.curvature * (units - rewards.peak)) * jacobian + 1 - 2 * units
        energy = belief.join(shapes * (growth - logs), -rewards.log_kernel(units) - jnp.log(jacobian))
        return cls(position, energy, belief.join(-shapes * growth, slope))


def hamiltonian_move(
    key: PRNGKeyArray, belief: Belief, factor: Factor, position: Position, here: Any, steps: Position, leaps: Any
) -> tuple[Position, Any, Array]:
    """From a `position` at which the factor gives `here`. Gives the next, what is kept there, and the move's chance."""
    noise_key, accept_key = jax.random.split(key)
    first, second = uniform_pair(noise_key, position.shape, jnp.float32)
    momentum, reserve = (2**0.5 * jax.lax.erf_inv(2 * first - 1)).astype(float), -jnp.log(second).astype(float)

    def kicked(momentum: Position, slope: Position) -> tuple[Position, Array]:
        kick = steps * slope / 2
        return momentum + kick, (kick * (momentum + kick / 2)).sum()

    def leap(_: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        phase, momentum, reserve, (_, slope, _), work = carry
        momentum, before = kicked(momentum, slope)
        halfway = momentum + steps * phase.force / 2
        onward = _Phase.at(belief, phase.position + steps * halfway)
        arriving = halfway + steps * onward.force / 2
        left = reserve - (onward.energy - phase.energy) - (arriving**2 - momentum**2) / 2
        phase, momentum, reserve = jax.tree.map(
            lambda new, old: jnp.where(left >= 0, new, old), (onward, arriving, left), (phase, -momentum, reserve)
        )
        there = factor(phase.position)
        momentum, after = kicked(momentum, there[1])
        return phase, momentum, reserve, there, work + before + after

    phase, _, _, there, work = jax.lax.fori_loop(
        0, leaps, leap, (_Phase.at(belief, position), momentum, reserve, here, 0.0)
    )
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(there[0] - here[0] - work, 0)))
    accepted = jax.random.uniform(accept_key) < chance
    position, kept = jax.tree.map(
        lambda new, old: jnp.where(accepted, new, old), (phase.position, there[2]), (position, here[2])
    )
    return position, kept, chance
