"""Pr(Alt) by counting draws where it is large, and by adaptive importance sampling where it is not."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.budget import affordable_gradients, is_large
from bayes_pips.alternative.descent import Effort, Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.mean_field import from_centre
from bayes_pips.alternative.mixture import Mixture, propose
from bayes_pips.alternative.modes import find_modes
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
_ROUGH_PATIENCE, _ROUGH_STEPS = 6, 24
# A mean-field tilt's cost is seldom further than this below −log Pr.
_MEAN_FIELD_ALLOWANCE = 2.5
# A crowd needs more deviations than this. Its loss is this many standard deviations, and worth this many nats.
_FEW_DEVIATIONS, _CROWD, _CROWD_NATS = 32, 1.5, 4
_MAX_DRAWS_PER_EFFECTIVE = 30


class Goal(NamedTuple):
    """The standard error to aim for, and how many draws given Alt to keep.

    If all that is asked is on which side of a `limit` the log probability lies, a larger error may do. An estimate in
    doubt gets no second attempt if it is below `give_up`.
    """

    stderr: float
    keep: int = 0
    limit: float = math.nan
    give_up: float = -math.inf

    def is_met(self, result: Estimate) -> bool:
        return result.stderr <= self.stderr or abs(result.log_prob - self.limit) > 4 * result.stderr

    @property
    def effective_draws(self) -> float:
        return max(0.5 / self.stderr**2, 2 * self.keep)

    def draws(self, efficiency: float, affordable: float) -> int:
        """No more than are `affordable`, unless they are to be kept."""
        efficiency = max(efficiency, 1 / _MAX_DRAWS_PER_EFFECTIVE)
        wanted = min(max((1 - efficiency) / self.stderr**2, 256) / efficiency, affordable)
        return int(max(wanted, 3 * self.keep / efficiency))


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


class Pilot:
    """A few plain draws, which show what kind of problem this is before any estimator is tried."""

    def __init__(self, belief: Belief, event: Event, generator: np.random.Generator, draws: int = 256) -> None:
        self._belief, self._event, self._generator = belief, event, generator
        draws = min(draws, max(affordable_gradients(belief, event) // 16, 32))
        self._margins = np.concatenate(
            [own for (own,) in _fill(counting_batches(belief, event), draws, 0, generator)[1]]
        )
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
        effort = Effort(sweep=False, patience=_ROUGH_PATIENCE, patiences=2)
        modes = jax.device_get(find_modes(self._belief, self._event, self._generator, effort).modes)
        return bool(self.crowd_loss * modes.strength[modes.cost.argmin()] > _CROWD_NATS)


def by_counting(belief: Belief, event: Event, share: float, goal: Goal, generator: np.random.Generator) -> Estimate:
    """The share of plain draws in Alt, which is expected to be about `share`."""
    draws = goal.draws(share, 2 * affordable_gradients(belief, event))
    return _fill(counting_batches(belief, event), draws, goal.keep, generator)[0].estimate("counting")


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
    affordable = affordable_gradients(belief, event)
    draws = goal.draws(efficiency, affordable)
    for _ in range(_MAX_RUNS):
        run = mixture.run(draws, goal.keep)
        result = run.estimate("tilting", doubt)
        if result.ess < _POOR_FIT * run.draws:
            # A mixture that fits this badly may miss much of Alt, and its weights would not show it.
            return replace(
                result, doubt=result.doubt or f"only {result.ess / run.draws:.1%} of the draws are effective"
            )
        if result.doubt == doubt and result.ess >= goal.effective_draws / 2 or 2 * draws > affordable:
            break
        mixture.refine(run)
        draws *= 2
    return result


def rough_log_prob(belief: Belief, event: Event, limit: float, generator: np.random.Generator) -> float:
    """A quick estimate that errs low if anything. It spends more only while it may be below `limit`."""
    pilot = Pilot(belief, event, generator, 32)
    if pilot.hits > 2 and (counted := float(np.log(pilot.share))) > limit + 2:
        return counted
    if pilot.favours_annealing():
        return -float(from_centre(belief, event, _ROUGH_STEPS, generator).cost) - _MEAN_FIELD_ALLOWANCE
    modes = find_modes(belief, event, generator, Effort(sweep=False, patience=_ROUGH_PATIENCE)).modes
    log_weights = _AdaptiveMixture(belief, event, modes, generator).batches(belief)(random_key(generator), 0)[1]
    # Leaving out the heaviest draw keeps one lucky weight from deciding.
    return float(np.logaddexp.reduce(np.sort(log_weights)[:-1]) - np.log(len(log_weights)))


def plain_points(belief: Belief, event: Event, count: int, generator: np.random.Generator) -> np.ndarray:
    key, size = random_key(generator), batch_size(belief.size)
    return np.concatenate([_plain_batch(key, index, belief, event, size)[0] for index in range(count // size)])
