"""The mass outside Alt under a posterior that is conjugate, perhaps given its hyperparameters, by raising a penalty."""

import math
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.moves import Position, hamiltonian_move, point_at, position_of, scales
from bayes_pips.alternative.weights import Estimate
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.resampling import effective_size, longest_rise, systematic_resample
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import CollapsedTarget
from bayes_pips.precision import compiled

# The penalty stops rising once this share of the particles has none.
OUTSIDE = 0.3
_PARTICLES, _MAX_RUNGS, _EFFECTIVE, _STEEPEST = 64, 400, 0.8, 1e26
# A move goes about this many standard deviations, in at most so many leaps, and is accepted this often.
_DISTANCE, _MAX_LEAPS, _ACCEPTANCE = 1.5, 12, 0.7
# With fewer moves a rung, the particles lag, and most runs come out low.
_MOVES = 3
# Independent runs give the error. Beyond this one, their mean is too skewed for it to be trusted.
_MIN_RUNS, _MAX_RUNS, _MAX_STDERR = 6, 32, 0.6
UNREACHED = Estimate(np.nan, np.nan, "penalty", 0, 0.0, doubt="no MDP was found in which the policy is right")


def weights_of(margins: Float[np.ndarray, "draw margin"]) -> np.ndarray:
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
    """Sequential Monte Carlo along a rising penalty.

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
        self._weights = weights_of(margins) if self._weights is None else self._weights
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
        while np.mean((violations := particles.violations) == 0) < OUTSIDE:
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
    rise = longest_rise(lambda rise: effective_size(-rise * violations) / len(violations), _EFFECTIVE, _STEEPEST)
    # If most particles are copies of the best, no rise is too steep for them, but the next moves would be stuck.
    return rise if rise < _STEEPEST else 1.0


def _mean_of(runs: list[_Run], rungs: int) -> Estimate:
    if np.isneginf(logs := np.array([run.log_prob for run in runs])).all():
        return replace(UNREACHED, stderr=math.inf)
    log_prob, logs = float(logsumexp(logs) - math.log(len(logs))), np.maximum(logs, logs.max() - 10)
    # The spread of the logs shows a heavy tail sooner than that of the estimates does. A few runs can agree by luck, so
    # it counts as at least that of independent particles.
    least = (rungs * (1 / _EFFECTIVE - 1) + 1 / OUTSIDE - 1) / _PARTICLES
    stderr = math.sqrt(math.expm1(max(logs.var(ddof=1), 1.5 * least)) / len(logs))
    doubt = "" if stderr <= _MAX_STDERR else f"independent runs differ by {np.ptp(logs):.0f} nats or more"
    return Estimate(min(log_prob, 0), stderr, "penalty", len(logs) * _PARTICLES, effective_size(logs), doubt=doubt)


def by_rising_penalty(
    source: Belief | CollapsedTarget,
    event: Event,
    hyperparameters: np.ndarray,
    goal: Goal,
    affordable: int,
    generator: np.random.Generator,
) -> Estimate:
    """Runs are added until the goal is met, or the `affordable` gradients are spent."""
    ladder = _Ladder(source, event, hyperparameters, generator)
    if not ladder.lay():
        return UNREACHED
    runs, moves = list[_Run](), _MOVES
    while True:
        runs.append(ladder.run(moves))
        if len(runs) < _MIN_RUNS:
            continue
        result = _mean_of(runs, len(ladder.rungs))
        if result.stderr <= goal.stderr or ladder.spent > affordable or len(runs) >= _MAX_RUNS:
            break
        # Where the particles lag behind the penalty, more moves help far more than more runs.
        if len(runs) == _MIN_RUNS and result.stderr > _MAX_STDERR and 3 * ladder.spent < affordable:
            runs, moves = [], 3 * moves
    if hyperparameters.size and sum(run.families for run in runs) < 3 * len(runs):
        return replace(result, doubt="a few draws of the hyperparameters carry the probability")
    return result
