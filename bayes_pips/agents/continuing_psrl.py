"""Posterior sampling for the average reward, with the episodes of Ouyang, Gagrani, Nayyar and Jain (2017)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from bayes_pips.agents.continuing import ActionWeights, ContinuingAgent, Plan
from bayes_pips.checks import whole_number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, Structure, greedy
from bayes_pips.mdp.policy_iteration import policy_iteration

_SCHEDULES = ("growing", "doubling")


def best_policy(
    structure: Structure, parameters: Parameters, start: Int[Array, "state"]
) -> tuple[Int[Array, "state"], Bool[Array, ""]]:
    """The policy with the greatest gain, by policy iteration from `start`, and whether that finished."""
    found = policy_iteration(structure, parameters, structure.available, start)
    return found.policy, found.converged


class ContinuingPSRL(ContinuingAgent):
    """Plays the policy with the greatest gain in one posterior draw, and draws again in each episode.

    Args:
        schedule: With "growing", an episode is also at most one step longer than the last. With "doubling", it
            ends only as UCRL2's does.
        moves: For a prior without a closed form, the Hamiltonian moves before each draw.

    Note:
        The growing schedule is from Ouyang, Gagrani, Nayyar and Jain (2017). Planning discounts by 10⁻⁹ a step, so a
        draw need not be communicating. The Hamiltonian chain's convergence is not checked.
    """

    schedule: str = "growing"
    moves: int = 32

    def __post_init__(self) -> None:
        if self.schedule not in _SCHEDULES:
            raise ValueError(f"schedule must be one of {_SCHEDULES}, not {self.schedule!r}.")
        self._check("moves", whole_number)

    def refreshed(self, knowledge: Knowledge, key: PRNGKeyArray) -> Knowledge:
        # One episode here can double the data, so the chain must move every time. An infinite episode number makes it.
        def move(index: Array, known: Knowledge) -> Knowledge:
            return known.refreshed(jax.random.fold_in(key, index), jnp.full((), jnp.inf, float))

        return jax.lax.fori_loop(0, self.moves, move, knowledge)

    def plan(self, knowledge: Knowledge, previous: ActionWeights, step: Array, key: PRNGKeyArray) -> Plan:
        start = greedy(previous, knowledge.structure.available[0])
        policy, converged = best_policy(knowledge.structure, knowledge.draw(key), start)
        return Plan(jax.nn.one_hot(policy, previous.shape[-1]), converged)

    def longest_episode(self, previous_length: Array) -> Array:
        return previous_length + 1 if self.schedule == "growing" else super().longest_episode(previous_length)
