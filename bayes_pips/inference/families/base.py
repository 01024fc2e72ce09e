"""What a family of rewards must say: its likelihood, its conjugate prior and its posterior."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float

from bayes_pips.inference.belief import Belief
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics, Tally

Cells = Float[Array, "#stage state action"]
# The fields of a `ConjugatePrior` that describe its rewards.
RewardFields = dict[str, Any]
# For each statistic: its cells, its observed values followed by the replicates, and the scores that rank them.
Replicates = dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]]


class Rewards(NamedTuple):
    """A mean reward is `low + width·x`. `prior` is the family's own form of x's, and `means` are x's sample means."""

    low: Cells
    width: Cells
    prior: Any
    std: Float[Array, ""]
    visits: Cells
    means: Cells


class RewardFamily:
    """A subclass has no state, so that compiled code is shared by name."""

    name: ClassVar[str]
    # Whether rewards have a σ of their own, and whether that is always learnt.
    has_noise: ClassVar[bool] = True
    learns_noise: ClassVar[bool] = False

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(self.name)

    # The likelihood.

    def log_likelihood(self, tally: Tally, means: Array, std: Any, problem: Problem) -> Float[Array, ""]:
        raise NotImplementedError

    def pointwise(self, statistics: Statistics, cell: np.ndarray, rank: np.ndarray, means: Any, std: Any) -> np.ndarray:
        """Of single rewards, each the `rank`-th of a visited `cell`, under draws of its mean and σ."""
        raise NotImplementedError

    def divergence(self, rewards: Rewards, means: Cells, others: Cells, least: Any) -> Cells:
        """KL for one reward. Any probability under `others` counts as at least `least`."""
        raise NotImplementedError

    def variance(self, mdp: MDP) -> Any:
        """Of one reward in each cell of a known MDP."""
        raise NotImplementedError

    def replicate(
        self, statistics: Statistics, means: np.ndarray, std: np.ndarray, generator: np.random.Generator
    ) -> Replicates:
        """New data for a predictive check, from draws of the visited cells' means and σ."""
        raise NotImplementedError

    def require_data(self, statistics: Statistics) -> None:
        """Refuse statistics that this likelihood cannot have produced."""

    def require_mdp(self, mdp: MDP) -> None:
        """Refuse an MDP whose rewards this likelihood cannot have produced."""

    # Priors.

    def conjugate_fields(self, law: dist.Distribution, problem: Problem) -> RewardFields | None:
        """The parameters of the site `rewards`, or None if its law is not conjugate."""
        raise NotImplementedError

    def flat_fields(self, draws: np.ndarray, bounds: Any, problem: Problem) -> RewardFields:
        """A flat prior that holds these draws of another. `bounds` are its site's, if it has any."""
        raise NotImplementedError

    def jeffreys(self, low: float, high: float) -> dist.Distribution:
        raise NotImplementedError

    def after_visits(self, means: Any, visits: float, std: float, low: float, high: float) -> dist.Distribution:
        """The flat prior's posterior after so many visits with these sample means."""
        raise NotImplementedError

    def around(self, means: Any, spread: Any, low: float, high: float) -> dist.Distribution:
        """A conjugate law with about these means, and at most about this spread."""
        raise NotImplementedError

    # The conjugate posterior.

    def unit_prior(self, fields: Any, xp: Any) -> Any:
        """`Rewards.prior`, from a `ConjugatePrior`."""
        raise NotImplementedError

    def belief(self, rows: Belief, rewards: Rewards, eta: Any) -> Belief:
        """The posterior with the likelihood raised to the power η. `rows` has all but that of the rewards."""
        raise NotImplementedError

    def log_marginal(self, belief: Belief, rewards: Rewards, tally: Tally, eta: Any) -> Any:
        """log ∫ likelihood^η over the rewards' prior, less any part that is in the belief's Dirichlet rows."""
        raise NotImplementedError
