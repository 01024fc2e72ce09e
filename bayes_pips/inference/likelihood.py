"""The likelihood of the statistics: at given parameters, and integrated over a conjugate prior."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro import handlers

from bayes_pips.inference.distributions import log_beta
from bayes_pips.inference.knowledge import Knowledge, Tally
from bayes_pips.inference.priors import Prior
from bayes_pips.inference.unit_normal import UnitNormal
from bayes_pips.mdp.problem import Problem

LIKELIHOODS = ("gaussian", "unknown_variance", "bernoulli")


def with_noise_site(prior: Prior) -> Prior:
    """The prior, with a vague one on σ if the likelihood needs that and it has no site `reward_std` of its own."""

    def model(problem: Problem) -> None:
        with handlers.trace() as sites:
            prior(problem)
        if problem.likelihood == "unknown_variance" and "reward_std" not in sites:
            numpyro.sample("reward_std", dist.LogNormal(np.log(np.ptp(problem.reward_range) / 4), 2.0))

    return model


def log_likelihood(problem: Problem, tally: Tally, sites: dict[str, Any], reward_std: Any) -> Float[Array, ""]:
    """Of statistics over next states, at the sites' values. A site `reward_std` overrides the argument."""
    rows, means = sites["transitions"], sites["rewards"]
    total = (tally.counts * jnp.log(jnp.where(tally.counts > 0, rows, 1))).sum()
    # Rewards that come with the transition add nothing to what the transition says.
    if np.ndim(means) == 4:
        return total
    if problem.likelihood == "bernoulli":
        low, high = problem.reward_range
        wins, chance = (tally.reward_sums - low * tally.visits) / (high - low), (means - low) / (high - low)
        for count, probability in ((wins, chance), (tally.visits - wins, 1 - chance)):
            total += (count * jnp.log(jnp.where(count > 1e-9, probability, 1))).sum()
        return total
    return total + _gaussian(tally, means, sites.get("reward_std", reward_std))


def _gaussian(tally: Tally, means: Array, reward_std: Array) -> Float[Array, ""]:
    sample_means = tally.reward_sums / jnp.where(tally.visits > 0, tally.visits, 1)
    within = jnp.maximum(tally.reward_squares - tally.reward_sums * sample_means, 0)
    squares = (within + tally.visits * (sample_means - means) ** 2).sum()
    return -squares / (2 * reward_std**2) - tally.visits.sum() * jnp.log(np.sqrt(2 * np.pi) * reward_std)


def log_marginal(knowledge: Knowledge, eta: Any = 1.0) -> Float[Array, ""]:
    """log ∫ likelihood^η over a conjugate prior, with gradients in that prior's parameters."""
    belief, prior = knowledge.belief(eta, every_row=True), knowledge.belief(0.0, every_row=True)
    total = (log_beta(belief.concentration, belief.layout) - log_beta(prior.concentration, prior.layout)).sum()
    if knowledge.coins is not None or knowledge.structure.payoffs is not None:
        return total
    visits, means = knowledge.reward_data()
    own = knowledge.reward_prior or UnitNormal(*jnp.zeros((3, *visits.shape)))
    curvature = eta * visits * (knowledge.reward_width / knowledge.reward_std) ** 2
    joint = belief.rewards.log_integral(lambda x: own.log_kernel(x) - curvature * (x - means) ** 2 / 2)
    # The likelihood at each parameter's own sample mean, or at its known value, completes the square.
    at_best = _gaussian(knowledge.tally, knowledge.reward_low + knowledge.reward_width * means, knowledge.reward_std)
    return total + (joint - own.log_integral(own.log_kernel)).sum() + eta * at_best


def joint_model(prior: Prior, problem: Problem, tally: Tally, reward_std: float, eta: float) -> Callable[[], None]:
    """A NumPyro model, of no arguments, whose posterior is prior × likelihood^η."""

    def model() -> None:
        with handlers.trace() as sites:
            prior(problem)
        values = {name: site["value"] for name, site in sites.items()}
        with handlers.scale(scale=eta):
            numpyro.factor("likelihood", log_likelihood(problem, tally, values, reward_std))

    return model
