"""A queue in which every transition follows from one arrival rate and a service rate for each action.

The state is the number waiting. Later actions are meant to serve faster, and cost more. The costs are known.
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

# The share of the greatest cost that comes from the dearest action. The rest comes from a full queue.
SERVICE_COST = 0.2


def queue(arrival, service, states, xp=np):
    """The transitions and rewards. In each step one may be served, and then one may arrive."""
    same = np.eye(states)
    shorter, longer = (same[np.clip(np.arange(states) + change, 0, states - 1)] for change in (-1, 1))
    served = service[:, None] * shorter[:, None] + (1 - service[:, None]) * same[:, None]
    transitions = xp.matmul(served, arrival * longer + (1 - arrival) * same)
    costs = np.add.outer(np.linspace(0, 1 - SERVICE_COST, states), np.linspace(0, SERVICE_COST, len(service)))
    return transitions, 1 - costs


def prior(problem):
    arrival = numpyro.sample("arrival", dist.Uniform(0, 1))
    service = numpyro.sample("service", dist.Uniform(0, 1).expand([problem.actions]))
    transitions, rewards = queue(arrival, service, problem.states, jnp)
    numpyro.deterministic("transitions", transitions)
    numpyro.deterministic("rewards", rewards)
