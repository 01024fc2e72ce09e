"""The sharpened challenger for a prior that ties cells together: it moves all that they share at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.alternative.gaps import Cells
from bayes_pips.alternative.margins import leads, linearised
from bayes_pips.inference.program import Position
from bayes_pips.inference.targets import FullTarget
from bayes_pips.inference.tracking import Approximation, log_posterior

# Each response weighs the deviations that look cheapest, and those that lead in some draws of a widened posterior.
_CHEAPEST, _DRAWN = 5, 3
_STEPS = 5
# Beyond this many coordinates, as many random directions stand in for them when the deviations are ranked.
_PROBES = 32


def joint_information(
    key: PRNGKeyArray, target: FullTarget, normal: Approximation, event: Event, depth: Array
) -> tuple[Cells, Float[Array, ""]]:
    """Each cell's KL divergence to the likeliest alternatives, averaged with weights ∝ exp(−cost), and the least cost.

    An alternative moves along Σ∇gap, so a poor action earns a reward if it tells of a close decision. `depth` is the
    last such least cost.
    """
    normal, top, _ = normal.uphill(target)
    probe_key, draw_key = jax.random.split(key)
    noise = jax.random.normal(draw_key, (_DRAWN, len(normal.centre))) @ normal.root.T
    draws = normal.centre + jnp.sqrt(1 + depth) * noise
    cheapest = _cheapest_deviations(probe_key, target, normal, event)
    starts = jnp.concatenate([jnp.tile(normal.centre, (len(cheapest), 1)), draws])
    deviations = jnp.concatenate([cheapest, jax.vmap(lambda draw: _leading(target, event, draw))(draws)])
    points, costs = jax.vmap(_likeliest, (None, None, None, 0, 0))(target, normal, event, starts, deviations)
    here, costs = target.parameters(normal.centre), costs + top
    divergences = jax.vmap(lambda point: target.knowledge.divergence(here, target.parameters(point), 1e-12))(points)
    usable = jnp.isfinite(costs) & jnp.isfinite(divergences).all((1, 2, 3)) & event.deviations.ravel()[deviations]
    weights, least = jax.nn.softmax(-costs, where=usable), costs.min(where=usable, initial=jnp.inf)
    information = jnp.tensordot(jnp.where(usable, weights, 0), jnp.nan_to_num(divergences), 1)
    return information, jnp.where(usable.any(), jnp.maximum(least, 0), 0)


def _leading(target: FullTarget, event: Event, position: Position) -> Deviation:
    parameters = target.parameters(position)
    return leads(event, parameters).argmax().astype(jnp.int32) if event.exact else event.leading_deviation(parameters)


def _cheapest_deviations(key: PRNGKeyArray, target: FullTarget, normal: Approximation, event: Event) -> Array:
    directions = normal.root.T
    if len(directions) > _PROBES:
        directions = jax.random.normal(key, (_PROBES, len(directions))) @ directions / _PROBES**0.5
    advantages, change = jax.linearize(lambda position: event.advantages(target.parameters(position)), normal.centre)
    variances = (jax.vmap(change)(directions) ** 2).sum(0)
    uncertain = event.deviations & (variances > event.exact * event.threshold**2)
    costs = jnp.where(uncertain, jnp.minimum(advantages, 0) ** 2 / variances, jnp.inf).ravel()
    return jax.lax.top_k(-costs, min(_CHEAPEST, len(costs)))[1]


def _likeliest(
    target: FullTarget, normal: Approximation, event: Event, start: Position, deviation: Deviation
) -> tuple[Position, Array]:
    """Go to the nearest zero of the margin's tangent, a few times. Gives that point, and minus the log density."""

    def step(point: Position, share: Array) -> tuple[Position, tuple[Any, ...]]:
        margin, gradient = linearised(target, event, point, deviation)
        whitened = gradient @ normal.root
        spread = jnp.linalg.norm(whitened)
        distance = jnp.maximum(gradient @ (point - normal.centre) - margin, 0) / spread
        direction = normal.root @ whitened / spread
        moved = point + share * (normal.centre + distance * direction - point)
        return moved, (point, direction, distance, -margin * distance / spread)

    shares = jnp.array([1.0] * 2 + [0.7] * (_STEPS - 2))
    point, direction, distance, rest = (part[-1] for part in jax.lax.scan(step, start, shares)[1])
    # At a near tie the likeliest point is the centre itself, but a draw given Alt is a deviation's width beyond.
    return normal.centre + jnp.hypot(distance, 1) * direction, jnp.abs(rest) - log_posterior(target, point)
