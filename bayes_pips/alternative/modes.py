"""The likeliest alternatives: a search for every mode of the posterior given Alt.

A descent finds the cheapest tilt whose mean makes one deviation. The problem is not convex, so descents
start from every deviation, and then from perturbations of the best modes until they stop finding any.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.alternative.starts import Sweep, crossed, extreme_starts, perturbed, stretched, with_cell_at_extreme
from bayes_pips.alternative.tilting import Tilted, divergence, dot, greatest_height, origin, tilt_to
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.samplers import random_key
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# Beyond this a tilt's density has no digits left.
MAX_TILT = 1e14
# A prime, so that the same outcome of neighbouring cells does not fold onto one entry.
_SKETCH = 47
# While the margin is above this share of ε, a descent's first few steps go only halfway.
_FAR_INSIDE, _HALF_STEPS = 0.2, 4
# A perturbation moves at least about this many coordinates.
_DENSE_NOISE = 200


class Modes(NamedTuple):
    """A fixed number of slots. An empty one has infinite cost.

    `cost` is the tilt's KL divergence, near −log Pr of its part of Alt. `margin` is the event's at `mean`.
    """

    cost: Float[Array, "mode"]
    deviation: Int[Array, "mode"]
    strength: Float[Array, "mode"]
    margin: Float[Array, "mode"]
    tilt: Float[Array, "mode coordinate"]
    mean: Float[Array, "mode coordinate"]

    @classmethod
    def empty(cls, slots: int, size: int, xp: Any = jnp) -> "Modes":
        scalars, points = xp.zeros(slots), xp.zeros((slots, size))
        return cls(scalars + xp.inf, scalars.astype("int32"), scalars, scalars, points, points)


class Effort(NamedTuple):
    """How hard to search. The fields are traced, so changing them does not recompile."""

    sweep: Any = True
    longest_sweep: Any = 2**30
    patience: Any = 32
    iterations: Any = 16
    tolerance: Any = 1e-3
    # Modes count as one if their symmetric divergence is below this share of their cost.
    resolution: Any = 2e-3
    # A search that has not settled after this many times its patience gives up.
    patiences: Any = 12
    # Whether to aim past Alt's edge by the tolerance, so that a descent that converges ends inside.
    overshoot: Any = False
    # With ε > 0, a descent that costs this many times the best mode is given up.
    costliest: Any = 2.0
    # With ε > 0, the share of the perturbations that add one cell to a mode, or cross two, in place of noise.
    recombining: Any = 0.2

    @classmethod
    def thorough(cls, event: Event) -> "Effort":
        # With ε > 0 the modes are whole policies, which only perturbation finds.
        return cls(patience=48 if event.exact else 128)

    @classmethod
    def among_many(cls, perturbations: int, tolerance: float) -> "Effort":
        """For ε > 0, where the modes are too many to list and only the cheapest kinds are wanted."""
        coarse = {"resolution": max(10 * tolerance, 2e-3), "costliest": 1.2 + 100 * tolerance, "recombining": 0.65}
        return cls(False, patience=perturbations, patiences=1, iterations=24, tolerance=tolerance, **coarse)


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


class _Found(NamedTuple):
    """The modes so far, with a short sketch of each, so that finding the closest does not read them all."""

    modes: Modes
    sketches: Float[Array, "mode sketch"]


def _sketch(centre: Point, point: Tilted | Modes) -> Float[Array, "sketch"]:
    """A random projection in which squared distances are near symmetric KL divergences."""
    shift = (jnp.sign(point.tilt) * jnp.sqrt(jnp.abs(point.tilt * (point.mean - centre)))).astype(jnp.float32)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(shift))
    return jnp.pad(shift * signs, (0, -len(shift) % _SKETCH)).reshape(-1, _SKETCH).sum(0)


def _nearest(found: _Found, sketch: Array, other: Tilted | Modes) -> tuple[Array, Array]:
    """The slot of the mode with the closest sketch, and its symmetric KL divergence from `other`."""
    modes = found.modes
    slot = jnp.where(jnp.isfinite(modes.cost), ((found.sketches - sketch) ** 2).sum(-1), jnp.inf).argmin()
    distance = (modes.tilt[slot] - other.tilt) @ (modes.mean[slot] - other.mean)
    return slot, jnp.where(jnp.isfinite(modes.cost[slot]), distance, jnp.inf)


def _descend(
    belief: Belief, event: Event, centre: Point, start: Point, deviation: Deviation, effort: Effort, found: _Found
) -> Modes:
    """Linearise the margin, tilt until the linear margin is 0, and repeat. Gives one slot."""
    centre_parameters, known = belief.parameters(centre), found.modes
    give_up = 4 * known.cost.min() + 40 if event.exact else effort.costliest * known.cost.min() + 25

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        tilted, direction, parameters, lagging, _, previous, _, count = carry
        margin, gradient = event.linearise(parameters, deviation)
        # Half the symmetric divergence stands in for the cost, which needs logarithms.
        effort_spent = tilted.tilt @ (tilted.mean - centre) / 2
        slack = 0.05 + effort.tolerance * effort_spent
        aim = jnp.where(effort.overshoot & (tilted.strength > 0), slack / tilted.strength, 0)
        missing = tilted.strength * (margin - aim)
        converged = (jnp.abs(missing) <= slack) & (jnp.abs(effort_spent - previous) <= slack)
        converged &= jnp.where(tilted.strength > 0, -missing < 0.2 * effort_spent, margin > 0)
        hopeless = (count > 2) & (effort_spent - missing > give_up) & (effort_spent > previous / 2)
        # Most descents lead to a mode that is already known, and can stop once they are close to it.
        twin, distance = _nearest(found, _sketch(centre, tilted), tilted)
        redundant = (distance < 0.5 + 0.02 * effort_spent) & (
            effort_spent - missing > known.tilt[twin] @ (known.mean[twin] - centre) / 2 - slack
        )
        done = (count > 0) & ~lagging & (converged | hopeless | redundant | (count >= effort.iterations))

        def advance() -> tuple[Tilted, Parameters]:
            # Averaging ends the cycles that a maximum over actions or shared stages can cause.
            # A step that went further into Alt than it aimed is no cycle, and the next may do so again.
            gaining = (margin > 2 * aim) & (effort_spent < previous) & (not event.exact)
            share = jnp.where((count < 2) | gaining, 1, jnp.where(count < 6, 0.6, 0.3))
            averaged = jax.tree.map(lambda old, new: old + share * (new - old), direction, gradient)
            here = dot(averaged, parameters)
            target = _within_reach(belief, averaged, here, here - margin + aim)
            shift = jnp.abs(target - dot(averaged, centre_parameters))
            precision = jnp.maximum(0.2 * effort.tolerance * shift, 0.05 * jnp.minimum(jnp.abs(target - here), shift))
            return tilt_to(belief, averaged, target, tilted.strength, precision, 0.2 * effort.tolerance), averaged

        tilted, direction = jax.lax.cond(done, lambda: (tilted, direction), advance)
        # Far inside Alt the tangent overrates the poorly known cells, and a whole step would lose the rival.
        lagging = (margin > _FAR_INSIDE * event.threshold) & (count < _HALF_STEPS * (not event.exact))
        return (
            tilted,
            direction,
            _stepped(parameters, belief.parameters(tilted.mean), lagging),
            lagging,
            jnp.where(redundant & ~converged, -jnp.inf, margin),
            effort_spent,
            done,
            count + 1,
        )

    direction = jax.tree.map(jnp.zeros_like, centre_parameters)
    untilted = Tilted(jnp.zeros(()), jnp.zeros(belief.size), start)
    first: Any = (untilted, direction, belief.parameters(start), False, 0.0, 0.0, False, 0)
    tilted, *_, margin, _, _, _ = jax.lax.while_loop(lambda carry: ~carry[-2], iterate, first)
    cost = divergence(belief, tilted.tilt)
    shortfall = -tilted.strength * margin
    arrived = jnp.where(tilted.strength > 0, shortfall < 0.4 * cost, margin > 0)
    usable = arrived & jnp.isfinite(cost) & (jnp.abs(tilted.tilt).max() < MAX_TILT)
    cost = jnp.where(usable, cost + jnp.maximum(shortfall, 0), jnp.inf)
    return Modes(cost, deviation, tilted.strength, margin, tilted.tilt, tilted.mean)


def roughly_likeliest(belief: Belief, event: Event, draw: Parameters) -> Parameters:
    """With ε > 0, three steps of a descent from a draw. That is cheap enough for an agent's loop."""
    centre = belief.parameters(origin(belief))

    def step(_: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        parameters, tilted = carry
        margin, gradient = event.linearise(parameters)
        here, base = dot(gradient, parameters), dot(gradient, centre)
        # A tangent may put the centre itself in Alt, and would then say nothing of where to look.
        least = base + 0.2 * jnp.maximum(here - base, 0.2 * event.threshold)
        target = _within_reach(belief, gradient, here, jnp.maximum(here - margin, least))
        tilted = tilt_to(belief, gradient, target, tilted.strength, 0.03 * jnp.abs(target - base), 1e-2)
        return _stepped(parameters, belief.parameters(tilted.mean), margin > _FAR_INSIDE * event.threshold), tilted

    untilted = Tilted(jnp.zeros(()), jnp.zeros(belief.size), origin(belief))
    return belief.parameters(jax.lax.fori_loop(0, 3, step, (draw, untilted))[1].mean)


def _within_reach(belief: Belief, gradient: Parameters, here: Array, target: Array) -> Array:
    return jnp.minimum(target, here + 0.8 * (greatest_height(belief, gradient) - here))


def _stepped(old: Parameters, new: Parameters, halfway: Array) -> Parameters:
    return jax.tree.map(lambda old, new: new + halfway * (old - new) / 2, old, new)


def _insert(found: _Found, centre: Point, mode: Modes, resolution: Any) -> tuple[_Found, Array, Array]:
    """Keep a mode in place of its twin or of the costliest. Gives the log mass gained, and that dropped."""
    modes, sketch = found.modes, _sketch(centre, mode)
    nearest, distance = _nearest(found, sketch, mode)
    twin = distance < 0.5 + resolution * mode.cost
    slot = jnp.where(twin, nearest, modes.cost.argmax())
    better = mode.cost < modes.cost[slot]
    gained = jnp.where(better & ~twin, -mode.cost, -jnp.inf)
    dropped = jnp.where(twin, -jnp.inf, -jnp.maximum(mode.cost, modes.cost[slot]))
    slot = jnp.where(better, slot, len(modes.cost))
    found = jax.tree.map(lambda column, entry: column.at[slot].set(entry, mode="drop"), found, _Found(mode, sketch))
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
        sweep = Sweep.of_cells(belief, event, given)
    swept = given + jnp.minimum(effort.sweep * (sweep.length + 2 * sweep.again * vague.any()), effort.longest_sweep)

    def at_extreme(point: Point, rank: Array) -> Point:
        return with_cell_at_extreme(belief, point, extremes, sweep.shape, sweep.order[0, rank])

    def choose_start(modes: Modes, index: Array) -> tuple[Point, Deviation]:
        def from_given() -> tuple[Point, Deviation]:
            return starts.mean[index], starts.deviation[index]

        def from_sweep() -> tuple[Point, Deviation]:
            if not event.exact:
                return at_extreme(centre, index - given), jnp.int32(-1)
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
        mode = _descend(belief, event, centre, *choose_start(modes, index), effort, found)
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

    nothing = _Found(Modes.empty(*starts.tilt.shape), jnp.zeros((given, _SKETCH), jnp.float32))
    found, index, last_gain, dropped = jax.lax.while_loop(
        unfinished, step, (nothing, following(jnp.array(0)), swept, jnp.array(-jnp.inf))
    )
    return Search(found.modes, index >= last_gain + effort.patience, dropped)


compiled_search = compiled()(search)


def find_modes(belief: Belief, event: Event, generator: np.random.Generator, effort: Effort | None = None) -> Search:
    """A search from scratch, by default a thorough one."""
    empty = Modes.empty(slot_count(event, belief.size), belief.size, np)
    return compiled_search(random_key(generator), belief, event, empty, effort or Effort.thorough(event))
