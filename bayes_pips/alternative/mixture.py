"""Importance proposals for the posterior given Alt: a mixture of tilts, one for each mode.

A tilt alone spreads its draws far to both sides of Alt's edge, while the target hugs that edge, so its
efficiency falls with depth. Each component therefore has a pivot, its most influential coordinate. Given the
other coordinates, the pivot is usually redrawn just past the value at which the deviation starts to pay.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_pips.alternative.descent import Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.tilting import log_normaliser, origin, sample_tilted, variances
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.unit_normal import UnitNormal

# Modes this much costlier than the best cannot matter.
_NEGLIGIBLE = 20.0
# The share of proposals spread evenly over the modes, in case their costs mislead.
_EVEN_SHARE = 0.1
# The share of pivots left as the tilt drew them. It bounds what a wrong edge can add to a weight.
_UNSHARPENED = 0.3


class Mixture(NamedTuple):
    """Components, of which the last is the belief itself. `offset` is log E exp(tilt·point)."""

    log_share: Float[Array, "component"]
    tilt: Float[Array, "component coordinate"]
    offset: Float[Array, "component"]
    deviation: Int[Array, "component"]
    pivot: Int[Array, "component"]
    pivot_mean: Float[Array, "component"]
    pivot_spread: Float[Array, "component"]
    strength: Float[Array, "component"]

    @classmethod
    def of(cls, belief: Belief, modes: Modes, evidence: Array | None = None) -> "Mixture":
        """Shares follow exp(−cost), and half of them the log masses in `evidence`, if given."""
        best = modes.cost.min()
        useful = modes.cost < best + _NEGLIGIBLE
        shares = jax.nn.softmax(-modes.cost, where=useful)
        if evidence is not None:
            shares = (shares + jax.nn.softmax(evidence, where=useful & jnp.isfinite(evidence))) / 2
        shares = (1 - _EVEN_SHARE) * shares + _EVEN_SHARE * useful / jnp.maximum(useful.sum(), 1)
        shares = jnp.append(shares, 0.02 + 0.3 * jnp.exp(-best / 3))
        spreads = jnp.sqrt(jax.vmap(variances, (None, 0))(belief, modes.tilt))
        pivot = (jnp.abs(modes.tilt) * spreads).argmax(-1)
        slots = jnp.arange(len(pivot))
        columns = (
            modes.tilt,
            jax.vmap(log_normaliser, (None, 0))(belief, modes.tilt) + modes.tilt @ origin(belief),
            modes.deviation,
            pivot,
            modes.mean[slots, pivot],
            spreads[slots, pivot],
            modes.strength,
        )
        padded = (jnp.concatenate([column, jnp.zeros_like(column[:1])]) for column in columns)
        return cls(jnp.log(shares / shares.sum()), *padded)

    def log_densities(self, points: Float[Array, "draw coordinate"]) -> Float[Array, "draw component"]:
        """Each component's share times its tilt's density over the belief's."""
        return jnp.tensordot(points, self.tilt, (-1, -1)) - self.offset + self.log_share


class _Edge(NamedTuple):
    """An exponential that starts just short of Alt's edge and decays into it at the signed `rate`."""

    start: Array
    rate: Array


def _edge(belief: Belief, event: Event, mixture: Mixture, component: Array, point: Point) -> _Edge:
    """Locate the edge along the pivot by a Newton step and a secant step. The pivot's own value is not used."""
    pivot, spread = mixture.pivot[component], mixture.pivot_spread[component]
    tilt = mixture.tilt[component, pivot]
    is_pivot = jnp.arange(belief.size) == pivot
    highest = jnp.where(pivot < belief.concentration.size, jnp.inf, 1)
    predicted = tilt / mixture.strength[component]

    def refine(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        value, last_value, last_margin = carry
        margin = event.margin(belief.parameters(jnp.where(is_pivot, value, point)), mixture.deviation[component])
        secant = (margin - last_margin) / (value - last_value)
        slope = jnp.where(secant / predicted > 0.05, secant, predicted)
        return (jnp.clip(value - margin / slope, 1e-9 * spread, highest), value, margin), None

    first: Any = (mixture.pivot_mean[component], jnp.nan, jnp.nan)
    edge = jax.lax.scan(refine, first, length=2)[0][0]
    # Past the edge the belief falls at its own slope there, which is −tilt at the mode.
    density = _Pivot.of(belief, pivot)
    steepness = jnp.clip(-jnp.sign(tilt) * density.slope(edge), 0, 3 * jnp.abs(tilt))
    rate = jnp.sign(tilt) * (0.7 * steepness + 0.5 / spread)
    return _Edge(edge - 0.2 / rate, rate)


class _Pivot(NamedTuple):
    """One coordinate's law under the belief: a gamma if `is_gamma`, else the unit normal."""

    is_gamma: Array
    shape: Array
    reward: UnitNormal

    @classmethod
    def of(cls, belief: Belief, index: Array) -> "_Pivot":
        rows = belief.concentration.size
        reward = UnitNormal(*(part.ravel()[jnp.maximum(index - rows, 0)] for part in belief.rewards))
        return cls(index < rows, belief.concentration.ravel()[jnp.minimum(index, rows - 1)], reward)

    def slope(self, value: Array) -> Array:
        reward = self.reward.slope - self.reward.curvature * (value - self.reward.peak)
        return jnp.where(self.is_gamma, (self.shape - 1) / value - 1, reward)

    def tilted_log_prob(self, tilt: Array, value: Array) -> Array:
        scaled = (1 - tilt) * value
        gamma = self.shape * jnp.log(scaled) - scaled - gammaln(self.shape) - jnp.log(value)
        return jnp.where(self.is_gamma, jnp.where(value > 0, gamma, -jnp.inf), self.reward.tilted(tilt).log_prob(value))


def tilted_draw(key: PRNGKeyArray, belief: Belief, mixture: Mixture, component: Array) -> tuple[Point, Array]:
    """A draw from a component's tilt, and the two uniforms that `sharpen` needs."""
    draw_key, pivot_key = jax.random.split(key)
    return sample_tilted(draw_key, belief, mixture.tilt[component]), jax.random.uniform(pivot_key, (2,))


def sharpen(
    belief: Belief, event: Event, mixture: Mixture, component: Array, point: Point, uniforms: Array
) -> tuple[Point, Float[Array, ""]]:
    """The point with its pivot perhaps redrawn, and the log of the tilt's density over the proposal's there.

    That is −inf outside Alt. Uniforms of 0 leave the point as it is.
    """
    (choice, depth), pivot = uniforms, mixture.pivot[component]
    tilt = mixture.tilt[component, pivot]
    edge = _edge(belief, event, mixture, component, point)
    # Where the tilt is mild it is already efficient.
    sharpened = (jnp.abs(tilt) * mixture.pivot_spread[component] > 1) & jnp.isfinite(edge.start)
    value = jnp.where(sharpened & (choice > _UNSHARPENED), edge.start - jnp.log1p(-depth) / edge.rate, point[pivot])
    inward = (value - edge.start) * edge.rate
    log_sharp = jnp.where(inward >= 0, jnp.log(jnp.abs(edge.rate)) - inward, -jnp.inf)
    log_tilted = _Pivot.of(belief, pivot).tilted_log_prob(tilt, value)
    log_ratio = -jnp.logaddexp(jnp.log(_UNSHARPENED), jnp.log(1 - _UNSHARPENED) + log_sharp - log_tilted)
    point = jnp.where(jnp.arange(belief.size) == pivot, value, point)
    valid = event.contains(belief.parameters(point)) & (~sharpened | jnp.isfinite(log_tilted))
    return point, jnp.where(valid, jnp.where(sharpened, log_ratio, 0), -jnp.inf)


def propose(
    key: PRNGKeyArray, belief: Belief, event: Event, mixture: Mixture, component: Array
) -> tuple[Point, Float[Array, ""]]:
    """A sharpened draw from a component."""
    return sharpen(belief, event, mixture, component, *tilted_draw(key, belief, mixture, component))
