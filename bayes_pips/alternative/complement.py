"""1 − Pr(Alt), where Alt holds nearly all of the posterior, as under a confident and wrong prior.

Outside Alt every margin is negative at once. So the posterior is penalised by how far the margins are above 0, and the
penalty is raised until a good share of the draws have none. That takes steps in proportion to the root of the depth.
"""

import math
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.budget import affordable_gradients
from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.moves import Position, hamiltonian_move, point_at, position_of, scales
from bayes_pips.alternative.probability import prepare, pruned_question
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.density import Density, Points
from bayes_pips.inference.integration import Mass, Particles, integrate
from bayes_pips.inference.laplace import find_modes, polished
from bayes_pips.inference.posterior import on_every_site
from bayes_pips.inference.reference import Reference
from bayes_pips.inference.resampling import effective_size, systematic_resample
from bayes_pips.inference.sampled import CollapsedPosterior, spread_over
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import CollapsedTarget, Target
from bayes_pips.precision import compiled

# The penalty stops rising once this share of the particles has none.
_OUTSIDE = 0.3
_PARTICLES, _MAX_RUNGS, _EFFECTIVE = 64, 400, 0.7
# A move goes about this many standard deviations, in at most so many leaps, and is accepted this often.
_DISTANCE, _MAX_LEAPS, _ACCEPTANCE = 1.5, 12, 0.7
# Independent runs give the error. Beyond this one, their mean is too skewed for it to be trusted.
_MIN_RUNS, _MAX_RUNS, _MAX_STDERR = 6, 32, 0.6
_UNREACHED = Estimate(np.nan, np.nan, "penalty", 0, 0.0, doubt="no MDP was found in which the policy is right")


def complement(
    posterior: Posterior,
    policy: np.ndarray,
    epsilon: float,
    goal: Goal,
    generator: np.random.Generator,
    known: Any,
    tied: Any,
) -> Estimate:
    """The log probability of the draws that `estimate` does not count."""
    pruned, question = pruned_question(posterior, policy, epsilon, known, tied)
    belief, event, *_ = prepare(pruned.knowledge, float(posterior.eta), *question)
    if posterior.method == "nuts":
        return _in_model(on_every_site(posterior).density(), event, generator)
    source, hyperparameters, doubt = belief, np.zeros((1, 0)), ""
    if isinstance(posterior, CollapsedPosterior):
        source, doubt = jax.device_put(posterior.target), posterior.doubt
        hyperparameters = spread_over(posterior.chains, 1000)
    runs, moves, budget = list[_Run](), 1, affordable_gradients(belief, event)
    while True:
        runs.append(run := _raised(source, event, generator.choice(hyperparameters, _PARTICLES), moves, generator))
        if np.isnan(run.log_prob):
            return _UNREACHED
        budget -= run.gradients
        if len(runs) < _MIN_RUNS:
            continue
        if (result := _mean_of(runs)).stderr <= goal.stderr or budget < 0 or len(runs) >= _MAX_RUNS:
            break
        # Where the particles lag behind the penalty, more moves help far more than more runs.
        if len(runs) == _MIN_RUNS and result.stderr > _MAX_STDERR and budget > _MIN_RUNS * run.gradients:
            runs, moves = [], 3 * moves
    if hyperparameters.size and sum(run.families for run in runs) < 3 * len(runs):
        doubt = doubt or "a few draws of the hyperparameters carry the probability"
    return replace(result, doubt=doubt or result.doubt)


def _weights_of(margins: Float[np.ndarray, "draw margin"]) -> np.ndarray:
    """Each margin is measured in its own standard deviations, so that no wall is far stiffer than it needs to be."""
    spreads = np.nan_to_num(margins, neginf=0).std(0)
    return 1 / np.maximum(spreads, 1e-6 * spreads.max() or 1)


class _Particles(NamedTuple):
    """A particle keeps its `hyperparameters`. `slopes` are its violation's."""

    hyperparameters: Any
    positions: Any
    violations: Any
    slopes: Any


class _Run(NamedTuple):
    """`variance` is what `log_prob` would have if the particles were independent."""

    log_prob: float
    variance: float
    gradients: int
    families: float


def _belief(source: Belief | CollapsedTarget, hyperparameters: Array) -> Belief:
    if isinstance(source, Belief):
        return source
    return source.evaluate(hyperparameters)[2].belief(source.eta)


@compiled()
def _drawn(key: PRNGKeyArray, source: Any, event: Event, hyperparameters: Array) -> tuple[Array, Array]:
    def one(keyed: tuple[PRNGKeyArray, Array]) -> tuple[Array, Array]:
        belief = _belief(source, keyed[1])
        point = belief.join(*belief.variates(keyed[0]))
        return position_of(belief, point), event.margins(belief.parameters(point))

    return jax.lax.map(one, (jax.random.split(key, len(hyperparameters)), hyperparameters))


@compiled()
def _moved(
    key: PRNGKeyArray,
    source: Any,
    event: Event,
    particles: _Particles,
    weights: Array,
    strength: Any,
    sizes: Any,
    leaps: Any,
) -> tuple[_Particles, Array, Array]:
    """Also each move's chance, and the squared slopes in the belief's standard deviations."""

    def one(keyed: tuple[PRNGKeyArray, _Particles]) -> tuple[_Particles, Array, Array]:
        (size_key, move_key), (hyperparameters, position, violation, slopes) = jax.random.split(keyed[0]), keyed[1]
        belief = _belief(source, hyperparameters)
        own = scales(belief, jnp.zeros((1, belief.size)))

        def factor(position: Position) -> tuple[Array, Position, Any]:
            parameters, pull_back = jax.vjp(lambda position: belief.parameters(point_at(belief, position)), position)
            violation, gradient = event.violation(parameters, weights, 1)
            (slopes,) = pull_back(gradient)
            return -strength * violation, -strength * slopes, (violation, slopes)

        steps = own * sizes * 2 ** jax.random.uniform(size_key, minval=-1, maxval=0.5)
        here = -strength * violation, -strength * slopes, (violation, slopes)
        position, (violation, slopes), chance = hamiltonian_move(move_key, belief, factor, position, here, steps, leaps)
        return _Particles(hyperparameters, position, violation, slopes), chance, (own * slopes) ** 2

    particles, chances, squares = jax.lax.map(one, (jax.random.split(key, len(particles.violations)), particles))
    return particles, chances.mean(), squares.mean(0)


def _raised(source: Any, event: Event, hyperparameters: np.ndarray, moves: int, generator: np.random.Generator) -> _Run:
    """One run of sequential Monte Carlo under a posterior that is conjugate, perhaps given its hyperparameters."""
    positions, margins = jax.device_get(_drawn(random_key(generator), source, event, hyperparameters))
    weights, families = _weights_of(margins), np.arange(_PARTICLES)
    particles = _Particles(hyperparameters, positions, np.zeros(_PARTICLES), 0 * positions)
    log_prob, strength, step, gradients = 0.0, 0.0, 0.4, 0
    # One leap of length 0 works out the violations.
    sizes, leaps = np.zeros(positions.shape[1]), 1
    for rung in range(_MAX_RUNGS):
        for _ in range(moves if rung else 1):
            moved = _moved(random_key(generator), source, event, particles, weights, float(strength), sizes, leaps)
            (particles, chance, squares), gradients = jax.device_get(moved), gradients + leaps * _PARTICLES
        if (share := np.mean((violations := particles.violations) == 0)) >= _OUTSIDE:
            variance = (rung * (1 / _EFFECTIVE - 1) + 1 / share - 1) / _PARTICLES
            return _Run(
                log_prob + math.log(share), variance, gradients, _PARTICLES**2 / (np.bincount(families) ** 2).sum()
            )
        if not np.ptp(violations) > 1e-9 * violations.max():
            break
        rise = _bearable_rise(violations)
        log_prob, strength = log_prob + logsumexp(-rise * violations) - math.log(_PARTICLES), strength + rise
        chosen = systematic_resample(softmax(-rise * violations), _PARTICLES, generator)
        particles, families = jax.tree.map(itemgetter(chosen), (particles, families))
        step = min(step * math.exp(1.5 * (chance - _ACCEPTANCE)), 0.8) if rung else step
        # The coordinates that the penalty pushes on are stiffer once they meet the edge, or a bound of their own.
        sizes = step / (1 + strength**2 * squares) ** 0.25
        leaps = min(math.ceil(_DISTANCE / sizes.min()), _MAX_LEAPS)
    return _Run(np.nan, np.nan, gradients, 0)


def _bearable_rise(violations: np.ndarray) -> float:
    def surplus(log_rise: float) -> float:
        return effective_size(-math.exp(log_rise) * violations) / len(violations) - _EFFECTIVE

    return math.exp(brentq(surplus, -60, 60, xtol=0.01) if surplus(60) < 0 else 0)


def _mean_of(runs: list[_Run]) -> Estimate:
    logs = np.array([run.log_prob for run in runs])
    log_prob = float(logsumexp(logs) - math.log(len(logs)))
    # The spread of the logs shows a heavy tail sooner than that of the estimates does.
    stderr = math.sqrt(math.expm1(np.clip(logs.var(ddof=1), 1.5 * runs[0].variance, 50)) / len(logs))
    doubt = "" if stderr <= _MAX_STDERR else f"independent runs differ by {np.ptp(logs):.0f} nats"
    return Estimate(min(log_prob, 0), stderr, "penalty", len(logs) * _PARTICLES, effective_size(logs), doubt=doubt)


@compiled()
def _margins(target: Target, event: Event, positions: Array) -> Array:
    return jax.vmap(lambda position: event.margins(target.parameters(position)))(positions)


@compiled()
def _violations(target: Target, event: Event, weights: Array, positions: Array) -> tuple[Array, Array]:
    def one(position: Position) -> tuple[Array, Array]:
        parameters, pull_back = jax.vjp(target.parameters, position)
        violation, gradient = event.violation(parameters, weights, 2)
        return violation, pull_back(gradient)[0]

    return jax.vmap(one)(positions)


class _Penalised(Density):
    """A density less its violation, in squares so that its modes have a curvature."""

    def __init__(self, density: Density, event: Event, weights: np.ndarray) -> None:
        super().__init__(density.target, density.eta)
        self.violations = partial(self.map, _violations, (event, weights))

    def __call__(self, points: Points) -> tuple[np.ndarray, Points]:
        (values, slopes), (violations, gradients) = super().__call__(points), self.violations(points)
        return values - np.nan_to_num(violations, nan=np.inf), slopes - self.slopes(gradients)


def _in_model(density: Density, event: Event, generator: np.random.Generator) -> Estimate:
    """Under any other prior. The policy may be right in a far mode, so the penalised modes are searched for."""
    landscape = find_modes(density, generator)
    whole = [integrate(density, Reference.at_modes(landscape), generator) for _ in range(2)]
    weights, centre = _weights_of(density.map(_margins, (event,), whole[0].points)), landscape.modes[0].centre
    for _ in range(40):
        penalised = _Penalised(density, event, weights)
        centre = polished(penalised, centre).centre
        # A mode whose violation is small has much of its mass outside Alt.
        if (violation := penalised.violations(centre[None])[0][0]) < _OUTSIDE:
            break
        weights = weights * min(1.7 * (violation / _OUTSIDE) ** 0.25, 4)
    for _ in range(8):
        edge = find_modes(penalised, generator, centre)
        runs = [integrate(penalised, Reference.at_modes(edge), generator) for _ in range(2)]
        part, centre = Mass.of([_outside_alt(run, penalised) for run in runs]), edge.modes[0].centre
        if part.log > Mass.of(runs).log + math.log(_OUTSIDE / 10):
            total = Mass.of(whole)
            doubt = landscape.doubt or edge.doubt or total.doubt or part.doubt
            return Estimate(
                min(part.log - total.log, 0), math.hypot(part.stderr, total.stderr), "penalty", 0, np.nan, doubt=doubt
            )
        penalised = _Penalised(density, event, weights := 3 * weights)
    return _UNREACHED


def _outside_alt(run: Particles, penalised: _Penalised) -> Particles:
    outside = penalised.violations(run.points)[0].reshape(run.log_weights.shape) == 0
    return run._replace(log_weights=np.where(outside, run.log_weights, -np.inf))
