"""Plain posterior draws: a pilot that chooses the estimator, and Pr(Alt) by counting where it is large."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.alternative.budget import affordable_gradients, is_large
from bayes_pips.alternative.descent import Effort
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.modes import find_modes
from bayes_pips.alternative.weights import MIN_EFFECTIVE_DRAWS, Estimate, Reservoir
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.samplers import batch_size, random_key
from bayes_pips.parallel import core_count
from bayes_pips.precision import compiled, in_float64

# Counting is the quicker method when at least this share of draws is in Alt.
COMMON = 0.06
_SHARED_BATCH = 2**18
# A crowd needs more deviations than this. Its loss is this many standard deviations, and worth this many nats.
_FEW_DEVIATIONS, _CROWD, _CROWD_NATS = 32, 1.5, 4


@compiled(static_argnums=4)
def _plain_batch(key: PRNGKeyArray, index: int, belief: Belief, event: Event, size: int) -> tuple[Array, ...]:
    points = jax.vmap(lambda key: belief.join(*belief.variates(key)))(
        jax.random.split(jax.random.fold_in(key, index), size)
    )
    margins = jax.vmap(lambda point: event.margin(belief.parameters(point)))(points)
    return points, jnp.where(margins > 0, 0, -jnp.inf), margins


@compiled()
def _margin_at_mean(belief: Belief, event: Event) -> Array:
    return event.margin(belief.mean())


# (key, index) -> points and their log weights, and perhaps more
Batches = Callable[[PRNGKeyArray, int], tuple[Array, ...]]


def counting_batches(belief: Belief, event: Event, size: int | None = None) -> Batches:
    return lambda key, index: _plain_batch(key, index, belief, event, size or batch_size(belief.size))


def _in_order(batch: Callable[[int], Any], indices: range, workers: int) -> Iterator[Any]:
    if workers == 1:
        yield from map(batch, indices)
        return
    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(in_float64(lambda index: jax.block_until_ready(batch(index))), indices)


def fill(batch: Batches, draws: int, keep: int, generator: np.random.Generator) -> tuple[Reservoir, list[list[Array]]]:
    reservoir, key = Reservoir(keep, generator), random_key(generator)
    first = batch(key, 0)
    later, extras = range(1, -(-draws // len(first[1]))), []
    # Large batches are worth sharing out over the cores.
    workers = core_count(None) if first[0].size > _SHARED_BATCH else 1
    for points, log_weights, *extra in chain([first], _in_order(partial(batch, key), later, workers)):
        reservoir.add(np.asarray(points), np.asarray(log_weights))
        extras.append(extra)
    return reservoir, extras


class Pilot:
    """A few plain draws, which show what kind of problem this is before any estimator is tried."""

    def __init__(self, belief: Belief, event: Event, generator: np.random.Generator, draws: int = 256) -> None:
        self._belief, self._event, self._generator = belief, event, generator
        draws = min(draws, max(affordable_gradients(belief, event) // 16, 32))
        self.reservoir, margins = fill(counting_batches(belief, event), draws, 0, generator)
        self._margins = np.concatenate([own for (own,) in margins])
        self.hits = int((self._margins > 0).sum())
        self.share = self.hits / len(self._margins)

    @cached_property
    def crowd_loss(self) -> float:
        """With ε > 0, what the posterior's noise adds to a typical draw's loss."""
        return float(np.median(self._margins) - _margin_at_mean(self._belief, self._event))

    def favours_annealing(self) -> bool:
        """With ε > 0, if the MDP is large, or that loss is the sum of many and more than a mixture can make up for."""
        if self._event.exact or is_large(self._belief, self._event):
            return not self._event.exact
        spread = np.ptp(np.quantile(self._margins, [0.16, 0.84])) / 2
        if jax.device_get(self._event).deviations.sum() <= _FEW_DEVIATIONS or self.crowd_loss <= _CROWD * spread:
            return False
        effort = Effort.rough()._replace(patiences=2)
        modes = jax.device_get(find_modes(self._belief, self._event, self._generator, effort).modes)
        return bool(self.crowd_loss * modes.strength[modes.cost.argmin()] > _CROWD_NATS)


def by_counting(belief: Belief, event: Event, pilot: Pilot, goal: Goal, generator: np.random.Generator) -> Estimate:
    """The share of plain draws in Alt. If the pilot has enough of them, it is the answer."""
    if not goal.keep and pilot.hits >= max(goal.stderr**-2, 2 * MIN_EFFECTIVE_DRAWS):
        return pilot.reservoir.estimate("counting")
    draws = goal.draws(pilot.share, 2 * affordable_gradients(belief, event))
    return fill(counting_batches(belief, event), draws, goal.keep, generator)[0].estimate("counting")


def plain_points(belief: Belief, event: Event, count: int, generator: np.random.Generator) -> np.ndarray:
    key, size = random_key(generator), batch_size(belief.size)
    return np.concatenate([_plain_batch(key, index, belief, event, size)[0] for index in range(count // size)])
