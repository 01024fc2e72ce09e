"""Choosing the pooled model by its evidence."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayes_pips.checks import number
from bayes_pips.inference.pooled.data import LogData, log_data
from bayes_pips.inference.pooled.means import GroupMean, cautious_variances, fit_variances, moderated, upward
from bayes_pips.inference.pooled.nest import ACTION, RELATED, SEPARATE, SHARED, STAGE, STATE, Tree, nested
from bayes_pips.inference.pooled.rows import NestedRows
from bayes_pips.mdp.logged import pooled
from bayes_pips.mdp.statistics import Statistics

# Sharing stages that differ gives a narrow, wrong interval, and the opposite mistake only a wide one. So sharing must
# beat separate stages by the first margin of log evidence. Related stages include it, and must beat it by the second.
_AGAINST_SEPARATE, _AGAINST_RELATED = 3.0, 5.0
# The variance that stands for none, on the scale of the reward range.
_NO_NOISE = 1e-14


class Sample(NamedTuple):
    """For each entry of a layout's cells: the number of steps, and the sum of their residual rewards."""

    count: np.ndarray  # type: ignore[assignment]
    total: np.ndarray


class Layout:
    """A log's data on one tree. A *unit* has one mean reward: a cell, or an entry if rewards are by transition."""

    def __init__(self, data: LogData, tree: Tree) -> None:
        self.data, self.tree = data, tree
        self.levels, cell = nested([data.steps[axis] for axis in tree], len(data.outcome))
        self.rows = NestedRows(self.levels, cell, data.outcome)
        self.cell, self.outcome, _ = self.rows.entries[-1]
        self.unit = np.arange(len(self.cell)) if data.by_transition else self.cell
        self.parents = [level.parent for level in self.levels[1:]] + [self.cell] * data.by_transition
        count = np.bincount(self.rows.entry, data.steps.count)
        self.visits, self.means, self.scatter = pooled(self.unit[self.rows.entry], self.unit[-1] + 1, *data.steps[5:])
        self.sample = Sample(count, count * self.means[self.unit])
        # Imputed outcomes shape a row, but must not make it more certain.
        self.real = (np.bincount(cell, data.known) / np.bincount(cell, data.steps.count))[self.cell]

    @property
    def cells(self) -> tuple[np.ndarray, ...]:
        """The stage, state and action of each cell. A shared cell's stage is 0."""
        indices = dict(zip(self.tree, self.levels[-1].indices, strict=True))
        return tuple(indices.get(axis, 0 * indices[STATE]) for axis in SEPARATE)

    @cached_property
    def noise(self) -> tuple[np.ndarray, float]:
        """The variance of a reward in each unit, and in one without data."""
        return _noise(self.data, self.scatter, np.maximum(self.visits - 1, 0))

    def group_mean(self, sample: Sample) -> GroupMean:
        count, total = (np.bincount(self.unit, part) for part in sample)
        return GroupMean(total / np.where(count > 0, count, 1), count / self.noise[0])


def _noise(data: LogData, scatter: np.ndarray, freedom: np.ndarray) -> tuple[np.ndarray, float]:
    fixed = _NO_NOISE if data.exact else data.noise
    return moderated(scatter, freedom) if fixed is None else (np.full(len(scatter), fixed), fixed)


@dataclass(frozen=True, eq=False)
class PooledModel:
    """`concentrations` and `variances` have an item for each level below the root.

    `evidence` holds each tree's log evidence unless sharing was prescribed.
    """

    layout: Layout
    concentrations: tuple[float, ...]
    variances: tuple[float, ...]
    evidence: dict[Tree, float]

    @property
    def data(self) -> LogData:
        return self.layout.data

    @property
    def shared_stages(self) -> bool:
        return self.layout.tree == SHARED

    @property
    def description(self) -> list[str]:
        """What was chosen, in sentences."""
        data, tree = self.data, self.layout.tree
        stages = {
            SHARED: "Stages share their parameters",
            RELATED: "Stages may differ, and borrow from each other",
            SEPARATE: "Each stage has its own parameters",
        }[tree]
        if self.evidence:
            lead = self.evidence[SHARED] - self.evidence[SEPARATE if tree == SHARED else tree]
            stages += f" (log evidence for sharing: {lead:+z,.0f})"
        names = [("stages", "states", "actions")[axis] for axis in tree]
        pulls = ", ".join(f"{value:.3g} among {name}" for value, name in zip(self.concentrations, names, strict=True))
        depends = "the state, action and next state" if data.by_outcome else "the state and action"
        depends = "the next state" if data.payoff_only else "the transition" if data.by_transition else depends
        std = data.scale * self.layout.noise[1] ** 0.5
        noise = "without noise" if data.exact else f"with noise of about {std:.3g}"
        ending = np.unique(data.next_state[~data.goes_on])
        return [
            stages + ".",
            f"Transition rows are pooled with concentration {pulls}.",
            "Rewards depend on {}, {}. Their means lie from {:.4g} to {:.4g}.".format(
                depends, noise, *data.reward_range
            ),
            f"Episodes can end on entering {len(ending):,} of the states." if len(ending) else "No episode ends early.",
        ]


def fit_model(
    statistics: Statistics, shared_stages: bool | None = None, reward_std: float | None = None
) -> PooledModel:
    if not isinstance(statistics, Statistics):
        raise ValueError(f"This takes Statistics, as from read_episodes, not {type(statistics).__name__}.")
    if shared_stages not in (None, True, False):
        raise ValueError(f"shared_stages must be True, False or None, not {shared_stages!r}.")
    data = log_data(statistics, None if reward_std is None else number("reward_std", reward_std, positive=True))
    if statistics.stationary and shared_stages is not None and not shared_stages:
        raise ValueError("This log has no episode or step column, so its stages must be shared.")
    if shared_stages is None:
        # A log that stops short of the horizon can speak of the later stages only if they are like the earlier ones.
        shared_stages = statistics.stationary or not data.steps.stage.any() or None
    trees = [SHARED] if shared_stages else [SHARED, RELATED, SEPARATE]
    layouts = {tree: Layout(data, tree) for tree in trees}
    # Evidence can be compared only on the same counts, so all trees weigh imputed outcomes as the shared one does.
    counts = data.steps.count * layouts[SHARED].real[layouts[SHARED].rows.entry]
    rows = {tree: layout.rows.fit(np.bincount(layout.rows.entry, counts)) for tree, layout in layouts.items()}
    tree, evidence = SHARED, {}
    if not shared_stages:
        rewards = {tree: _reward_evidence(data, tree) for tree in trees}
        # Related stages may still share their rewards, which their tree cannot express if those are by transition.
        rewards[RELATED] = max(rewards[RELATED], rewards[SHARED])
        evidence = {tree: float(rows[tree][0] + rewards[tree]) for tree in trees}
        # On a long log, an extra level can gain hundreds merely by mending the shape of the pooled rows' prior.
        most = rows[SHARED][0] + max(layouts[RELATED].rows.dependence(layouts[RELATED].sample.count), 0) ** 2 / 2 + 1
        evidence[RELATED] -= max(rows[RELATED][0] - most, 0)
        bar = max(evidence[SEPARATE] + _AGAINST_SEPARATE, evidence[RELATED] - _AGAINST_RELATED)
        if shared_stages is not None or evidence[SHARED] <= bar:
            tree = max(RELATED, SEPARATE, key=evidence.__getitem__)
    layout = layouts[tree]
    fitted = rows[tree] if (layout.real == 1).all() else layout.rows.fit(layout.sample.count * layout.real)
    return PooledModel(layout, fitted[1], _variances(layout), evidence)


def _variances(layout: Layout) -> tuple[float, ...]:
    data = layout.data
    if data.payoff_only:
        return (0.0,) * len(layout.parents)
    if data.constant:
        # Equal rewards would pool completely, and yet they say nothing of an action that was never tried.
        return tuple(float(axis == ACTION) for axis in layout.tree)
    return cautious_variances(layout.parents, layout.group_mean(layout.sample), layout.scatter == 0)


def _reward_evidence(data: LogData, tree: Tree) -> float:
    """All trees explain the same means, one for each stage, with the same noise, so that they can be compared."""
    if data.payoff_only or data.constant:
        return 0.0
    steps, items, extra = data.steps, len(data.outcome), [data.outcome] * data.by_transition
    levels, unit = nested([*(steps[axis] for axis in tree), *extra, *[steps.stage] * (STAGE not in tree)], items)
    count, means, scatter = pooled(unit, unit.max() + 1, *steps[5:])
    kind = np.empty(len(count), int)
    kind[unit] = nested([steps[STATE], steps[ACTION], *extra], items)[1]
    noise = _noise(data, np.bincount(kind, scatter), np.bincount(kind, np.maximum(count - 1, 0)))[0]
    parents, seen, evidence = [level.parent for level in levels[1:]], GroupMean(means, count / noise[kind]), 0.0
    if STAGE not in tree:
        seen, evidence = upward(parents.pop(), seen, 0.0)
    return evidence + fit_variances(parents, seen, cautious=False).evidence
