"""Posteriors without a closed form: NUTS on every site, or on the hyperparameters alone."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

import jax
import numpy as np

from bayes_pips.inference.base_posterior import Evidence, Posterior
from bayes_pips.inference.chains import draw_chains
from bayes_pips.inference.density import Density
from bayes_pips.inference.draws import Drawn, Draws
from bayes_pips.inference.integration import Mass, integrate
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.laplace import find_modes
from bayes_pips.inference.likelihood import changed_entries
from bayes_pips.inference.model import CELL_SITES
from bayes_pips.inference.nuts import CHAINS, Chains
from bayes_pips.inference.program import BATCH, forward_draws
from bayes_pips.inference.reference import Reference
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.inference.targets import CollapsedTarget, FullTarget, RewardTarget, as_parameters
from bayes_pips.inference.unrolling import with_steps_joined
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import compiled, in_float64
from bayes_pips.progress import counting_steps

# Plain draws come this many at a time, which is about what the shortest run of the chains gives.
_PLAIN_DRAWS = 1000
_EVIDENCE_RUNS = 2


class SampledPosterior(Posterior):
    """NUTS on every latent site."""

    method = "nuts"

    def _of_agent(self, knowledge: Knowledge) -> Knowledge:
        return replace(self.read.knowledge(self.reward_std), tally=knowledge.tally)

    @property
    def target(self) -> FullTarget | CollapsedTarget | RewardTarget:
        return FullTarget(self.knowledge, self.read.program)

    @property
    def _target_eta(self) -> float:
        return self.eta

    @cached_property
    def chains(self) -> Chains:
        """NUTS's draws in unconstrained coordinates, with its checks."""
        return self._run_chains(0, seeded(self.seed))

    @in_float64
    def _run_chains(self, draws: int, generator: np.random.Generator) -> Chains:
        with counting_steps("Sampling"):
            return draw_chains(self.target, self._target_eta, self.sharpness, draws, generator)

    @property
    def doubt(self) -> str:
        return self.chains.doubt

    def _draws(self, draws: int, seed: int) -> Drawn:
        generator, chains = seeded(seed), self.chains
        if seed != self.seed or draws > chains.positions[..., 0].size:
            chains = self._run_chains(draws, generator)
        if chains.doubt:
            warnings.warn(f"These draws may not represent the posterior: {chains.doubt}.", stacklevel=4)
        attrs = {"r_hat": chains.r_hat, "ess": chains.ess, "divergences": chains.divergences, "doubt": chains.doubt}
        kept = _thinned(chains, draws)
        stats = {name: values.ravel()[kept] for name, values in chains.stats.items()}
        if stats:
            # Thinning must not hide a divergence.
            stats["diverging"] = np.logical_or.reduceat(chains.stats["diverging"].ravel(), kept)
        return Drawn(
            self.sites_at(spread_over(chains, draws), generator), 1 if draws % CHAINS else CHAINS, attrs, stats
        )

    def _prior_draws(self, draws: int, seed: int) -> Drawn:
        if self.read.has_factor:
            return self._draws(draws, seed)
        generator = seeded(seed)
        return Drawn(self.sites_at(self._prior_positions(draws, generator), generator), 1, {}, {})

    def _prior_positions(self, draws: int, generator: np.random.Generator) -> np.ndarray:
        program = self.target.program
        batches = [forward_draws(program, random_key(generator)) for _ in range(0, draws, BATCH)]
        return np.concatenate(batches)[:draws]

    def plain_draws(self, generator: np.random.Generator) -> Iterator[Parameters]:
        for seed in count(self.seed):
            sites: Any = self._draws(_PLAIN_DRAWS, seed).sites
            yield Parameters(*(sites[name] for name in CELL_SITES))

    def mean(self) -> Parameters:
        sites = self._draws(_PLAIN_DRAWS, self.seed).sites
        return Parameters(*(sites[name].mean(0) for name in CELL_SITES))

    def density(self) -> Density:
        return Density(self.target, self._target_eta)

    def _evidence(self) -> Evidence:
        generator = seeded(self.seed)
        joint = replace(self, eta=1.0)._mass(generator)
        # A factor leaves the prior without a known mass.
        prior = replace(self, eta=0.0)._mass(generator) if self.read.has_factor else Mass(0.0, 0.0, "")
        stderr, doubt = float(np.hypot(joint.stderr, prior.stderr)), joint.doubt or prior.doubt
        return Evidence(joint.log - prior.log, stderr, False, doubt, self.read.cells.payoffs is None)

    def _mass(self, generator: np.random.Generator) -> Mass:
        landscape = find_modes(density := self.density(), generator)
        reference = Reference.at_modes(landscape)
        mass = Mass.of([integrate(density, reference, generator) for _ in range(_EVIDENCE_RUNS)])
        return mass._replace(doubt=landscape.doubt or mass.doubt)

    def sites_at(self, positions: np.ndarray, generator: np.random.Generator) -> Draws:
        """The sites' values at a sampler's positions."""
        padded = np.resize(positions, (-(-len(positions) // BATCH) * BATCH, positions.shape[1]))
        target = jax.device_put(self.target)
        batches = [_sites(target, batch, random_key(generator)) for batch in np.split(padded, len(padded) // BATCH)]
        return with_steps_joined(jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *batches))


class _PartlyIntegrated(SampledPosterior):
    @property
    def _target_eta(self) -> float:
        """The target has η inside its marginal likelihood."""
        return 1.0


class CollapsedPosterior(_PartlyIntegrated):
    """NUTS on the hyperparameters. The cells are conjugate given those, and are integrated out."""

    method = "collapsed"

    @property
    @in_float64
    def target(self) -> CollapsedTarget:
        knowledge = self.knowledge
        return CollapsedTarget(knowledge, float(self.eta), self.read.hyperparameters, changed_entries(knowledge))


class RewardPosterior(_PartlyIntegrated):
    """NUTS on what the rewards depend on. The transitions are conjugate, and are drawn exactly."""

    @property
    def target(self) -> RewardTarget:
        return RewardTarget(self.knowledge, float(self.eta), self.read.hyperparameters)


def spread_over(chains: Chains, draws: int) -> np.ndarray:
    """Evenly thinned positions, chain after chain."""
    return chains.positions.reshape(-1, chains.positions.shape[-1])[_thinned(chains, draws)]


def _thinned(chains: Chains, draws: int) -> np.ndarray:
    return np.arange(draws) * chains.positions[..., 0].size // draws


@compiled()
def _sites(target: Any, positions: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
    def at(position: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        sites = target.sites(position, key)
        return sites | as_parameters(sites, target.knowledge)._asdict()

    return jax.vmap(at)(positions, jax.random.split(key, len(positions)))
