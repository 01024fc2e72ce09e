"""Gaussian rewards. The posterior of a mean is a truncated normal."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float
from scipy.special import ndtri

from bayes_pips.inference.belief import Belief
from bayes_pips.inference.families.base import Cells, Replicates, RewardFamily, RewardFields, Rewards
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics, Tally
from bayes_pips.tracing import is_constant

# Compiled code needs a finite range. An unbounded prior's is this many standard deviations wider than `_room`.
_NORMAL_REACH = 40
_TRUNCATED = (dist.TwoSidedTruncatedDistribution, dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution)


class Gaussian(RewardFamily):
    name = "gaussian"

    def log_likelihood(self, tally: Tally, means: Array, std: Any, problem: Problem | None = None) -> Float[Array, ""]:
        sample_means = tally.reward_sums / jnp.where(tally.visits > 0, tally.visits, 1)
        within = jnp.maximum(tally.reward_squares - tally.reward_sums * sample_means, 0)
        squares = (within + tally.visits * (sample_means - means) ** 2).sum()
        return -squares / (2 * std**2) - tally.visits.sum() * jnp.log(np.sqrt(2 * np.pi) * std)

    def pointwise(self, statistics: Statistics, cell: np.ndarray, rank: np.ndarray, means: Any, std: Any) -> np.ndarray:
        """Only sums and squares are kept, so normal scores with those stand in for a cell's rewards.

        Under a normal posterior, any rewards with the same two sums have the same leave-one-out score in all.
        """
        visited, sizes = statistics.visits > 0, np.bincount(cell)
        visits, centres = statistics.visits[visited], statistics.reward_means[visited]
        if statistics.reward_squares is None:
            variances = std[0] ** 2 * np.maximum(1 - 1 / visits, 0)[cell]
        else:
            variances = np.maximum(statistics.reward_squares[visited] / visits - centres**2, 0)[cell]
        scores = ndtri((rank + 0.5) / sizes[cell])
        spreads = np.maximum(np.bincount(cell, scores**2) / sizes, 1e-300)[cell]
        rewards = centres[cell] + scores / np.sqrt(spreads) * np.sqrt(variances)
        return -(((rewards - means) / std) ** 2) / 2 - np.log(np.sqrt(2 * np.pi) * std)

    def divergence(self, rewards: Rewards, means: Cells, others: Cells, least: Any) -> Cells:
        return jnp.where(rewards.width > 0, (means - others) ** 2, 0) / (2 * rewards.std**2)

    def variance(self, mdp: MDP) -> float:
        return mdp.likelihood_std**2

    def replicate(
        self, statistics: Statistics, means: np.ndarray, std: np.ndarray, generator: np.random.Generator
    ) -> Replicates:
        cells = statistics.visits > 0
        visits, observed = statistics.visits[cells].astype(np.int64), statistics.reward_means[cells]
        sample_means = np.vstack([observed, generator.normal(means, std / np.sqrt(visits))])
        found = {"reward_means": (cells, sample_means, sample_means)}
        if statistics.reward_squares is not None and (repeated := visits > 1).any():
            freedom, std = visits[repeated] - 1, std[:, repeated]
            residual = np.maximum(statistics.reward_squares[cells] - visits * observed**2, 0)[repeated]
            variances = np.vstack([residual, std**2 * generator.chisquare(freedom, std.shape)]) / freedom
            found["reward_variances"] = (statistics.visits > 1, variances, np.cbrt(variances))
        return found

    def conjugate_fields(self, law: Any, problem: Problem) -> RewardFields | None:
        if isinstance(law, dist.Uniform):
            return {"reward_low": law.low, "reward_high": law.high}
        normal = law.base_dist if isinstance(law, _TRUNCATED) else law
        if type(normal) is not dist.Normal:
            return None
        reach = _NORMAL_REACH * normal.scale + _room(normal.loc, problem)
        low, high = (getattr(law, end, None) for end in ("low", "high"))
        return {
            "reward_low": normal.loc - reach - (0 if high is None else abs(high - normal.loc)) if low is None else low,
            "reward_high": normal.loc + reach + (0 if low is None else abs(low - normal.loc)) if high is None else high,
            "reward_mean": normal.loc,
            "reward_precision": normal.scale**-2.0,
        }

    def flat_fields(self, draws: np.ndarray, bounds: Any, problem: Problem) -> RewardFields:
        low, high = problem.reward_range
        if bounds is None and low <= draws.min() and draws.max() <= high:
            return {"reward_low": low, "reward_high": high}
        reach, ends = _NORMAL_REACH * draws.std() + _room(draws, problem), bounds or (-np.inf, np.inf)
        return {
            "reward_low": np.where(np.isfinite(ends[0]), ends[0], draws.min() - reach),
            "reward_high": np.where(np.isfinite(ends[1]), ends[1], draws.max() + reach),
        }

    def jeffreys(self, low: float, high: float) -> dist.Distribution:
        return dist.Uniform(low, high)

    def after_visits(self, means: Any, visits: float, std: float, low: float, high: float) -> dist.Distribution:
        return self.around(means, std / visits**0.5, low, high)

    def around(self, means: Any, spread: Any, low: float, high: float) -> dist.Distribution:
        return dist.TruncatedNormal(means, spread, low=low, high=high)

    def unit_prior(self, fields: Any, xp: Any) -> UnitNormal | None:
        if fields.reward_precision is None:
            return None
        width = fields.reward_high - fields.reward_low
        return UnitNormal.around(
            (fields.reward_mean - fields.reward_low) / width, fields.reward_precision * width**2, xp
        )

    def belief(self, rows: Belief, rewards: Rewards, eta: Any) -> Belief:
        update = UnitNormal.around if rewards.prior is None else rewards.prior.times
        return rows.with_rewards(update(rewards.means, _curvature(rewards, eta)))

    def log_marginal(self, belief: Belief, rewards: Rewards, tally: Tally, eta: Any) -> Float[Array, ""]:
        own, curvature = rewards.prior or UnitNormal(*jnp.zeros((3, *rewards.visits.shape))), _curvature(rewards, eta)
        joint = belief.rewards.log_integral(lambda x: own.log_kernel(x) - curvature * (x - rewards.means) ** 2 / 2)
        # The likelihood at each parameter's own sample mean, or at its known value, completes the square.
        at_best = self.log_likelihood(tally, rewards.low + rewards.width * rewards.means, rewards.std)
        return (joint - own.log_integral(own.log_kernel)).sum() + eta * at_best


class UnknownVariance(Gaussian):
    """σ is a site of the prior, which gets a vague one if it has none."""

    name, learns_noise = "unknown_variance", True


def _room(centres: Any, problem: Problem) -> Any:
    """How far from a prior's centre the data can take a mean, and an alternative further by a whole return."""
    xp = np if is_constant(centres) else jnp
    size = xp.abs(xp.asarray(centres)).max() + max(*np.abs(problem.reward_range), problem.extent)
    terminal = problem.objective.terminal_values
    return (2 * problem.objective.steps(problem.horizon) + 1) * size + (0 if terminal is None else np.ptp(terminal))


def _curvature(rewards: Rewards, eta: Any) -> Cells:
    return eta * rewards.visits * (rewards.width / rewards.std) ** 2
