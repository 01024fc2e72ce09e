"""Mean rewards that rise with the state's index, for each action, and are the same at every stage."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist


def prior(problem):
    states, actions = problem.states, problem.actions
    numpyro.sample("transitions", dist.Dirichlet(np.ones((states, actions, states))).to_event(2))
    # The partial sums of a flat Dirichlet are sorted uniforms.
    rises = numpyro.sample("reward_rises", dist.Dirichlet(np.ones((actions, states + 1))).to_event(1))
    low, high = problem.reward_range
    numpyro.deterministic("rewards", low + (high - low) * jnp.cumsum(rises, -1)[:, :-1].T)
