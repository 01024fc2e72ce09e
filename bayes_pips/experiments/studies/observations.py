"""What a study has been told, free of any model. It is all that is needed to start again under another."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayes_pips.io.receipts import digest
from bayes_pips.io.steps import UNKNOWN, Steps
from bayes_pips.mdp.logged import LogStatistics, Transitions

# Tables wait to be merged until there are this many, or until one is long.
_WAITING_TABLES, _LONG_TABLE = 256, 1000
_NO_TRANSITIONS = Transitions._make(np.zeros(0, kind) for kind in [int] * 4 + [bool] + [float] * 3)


@dataclass(frozen=True, eq=False)
class Observations:
    """`starts` counts the episodes' first states. `values` holds the least and the greatest reward, and a third if
    there is one. `unexplained` are the states in which episodes stopped early with no word of why.
    """

    starts: np.ndarray
    episodes: int = 0
    values: tuple[float, ...] = ()
    unexplained: tuple[int, ...] = ()
    merged: Transitions = _NO_TRANSITIONS
    waiting: tuple[Steps, ...] = field(default=(), repr=False)

    @classmethod
    def of_log(cls, log: LogStatistics, states: int) -> "Observations":
        """Next states from `states` on stand for an end in a state that was not logged."""
        data, (low, high) = log.transitions, log.reward_extremes
        data = data._replace(next_state=np.where(data.next_state < states, data.next_state, UNKNOWN)).merged()
        starts = np.bincount(data.state, data.count * (data.stage == 0), states)
        episodes = log.episodes or int(starts.sum())
        if (objective := log.problem.objective).infinite:
            # The one stage holds every step, and not the first alone.
            episodes = log.episodes or math.ceil(episodes / objective.steps(1))
            starts = 0 * starts if log.starts is None else log.starts[:states]
        values = sorted({low, high, low if log.two_valued else (low + high) / 2})
        return cls(starts, episodes, tuple(values), (), data)

    def adding(self, steps: Steps, unexplained: Collection[int]) -> "Observations":
        values = sorted({*self.values, *steps.reward.tolist()})
        first = steps.stage == 0
        observations = Observations(
            self.starts
            + np.bincount(steps.state[first], None if steps.counts is None else steps.counts[first], len(self.starts)),
            self.episodes + steps.episodes,
            (*values[:-1][:2], values[-1]),
            tuple({*self.unexplained, *unexplained}),
            self.merged,
            (*self.waiting, steps),
        )
        return (
            observations
            if len(observations.waiting) < _WAITING_TABLES and len(steps.state) < _LONG_TABLE
            else observations.compact()
        )

    def compact(self) -> "Observations":
        return replace(self, merged=self.transitions, waiting=())

    @cached_property
    def transitions(self) -> Transitions:
        if not self.waiting:
            return self.merged
        return Transitions(
            *map(np.concatenate, zip(self.merged, *map(as_transitions, self.waiting), strict=True))
        ).merged()

    def digest(self) -> int:
        """The same whenever the data are."""
        return digest(np.concatenate([[self.episodes], *self.transitions], dtype=float))


def as_transitions(steps: Steps) -> Transitions:
    """One entry for each step, in the steps' order."""
    counts = np.ones(len(steps.state)) if steps.counts is None else steps.counts
    cells = (steps.model_stage, steps.state, steps.action, steps.next_state)
    return Transitions(*cells, steps.terminated, counts, steps.reward, 0 * counts)
