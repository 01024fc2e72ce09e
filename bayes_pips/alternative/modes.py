"""The likeliest alternatives: a search for every mode of the posterior given Alt.

The problem is not convex, so descents start from each promising deviation, or with ε > 0 from each weak cell, and then
from perturbations of the best modes until they stop finding any.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from bayes_pips.alternative.descent import Effort, Found, Modes, descend, nearest_to, sketch_of
from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.alternative.starts import Sweep, crossed, extreme_starts, perturbed, stretched, with_cell_at_extreme
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.samplers import random_key
from bayes_pips.precision import compiled

# A perturbation moves at least about this many coordinates.
_DENSE_NOISE = 200


class Search(NamedTuple):
    """`settled` is false if new modes were still appearing. `log_dropped` is the mass that found no slot."""

    modes: Modes
    settled: Bool[Array, ""]
    log_dropped: Float[Array, ""]


def slot_count(event: Event, size: int) -> int:
    """Room for a mode for each deviation and some spare, within about 100 MB."""
    horizon, states, actions = event.structure.available.shape
    wanted = horizon * states * (actions - 1) + 16 if event.exact else 128
    return max(min(wanted, 512, 2**23 // size), 16)


def _insert(found: Found, centre: Point, mode: Modes, resolution: Any) -> tuple[Found, Array, Array]:
    """Keep a mode in place of its twin or of the costliest. Gives the log mass gained, and that dropped."""
    modes, sketch = found.modes, sketch_of(centre, mode)
    nearest, distance = nearest_to(found, sketch, mode)
    twin = distance < 0.5 + resolution * mode.cost
    slot = jnp.where(twin, nearest, modes.cost.argmax())
    better = mode.cost < modes.cost[slot]
    gained = jnp.where(better & ~twin, -mode.cost, -jnp.inf)
    dropped = jnp.where(twin, -jnp.inf, -jnp.maximum(mode.cost, modes.cost[slot]))
    slot = jnp.where(better, slot, len(modes.cost))
    found = jax.tree.map(lambda column, entry: column.at[slot].set(entry, mode="drop"), found, Found(mode, sketch))
    return found, gained, dropped


def search(key: PRNGKeyArray, belief: Belief, event: Event, starts: Modes, effort: Effort) -> Search:
    """The modes found from the filled slots of `starts`, then by sweeping the deviations, then by perturbing."""
    deviation_count = event.deviations.sum()
    (deviations,) = jnp.nonzero(event.deviations.ravel(), size=event.deviations.size)
    extremes, vague = extreme_starts(belief, event)
    centre, given = extremes[0], len(starts.cost)
    if event.exact:
        sweep = Sweep.of_deviations(key, belief, event, extremes, deviations, given, effort.sweep)
    else:
        sweep = Sweep.of_cells(belief, event, effort.longest_sweep)
    swept = given + effort.sweep * (sweep.length + 2 * sweep.again * vague.any())

    def at_extreme(point: Point, rank: Array) -> Point:
        return with_cell_at_extreme(belief, point, extremes, sweep.shape, sweep.order[0, rank])

    def choose_start(modes: Modes, index: Array) -> tuple[Point, Deviation]:
        def from_given() -> tuple[Point, Deviation]:
            return starts.mean[index], starts.deviation[index]

        def from_sweep() -> tuple[Point, Deviation]:
            if not event.exact:
                return at_extreme(centre, (index - given + effort.first_cell) % sweep.count), jnp.int32(-1)
            kind, position = jnp.divmod(index - given - sweep.length, jnp.maximum(sweep.again, 1))
            kind, position = jnp.where(kind < 0, 0, kind + 1), jnp.where(kind < 0, index - given, position)
            return extremes[kind], sweep.order[kind, position].astype(jnp.int32)

        def from_perturbation() -> tuple[Point, Deviation]:
            uniforms = jax.random.uniform(jax.random.fold_in(key, index), (belief.size + given + 7,), minval=1e-9)
            noise, luck, (scale, origin_kind, deviation_kind, position, sparsity, reach, cell_kind) = jnp.split(
                uniforms, [belief.size, belief.size + given]
            )
            # The lowest cost after a random handicap: usually one of the best, now and then any.
            parent = ((modes.cost + 1) * luck ** -(position**2)).argmin()
            afresh = jnp.isinf(modes.cost[parent]) | (origin_kind < 0.25)
            # Poorly known cells have many equally cheap settings, which appear only if they start level.
            reset = afresh | (vague & (origin_kind > 0.6))
            cost = jnp.minimum(modes.cost[parent], 1e12)
            extreme = stretched(belief, centre, extremes[(origin_kind * 120).astype(int) % 3], cost, reach)
            parent_point = jnp.where(reset, extreme, modes.mean[parent])
            share = jnp.minimum(_DENSE_NOISE / belief.size, 1) ** jnp.maximum(2 * sparsity - 1, 0)
            point = perturbed(belief, parent_point, cost, noise, scale, share)
            inherited = jnp.where(afresh | (deviation_kind < 0.6), -1, modes.deviation[parent])
            anywhere = deviations[(position * deviation_count).astype(int)].astype(jnp.int32)
            deviation = jnp.where(deviation_kind < 0.2, anywhere, inherited)
            if event.exact:
                return point, deviation
            one_cell = at_extreme(
                jnp.where(reset, centre, parent_point), ((sweep.count + 1) ** scale**0.5 - 1).astype(int)
            )
            # Losses in separate parts of an MDP add up, so the cheapest parts of two modes may make a cheaper one.
            mate = ((modes.cost + 1) * (1 - luck) ** -position).argmin()
            both = crossed(belief, centre, modes.mean[parent], modes.mean[mate])
            recombined = jnp.where((cell_kind < 0.55 * effort.recombining) | (mate == parent), one_cell, both)
            chosen = cell_kind < effort.recombining
            return jnp.where(chosen, recombined, point), jnp.where(chosen, -1, deviation)

        phase = (index >= given).astype(int) + (index >= swept)
        point, deviation = jax.lax.switch(phase, [from_given, from_sweep, from_perturbation])
        return point, jax.lax.cond(
            deviation < 0, lambda: event.leading_deviation(belief.parameters(point)), lambda: deviation
        )

    def following(index: Array) -> Array:
        """The next start from `index` on, passing over empty slots."""
        slots = jnp.arange(given)
        return jnp.maximum(index, jnp.where(jnp.isfinite(starts.cost) & (slots >= index), slots, given).min())

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        found, index, last_gain, dropped = carry
        modes = found.modes
        best, total = modes.cost.min(), jax.nn.logsumexp(-modes.cost)
        mode = descend(belief, event, centre, *choose_start(modes, index), effort, found)
        found, gained, lost = _insert(found, centre, mode, effort.resolution)
        significant = (gained > total - 2.5) & (mode.cost < best * (1 - effort.tolerance) + 2.5)
        last_gain = jnp.where(significant, jnp.maximum(index + 1, swept), last_gain)
        return found, following(index + 1), last_gain, jnp.logaddexp(dropped, lost)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        _, index, last_gain, _ = carry
        return (
            (deviation_count > 0)
            & (index < last_gain + effort.patience)
            & (index < swept + effort.patiences * effort.patience)
        )

    nothing = Found.nothing(*starts.tilt.shape)
    found, index, last_gain, dropped = jax.lax.while_loop(
        unfinished, step, (nothing, following(jnp.array(0)), swept, jnp.array(-jnp.inf))
    )
    return Search(found.modes, index >= last_gain + effort.patience, dropped)


compiled_search = compiled()(search)


def find_modes(belief: Belief, event: Event, generator: np.random.Generator, effort: Effort | None = None) -> Search:
    """A search from scratch, by default a thorough one."""
    empty = Modes.empty(slot_count(event, belief.size), belief.size, np)
    return compiled_search(random_key(generator), belief, event, empty, effort or Effort.thorough(event))
