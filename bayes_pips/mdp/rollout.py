"""Playing one episode in a known MDP, as array code."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.mdp import MDP

PIECE = 16


class Episode(NamedTuple):
    """One entry for each stage. `alive` is false for the stages after the episode has ended.

    Without a horizon it is a piece of an episode, with `PIECE` entries, all of the one stage.
    """

    states: Int[Array, "stage"]
    actions: Int[Array, "stage"]
    rewards: Float[Array, "stage"]
    next_states: Int[Array, "stage"]
    alive: Bool[Array, "stage"]

    def cells(self, stages: int) -> tuple[Array, Array, Array]:
        """The indices of its steps in a table with so many stages."""
        return jnp.minimum(jnp.arange(len(self.states)), stages - 1), self.states, self.actions


class Simulator(NamedTuple):
    """An MDP's outcomes. `chances` are cumulative along each row, unless the rows are in blocks.

    If it has no horizon, each step is the last with a chance of 1 − `discount`.
    """

    start_thresholds: Float[Array, "state"]
    layout: Layout
    chances: Float[Array, "#stage state action outcome"]
    reward: Float[Array, "#stage state action outcome"]
    terminated: Bool[Array, "#stage state action outcome"]
    reward_std: Float[Array, ""]
    discount: Float[Array, ""] | None

    @classmethod
    def of(cls, mdp: MDP) -> "Simulator":
        layout, probability, reward, terminated = mdp.outcomes
        chances = probability.cumsum(-1) if layout.owners is None else probability
        numbers = np.float64(mdp.reward_std), np.float64(mdp.discount) if mdp.objective.infinite else None
        return cls(*jax.device_put((mdp.initial.cumsum(), layout, chances, reward, terminated, *numbers)))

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
    """One action for each (stage, state). With a horizon, an episode meets each at most once."""
    return choose(weights, jax.random.uniform(key, weights.shape[:2]))


def _walk(
    key: PRNGKeyArray, simulator: Simulator, policy: Array, length: int, start: Any = None
) -> tuple[Episode, Array]:
    """So many steps, by default from a start state. Also whether the episode goes on after them."""
    path_key, noise_key = jax.random.split(key)
    stages = jnp.minimum(jnp.arange(length), len(policy) - 1)
    uniforms = jax.random.uniform(path_key, (length + 1,))

    def step(carry: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Any]:
        (state, alive), stage = carry, index if length == len(policy) else 0
        outcome = simulator.outcome(stage, state, policy[stage, state], uniforms[index])
        return (simulator.next_state[outcome], alive & ~simulator.terminated[outcome]), (state, outcome[1:], alive)

    start = pick(simulator.start_thresholds, uniforms[-1]) if start is None else start
    (_, goes_on), (states, places, alive) = jax.lax.scan(step, (start, jnp.bool_(True)), jnp.arange(length))
    outcomes, actions = (jnp.minimum(stages, len(simulator.chances) - 1), *places), policy[stages, states]
    noise = simulator.reward_std * jax.random.normal(noise_key, stages.shape)
    return Episode(states, actions, simulator.reward[outcomes] + noise, simulator.next_state[outcomes], alive), goes_on


def rollout(key: PRNGKeyArray, simulator: Simulator, policy: Int[Array, "stage state"]) -> Episode:
    """One episode of a finite horizon."""
    return _walk(key, simulator, policy, len(policy))[0]


def learn_from_episode(
    key: PRNGKeyArray, simulator: Simulator, policy: Array, learn: Callable[[Any, Episode], Any], learnt: Any
) -> Any:
    """Play one episode, and `learn` from it, or without a horizon from each of its pieces in turn."""
    if simulator.discount is None:
        return learn(learnt, rollout(key, simulator, policy))
    first_key, walk_key = jax.random.split(key)
    for_start, for_length = jax.random.uniform(first_key, (2,))
    length = 1 + (jnp.log1p(-for_length) / jnp.log(simulator.discount)).astype(int)

    def play_piece(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        learnt, state, left = carry
        piece, goes_on = _walk(jax.random.fold_in(walk_key, left), simulator, policy, PIECE, state)
        piece = piece._replace(alive=piece.alive & (jnp.arange(PIECE) < left))
        return learn(learnt, piece), piece.next_states[-1], goes_on * (left - PIECE)

    start = learnt, pick(simulator.start_thresholds, for_start), length
    return jax.lax.while_loop(lambda carry: carry[2] > 0, play_piece, start)[0]
