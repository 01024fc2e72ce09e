"""The model that a log chooses, as a conjugate NumPyro prior for `posterior`, the agents and `Study`."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from bayes_pips.checks import number
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.estimate import Estimate
from bayes_pips.inference.families.bernoulli import stretched_beta
from bayes_pips.inference.pooled.dependence import groups
from bayes_pips.inference.pooled.model import LogModel
from bayes_pips.inference.pooled.posterior import PooledPosterior
from bayes_pips.inference.pooled.steps import steps_of
from bayes_pips.inference.posterior import posterior
from bayes_pips.inference.samplers import seeded
from bayes_pips.mdp.logged import pooled
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory

# The samplers are exact down to this total concentration of a row.
_LEAST_STRENGTH = 1e-2
# A cell's own variance is weighed against the pooled one with this many degrees of freedom.
_POOLED_FREEDOM = 4


@dataclass(frozen=True, eq=False, repr=False)
class FittedPrior:
    """Dirichlet rows, and mean rewards with the given two moments. A saved one may hold known `payoffs` instead."""

    concentration: np.ndarray
    payoffs: np.ndarray | None = None
    reward_mean: np.ndarray | None = None
    reward_scale: np.ndarray | None = None

    def __call__(self, problem: Problem) -> None:
        numpyro.sample("transitions", SparseDirichlet(self.concentration).to_event(3))
        if self.reward_mean is None or self.reward_scale is None:
            numpyro.deterministic("rewards", np.broadcast_to(self.payoffs, (1, *self.concentration.shape[1:])))  # type: ignore[arg-type]
            return
        low, high = problem.reward_range
        if problem.likelihood == "bernoulli":
            chance = np.clip((self.reward_mean - low) / (high - low), 0, 1)
            visits = np.maximum(chance * (1 - chance) * ((high - low) / self.reward_scale) ** 2 - 2, 0)
            law = stretched_beta(0.5 + visits * chance, 0.5 + visits * (1 - chance), low, high)
        else:
            law = dist.TruncatedNormal(self.reward_mean, self.reward_scale, low=low, high=high)
        numpyro.sample("rewards", law.to_event(3))

    def arrays(self) -> dict[str, np.ndarray]:
        """The prior as data: `FittedPrior(**arrays)` rebuilds it."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def __repr__(self) -> str:
        return f"fitted(shared_stages={len(self.concentration) == 1}, known_rewards={self.payoffs is not None})"


@dataclass(frozen=True, eq=False)
class ChosenModel:
    """A prior with its likelihood, σ and problem. `description` says what was chosen. Make one with `choose_model`."""

    prior: FittedPrior
    likelihood: str
    reward_std: float
    problem: Problem
    shared_stages: bool
    description: list[str]

    def posterior(self, statistics: Statistics) -> Posterior:
        """The posterior given statistics with the log's labels, such as the log's own."""
        return posterior(
            statistics.on(self.problem), self.prior, reward_std=self.reward_std, likelihood=self.likelihood
        )


def choose_model(
    statistics: Statistics, *, shared_stages: bool | None = None, reward_std: float | None = None
) -> ChosenModel:
    """The model of `analyze`, with cells that are independent from here on.

    Each cell's prior is what the *other* cells' data say of it, so the log is counted once when it is added.

    Args:
        shared_stages: Whether stages share their parameters. By default the evidence decides.
        reward_std: σ. By default the rewards show it.
    """
    reward_std = None if reward_std is None else number("reward_std", reward_std, positive=True)
    steps = steps_of(statistics, reward_std)
    model, problem = LogModel(statistics, steps, shared_stages, reward_std), statistics.problem
    stages = 1 if model.shared_stages else problem.horizon
    require_memory(
        100.0 * stages * problem.states * problem.actions * problem.states,
        f"A prior over {problem.states:,} states and {problem.actions:,} actions",
        "Merge states or actions.",
    )
    fitted = PooledPosterior(model, np.zeros(len(steps.count), int), seeded(0))
    others = fitted.estimate({name: part.from_others() for name, part in fitted.parts.items()})
    others = jax.tree.map(lambda part: part[:stages] if part.ndim > 1 else part, others)
    untried = (model.visits == 0) & problem.available.any(0) & model.visits.any(-1, keepdims=True)
    low, high = model.bounds.untried if untried.any() else model.bounds.means
    std = model.reward_std or _cautious_std(model)
    two_valued = reward_std is None and np.array_equal(np.unique(steps.reward), (low, high))
    likelihood, std = ("bernoulli", (high - low) / 2) if two_valued else ("gaussian", std)
    prior = FittedPrior(_concentration(model, others), None, *_reward_moments(model, others))
    problem = replace(problem, reward_range=(low, high), reward_std=std, likelihood=likelihood)
    return ChosenModel(prior, likelihood, std, problem, model.shared_stages, model.description)


def _concentration(model: LogModel, others: Estimate) -> np.ndarray:
    """Rows over every next state. Endings go to the states in which the log's episodes ended, as often as they did."""
    steps, ends = model.steps, others.ending
    ended = steps.terminated & (steps.next_state >= 0)
    last = np.zeros((model.problem.states,) * 2)
    np.add.at(last, (steps.state[ended], steps.next_state[ended]), steps.count[ended])
    last += (last.sum(0) + 1e-9) / (last.sum() + 1e-9 * len(last))
    rows = (1 - ends.mean[..., None]) * others.moves + ends.mean[..., None] * (last / last.sum(1)[:, None])[:, None]
    # One concentration must serve the ending and the move, so it is that of the less certain.
    variance = np.maximum(others.move_variance, ends.variance / np.maximum(ends.noise, 1e-300))
    strength = np.maximum(1 / variance - 1, _LEAST_STRENGTH)[..., None]
    return np.maximum(strength * rows, _LEAST_STRENGTH**2 / rows.shape[-1])


def _reward_moments(model: LogModel, others: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each cell's mean reward. An untried action's are flat over its range."""
    moves, move_variance, payoffs, ends, on, end = others
    on = on._replace(variance=on.variance + (moves @ payoffs**2 - (moves @ payoffs) ** 2).clip(0) * move_variance)
    variance = (
        (1 - ends.mean) ** 2 * on.variance + ends.mean**2 * end.variance + (on.mean - end.mean) ** 2 * ends.variance
    )
    surprise = np.ptp(model.bounds.single) / (model.visits + 1)
    tried, flat = model.visits > 0, model.bounds.untried
    return (
        np.where(tried, others.parameters.rewards, np.mean(flat)),
        np.where(tried, np.sqrt(variance + surprise**2), 10 * np.ptp(flat)),
    )


def _cautious_std(model: LogModel) -> float:
    """One σ must serve every cell, so it is the noisiest (state, action)'s, with its share of a surprise."""
    steps = model.steps
    cell = groups(steps.state, steps.action)
    visits, _, scatter = pooled(cell, cell.max() + 1, steps.count, steps.reward, 0 * steps.count)
    freedom = np.maximum(visits - 1, 0)
    surprise, common = np.ptp(model.bounds.single) ** 2 / len(visits), scatter.sum() / max(freedom.sum(), 1)
    return float(np.sqrt(((scatter + surprise + _POOLED_FREEDOM * common) / (freedom + _POOLED_FREEDOM)).max()))
