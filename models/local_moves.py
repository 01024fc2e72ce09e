"""Transitions that favour nearby states, over a distance that is learned, and are the same at every stage.

Given `reach` this prior is conjugate, so only that one number is sampled.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def prior(problem):
    states, actions = problem.states, problem.actions
    reach = numpyro.sample("reach", dist.LogNormal(0.0, 1.0))
    distances = np.abs(np.subtract.outer(np.arange(states), np.arange(states)))
    concentration = 0.05 + 2 * jnp.exp(-distances / reach)
    numpyro.sample("transitions", dist.Dirichlet(concentration[:, None]).expand([states, actions]).to_event(2))
    numpyro.sample("rewards", dist.Uniform(*problem.reward_range).expand([states, actions]).to_event(2))
