"""The posterior over MDPs, with labelled draws."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Int

from bayes_pips.checks import number, require_memory, whole_number
from bayes_pips.inference.belief import Belief
from bayes_pips.inference.conjugate import ConjugatePrior, read_prior
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import joint_model
from bayes_pips.inference.priors import Prior, paper
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.planning import Parameters, optimal_policy
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.precision import compiled, in_float64

# A sample mean this many standard errors outside the prior's range contradicts the prior.
_CONTRADICTION = 6


@dataclass(frozen=True, eq=False)
class Posterior:
    """A posterior over MDPs. Make one with `posterior`."""

    statistics: Statistics
    prior: Prior
    reward_std: float
    eta: float
    knowledge: Knowledge
    method: str = "conjugate"

    @property
    def problem(self) -> Problem:
        return self.statistics.problem

    @property
    def model(self) -> Callable[[], None]:
        """The prior with the η-scaled likelihood, as a NumPyro model of no arguments."""
        return joint_model(self.prior, self.statistics, self.reward_std, self.eta)

    @in_float64
    def sample(self, draws: int, seed: int = 0) -> xr.DataTree:
        """Independent draws of `transitions` and of mean `rewards`, in a `posterior` group."""
        return self.labelled(self.draw(draws, random_key(seeded(seed))))

    @in_float64
    def recommend(self) -> Int[np.ndarray, "stage state"]:
        """The optimal policy of the posterior mean MDP."""
        return np.array(_mean_optimal_policy(self.knowledge, self.eta))

    def draw(self, draws: int, key: jax.Array) -> Parameters:
        """Draws as arrays, in the layout of `knowledge`."""
        require_memory(
            16.0
            * whole_number("draws", draws)
            * len(self.knowledge.concentration)
            * self.statistics.transition_counts[0].size,
            f"{draws:,} draws",
            "Ask for fewer.",
        )
        batch = batch_size(self.knowledge.concentration.size)
        batches = [_draw(self.knowledge, self.eta, key, first, batch) for first in range(0, draws, batch)]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:draws], *batches)

    def labelled(self, draws: Parameters, **attrs: Any) -> xr.DataTree:
        chain = jax.tree.map(lambda part: part[None], draws)
        tree = xr.DataTree.from_dict({"posterior": self.knowledge.labelled(chain, self.problem, ("chain", "draw"))})
        tree["posterior"].attrs.update(method=self.method, eta=self.eta, reward_std=self.reward_std, **attrs)
        return tree

    def __repr__(self) -> str:
        return f"Posterior({self.statistics!r}, prior={describe(self.prior)}, eta={self.eta:g})"


def describe(prior: Prior | None) -> str:
    return getattr(prior, "__name__", None) or repr(prior or paper())


def batch_size(coordinates: int) -> int:
    """Draws for each compiled call: enough to spread its overhead, few enough to stay in the cache."""
    return int(2 ** np.clip(np.floor(np.log2(2**17 / coordinates)), 2, 8))


@compiled(static_argnums=4)
def _draw(knowledge: Knowledge, eta: float, key: jax.Array, first: int, batch: int) -> Parameters:
    belief: Belief = knowledge.belief(eta, every_row=True)
    return jax.vmap(lambda index: belief.sample(jax.random.fold_in(key, index), jnp.float64))(first + jnp.arange(batch))


@compiled()
def _mean_optimal_policy(knowledge: Knowledge, eta: float) -> jax.Array:
    return optimal_policy(knowledge.structure, knowledge.belief(eta).mean())


def posterior(
    statistics: Statistics, prior: Prior | None = None, *, reward_std: float | None = None, eta: float = 1.0
) -> Posterior:
    """The posterior, with the likelihood raised to the power `eta` (η).

    `prior` defaults to the paper's. `reward_std` (σ) defaults to the problem's own, or else to the spread
    that the statistics' `reward_squares` show.
    """
    if not isinstance(statistics, Statistics):
        raise ValueError(
            f"posterior takes Statistics, as from Statistics.from_counts, not {type(statistics).__name__}."
        )
    problem = statistics.problem
    eta = number("eta", eta, positive=True, maximum=1)
    conjugate = read_prior(prior, problem)
    conjugate.require_support(statistics.transition_counts, problem, "the data contain it")
    if reward_std is None:
        reward_std = problem.reward_std or statistics.pooled_reward_std()
    if reward_std is not None:
        reward_std = number("reward_std", reward_std, positive=True)
        _require_plausible_means(statistics, conjugate, reward_std)
    elif conjugate.knows_rewards:
        reward_std = 1.0  # It then has no effect.
    else:
        raise ValueError(
            "The rewards' standard deviation is unknown, and the statistics show no spread to estimate it from. "
            "Pass reward_std=, or give the statistics reward_squares, or give the prior known_rewards."
        )
    knowledge = Knowledge.before_data(conjugate, problem, reward_std)
    knowledge = knowledge.given(statistics.transition_counts, statistics.reward_means)
    return Posterior(statistics, prior or paper(), reward_std, eta, knowledge)


def _require_plausible_means(statistics: Statistics, prior: ConjugatePrior, reward_std: float) -> None:
    visits = statistics.visits
    sums = visits * statistics.reward_means
    if prior.payoffs is not None:
        sums = sums - np.einsum("...i,...i", statistics.transition_counts, prior.payoffs)
    if len(prior.reward_low) == 1:
        visits, sums = visits.sum(0, keepdims=True), sums.sum(0, keepdims=True)
    excess = np.maximum(visits * prior.reward_low - sums, sums - visits * prior.reward_high)
    outside = excess > _CONTRADICTION * reward_std * np.sqrt(visits)
    if outside.any():
        cell = tuple(np.argwhere(outside)[0])
        fault = (
            "from the prior's known reward. Correct known_rewards"
            if prior.knows_rewards
            else f"outside the prior's range [{prior.reward_low[cell]:g}, {prior.reward_high[cell]:g}]. "
            "Pass a reward_range that covers it"
        )
        raise ValueError(
            f"The mean reward at {statistics.problem.labels.first(outside)} is "
            f"{excess[cell] / reward_std / np.sqrt(visits[cell]):.1f} standard errors {fault}."
        )
