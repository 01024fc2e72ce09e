"""One descent: from a start to the cheapest tilt nearby whose mean is in Alt."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_pips.alternative.event import Deviation, Event
from bayes_pips.alternative.tilting import Tilted, covariance, divergence, dot, greatest_height, origin, tilt_to
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.mdp.planning import Parameters

# Beyond this a tilt's density has no digits left.
MAX_TILT = 1e14
# A prime, so that the same outcome of neighbouring cells does not fold onto one entry.
_SKETCH = 47
# While the margin is above this share of ε, a descent's first few steps go only halfway.
_FAR_INSIDE, _HALF_STEPS = 0.2, 4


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
    # With ε > 0, the most cells to start from, and the rank of the first.
    longest_sweep: Any = 256
    first_cell: Any = 0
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
        if event.tied is not None:
            return cls(patience=64, iterations=40)
        return cls(patience=48 if event.exact else 128)

    @classmethod
    def rough(cls) -> "Effort":
        return cls(sweep=False, patience=6)

    @classmethod
    def among_many(cls, perturbations: int, tolerance: float) -> "Effort":
        """For ε > 0, where the modes are too many to list and only the cheapest kinds are wanted."""
        coarse = {"resolution": max(10 * tolerance, 2e-3), "costliest": 1.2 + 100 * tolerance, "recombining": 0.65}
        return cls(False, patience=perturbations, patiences=1, iterations=24, tolerance=tolerance, **coarse)


class Found(NamedTuple):
    """The modes so far, with a short sketch of each, so that finding the closest does not read them all."""

    modes: Modes
    sketches: Float[Array, "mode sketch"]

    @classmethod
    def nothing(cls, slots: int, size: int) -> "Found":
        return cls(Modes.empty(slots, size), jnp.zeros((slots, _SKETCH), jnp.float32))


def sketch_of(centre: Point, point: Tilted | Modes) -> Float[Array, "sketch"]:
    """A random projection in which squared distances are near symmetric KL divergences."""
    shift = (jnp.sign(point.tilt) * jnp.sqrt(jnp.abs(point.tilt * (point.mean - centre)))).astype(jnp.float32)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(shift))
    return jnp.pad(shift * signs, (0, -len(shift) % _SKETCH)).reshape(-1, _SKETCH).sum(0)


def nearest_to(found: Found, sketch: Array, other: Tilted | Modes) -> tuple[Array, Array]:
    """The slot of the mode with the closest sketch, and its symmetric KL divergence from `other`."""
    modes = found.modes
    slot = jnp.where(jnp.isfinite(modes.cost), ((found.sketches - sketch) ** 2).sum(-1), jnp.inf).argmin()
    distance = (modes.tilt[slot] - other.tilt) @ (modes.mean[slot] - other.mean)
    return slot, jnp.where(jnp.isfinite(modes.cost[slot]), distance, jnp.inf)


def descend(
    belief: Belief, event: Event, centre: Point, start: Point, deviation: Deviation, effort: Effort, found: Found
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
        twin, distance = nearest_to(found, sketch_of(centre, tilted), tilted)
        redundant = (distance < 0.5 + 0.02 * effort_spent) & (
            effort_spent - missing > known.tilt[twin] @ (known.mean[twin] - centre) / 2 - slack
        )
        done = (count > 0) & ~lagging & (converged | hopeless | redundant | (count >= effort.iterations))

        def advance() -> tuple[Tilted, Parameters]:
            # Averaging ends the cycles that a maximum over actions or shared stages can cause.
            # A step that went further into Alt than it aimed is no cycle, and the next may do so again.
            gaining = (margin > 2 * aim) & (effort_spent < previous) & (not event.exact)
            share = jnp.where((count < 2) | gaining, 1, jnp.where(count < 6, 0.6, 0.3))
            short = aim - margin
            if event.tied is not None:
                at_ridge, outside = (tilted.strength > 0) & (missing < slack), jnp.maximum(-margin, 0)
                share = jnp.where(at_ridge, _share_of_new(belief, tilted, direction, gradient, outside), share)
                short -= at_ridge * (1 - share) * outside
            averaged = jax.tree.map(lambda old, new: old + share * (new - old), direction, gradient)
            here = dot(averaged, parameters)
            target = within_reach(belief, averaged, here, here + short)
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


def _share_of_new(belief: Belief, tilted: Tilted, old: Parameters, new: Parameters, short: Array) -> Array:
    """A deviation has to beat every tied action at once, so its likeliest point lies on a ridge between their margins.

    This is the new gradient's share in the cheapest tilt that gains `short` along it, and loses nothing along the old.
    """
    olds, both, news = (
        covariance(belief, tilted.mean, tilted.tilt, *pair) for pair in ((old, old), (old, new), (new, new))
    )
    added = short / jnp.maximum(news - both**2 / olds, 1e-12 * news)
    return jnp.nan_to_num(added / (added + jnp.maximum(tilted.strength - added * both / olds, 0)), nan=1)


def roughly_likeliest(belief: Belief, event: Event, draw: Parameters) -> Parameters:
    """With ε > 0, three steps of a descent from a draw. That is cheap enough for an agent's loop."""
    centre = belief.parameters(origin(belief))

    def step(_: Any, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        parameters, tilted = carry
        margin, gradient = event.linearise(parameters)
        here, base = dot(gradient, parameters), dot(gradient, centre)
        # A tangent may put the centre itself in Alt, and would then say nothing of where to look.
        least = base + 0.2 * jnp.maximum(here - base, 0.2 * event.threshold)
        target = within_reach(belief, gradient, here, jnp.maximum(here - margin, least))
        tilted = tilt_to(belief, gradient, target, tilted.strength, 0.03 * jnp.abs(target - base), 1e-2)
        return _stepped(parameters, belief.parameters(tilted.mean), margin > _FAR_INSIDE * event.threshold), tilted

    untilted = Tilted(jnp.zeros(()), jnp.zeros(belief.size), origin(belief))
    return belief.parameters(jax.lax.fori_loop(0, 3, step, (draw, untilted))[1].mean)


def within_reach(belief: Belief, gradient: Parameters, here: Array, target: Array, share: float = 0.8) -> Array:
    """The target, or this share of the way to the highest that any tilt can reach."""
    return jnp.minimum(target, here + share * (greatest_height(belief, gradient) - here))


def _stepped(old: Parameters, new: Parameters, halfway: Array) -> Parameters:
    return jax.tree.map(lambda old, new: new + halfway * (old - new) / 2, old, new)
