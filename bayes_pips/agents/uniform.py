"""Uniformly random actions."""

from typing import Any

from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.rollout import sample_policy


class Uniform(Agent):
    """Takes every available action equally often. Its prior affects only its recommendation and its curve."""

    def propose(self, state: Any, knowledge: Knowledge, episode: Array, key: PRNGKeyArray) -> tuple[Policy, Any]:
        return sample_policy(key, 1.0 * knowledge.structure.available), state
