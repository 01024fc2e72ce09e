"""The conjugate shortcut: a prior's parameters, read from its NumPyro model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from bayes_pips.inference.distributions import SparseDirichlet, base_law
from bayes_pips.inference.families import reward_family
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.solution import staged_solution
from bayes_pips.mdp.sparse import SparseTable, Table, as_array, entries, lookup, row_sums
from bayes_pips.mdp.statistics import Statistics

# A sample mean this many standard errors outside the prior's range contradicts the prior.
_CONTRADICTION = 6
# With a range this many times as wide as the rewards that matter, double precision keeps five of their digits.
_WIDEST_RATIO = 1e11


@dataclass(frozen=True, eq=False)
class ConjugatePrior:
    """Dirichlet rows, and mean rewards between `reward_low` and `reward_high`.

    Those are uniform, or normal with `reward_mean` and `reward_precision`, or for Bernoulli rewards beta with
    `successes` and `failures`. A known reward has equal ends, and `payoffs` are known rewards that come with the
    transition. Those and `concentration` are tables over (stage, state, action, next state).
    A stage axis of length 1 means that the stages share those parameters.
    """

    concentration: Table
    reward_low: Float[np.ndarray, "#stage state action"]
    reward_high: Float[np.ndarray, "#stage state action"]
    payoffs: Table | None = None
    reward_mean: Float[np.ndarray, "#stage state action"] | None = None
    reward_precision: Float[np.ndarray, "#stage state action"] | None = None
    successes: Float[np.ndarray, "#stage state action"] | None = None
    failures: Float[np.ndarray, "#stage state action"] | None = None

    @property
    def knows_rewards(self) -> bool:
        return np.array_equal(self.reward_low, self.reward_high)

    @property
    def is_flat(self) -> bool:
        """Whether it favours no row and no mean reward by more than a uniform prior does."""
        rows = self.concentration if isinstance(self.concentration, np.ndarray) else self.concentration.values
        weights = [each for each in (rows, self.successes, self.failures) if each is not None]
        return self.reward_precision is None and all(each.max() <= 1 for each in weights)

    @cached_property
    def widths(self) -> Float[np.ndarray, "#stage state action"]:
        """The number of possible next states in each row."""
        rows = self.concentration
        return row_sums(rows > 0 if isinstance(rows, np.ndarray) else replace(rows, values=1.0 * (rows.values > 0)))

    @cached_property
    def allows_all(self) -> bool:
        return bool((self.widths == self.concentration.shape[-1]).all())

    def possible_payoffs(self) -> Table | None:
        """The payoffs, which are 0 wherever a sparse prior rules the transition out."""
        if self.payoffs is None or isinstance(self.concentration, np.ndarray):
            return as_array(self.payoffs)
        where = entries(self.concentration, len(self.payoffs))[0]
        shape = (max(len(self.payoffs), len(self.concentration)), *self.payoffs.shape[1:])
        return SparseTable.of(shape, where, lookup(self.payoffs, where))

    def require_support(self, happened: Table, problem: Problem, source: str) -> None:
        """Refuse transitions that the prior rules out. `source` says where they were found."""
        if self.allows_all:
            return
        where = entries(happened, len(self.concentration))[0]
        if (excluded := lookup(self.concentration, where) == 0).any():
            origin, target = problem.labels.first_of(where, excluded, problem.horizon), where[3][excluded.argmax()]
            raise ValueError(
                f"The prior's support rules out the transition from {origin} to state "
                f"{problem.labels.states[target]!r}, but {source}. Widen the support."
            )

    def require_covering(self, mdp: MDP) -> None:
        """Refuse an MDP to which the posterior could not converge."""
        problem, transitions = mdp.problem, mdp.outcomes.by_next_state()
        self.require_support(transitions, problem, "the MDP can make it")
        known = 0 if self.payoffs is None else row_sums(transitions, self.payoffs)
        slack = 1e-9 * mdp.outcomes.expect(np.abs(mdp.outcomes.reward))
        means, objective = mdp.staged_rewards - known, mdp.objective
        outside = problem.available & ((means < self.reward_low - slack) | (means > self.reward_high + slack))
        if outside.any():
            raise ValueError(
                f"The MDP's mean {objective.noun} at {problem.labels.first(outside)} is "
                f"{objective.signed(mdp.staged_rewards[outside][0]):g}, which the prior rules out. Correct the prior's "
                "reward range or its known rewards." + " Its site 'rewards' holds minus the costs." * objective.costs
            )
        self._require_resolvable(mdp)

    def _require_resolvable(self, mdp: MDP) -> None:
        """A learnt reward is held as its distance from the low end of its range, which rounds it."""
        depth, sizes = (
            -self.reward_low.min(where=self.reward_low < self.reward_high, initial=0),
            np.abs(mdp.staged_rewards),
        )
        if sizes.min(where=sizes > 0, initial=np.inf) * _WIDEST_RATIO >= depth:
            return
        if 0 < (largest := sizes.max(where=staged_solution(mdp).optimal_actions, initial=0)) < depth / _WIDEST_RATIO:
            raise ValueError(
                f"The reward range reaches down to {-depth:g}, so rounding would hide the differences between the "
                f"rewards that matter, which are at most {largest:g} in size. If such a penalty marks a forbidden "
                "action, give it a reward of -inf, or use available=."
            )

    def require_matching_stages(self, mdp: MDP) -> None:
        listings = {}
        if len(self.concentration) == 1:
            listings["transitions"] = entries(mdp.outcomes.by_next_state())
        if len(self.reward_low) == 1 and not self.knows_rewards:
            listings["rewards"] = (cells := np.nonzero(mdp.outcomes.available)), mdp.mean_rewards[cells]
        for name, (where, values) in listings.items():
            keys = np.ravel_multi_index(where[1:], mdp.outcomes.shape[1 : len(where)])
            _, group = np.unique(keys, return_inverse=True)
            greatest = np.full(len(values), -np.inf)
            np.maximum.at(greatest, group, values)
            if (differs := ~np.isclose(values, greatest[group], atol=1e-12)).any():
                raise ValueError(
                    f"The prior shares {name} between stages, but the MDP's change with the stage, as at "
                    f"{mdp.labels.first_of(where, differs, mdp.problem.horizon)}. Use a prior without shared stages."
                )

    def require_plausible_means(self, statistics: Statistics, reward_std: float) -> None:
        visits = statistics.visits
        sums = visits * statistics.reward_means
        if self.payoffs is not None:
            # A step without a next state has no known reward to compare with.
            whole = visits == row_sums(statistics.counts)
            sums = whole * (sums - row_sums(statistics.counts, self.payoffs))
        if len(self.reward_low) == 1:
            visits, sums = visits.sum(0, keepdims=True), sums.sum(0, keepdims=True)
        excess = np.maximum(visits * self.reward_low - sums, sums - visits * self.reward_high)
        outside = excess > _CONTRADICTION * reward_std * np.sqrt(visits)
        if outside.any():
            cell, objective = tuple(np.argwhere(outside)[0]), statistics.problem.objective
            low, high = objective.signed_range((self.reward_low[cell], self.reward_high[cell]))
            fault = (
                "from the prior's known reward. Correct known_rewards"
                if self.knows_rewards
                else f"outside the prior's range [{low:g}, {high:g}]. Pass a reward_range that covers it"
            )
            raise ValueError(
                f"The mean {objective.noun} at {statistics.problem.labels.first(outside)} is "
                f"{excess[cell] / reward_std / np.sqrt(visits[cell]):.1f} standard errors {fault}."
            )


Site = dict[str, Any]


def law_of(site: Site) -> Any:
    """A site's distribution without the wrappers that only change its shape, or its value if deterministic."""
    return base_law(site["fn"]) if site["type"] == "sample" else site["value"]


def conjugate_cells(sites: dict[str, Site], problem: Problem, xp: Any = np) -> ConjugatePrior | None:
    """The two sites' parameters, or None if their families are not conjugate to the likelihood."""

    def table(name: str, values: Any) -> Any:
        shape = np.shape(sites[name]["value"])
        staged = len(shape) == 4 or (name == "rewards" and len(shape) == 3)
        shape = shape if staged else (1, *shape)
        if xp is np and isinstance(values, SparseTable) and values.size == math.prod(shape):
            return values if values.shape == shape else values.reshape(*shape)
        return xp.broadcast_to(xp.array(as_array(values), dtype=float), shape)

    rows, law = law_of(sites["transitions"]), law_of(sites["rewards"])
    if not isinstance(rows, dist.Dirichlet | SparseDirichlet):
        return None
    concentration = table("transitions", rows.concentration)
    if np.ndim(sites["rewards"]["value"]) == 4:
        nothing = np.zeros((1, problem.states, problem.actions))
        return ConjugatePrior(concentration, nothing, nothing, table("rewards", law))
    described = (
        reward_family(problem.likelihood).conjugate_fields(law, problem)
        if isinstance(law, dist.Distribution)
        else {"reward_low": law, "reward_high": law}
    )
    if described is None:
        return None
    return ConjugatePrior(concentration, **{name: table("rewards", part) for name, part in described.items()})
