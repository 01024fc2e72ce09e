"""The interface of every posterior over MDPs: labelled draws, a recommendation and the evidence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import xarray as xr
from jaxtyping import Int

from bayes_pips.checks import whole_number
from bayes_pips.inference.draws import SAMPLE, Drawn, draw_log_densities, labelled_draws
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import joint_model, with_noise_site
from bayes_pips.inference.model import Model, describe
from bayes_pips.inference.observations import Observations, require_replicable
from bayes_pips.inference.priors import Prior
from bayes_pips.io.results import stamp
from bayes_pips.mdp.planning import Parameters, optimal_policy
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory
from bayes_pips.precision import compiled, in_float64
from bayes_pips.progress import counting_steps

_optimal_policy = compiled()(optimal_policy)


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
    """A posterior over MDPs. Make one with `posterior`. Any sampling happens on first use.

    `method` is the path taken: "conjugate", "collapsed" or "nuts". Each is a subclass.
    """

    method: ClassVar[str]
    independent_draws: ClassVar[bool] = False

    data: Statistics | Knowledge
    read: Model
    reward_std: float
    eta: float = 1.0
    seed: int = 0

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

    @cached_property
    def knowledge(self) -> Knowledge:
        data = self.data
        if isinstance(data, Statistics):
            blank = self.read.knowledge(self.reward_std)
            return blank.given(data.counts, data.reward_means, data.reward_squares, data.visits)
        return self._of_agent(data)

    def _of_agent(self, knowledge: Knowledge) -> Knowledge:
        """An agent's knowledge, without anything that its own chain has put there."""
        return knowledge

    @property
    def model(self) -> Callable[[], None]:
        """The prior with the η-scaled likelihood, as a NumPyro model of no arguments."""
        return joint_model(
            with_noise_site(self.prior), self.problem, self.knowledge.tally_by_next_state(), self.reward_std, self.eta
        )

    @property
    def sharpness(self) -> float:
        """About how many times more precise than the prior the likelihood is, at most."""
        per_visit = (np.ptp(self.problem.reward_range) / self.reward_std) ** 2 * (not self.read.cells.knows_rewards)
        return max(float(self.statistics.visits.sum(0).max() * max(per_visit, 1)), 1.0)

    @property
    def doubt(self) -> str:
        """Why the draws cannot be trusted, or "" if they can."""
        return ""

    def _draws(self, draws: int, seed: int) -> Drawn:
        raise NotImplementedError

    def _prior_draws(self, draws: int, seed: int) -> Drawn:
        """`_draws`, where η is 0."""
        return self._draws(draws, seed)

    def plain_draws(self, generator: np.random.Generator) -> Iterator[Parameters]:
        """Batches of draws without end, in the layout of `knowledge`."""
        raise NotImplementedError

    def mean(self) -> Parameters:
        """The posterior mean MDP, in the layout of `knowledge`."""
        raise NotImplementedError

    def _evidence(self) -> Evidence:
        raise NotImplementedError

    @in_float64
    def log_evidence(self) -> Evidence:
        """Exact for a conjugate prior, and otherwise by thermodynamic integration. It ignores η."""
        with counting_steps("Integrating"):
            return self._evidence()

    @in_float64
    def sample(
        self, draws: int, seed: int = 0, *, log_densities: bool = False, full: bool = False, sparse: bool = False
    ) -> xr.DataTree:
        """Draws of `transitions`, mean `rewards` and the prior's other sites, in a `posterior` group.

        A site that the stages share has no stage dimension. Draws by NUTS come with `sample_stats`.

        Args:
            log_densities: Add `log_prior`, `sample_stats` and a pointwise `log_likelihood`, for `loo` and `compare`.
                That holds draws × observations numbers, each times η.
            full: Add those, and the groups `prior`, `prior_predictive`, `posterior_predictive` and `observed_data`.
            sparse: List the possible `transitions` along the dimension `transition`, for a large MDP.
        """
        if not (log_densities or full):
            self.require_room(draws, sparse)
            return self.labelled(self._draws(draws, seed), sparse)
        if sparse:
            raise ValueError("Only the posterior group can be sparse, so leave out log_densities and full.")
        if full:
            require_replicable(self.statistics, whole_number("draws", draws))
        tree, densities = self.sample_with_densities(draws, seed)
        observations, coords = self.observations(tree), {dim: tree["posterior"][dim] for dim in SAMPLE}
        tree["log_likelihood"] = observations.log_likelihood(self.eta)
        tree["log_prior"] = xr.Dataset({"joint": (SAMPLE, densities["prior"])}, coords)
        # Draws that no trajectory made have no momentum, so their energy is the potential alone.
        joint = sum(densities.values())
        stats = xr.Dataset({"lp": (SAMPLE, joint), "energy": (SAMPLE, -joint)}, coords)
        tree["sample_stats"] = stats.assign(tree["sample_stats"].data_vars) if "sample_stats" in tree else stats
        if full:
            prior, generator = self.sample_prior(draws, seed + 1), np.random.default_rng([seed, 1])
            tree["prior"] = prior["posterior"].to_dataset()
            for kind, own in (("prior", self.observations(prior)), ("posterior", observations)):
                for name, group in own.groups(own.replicated(generator), kind).items():
                    tree[name] = group
        return tree

    @in_float64
    def sample_with_densities(self, draws: int, seed: int) -> tuple[xr.DataTree, dict[str, np.ndarray]]:
        """Draws, with the log density of the "prior" and of the whole "likelihood" at each."""
        self.require_room(draws)
        drawn = self._draws(draws, seed)
        densities = (
            part.reshape(drawn.chains, -1)
            for part in draw_log_densities(drawn.sites, self.read, self.knowledge, self.eta)
        )
        return self.labelled(drawn), dict(zip(("prior", "likelihood"), densities, strict=True))

    def observations(self, draws: xr.DataTree) -> Observations:
        return Observations(self.statistics, self.read, self.reward_std, draws["posterior"].to_dataset())

    @in_float64
    def sample_prior(self, draws: int, seed: int = 0) -> xr.DataTree:
        """Draws from the prior, laid out like the posterior's."""
        self.require_room(draws)
        prior = replace(self, eta=0.0, seed=seed)
        return prior.labelled(prior._prior_draws(draws, seed))

    @in_float64
    def recommend(self) -> Int[np.ndarray, "*stage state"]:
        """The optimal policy of the posterior mean MDP."""
        return self.problem.objective.shown(np.array(_optimal_policy(self.knowledge.structure, self.mean())))

    def require_room(self, draws: int, sparse: bool = False) -> None:
        rows, dense = self.knowledge.concentration, self.read.cells.concentration
        remedy = "Ask for fewer" + ", or call sample with sparse=True" * (not sparse and 2 * rows.size <= dense.size)
        size = 16.0 * whole_number("draws", draws) * (rows.size if sparse else dense.size)
        require_memory(size, f"{draws:,} draws", f"{remedy}.")

    def labelled(self, drawn: Drawn, sparse: bool = False) -> xr.DataTree:
        groups = {"posterior": labelled_draws(drawn.sites, drawn.chains, self.knowledge, self.problem, sparse)}
        groups["posterior"].attrs.update(method=self.method, eta=self.eta, likelihood=self.likelihood, **drawn.attrs)
        if drawn.stats:
            stats = {name: (SAMPLE, values.reshape(drawn.chains, -1)) for name, values in drawn.stats.items()}
            groups["sample_stats"] = xr.Dataset(stats, {dim: groups["posterior"][dim] for dim in SAMPLE})
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=stamp("draws"))} | groups)

    def __repr__(self) -> str:
        return f"Posterior({self.statistics!r}, prior={describe(self.prior)}, method={self.method!r}, eta={self.eta:g})"
