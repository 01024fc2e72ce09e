"""The compiled loop: one agent and one seed, for any stretch of episodes.

Each episode's randomness comes from the seed and the episode's number, and each seed runs by itself. So a run
does not depend on its batch, on its checkpoints or on where it was paused.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.base import Agent
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.rollout import Simulator, rollout
from bayes_pips.parallel import Advance
from bayes_pips.precision import compiled

# Compiled code cannot be interrupted, so it returns about this often.
_SECONDS_PER_CALL = 0.25


@compiled()
def _init(agent: Agent, knowledge: Knowledge) -> Any:
    # Weak types would turn strong in the first episode, and compile the loop twice.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), agent.init(knowledge))


@compiled()
def _play(
    agent: Agent,
    state: Any,
    knowledge: Knowledge,
    simulator: Simulator,
    keys: tuple[PRNGKeyArray, ...],
    done: int,
    last: int,
) -> tuple[Any, Knowledge, Array, dict[str, Array]]:
    def play_one(episode: Array, carry: tuple[Any, Knowledge]) -> tuple[Any, Knowledge]:
        posterior_key, agent_key, world_key = (jax.random.fold_in(key, episode) for key in keys)
        state, known = carry[0], carry[1].refreshed(posterior_key, episode.astype(float))
        policy, state = agent.propose(state, known, episode.astype(float), agent_key)
        played = rollout(world_key, simulator, policy)
        known = known.observe(played)
        return agent.update(state, known, played), known

    state, knowledge = jax.lax.fori_loop(done + 1, last + 1, play_one, (state, knowledge))
    return state, knowledge, agent.recommend(state, knowledge), agent.report(state)


class Run:
    """One agent's progress on one seed."""

    policy: Array
    report: dict[str, Array]

    def __init__(self, agent: Agent, knowledge: Knowledge, simulator: Simulator, seed: int) -> None:
        self.agent, self.knowledge, self.state, self.episodes = agent, knowledge, _init(agent, knowledge), 0
        generator = seeded(seed)
        agent_key, world_key = random_key(generator), random_key(generator, wide=True)
        self._simulator, self._keys = simulator, (random_key(generator), agent_key, world_key)
        self._stretch = 64

    def play_until(self, episodes: int, advance: Advance) -> None:
        while self.episodes < episodes:
            started, last = time.perf_counter(), min(episodes, self.episodes + self._stretch)
            result = _play(self.agent, self.state, self.knowledge, self._simulator, self._keys, self.episodes, last)
            self.state, self.knowledge, self.policy, self.report = jax.block_until_ready(result)
            played, self.episodes = last - self.episodes, last
            self._stretch = int(played * _SECONDS_PER_CALL / (time.perf_counter() - started)) + 1
            advance(played)
