"""The steps of the compiled loop, one at a time, for episodes that are played elsewhere."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from bayes_pips.agents.base import Agent, Policy
from bayes_pips.experiments.loop import Keys, begin_episode
from bayes_pips.experiments.studies.margins import checked_against_spread
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.io.steps import UNKNOWN
from bayes_pips.mdp.logged import Transitions
from bayes_pips.mdp.planning import Structure
from bayes_pips.mdp.rollout import PIECE, Episode
from bayes_pips.mdp.statistics import Tally
from bayes_pips.precision import compiled

# Episodes go in this many at a time, so that a table of any length needs no new compilation.
_BATCH = 32
# Each episode's states, actions, rewards, next states, and whether each stage was played.
Batch = Float[np.ndarray, "episode 5 stage"]


def _length(structure: Structure) -> int:
    return PIECE if structure.criterion.infinite else len(structure.available)


def batches(steps: Transitions, episode: np.ndarray, structure: Structure) -> Iterator[Batch]:
    """`episode` numbers the steps' episodes from 0, in order. A lone episode is a batch of one.

    Without a horizon, pieces of equal length take the episodes' place.
    """
    episode, place = (
        np.divmod(np.arange(len(episode)), PIECE) if structure.criterion.infinite else (episode, steps.stage)
    )
    columns = np.array([steps.state, steps.action, steps.reward, steps.next_state, steps.count]).T
    firsts = range(0, episode[-1] + 1, _BATCH)
    bounds = [0, len(episode)] if len(firsts) == 1 else [*np.searchsorted(episode, firsts), len(episode)]
    for first, rows in zip(firsts, map(slice, bounds, bounds[1:]), strict=True):
        batch = np.zeros((_BATCH if episode[-1] else 1, 5, _length(structure)))
        batch[episode[rows] - first, :, place[rows]] = columns[rows]
        yield batch


def _learnt(agent: Agent, state: Any, knowledge: Knowledge, batch: Any) -> tuple[Any, Tally]:
    def learn_one(index: Array, carry: tuple[Any, Tally]) -> tuple[Any, Tally]:
        before, rewards = replace(knowledge, tally=carry[1]), batch[index, 2]
        states, actions, _, next_states, alive = batch[index].astype(jnp.int32)
        played = Episode(states, actions, rewards, jnp.maximum(next_states, 0), alive > 0)
        # A step whose next state is unknown counts as a visit, with its reward, but not as a transition.
        counts = before.observe(played._replace(alive=played.alive & (next_states != UNKNOWN))).tally.counts
        tally = before.observe(played).tally._replace(counts=counts)
        return agent.update(carry[0], replace(knowledge, tally=tally), played), tally

    return jax.lax.fori_loop(0, batch[:, -1].any(-1).sum(), learn_one, (state, knowledge.tally))


_learn = compiled()(_learnt)


def learn(agent: Agent, state: Any, knowledge: Knowledge, batch: Batch) -> tuple[Any, Knowledge]:
    padded = batch if len(batch) == _BATCH else np.concatenate([batch, np.zeros((_BATCH - 1, *batch.shape[1:]))])
    state, tally = _learn(agent, state, knowledge, padded)
    return state, replace(knowledge, tally=tally)


@compiled()
def _propose(
    agent: Agent, state: Any, knowledge: Knowledge, batch: Any, keys: Keys, episode: int, least_std: float
) -> tuple[Any, ...]:
    state, tally = _learnt(agent, state, knowledge, batch)
    # The agent must go back to the cells whose few rewards a certificate will not yet trust.
    knowledge = checked_against_spread(replace(knowledge, tally=tally), least_std, noisier_too=False)
    policy, state, refreshed = begin_episode(agent, state, knowledge, keys, jnp.asarray(episode))
    return policy, state, replace(refreshed, tally=tally).learnt


def propose(
    agent: Agent,
    state: Any,
    knowledge: Knowledge,
    unlearnt: Batch | None,
    keys: Keys,
    episode: int,
    least_std: float,
    fits: bool,
) -> tuple[Policy, Any, Knowledge]:
    """Learn from one episode, if there is one, and begin the next. One compiled call costs half as much as two.

    `fits` says that an earlier call with these shapes had the memory.
    """
    batch = np.zeros((1, 5, _length(knowledge.structure))) if unlearnt is None else unlearnt
    policy, state, learnt = (_propose.unchecked if fits else _propose)(
        agent, state, knowledge, batch, keys, episode, least_std
    )
    return policy, state, knowledge.having(learnt)


@compiled()
def answers(agent: Agent, state: Any, knowledge: Knowledge) -> tuple[Policy, Policy]:
    """The agent's answer, and the empirical MDP's best policy."""
    return agent.recommend(state, knowledge.caught_up()), Agent().recommend((), knowledge.data)
