"""The compiled loop for a continuing task: one agent and one seed.

Each step's randomness comes from the seed and the step's number, and each plan's from the episode's number. Sums
grow one step at a time. So a run does not depend on its batch or on its checkpoints.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from bayes_pips.agents.continuing import ContinuingAgent, RunState
from bayes_pips.experiments.runs import Run, Setup, bytes_of
from bayes_pips.experiments.snapshots import restored, snapshot
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.io.archives import Arrays
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.policy_iteration import AverageReward
from bayes_pips.mdp.rollout import Simulator, pick
from bayes_pips.mdp.statistics import Tally
from bayes_pips.parallel import Advance, next_stretch
from bayes_pips.precision import compiled

# Random numbers are drawn for this many steps at once.
_BLOCK = 256
# A call costs as much as thousands of steps, so each covers up to this many checkpoints.
_STOPS = 32


class Record(NamedTuple):
    """A run's running totals, and its likeliest actions, at each checkpoint."""

    visits: Any
    rewards: Any
    policy: Any
    episodes: Any
    unconverged: Any


def _exhausted(run: RunState, visits: Array, state: Array) -> Bool[Array, ""]:
    return (visits[0, state] >= run.limits[state]).any()


def _new_episode(agent: ContinuingAgent, run: RunState, keys: PRNGKeyArray) -> RunState:
    posterior_key, agent_key = jax.random.split(jax.random.fold_in(keys, run.episodes))
    knowledge = agent.refreshed(run.knowledge, posterior_key)
    plan = agent.plan(knowledge, run.weights, run.steps + 1.0, agent_key)
    visits, available = knowledge.tally.visits[0], knowledge.structure.available[0]
    if jnp.shape(plan.weights) != visits.shape:
        raise ValueError(
            f"A plan's weights must have shape (state, action) = {visits.shape}, not {plan.weights.shape}."
        )
    # An unavailable action has no outcomes to draw from, so whatever the plan says, it is never played.
    weights = jnp.where(available & (plan.weights > 0), plan.weights, 0).astype(float)
    usable = weights.any(-1, keepdims=True) | ~available.any(-1, keepdims=True)
    weights = jnp.where(usable, weights, available)
    return run._replace(
        knowledge=knowledge,
        weights=weights,
        limits=jnp.where(weights > 0, visits + jnp.maximum(visits, 1), jnp.inf),
        began=run.steps,
        deadline=run.steps + jnp.maximum(agent.longest_episode(run.steps - run.began), 1).astype(float),
        episodes=run.episodes + 1,
        unconverged=run.unconverged + ~(usable.all() & plan.converged),
    )


def _walk(run: RunState, simulator: Simulator, key: PRNGKeyArray, last: Array) -> RunState:
    """Follow the policy to the end of the episode, of the block or of the stretch."""
    block = run.steps // _BLOCK
    path_key, noise_key = jax.random.split(jax.random.fold_in(key, block))
    uniforms = jax.random.uniform(path_key, (_BLOCK, 3))
    noise = simulator.reward_std * jax.random.normal(noise_key, (_BLOCK,), jnp.float32)
    stop = jnp.minimum(jnp.minimum(last, jnp.ceil(run.deadline)) - block * _BLOCK, _BLOCK).astype(int)
    policy, layout = jnp.cumsum(run.weights, -1), run.knowledge.layout

    def step(carry: tuple[Array, Array, Tally]) -> tuple[Array, Array, Tally]:
        index, state, tally = carry
        cell = (0, state, pick(policy[state], uniforms[index, 0]))
        outcome = simulator.outcome(*cell, uniforms[index, 1])
        reached, reward = simulator.next_state[outcome], simulator.reward[outcome] + noise[index]
        tally = Tally(
            _add(tally.counts, (0, *layout.locate(*cell, reached)), 1),
            _add(tally.visits, cell, 1),
            _add(tally.reward_sums, cell, reward),
            _add(tally.reward_squares, cell, reward**2),
        )
        if run.knowledge.structure.continuation is not None:
            restart = pick(simulator.start_thresholds, uniforms[index, 2])
            reached = jnp.where(simulator.terminated[outcome], restart, reached)
        return index + 1, reached, tally

    def goes_on(carry: tuple[Array, Array, Tally]) -> Array:
        return (carry[0] < stop) & ~_exhausted(run, carry[2].visits, carry[1])

    index, state, tally = jax.lax.while_loop(goes_on, step, (run.steps % _BLOCK, run.state, run.knowledge.tally))
    return run._replace(knowledge=replace(run.knowledge, tally=tally), state=state, steps=block * _BLOCK + index)


def _add(table: Array, index: tuple[Any, ...], amount: Any) -> Array:
    index = tuple(jnp.asarray(part, jnp.int32) for part in index)
    old = jax.lax.dynamic_slice(table, index, (1,) * table.ndim, allow_negative_indices=False)
    return jax.lax.dynamic_update_slice(table, old + amount, index, allow_negative_indices=False)


@compiled()
def _play(
    agent: ContinuingAgent, run: RunState, simulator: Simulator, keys: tuple[PRNGKeyArray, ...], stops: Array
) -> tuple[RunState, Record]:
    def is_over(run: RunState) -> Array:
        return (run.steps >= run.deadline) | _exhausted(run, run.knowledge.tally.visits, run.state)

    def play_until(run: RunState, last: Array) -> tuple[RunState, Record]:
        def play_episode(run: RunState) -> RunState:
            run = jax.lax.cond(is_over(run), lambda: _new_episode(agent, run, keys[0]), lambda: run)
            return jax.lax.while_loop(
                lambda run: (run.steps < last) & ~is_over(run), lambda run: _walk(run, simulator, keys[1], last), run
            )

        run = jax.lax.while_loop(lambda run: run.steps < last, play_episode, run)
        tally = run.knowledge.tally
        return run, Record(
            tally.visits[0], tally.reward_sums.sum(), run.weights.argmax(-1), run.episodes, run.unconverged
        )

    return jax.lax.scan(play_until, run, stops)


class ContinuingSetup(Setup):
    """Its rows are never in blocks, as UCRL2 sorts whole rows. Its seeds replan at different steps, and run alone."""

    agent: ContinuingAgent
    first_stretch = 1024

    def __init__(self, mdp: MDP, agent: ContinuingAgent, **options: Any) -> None:
        super().__init__(mdp, agent, **(options | {"blocks": False}))
        start, self.simulator = agent.starting_knowledge(self.model, mdp.likelihood_std), Simulator.of(mdp)
        self.player = jax.device_put(agent)
        self.start = replace(start, structure=start.structure._replace(criterion=AverageReward()))

    def begin(self, seed: int) -> tuple[RunState, tuple[PRNGKeyArray, ...]]:
        generator, initial, cells = seeded(seed), self.mdp.initial, np.zeros(self.mdp.available.shape[1:])
        keys = random_key(generator), random_key(generator, wide=True)
        state, zero = np.int32(generator.choice(len(initial), p=initial)), np.int64(0)
        fields: Any = (self.start, state, zero, cells, cells, zero, np.float64(0), zero, zero)
        return RunState(*fields), keys

    def calls(self) -> list[tuple[Any, ...]]:
        state, keys = self.begin(0)
        return [(_play, self.player, state, self.simulator, keys, np.zeros(_STOPS, np.int64))]

    def new_run(self, seeds: Sequence[int]) -> "ContinuingRun":
        return ContinuingRun(self, *seeds)

    @property
    def run_bytes(self) -> int:
        return bytes_of(self.start)


class ContinuingRun(Run):
    def __init__(self, setup: ContinuingSetup, seed: int) -> None:
        self._setup, self._stretch, self.episodes = setup, setup.first_stretch, 0
        self._state, self._keys = setup.begin(seed)

    def _play_through(self, stops: np.ndarray) -> list[list[Arrays]]:
        setup = self._setup
        self._state, recorded = _play.unchecked(setup.player, self._state, setup.simulator, self._keys, stops)
        self.episodes, (visits, *rest) = int(stops[-1]), map(np.asarray, recorded)
        columns = (visits.astype(np.int32), rest[0], *(column.astype(np.int32) for column in rest[1:]))
        return [[dict(zip(Record._fields, record, strict=True))] for record in zip(*columns, strict=True)]

    def play(self, goal: int, checkpoints: Sequence[int], advance: Advance) -> Iterator[tuple[int, list[Arrays]]]:
        times = np.array(checkpoints, np.int64)
        while len(times) or self.episodes < goal:
            started, before = time.perf_counter(), self.episodes
            stops = np.append(times[:_STOPS], goal).take(np.arange(_STOPS), mode="clip")
            records = self._play_through(np.minimum(stops, before + self._stretch))
            reached = min(int(np.searchsorted(times, self.episodes, "right")), _STOPS)
            self._stretch = next_stretch(self.episodes - before, time.perf_counter() - started)
            yield from zip(times[:reached].tolist(), records, strict=False)
            times = times[reached:]
            advance(self.episodes - before)

    def records(self) -> list[Arrays]:
        return self._play_through(np.full(_STOPS, self.episodes))[0]

    def snapshots(self) -> list[Arrays]:
        return [snapshot(self._state._replace(knowledge=None), self._state.knowledge, self._setup.start)]  # type: ignore[arg-type]

    def resume(self, snapshots: Sequence[Arrays], episodes: int) -> None:
        state, knowledge = restored(snapshots[0], self._state._replace(knowledge=None), self._setup.start)  # type: ignore[arg-type]
        self._state, self.episodes = state._replace(knowledge=knowledge), episodes
