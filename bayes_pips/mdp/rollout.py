"""Playing one episode in a known MDP, as array code."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.mdp import MDP


class Episode(NamedTuple):
    """One entry for each stage. `alive` is false for the stages after the episode has ended."""

    states: Int[Array, "stage"]
    actions: Int[Array, "stage"]
    rewards: Float[Array, "stage"]
    next_states: Int[Array, "stage"]
    alive: Bool[Array, "stage"]


class Simulator(NamedTuple):
    """An MDP's outcomes. `chances` are cumulative along each row, unless the rows are in blocks."""

    start_thresholds: Float[Array, "state"]
    layout: Layout
    chances: Float[Array, "#stage state action outcome"]
    reward: Float[Array, "#stage state action outcome"]
    terminated: Bool[Array, "#stage state action outcome"]
    reward_std: Float[Array, ""]

    @classmethod
    def of(cls, mdp: MDP) -> "Simulator":
        layout, probability, reward, terminated = mdp.outcomes
        chances = probability.cumsum(-1) if layout.owners is None else probability
        return cls(
            *jax.device_put((mdp.initial.cumsum(), layout, chances, reward, terminated, np.float64(mdp.reward_std)))
        )

    def outcome(self, stage: Any, state: Array, action: Array, uniform: Array) -> tuple[Any, ...]:
        """The index in the tables of the outcome that a uniform selects."""
        row = self.layout.row(self.chances, stage, state, action)
        picked = pick(row if self.layout.owners is None else row.cumsum(), uniform)
        return jnp.minimum(stage, len(self.chances) - 1), *self.layout.position(state, action, picked)

    @property
    def next_state(self) -> Any:
        return self.layout.successors


def pick(thresholds: Array, uniform: Array) -> Array:
    # Scaling by the total keeps rounding from ever choosing an entry of probability 0.
    return (thresholds[..., :-1] <= uniform * thresholds[..., -1:]).sum(-1, dtype=jnp.int32)


def choose(weights: Float[Array, "*batch option"], uniform: Float[Array, "*batch"]) -> Int[Array, "*batch"]:
    """The option that a uniform selects, in proportion to the weights."""
    return pick(jnp.cumsum(weights, -1), uniform[..., None])


def sample_policy(key: PRNGKeyArray, weights: Float[Array, "stage state action"]) -> Int[Array, "stage state"]:
    """One action for each (stage, state). An episode meets each at most once, so this plays the mixed policy."""
    return choose(weights, jax.random.uniform(key, weights.shape[:2]))


def rollout(key: PRNGKeyArray, simulator: Simulator, policy: Int[Array, "stage state"]) -> Episode:
    path_key, noise_key = jax.random.split(key)
    stages = jnp.arange(len(policy))
    uniforms = jax.random.uniform(path_key, (len(policy) + 1,))

    def step(carry: tuple[Array, Array], stage: Array) -> tuple[tuple[Array, Array], Any]:
        state, alive = carry
        outcome = simulator.outcome(stage, state, policy[stage, state], uniforms[stage])
        return (simulator.next_state[outcome], alive & ~simulator.terminated[outcome]), (state, outcome[1:], alive)

    start = pick(simulator.start_thresholds, uniforms[-1])
    _, (states, places, alive) = jax.lax.scan(step, (start, jnp.bool_(True)), stages)
    outcomes, actions = (jnp.minimum(stages, len(simulator.chances) - 1), *places), policy[stages, states]
    noise = simulator.reward_std * jax.random.normal(noise_key, stages.shape)
    return Episode(states, actions, simulator.reward[outcomes] + noise, simulator.next_state[outcomes], alive)
