"""Sufficient statistics of episodes."""

from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from bayes_pips.mdp.arrays import as_table
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.problem import Labels, Problem, checked_range, start_distribution
from bayes_pips.mdp.sparse import Table, entries, row_sums


class Tally(NamedTuple):
    """The statistics as compiled code holds them: stage by stage, with the counts in the prior's layout."""

    counts: Float[Array, "stage state action outcome"]
    visits: Float[Array, "stage state action"]
    reward_sums: Float[Array, "stage state action"]
    reward_squares: Float[Array, "stage state action"]


@dataclass(eq=False)
class Statistics:
    """Counts and reward summaries for each cell, with the problem that they come from.

    `counts` may be sparse, and `transition_counts` is their dense array.
    `reward_squares` is the sum of the squared rewards. An unvisited cell's mean is 0. `stationary` statistics come
    from a log without stages: its steps are dealt out over the stages, which a prior must therefore share.
    """

    stationary = False

    counts: Table
    reward_means: Float[np.ndarray, "stage state action"]
    reward_squares: Float[np.ndarray, "stage state action"] | None
    problem: Problem

    @classmethod
    def from_counts(
        cls,
        transition_counts: ArrayLike,
        reward_means: ArrayLike,
        *,
        reward_squares: ArrayLike | None = None,
        initial: ArrayLike | Hashable | None = None,
        reward_range: tuple[float, float] | None = None,
        problem: Problem | None = None,
        discount: float | None = None,
    ) -> "Statistics":
        """Validated statistics.

        `problem`, such as `mdp.problem`, brings termination, unavailable actions, labels, the start, the
        reward range and σ. Without it, episodes start as often as the first stage's counts say.
        With a `discount` and at most one stage there is no horizon, and by default they start in state 0.
        """
        if problem is not None and discount is not None:
            raise ValueError("problem holds its own discount, so leave out discount=.")
        counts = copy(as_table("transition_counts", transition_counts))
        if counts.ndim == 3 and (discount is not None or (problem is not None and problem.objective.infinite)):
            counts = counts.reshape(1, *counts.shape)
        if counts.ndim != 4 or counts.shape[1] != counts.shape[3] or counts.size == 0:
            raise ValueError(
                f"transition_counts must have shape (stage, state, action, next state), not {counts.shape}."
            )
        cells = counts.shape[:3]
        if problem is not None and problem.available.shape != cells:
            raise ValueError(f"The counts have {cells} cells, but the problem has {problem.available.shape}.")
        labels = Labels.of(*cells[1:]) if problem is None else problem.labels
        where, values = entries(counts)
        if (invalid := ~np.isfinite(values) | (values < 0)).any():
            raise ValueError(f"A count at {labels.first_of(where, invalid, len(counts))} is negative, NaN or infinite.")
        visits = row_sums(counts)
        if problem is None:
            objective = Objective.of(cells[0] if cells[0] > 1 else None, labels.states, discount)
            starts = visits[0].sum(-1) if visits[0].any() else np.ones(cells[1])
            starts = np.arange(cells[1]) == 0 if objective.infinite else starts
            known = starts / starts.sum(), np.ones(cells, bool), None, objective.default_range, None, labels
            problem = Problem(*known, objective=objective)
        if visits[~problem.available].any():
            raise ValueError(f"There are counts at {labels.first((visits > 0) & ~problem.available)}, unavailable.")
        if initial is not None:
            problem = replace(problem, initial=start_distribution(initial, labels))
        if reward_range is not None:
            problem = replace(problem, reward_range=problem.objective.signed_range(checked_range(reward_range)))

        means = _per_cell("reward_means", reward_means, visits, labels)
        squares = None if reward_squares is None else _per_cell("reward_squares", reward_squares, visits, labels)
        if squares is not None and (impossible := squares < visits * means**2 * (1 - 1e-6)).any():
            raise ValueError(
                f"reward_squares at {labels.first(impossible)} is less than visits × mean². "
                "It must be the sum of the squared rewards, not their mean or their variance."
            )
        return cls(counts, means, squares, problem)

    @cached_property
    def transition_counts(self) -> Float[np.ndarray, "stage state action state"]:
        return np.asarray(self.counts)

    @cached_property
    def visits(self) -> Float[np.ndarray, "stage state action"]:
        return row_sums(self.counts)

    def on(self, problem: Problem) -> Self:
        """The same data, under another statement of the same problem."""
        own = self.problem
        if problem.available.shape != own.available.shape or vars(problem.labels) != vars(own.labels):
            raise ValueError(
                "These statistics have another horizon or other labels than the model. "
                "Give read_episodes the model's horizon, states and actions."
            )
        other = copy(self)
        other.problem = problem
        return other

    def pooled_reward_std(self) -> float | None:
        """The rewards' standard deviation within cells, or None if the statistics show no spread."""
        if self.reward_squares is None:
            return None
        visits = self.visits
        residual = np.maximum(self.reward_squares - visits * self.reward_means**2, 0).sum()
        freedom = np.maximum(visits - 1, 0).sum()
        if freedom == 0 or residual <= 1e-13 * self.reward_squares.sum():
            return None
        return float(np.sqrt(residual / freedom))

    def __repr__(self) -> str:
        horizon, states, actions = self.problem.available.shape
        task = self.problem.objective.describe(horizon)
        return f"Statistics(states={states}, actions={actions}, {task}, steps={self.visits.sum():g})"


def _per_cell(name: str, values: ArrayLike, visits: np.ndarray, labels: Labels) -> np.ndarray:
    array = np.asarray(as_table(name, values))
    if visits.shape not in (array.shape, (1, *array.shape)):
        raise ValueError(f"{name} must have shape (stage, state, action) = {visits.shape}, not {array.shape}.")
    array = np.where(visits > 0, array, 0)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} is NaN or infinite at {labels.first(~np.isfinite(array))}, which was visited.")
    return array
