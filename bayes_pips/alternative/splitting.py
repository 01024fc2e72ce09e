"""Pr(Alt) by multilevel splitting (Au and Beck, 2001), for when Alt is a crowd of modes that no mixture covers.

The margin's level rises to 0. At each level the particles below it are replaced by copies of the others, and
all move under the posterior above the level. Small gaps lead at first, so a mode with a large gap can be lost:
this is a check on tilting's estimate, and replaces it only where it is not lower.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.tilting import variances
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.belief import Belief, Point
from bayes_pips.inference.resampling import systematic_resample
from bayes_pips.inference.samplers import random_key, uniform_pair
from bayes_pips.precision import compiled

_SURVIVORS = 0.4
_MOVES = 7
_ACCEPTANCE = 0.35
_MAX_LEVELS = 150
_MIN_FAMILIES = 6
_CHUNK = 64


@compiled()
def _move(
    key: PRNGKeyArray, points: Array, belief: Belief, event: Event, level: Array, step: Array, moves: int
) -> tuple[Array, ...]:
    """Each coordinate takes a Metropolis step under the posterior, and all are kept if the margin stays above."""
    row_scale = 1 / jnp.sqrt(jnp.maximum(belief.concentration, 0.1))
    unit_scale = jnp.sqrt(belief.split(variances(belief, jnp.zeros(belief.size)))[1])

    def one(key: PRNGKeyArray, point: Point, margin: Array) -> tuple[Point, Array, Array]:
        direction, chance = uniform_pair(key, (belief.size,), jnp.float32)
        # Cubing makes most steps small and a few large, which lets single cells take over from one another.
        jumps, thresholds = belief.split(step * (2 * direction - 1) ** 3), belief.split(jnp.log(chance))
        gammas, units = belief.split(point)
        new_gammas, new_units = gammas * jnp.exp(row_scale * jumps[0]), units + unit_scale * jumps[1]
        row_gain = belief.concentration * row_scale * jumps[0] - (new_gammas - gammas)
        unit_gain = belief.rewards.log_kernel(new_units) - belief.rewards.log_kernel(units)
        gammas = jnp.where(thresholds[0] < row_gain, new_gammas, gammas)
        units = jnp.where((thresholds[1] < unit_gain) & (new_units > 0) & (new_units < 1), new_units, units)
        new_margin = event.margin(belief.assemble(gammas, units))
        accepted = new_margin > level
        return (
            jnp.where(accepted, belief.join(gammas, units), point),
            jnp.where(accepted, new_margin, margin),
            accepted,
        )

    def sweep(count: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        keys = jax.random.split(jax.random.fold_in(key, count), len(points))
        moved, margins, accepted = jax.vmap(one)(keys, *carry[:2])
        return moved, margins, carry[2] + accepted.mean(dtype=float) / moves

    margins = jax.vmap(lambda point: event.margin(belief.parameters(point)))(points)
    return jax.lax.fori_loop(0, moves, sweep, (points, margins, 0.0))


def by_splitting(
    belief: Belief, event: Event, points: np.ndarray, for_draws: bool, generator: np.random.Generator
) -> Estimate:
    """Carry plain posterior draws, a multiple of 64 of them, into Alt. `for_draws` then moves the copies apart."""
    count = len(points)
    families, log_prob, level, step = np.arange(count), 0.0, -np.inf, 2.0
    for levels in range(_MAX_LEVELS):
        moves = 0 if levels == 0 else _MOVES * (8 * for_draws if level == 0 else 1)
        chunks = [
            _move(random_key(generator), chunk, belief, event, np.float64(level), np.float64(step), moves)
            for chunk in np.split(points, count // _CHUNK)
        ]
        points, margins = (np.concatenate([chunk[part] for chunk in chunks]) for part in (0, 1))
        if levels:
            step = min(step * np.exp(2 * (np.mean([float(chunk[2]) for chunk in chunks]) - _ACCEPTANCE)), 4)
        if level == 0:
            break
        level = min(float(np.quantile(margins, 1 - _SURVIVORS, method="lower")), 0)
        above = margins > level
        if not above.any():
            break
        log_prob += np.log(above.mean())
        chosen = np.flatnonzero(above)[systematic_resample(np.ones(above.sum()), count, generator)]
        points, families = points[chosen], families[chosen]
    # Descendants of different first draws are nearly independent (Chan and Lai, 2013).
    effective = float(count**2 / (np.bincount(families) ** 2).sum())
    doubt = ""
    if level < 0 or not above.any():
        doubt = "splitting did not reach the alternative set"
    elif effective < _MIN_FAMILIES:
        doubt = f"splitting's particles descend from about {effective:.0f} draws"
    return Estimate(
        float(log_prob), effective**-0.5, "splitting", count * levels, effective, np.nan, doubt, points, np.zeros(count)
    )
