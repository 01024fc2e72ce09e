"""Pr(Alt) by adaptive importance sampling from a mixture of tilts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.budget import affordable_gradients
from bayes_pips.alternative.counting import Batches, fill
from bayes_pips.alternative.descent import Modes
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.mixture import Mixture, propose
from bayes_pips.alternative.modes import Search, find_modes
from bayes_pips.alternative.refinement import FITTED_DRAWS, fit_tilts
from bayes_pips.alternative.weights import Estimate, Reservoir
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.resampling import effective_size
from bayes_pips.inference.samplers import batch_size
from bayes_pips.mdp.rollout import choose
from bayes_pips.precision import compiled

_PILOT_DRAWS = 512
# Adaptation stops once this share of the pilot's draws is effective.
_EFFICIENT = 0.1
_POOR_FIT = 0.025
_TESTING_STDERR = 0.04
_MAX_REFINEMENTS = 2
_MAX_RUNS = 3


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


class AdaptiveMixture:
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
        reservoir, evidence = fill(self.batches(self._belief), draws, max(keep, FITTED_DRAWS), self._generator)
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


def _adapted(
    belief: Belief, event: Event, found: Search, generator: np.random.Generator
) -> tuple[AdaptiveMixture, float, str]:
    """Refine the mixture of the modes on pilot runs. Gives it, its efficiency, and any doubt."""
    doubt = ""
    if not found.settled:
        doubt = "the search was still finding likely alternatives when it stopped"
    elif event.exact and float(found.log_dropped) > logsumexp(-np.asarray(found.modes.cost)) - 3:
        doubt = "there are more likely alternatives than the mixture has room for"
    mixture = AdaptiveMixture(belief, event, found.modes, generator)
    for refinement in range(_MAX_REFINEMENTS + 1):
        # With ε = 0 the modes alone nearly always fit, and a smaller first pilot shows that.
        pilot = mixture.run(_PILOT_DRAWS // 2 if event.exact and refinement == 0 else _PILOT_DRAWS << refinement)
        efficiency = effective_size(pilot.log_weights) / pilot.draws
        if efficiency > _EFFICIENT or efficiency == 0 or refinement == _MAX_REFINEMENTS:
            break
        mixture.refine(pilot)
    return mixture, efficiency, doubt


def tilting_batches(belief: Belief, event: Event, generator: np.random.Generator) -> tuple[Callable[..., Batches], str]:
    mixture, _, doubt = _adapted(belief, event, find_modes(belief, event, generator), generator)
    return mixture.batches, doubt


def by_tilting(belief: Belief, event: Event, found: Search, goal: Goal, generator: np.random.Generator) -> Estimate:
    """The estimate comes from a fresh run, after the mixture has adapted."""
    mixture, efficiency, doubt = _adapted(belief, event, found, generator)
    affordable = affordable_gradients(belief, event)
    if efficiency <= _EFFICIENT:
        # A short run of a mixture that fits poorly would miss the heavy weights that show it.
        goal = goal._replace(stderr=min(goal.stderr, _TESTING_STDERR))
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
