"""Each action's mean rewards are a Gaussian process over the states, whose length is learned. Stages share them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def prior(problem):
    states, actions = problem.states, problem.actions
    numpyro.sample("transitions", dist.Dirichlet(np.ones((states, actions, states))).to_event(2))
    low, high = problem.reward_range
    length = numpyro.sample("length", dist.LogNormal(np.log(states / 3), 0.5))
    # The Matérn kernel of order 3/2, on states that lie on a line in their order.
    distances = 3**0.5 * np.abs(np.subtract.outer(np.arange(states), np.arange(states))) / length
    covariance = (0.15 * (high - low)) ** 2 * (1 + distances) * jnp.exp(-distances)
    process = dist.MultivariateNormal(np.full(states, (low + high) / 2), covariance)
    numpyro.deterministic("rewards", numpyro.sample("curves", process.expand([actions]).to_event(1)).T)
