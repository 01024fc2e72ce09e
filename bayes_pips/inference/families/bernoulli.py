"""Rewards at the two ends of their range. The posterior of a mean is a beta."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import rel_entr
from jaxtyping import Array, Float
from numpyro.distributions.transforms import AffineTransform
from scipy.special import xlogy

from bayes_pips.inference.belief import Belief, Information
from bayes_pips.inference.distributions import base_law
from bayes_pips.inference.families.base import Cells, Replicates, RewardFamily, RewardFields, Rewards
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics, Tally
from bayes_pips.tracing import is_constant


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BetaBelief(Belief):
    """A beta variate is a Dirichlet row of two outcomes, so `concentration` holds the rewards too.

    They are its last `reward_stages`. `outcomes` is the width of the transitions' own rows, and `rewards` is unused.
    """

    reward_stages: int = field(default=0, metadata={"static": True})
    outcomes: int = field(default=0, metadata={"static": True})

    def stacked(self, rows: Array, rewards: Array) -> Array:
        width = max(rows.shape[-1], 2)
        padded = jnp.pad(rows, [(0, 0)] * 3 + [(0, width - rows.shape[-1])])
        return jnp.concatenate([padded, self.layout.leading(rewards, width)])

    def assemble(self, gammas: Array, units: Array) -> Parameters:
        rows = self.layout.normalised(gammas)
        chances = self.layout.first_entries(rows[-self.reward_stages :])
        return Parameters(rows[: -self.reward_stages, ..., : self.outcomes], self.low + self.width * chances)

    def slopes(self, gradient: Parameters) -> tuple[Array, Array]:
        rows, units = super().slopes(gradient)
        return self.stacked(rows, units[..., None]), jnp.zeros_like(units)

    def information(self, reward_std: Any) -> Information:
        mean, totals = self.assemble(self.concentration, self.low), self.layout.total(self.concentration)
        noise = (mean.rewards - self.low) * (self.low + self.width - mean.rewards)
        return Information(mean, totals[: -self.reward_stages], totals[-self.reward_stages :], noise)


class Bernoulli(RewardFamily):
    name, has_noise = "bernoulli", False

    def log_likelihood(self, tally: Tally, means: Array, std: Any, problem: Problem) -> Float[Array, ""]:
        low, high = problem.reward_range
        successes, chance = (tally.reward_sums - low * tally.visits) / (high - low), (means - low) / (high - low)
        outcomes = (successes, chance), (tally.visits - successes, 1 - chance)
        return sum(
            ((count * jnp.log(jnp.where(count > 1e-9, each, 1))).sum() for count, each in outcomes), jnp.zeros(())
        )

    def pointwise(self, statistics: Statistics, cell: np.ndarray, rank: np.ndarray, means: Any, std: Any) -> np.ndarray:
        low, high = statistics.problem.reward_range
        successes = np.bincount(cell) * (statistics.reward_means[statistics.visits > 0] - low) / (high - low)
        outcomes, chances = np.clip(successes.round(6)[cell] - rank, 0, 1), (means - low) / (high - low)
        return xlogy(outcomes, chances) + xlogy(1 - outcomes, 1 - chances)

    def divergence(self, rewards: Rewards, means: Cells, others: Cells, least: Any) -> Cells:
        own, other = (jnp.clip((side - rewards.low) / rewards.width, 0, 1) for side in (means, others))
        return rel_entr(own, jnp.maximum(other, least)) + rel_entr(1 - own, jnp.maximum(1 - other, least))

    def variance(self, mdp: MDP) -> np.ndarray:
        return (mdp.staged_rewards - mdp.reward_range[0]) * (mdp.reward_range[1] - mdp.staged_rewards)

    def replicate(
        self, statistics: Statistics, means: np.ndarray, std: np.ndarray, generator: np.random.Generator
    ) -> Replicates:
        cells, (low, high) = statistics.visits > 0, statistics.problem.reward_range
        visits, observed = statistics.visits[cells].astype(np.int64), statistics.reward_means[cells]
        replicates = generator.binomial(visits, np.clip((means - low) / (high - low), 0, 1))
        # Whole successes tie exactly, where their means would differ by rounding.
        successes = np.vstack([np.round(visits * (observed - low) / (high - low)), replicates])
        return {"reward_means": (cells, low + (high - low) * successes / visits, successes)}

    def require_data(self, statistics: Statistics) -> None:
        (low, high), visits = statistics.problem.reward_range, statistics.visits
        chances = (statistics.reward_means - low) / (high - low)
        wrong = (visits > 0) & (np.abs(chances - 0.5) > 0.5 + 1e-9)
        if statistics.reward_squares is not None:
            wrong |= ~np.isclose(statistics.reward_squares, visits * (chances * high**2 + (1 - chances) * low**2))
        if wrong.any():
            raise ValueError(
                f"The Bernoulli likelihood needs every reward to be {low:g} or {high:g}, the ends of the reward "
                f"range. Those at {statistics.problem.labels.first(wrong)} are not."
            )

    def require_mdp(self, mdp: MDP) -> None:
        if mdp.reward_std or not np.isin(mdp.outcomes.listed().reward, mdp.reward_range).all():
            raise ValueError(
                f"The Bernoulli likelihood needs every reward to be an end of the range {mdp.reward_range}, "
                "without noise. This MDP's are not."
            )

    def conjugate_fields(self, law: Any, problem: Problem) -> RewardFields | None:
        if isinstance(law, dist.Uniform) and _spans(law.low, law.high, problem):
            return _fields(1, 1, problem)
        start, stop = 0, 1
        if type(law) is dist.TransformedDistribution and [type(step) for step in law.transforms] == [AffineTransform]:
            affine: Any = law.transforms[0]
            start, stop, law = affine.loc, affine.loc + affine.scale, base_law(law.base_dist)
        if isinstance(law, dist.Beta) and _spans(start, stop, problem):
            return _fields(law.concentration1, law.concentration0, problem)
        return None

    def flat_fields(self, draws: np.ndarray, bounds: Any, problem: Problem) -> RewardFields:
        if draws.min() < problem.reward_range[0] or draws.max() > problem.reward_range[1]:
            raise ValueError(f"With Bernoulli rewards, the site 'rewards' must stay within {problem.reward_range}.")
        return _fields(1, 1, problem)

    def jeffreys(self, low: float, high: float) -> dist.Distribution:
        return stretched_beta(0.5, 0.5, low, high)

    def after_visits(self, means: Any, visits: float, std: float, low: float, high: float) -> dist.Distribution:
        successes = visits * np.clip((means - low) / (high - low), 0, 1)
        return stretched_beta(1 + successes, 1 + visits - successes, low, high)

    def around(self, means: Any, spread: Any, low: float, high: float) -> dist.Distribution:
        chance, weight = (means - low) / (high - low), ((high - low) / (2 * spread)) ** 2
        return stretched_beta(1 + weight * chance, 1 + weight * (1 - chance), low, high)

    def unit_prior(self, fields: Any, xp: Any) -> Float[Array, "#stage state action 2"]:
        return xp.stack([fields.successes, fields.failures], -1)

    def belief(self, rows: Belief, rewards: Rewards, eta: Any) -> Belief:
        counts = eta * rewards.visits[..., None] * jnp.clip(jnp.stack([rewards.means, 1 - rewards.means], -1), 0, 1)
        belief = BetaBelief(**vars(rows), reward_stages=len(counts), outcomes=rows.concentration.shape[-1])
        return replace(belief, concentration=belief.stacked(rows.concentration, rewards.prior + counts))

    def log_marginal(self, belief: Belief, rewards: Rewards, tally: Tally, eta: Any) -> float:
        return 0.0


def stretched_beta(successes: Any, failures: Any, low: float, high: float) -> dist.Distribution:
    stretch = AffineTransform(low, high - low, domain=dist.constraints.unit_interval)
    return dist.TransformedDistribution(dist.Beta(successes, failures), stretch)


def _fields(successes: Any, failures: Any, problem: Problem) -> RewardFields:
    low, high = problem.reward_range
    return {"reward_low": low, "reward_high": high, "successes": successes, "failures": failures}


def _spans(low: Any, high: Any, problem: Problem) -> bool:
    return is_constant((low, high)) and all(map(np.allclose, (low, high), problem.reward_range))
