"""What an agent for a continuing task is: a rule that plans a stationary policy for each episode."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.model import Model
from bayes_pips.inference.online import starting_knowledge

ActionWeights = Float[Array, "state action"]


class Plan(NamedTuple):
    """Each action's weight in each state, and whether the planner finished."""

    weights: ActionWeights
    converged: Bool[Array, ""] | bool = True


class RunState(NamedTuple):
    """A run after `steps` steps. Its episode ends at `deadline`, or when a pair's visits reach its `limits`."""

    knowledge: Knowledge
    state: Int[Array, ""]
    steps: Int[Array, ""]
    weights: ActionWeights
    limits: Float[Array, "state action"]
    began: Int[Array, ""]
    deadline: Float[Array, ""]
    episodes: Int[Array, ""]
    unconverged: Int[Array, ""]


class ContinuingAgent(Agent):
    """Subclass this and write `plan`. Its knowledge has one stage.

    An episode ends when a pair that it may play next has been visited as often within it as before it.

    `plan` gives a `Plan` with each action's weight in each state. A state without any is played uniformly, with a
    warning. Here `plan` and `optimal_policy` from `bayes_pips.mdp.planning` maximise the gain.
    """

    def starting_knowledge(self, model: Model, reward_std: float) -> Knowledge:
        return starting_knowledge(model, reward_std)

    def refreshed(self, knowledge: Knowledge, key: PRNGKeyArray) -> Knowledge:
        """The knowledge that the next episode is planned from."""
        return knowledge

    def plan(self, knowledge: Knowledge, previous: ActionWeights, step: Array, key: PRNGKeyArray) -> Plan:
        """The policy for the episode that starts at this step, counted from 1."""
        raise NotImplementedError

    def longest_episode(self, previous_length: Array) -> Array:
        """A further limit on the episode's steps."""
        return jnp.full((), jnp.inf)

    def propose(self, state: Any, knowledge: Knowledge, episode: Array, key: PRNGKeyArray) -> tuple[Policy, Any]:
        raise ValueError(
            f"{type(self).__name__} is for continuing tasks, which have no episodes of fixed length. "
            "Run it with regret(mdp, agents, steps=..., seeds=...)."
        )


class ContinuingUniform(ContinuingAgent):
    """Takes every available action equally often."""

    def plan(self, knowledge: Knowledge, previous: ActionWeights, step: Array, key: PRNGKeyArray) -> Plan:
        return Plan(1.0 * knowledge.structure.available[0])
