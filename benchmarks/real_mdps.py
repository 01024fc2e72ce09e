"""The MDPs of `real_size`, each with the ε and the prior that it is measured under."""

from typing import NamedTuple

import gymnasium
import numpy as np

import bayes_pips as bp
from bayes_pips.mdp.sparse import SparseTable, row_sums


class Task(NamedTuple):
    mdp: bp.MDP
    epsilon: float
    prior: object

    @classmethod
    def declared(cls, mdp, epsilon):
        return cls(mdp, epsilon, bp.priors.paper(support=mdp, known_rewards=mdp, shared_stages=True))

    def posterior(self, visits, seed=0):
        """After about so many visits to each state and action. The stages are shared, so all are put in the first."""
        mdp, generator = self.mdp, np.random.default_rng(seed)
        listed, shape = mdp.outcomes.listed(), (*mdp.available.shape, mdp.states)
        table = SparseTable.of(shape, listed[:4], 1.0 * generator.poisson(visits * listed.probability))
        noise = mdp.reward_std * generator.normal(size=shape[:3]) / np.sqrt(np.maximum(row_sums(table), 1))
        statistics = bp.Statistics.from_counts(table, mdp.rewards + noise, problem=mdp.problem)
        return bp.posterior(statistics, self.prior)


TASKS = {
    "RiverSwim": lambda: Task(bp.environments.river_swim(), 0.05, None),
    "CombinationLock": lambda: Task(bp.environments.combination_lock(), 0.2, None),
    "FrozenLake 4×4": lambda: Task.declared(bp.from_gymnasium("FrozenLake-v1", horizon=20), 0.05),
    "FrozenLake 8×8": lambda: Task.declared(bp.from_gymnasium("FrozenLake8x8-v1", horizon=100), 0.05),
    "Taxi": lambda: Task.declared(bp.from_gymnasium(gymnasium.make("Taxi-v4", is_rainy=True), horizon=30), 1.0),
}
