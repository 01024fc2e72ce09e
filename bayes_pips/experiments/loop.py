"""The compiled loop: one agent and one seed, for any stretch of episodes.

Each episode's randomness comes from the seed and the episode's number, and each seed runs by itself. So a run
does not depend on its batch, on its checkpoints or on where it was paused.
"""

import time
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.checks import require_program_memory
from bayes_pips.experiments.runs import Run, Setup, bytes_of
from bayes_pips.experiments.snapshots import restored, snapshot
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.io.archives import Arrays
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters, Structure, policy_value
from bayes_pips.mdp.rollout import Simulator, rollout
from bayes_pips.mdp.solution import Solution, solve, true_model
from bayes_pips.parallel import Advance, next_stretch
from bayes_pips.precision import compiled
from bayes_pips.tracing import digest_of

# A first stretch of episodes plans over at most this many transitions, which takes well under a second.
_FIRST_ENTRIES = 2**24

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


class World(NamedTuple):
    """The true MDP, which plays the episodes and scores the answers. `gaps` are V* − Q*."""

    simulator: Simulator
    structure: Structure
    parameters: Parameters
    gaps: Float[Array, "stage state action"]

    @classmethod
    def of(cls, mdp: MDP, solution: Solution) -> "World":
        simulator, (structure, parameters) = Simulator.of(mdp), true_model(mdp)
        gaps = np.where(mdp.available, solution.values[..., None] - solution.q, 0)
        return cls(simulator, *jax.device_put((structure._replace(layout=simulator.layout), parameters, gaps)))


@compiled(donate_argnums=3)
def _play(
    agent: Agent, state: Any, prior: Knowledge, learnt: Any, world: World, keys: Keys, done: int, last: int
) -> tuple[Any, Any, Policy, Array]:
    """Gives the state, what is learnt, the answer, and its value and the regret followed by the agent's report."""

    def play_one(episode: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        policy, state, known = begin_episode(agent, carry[0], prior.having(carry[1]), keys, episode)
        played = rollout(jax.random.fold_in(keys[2], episode), world.simulator, policy)
        known = known.observe(played)
        return agent.update(state, known, played), known.learnt

    state, learnt = jax.lax.fori_loop(done + 1, last + 1, play_one, (state, learnt))
    knowledge = prior.having(learnt)
    answer = agent.recommend(state, knowledge).astype(jnp.int32)
    value, regret = policy_value(world.structure, world.parameters, answer), (knowledge.tally.visits * world.gaps).sum()
    report = agent.report(state)
    return state, learnt, answer, jnp.array([value, regret, *(report[name] for name in sorted(report))], float)


class EpisodicSetup(Setup):
    """Its options are `blocks`, the `threads` that run at once, and whether records are `listed`."""

    def __init__(self, mdp: MDP, agent: Agent, **options: Any) -> None:
        super().__init__(mdp, agent, **options)
        self.solution, self.start = solve(mdp), starting_knowledge(self.model, mdp.likelihood_std)
        self.world, self.player = World.of(mdp, self.solution), jax.device_put(agent)
        self.first_stretch = int(np.clip(_FIRST_ENTRIES // self.start.tally.counts.size, 1, Setup.first_stretch))
        self.prior = replace(self.start, tally=None)  # type: ignore[arg-type]
        self._state = first_state.eval_shape(agent, self.start)
        self.reported = ["value", "regret", *sorted(jax.eval_shape(agent.report, self._state))]

    def _traced(self) -> Any:
        return _play.trace(self.player, self._state, self.prior, self.start.learnt, self.world, keys_of(0), 0, 0)

    @cached_property
    def program(self) -> Any:
        program, threads = self._traced().lower().compile(), self.options["threads"]
        require_program_memory(
            program,
            f"{type(self.agent).__name__} on {self.mdp!r}" + f", on {threads} threads," * (threads > 1),
            "Declare the prior's support, share its stages, use an epsilon above 0 or pass workers=1.",
            threads,
        )
        return program

    def new_run(self, seed: int) -> "EpisodicRun":
        return EpisodicRun(self, seed)

    @property
    def run_bytes(self) -> int:
        return bytes_of((self._state, self.start.learnt))

    def code_digest(self) -> str:
        programs = first_state.trace(self.agent, self.start), self._traced()
        return "".join(digest_of(program.lower().as_text(), program.jaxpr) for program in programs)


class EpisodicRun(Run):
    def __init__(self, setup: EpisodicSetup, seed: int) -> None:
        self._setup, self._program, self.seed, self.episodes = setup, setup.program, seed, 0
        self._keys, self._stretch = keys_of(seed), setup.first_stretch
        # The loop writes over what is learnt, so each run has its own copy.
        self._learnt = jax.device_put(setup.start.learnt, may_alias=False)
        self.state = first_state(setup.agent, self.knowledge)

    @property
    def knowledge(self) -> Knowledge:
        """Valid until the run plays on."""
        return self._setup.prior.having(self._learnt)

    def play_until(self, episodes: int, advance: Advance) -> None:
        while self.episodes < episodes:
            started, played = time.perf_counter(), min(episodes - self.episodes, self._stretch)
            self._play_for(played)
            self._stretch = next_stretch(played, time.perf_counter() - started)
            advance(played)

    def _play_for(self, episodes: int) -> None:
        setup, last = self._setup, self.episodes + episodes
        arguments = setup.player, self.state, setup.prior, self._learnt, setup.world, self._keys, self.episodes, last
        self.state, self._learnt, policy, numbers = self._program(*arguments)
        self.policy, self.numbers = np.asarray(policy), dict(zip(setup.reported, np.asarray(numbers), strict=True))
        self.episodes = last

    def record(self) -> Arrays:
        knowledge, record = self.knowledge, {"policy": self.policy, **self.numbers}
        counts, visits, sums, squares = map(np.asarray, knowledge.tally)
        if not self._setup.options["listed"]:
            dense = knowledge.by_next_state(counts.astype(np.int32))
            means = sums / np.maximum(visits, 1)
            return record | {"transition_counts": dense, "reward_means": means, "reward_squares": squares.copy()}
        (where, seen), cells = knowledge.layout.entries(counts), np.flatnonzero(visits > 0)
        return record | {
            "visited_transitions": np.ravel_multi_index(where, (*visits.shape, visits.shape[1])),
            "visited_transition_counts": seen.astype(np.int32),
            "visited_cells": cells,
            "visited_reward_means": sums.flat[cells] / visits.flat[cells],
            "visited_reward_squares": squares.flat[cells],
        }

    def snapshot(self) -> Arrays:
        return snapshot(self.state, self.knowledge, self._setup.start)

    def resume(self, arrays: Arrays, episodes: int) -> None:
        self.state, knowledge = restored(arrays, self.state, self._setup.start)
        self._learnt, self.episodes = jax.device_put(knowledge.learnt, may_alias=False), episodes
        self._play_for(0)
