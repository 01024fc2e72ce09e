"""What the log itself shows: where it acted, and how."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.inference.pooled.dependence import dependence
from bayes_pips.io.text import TextFrame
from bayes_pips.mdp.logged import LoggedSteps
from bayes_pips.mdp.problem import Problem

# An action is taken not to be on offer at a stage that never has it, though its overall share predicts this many.
_MISSED = 10
# A stage's own actions are weighed against this many steps of the state's at all stages.
_FROM_OTHER_STAGES = 2


def shares(weights: np.ndarray) -> np.ndarray:
    """Action probabilities in proportion to weights. A state without any has none."""
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


class Experience(NamedTuple):
    """The log's `steps` in each cell, and the `visits` that inform it, which are every stage's if stages are alike.

    `decisions` marks the states in which an episode can go on. `by_stage` says that the behaviour depends on the stage.
    """

    problem: Problem
    steps: np.ndarray
    visits: np.ndarray
    decisions: np.ndarray
    by_stage: bool
    stationary: bool

    @classmethod
    def of(cls, problem: Problem, log: LoggedSteps, stationary: bool, stages_differ: bool) -> "Experience":
        shape = problem.available.shape
        steps = np.bincount(np.ravel_multi_index(log[1:4], shape), log.count, problem.available.size).reshape(shape)
        total, cells = np.broadcast_to(steps.sum(0), shape), np.nonzero(steps)
        ends = np.setdiff1d(log.next_state[log.terminated], log.next_state[~log.terminated])
        live = ~np.isin(np.arange(problem.states), ends) | total[0].any(-1) | (problem.initial > 0)
        by_stage = dependence(cells[1], cells[0], cells[2], steps[cells]).log_odds > 0
        decisions = live & problem.available.any(-1)
        return cls(
            problem, total if stationary else steps, steps if stages_differ else total, decisions, by_stage, stationary
        )

    @property
    def tried(self) -> np.ndarray:
        """The actions to recommend from: those with data, or where there are none, the next best kind."""
        by_stage = self.steps.sum(1, keepdims=True)
        expected = by_stage.sum(-1, keepdims=True) * by_stage.sum(0) / by_stage.sum()
        offered, ever = (by_stage > 0) | (expected < _MISSED), self.steps.any(0)
        allowed = available = self.problem.available
        for better in (offered, ever & offered, (self.visits > 0) & offered):
            allowed = np.where((available & better).any(-1, keepdims=True), available & better, allowed)
        return allowed

    @property
    def behaviour(self) -> np.ndarray:
        """The counts of the logged actions at each (stage, state), or failing those, at the state or anywhere."""
        weights = available = 1.0 * self.problem.available
        for steps in (shares(self.steps.sum((0, 1))), self.steps.sum(0), self.steps)[: 2 + self.by_stage]:
            weights = np.where((steps * available).any(-1, keepdims=True), steps * available, weights)
        return weights

    @property
    def habits(self) -> np.ndarray:
        """The behaviour's action probabilities, steadied where a stage has few steps."""
        overall = shares(self._replace(by_stage=False).behaviour)
        return shares(self.behaviour + _FROM_OTHER_STAGES * overall)

    def frame(self, cells: tuple[np.ndarray, ...], **columns: object) -> pd.DataFrame:
        """A table of these ([stage,] state, action), with their visits and the other columns."""
        stage, state, action = cells
        named = {"stage": stage, "state": self.named("states", state), "action": self.named("actions", action)}
        table = TextFrame({**named, "visits": np.round(self.visits[cells]).astype(int), **columns})
        return table.drop(columns="stage") if self.problem.objective.infinite else table

    def named(self, kind: str, indices: np.ndarray) -> np.ndarray:
        labels = getattr(self.problem.labels, kind)
        alike = len(set(map(type, labels))) == 1
        return pd.Series(list(labels), dtype=None if alike else object).to_numpy()[indices]
