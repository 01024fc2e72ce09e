"""A conjugate posterior as arrays: independent Dirichlet rows and truncated normal mean rewards."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.inference.distributions import log_beta
from bayes_pips.inference.samplers import gamma_rows
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.planning import Parameters

# A draw in the coordinates where the posterior is a product: each row's gamma variates, then each mean
# reward on its unit scale. An exponential tilt has the same layout.
Point = Float[Array, "coordinate"]
# The reciprocal of the variance of a uniform on [0, 1].
UNIFORM_PRECISION = 12


class Information(NamedTuple):
    """The posterior mean MDP, how many visits' worth is known of each row and mean reward, and a reward's variance."""

    mean: Parameters
    row_visits: Float[Array, "#stage state action"]
    reward_visits: Float[Array, "#stage state action"]
    reward_noise: Float[Array, "#stage state action"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Belief:
    """A mean reward is `low + width·x`, with x drawn from `rewards`. A known one has width 0."""

    concentration: Float[Array, "#stage state action outcome"]
    rewards: UnitNormal
    low: Float[Array, "#stage state action"]
    width: Float[Array, "#stage state action"]
    layout: Layout
    fractional: bool = field(metadata={"static": True})

    @property
    def size(self) -> int:
        return self.concentration.size + self.low.size

    def split(self, point: Point) -> tuple[Array, Array]:
        rows = self.concentration.size
        return point[:rows].reshape(self.concentration.shape), point[rows:].reshape(self.low.shape)

    @staticmethod
    def join(gammas: Array, units: Array) -> Point:
        return jnp.concatenate([gammas.ravel(), units.ravel()])

    def assemble(self, gammas: Array, units: Array) -> Parameters:
        return Parameters(self.layout.normalised(gammas), self.low + self.width * units)

    def slopes(self, gradient: Parameters) -> tuple[Array, Array]:
        """A gradient in the parameters, as gradients in the normalised rows and in the unit rewards."""
        return gradient.transitions, gradient.rewards * self.width

    def information(self, reward_std: Any) -> Information:
        mean, width = self.assemble(self.concentration, self.rewards.rough_moments()[0]), self.width
        visits = (self.rewards.curvature + UNIFORM_PRECISION) * (reward_std / jnp.where(width > 0, width, 1)) ** 2
        return Information(mean, self.layout.total(self.concentration), visits, jnp.where(width > 0, reward_std**2, 0))

    def parameters(self, point: Point) -> Parameters:
        return self.assemble(*self.split(point))

    def variates(self, key: PRNGKeyArray, precision: Any = jnp.float32) -> tuple[Array, Array]:
        row_key, reward_key = jax.random.split(key)
        gammas = gamma_rows(row_key, self.concentration, precision, fractional=self.fractional, layout=self.layout)
        return gammas, self.rewards.sample(reward_key, precision)

    def sample(self, key: PRNGKeyArray, precision: Any = jnp.float32) -> Parameters:
        """One draw, made from noise of the given precision."""
        return self.assemble(*self.variates(key, precision))

    def mean(self) -> Parameters:
        return self.assemble(self.concentration, self.rewards.mean())

    def log_mass(self) -> Float[Array, ""]:
        """The log normaliser: each row's multivariate beta function, and each reward's mass."""
        return log_beta(self.concentration, self.layout).sum() + self.rewards.log_mass().sum()

    def tempered(self, power: Array) -> "Belief":
        """Wider by 1/`power` in variance. Unlike a smaller η, this gives the prior little more say in the rows."""
        peak, slope, curvature = self.rewards
        rewards = UnitNormal(peak, power * slope, power * curvature)
        # An outcome that was never seen would never be drawn, so a row's unseen outcomes keep a visit between them.
        least = jnp.minimum(self.concentration, 1 / self.layout.widest(self.concentration))
        return replace(
            self, concentration=jnp.maximum(power * self.concentration, least), rewards=rewards, fractional=True
        )

    def with_rewards(self, rewards: UnitNormal) -> "Belief":
        return replace(self, rewards=rewards)
