"""The compiled loop: one agent on one seed or a batch of them, for any stretch of episodes.

Each episode's randomness comes from the seed and the episode's number. So a run does not depend on its batch, on its
checkpoints or on where it was paused.
"""

import bisect
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.experiments.batches import batch_of_seeds, stacked, unstacked
from bayes_pips.experiments.runs import Run, Setup, bytes_of
from bayes_pips.experiments.snapshots import restored, snapshot
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.inference.samplers import as_key, key_words, seeded
from bayes_pips.io.archives import Arrays
from bayes_pips.mdp.following import policy_value
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import Parameters, Structure, choices
from bayes_pips.mdp.rollout import Episode, Simulator, learn_from_episode
from bayes_pips.mdp.solution import Solution, staged_solution, true_model
from bayes_pips.parallel import Advance, next_stretch
from bayes_pips.precision import compiled

# A first stretch of episodes plans over at most this many transitions, which takes well under a second.
_FIRST_ENTRIES = 2**24
# On a small MDP a call costs as much as tens of episodes, so it covers as many checkpoints as fit in these bytes.
_RECORDS_BYTES, _MAX_STOPS = 2**19, 24

# A run's keys: for its posterior's chain, for its agent and for the world.
Keys = tuple[PRNGKeyArray, ...]


def keys_of(seed: int | Sequence[int]) -> Keys:
    """With a seed axis, for a list of seeds."""
    generators = map(seeded, np.ravel(seed).tolist())
    words = [(key_words(each), key_words(each, wide=True), key_words(each)) for each in generators]
    agent, world, chain = (as_key(np.reshape(part, (*np.shape(seed), -1))) for part in zip(*words, strict=True))
    return chain, agent, world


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
    """The true MDP, which plays the episodes and scores the answers. `gaps` are V* − Q*, discounted."""

    simulator: Simulator
    structure: Structure
    parameters: Parameters
    gaps: Float[Array, "stage state action"]


def solved(mdp: MDP) -> tuple[Solution, World]:
    solution, simulator, (structure, parameters) = staged_solution(mdp), Simulator.of(mdp), true_model(mdp)
    gaps = np.where(mdp.staged_available, solution.values[..., None] - solution.q, 0) * mdp.objective.weights(
        mdp.stages
    )
    return solution, World(simulator, *jax.device_put((structure._replace(layout=simulator.layout), parameters, gaps)))


class Records(NamedTuple):
    """At each stop: the answer, its value and the regret followed by the agent's report, and perhaps the tally."""

    policy: Any
    numbers: Any
    tally: Any


@compiled(donate_argnums=(1, 3))
def _play(
    agent: Agent, state: Any, prior: Knowledge, learnt: Any, world: World, keys: Keys, stops: Int[Array, "stop"]
) -> tuple[Any, Any, Records]:
    """From the episode `stops[0]` to each of the others, up to the first that is negative.

    If the keys have a seed axis, so have the state, what is learnt and each stop's record. With room for one stop
    only, its tally is the one that is learnt, and is not copied.
    """

    def play_one(keys: Keys, episode: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        policy, state, known = begin_episode(agent, carry[0], prior.having(carry[1]), keys, episode)
        world_key = jax.random.fold_in(keys[2], episode)
        return learn_from_episode(world_key, world.simulator, policy, learn, (state, known.learnt))

    def learn(carry: tuple[Any, Any], played: Episode) -> tuple[Any, Any]:
        known = prior.having(carry[1]).observe(played)
        return agent.update(carry[0], known, played), known.learnt

    def record(state: Any, learnt: Any) -> Records:
        knowledge, report = prior.having(learnt), agent.report(state)
        available, tally = world.structure.available, knowledge.tally
        answer = jnp.broadcast_to(agent.recommend(state, knowledge), available.shape[:2]).astype(jnp.int32)
        playable = (choices(world.structure, answer).any(-1) == available.any(-1)).all()
        value = jnp.where(playable, policy_value(world.structure, world.parameters, answer), jnp.nan)
        regret = (tally.visits * world.gaps).sum()
        numbers = jnp.array([value, regret, *(report[name] for name in sorted(report))], float)
        return Records(answer, numbers, tally._replace(counts=tally.counts.astype(jnp.int32)) if room > 1 else None)

    def play_to_stop(index: Array, carry: tuple[Any, Any, Records]) -> tuple[Any, Any, Records]:
        state, learnt = jax.lax.fori_loop(stops[index] + 1, stops[index + 1] + 1, partial(play_one, keys), carry[:2])
        put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
        return state, learnt, jax.tree.map(put, carry[2], record(state, learnt))

    if keys[0].ndim:
        play_one, record = jax.vmap(play_one, (0, None, 0)), jax.vmap(record)
    room, record = len(stops) - 1, jax.jit(record)
    blank = jax.tree.map(lambda row: jnp.zeros((room, *row.shape), row.dtype), record.eval_shape(state, learnt))
    return jax.lax.fori_loop(0, (stops[1:] >= 0).sum() if room > 1 else 1, play_to_stop, (state, learnt, blank))


class EpisodicSetup(Setup):
    """Its option `listed` says whether records hold only where a run has been, and `seeds_a_thread` allows batches.

    `truth` saves solving the MDP again.
    """

    records_tally = True

    def __init__(self, mdp: MDP, agent: Agent, truth: tuple[Solution, World] | None = None, **options: Any) -> None:
        super().__init__(mdp, agent, **options)
        (self.solution, self.world), self.player = truth or solved(mdp), jax.device_put(agent)
        self.start = replace(starting_knowledge(self.model, mdp.likelihood_std), simulated=True)
        self.batch = batch_of_seeds(agent, self.start, options.get("seeds_a_thread"))
        fitting = _RECORDS_BYTES // bytes_of(self.start.tally)
        self.stops = int(np.clip(fitting, 1, _MAX_STOPS)) if self.records_tally else 1
        self.first_stretch = int(np.clip(_FIRST_ENTRIES // self.start.tally.counts.size, 1, Setup.first_stretch))
        self.prior = replace(self.start, tally=None)  # type: ignore[arg-type]
        self.state_shapes = first_state.eval_shape(agent, self.start)
        self.reported = ["value", "regret", *sorted(jax.eval_shape(agent.report, self.state_shapes))]

    def padded(self, by_seed: Sequence[Any]) -> list[Any]:
        """A short batch repeats its last seed, so that one compilation serves all."""
        return [*by_seed, *[by_seed[-1]] * (self.batch - len(by_seed))]

    def keys(self, seeds: Sequence[int]) -> Keys:
        return keys_of(seeds[0] if self.batch == 1 else self.padded(seeds))

    def calls(self) -> list[tuple[Any, ...]]:
        keys = self.keys([0])
        state, learnt = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((*keys[0].shape, *leaf.shape), leaf.dtype),
            (self.state_shapes, self.start.learnt),
        )
        arguments = self.player, state, self.prior, learnt, self.world, keys, np.zeros(self.stops + 1, np.int64)
        return [(first_state, self.agent, self.start), (_play, *arguments)]

    def new_run(self, seeds: Sequence[int]) -> "EpisodicRun":
        return EpisodicRun(self, seeds)

    @property
    def run_bytes(self) -> int:
        return bytes_of((self.state_shapes, self.start.learnt))


class EpisodicRun(Run):
    def __init__(self, setup: EpisodicSetup, seeds: Sequence[int]) -> None:
        self._setup, self.seeds, self.episodes = setup, seeds, 0
        self._keys, self._stretch = setup.keys(seeds), setup.first_stretch
        self._begin([(first_state(setup.agent, setup.start), setup.start.learnt)])

    def _begin(self, by_seed: Sequence[Any]) -> None:
        # The loop writes over the state and what is learnt, so each run has its own copy.
        self._state, self._learnt = jax.device_put(stacked(self._setup.padded(by_seed)), may_alias=False)

    def _by_seed(self, tree: Any) -> list[Any]:
        return unstacked(tree, self._setup.batch)[: len(self.seeds)]

    @property
    def knowledge(self) -> Knowledge:
        """Valid until the run plays on."""
        return self._setup.prior.having(self._learnt)

    def play(self, goal: int, checkpoints: Sequence[int], advance: Advance) -> Iterator[tuple[int, list[Arrays]]]:
        while checkpoints or self.episodes < goal:
            started, before, room = time.perf_counter(), self.episodes, self._setup.stops
            end = min(goal, before + self._stretch)
            due = checkpoints[: min(bisect.bisect_right(checkpoints, end), room)]
            self._play_through([*due, end][: room if not due or due[-1] < end else len(due)])
            self._stretch = next_stretch(self.episodes - before, time.perf_counter() - started)
            yield from ((episode, self._records_at(index)) for index, episode in enumerate(due))
            checkpoints = checkpoints[len(due) :]
            advance(self.episodes - before)

    def _play_through(self, stops: Sequence[int]) -> None:
        setup, self._last = self._setup, len(stops) - 1
        padded = np.array([self.episodes, *stops, *[-1] * (setup.stops - len(stops))], np.int64)
        arguments = setup.player, self._state, setup.prior, self._learnt, setup.world, self._keys, padded
        self._state, self._learnt, records = _play.unchecked(*arguments)
        self._records, self.episodes = jax.tree.map(np.asarray, records), stops[-1]
        for unplayable in self._records.policy[np.isnan(self._records.numbers[..., 0])]:
            setup.mdp.problem.policy(unplayable)

    @property
    def policies(self) -> list[np.ndarray]:
        """The agent's answers now."""
        return self._by_seed(self._records.policy[self._last])

    def records(self) -> list[Arrays]:
        return self._records_at(self._last)

    def _records_at(self, stop: int) -> list[Arrays]:
        policy, numbers, tally = jax.tree.map(lambda rows: rows[stop], self._records)
        tally = tally or jax.tree.map(np.asarray, self.knowledge.tally)
        return [self._as_arrays(*record) for record in self._by_seed((policy, numbers, tally))]

    def _as_arrays(self, policy: np.ndarray, numbers: np.ndarray, tally: Any) -> Arrays:
        knowledge, (counts, visits, sums, squares) = self._setup.prior, tally
        record = {"policy": policy, **dict(zip(self._setup.reported, numbers, strict=True))}
        if not self._setup.options["listed"]:
            dense = knowledge.by_next_state(counts.astype(np.int32, copy=False))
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

    def snapshots(self) -> list[Arrays]:
        setup, by_seed = self._setup, self._by_seed((self._state, self._learnt))
        return [snapshot(state, setup.prior.having(learnt), setup.start) for state, learnt in by_seed]

    def resume(self, snapshots: Sequence[Arrays], episodes: int) -> None:
        blank = self._by_seed(self._state)[0]
        by_seed = [restored(arrays, blank, self._setup.start) for arrays in snapshots]
        self._begin([(state, knowledge.learnt) for state, knowledge in by_seed])
        self.episodes = episodes
        self._play_through([episodes])
