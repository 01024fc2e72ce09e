"""Pr(Alt) by sequential Monte Carlo: particles stay inside Alt while η rises from near 0.

It needs no search and no conjugacy, so it checks the tilted mixture independently. Raising η scales every
mode's cost alike, so the mode that dominates at the end is not lost on the way. Particles move by
Hamiltonian dynamics that bounce off the edge of Alt.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.optimize import brentq
from scipy.special import logsumexp, softmax
from scipy.stats import spearmanr

from bayes_pips.alternative.event import Event
from bayes_pips.alternative.importance import Goal, by_counting
from bayes_pips.alternative.weights import Estimate, effective_size, systematic_resample
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.samplers import random_key
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled

# Islands never exchange particles, so their spread measures the error.
_ISLANDS, _PARTICLES = 8, 128
_LEAPS = 12
_EFFECTIVE_SHARE = 0.65
_ACCEPTANCE = 0.55
_MAX_STAGES = 600
_MAX_MOVES, _MEMORY = 24, 0.3

Position = Float[Array, "coordinate"]


class Target(Protocol):
    """A prior and a likelihood over unconstrained coordinates, as a pytree."""

    def log_prior(self, position: Position) -> Array: ...
    def log_likelihood(self, position: Position) -> Array: ...
    def parameters(self, position: Position) -> Parameters: ...


class Tempered(NamedTuple):
    """Each island's estimate of log E[likelihood^(η_end − η_start)], and the final particles."""

    log_ratios: np.ndarray
    positions: np.ndarray
    stages: int
    doubt: str


def _trajectory(
    key: PRNGKeyArray,
    start: Position,
    target: Target,
    event: Event | None,
    eta: Array,
    scale: Array,
    step: Array,
) -> tuple[Position, Array, Array]:
    """One Metropolis move. Gives the position, whether it moved, and the log density's gradient there."""
    momentum_key, uniform_key = jax.random.split(key)
    jitter, uniform = jax.random.uniform(uniform_key, (2,))
    step = step * (0.4 + 1.2 * jitter)
    momentum = jax.random.normal(momentum_key, start.shape, jnp.float32).astype(float)
    density = jax.value_and_grad(lambda position: target.log_prior(position) + eta * target.log_likelihood(position))

    def leap(carry: tuple[Array, Array], count: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        position, momentum = carry
        log_density, gradient = density(position)
        at_end = (count == 0) | (count == _LEAPS)
        following, inside = momentum + jnp.where(at_end, step / 2, step) * scale * gradient, jnp.bool_(True)
        if event is not None:
            parameters, pull_back = jax.vjp(target.parameters, position)
            margin, slope = event.linearise(parameters)
            normal, inside = scale * pull_back(slope)[0], margin > 0
            reflected = momentum - 2 * normal * (normal @ momentum) / jnp.maximum(normal @ normal, 1e-300)
            following = jnp.where(inside, following, reflected)
        moved = position + jnp.where(count < _LEAPS, step, 0) * scale * following
        return (moved, following), (jnp.where(inside, log_density, -jnp.inf), gradient)

    (end, last_momentum), (log_densities, gradients) = jax.lax.scan(leap, (start, momentum), jnp.arange(_LEAPS + 1))
    gain = log_densities[-1] - log_densities[0] + (momentum @ momentum - last_momentum @ last_momentum) / 2
    accepted = jnp.log(uniform) < gain
    return jnp.where(accepted, end, start), accepted, jnp.where(accepted, gradients[-1], gradients[0])


@compiled()
def _move(
    key: PRNGKeyArray,
    positions: Array,
    target: Target,
    event: Event | None,
    eta: Array,
    scale: Array,
    step: Array,
) -> tuple[Array, ...]:
    def one(key: PRNGKeyArray, start: Position) -> tuple[Array, ...]:
        end, accepted, gradient = _trajectory(key, start, target, event, eta, scale, step)
        return end, accepted, gradient, target.log_likelihood(end)

    return jax.vmap(one)(jax.random.split(key, len(positions)), positions)


def temper(
    target: Target,
    event: Event | None,
    positions: np.ndarray,
    etas: tuple[float, float],
    generator: np.random.Generator,
) -> Tempered:
    """Carry equally weighted particles from the first η to the second, inside `event` if there is one."""
    eta, final_eta = etas
    islands = positions.reshape(_ISLANDS, -1, positions.shape[-1])
    scale, step = np.maximum(positions.std(0), 1e-9), 0.1
    log_ratios, acceptances = np.zeros(_ISLANDS), []
    for stage in range(_MAX_STAGES):
        before = None
        for _ in range(_MAX_MOVES):
            moves = [_move(random_key(generator), island, target, event, eta, scale, step) for island in islands]
            islands, accepted, gradients, log_likelihoods = (np.array(part) for part in zip(*moves, strict=True))
            step = min(step * np.exp(1.5 * (accepted.mean() - _ACCEPTANCE)), 0.5)
            acceptances.append(accepted.mean())
            # Separate modes widen the positions and the gradients alike, so their ratio keeps one mode's scale.
            spreads = [part.reshape(-1, len(scale)).std(0) for part in (islands, gradients)]
            scale = np.sqrt(np.maximum(spreads[0], 1e-12) / np.maximum(spreads[1], 1e-12))
            # The next weights depend on the likelihood alone, so moves go on until it has forgotten its past.
            if before is None:
                before = log_likelihoods.ravel()
            elif spearmanr(before, log_likelihoods.ravel()).statistic < _MEMORY:
                break
        if eta >= final_eta:
            doubt = "the particles stopped moving" if np.mean(acceptances[-10:]) < 0.2 else ""
            return Tempered(log_ratios, islands.reshape(positions.shape), stage, doubt)
        rise = _next_rise(log_likelihoods, final_eta - eta)
        eta = final_eta if rise == final_eta - eta else eta + rise
        log_ratios += logsumexp(rise * log_likelihoods, -1) - np.log(islands.shape[1])
        chosen = [systematic_resample(softmax(rise * row), len(row), generator) for row in log_likelihoods]
        islands = np.take_along_axis(islands, np.array(chosen)[..., None], 1)
    return Tempered(log_ratios + np.nan, islands.reshape(positions.shape), _MAX_STAGES, f"η reached only {eta:.2g}")


def _next_rise(log_likelihoods: np.ndarray, most: float) -> float:
    centred = (log_likelihoods - np.median(log_likelihoods, -1, keepdims=True)).ravel()

    def surplus(log_rise: float) -> float:
        return effective_size(np.exp(log_rise) * centred) / len(centred) - _EFFECTIVE_SHARE

    return most if surplus(np.log(most)) >= 0 else float(np.exp(brentq(surplus, -200, np.log(most), xtol=0.01)))


def pool_islands(log_ratios: np.ndarray) -> tuple[float, float, str]:
    """The log of the islands' mean, its standard error, and a doubt if they disagree too much to tell."""
    spread = np.std(log_ratios, ddof=1)
    doubt = "" if spread < 1.5 else f"independent runs differ by {spread:.1f} in log probability"
    stderr = np.sqrt(np.expm1(min(spread**2, 20)) / len(log_ratios))
    return float(logsumexp(log_ratios) - np.log(len(log_ratios))), float(min(stderr, spread)), doubt


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ConjugateTarget:
    """Coordinates are the logs of the gamma variates and the logits of the unit rewards."""

    prior: Belief
    posterior: Belief

    def _log_rows(self, position: Position) -> Array:
        return jax.nn.log_softmax(self.prior.split(position)[0], where=self.prior.concentration > 0)

    def log_prior(self, position: Position) -> Array:
        logs, logits = self.prior.split(position)
        possible = self.prior.concentration > 0
        # A row's overall level and its impossible entries do not matter, so they get a standard normal law.
        level = jax.nn.logsumexp(logs, -1, where=possible, keepdims=True)
        rows = jnp.where(possible, self.prior.concentration * (logs - level), -(logs**2) / 2)
        return rows.sum() - (level**2).sum() / 2 + (jax.nn.log_sigmoid(logits) + jax.nn.log_sigmoid(-logits)).sum()

    def log_likelihood(self, position: Position) -> Array:
        counts = self.posterior.concentration - self.prior.concentration
        rows = counts * jnp.where(counts > 0, self._log_rows(position), 0)
        return rows.sum() + self.posterior.rewards.log_kernel(jax.nn.sigmoid(self.prior.split(position)[1])).sum()

    def parameters(self, position: Position) -> Parameters:
        units = jax.nn.sigmoid(self.prior.split(position)[1])
        return Parameters(jnp.exp(self._log_rows(position)), self.prior.low + self.prior.width * units)

    def position(self, key: PRNGKeyArray, point: Array) -> Position:
        gammas, units = self.prior.split(point)
        level, noise = jax.random.normal(key, (2, *gammas.shape))
        logs = jnp.log(jnp.maximum(gammas / gammas.sum(-1, keepdims=True), 1e-300)) + level[..., :1]
        logits = jax.scipy.special.logit(jnp.clip(units, 1e-15, 1 - 1e-15))
        return self.prior.join(jnp.where(self.prior.concentration > 0, logs, noise), logits)


def by_tempering(knowledge: Knowledge, eta: float, event: Event, generator: np.random.Generator) -> Estimate:
    """Count draws at the largest η that makes Alt common, and temper from there."""
    count = _ISLANDS * _PARTICLES
    goal = Goal(0.05, count)
    for start_eta in eta * 3.0 ** -np.arange(60):
        belief = knowledge.belief(start_eta)
        flat = max(float(belief.rewards.curvature.max()), start_eta * float(knowledge.tally.visits.sum(0).max())) < 1
        if (start := by_counting(belief, event, goal, generator, insist=flat)) is not None:
            break
    if start is None or start.doubt or start.points is None:
        return Estimate(
            np.nan,
            np.nan,
            "tempering",
            0,
            0.0,
            doubt="the alternative set is too rare under the prior to start from",
        )
    if start_eta == eta:
        return start
    target = _ConjugateTarget(knowledge.belief(0.0), knowledge.belief(1.0))
    points: Any = generator.permutation(np.resize(start.points, (count, belief.size)))
    positions = jax.vmap(target.position)(jax.random.split(random_key(generator), count), points)
    run = temper(target, event, np.asarray(positions), (start_eta, eta), generator)
    log_ratio, stderr, doubt = pool_islands(run.log_ratios)
    log_prob = start.log_prob + log_ratio + float(belief.log_mass() - knowledge.belief(eta).log_mass())
    ess = effective_size(run.log_ratios) * _PARTICLES
    return Estimate(
        min(log_prob, 0.0),
        float(np.hypot(stderr, start.stderr)),
        "tempering",
        count * run.stages,
        ess,
        doubt=run.doubt or doubt,
    )
