"""The likelihood of the statistics: at given parameters, and integrated over a conjugate prior."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro import handlers

from bayes_pips.inference.distributions import log_beta_gain
from bayes_pips.inference.families import reward_family
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.priors import Prior
from bayes_pips.mdp.planning import pool_stages
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.statistics import Tally
from bayes_pips.precision import compiled


def with_noise_site(prior: Prior) -> Prior:
    """The prior, with a vague one on σ if the likelihood needs that and it has no site `reward_std` of its own."""

    def model(problem: Problem) -> None:
        with handlers.trace() as sites:
            prior(problem)
        if reward_family(problem.likelihood).learns_noise and "reward_std" not in sites:
            numpyro.sample("reward_std", dist.LogNormal(np.log(np.ptp(problem.reward_range) / 4), 2.0))

    return model


def log_likelihood(problem: Problem, tally: Tally, sites: dict[str, Any], reward_std: Any) -> Float[Array, ""]:
    """Of statistics over next states, at the sites' values. A site `reward_std` overrides the argument."""
    rows = sites["transitions"]
    counts = pool_stages(tally.counts, len(rows) if np.ndim(rows) == 4 else 1)
    total = (counts * jnp.log(jnp.where(counts > 0, rows, 1))).sum()
    return total + reward_log_likelihood(problem, tally, sites, reward_std)


def reward_log_likelihood(problem: Problem, tally: Tally, sites: dict[str, Any], reward_std: Any) -> Any:
    # Rewards that come with the transition add nothing to what the transition says.
    if np.ndim(sites["rewards"]) == 4:
        return 0.0
    family = reward_family(problem.likelihood)
    return family.log_likelihood(tally, sites["rewards"], sites.get("reward_std", reward_std), problem)


def log_marginal(knowledge: Knowledge, eta: Any = 1.0, changed: Array | None = None) -> Float[Array, ""]:
    """log ∫ likelihood^η over a conjugate prior, with gradients in that prior's parameters."""
    belief, prior = knowledge.belief(eta, every_row=True), knowledge.belief(0.0, every_row=True)
    total = log_beta_gain(prior.concentration, belief.concentration, belief.layout, changed)
    if knowledge.structure.payoffs is not None:
        return total
    return total + knowledge.family.log_marginal(belief, knowledge.rewards, knowledge.tally, eta)


@compiled()
def _has_counts(knowledge: Knowledge) -> Array:
    after, before = (knowledge.belief(eta, every_row=True).concentration for eta in (1.0, 0.0))
    return after > before


def changed_entries(knowledge: Knowledge) -> Any:
    """For `log_marginal`, or None if most entries have counts. Few lengths are used, as each needs a compilation."""
    changed = np.flatnonzero(has_counts := np.asarray(_has_counts(knowledge)))
    length = 4 ** max(math.ceil(math.log(len(changed) + 1, 4)), 4)
    return (
        np.pad(changed, (0, length - len(changed)), constant_values=has_counts.size)
        if 2 * length < has_counts.size
        else None
    )


def joint_model(prior: Prior, problem: Problem, tally: Tally, reward_std: float, eta: float) -> Callable[[], None]:
    """A NumPyro model, of no arguments, whose posterior is prior × likelihood^η."""

    def model() -> None:
        with handlers.trace() as sites:
            prior(problem)
        values = {name: site["value"] for name, site in sites.items()}
        with handlers.scale(scale=eta):
            numpyro.factor("likelihood", log_likelihood(problem, tally, values, reward_std))

    return model
