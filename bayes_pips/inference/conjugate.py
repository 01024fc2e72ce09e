"""The conjugate shortcut: a prior's parameters, read from its NumPyro model."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from numpyro import handlers

from bayes_pips.checks import require_memory
from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.priors import Prior, paper
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.precision import in_float64

_CLOSED_FORM = (
    "The prior must have a Dirichlet site 'transitions', a Uniform or deterministic site 'rewards', "
    "and nothing that couples them."
)


@dataclass(frozen=True, eq=False)
class ConjugatePrior:
    """Dirichlet rows, and mean rewards uniform between `reward_low` and `reward_high`.

    A stage axis of length 1 means that the stages share those parameters. A known reward has equal ends.
    `payoffs` are known rewards that come with the transition.
    """

    concentration: Float[np.ndarray, "#stage state action state"]
    reward_low: Float[np.ndarray, "#stage state action"]
    reward_high: Float[np.ndarray, "#stage state action"]
    payoffs: Float[np.ndarray, "#stage state action state"] | None

    @property
    def knows_rewards(self) -> bool:
        return np.array_equal(self.reward_low, self.reward_high)

    def require_support(self, happened: np.ndarray, problem: Problem, source: str) -> None:
        """Refuse transitions that the prior rules out. `source` says where they were found."""
        excluded = (happened > 0) & (self.concentration == 0)
        if excluded.any():
            target = problem.labels.states[np.argwhere(excluded)[0, -1]]
            raise ValueError(
                f"The prior's support rules out the transition from {problem.labels.first(excluded)} to state "
                f"{target!r}, but {source}. Widen the support."
            )

    def require_covering(self, mdp: MDP) -> None:
        """Refuse an MDP to which the posterior could not converge."""
        problem = mdp.problem
        self.require_support(mdp.transitions, problem, "the MDP can make it")
        known = 0 if self.payoffs is None else np.einsum("...i,...i", mdp.transitions, self.payoffs)
        slack = 1e-9 * max(map(abs, mdp.reward_range))
        means = mdp.rewards - known
        outside = problem.available & ((means < self.reward_low - slack) | (means > self.reward_high + slack))
        if outside.any():
            raise ValueError(
                f"The MDP's mean reward at {problem.labels.first(outside)} is {mdp.rewards[outside][0]:g}, "
                "which the prior rules out. Correct the prior's reward range or its known rewards."
            )

    def require_matching_stages(self, mdp: MDP) -> None:
        for name, own, true in (
            ("transitions", self.concentration, mdp.transitions),
            ("rewards", self.reward_low, mdp.rewards),
        ):
            if len(own) > 1 or (name == "rewards" and self.knows_rewards):
                continue
            usable = mdp.available.reshape(*mdp.available.shape, *[1] * (true.ndim - 3))
            differs = usable & ~np.isclose(true, true.max(0, where=usable, initial=-np.inf), atol=1e-12)
            if differs.any():
                raise ValueError(
                    f"The prior shares {name} between stages, but the MDP's change with the stage, as at "
                    f"{mdp.labels.first(differs)}. Use a prior without shared stages."
                )


@in_float64
def read_prior(prior: Prior | None, problem: Problem) -> ConjugatePrior:
    """The parameters of a conjugate model. Any other model is refused, with the reason."""
    if prior is not None and not callable(prior):
        raise ValueError(f"prior must be a NumPyro model, such as priors.paper(), not {prior!r}.")
    if prior is paper:
        raise ValueError("prior must be priors.paper(), with the parentheses.")
    rows = (problem.states, problem.actions, problem.states)
    require_memory(
        40.0 * problem.horizon * np.prod(rows, dtype=float),
        f"A posterior over {problem.states:,} states, {problem.actions:,} actions and {problem.horizon:,} stages",
        "Shorten the horizon, or merge states.",
    )
    sites = _independent_sites(prior or paper(), problem)
    law, shape = sites["transitions"]
    if not isinstance(law, dist.Dirichlet | SparseDirichlet):
        raise ValueError(f"The site 'transitions' is not a Dirichlet. {_CLOSED_FORM}")
    concentration = _staged("transitions", law.concentration, shape, rows, problem)
    if (concentration < 0).any() or not concentration.any(-1).all():
        raise ValueError("The site 'transitions' needs a positive concentration in each row, and none negative.")

    law, shape = sites["rewards"]
    if isinstance(law, dist.Uniform):
        low, high = (_staged("rewards", end, shape, rows[:2], problem) for end in (law.low, law.high))
        return ConjugatePrior(concentration, low, high, None)
    if isinstance(law, dist.Distribution):
        raise ValueError(f"The site 'rewards' is a {type(law).__name__}. {_CLOSED_FORM}")
    if len(shape) == 4:
        nothing = np.zeros((1, *rows[:2]))
        return ConjugatePrior(concentration, nothing, nothing, _staged("rewards", law, shape, rows, problem))
    known = _staged("rewards", law, shape, rows[:2], problem)
    return ConjugatePrior(concentration, known, known, None)


def _independent_sites(prior: Prior, problem: Problem) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Each site's distribution, or its value if deterministic, with its shape.

    Sampled values are replaced by tracers, so that whatever depends on one is a tracer too.
    """
    found = {}

    def run(zero: jax.Array) -> None:
        def traced_value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            return zero + np.broadcast_to(0.0, shape)

        sites = handlers.trace(handlers.substitute(prior, substitute_fn=traced_value)).get_trace(problem)
        for name in ("transitions", "rewards"):
            if name not in sites:
                raise ValueError(f"The prior has no site '{name}'. Its sites are {list(sites)}.")
        for name, site in sites.items():
            if name not in ("transitions", "rewards"):
                if site["type"] in ("sample", "param"):
                    raise ValueError(f"The prior has another site, '{name}'. {_CLOSED_FORM}")
                continue
            law = site["fn"] if site["type"] == "sample" else site["value"]
            while isinstance(law, dist.Independent | dist.ExpandedDistribution):
                law = law.base_dist
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(law)):
                raise ValueError(f"The site '{name}' depends on another site. {_CLOSED_FORM}")
            if site["type"] == "sample" and (site["is_observed"] or site["scale"] is not None):
                raise ValueError(f"The site '{name}' is observed or scaled. {_CLOSED_FORM}")
            found[name] = (law, np.shape(site["value"]))

    jax.vmap(run)(jnp.zeros(1))
    return found


def _staged(name: str, values: Any, shape: tuple[int, ...], stage: tuple[int, ...], problem: Problem) -> np.ndarray:
    if shape not in (stage, (1, *stage), (problem.horizon, *stage)):
        raise ValueError(
            f"The site '{name}' has shape {shape}. It must be {(problem.horizon, *stage)}, "
            f"or {stage} for parameters that the stages share."
        )
    array = np.asarray(values, dtype=float)
    if not np.isfinite(array).all():
        raise ValueError(f"The site '{name}' holds NaN or an infinite value.")
    return np.broadcast_to(array, (1, *stage) if shape == stage else shape)
