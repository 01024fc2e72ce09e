"""The η-scaled likelihood, added to a prior in NumPyro."""

from collections.abc import Callable

import jax.numpy as jnp
import numpyro
from numpyro import handlers

from bayes_pips.inference.priors import Prior
from bayes_pips.mdp.statistics import Statistics


def joint_model(prior: Prior, statistics: Statistics, reward_std: float, eta: float) -> Callable[[], None]:
    """A NumPyro model, of no arguments, whose posterior is prior × likelihood^η."""
    counts, visits = statistics.transition_counts, statistics.visits

    def model() -> None:
        with handlers.trace() as sites:
            prior(statistics.problem)
        with handlers.scale(scale=eta):
            seen = jnp.where(counts > 0, sites["transitions"]["value"], 1)
            numpyro.factor("transition_likelihood", (counts * jnp.log(seen)).sum())
            # Rewards that come with the transition add nothing to what the transition says.
            if jnp.ndim(means := sites["rewards"]["value"]) < 4:
                squares = visits * (statistics.reward_means - means) ** 2
                numpyro.factor("reward_likelihood", -squares.sum() / (2 * reward_std**2))

    return model
