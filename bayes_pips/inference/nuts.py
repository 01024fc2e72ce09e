"""NumPyro's NUTS on a target, with ArviZ's convergence checks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.infer.hmc import hmc

from bayes_pips.inference.program import Position, Program, bulk_of, forward_draws
from bayes_pips.inference.samplers import random_key
from bayes_pips.inference.targets import Target
from bayes_pips.precision import compiled

CHAINS = 4
_WARMUP, _BLOCK = 200, 256
# Warm-up raises η by this factor at a time, as the metric cannot adapt across more.
_LADDER = 1e3
# A run that fails its checks is doubled up to this many blocks a chain.
_MAX_BLOCKS = 16
_MAX_R_HAT, _MIN_ESS, _MAX_DIVERGENT = 1.02, 200, 0.01


@dataclass(frozen=True, eq=False)
class Chains:
    """`doubt` is empty if the checks passed. `r_hat` and `ess` are the worst over the coordinates."""

    positions: Float[np.ndarray, "chain draw coordinate"]
    r_hat: float
    ess: float
    divergences: int
    doubt: str
    # ArviZ's sample statistics, over (chain, draw).
    stats: dict[str, np.ndarray] = field(default_factory=dict)


@compiled()
def _run(
    key: PRNGKeyArray, target: Target, eta: Array, start: Position, step: Array, metric: Array, adapt: Array
) -> tuple[Any, ...]:
    """Warm up, or else draw one block. Gives the positions, their statistics, and the step size and metric."""

    def potential(position: Position) -> Array:
        log_prior, log_likelihood = target.log_densities(position)
        return -log_prior - jnp.where(eta > 0, eta * log_likelihood, 0)

    initialise, sample = hmc(potential, algo="NUTS")
    options = {"target_accept_prob": 0.9, "max_tree_depth": 8, "regularize_mass_matrix": False}
    state = initialise(start, _WARMUP, step_size=step, inverse_mass_matrix=metric, rng_key=key, **options)
    state = state._replace(i=jnp.where(adapt, state.i, _WARMUP), adapt_state=state.adapt_state._replace(step_size=step))

    def advance(state: Any, _: None) -> tuple[Any, Any]:
        state = sample(state)
        stats = {"diverging": state.diverging, "energy": state.energy, "lp": -state.potential_energy}
        stats |= {"n_steps": state.num_steps, "acceptance_rate": state.accept_prob, "step_size": step}
        return state, (state.z, stats)

    state, (positions, stats) = jax.lax.scan(advance, state, length=_BLOCK)
    return positions, stats, state.adapt_state.step_size, state.adapt_state.inverse_mass_matrix


class Starts(NamedTuple):
    """Where the chains start, each coordinate's spread there, and how many times sharper the posterior may be."""

    positions: Float[np.ndarray, "chain coordinate"]
    spread: Float[np.ndarray, "coordinate"]
    sharpness: float

    @classmethod
    def from_prior(cls, program: Program, sharpness: float, generator: np.random.Generator) -> "Starts":
        draws = np.nan_to_num(forward_draws(program, random_key(generator)))
        median, spread = bulk_of(draws)
        # Starts far out in a vague prior's tails can be beyond recovery, so they are drawn in.
        return cls(np.clip(draws[:CHAINS], median - spread, median + spread), spread, sharpness)


def run_nuts(target: Target, starts: Starts, eta: float, draws: int, generator: np.random.Generator) -> Chains:
    """At least `draws` in all."""
    rungs, states = int(np.log(max(eta * starts.sharpness, 1)) / np.log(_LADDER)), []
    for start in starts.positions:
        state: Any = (start, np.float64(0.1), starts.spread**2)
        for rung in [*range(rungs, 0, -1), 0, 0]:
            positions, _, step, metric = jax.device_get(
                _run(random_key(generator), target, eta / _LADDER**rung, *state, True)
            )
            state = (positions[-1], step[()], np.where(metric > 0, metric, state[2]))
        states.append(state)

    blocks: list[list[Any]] = []
    wanted = max(-(-draws // (CHAINS * _BLOCK)), 2)
    while True:
        while len(blocks) < wanted:
            blocks.append(
                [jax.device_get(_run(random_key(generator), target, float(eta), *state, False)[:2]) for state in states]
            )
            states = [(block[0][-1], *state[1:]) for block, state in zip(blocks[-1], states, strict=True)]
        by_chain = (jax.tree.map(lambda *parts: np.concatenate(parts), *own) for own in zip(*blocks, strict=True))
        chains = _checked(*jax.tree.map(lambda *parts: np.stack(parts), *by_chain))
        if not chains.doubt or wanted >= _MAX_BLOCKS or chains.r_hat > 1.5 or "diverged" in chains.doubt:
            return chains
        wanted *= 2


def _checked(positions: np.ndarray, stats: dict[str, np.ndarray]) -> Chains:
    from arviz_stats.base import array_stats

    by_coordinate, diverging = positions.transpose(2, 0, 1), stats["diverging"]
    r_hat, ess = float(np.max(array_stats.rhat(by_coordinate))), float(np.min(array_stats.ess(by_coordinate)))
    doubt = ""
    if diverging.mean() > _MAX_DIVERGENT:
        doubt = f"{diverging.mean():.0%} of NUTS's trajectories diverged"
    elif not r_hat <= _MAX_R_HAT:
        doubt = f"NUTS's chains disagree (R-hat = {r_hat:.2f})"
    elif not ess >= _MIN_ESS:
        doubt = f"NUTS's effective sample size is only {ess:.0f}"
    return Chains(positions, r_hat, ess, int(diverging.sum()), doubt, stats)
