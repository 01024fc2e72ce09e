"""Exponential tilts of a belief, and the cheapest one that moves its mean by a given amount.

A tilt θ multiplies the density of a point by exp(θ·point). A row's variates become Gamma(α, rate 1 − θ),
and a mean reward's truncated normal shifts.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.planning import Parameters

_MAX_STEPS = 60


class Tilted(NamedTuple):
    """The belief tilted by `strength` (λ) times a gradient."""

    strength: Float[Array, ""]
    tilt: Point
    mean: Point


def dot(gradient: Parameters, parameters: Parameters) -> Float[Array, ""]:
    return (gradient.transitions * parameters.transitions).sum() + (gradient.rewards * parameters.rewards).sum()


def origin(belief: Belief) -> Point:
    """The point from which tilts are measured, to keep their products small."""
    return belief.join(belief.concentration, belief.rewards.peak)


def log_normaliser(belief: Belief, tilt: Point) -> Float[Array, ""]:
    """log E exp(θ·(point − origin))."""
    row_tilt, reward_tilt = belief.split(tilt)
    return reward_log_normaliser(belief.rewards, reward_tilt) - (belief.concentration * row_excess(row_tilt)).sum()


def row_excess(row_tilt: Array) -> Array:
    return jnp.log(1 - row_tilt) + row_tilt


def reward_log_normaliser(before: UnitNormal, tilt: Array) -> Float[Array, ""]:
    after = before.tilted(tilt)
    lift = before.log_kernel(after.peak) + tilt * (after.peak - before.peak)
    return (lift + after.log_mass() - before.log_mass()).sum()


def divergence(belief: Belief, tilt: Point) -> Float[Array, ""]:
    """KL(tilted belief ‖ belief)."""
    row_tilt, reward_tilt = belief.split(tilt)
    rows = belief.concentration * (row_tilt / (1 - row_tilt) + jnp.log(1 - row_tilt))
    return rows.sum() + belief.rewards.tilted(reward_tilt).divergence_from(belief.rewards).sum()


def sample_tilted(key: PRNGKeyArray, belief: Belief, tilt: Point) -> Point:
    row_tilt, reward_tilt = belief.split(tilt)
    gammas, units = belief.with_rewards(belief.rewards.tilted(reward_tilt)).variates(key)
    return belief.join(gammas / (1 - row_tilt), units)


def variances(belief: Belief, tilt: Point) -> Point:
    row_tilt, reward_tilt = belief.split(tilt)
    return belief.join(
        belief.concentration / (1 - row_tilt) ** 2, belief.rewards.tilted(reward_tilt).rough_moments()[1]
    )


def covariance(belief: Belief, point: Point, tilt: Point, one: Parameters, other: Parameters) -> Float[Array, ""]:
    """Of two linear functions of the parameters under a tilt whose mean is `point`, to first order."""
    pull_back = jax.vjp(belief.parameters, point)[1]
    return (pull_back(one)[0] * pull_back(other)[0]) @ variances(belief, tilt)


def _total(belief: Belief, rows: Array) -> Array:
    return belief.layout.spread(belief.layout.total(rows))


def _maximum(belief: Belief, rows: Array) -> Array:
    return belief.layout.spread(belief.layout.maximum(rows))


def _row_denominators(belief: Belief, shortfall: Array, tolerance: Any) -> Array:
    """u + shortfall, with each row's u such that concentration/(u + shortfall) sums to 1."""
    concentration = belief.concentration
    total = _total(belief, concentration)
    by_jensen = total - _total(belief, concentration * shortfall) / total
    lower_bound = jnp.maximum(by_jensen, _maximum(belief, concentration - shortfall))

    def newton(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # The reciprocal of the sum is concave and nearly linear in u, so these steps rise to the root.
        level, _, steps = carry
        inverse = 1 / (level + shortfall)
        mass = _total(belief, concentration * inverse)
        slope = _total(belief, concentration * inverse**2)
        return level + mass * (mass - 1) / slope, (mass - 1).max(), steps + 1

    def unsolved(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[1] > tolerance) & (carry[2] < _MAX_STEPS)

    start: Any = (lower_bound, jnp.inf, 0)
    return jax.lax.while_loop(unsolved, newton, start)[0] + shortfall


def tilt_along(belief: Belief, gradient: Parameters, strength: Array, tolerance: Any) -> tuple[Tilted, Array, Array]:
    """Tilt by λ·gradient. Also gives gradient·mean, and its derivative in λ."""
    concentration = belief.concentration
    possible = concentration > 0
    row_gradient, reward_gradient = belief.slopes(gradient)
    top = _maximum(belief, jnp.where(possible, row_gradient, -jnp.inf))
    behind = jnp.where(possible, top - row_gradient, 0)
    denominators = _row_denominators(belief, strength * behind, tolerance)
    rows = concentration / denominators
    mass, total = _total(belief, rows), _total(belief, concentration)
    # A rate that rounds to 0 would make the gamma variate infinite.
    rates = jnp.where(possible, jnp.maximum(denominators * mass / total, 1e-15), 1)
    response = rows / denominators
    centre = _total(belief, response * behind) / _total(belief, response)
    units, spread = belief.rewards.tilted(strength * reward_gradient).rough_moments()
    tilted = Tilted(
        strength, belief.join(1 - rates, strength * reward_gradient), belief.join(rows * total / mass, units)
    )
    height = dot(gradient, belief.assemble(rows, units))
    return tilted, height, (response * (behind - centre) ** 2).sum() + (spread * reward_gradient**2).sum()


def tilt_to(belief: Belief, gradient: Parameters, target: Array, guess: Array, slack: Array, tolerance: Any) -> Tilted:
    """The tilt along `gradient` whose mean has gradient·mean within `slack` of `target`, or none if it is above."""

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, strength, low, high, _, steps = carry
        tilted, height, slope = tilt_along(belief, gradient, strength, tolerance)
        short = target - height
        low, high = jnp.where(short > 0, strength, low), jnp.where(short > 0, high, strength)
        newton = strength + short / slope
        # Newton's steps can be wild: an outcome that was never seen only responds past a critical λ.
        bracketed = jnp.where(low > 0, jnp.where(high < jnp.inf, jnp.sqrt(low * high), 30 * low), high / 30)
        trusted = (newton > low) & (newton < high) & ((strength == 0) | (newton < 30 * strength)) & (steps % 4 < 3)
        untried = (low < 0) & (newton <= 0)
        following = jnp.where(untried, 0, jnp.where(trusted, newton, bracketed))
        done = (jnp.abs(short) <= slack) | (high == 0) | ~(following < 1e100)
        return tilted, following, low, high, done, steps + 1

    nothing = Tilted(guess, jnp.zeros(belief.size), jnp.zeros(belief.size))
    start = (nothing, guess, -1e-300, jnp.inf, False, 0)
    return jax.lax.while_loop(lambda carry: ~carry[4] & (carry[5] < _MAX_STEPS), step, start)[0]


def greatest_height(belief: Belief, gradient: Parameters) -> Float[Array, ""]:
    """The supremum of gradient·parameters over the belief's support."""
    rows, units = belief.slopes(gradient)
    best_rows = belief.layout.maximum(jnp.where(belief.concentration > 0, rows, -jnp.inf))
    return best_rows.sum() + jnp.maximum(units, 0).sum() + (gradient.rewards * belief.low).sum()
