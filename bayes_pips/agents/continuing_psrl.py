"""Posterior sampling for the average reward, with the episodes of Ouyang, Gagrani, Nayyar and Jain (2017)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.agents.continuing import ActionWeights, ContinuingAgent, Plan
from bayes_pips.checks import whole_number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, Structure, greedy

# A draw need not be communicating, and value iteration then never settles. Policy iteration with this discount a
# step finds the best policy from every state of any draw, and loses at most this share of the bias's span in gain.
_LEAK = 1e-9
_SCHEDULES = ("growing", "doubling")


def best_policy(
    structure: Structure, parameters: Parameters, start: Int[Array, "state"]
) -> tuple[Int[Array, "state"], Bool[Array, ""]]:
    """The policy with the greatest gain, by policy iteration from `start`, and whether that finished."""
    available, states = structure.available[0], jnp.arange(len(start))
    transitions, rewards = _with_restarts(structure, parameters)
    rewards = jnp.where(available, rewards - rewards.max(where=available, initial=-jnp.inf), 0)

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        policy, _, rounds = carry
        system = (1 + _LEAK) * jnp.eye(len(states)) - transitions[states, policy]
        # The gain takes the place of the first state's bias, which is 0.
        bias = jnp.linalg.solve(system.at[:, 0].set(1), rewards[states, policy]).at[0].set(0)
        q = rewards + (transitions * bias).sum(-1)
        best = greedy(q, available)
        rounding = 1e-10 * jnp.abs(rewards[states, policy]).max() + 1e-13 * jnp.ptp(bias)
        better = q[states, best] > q[states, policy] + rounding
        return jnp.where(better, best, policy), ~better.any(), rounds + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        return ~carry[1] & (carry[2] < 100 + 10 * len(states))

    return jax.lax.while_loop(unfinished, improve, (start.astype(jnp.int32), jnp.bool_(False), jnp.int32(0)))[:2]


def _with_restarts(
    structure: Structure, parameters: Parameters
) -> tuple[Float[Array, "state action state"], Float[Array, "state action"]]:
    rows, rewards = (jnp.asarray(part[0], float) for part in parameters)
    # A draw's rows sum to 1 only in single precision, which would swamp the discount.
    rows = rows / rows.sum(-1, keepdims=True)
    if structure.payoffs is not None:
        rewards = rewards + (rows * structure.payoffs[0]).sum(-1)
    moves = rows if structure.continuation is None else rows * structure.continuation[0]
    restarts = (rows - moves).sum(-1, keepdims=True) * structure.initial
    return restarts + structure.layout.by_next_state(moves[None], len(rows))[0], rewards


class ContinuingPSRL(ContinuingAgent):
    """Plays the policy with the greatest gain in one posterior draw, and draws again in each episode.

    Args:
        schedule: With "growing", an episode is also at most one step longer than the last. With "doubling", it
            ends only as UCRL2's does.
        moves: For a prior without a closed form, the Hamiltonian moves before each draw.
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
