"""Mean rewards that change smoothly between neighbouring states, and are the same at every stage.

States are taken to lie on a line, in their order. Each action's rewards are a squashed Gaussian process.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

# States this far apart have a correlation of 1/e.
LENGTH = 2.0


def prior(problem):
    states, actions = problem.states, problem.actions
    numpyro.sample("transitions", dist.Dirichlet(np.ones((states, actions, states))).to_event(2))
    distances = np.abs(np.subtract.outer(np.arange(states), np.arange(states)))
    smooth = dist.MultivariateNormal(np.zeros(states), 2 * np.exp(-distances / LENGTH))
    logits = numpyro.sample("reward_logits", smooth.expand([actions]).to_event(1))
    low, high = problem.reward_range
    numpyro.deterministic("rewards", low + (high - low) * jax.nn.sigmoid(logits.T))
