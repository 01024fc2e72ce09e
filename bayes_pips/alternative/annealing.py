"""Pr(Alt) for ε > 0 where no mixture of tilts fits, by sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

Particles start as draws from a mixture of mean-field tilts, and are carried to the posterior given Alt. The work
follows how far the mixture is from that, and not the number of parameters or how small the probability is.
"""

import math
from dataclasses import replace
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
from bayes_pips.alternative.importance import Goal
from bayes_pips.alternative.mean_field import Tilts, mean_field_tilts
from bayes_pips.alternative.moves import Position, hamiltonian_move, point_at, position_of, scales
from bayes_pips.alternative.tilting import log_normaliser, origin, sample_tilted
from bayes_pips.alternative.weights import Estimate, Reservoir, judge_weights
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.resampling import effective_size, systematic_resample
from bayes_pips.inference.samplers import batch_size, random_key
from bayes_pips.precision import compiled

# Past Alt's edge the posterior falls by e over 1/λ of margin. A half normal of this many such lengths stands in for it.
_WALL = 2.0
# Each rung keeps this share of the particles effective.
_EFFECTIVE = 0.93
# A move goes about this many standard deviations, in at most so many leaps, and is accepted this often.
_DISTANCE, _MAX_LEAPS, _ACCEPTANCE = 1.5, 10, 0.7
_MAX_RUNGS, _LAST_MOVES = 80, 3
_MAX_TILTS, _TILT_ENTRIES = 32, 2**24
# About how many gradients a particle takes, and the share of the budget that the search may have.
_GRADIENTS_A_PARTICLE, _SEARCH_SHARE = 100, 0.5
_MIN_FAMILIES, _MAX_PARTICLES = 8, 256


class _Path(NamedTuple):
    """From a mixture of tilts to the posterior behind a wall of this `width`. Each tilt's share is in its `offset`."""

    belief: Belief
    event: Event
    tilts: Float[Array, "tilt coordinate"]
    offsets: Float[Array, "tilt"]
    scales: Position
    width: Float[Array, ""]

    def components(self, position: Position) -> Float[Array, "tilt"]:
        """The log of each one's share times its density over the posterior's."""
        return self.tilts @ (point_at(self.belief, position) - origin(self.belief)) - self.offsets

    def mixture(self, position: Position) -> Float[Array, ""]:
        return jax.nn.logsumexp(self.components(position))


def _wall(margin: Any, width: Any) -> Any:
    """It starts inside Alt, so that the particles gather at the edge."""
    return -((margin / width - _WALL).clip(max=0) ** 2) / 2


class _Particles(NamedTuple):
    """`mixture` is its log density over the posterior's, and `slopes` are the margin's."""

    positions: Any
    mixture: Any
    margins: Any
    slopes: Any


@compiled()
def _path(belief: Belief, event: Event, tilts: Array, log_shares: Array, width: Any) -> _Path:
    offsets = jax.lax.map(lambda tilt: log_normaliser(belief, tilt), tilts) - log_shares
    return _Path(belief, event, tilts, offsets, scales(belief, tilts), width)


@compiled()
def _drawn(key: PRNGKeyArray, path: _Path, components: Array) -> _Particles:
    def one(keyed: tuple[PRNGKeyArray, Array]) -> _Particles:
        position = position_of(path.belief, sample_tilted(keyed[0], path.belief, path.tilts[keyed[1]]))
        return _Particles(position, jnp.zeros(()), jnp.zeros(()), jnp.zeros_like(position, jnp.float32))

    return jax.lax.map(one, (jax.random.split(key, len(components)), components))


@compiled()
def _moved(key: PRNGKeyArray, path: _Path, particles: _Particles, beta: Any, sizes: Position, leaps: Any) -> Any:
    """A move at the rung `beta`, and its chance. One leap of length 0 works out the fields of a new particle."""
    belief = path.belief

    def factor_from(position: Position, margin: Array, slopes: Array) -> tuple[Array, Position, Any]:
        mixture, pull = jax.value_and_grad(path.mixture)(position)
        wall, push = jax.value_and_grad(_wall)(margin, path.width)
        return (1 - beta) * mixture + beta * wall, (1 - beta) * pull + beta * push * slopes, (mixture, margin, slopes)

    def factor(position: Position) -> tuple[Array, Position, Any]:
        parameters, pull_back = jax.vjp(lambda position: belief.parameters(point_at(belief, position)), position)
        margin, gradient = path.event.linearise(parameters)
        return factor_from(position, margin, pull_back(gradient)[0].astype(jnp.float32))

    def one(keyed: tuple[PRNGKeyArray, _Particles]) -> tuple[_Particles, Array]:
        (size_key, move_key), (position, _, margin, slopes) = jax.random.split(keyed[0]), keyed[1]
        # Modes differ in the step that suits them.
        steps = sizes * 2 ** jax.random.uniform(size_key, minval=-1, maxval=0.5)
        here = factor_from(position, margin, slopes)
        position, kept, chance = hamiltonian_move(move_key, belief, factor, position, here, steps, leaps)
        return _Particles(position, *kept), chance

    return jax.lax.map(one, (jax.random.split(key, len(particles.margins)), particles))


@compiled()
def _explained(path: _Path, positions: Array) -> tuple[Array, Array]:
    """The points, and the log of each tilt's share of the mixture's density there."""
    return jax.vmap(lambda at: (point_at(path.belief, at), jax.nn.log_softmax(path.components(at))))(positions)


def _chunk_size(belief: Belief) -> int:
    return int(np.clip(batch_size(belief.size) // 2, 4, 32))


class _Annealer:
    """Each run learns from those before how the mass is shared among the tilts, and the step size."""

    def __init__(self, belief: Belief, event: Event, tilts: Tilts, keep: int, generator: np.random.Generator) -> None:
        self._belief, self._event, self._generator = belief, event, generator
        self._room, self._chunk = int(np.clip(_TILT_ENTRIES // belief.size, 4, _MAX_TILTS)), _chunk_size(belief)
        self._tilts = tilts.select(np.argsort(-tilts.log_masses)[: self._room])
        self._step, self.spent, self.reservoir = 0.3, 0, Reservoir(keep, generator)
        # The costs are noisy, so the shares are flatter than they say.
        self._first_shares, self._masses = softmax(self._tilts.log_masses / 2), np.full(len(self._tilts.cost), -np.inf)

    def _lay_path(self) -> np.ndarray:
        """Gives the tilts' shares."""
        shares = self._first_shares
        if np.isfinite(self._masses).any():
            shares = 0.2 * shares + 0.8 * softmax(self._masses)
        self._width = _WALL / np.sqrt(shares @ self._tilts.strength**2)
        log_shares = np.pad(np.log(shares + 1e-300), (0, self._room - len(shares)), constant_values=-np.inf)
        tilts = self._tilts.tilt[np.arange(self._room) % len(shares)]
        self._path = _path(self._belief, self._event, tilts, log_shares, self._width)
        self._scales = np.asarray(self._path.scales)
        return shares

    def _move(self, particles: _Particles, beta: float, step: float, leaps: int) -> float:
        """In place. Gives the mean chance of acceptance."""
        # A mode that rests on a few coordinates pins those against the wall, which must not slow the others.
        squares = np.square(np.nan_to_num(particles.slopes) / self._width, dtype=np.float32).clip(max=1e15)
        stiffness = beta * np.sqrt(np.einsum("px,px->x", squares, squares) / len(squares))
        sizes, chances = jax.device_put(step * self._scales / np.sqrt(1 + stiffness * self._scales**2)), []
        for first in range(0, len(particles.margins), self._chunk):
            chunk = jax.tree.map(lambda column: column[first : first + self._chunk], particles)  # noqa: B023
            moved, chance = _moved(random_key(self._generator), self._path, chunk, beta, sizes, leaps)
            for column, entries in zip(chunk, jax.device_get(moved), strict=True):
                column[:] = entries
            chances.append(chance)
        self.spent += leaps * len(particles.margins)
        return float(np.mean(chances))

    def _mix(self, particles: _Particles, beta: float, most_leaps: int) -> None:
        chance = self._move(particles, beta, self._step, min(math.ceil(_DISTANCE / self._step), most_leaps))
        self._step = min(self._step * math.exp(1.5 * (chance - _ACCEPTANCE)), 0.8)

    def _drawn(self, count: int) -> _Particles:
        components = systematic_resample(self._lay_path(), count, self._generator).reshape(-1, self._chunk)
        chunks = [_drawn(random_key(self._generator), self._path, chunk) for chunk in components]
        particles = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
        self._move(particles, 0.0, 0.0, 1)
        return particles

    def run(self, count: int, rungs: int, leaps: int) -> np.ndarray:
        """The log weight of each first particle's descendants. They are nearly independent (Chan and Lai, 2013)."""
        particles, families, log_weights, beta = self._drawn(count), np.arange(count), np.zeros(count), 0.0
        for left in range(rungs, 0, -1):
            gains = np.nan_to_num(_wall(particles.margins, self._width) - particles.mixture, nan=-1e300)
            # If the rungs are running out, the rest are spread evenly in the log of β.
            rise = max(_next_rise(log_weights, gains, 1 - beta), beta ** (1 - 1 / left) - beta)
            log_weights, beta = log_weights + rise * gains, 1.0 if rise >= 1 - beta else beta + rise
            if effective_size(log_weights) < 0.6 * count:
                chosen = systematic_resample(softmax(log_weights), count, self._generator)
                particles, families = jax.tree.map(itemgetter(chosen), (particles, families))
                log_weights = np.full(count, logsumexp(log_weights) - np.log(count))
            if beta == 1:
                break
            self._mix(particles, beta, leaps)
        totals = np.full(count, -np.inf)
        for _ in range(_LAST_MOVES):
            self._mix(particles, 1.0, leaps)
            inside = np.where(particles.margins > 0, log_weights - _wall(particles.margins, self._width), -np.inf)
            np.logaddexp.at(totals, families, inside - np.log(_LAST_MOVES))
            self._note(particles.positions, inside)
        return totals

    def _note(self, positions: np.ndarray, log_weights: np.ndarray) -> None:
        for first in range(0, len(positions), self._chunk):
            own = slice(first, first + self._chunk)
            points, log_shares = jax.device_get(_explained(self._path, positions[own]))
            self.reservoir.add(points, log_weights[own])
            masses = logsumexp(log_weights[own, None] + log_shares[:, : len(self._masses)], 0)
            self._masses = np.logaddexp(self._masses, masses)


def _next_rise(log_weights: np.ndarray, gains: np.ndarray, most: float) -> float:
    """By the conditional effective sample size (Zhou, Johansen and Aston, 2016)."""
    shares, gains = log_weights - logsumexp(log_weights), gains - gains.max()

    def excess(log_rise: float) -> float:
        steps = np.exp(log_rise) * gains
        return float(2 * logsumexp(shares + steps) - logsumexp(shares + 2 * steps) - np.log(_EFFECTIVE))

    if excess(np.log(most)) >= 0:
        return most
    return float(np.exp(brentq(excess, -40, np.log(most), xtol=0.01))) if excess(-40) > 0 else np.exp(-40)


def by_annealing(
    belief: Belief, event: Event, crowd_loss: float, goal: Goal, generator: np.random.Generator
) -> Estimate:
    """Runs are added until the goal is met or the budget is spent. `crowd_loss` is what noise adds to the mean loss."""
    budget = affordable_gradients(belief, event) * (1 + goal.keep / 500)
    tilts, settled, spent = mean_field_tilts(belief, event, crowd_loss, _SEARCH_SHARE * budget, generator)
    if not len(tilts.cost):
        return Estimate(np.nan, np.nan, "annealing", 0, 0.0, doubt="the search found no alternative")
    budget = max(budget - spent, (1 - _SEARCH_SHARE) * budget)
    annealer = _Annealer(belief, event, tilts, goal.keep, generator)
    chunk, runs = _chunk_size(belief), list[np.ndarray]()
    # The first run is small, as it knows least. With hardly any budget it is the only one.
    share = 1 / 4 if budget > 32 * _GRADIENTS_A_PARTICLE else 1
    particles = np.clip(share * budget / _GRADIENTS_A_PARTICLE, 2 * chunk, _MAX_PARTICLES)
    rungs, leaps = (int(n) for n in np.clip(budget / particles / np.array([4, 10]), (8, 2), (_MAX_RUNGS, _MAX_LEAPS)))
    while particles >= 2 * chunk:
        runs.append(annealer.run(chunk * int(min(particles, _MAX_PARTICLES) / chunk), rungs, leaps))
        result = judge_weights(np.concatenate(runs), "annealing")
        has_draws = effective_size(annealer.reservoir.log_weights) >= 2 * goal.keep
        if result.ess >= _MIN_FAMILIES and has_draws and goal.is_met(result):
            break
        # An estimate that is not yet reliable is worth some more.
        allowed = budget * (1 if result.ess >= _MIN_FAMILIES or share == 1 else 2.5)
        particles = min(allowed - annealer.spent, budget) * result.draws / annealer.spent
    doubt = "" if settled else "the search was still finding likely alternatives when it stopped"
    if result.ess < _MIN_FAMILIES:
        doubt = f"the particles descend from about {result.ess:.0f} draws" if result.ess else result.doubt
    points, log_weights = annealer.reservoir.sample() if goal.keep and result.ess else (None, None)
    return replace(result, doubt=doubt, points=points, log_weights=log_weights)
