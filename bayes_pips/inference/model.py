"""Reading a prior: checking its sites, and choosing the path to its posterior."""

from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Dirichlet

from bayes_pips.inference import priors
from bayes_pips.inference.conjugate import ConjugatePrior, Site, conjugate_cells, law_of
from bayes_pips.inference.constants import constant_entries
from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.families import RewardFamily, reward_family
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import with_noise_site
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.program import BATCH, Program, forward_draws, is_latent, site_shape, trace_with, values_of
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.sparse import SparseTable, as_array
from bayes_pips.memory import require_memory
from bayes_pips.precision import compiled, in_float64
from bayes_pips.tracing import is_constant

CELL_SITES = ("transitions", "rewards")


@dataclass(frozen=True, eq=False)
class Model:
    """A prior on a problem. `method` is "conjugate", "collapsed" or "nuts".

    `cells` is the prior itself if that is conjugate. Otherwise it is the enclosing class: the possible transitions,
    shared stages and reward bounds. `full_support` says that the prior is known to allow every MDP in that class,
    `independent` that no two cells share anything, and `fixed_rows` that it knows the transitions.

    A sampled prior is traced at once, as the variables that it reads may change: `program` has every latent site, and
    `hyperparameters` those left once the conjugate ones are integrated out. Without `blocks`, rows are padded however
    unequal they are.
    """

    prior: Prior
    problem: Problem
    method: str
    cells: ConjugatePrior
    full_support: bool = True
    has_factor: bool = False
    independent: bool = True
    fixed_rows: bool = False
    learns_noise: bool = False
    program: Any = None
    hyperparameters: Any = None
    blocks: bool = True

    @property
    def family(self) -> RewardFamily:
        return reward_family(self.problem.likelihood)

    @property
    def is_data(self) -> bool:
        """Whether `cells` is the whole prior, so that a file can hold it."""
        return self.method == "conjugate"

    def knowledge(self, reward_std: float) -> Knowledge:
        return Knowledge.before_data(self.cells, self.problem, reward_std, self.is_data, self.blocks)

    def require_covering(self, mdp: MDP) -> None:
        self.cells.require_covering(mdp)
        self.family.require_mdp(mdp)


def describe(prior: Prior | None) -> str:
    return getattr(prior, "__name__", None) or repr(prior or priors.paper())


@in_float64
def read_model(prior: Prior | None, problem: Problem, likelihood: str = "gaussian", method: str = "auto") -> Model:
    """The sites' types do not prove conjugacy, so this also follows what depends on what."""
    family = reward_family(likelihood)
    if method not in ("auto", "nuts"):
        raise ValueError(f"method must be 'auto' or 'nuts', not {method!r}.")
    if prior is not None and not callable(prior):
        raise ValueError(f"prior must be a NumPyro model, such as priors.paper(), not {prior!r}.")
    if any(prior is getattr(priors, name) for name in priors.__all__):
        raise ValueError(f"prior must be priors.{describe(prior)}(), with the parentheses.")
    prior, problem = prior or priors.paper(), replace(problem, likelihood=likelihood)
    found = _Dependencies(with_noise_site(prior), problem)
    if found.known_rewards and not family.has_noise:
        raise ValueError(f"A prior that knows the rewards has no use for the likelihood {likelihood!r}. Leave it out.")
    conjugate = None if found.hyperparameters else found.cells
    if conjugate is not None:
        _check_values(conjugate)
        if method == "auto":
            return Model(prior, problem, "conjugate", conjugate, has_factor=found.has_factor)
    require_memory(
        40.0 * problem.available.size * problem.states,
        f"Sampling a prior over {problem.states:,} states, {problem.actions:,} actions and {problem.horizon:,} stages",
        "Use a conjugate prior with a declared support, shorten the horizon, or merge states.",
    )
    program = Program(with_noise_site(prior), problem)
    if conjugate is not None:
        cells = ConjugatePrior(*(as_array(getattr(conjugate, part.name)) for part in fields(ConjugatePrior)))
        return Model(prior, problem, "nuts", cells, has_factor=found.has_factor, program=program)
    if not program.size:
        raise ValueError("The prior has no latent site, so it allows only one MDP. Sample what is unknown.")
    collapsed, (cells, fixed_rows) = found.collapses and method == "auto", _enclosing_class(program, found)
    integrated = CELL_SITES if collapsed else CELL_SITES[:1] * (found.rows_apart and method == "auto")
    return Model(
        prior,
        problem,
        "collapsed" if collapsed else "nuts",
        cells,
        full_support=found.direct and (found.collapses or not found.has_factor),
        has_factor=found.has_factor or not program.has_draws,
        independent=found.independent,
        fixed_rows=fixed_rows,
        learns_noise=found.learns_noise,
        program=program,
        hyperparameters=Program(with_noise_site(prior), problem, integrated) if integrated else None,
    )


class _Dependencies:
    """Runs the prior with some sampled values replaced by tracers. Whatever depends on those is a tracer too."""

    def __init__(self, prior: Prior, problem: Problem) -> None:
        self._prior, self._problem = prior, problem
        self._run(lambda name: True, self._inspect_all)
        self._run(lambda name: name in CELL_SITES, self._inspect_cells)
        if self.rows_apart:
            self._run(lambda name: name == "transitions", self._inspect_rows)

    def _run(self, is_traced: Any, inspect: Any) -> None:
        def run(zero: jax.Array) -> None:
            def value_for(site: Site) -> Any:
                if not is_latent(site):
                    return None
                if not isinstance(law_of(site), SparseDirichlet) and site["fn"].is_discrete:
                    raise ValueError(f"The site '{site['name']}' is discrete. Sum it out of the prior.")
                if is_traced(site["name"]):
                    return jnp.broadcast_to(zero, site_shape(site))
                return site["fn"].support.feasible_like(np.broadcast_to(0.0, site_shape(site)))

            inspect(trace_with(self._prior, self._problem, value_for))

        # In an empty batch the tracers take no memory.
        jax.vmap(run)(jnp.zeros(0))

    def _inspect_all(self, sites: dict[str, Site]) -> None:
        _check_sites(sites, self._problem)
        samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
        self.hyperparameters = [name for name in samples if name not in CELL_SITES]
        self.has_factor = any(site["is_observed"] or site["scale"] is not None for site in samples.values())
        self.learns_noise = "reward_std" in sites
        self.known_rewards = "rewards" not in samples and is_constant(sites["rewards"]["value"])
        if np.ndim(sites["rewards"]["value"]) == 4 and not self.known_rewards:
            raise ValueError("The site 'rewards' may have a next-state axis only if it is deterministic and fixed.")
        self._plain = all(
            is_latent(sites[name]) and sites[name]["scale"] is None for name in CELL_SITES[: 2 - self.known_rewards]
        )
        self.bounds, entry_by_entry = None, self.known_rewards
        if "rewards" in samples:
            support = samples["rewards"]["fn"].support
            while hasattr(support, "base_constraint"):
                support = support.base_constraint
            ends = (getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf))
            self.bounds = ends if is_constant(ends) else None
            # Any other support, such as the ordered vectors, ties the entries together.
            entry_by_entry = self.bounds is not None and support.event_dim == 0
        self.direct = self._plain and entry_by_entry
        fixed = self._plain and is_constant([law_of(sites[name]) for name in CELL_SITES])
        alone = fixed and (self.known_rewards or not law_of(sites["rewards"]).event_shape)
        self.independent = alone and self.direct and set(self.hyperparameters) <= {"reward_std"} and not self.has_factor
        self.cells = conjugate_cells(sites, self._problem) if fixed else None
        rows = sites["transitions"]
        fixed_dirichlet = isinstance(law := law_of(rows), Dirichlet | SparseDirichlet) and is_constant(law)
        others = any(is_latent(site) for site in samples.values() if site is not rows)
        self.rows_apart = (
            self.cells is None and fixed_dirichlet and is_latent(rows) and rows["scale"] is None and others
        )
        may_collapse = self._plain and bool(self.hyperparameters)
        self._conjugate_family = may_collapse and conjugate_cells(sites, self._problem, jnp) is not None

    def _inspect_cells(self, sites: dict[str, Site]) -> None:
        densities = [
            (site["fn"], site["is_observed"] and site["value"]) for site in sites.values() if site["type"] == "sample"
        ]
        noise = sites["reward_std"]["value"] if "reward_std" in sites else None
        self.collapses = (
            self._conjugate_family
            and is_constant((densities, noise))
            and any(is_latent(sites[name]) for name in self.hyperparameters)
        )

    def _inspect_rows(self, sites: dict[str, Site]) -> None:
        """The rows keep their closed form if nothing else depends on them."""
        others = [site for name, site in sites.items() if name != "transitions" and site["type"] != "plate"]
        self.rows_apart = is_constant(
            [(site.get("fn") if site["type"] == "sample" else None, site["value"]) for site in others]
        )


def _check_sites(sites: dict[str, Site], problem: Problem) -> None:
    row = (problem.states, problem.actions, problem.states)
    for name, stages in (("transitions", [row]), ("rewards", [row[:2], row])):
        if name not in sites:
            raise ValueError(f"The prior has no site '{name}'. Its sites are {list(sites)}.")
        shapes = [stages[0], *((length, *stage) for stage in stages for length in (1, problem.horizon))]
        if (shape := np.shape(sites[name]["value"])) not in shapes:
            raise ValueError(
                f"The site '{name}' has shape {shape}. It must be {(problem.horizon, *stages[0])}, "
                f"or {stages[0]} for parameters that the stages share."
            )
    if "reward_std" in sites and (
        not reward_family(problem.likelihood).has_noise or np.shape(sites["reward_std"]["value"])
    ):
        raise ValueError("The site 'reward_std' must be one number, and needs a Gaussian likelihood.")
    if "reward_std" in sites and is_constant(sites["reward_std"]["value"]):
        raise ValueError("The site 'reward_std' is constant. Pass a known σ as reward_std= instead.")
    if fitted := [name for name, site in sites.items() if site["type"] == "param"]:
        raise ValueError(f"The site '{fitted[0]}' is a numpyro.param. Give it a prior, or make it a constant.")


def _check_values(cells: ConjugatePrior) -> None:
    rows, *rewards = (
        table.values if isinstance(table := getattr(cells, part.name), SparseTable) else table for part in fields(cells)
    )
    if not np.isfinite(rows).all() or (rows < 0).any() or not cells.widths.all():
        raise ValueError(
            "The site 'transitions' needs a finite, positive concentration in each row, and none negative."
        )
    if not all(np.isfinite(table).all() for table in rewards if table is not None):
        raise ValueError("The site 'rewards' holds NaN or an infinite value.")


@compiled(static_argnums=0)
def _cell_sites(program: Program, positions: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
    """The two sites at these positions, and the transition probabilities that are the same at all."""

    def at(position: jax.Array) -> dict[str, jax.Array]:
        sites = values_of(program.evaluate(position)[1])
        return {name: jnp.asarray(sites[name], float) for name in CELL_SITES}

    return jax.vmap(at)(positions), constant_entries(lambda position: at(position)["transitions"], positions[0])


def _enclosing_class(program: Program, found: _Dependencies) -> tuple[ConjugatePrior, bool]:
    """A flat prior over every MDP that the program may give, and whether its transitions are fixed."""
    problem = program.problem
    draws, constants = jax.device_get(_cell_sites(program, forward_draws(program, random_key(seeded(0)))))
    rows = draws["transitions"].reshape(BATCH, -1, problem.states, problem.actions, problem.states)
    invalid = ~((rows >= 0).all(-1) & np.isclose(rows.sum(-1), 1)).all(0)
    if invalid.any():
        raise ValueError(f"The site 'transitions' is not a probability vector at {problem.labels.first(invalid)}.")
    if not np.isfinite(draws["rewards"]).all():
        raise ValueError("The site 'rewards' holds NaN or an infinite value.")
    support, fixed = 1.0 * (constants != 0).reshape(rows.shape[1:]), not np.isnan(constants).any()
    if draws["rewards"].ndim == 5:
        nothing = np.zeros((1, problem.states, problem.actions))
        return ConjugatePrior(support, nothing, nothing, draws["rewards"][0]), fixed
    means = draws["rewards"].reshape(BATCH, -1, problem.states, problem.actions)
    if found.known_rewards:
        return ConjugatePrior(support, means[0], means[0]), fixed
    flat = reward_family(problem.likelihood).flat_fields(means, found.bounds, problem)
    return ConjugatePrior(support, **{name: part * np.ones(means.shape[1:]) for name, part in flat.items()}), fixed
