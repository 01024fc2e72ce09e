"""Where the search for modes starts its descents."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.gaps import deviation_costs
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.mdp.planning import Parameters, choices, occupancy, plan, pool_stages, row_gradient, start_sources

# Past this many cells times coordinates, only the deviations that look cheapest are swept.
_FULL_SWEEP = 10**7
# Noise with less than 1/400 of the widest variance leads back to where it started.
_NOISE_RANGE = 400
# An extreme row has this many more visits to its best or worst outcome.
_PUSH = 30
# A row that is set to an extreme by itself has these odds on that outcome.
_NEARLY_CERTAIN = 20
_RANKED_CELLS = 8192


def extreme_starts(belief: Belief, event: Event) -> tuple[Float[Array, "3 coordinate"], Bool[Array, "coordinate"]]:
    """The mean, the mean with its poorly known coordinates at their best and at their worst, and which those are."""
    structure, concentration, layout = event.structure, belief.concentration, belief.layout
    units, spread = belief.rewards.rough_moments()

    def pushed(sign: Array) -> Point:
        rewards = jnp.clip(units + sign * 12 * spread, 0.01 * units, 1 - 0.01 * (1 - units))

        def improve(_: Any, gammas: Array) -> Array:
            model = belief.assemble(gammas, rewards)
            everywhere = jnp.ones(structure.available.shape)
            worth = row_gradient(structure, everywhere, plan(structure, model).v, len(model.transitions))
            gains = Parameters(worth, jnp.ones_like(model.rewards))
            scores = jnp.where(concentration > 0, sign * belief.slopes(gains)[0], -jnp.inf)
            return concentration + _PUSH * jnp.abs(sign) * (scores == layout.spread(layout.maximum(scores)))

        return belief.join(jax.lax.fori_loop(0, 2, improve, concentration), rewards)

    vague_rows = layout.spread((layout.total(concentration) < 100) & (layout.total(concentration > 0) > 1))
    vague = belief.join(vague_rows & (concentration > 0), (belief.width > 0) & (spread > 2e-3))
    return jax.vmap(pushed)(jnp.array([0.0, 1.0, -1.0])), vague


def stretched(belief: Belief, centre: Point, extreme: Point, cost: Array, scale: Array) -> Point:
    """Further towards an extreme. Beside a mode of this `cost`, a cell with far fewer visits is poorly known too."""
    factor = jnp.maximum(cost / _PUSH * _NOISE_RANGE**-scale, 1)
    gammas, units = belief.split(centre + factor * (extreme - centre))
    return belief.join(gammas, jnp.clip(units, 0.01 * belief.split(centre)[1], 0.99 + 0.01 * belief.split(centre)[1]))


def crossed(belief: Belief, centre: Point, one: Point, other: Point) -> Point:
    """The point with the departures of both from the centre."""
    (gammas, units), (other_gammas, other_units), (middle, middle_units) = map(belief.split, (one, other, centre))
    rows = gammas * other_gammas / jnp.where(middle > 0, middle, 1)
    return belief.join(rows, jnp.clip(units + other_units - middle_units, 0, 1))


def perturbed(
    belief: Belief, point: Point, cost: Array, noise: Float[Array, "coordinate"], scale: Array, share: Array
) -> Point:
    """A random point near `point`, with up to 4·cost times the belief's variance. `noise` and `scale` are uniform.

    Only this `share` of the coordinates move. Among thousands, a mode that needs few is lost if all do.
    """
    widest = 4 * cost + 4
    eta = jnp.minimum(widest, _NOISE_RANGE) ** (1 - jnp.sqrt(scale)) / widest
    gammas, units = belief.split(point)
    within = jnp.where(noise < share, noise / share, 0.5)
    row_noise, reward_noise = belief.split(0.55 * jnp.log(within / (1 - within)))
    inflated = 1 + eta * gammas
    gammas = jnp.where(belief.concentration > 0, inflated * jnp.exp(row_noise / jnp.sqrt(inflated)), 0)
    units = units + reward_noise / jnp.sqrt(eta * belief.rewards.curvature + 25)
    return belief.join(gammas, jnp.clip(1 - jnp.abs(1 - jnp.abs(units)), 0, 1))


def _weak_cells(belief: Belief, event: Event) -> Float[Array, "2 #stage state action"]:
    """Roughly what it costs for one cell alone to put a draw in Alt: by being better than it seems, and worse."""
    structure, layout, known = event.structure, event.structure.layout, belief.information(1.0)
    values, own = plan(structure, known.mean), choices(structure, event.policy)
    gaps = values.v[..., None] - values.q
    # A rival may take any nearly optimal action on its way.
    weights = (own + jnp.nan_to_num(jax.nn.softmax(-gaps / event.threshold, where=structure.available))) / 2
    reach = occupancy(structure, known.mean.transitions, weights, start_sources(structure)).sum(-1, keepdims=True)
    rows = len(known.row_visits)
    stages = 1 if rows == len(known.reward_visits) == 1 else len(gaps)
    visits = jnp.broadcast_to(reach, gaps.shape)
    slopes, possible = row_gradient(structure, visits, values.v, rows), known.mean.transitions > 0
    spans = sum(layout.maximum(jnp.where(possible, sign * slopes, -jnp.inf)) for sign in (1, -1))
    reward_variances = pool_stages(visits, len(known.reward_visits)) ** 2 * known.reward_noise / known.reward_visits
    row_variances = spans**2 / (4 * known.row_visits)
    variances = jnp.pad(row_variances, [(0, (stages - rows) * (rows > 1)), (0, 0), (0, 0)]) + reward_variances
    needed = event.threshold + pool_stages(visits * jnp.where(structure.available, gaps, 0), stages)
    sides = jnp.stack([pool_stages(side & (visits > 0), stages) > 0 for side in (event.deviations, own)])
    return jnp.where(sides & (variances > 0), needed**2 / (2 * variances), jnp.inf)


def with_cell_at_extreme(belief: Belief, point: Point, extremes: Array, shape: tuple[int, ...], index: Array) -> Point:
    """`index` is into the `shape` of `_weak_cells`."""
    side, cell = jnp.divmod(index, math.prod(shape[1:]))
    chosen, mean = 1.0 * (jnp.arange(math.prod(shape[1:])) == cell).reshape(shape[1:]), belief.parameters(point)
    in_rows = jnp.broadcast_to(belief.layout.spread(pool_stages(chosen, len(mean.transitions))), mean.transitions.shape)
    rows, units = belief.slopes(Parameters(in_rows, pool_stages(chosen, len(mean.rewards))))
    (gammas, own_units), layout = belief.split(point), belief.layout
    row_moves, unit_moves = belief.split(extremes[1 + side] - extremes[0])
    pushes = layout.spread((layout.maximum(rows) > 0) * layout.total(gammas)) * row_moves * _NEARLY_CERTAIN / _PUSH
    return belief.join(gammas + pushes, jnp.where(units > 0, 0.5 + 0.49 * jnp.sign(unit_moves), own_units))


class Sweep(NamedTuple):
    """Starts that are tried in order: `length` of the first row of `order`, and then `again` of each of the others.

    With ε = 0 they are deviations, and each row has its own extreme start. With ε > 0 they are cells to set to an
    extreme, in an array of this `shape`, of which `count` could matter.
    """

    order: Int[Array, "row start"]
    length: Any
    again: Any
    count: Any = 0
    shape: tuple[int, ...] = ()

    @classmethod
    def of_cells(cls, belief: Belief, event: Event, longest: Any) -> "Sweep":
        costs = _weak_cells(belief, event)
        order = jax.lax.top_k(-jnp.log(costs).ravel().astype(jnp.float32), min(costs.size, _RANKED_CELLS))[1]
        count = jnp.minimum(jnp.isfinite(costs).sum(), len(order))
        return cls(order[None], jnp.minimum(count, longest), 0, count, costs.shape)

    @classmethod
    def of_deviations(
        cls,
        key: PRNGKeyArray,
        belief: Belief,
        event: Event,
        extremes: Array,
        deviations: Array,
        slots: int,
        needed: Any,
    ) -> "Sweep":
        count, unranked = event.deviations.sum(), jnp.stack([deviations] * 3)
        if deviations.size * belief.size <= _FULL_SWEEP:
            # At the last stage the margin is linear, so one start finds the only mode.
            return cls(unranked, count, count if event.structure.criterion.infinite else event.deviations[:-1].sum())
        room = min(2 * slots, deviations.size)

        def ranked() -> tuple[Array, Array]:
            costs = deviation_costs(key, belief, event)
            # The approximation misses what poorly known cells can do, which shows in the leads at the extremes.
            leads = jax.lax.map(lambda point: event.advantages(belief.parameters(point)), extremes[1:])
            scores = jnp.concatenate([-costs[None], jnp.where(event.deviations, leads, -jnp.inf)]).reshape(3, -1)
            order = jax.lax.top_k(scores.astype(jnp.float32), room)[1].astype(deviations.dtype)
            return order, (costs < 2 * costs.min() + 20).sum()

        order, wanted = jax.lax.cond(needed, ranked, lambda: (unranked[:, :room], jnp.zeros((), int)))
        return cls(order, jnp.minimum(jnp.clip(wanted, 16, room), count), jnp.minimum(count, 32))
