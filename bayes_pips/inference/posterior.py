"""The posterior over MDPs, with labelled draws. One interface covers the closed form and the sampled paths."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Int

from bayes_pips.checks import number, require_memory, whole_number
from bayes_pips.inference.draws import Draws, draw_log_densities, labelled_draws
from bayes_pips.inference.ensemble import PARTICLES, Ensemble
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import joint_model, log_marginal, with_noise_site
from bayes_pips.inference.model import CELL_SITES, Model, describe, read_model
from bayes_pips.inference.nuts import CHAINS, Chains, run_nuts
from bayes_pips.inference.priors import Prior, paper
from bayes_pips.inference.program import BATCH, forward_draws
from bayes_pips.inference.samplers import batch_size, random_key, seeded
from bayes_pips.inference.targets import CollapsedTarget, FullTarget, as_parameters
from bayes_pips.mdp.planning import Parameters, optimal_policy
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.precision import compiled, in_float64


@dataclass(frozen=True)
class Evidence:
    """The log probability of the data, in the order observed, under the prior.

    `covers_rewards` is false if the prior knows rewards that come with the transition, and so does not predict them.
    """

    value: float
    stderr: float
    exact: bool
    doubt: str
    covers_rewards: bool


@dataclass(frozen=True, eq=False)
class Posterior:
    """A posterior over MDPs. Make one with `posterior`. Any sampling happens on first use."""

    data: Statistics | Knowledge
    read: Model
    reward_std: float
    eta: float = 1.0
    seed: int = 0

    @classmethod
    def of(cls, knowledge: Knowledge, model: Model, eta: float = 1.0, seed: int = 0) -> "Posterior":
        """The posterior given an agent's data."""
        return cls(knowledge, model, float(knowledge.reward_std), eta, seed)

    @cached_property
    def statistics(self) -> Statistics:
        return self.data if isinstance(self.data, Statistics) else self.data.statistics(self.problem)

    @property
    def prior(self) -> Prior:
        return self.read.prior

    @property
    def problem(self) -> Problem:
        return self.read.problem

    @property
    def likelihood(self) -> str:
        return self.problem.likelihood

    @property
    def method(self) -> str:
        """The path taken: "conjugate", "collapsed" or "nuts"."""
        return self.read.method

    @cached_property
    def knowledge(self) -> Knowledge:
        data = self.data
        if isinstance(data, Statistics):
            blank = self.read.knowledge(self.reward_std)
            return blank.given(data.counts, data.reward_means, data.reward_squares, data.visits)
        return data if self.method == "conjugate" else replace(self.read.knowledge(self.reward_std), tally=data.tally)

    @property
    def model(self) -> Callable[[], None]:
        """The prior with the η-scaled likelihood, as a NumPyro model of no arguments."""
        return joint_model(
            with_noise_site(self.prior), self.problem, self.knowledge.tally_by_next_state(), self.reward_std, self.eta
        )

    @property
    def target(self) -> FullTarget | CollapsedTarget:
        if self.method == "collapsed":
            return CollapsedTarget(self.knowledge, float(self.eta), self.read.hyperparameters)
        return FullTarget(self.knowledge, self.read.program)

    @cached_property
    def chains(self) -> Chains:
        """NUTS's draws in unconstrained coordinates, with its checks. Sampled paths only."""
        return self._run_chains(0, seeded(self.seed))

    @in_float64
    def _run_chains(self, draws: int, generator: np.random.Generator) -> Chains:
        if self.method == "conjugate":
            raise ValueError("A conjugate posterior is exact, and runs no chains.")
        target = self.target
        # A collapsed target has η inside its marginal likelihood.
        eta = 1.0 if isinstance(target, CollapsedTarget) else self.eta
        return run_nuts(target, target.program, eta, self.sharpness, draws, generator)

    @property
    def sharpness(self) -> float:
        """About how many times more precise than the prior the likelihood is, at most."""
        per_visit = (np.ptp(self.problem.reward_range) / self.reward_std) ** 2 * (not self.read.cells.knows_rewards)
        return max(float(self.statistics.visits.sum(0).max() * max(per_visit, 1)), 1.0)

    def without_shortcuts(self) -> "Posterior":
        return self if self.method == "nuts" else replace(self, read=replace(self.read, method="nuts"))

    @property
    def doubt(self) -> str:
        """Why the draws cannot be trusted, or "" if they can."""
        return "" if self.method == "conjugate" else self.chains.doubt

    @in_float64
    def sample(self, draws: int, seed: int = 0, *, log_densities: bool = False, sparse: bool = False) -> xr.DataTree:
        """Draws of `transitions`, mean `rewards` and the prior's other sites, in a `posterior` group.

        `log_densities` adds the groups `log_prior` and `log_likelihood`, for power scaling. `sparse` lists the
        possible `transitions` along the dimension `transition`, for an MDP that is too large for dense draws.
        """
        self.require_room(draws, sparse)
        generator, attrs = seeded(seed), {}
        if self.method == "conjugate":
            sites, chain_count = self.conjugate_draws(draws, generator), 1
        else:
            chains = self.chains
            if seed != self.seed or draws > chains.positions[..., 0].size:
                chains = self._run_chains(draws, generator)
            if chains.doubt:
                warnings.warn(f"These draws may not represent the posterior: {chains.doubt}.", stacklevel=3)
            sites, chain_count = self.sites_at(spread_over(chains, draws), generator), 1 if draws % CHAINS else CHAINS
            attrs = {"r_hat": chains.r_hat, "ess": chains.ess, "divergences": chains.divergences, "doubt": chains.doubt}
        tree = self.labelled(sites, chain_count, sparse, **attrs)
        if log_densities:
            densities = draw_log_densities(sites, self.read, self.knowledge, self.eta)
            indices = {dim: tree["posterior"][dim] for dim in ("chain", "draw")}
            for group, values in zip(("log_prior", "log_likelihood"), densities, strict=True):
                tree[group] = xr.Dataset({"joint": (tuple(indices), values.reshape(chain_count, -1))}, indices)
        return tree

    @in_float64
    def sample_prior(self, draws: int, seed: int = 0) -> xr.DataTree:
        """Draws from the prior, laid out like the posterior's."""
        prior = replace(self, eta=0.0, seed=seed)
        if self.method == "conjugate" or self.read.has_factor:
            return prior.sample(draws, seed)
        self.require_room(draws)
        generator = seeded(seed)
        return prior.labelled(prior.sites_at(self._prior_positions(draws, generator), generator))

    def _prior_positions(self, draws: int, generator: np.random.Generator) -> np.ndarray:
        if self.read.has_factor:
            return spread_over(replace(self, eta=0.0)._run_chains(draws, generator), draws)
        batches = [forward_draws(self.target.program, random_key(generator)) for _ in range(0, draws, BATCH)]
        return np.concatenate(batches)[:draws]

    @in_float64
    def recommend(self) -> Int[np.ndarray, "stage state"]:
        """The optimal policy of the posterior mean MDP."""
        if self.method == "conjugate":
            return np.array(_optimal_policy(self.knowledge, None, self.eta))
        draws = self.sample(PARTICLES, self.seed)["posterior"].dataset.mean(("chain", "draw"))
        rows, rewards = (draws[name].to_numpy() for name in CELL_SITES)
        structure = self.knowledge.structure._replace(payoffs=None)
        return np.array(_optimal_policy(replace(self.knowledge, structure=structure), (rows, rewards), self.eta))

    @in_float64
    def log_evidence(self) -> Evidence:
        """Exact for a conjugate prior, and otherwise by sequential Monte Carlo from the prior. It ignores η."""
        covers_rewards = self.read.cells.payoffs is None
        if self.method == "conjugate":
            return Evidence(float(_log_marginal(self.knowledge)), 0.0, True, "", covers_rewards)
        generator = seeded(self.seed)
        ensemble = Ensemble(replace(self, eta=1.0).target, self._prior_positions(PARTICLES, generator), 0.0, generator)
        ensemble.run_to(1.0)
        value, stderr, doubt = ensemble.pooled()
        return Evidence(value, stderr, False, doubt, covers_rewards)

    def require_room(self, draws: int, sparse: bool = False) -> None:
        rows, dense = self.knowledge.concentration, self.read.cells.concentration
        remedy = "Ask for fewer" + ", or call sample with sparse=True" * (not sparse and 2 * rows.size <= dense.size)
        size = 16.0 * whole_number("draws", draws) * (rows.size if sparse else dense.size)
        require_memory(size, f"{draws:,} draws", f"{remedy}.")

    def conjugate_draws(self, draws: int, generator: np.random.Generator) -> Draws:
        key, batch = random_key(generator), batch_size(self.knowledge.concentration.size)
        batches = [_draw(self.knowledge, float(self.eta), key, first, batch) for first in range(0, draws, batch)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:draws], *batches)._asdict()

    def sites_at(self, positions: np.ndarray, generator: np.random.Generator) -> Draws:
        """The sites' values at a sampler's positions."""
        padded = np.resize(positions, (-(-len(positions) // BATCH) * BATCH, positions.shape[1]))
        batches = [
            _sites(self.target, batch, random_key(generator)) for batch in np.split(padded, len(padded) // BATCH)
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(positions)], *batches)

    def labelled(self, sites: Draws, chains: int = 1, sparse: bool = False, **attrs: Any) -> xr.DataTree:
        group = labelled_draws(sites, chains, self.knowledge, self.problem, sparse)
        group.attrs.update(method=self.method, eta=self.eta, likelihood=self.likelihood, **attrs)
        return xr.DataTree.from_dict({"posterior": group})

    def __repr__(self) -> str:
        return f"Posterior({self.statistics!r}, prior={describe(self.prior)}, method={self.method!r}, eta={self.eta:g})"


def spread_over(chains: Chains, draws: int) -> np.ndarray:
    """Evenly thinned positions, chain after chain."""
    positions = chains.positions.reshape(-1, chains.positions.shape[-1])
    return positions[np.arange(draws) * len(positions) // draws]


@compiled(static_argnums=4)
def _draw(knowledge: Knowledge, eta: float, key: jax.Array, first: int, batch: int) -> Parameters:
    belief = knowledge.belief(eta, every_row=True)
    return jax.vmap(lambda index: belief.sample(jax.random.fold_in(key, index), jnp.float64))(first + jnp.arange(batch))


@compiled()
def _sites(target: FullTarget | CollapsedTarget, positions: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
    def at(position: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        sites = target.sites(position, key)
        return sites | as_parameters(sites, target.knowledge)._asdict()

    return jax.vmap(at)(positions, jax.random.split(key, len(positions)))


@compiled()
def _optimal_policy(knowledge: Knowledge, mean: Any, eta: float) -> jax.Array:
    return optimal_policy(knowledge.structure, knowledge.belief(eta).mean() if mean is None else Parameters(*mean))


_log_marginal = compiled()(log_marginal)


def posterior(
    statistics: Statistics,
    prior: Prior | None = None,
    *,
    reward_std: float | None = None,
    eta: float = 1.0,
    likelihood: str = "gaussian",
    method: str = "auto",
    seed: int = 0,
) -> Posterior:
    """The posterior, with the likelihood raised to the power `eta` (η).

    Args:
        prior: A NumPyro model. By default the paper's.
        reward_std: σ. By default the problem's own, or else the spread that `reward_squares` show.
        likelihood: "gaussian", "unknown_variance", or "bernoulli" for rewards at the two ends of the range.
        method: "nuts" samples every site, even where a shortcut exists.
        seed: For the chains of a sampled posterior.
    """
    if not isinstance(statistics, Statistics):
        raise ValueError(
            f"posterior takes Statistics, as from Statistics.from_counts, not {type(statistics).__name__}."
        )
    eta, seed = number("eta", eta, positive=True, maximum=1), whole_number("seed", seed, 0)
    if statistics.stationary and prior is None:
        prior = paper(shared_stages=True)
    model = read_model(prior, statistics.problem, likelihood, method)
    shared_rewards = model.cells.knows_rewards or len(model.cells.reward_low) == 1
    if statistics.stationary and not (len(model.cells.concentration) == 1 and shared_rewards):
        raise ValueError("This log has no stages, so the prior must share them: give it shared_stages=True.")
    model.cells.require_support(statistics.counts, model.problem, "the data contain it")
    if reward_std is not None:
        reward_std = number("reward_std", reward_std, positive=True)
    if likelihood == "bernoulli":
        statistics.require_two_valued()
        reward_std = float(np.ptp(model.problem.reward_range)) / 2
    elif model.learns_noise:
        reward_std = statistics.pooled_reward_std()
        if statistics.reward_squares is None or (reward_std is None and statistics.visits.max() > 1):
            raise ValueError("Learning the rewards' variance needs reward_squares that show some spread within a cell.")
        reward_std = reward_std or float(np.ptp(model.problem.reward_range))
    reward_std = reward_std or model.problem.reward_std or statistics.pooled_reward_std()
    if reward_std is not None:
        model.cells.require_plausible_means(statistics, reward_std)
    elif not model.cells.knows_rewards:
        raise ValueError(
            "The rewards' standard deviation is unknown, and the statistics show no spread to estimate it from. "
            "Pass reward_std=, or give the statistics reward_squares, or give the prior known_rewards."
        )
    return Posterior(statistics, model, reward_std or 1.0, eta, seed)
