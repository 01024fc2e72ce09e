"""Where the search for modes starts its descents."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.gaps import deviation_costs
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.mdp.planning import Parameters, plan, row_gradient

# Past this many cells times coordinates, only the deviations that look cheapest are swept.
_FULL_SWEEP = 10**7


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
            return concentration + 30 * jnp.abs(sign) * (scores == layout.spread(layout.maximum(scores)))

        return belief.join(jax.lax.fori_loop(0, 2, improve, concentration), rewards)

    vague_rows = layout.spread((layout.total(concentration) < 100) & (layout.total(concentration > 0) > 1))
    vague = belief.join(vague_rows & (concentration > 0), (belief.width > 0) & (spread > 2e-3))
    return jax.vmap(pushed)(jnp.array([0.0, 1.0, -1.0])), vague


def perturbed(belief: Belief, point: Point, cost: Array, noise: Float[Array, "coordinate"], scale: Array) -> Point:
    """A random point near `point`, with up to 4·cost times the belief's variance. `noise` and `scale` are uniform."""
    eta = (4 * cost + 4) ** -jnp.sqrt(scale)
    gammas, units = belief.split(point)
    row_noise, reward_noise = belief.split(0.55 * jnp.log(noise / (1 - noise)))
    inflated = 1 + eta * gammas
    gammas = jnp.where(belief.concentration > 0, inflated * jnp.exp(row_noise / jnp.sqrt(inflated)), 0)
    units = units + reward_noise / jnp.sqrt(eta * belief.rewards.curvature + 25)
    return belief.join(gammas, jnp.clip(1 - jnp.abs(1 - jnp.abs(units)), 0, 1))


def sweep_order(belief: Belief, event: Event, extremes: Array, deviations: Array, slots: int) -> tuple[Array, ...]:
    """The deviations to try from each extreme start, how many from the first, and how many from the others."""
    count = event.deviations.sum()
    if deviations.size * belief.size <= _FULL_SWEEP:
        # At the last stage the margin is linear, so one start finds the only mode.
        return jnp.stack([deviations] * 3), count, event.deviations[:-1].sum()
    costs = jnp.where(event.deviations, deviation_costs(belief, event), jnp.inf)
    # The approximation misses what poorly known cells can do, which shows in the leads at the extremes.
    leads = jax.vmap(lambda point: event.advantages(belief.parameters(point)))(extremes[1:])
    ranks = jnp.concatenate([costs[None], jnp.where(event.deviations, -leads, jnp.inf)]).reshape(3, -1)
    wanted = (costs < 1.5 * costs.min() + 20).sum() if event.exact else 0
    return ranks.argsort(-1), jnp.minimum(jnp.clip(wanted, 16, 2 * slots), count), jnp.minimum(count, 32)
