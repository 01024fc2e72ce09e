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
from bayes_pips.inference.laplace import find_modes, normal_at, polished
from bayes_pips.inference.posterior import on_every_site
from bayes_pips.inference.reference import Reference
from bayes_pips.inference.resampling import effective_size, systematic_resample
from bayes_pips.inference.sampled import CollapsedPosterior, spread_over
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import CollapsedTarget, Target
from bayes_pips.precision import compiled

# The penalty stops rising once this share of the particles has none.
_OUTSIDE = 0.3
_PARTICLES, _MAX_RUNGS, _EFFECTIVE = 64, 400, 0.8
# A move goes about this many standard deviations, in at most so many leaps, and is accepted this often.
_DISTANCE, _MAX_LEAPS, _ACCEPTANCE = 1.5, 12, 0.7
# With fewer moves a rung, the particles lag, and most runs come out low.
_MOVES = 3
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
    ladder = _Ladder(source, event, hyperparameters, generator)
    if not ladder.lay():
        return _UNREACHED
    runs, moves, budget = list[_Run](), _MOVES, affordable_gradients(belief, event)
    while True:
        runs.append(ladder.run(moves))
        if len(runs) < _MIN_RUNS:
            continue
        result = _mean_of(runs, len(ladder.rungs))
        if result.stderr <= goal.stderr or ladder.spent > budget or len(runs) >= _MAX_RUNS:
            break
        # Where the particles lag behind the penalty, more moves help far more than more runs.
        if len(runs) == _MIN_RUNS and result.stderr > _MAX_STDERR and 3 * ladder.spent < budget:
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


class _Rung(NamedTuple):
    """The penalty's strength, and the step sizes and leaps of a move under it."""

    strength: float
    sizes: np.ndarray
    leaps: int


class _Run(NamedTuple):
    log_prob: float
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


class _Ladder:
    """Sequential Monte Carlo under a posterior that is conjugate, perhaps given its hyperparameters.

    A first run lays the rungs and is then dropped, as rungs that follow a run's own luck make its estimate too low.
    """

    def __init__(self, source: Any, event: Event, hyperparameters: np.ndarray, generator: np.random.Generator) -> None:
        self._source, self._event, self._hyperparameters, self._generator = source, event, hyperparameters, generator
        self.rungs, self.spent = list[_Rung](), 0
        self._weights: np.ndarray | None = None

    def _start(self) -> _Particles:
        hyperparameters = self._generator.choice(self._hyperparameters, _PARTICLES)
        positions, margins = jax.device_get(
            _drawn(random_key(self._generator), self._source, self._event, hyperparameters)
        )
        self._weights = _weights_of(margins) if self._weights is None else self._weights
        # One leap of length 0 works out the violations.
        still = _Rung(0.0, np.zeros(positions.shape[1]), 1)
        return self._move(_Particles(hyperparameters, positions, np.zeros(_PARTICLES), 0 * positions), still)[0]

    def _move(self, particles: _Particles, rung: _Rung) -> tuple[_Particles, float, np.ndarray]:
        self.spent += rung.leaps * _PARTICLES
        return jax.device_get(
            _moved(random_key(self._generator), self._source, self._event, particles, self._weights, *rung)
        )

    def _survivors(self, particles: _Particles, rise: float) -> np.ndarray:
        return systematic_resample(softmax(-rise * particles.violations), _PARTICLES, self._generator)

    def lay(self) -> bool:
        """False if no rung gets the particles out of Alt."""
        particles, strength, step = self._start(), 0.0, 0.4
        squares = np.zeros(particles.positions.shape[1])
        while np.mean((violations := particles.violations) == 0) < _OUTSIDE:
            if len(self.rungs) == _MAX_RUNGS or not np.ptp(violations) > 1e-9 * violations.max():
                return False
            strength += (rise := _bearable_rise(violations))
            # The coordinates that the penalty pushes on are stiffer once they meet the edge, or a bound of their own.
            sizes = step / (1 + strength**2 * squares) ** 0.25
            self.rungs.append(rung := _Rung(strength, sizes, min(math.ceil(_DISTANCE / sizes.min()), _MAX_LEAPS)))
            particles, chance, squares = self._move(
                jax.tree.map(itemgetter(self._survivors(particles, rise)), particles), rung
            )
            step = min(step * math.exp(1.5 * (chance - _ACCEPTANCE)), 0.8)
        return True

    def run(self, moves: int) -> _Run:
        particles, families, log_prob, strength = self._start(), np.arange(_PARTICLES), 0.0, 0.0
        for rung in self.rungs:
            rise, strength = rung.strength - strength, rung.strength
            log_prob += logsumexp(-rise * particles.violations) - math.log(_PARTICLES)
            particles, families = jax.tree.map(itemgetter(self._survivors(particles, rise)), (particles, families))
            for _ in range(moves):
                particles = self._move(particles, rung)[0]
        share = np.mean(particles.violations == 0)
        return _Run(
            log_prob + math.log(share) if share else -math.inf, _PARTICLES**2 / (np.bincount(families) ** 2).sum()
        )


def _bearable_rise(violations: np.ndarray) -> float:
    def surplus(log_rise: float) -> float:
        return effective_size(-math.exp(log_rise) * violations) / len(violations) - _EFFECTIVE

    return math.exp(brentq(surplus, -60, 60, xtol=0.01) if surplus(60) < 0 else 0)


def _mean_of(runs: list[_Run], rungs: int) -> Estimate:
    if np.isneginf(logs := np.array([run.log_prob for run in runs])).all():
        return replace(_UNREACHED, stderr=math.inf)
    log_prob, logs = float(logsumexp(logs) - math.log(len(logs))), np.maximum(logs, logs.max() - 10)
    # The spread of the logs shows a heavy tail sooner than that of the estimates does. A few runs can agree by luck, so
    # it counts as at least that of independent particles.
    least = (rungs * (1 / _EFFECTIVE - 1) + 1 / _OUTSIDE - 1) / _PARTICLES
    stderr = math.sqrt(math.expm1(max(logs.var(ddof=1), 1.5 * least)) / len(logs))
    doubt = "" if stderr <= _MAX_STDERR else f"independent runs differ by {np.ptp(logs):.0f} nats or more"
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
        # On the penalty's ridges, differences would give a spike. The posterior's own shape is safely wide.
        wide = [normal_at(density, mode.centre, mode.log_density, landscape.modes[0]) for mode in edge.modes]
        runs = [integrate(penalised, Reference.at_modes(edge._replace(modes=wide)), generator) for _ in range(2)]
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
