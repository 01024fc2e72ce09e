"""Pr(Alt) where no mixture of tilts fits, by sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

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
from scipy.special import logsumexp, softmax

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.goal import Goal
from bayes_pips.alternative.mean_field import Fitted
from bayes_pips.alternative.moves import Position, hamiltonian_move, point_at, position_of, scales
from bayes_pips.alternative.tilting import log_normaliser, origin, sample_tilted
from bayes_pips.alternative.weights import Estimate, Reservoir, judge_weights
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.resampling import effective_size, longest_rise, systematic_resample
from bayes_pips.inference.samplers import batch_size, random_key
from bayes_pips.mdp.planning import Parameters, choices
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
_GRADIENTS_A_PARTICLE, SEARCH_SHARE = 100, 0.5
# A tilt that had more removed from it falls behind at first, and catches up at the end. So particles are resampled
# only among those whose tilts lost as much, to within this many nats.
_STRATUM_NATS = 4.0
_MIN_FAMILIES, _MAX_PARTICLES = 8, 256


class _Path(NamedTuple):
    """From a mixture of tilts to the posterior behind a wall of this `width`. Each tilt's share is in its `offset`.

    Particles stay in the stratum of their first tilt, which has its share of the mixture's density at each point.
    """

    belief: Belief
    event: Event
    tilts: Float[Array, "tilt coordinate"]
    offsets: Float[Array, "tilt"]
    scales: Position
    width: Float[Array, ""]
    strata: Float[Array, "tilt"]
    rivals: Any
    multipliers: Any
    untried: Any

    def linearise(self, parameters: Parameters, component: Array, guided: Array) -> tuple[Array, Parameters]:
        """With ε > 0 the margin is flat until some rival pays, so a `guided` particle has to take its tilt's."""
        event, structure = self.event, self.event.structure
        if event.exact:
            leads = jnp.where(self.multipliers > 0, self.multipliers * event.advantages(parameters), -jnp.inf)
            multiplier = self.multipliers.ravel()[deviation := leads.argmax()]
            return jax.tree.map(lambda part: multiplier * part, event.linearise(parameters, deviation))
        allowed = choices(structure, self.rivals[component]) | (structure.available & (self.untried | ~guided))
        return replace(event, structure=structure._replace(available=allowed)).linearise(parameters)

    def components(self, position: Position) -> Float[Array, "tilt"]:
        """The log of each one's share times its density over the posterior's."""
        return self.tilts @ (point_at(self.belief, position) - origin(self.belief)) - self.offsets

    def remaining(self, position: Position, component: Array, beta: Any) -> tuple[Array, Array]:
        """What is left of the stratum's tilts at this rung, and the whole mixture."""
        components = self.components(position)
        mixture = jax.nn.logsumexp(components)
        return jax.nn.logsumexp(components, where=self.strata == self.strata[component]) - beta * mixture, mixture


def _wall(margin: Any, width: Any) -> Any:
    """It starts inside Alt, so that the particles gather at the edge."""
    return -((margin / width - _WALL).clip(max=0) ** 2) / 2


class _Particles(NamedTuple):
    """`mixture` is its log density over the posterior's, and `slopes` are the margin's."""

    positions: Any
    mixture: Any
    margins: Any
    slopes: Any
    components: Any
    guided: Any


@compiled()
def _offsets_and_scales(belief: Belief, tilts: Array) -> tuple[Array, Position]:
    return jax.lax.map(lambda tilt: log_normaliser(belief, tilt), tilts), scales(belief, tilts)


@compiled()
def _drawn(key: PRNGKeyArray, path: _Path, components: Array) -> _Particles:
    def one(keyed: tuple[PRNGKeyArray, Array]) -> _Particles:
        key, component = keyed
        position = position_of(path.belief, sample_tilted(key, path.belief, path.tilts[component]))
        slopes, guided = jnp.zeros_like(position, jnp.float32), (path.strata[component] > 0) & (not path.event.exact)
        return _Particles(position, jnp.zeros(()), jnp.zeros(()), slopes, component, guided)

    return jax.lax.map(one, (jax.random.split(key, len(components)), components))


@compiled()
def _moved(key: PRNGKeyArray, path: _Path, particles: _Particles, beta: Any, sizes: Position, leaps: Any) -> Any:
    """A move at the rung `beta`, and its chance. One leap of length 0 works out the fields of a new particle."""
    belief = path.belief

    def one(keyed: tuple[PRNGKeyArray, _Particles]) -> tuple[_Particles, Array]:
        (size_key, move_key), (position, _, margin, slopes, component, guided) = jax.random.split(keyed[0]), keyed[1]

        def factor_from(position: Position, margin: Array, slopes: Array) -> tuple[Array, Position, Any]:
            (tilts, mixture), pull = jax.value_and_grad(path.remaining, has_aux=True)(position, component, beta)
            wall, push = jax.value_and_grad(_wall)(margin, path.width)
            return tilts + beta * wall, pull + beta * push * slopes, (mixture, margin, slopes)

        def factor(position: Position) -> tuple[Array, Position, Any]:
            parameters, pull_back = jax.vjp(lambda position: belief.parameters(point_at(belief, position)), position)
            margin, gradient = path.linearise(parameters, component, guided)
            return factor_from(position, margin, pull_back(gradient)[0].astype(jnp.float32))

        # Modes differ in the step that suits them.
        steps = sizes * 2 ** jax.random.uniform(size_key, minval=-1, maxval=0.5)
        here = factor_from(position, margin, slopes)
        position, (mixture, margin, slopes), chance = hamiltonian_move(
            move_key, belief, factor, position, here, steps, leaps
        )
        return _Particles(position, mixture, margin, slopes, component, guided), chance

    return jax.lax.map(one, (jax.random.split(key, len(particles.margins)), particles))


@compiled()
def _explained(path: _Path, positions: Array) -> tuple[Array, Array]:
    """The points, and the log of each tilt's share of the mixture's density there."""
    return jax.vmap(lambda at: (point_at(path.belief, at), jax.nn.log_softmax(path.components(at))))(positions)


def _chunk_size(belief: Belief) -> int:
    return int(np.clip(batch_size(belief.size) // 2, 4, 32))


class _Annealer:
    """Each run learns from those before how the mass is shared among the tilts, and the step size."""

    def __init__(self, belief: Belief, event: Event, fitted: Fitted, keep: int, generator: np.random.Generator) -> None:
        room = int(np.clip(_TILT_ENTRIES // belief.size, 4, _MAX_TILTS))
        self._tilts = fitted.tilts.select(np.argsort(-fitted.tilts.log_masses)[:room])
        self._strata, self._generator = np.ceil(self._tilts.removed / _STRATUM_NATS), generator
        # Repeats fill the room, so that one compilation serves.
        slots = np.arange(room) % len(self._strata)
        filled = self._tilts.select(slots)
        self._normalisers, self._scales = jax.device_get(_offsets_and_scales(belief, filled.tilt))
        rest: Any = (
            filled.tilt,
            self._normalisers,
            self._scales,
            0.0,
            self._strata[slots],
            filled.rival,
            fitted.multipliers,
            fitted.untried,
        )
        self._path = jax.device_put(_Path(belief, event, *rest))
        self._step, self._chunk, self.spent, self.reservoir = 0.3, _chunk_size(belief), 0, Reservoir(keep, generator)
        # The costs are noisy, so the shares are flatter than they say.
        self._first_shares, self._masses = softmax(self._tilts.log_masses / 2), np.full(len(self._tilts.cost), -np.inf)

    def _lay_path(self) -> np.ndarray:
        """Gives the tilts' shares."""
        shares = self._first_shares
        if np.isfinite(self._masses).any():
            shares = 0.2 * shares + 0.8 * softmax(self._masses)
        self._width = _WALL / np.sqrt(shares @ self._tilts.strength**2)
        log_shares = np.pad(np.log(shares + 1e-300), (0, len(self._normalisers) - len(shares)), constant_values=-np.inf)
        self._path = self._path._replace(offsets=self._normalisers - log_shares, width=self._width)
        return shares

    def _shrinkage(self, particles: _Particles, beta: float) -> np.ndarray:
        """A mode that rests on a few coordinates pins those against the wall, which must not slow the others."""
        squares = np.square(np.nan_to_num(particles.slopes) / self._width, dtype=np.float32).clip(max=1e15)
        return np.sqrt(1 + beta * np.sqrt(np.einsum("px,px->x", squares, squares) / len(squares)) * self._scales**2)

    def _move(self, particles: _Particles, beta: float, sizes: np.ndarray, leaps: int) -> float:
        """In place. Gives the mean chance of acceptance."""
        sizes, chances = jax.device_put(sizes), []
        for first in range(0, len(particles.margins), self._chunk):
            chunk = jax.tree.map(lambda column: column[first : first + self._chunk], particles)  # noqa: B023
            moved, chance = _moved(random_key(self._generator), self._path, chunk, beta, sizes, leaps)
            for column, entries in zip(chunk, jax.device_get(moved), strict=True):
                column[:] = entries
            chances.append(chance)
        self.spent += leaps * len(particles.margins)
        return float(np.mean(chances))

    def _mix(self, particles: _Particles, beta: float, most_leaps: int) -> None:
        steps = self._step / self._shrinkage(particles, beta)
        chance = self._move(particles, beta, steps * self._scales, min(math.ceil(_DISTANCE / steps.min()), most_leaps))
        self._step = min(self._step * math.exp(1.5 * (chance - _ACCEPTANCE)), 0.8)

    def _drawn(self, count: int) -> _Particles:
        components = systematic_resample(self._lay_path(), count, self._generator).reshape(-1, self._chunk)
        chunks = [_drawn(random_key(self._generator), self._path, chunk) for chunk in components]
        particles = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
        self._move(particles, 0.0, 0 * self._scales, 1)
        return particles

    def _release(self, particles: _Particles, strata: list[np.ndarray], beta: float) -> Any:
        """Stop guiding the strata in which a rival now pays by itself. Gives the change in the log weights."""
        guided, paying = particles.guided.sum(), -float(self._path.event.threshold) / 3
        for own in strata:
            particles.guided[own] &= beta < 1 and np.quantile(particles.margins[own], 0.1) < paying
        if particles.guided.sum() == guided:
            return 0
        before = _wall(particles.margins, self._width)
        self._move(particles, beta, 0 * self._scales, 1)
        return beta * (_wall(particles.margins, self._width) - before)

    def run(self, count: int, rungs: int, leaps: int) -> np.ndarray:
        """The log weight of each first particle's descendants. They are nearly independent (Chan and Lai, 2013)."""
        particles, families, log_weights, beta = self._drawn(count), np.arange(count), np.zeros(count), 0.0
        labels = self._strata[particles.components]
        strata = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        for left in range(rungs, 0, -1):
            gains = np.nan_to_num(_wall(particles.margins, self._width) - particles.mixture, nan=-1e300)
            # If the rungs are running out, the rest are spread evenly in the log of β.
            rise = max(_next_rise(log_weights, gains, strata, 1 - beta), beta ** (1 - 1 / left) - beta)
            log_weights, beta = log_weights + rise * gains, 1.0 if rise >= 1 - beta else beta + rise
            log_weights += self._release(particles, strata, beta)
            if due := [own for own in strata if effective_size(log_weights[own]) < 0.6 * len(own)]:
                chosen = np.arange(count)
                for own in due:
                    chosen[own] = own[systematic_resample(softmax(log_weights[own]), len(own), self._generator)]
                    log_weights[own] = logsumexp(log_weights[own]) - np.log(len(own))
                particles, families = jax.tree.map(itemgetter(chosen), (particles, families))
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


def _next_rise(log_weights: np.ndarray, gains: np.ndarray, strata: list[np.ndarray], most: float) -> float:
    """By the conditional effective sample size (Zhou, Johansen and Aston, 2016), averaged over the strata."""
    parts = [(softmax(log_weights[own]) + 1e-300, gains[own] - gains[own].max()) for own in strata]

    def effective_share(rise: float) -> float:
        factors = [(shares, np.exp(rise * gains)) for shares, gains in parts]
        effective = sum(len(shares) * (shares @ factor) ** 2 / (shares @ factor**2) for shares, factor in factors)
        return float(effective / len(gains))

    return longest_rise(effective_share, _EFFECTIVE, most)


def by_annealing(belief: Belief, event: Event, fitted: Fitted, goal: Goal, generator: np.random.Generator) -> Estimate:
    """Runs are added until the goal is met or the budget is spent."""
    if not len(fitted.tilts.cost):
        return Estimate(np.nan, np.nan, "annealing", 0, 0.0, doubt="the search found no alternative")
    budget = goal.gradients(belief, event)
    budget = max(budget - fitted.spent, (1 - SEARCH_SHARE) * budget)
    annealer = _Annealer(belief, event, fitted, goal.keep, generator)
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
    doubt = "" if fitted.settled else "the search was still finding likely alternatives when it stopped"
    if result.ess < _MIN_FAMILIES:
        doubt = f"the particles descend from about {result.ess:.0f} draws" if result.ess else result.doubt
    points, log_weights = annealer.reservoir.sample() if goal.keep and result.ess else (None, None)
    return replace(result, doubt=doubt, points=points, log_weights=log_weights)
