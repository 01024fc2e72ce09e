"""The statistics of a log, held as a list of the transitions that happened."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.sparse import Indices, SparseTable, Table, dense_if_small, entries, lookup
from bayes_pips.mdp.statistics import Statistics


class Transitions(NamedTuple):
    """One entry for each distinct (stage, state, action, next state, terminated), in that order.

    `next_state` is -1 where it was not logged. `reward` is the mean, and `scatter` the sum of squares around it.
    """

    stage: np.ndarray
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    reward: np.ndarray
    scatter: np.ndarray

    @property
    def indices(self) -> Indices:
        """Positions in a table over transitions. An unknown next state is taken as the first."""
        return self.stage, self.state, self.action, np.maximum(self.next_state, 0)

    def select(self, rows: np.ndarray) -> "Transitions":
        return Transitions(*(part[rows] for part in self))

    def merged(self) -> "Transitions":
        """The same data, sorted and with alike entries combined."""
        keys = (self.stage, self.state, self.action, self.next_state + 1, self.terminated)
        shape = tuple(int(key.max(initial=0)) + 1 for key in keys)
        group, distinct = pd.factorize(np.ravel_multi_index(keys, shape), sort=True)
        stage, state, action, following, terminated = np.unravel_index(distinct, shape)
        totals = pooled(group, len(distinct), self.count, self.reward, self.scatter)
        return Transitions(stage, state, action, following - 1, terminated > 0, *totals)


class LoggedSteps(NamedTuple):
    """One entry for each row of a log, in order of episode and stage. Summed, they give its `Transitions`.

    `episode` counts from 0 without gaps, and a row that cannot be tied to others is an episode of its own. `count` is
    how many identical episodes that one stands for. `next_state` is -1 where it is unknown. A stationary log's stages
    are all 0. The arrays may be read-only.
    """

    episode: np.ndarray
    stage: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    count: np.ndarray  # type: ignore[assignment]


@dataclass(frozen=True)
class Variable:
    """A column that holds a state or an action, or a part of one. `edges` are the cut points of its bins, if any.

    `labels` are its bins, or its values if it is one of several parts.
    """

    name: str
    edges: tuple[float, ...] = ()
    labels: tuple[Hashable, ...] = ()

    @cached_property
    def spellings(self) -> dict[str, Hashable]:
        return {str(label): label for label in self.labels}


@dataclass(frozen=True)
class Coding:
    """How a table's values became stages, states and actions, so that other tables and exports can follow it.

    `states` and `actions` list the variables for each stage of a `wide` table, and otherwise once for all stages.
    `step_values` has each stage's value in the column `step_name`. The rest are the keywords of `read_episodes`.
    """

    states: tuple[tuple[Variable, ...], ...] = ()
    actions: tuple[tuple[Variable, ...], ...] = ()
    wide: bool = False
    step_name: str = ""
    step_values: tuple[float, ...] = ()
    columns: tuple[tuple[str, Any], ...] = ()
    ignore: tuple[str, ...] = ()
    missing: tuple[str, ...] | None = None

    @cached_property
    def has_times(self) -> bool:
        """Whether the steps do anything but count from 0 or 1."""
        return all(self.step_values != tuple(range(first, first + len(self.step_values))) for first in (0, 1))

    @cached_property
    def has_bins(self) -> bool:
        return any(variable.edges for variables in self.states + self.actions for variable in variables)

    def variables(self, kind: str, stage: int | None) -> tuple[tuple[Variable, ...], ...]:
        """What the "states" or "actions" may be made of at a stage, or at any."""
        stages = getattr(self, kind)
        return stages[stage : stage + 1] if self.wide and stage is not None else stages


def pooled(
    group: np.ndarray, groups: int, count: np.ndarray, mean: np.ndarray, scatter: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's count, mean and scatter. Offsets from a member keep a reward that never varies exact."""
    member = np.zeros(groups)
    member[group] = mean
    offset = mean - member[group]
    total = np.bincount(group, count, groups)
    shift = np.bincount(group, count * offset, groups) / np.where(total > 0, total, 1)
    return total, member + shift, np.bincount(group, scatter + count * (offset - shift[group]) ** 2, groups)


class LogStatistics(Statistics):
    """`Statistics` whose dense arrays are made on first use. Make one with `read_episodes`.

    A step whose next state was not logged counts in `visits` and the rewards, but not in `transition_counts`.
    `two_valued` says that every reward is one of the `reward_extremes`. `starts` counts the episodes' first states,
    unless the start was given. `episodes` is None if the log does not show them. `notes` say what was inferred.
    `receipts()` gives the digests by which a study knows these episodes if it is told them again.
    `steps` holds the rows themselves, or is None where only their sums are kept. `coding` ties the labels to the
    table's own values.
    """

    def __init__(
        self,
        problem: Problem,
        transitions: Transitions,
        *,
        reward_extremes: tuple[float, float] = (0.0, 0.0),
        two_valued: bool = False,
        starts: np.ndarray | None = None,
        range_declared: bool = False,
        stationary: bool = False,
        episodes: int | None = None,
        notes: tuple[str, ...] = (),
        reward_bounds: tuple[float, float] | None = None,
        receipts: Callable[[], Any] = dict,
        steps: LoggedSteps | None = None,
        coding: Coding | None = None,
    ) -> None:
        self.problem, self.transitions, self.starts, self.stationary = problem, transitions, starts, stationary
        self.reward_extremes, self.two_valued, self.reward_bounds = reward_extremes, two_valued, reward_bounds
        self.range_declared, self.episodes, self.notes, self.receipts = range_declared, episodes, notes, receipts
        self.steps, self.coding = steps, coding or Coding()

    @cached_property
    def _cells(self) -> tuple[np.ndarray, ...]:
        data, shape = self.transitions, self.problem.available.shape
        cell = np.ravel_multi_index(data[:3], shape)
        return tuple(part.reshape(shape) for part in pooled(cell, math.prod(shape), *data[5:]))

    @cached_property
    def counts(self) -> Table:  # type: ignore[override]
        shape, data = (*self.problem.available.shape, self.problem.states), self.transitions
        data = data.select(data.next_state >= 0)
        return dense_if_small(SparseTable.of(shape, data[:4], data.count))

    @property
    def visits(self) -> np.ndarray:  # type: ignore[override]
        return self._cells[0]

    @property
    def reward_means(self) -> np.ndarray:  # type: ignore[override]
        return self._cells[1]

    @cached_property
    def reward_squares(self) -> np.ndarray:  # type: ignore[override]
        visits, means, scatter = self._cells
        return scatter + visits * means**2


def transitions_of(statistics: Statistics) -> Transitions:
    """The transitions behind any statistics. Dense ones tie no reward to a next state, so all share their cell's."""
    if isinstance(statistics, LogStatistics):
        return statistics.transitions
    (index, count), continuation = entries(statistics.counts), statistics.problem.continuation
    visits, means = statistics.visits[index[:3]], statistics.reward_means[index[:3]]
    squares = statistics.reward_squares
    variances = 0 * means if squares is None else np.maximum(squares[index[:3]] / visits - means**2, 0)
    variances[variances < 1e-13 * means**2] = 0
    goes_on = 1.0 if continuation is None else lookup(continuation, index)
    shares = np.concatenate([count * goes_on, count * (1 - goes_on)])
    ended = np.repeat([False, True], len(count))
    stage, state, action, next_state, means, variances = (np.tile(part, 2) for part in (*index, means, variances))
    both = Transitions(stage, state, action, next_state, ended, shares, means, shares * variances)
    return both.select(shares > 0).merged()
