"""The model that a log chooses, as a conjugate NumPyro prior for `posterior`, the agents and `Study`."""

from dataclasses import dataclass, replace

import numpy as np
import numpyro
import numpyro.distributions as dist

from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.families.bernoulli import stretched_beta
from bayes_pips.inference.pooled.fit import PooledModel, fit_model
from bayes_pips.inference.pooled.means import GroupMean, cautious_variances, group_means, moderated
from bayes_pips.inference.pooled.nest import STAGE
from bayes_pips.inference.pooled.rows import diluted
from bayes_pips.inference.pooled.worlds import PooledPosterior
from bayes_pips.inference.posterior import posterior
from bayes_pips.mdp.logged import pooled
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory

# The Gaussian likelihood needs σ > 0, so rewards without noise get this share of their range.
_LEAST_STD = 1e-3
# The samplers are exact down to this total concentration of a row.
_LEAST_STRENGTH = 1e-2


@dataclass(frozen=True, eq=False, repr=False)
class FittedPrior:
    """Dirichlet rows. Rewards are the known `payoffs` of the next states, or have means with the given two moments."""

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
    return conjugate_form(fit_model(statistics, shared_stages, reward_std))


def conjugate_form(model: PooledModel) -> ChosenModel:
    data, layout = model.data, model.layout
    problem = data.problem
    shape = [problem.available.shape[axis] for axis in layout.tree]
    require_memory(
        100.0 * np.prod(shape, dtype=float) * problem.states,
        f"A prior over {problem.states:,} states and {problem.actions:,} actions",
        "Merge states or actions.",
    )

    def by_cell(array: np.ndarray) -> np.ndarray:
        order = layout.tree if STAGE in layout.tree else (*layout.tree, STAGE)
        staged = array if STAGE in layout.tree else np.expand_dims(array, 2)
        return np.ascontiguousarray(np.moveaxis(staged, (0, 1, 2), order))

    concentration = by_cell(_rows_from_others(model, shape))
    entered = np.bincount(data.next_state, minlength=problem.states)
    # A state that the log never enters has no known payoff, and neither has one that pays two.
    payoffs = np.zeros(problem.states)
    payoffs[data.next_state] = data.payoffs
    known = data.payoff_only and entered.all() and np.array_equal(payoffs[data.next_state], data.payoffs)
    visits, means, scatter = _rewards_by_cell(model)
    two_valued = data.two_valued and not known and data.noise is None and scatter.any()
    std = data.scale * _cautious_std(model, visits, scatter)
    if known:
        prior = FittedPrior(concentration, data.scale * payoffs)
    else:
        moments = _means_from_others(model, shape, GroupMean(means, visits * (data.scale / std) ** 2), scatter == 0)
        prior = FittedPrior(concentration, None, *(data.scale * by_cell(moment) for moment in moments))
    likelihood, std = ("bernoulli", data.scale / 2) if two_valued else ("gaussian", std)
    problem = replace(problem, reward_range=data.reward_range, reward_std=std, likelihood=likelihood)
    return ChosenModel(prior, likelihood, std, problem, model.shared_stages, model.description)


def _dense(model: PooledModel, depth: int, shape: list[int], values: np.ndarray) -> np.ndarray:
    """A level's entries as a table over its groups and the next states."""
    layout = model.layout
    group, outcome, _ = layout.rows.entries[depth]
    table = np.zeros((*shape[:depth], model.data.problem.states))
    np.add.at(
        table, (*(index[group] for index in layout.levels[depth].indices), model.data.next_state[outcome]), values
    )
    return table


def _rows_from_others(model: PooledModel, shape: list[int]) -> np.ndarray:
    """Each cell's Dirichlet parameters, from its parent less the cell's own tables. Axes are in the tree's order."""
    given, last = PooledPosterior(model), len(shape)
    counts = _dense(model, 0, shape, given.counts[0]) + 1
    for depth in range(1, last):
        pull = model.concentrations[depth - 1] * counts / counts.sum(-1, keepdims=True)
        counts = _dense(model, depth, shape, given.counts[depth]) + pull[..., None, :]
    others = np.maximum(counts[..., None, :] - _dense(model, last, shape, given.tables[last]), pull[..., None, None, :])
    total = others.sum(-1, keepdims=True)
    strength = np.maximum(diluted(total, model.concentrations[-1]), _LEAST_STRENGTH)
    return np.maximum(strength * others / total, _LEAST_STRENGTH**2 / others.shape[-1])


def _rewards_by_cell(model: PooledModel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and scatter of whole rewards, whichever outcome they came with."""
    data, layout = model.data, model.layout
    rewards = data.steps.reward + data.payoffs[data.outcome]
    return pooled(layout.cell[layout.rows.entry], layout.cell[-1] + 1, data.steps.count, rewards, data.steps.scatter)


def _cautious_std(model: PooledModel, visits: np.ndarray, scatter: np.ndarray) -> float:
    """One σ must serve every cell, so it is the noisiest cell's."""
    data = model.data
    if data.noise is not None:
        return data.noise**0.5
    if data.exact and scatter.sum() < _LEAST_STD**2:
        return _LEAST_STD
    return float(moderated(scatter, np.maximum(visits - 1, 0))[0].max() ** 0.5)


def _means_from_others(
    model: PooledModel, shape: list[int], seen: GroupMean, steady: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each cell's mean reward, given the other cells' rewards."""
    data, levels = model.data, model.layout.levels
    parents, centre = [level.parent for level in levels[1:]], np.mean(data.reward_range) / data.scale
    seen = seen._replace(mean=seen.mean - centre)
    variances = model.variances if data.constant else cautious_variances(parents, seen, steady)
    found, mean, variance = group_means(parents, seen, variances)[0], np.zeros(()), np.ones(())
    tables = [np.zeros((2, *shape[:depth])) for depth in range(len(levels))]
    for table, level, group_mean in zip(tables, levels, found, strict=True):
        np.moveaxis(table, 0, -1)[level.indices] = np.transpose(group_mean)
    for (above, known), (own, precision), spread in zip(tables, tables[1:], variances, strict=False):
        weight = precision / (1 + spread * precision)
        others = np.maximum(known[..., None] - weight, 0)
        total = others + 1 / variance[..., None]
        mean = ((mean / variance)[..., None] + (others > 0) * ((above * known)[..., None] - own * weight)) / total
        variance = 1 / total + spread
    # A cell that stands far from the others must not be pulled to them, as a normal's thin tails would do.
    own, precision = tables[-1]
    surprise = np.where(precision > 0, (own - mean) ** 2 - 4 / np.where(precision > 0, precision, 1), 0)
    return mean + centre, np.sqrt(np.maximum(np.maximum(variance, surprise / 4), _LEAST_STD**2))
