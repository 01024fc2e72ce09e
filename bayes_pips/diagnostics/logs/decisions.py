"""What a log and its posterior say of each decision, as tables in the user's labels."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.diagnostics.logs.forecast import Plan
from bayes_pips.inference.pooled.fit import PooledModel
from bayes_pips.io.text import TextFrame
from bayes_pips.mdp.problem import Problem

PRIOR_ALONE = "prior alone"
# An action is taken not to be on offer at a stage that never has it, though its overall share predicts this many.
_MISSED = 10
# Rarer decisions, and smaller shares, are left out of the short lists.
_NEGLIGIBLE = 1e-4


class Experience(NamedTuple):
    """The log's `steps` in each cell, and the `visits` that inform it, which are every stage's if stages are shared.

    `decisions` marks the states in which an episode can go on.
    """

    problem: Problem
    steps: np.ndarray
    visits: np.ndarray
    decisions: np.ndarray

    @classmethod
    def of(cls, model: PooledModel, stationary: bool) -> "Experience":
        data, problem = model.data, model.data.problem
        steps = np.zeros(problem.available.shape)
        np.add.at(steps, data.steps[:3], data.steps.count)
        total = np.broadcast_to(steps.sum(0), steps.shape)
        ends = np.setdiff1d(data.next_state[~data.goes_on], data.next_state[data.goes_on])
        live = ~np.isin(np.arange(problem.states), ends) | total[0].any(-1) | (problem.initial > 0)
        decisions = live & problem.available.any(-1)
        return cls(problem, total if stationary else steps, total if model.shared_stages else steps, decisions)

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
        """The actions logged at each (stage, state), or else at the state. Their shares have the episodes' value."""
        weights = available = 1.0 * self.problem.available
        for steps in (self.steps.sum(0), self.steps):
            weights = np.where((steps * available).any(-1, keepdims=True), steps * available, weights)
        return weights

    def frame(self, cells: tuple[np.ndarray, ...], **columns: object) -> pd.DataFrame:
        """A table of these (stage, state, action), with their visits and the other columns."""
        stage, state, action = cells
        named = {"stage": stage, "state": self.named("states", state), "action": self.named("actions", action)}
        return TextFrame({**named, "visits": np.round(self.visits[cells]).astype(int), **columns})

    def named(self, kind: str, indices: np.ndarray) -> np.ndarray:
        labels = getattr(self.problem.labels, kind)
        alike = len(set(map(type, labels))) == 1
        return pd.Series(list(labels), dtype=None if alike else object).to_numpy()[indices]


class Contest(NamedTuple):
    """Over draws, the chance that each action beats the recommended one, that any does, and the mean excess."""

    beats: np.ndarray
    beaten: np.ndarray
    excess: np.ndarray
    regret: np.ndarray


def policy_table(experience: Experience, policy: np.ndarray, reach: np.ndarray, contest: Contest) -> pd.DataFrame:
    stage, state = where = np.nonzero(experience.decisions)
    cells = (stage, state, policy[where])
    tried = [experience.visits[cells] > 0, experience.steps.sum(0)[cells[1:]] > 0]
    basis = np.select(tried, ["data", "other stages"], PRIOR_ALONE)
    return experience.frame(cells, basis=basis, reach=reach[where], chance_best=1 - contest.beaten[where])


def doubt_table(
    experience: Experience, policy: np.ndarray, reach: np.ndarray, contest: Contest, tolerance: float
) -> pd.DataFrame:
    """The decisions by their part of the expected loss, which is the sum of reach × regret."""
    loss = reach * contest.regret * experience.decisions
    stage, state = where = _largest_first(loss, loss > max(_NEGLIGIBLE * loss.sum(), tolerance))
    rival = contest.excess[where].argmax(-1)
    return experience.frame(
        (stage, state, policy[where]),
        rival=experience.named("actions", rival),
        rival_visits=np.round(experience.visits[stage, state, rival]).astype(int),
        chance_better=contest.beats[stage, state, rival],
        expected_loss=loss[where],
    )


def prior_alone_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = table[(table["basis"] == PRIOR_ALONE) & (table["reach"] > 0)].drop(columns=["visits", "basis"])
    return rows.sort_values("reach", ascending=False, kind="stable", ignore_index=True)


def exploration_table(experience: Experience, plan: Plan) -> pd.DataFrame:
    cells = _largest_first(plan.shares, plan.shares > _NEGLIGIBLE)
    table = experience.frame(cells, share_of_doubt=plan.shares[cells], visits_per_episode=plan.visits[cells])
    return table if len(plan.shares) == experience.problem.horizon else table.drop(columns="stage")


def _largest_first(values: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, ...]:
    order = np.argsort(-values[kept], kind="stable")
    return tuple(index[order] for index in np.nonzero(kept))
