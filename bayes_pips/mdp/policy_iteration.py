"""The average reward as a criterion for compiled code. Its tables have one stage."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_pips.mdp.planning import Criterion, Parameters, Structure, Values, best_value, greedy

# A draw need not be communicating, and value iteration then never settles. Policy iteration with this discount a
# step finds the best policy from every state of any draw, and loses at most this share of the bias's span in gain.
_LEAK = 1e-9


@jax.tree_util.register_static
@dataclass(frozen=True)
class AverageReward(Criterion):
    """The long-run reward a step, with a restart whenever an episode ends. Values are known up to a constant."""

    def values(self, structure: Structure, parameters: Parameters, allowed: Array) -> Values:
        q = policy_iteration(structure, parameters, allowed, greedy(parameters.rewards, allowed)[0]).q[None]
        return Values(q, best_value(q, allowed))


class Iterate(NamedTuple):
    """A policy, the relative values under the one before it, and whether the two are the same."""

    policy: Int[Array, "state"]
    q: Float[Array, "state action"]
    converged: Bool[Array, ""]
    rounds: Int[Array, ""]


def policy_iteration(
    structure: Structure, parameters: Parameters, allowed: Array, start: Int[Array, "state"]
) -> Iterate:
    """From `start` to the policy with the greatest gain."""
    allowed, states = allowed[0], jnp.arange(len(start))
    transitions, rewards = _with_restarts(structure, parameters)
    rewards = jnp.where(allowed, rewards - rewards.max(where=allowed, initial=-jnp.inf), 0)

    def improve(last: Iterate) -> Iterate:
        policy = last.policy
        system = (1 + _LEAK) * jnp.eye(len(states)) - transitions[states, policy]
        # The gain takes the place of the first state's bias, which is 0.
        bias = jnp.linalg.solve(system.at[:, 0].set(1), rewards[states, policy]).at[0].set(0)
        q = rewards + (transitions * bias).sum(-1)
        best = greedy(q, allowed)
        rounding = 1e-10 * jnp.abs(rewards[states, policy]).max() + 1e-13 * jnp.ptp(bias)
        better = q[states, best] > q[states, policy] + rounding
        return Iterate(jnp.where(better, best, policy), q, ~better.any(), last.rounds + 1)

    first: Any = Iterate(start.astype(jnp.int32), rewards, jnp.bool_(False), jnp.int32(0))
    return jax.lax.while_loop(lambda last: ~last.converged & (last.rounds < 100 + 10 * len(states)), improve, first)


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
