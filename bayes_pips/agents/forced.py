"""Forced exploration (Algorithm 4 of Kone and Jamieson, 2026)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Policy
from bayes_pips.agents.optimism import bernstein, explore_optimistically
from bayes_pips.agents.parts import Part
from bayes_pips.checks import number
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import Parameters, best_value, plan
from bayes_pips.mdp.rollout import choose, sample_policy


class ForcedExploration(Part):
    """With probability t^−`decay` (γ), heads for a cell chosen uniformly."""

    decay: float = 0.5

    def __post_init__(self) -> None:
        self._check("decay", number, positive=True)

    def q(self, knowledge: Knowledge, cell: Array, episode: Array) -> Float[Array, "stage state action"]:
        """The optimistic chance of visiting the cell with this flat index, or without a horizon its expected visits."""
        available = knowledge.structure.available
        reward = (jnp.arange(available.size) == cell).reshape(available.shape).astype(float)
        if knowledge.structure.criterion.infinite:
            # No bonus is bounded without a horizon. The prior's share of a row draws the agent to the least known.
            return plan(knowledge.structure.of_visits, Parameters(knowledge.belief().mean().transitions, reward)).q
        return explore_optimistically(knowledge, reward, bernstein(episode, 1.0), 1.0).q

    def play(self, key: PRNGKeyArray, knowledge: Knowledge, episode: Array, weights: Array, least: Any = 0.0) -> Policy:
        """A policy drawn from the action `weights`, or with a chance of at `least` this much the forced one."""
        chance_key, policy_key = jax.random.split(key)
        chance, position = jax.random.uniform(chance_key, (2,))
        available = knowledge.structure.available

        def forced() -> Array:
            q = self.q(knowledge, choose(1.0 * available.ravel(), position), episode)
            # Clipping at 1 makes ties common, and always taking the first would starve the other actions.
            return (available & (q == best_value(q, available)[..., None])).astype(float)

        is_forced = chance < jnp.maximum(episode**-self.decay, least)
        return sample_policy(policy_key, jax.lax.cond(is_forced, forced, lambda: weights))
