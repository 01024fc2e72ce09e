"""Equally weighted draws from a density: by NUTS where it has one mode, and by integration where it has several."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import softmax

from bayes_pips.inference.density import Density
from bayes_pips.inference.hamiltonian import ChainState
from bayes_pips.inference.integration import Mass, Particles, disagreement, integrate
from bayes_pips.inference.laplace import find_modes
from bayes_pips.inference.nuts import CHAINS, Chains, Starts, run_nuts
from bayes_pips.inference.reference import Reference
from bayes_pips.inference.resampling import effective_size, systematic_resample
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import Target
from bayes_pips.precision import compiled

# With up to this many coordinates, looking for every mode costs less than NUTS's warm-up.
_SEARCHED = 64
# The effective size to aim for, and the most runs to spend on each thousand draws.
_DRAWS, _MAX_RUNS = 2048, 16
# Short chains keep one position in so many moves, after so many of those from a like posterior's.
_THINNING, _WARM_UP = 2, 24


def draw_chains(target: Target, eta: float, sharpness: float, draws: int, generator: np.random.Generator) -> Chains:
    """At least `draws`. A chain cannot cross between far-apart modes, so it would give each the wrong weight."""
    starts = Starts.from_prior(target.program, sharpness, generator)
    if target.program.size <= _SEARCHED:
        landscape = find_modes(density := Density(target, eta), generator)
        runs = [integrate(density, reference := Reference.at_modes(landscape), generator)]
        if not (landscape.doubt or Mass.of(runs).doubt):
            if len(landscape.modes) > 1:
                return _from_particles(density, reference, runs, max(draws, _DRAWS), generator)
            positions = _resampled(density, runs, _DRAWS, generator)
            spread = positions.std(0)
            starts = Starts(positions[:CHAINS], np.where(spread > 0, spread, starts.spread), 1.0)
    return run_nuts(target, starts, eta, draws, generator)


def _log_weights(runs: list[Particles]) -> np.ndarray:
    return np.concatenate([run.log_weights.ravel() for run in runs])


def _resampled(density: Density, runs: list[Particles], count: int, generator: np.random.Generator) -> np.ndarray:
    chosen = generator.permutation(systematic_resample(softmax(_log_weights(runs)), count, generator))
    return density.positions(np.concatenate([run.points for run in runs])[chosen])


def _from_particles(
    density: Density, reference: Reference, runs: list[Particles], draws: int, generator: np.random.Generator
) -> Chains:
    while (ess := effective_size(_log_weights(runs))) < draws and len(runs) < _MAX_RUNS * draws / 1000:
        runs.append(integrate(density, reference, generator))
    positions = _resampled(density, runs, draws + -draws % CHAINS, generator)
    return Chains(positions.reshape(CHAINS, -1, positions.shape[-1]), np.nan, min(ess, draws), 0, Mass.of(runs).doubt)


@compiled()
def _moves(key: PRNGKeyArray, target: Target, eta: float, chain: ChainState, tune: bool) -> tuple[ChainState, Array]:
    def move(chain: ChainState, key: PRNGKeyArray) -> tuple[ChainState, None]:
        moved = chain.moved(key, target, eta)
        fixed = chain._replace(position=moved.position)
        return jax.tree.map(lambda new, old: jnp.where(tune, new, old), moved, fixed), None

    chain = jax.lax.scan(move, chain, jax.random.split(key, _THINNING))[0]
    log_prior, log_likelihood = target.log_densities(chain.position)
    return chain, log_prior + eta * log_likelihood


class ShortChains(NamedTuple):
    """A few draws, for an average that needs no more. Its own R-hat must then be checked, as `doubt` covers less.

    Chains for a like posterior can go on from the `states`.
    """

    positions: Float[np.ndarray, "chain draw coordinate"]
    doubt: str
    states: list[ChainState] | None = None


def short_chains(
    target: Target, eta: float, draws: int, generator: np.random.Generator, states: list[ChainState] | None
) -> ShortChains:
    if target.program.size <= _SEARCHED:
        landscape = find_modes(density := Density(target, eta), generator)
        runs = [integrate(density, Reference.at_modes(landscape), generator) for _ in range(1 + draws // 128)]
        positions = _resampled(density, runs, draws, generator).reshape(CHAINS, -1, target.program.size)
        return ShortChains(positions, landscape.doubt or Mass.of(runs).doubt)
    target, warm_up = jax.device_put(target), _WARM_UP if states else 4 * _WARM_UP
    if states is None:
        starts = Starts.from_prior(target.program, 1.0, generator)
        states = [ChainState.at(position, starts.spread) for position in starts.positions]
    trace = []
    for step in range(warm_up + draws // CHAINS):
        moved = [_moves(random_key(generator), target, eta, state, step < warm_up) for state in states]
        states = [state for state, _ in moved]
        trace.append([np.append(state.position, log_density) for state, log_density in moved])
    kept = np.swapaxes(trace[warm_up:], 0, 1)
    return ShortChains(kept[..., :-1], disagreement(kept[..., -1]), states)
