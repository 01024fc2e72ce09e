"""The compiled loop: one agent and one seed, for any stretch of episodes.

Each episode's randomness comes from the seed and the episode's number, and each seed runs by itself. So a run
does not depend on its batch, on its checkpoints or on where it was paused.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.experiments.snapshots import restored, snapshot
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.io.archives import Arrays
from bayes_pips.mdp.rollout import Simulator, rollout
from bayes_pips.parallel import Advance, next_stretch
from bayes_pips.precision import compiled
from bayes_pips.tracing import digest_of

# A run's keys: for its posterior's chain, for its agent and for the world.
Keys = tuple[PRNGKeyArray, ...]


def keys_of(seed: int) -> Keys:
    generator = seeded(seed)
    agent_key, world_key = random_key(generator), random_key(generator, wide=True)
    return random_key(generator), agent_key, world_key


@compiled()
def first_state(agent: Agent, knowledge: Knowledge) -> Any:
    # Weak types would turn strong in the first episode, and compile the loop twice.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), agent.init(knowledge))


def begin_episode(
    agent: Agent, state: Any, knowledge: Knowledge, keys: Keys, episode: Array
) -> tuple[Policy, Any, Knowledge]:
    """The policy to play, and the state and the knowledge that it leaves. A study takes this same step."""
    posterior_key, agent_key = (jax.random.fold_in(key, episode) for key in keys[:2])
    knowledge = knowledge.refreshed(posterior_key, episode.astype(float))
    return *agent.propose(state, knowledge, episode.astype(float), agent_key), knowledge


@compiled()
def _play(
    agent: Agent, state: Any, knowledge: Knowledge, simulator: Simulator, keys: Keys, done: int, last: int
) -> tuple[Any, Knowledge, Array, dict[str, Array]]:
    def play_one(episode: Array, carry: tuple[Any, Knowledge]) -> tuple[Any, Knowledge]:
        policy, state, known = begin_episode(agent, *carry, keys, episode)
        played = rollout(jax.random.fold_in(keys[2], episode), simulator, policy)
        known = known.observe(played)
        return agent.update(state, known, played), known

    state, knowledge = jax.lax.fori_loop(done + 1, last + 1, play_one, (state, knowledge))
    return state, knowledge, agent.recommend(state, knowledge), agent.report(state)


class Run:
    """One agent's progress on one seed."""

    policy: Array
    report: dict[str, Array]

    def __init__(self, agent: Agent, knowledge: Knowledge, simulator: Simulator, seed: int) -> None:
        self.agent, self.knowledge, self.state, self.episodes = agent, knowledge, first_state(agent, knowledge), 0
        self._start, self._simulator, self._keys, self._stretch = knowledge, simulator, keys_of(seed), 64

    def play_until(self, episodes: int, advance: Advance) -> None:
        while self.episodes < episodes:
            started, played = time.perf_counter(), min(episodes - self.episodes, self._stretch)
            self._play_for(played)
            self._stretch = next_stretch(played, time.perf_counter() - started)
            advance(played)

    def _arguments(self, episodes: int) -> tuple[Any, ...]:
        return self.agent, self.state, self.knowledge, self._simulator, self._keys, self.episodes, episodes

    def _play_for(self, episodes: int) -> None:
        result = _play(*self._arguments(self.episodes + episodes))
        self.state, self.knowledge, self.policy, self.report = jax.block_until_ready(result)
        self.episodes += episodes

    def snapshot(self) -> Arrays:
        return snapshot(self.state, self.knowledge, self._start)

    def resume(self, arrays: Arrays, episodes: int) -> None:
        """Take up a snapshot that a run with the same settings and seed made after this many episodes."""
        self.state, self.knowledge = restored(arrays, self.state, self._start)
        self.episodes = episodes
        self._play_for(0)

    def code_digest(self) -> str:
        """A digest of what a run computes, which changes with the code of the agent or of a sampled prior."""
        programs = first_state.trace(self.agent, self._start), _play.trace(*self._arguments(0))
        return "".join(digest_of(program.lower().as_text(), program.jaxpr) for program in programs)
