"""Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013)."""

from typing import Any

from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import optimal_policy


class PSRL(Agent):
    """Plays the optimal policy of one posterior draw."""

    def propose(self, state: Any, knowledge: Knowledge, episode: Array, key: PRNGKeyArray) -> tuple[Policy, Any]:
        return optimal_policy(knowledge.structure, knowledge.draw(key)), state
