"""Mean rewards that are linear in a few features of the state and the action, and are the same at every stage."""

import numpy as np
import numpyro
import numpyro.distributions as dist


def features(states, actions):
    """Put your own here, as (state, action, feature). These place the states and the actions on lines."""
    state, action = np.meshgrid(np.linspace(-1, 1, states), np.linspace(-1, 1, actions), indexing="ij")
    return np.stack([np.ones_like(state), state, action, state * action], -1)


def prior(problem):
    states, actions = problem.states, problem.actions
    numpyro.sample("transitions", dist.Dirichlet(np.ones((states, actions, states))).to_event(2))
    (low, high), table = problem.reward_range, features(states, actions)
    weights = numpyro.sample("weights", dist.Normal(0, 0.1 * (high - low)).expand([table.shape[-1]]).to_event(1))
    numpyro.deterministic("rewards", (low + high) / 2 + table @ weights)
