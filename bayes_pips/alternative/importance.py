"""Pr(Alt) by counting draws where it is large, and by adaptive importance sampling where it is not."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.mixture import Mixture, propose
from bayes_pips.alternative.modes import Effort, Modes, compiled_search, slot_count
from bayes_pips.alternative.weights import Estimate, Reservoir, effective_size
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.posterior import batch_size
from bayes_pips.inference.samplers import random_key
from bayes_pips.mdp.rollout import choose
from bayes_pips.precision import compiled

_PILOT_DRAWS = 512
# Counting is the quicker method when at least this share of draws is in Alt.
_COMMON = 0.06
# Adaptation stops once this share of the pilot's draws is effective.
_EFFICIENT = 0.1
_MAX_REFINEMENTS = 3
_MAX_RUNS = 3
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
def _plain_batch(
    key: PRNGKeyArray, index: int, belief: Belief, event: Event, size: int
) -> tuple[Array, Array]:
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
        jax.random.split(draw_key, size),
        choose(jnp.exp(mixture.log_share), jax.random.uniform(choice_key, (size,))),
    )
    densities = mixture.log_densities(points)
    total = jax.nn.logsumexp(densities, -1)
    log_weights = jnp.where(jnp.isfinite(log_ratios), log_ratios - total, -jnp.inf)
    return points, log_weights, jax.nn.logsumexp((log_weights - total)[:, None] + densities, 0)[:-1]


_mixture_of = compiled()(Mixture.of)


def _fill(
    batch: Callable[[PRNGKeyArray, int], tuple[Array, ...]],
    draws: int,
    keep: int,
    generator: np.random.Generator,
) -> tuple[Reservoir, list[list[Array]]]:
    reservoir, key, extras = Reservoir(keep, generator), random_key(generator), []
    while reservoir.draws < draws:
        points, log_weights, *extra = batch(key, len(extras))
        reservoir.add(np.asarray(points), np.asarray(log_weights))
        extras.append(extra)
    return reservoir, extras


def by_counting(
    belief: Belief, event: Event, goal: Goal, generator: np.random.Generator, *, insist: bool = False
) -> Estimate | None:
    """The share of plain draws in Alt. Unless told to `insist`, gives None if a pilot finds that too small."""

    def batch(key: PRNGKeyArray, index: int) -> tuple[Array, ...]:
        return _plain_batch(key, index, belief, event, batch_size(belief.size))

    share = np.isfinite(_fill(batch, _PILOT_DRAWS // 2, 0, generator)[0].log_weights).mean()
    if share < _COMMON and not insist:
        return None
    return _fill(batch, goal.draws(share), goal.keep, generator)[0].estimate("counting")


class _AdaptiveMixture:
    """Runs the mixture, and learns from each run which modes matter and where it is thin."""

    def __init__(self, belief: Belief, event: Event, modes: Modes, generator: np.random.Generator) -> None:
        self._belief, self._event, self._modes, self._generator = belief, event, modes, generator
        self._evidence = -np.asarray(modes.cost)
        self._new_starts = min(len(self._evidence) // 4, 32)

    def run(self, draws: int, keep: int = 0) -> Reservoir:
        belief, event = self._belief, self._event
        mixture, size = _mixture_of(belief, self._modes, self._evidence), batch_size(belief.size)
        reservoir, evidence = _fill(
            lambda key, index: _tilted_batch(key, index, belief, event, mixture, size),
            draws,
            max(keep, self._new_starts),
            self._generator,
        )
        self._evidence = logsumexp(np.array(evidence)[:, 0], axis=0)
        return reservoir

    def refine(self, run: Reservoir) -> None:
        """Add a tilt near each of the run's heaviest draws."""
        points = run.sample()[0][: self._new_starts]
        if len(points):
            starts = Modes.starting_at(points, len(self._evidence))
            brief = Effort(sweep=False, patience=0, iterations=2)
            modes = compiled_search(
                random_key(self._generator), self._belief, self._event, self._modes, starts, brief
            ).modes
            unchanged = np.asarray(modes.cost) == np.asarray(self._modes.cost)
            self._evidence = np.where(
                unchanged, self._evidence, logsumexp(self._evidence) - np.log(len(points))
            )
            self._modes = modes


def by_tilting(belief: Belief, event: Event, goal: Goal, generator: np.random.Generator) -> Estimate:
    """Find the modes, refine the mixture on pilot runs, and estimate from a fresh run."""
    empty = Modes.empty(slot_count(event, belief.size), belief.size, np)
    found = compiled_search(random_key(generator), belief, event, empty, empty, Effort.thorough(event))
    doubt = ""
    if not found.settled:
        doubt = "the search was still finding likely alternatives when it stopped"
    elif event.exact and float(found.log_dropped) > logsumexp(-np.asarray(found.modes.cost)) - 3:
        doubt = "there are more likely alternatives than the mixture has room for"
    mixture = _AdaptiveMixture(belief, event, found.modes, generator)
    for refinement in range(_MAX_REFINEMENTS + 1):
        pilot = mixture.run(_PILOT_DRAWS << min(refinement, 2))
        efficiency = effective_size(pilot.log_weights) / pilot.draws
        if efficiency > _EFFICIENT or efficiency == 0 or refinement == _MAX_REFINEMENTS:
            break
        mixture.refine(pilot)
    draws = goal.draws(efficiency)
    for _ in range(_MAX_RUNS):
        run = mixture.run(draws, goal.keep)
        result = run.estimate("tilting", doubt)
        if result.ess == 0 or (result.doubt == doubt and result.ess >= goal.effective_draws / 2):
            break
        mixture.refine(run)
        draws *= 2
    return result
