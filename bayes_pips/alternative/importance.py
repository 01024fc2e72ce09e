"""Pr(Alt) by counting draws where it is large, and by adaptive importance sampling where it is not."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.mixture import Mixture, propose
from bayes_pips.alternative.modes import Effort, Modes, find_modes
from bayes_pips.alternative.refinement import FITTED_DRAWS, fit_tilts
from bayes_pips.alternative.weights import Estimate, Reservoir
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.resampling import effective_size
from bayes_pips.inference.samplers import batch_size, random_key
from bayes_pips.mdp.rollout import choose
from bayes_pips.parallel import core_count
from bayes_pips.precision import compiled, in_float64

_PILOT_DRAWS = 512
# Counting is the quicker method when at least this share of draws is in Alt.
COMMON = 0.06
# Adaptation stops once this share of the pilot's draws is effective.
_EFFICIENT = 0.1
_POOR_FIT = 0.025
_MAX_REFINEMENTS = 2
_MAX_RUNS = 3
_SHARED_BATCH = 2**18
_ROUGH_PATIENCE = 6
_MAX_DRAWS_PER_EFFECTIVE = 30


class Goal(NamedTuple):
    """The standard error to aim for, and how many draws given Alt to keep."""

    stderr: float
    keep: int = 0

    @property
    def effective_draws(self) -> float:
        return max(0.5 / self.stderr**2, 2 * self.keep)

    def draws(self, efficiency: float) -> int:
        efficiency = max(efficiency, 1 / _MAX_DRAWS_PER_EFFECTIVE)
        return int(max((1 - efficiency) / self.stderr**2, 3 * self.keep, 256) / efficiency)


@compiled(static_argnums=4)
def _plain_batch(key: PRNGKeyArray, index: int, belief: Belief, event: Event, size: int) -> tuple[Array, Array]:
    points = jax.vmap(lambda key: belief.join(*belief.variates(key)))(
        jax.random.split(jax.random.fold_in(key, index), size)
    )
    inside = jax.vmap(lambda point: event.contains(belief.parameters(point)))(points)
    return points, jnp.where(inside, 0, -jnp.inf)


@compiled(static_argnums=5)
def _tilted_batch(
    key: PRNGKeyArray, index: int, belief: Belief, event: Event, mixture: Mixture, size: int
) -> tuple[Array, Array, Array]:
    choice_key, draw_key = jax.random.split(jax.random.fold_in(key, index))
    draw = jax.vmap(lambda key, component: propose(key, belief, event, mixture, component))
    points, log_ratios = draw(
        jax.random.split(draw_key, size), choose(jnp.exp(mixture.log_share), jax.random.uniform(choice_key, (size,)))
    )
    densities = mixture.log_densities(points)
    total = jax.nn.logsumexp(densities, -1)
    log_weights = jnp.where(jnp.isfinite(log_ratios), log_ratios - total, -jnp.inf)
    return points, log_weights, jax.nn.logsumexp((log_weights - total)[:, None] + densities, 0)[:-1]


_mixture_of = compiled()(Mixture.of)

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


def _fill(batch: Batches, draws: int, keep: int, generator: np.random.Generator) -> tuple[Reservoir, list[list[Array]]]:
    reservoir, key = Reservoir(keep, generator), random_key(generator)
    first = batch(key, 0)
    later, extras = range(1, -(-draws // len(first[1]))), []
    # Large batches are worth sharing out over the cores.
    workers = core_count(None) if first[0].size > _SHARED_BATCH else 1
    for points, log_weights, *extra in chain([first], _in_order(partial(batch, key), later, workers)):
        reservoir.add(np.asarray(points), np.asarray(log_weights))
        extras.append(extra)
    return reservoir, extras


def by_counting(
    belief: Belief, event: Event, goal: Goal, generator: np.random.Generator, *, insist: bool = False
) -> Estimate | None:
    """The share of plain draws in Alt. Unless told to `insist`, gives None if a pilot finds that too small."""
    batch = counting_batches(belief, event)
    share = np.isfinite(_fill(batch, _PILOT_DRAWS // 2, 0, generator)[0].log_weights).mean()
    if share < COMMON and not insist:
        return None
    return _fill(batch, goal.draws(share), goal.keep, generator)[0].estimate("counting")


class _AdaptiveMixture:
    """Runs the mixture, and learns from each run which components matter and where more are needed."""

    def __init__(self, belief: Belief, event: Event, modes: Modes, generator: np.random.Generator) -> None:
        self._belief, self._event, self._generator = belief, event, generator
        self._modes: Any = jax.tree.map(np.array, modes)
        self._evidence = -self._modes.cost

    def batches(self, belief: Belief, size: int | None = None) -> Batches:
        """Draws from the mixture's tilts of this belief, or of one like it."""
        mixture = _mixture_of(belief, self._modes, self._evidence)
        return lambda key, index: _tilted_batch(
            key, index, belief, self._event, mixture, size or batch_size(belief.size)
        )

    def run(self, draws: int, keep: int = 0) -> Reservoir:
        reservoir, evidence = _fill(self.batches(self._belief), draws, max(keep, FITTED_DRAWS), self._generator)
        self._evidence = logsumexp(np.array(evidence)[:, 0], axis=0) - np.log(reservoir.draws)
        return reservoir

    def refine(self, run: Reservoir) -> None:
        """Replace the components that the run had least use for with tilts fitted to its draws."""
        points, log_weights = (part[:FITTED_DRAWS] for part in run.sample())
        # Flattened weights keep one lucky draw from deciding every fit.
        shares = np.pad(softmax(log_weights / 2), (0, FITTED_DRAWS - len(points)))
        count = min(len(self._evidence) // 4, 32)
        padded = np.resize(points, (FITTED_DRAWS, self._belief.size))
        fitted = jax.device_get(fit_tilts(self._belief, self._event, padded, shares, count))
        slots, log_mass = np.argsort(self._evidence)[:count], logsumexp(self._evidence) - np.log(count)
        for column, entries in zip(self._modes, fitted._replace(cost=fitted.cost - log_mass), strict=True):
            column[slots[fitted.cost == 0]] = entries[fitted.cost == 0]
        self._evidence[slots] = log_mass


def _adapted(belief: Belief, event: Event, generator: np.random.Generator) -> tuple[_AdaptiveMixture, float, str]:
    """Find the modes, and refine the mixture on pilot runs. Gives it, its efficiency, and any doubt."""
    found = find_modes(belief, event, generator)
    doubt = ""
    if not found.settled:
        doubt = "the search was still finding likely alternatives when it stopped"
    elif event.exact and float(found.log_dropped) > logsumexp(-np.asarray(found.modes.cost)) - 3:
        doubt = "there are more likely alternatives than the mixture has room for"
    mixture = _AdaptiveMixture(belief, event, found.modes, generator)
    for refinement in range(_MAX_REFINEMENTS + 1):
        # With ε = 0 the modes alone nearly always fit, and a smaller first pilot shows that.
        pilot = mixture.run(_PILOT_DRAWS // 2 if event.exact and refinement == 0 else _PILOT_DRAWS << refinement)
        efficiency = effective_size(pilot.log_weights) / pilot.draws
        if efficiency > _EFFICIENT or efficiency == 0 or refinement == _MAX_REFINEMENTS:
            break
        mixture.refine(pilot)
    return mixture, efficiency, doubt


def tilting_batches(belief: Belief, event: Event, generator: np.random.Generator) -> tuple[Callable[..., Batches], str]:
    mixture, _, doubt = _adapted(belief, event, generator)
    return mixture.batches, doubt


def by_tilting(belief: Belief, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    """The estimate comes from a fresh run, after the mixture has adapted."""
    mixture, efficiency, doubt = _adapted(belief, event, generator)
    draws = goal.draws(efficiency)
    for _ in range(_MAX_RUNS):
        run = mixture.run(draws, goal.keep)
        result = run.estimate("tilting", doubt)
        if result.ess < _POOR_FIT * run.draws:
            # A mixture that fits this badly may miss much of Alt, and its weights would not show it.
            return replace(
                result, doubt=result.doubt or f"only {result.ess / run.draws:.1%} of the draws are effective"
            )
        if result.doubt == doubt and result.ess >= goal.effective_draws / 2:
            break
        mixture.refine(run)
        draws *= 2
    return result


def rough_log_prob(belief: Belief, event: Event, limit: float, generator: np.random.Generator) -> float:
    """A quick estimate that errs low if anything. It spends more only while it may be below `limit`."""
    hits = np.isfinite(counting_batches(belief, event)(random_key(generator), 0)[1])
    if hits.sum() > 2 and (counted := float(np.log(hits.mean()))) > limit + 2:
        return counted
    modes = find_modes(belief, event, generator, Effort(sweep=False, patience=_ROUGH_PATIENCE)).modes
    log_weights = _AdaptiveMixture(belief, event, modes, generator).batches(belief)(random_key(generator), 0)[1]
    # Leaving out the heaviest draw keeps one lucky weight from deciding.
    return float(np.logaddexp.reduce(np.sort(log_weights)[:-1]) - np.log(len(log_weights)))


def plain_points(belief: Belief, event: Event, count: int, generator: np.random.Generator) -> np.ndarray:
    key, size = random_key(generator), batch_size(belief.size)
    return np.concatenate([_plain_batch(key, index, belief, event, size)[0] for index in range(count // size)])
