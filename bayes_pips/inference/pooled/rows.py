"""The cells' distributions under a hierarchy's posterior, as tables for the planner."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayes_pips.inference.pooled.gibbs import (
    CONCENTRATIONS,
    Draws,
    Shrinkage,
    own_shares,
    prior_grids,
    sample_hierarchy,
    shrinkage,
)
from bayes_pips.inference.pooled.hierarchy import ACTION, Hierarchy, Level
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.planning import NestedRows

# Rows are held in full if they have at most this many outcomes, or this many entries in all.
_FEW_OUTCOMES, _FEW_ENTRIES = 16, 2**15
_ATOMS = 4


class MeanRows(NamedTuple):
    """`variance` is that of a cell's distribution against the other actions', in units of one outcome's variance."""

    rows: Any
    variance: np.ndarray


class RowPosterior:
    """A hierarchy given its counts. Rows are `(#stage, state, action, outcome)`, or `NestedRows` if that is large."""

    def __init__(self, hierarchy: Hierarchy, counts: np.ndarray, generator: np.random.Generator) -> None:
        self.hierarchy, self.counts, self.levels = hierarchy, counts, hierarchy.levels
        self.states = sample_hierarchy(hierarchy, counts, generator)
        cells, outcomes = math.prod(self.levels[-1].shape), hierarchy.outcomes
        self.dense = outcomes <= _FEW_OUTCOMES or cells * outcomes <= _FEW_ENTRIES
        listed = sum(len(level.node) + (1 + _ATOMS) * math.prod(level.shape) for level in self.levels)
        self.size = cells * outcomes if self.dense else listed

    def draw(self, draws: np.ndarray, generator: np.random.Generator) -> Any:
        """Rows for these draws of the sampler, along a first axis. Nested rows come one at a time, without it."""
        states = [state.select(draws) for state in self.states]
        if not self.dense:
            return self._draw_nested(states, generator)
        rows = self.hierarchy.possible
        for level, state in zip(self.levels, states, strict=True):
            pull = _concentrations(level, state, generator)[..., None] * rows
            rows = dirichlet(pull + level.rows(state.counts, self.hierarchy.outcomes), generator)
        return rows

    def means(self, counts: np.ndarray) -> list[MeanRows]:
        """The posterior mean given each column of other counts."""
        found = shrinkage(self.hierarchy, counts, self.states)
        return [
            self._mean([Shrinkage(*(part[:, [at]] for part in own)) for own in found]) for at in range(counts.shape[1])
        ]

    def _mean(self, found: list[Shrinkage]) -> MeanRows:
        outcomes, tree = self.hierarchy.outcomes, self.hierarchy.tree
        rows: Any = self.hierarchy.possible / self.hierarchy.possible.sum()
        variance = np.zeros(())
        for depth, (level, own) in enumerate(zip(self.levels, found, strict=True)):
            inherited, shares = 1 - level.table(own.weight, 0.0)[0], own_shares(level, own)
            if self.dense or not depth:
                rows = level.rows(shares, outcomes)[0] + inherited[..., None] * rows
            else:
                rows = self._nested(depth, shares[:, 0], inherited, rows)
            if ACTION in tree[:depth]:
                variance = level.table(own.variance, self._new_variance(depth))[0] + inherited**2 * variance
        return MeanRows(rows, variance)

    def from_others(self) -> MeanRows:
        """Each cell's distribution as the other cells foretell it, in full, with its whole variance."""
        outcomes, found = self.hierarchy.outcomes, shrinkage(self.hierarchy, self.counts[:, None], self.states)
        rows, variance = self.hierarchy.possible / self.hierarchy.possible.sum(), np.zeros(())
        for depth, (level, own) in enumerate(zip(self.levels[:-1], found, strict=False)):
            inherited = 1 - level.table(own.weight, 0.0)[0]
            above, rows = rows, level.rows(own_shares(level, own), outcomes)[0] + inherited[..., None] * rows
            variance = level.table(own.variance, self._new_variance(depth))[0] + inherited**2 * variance
        leaves, strength = self.levels[-1], (1 / np.minimum(variance, 0.999) - 1)[..., None]
        pull = strength * inherited[..., None] * above
        others = np.maximum(strength * rows - leaves.rows(found[-1].tables, outcomes)[0], pull)
        around = 1 / (others.sum(-1) + 1)
        own_variance = leaves.table(found[-1].prior_variance, self._new_variance(-1))[0]
        return MeanRows(others / others.sum(-1, keepdims=True), around + (1 - around) * own_variance)

    def _new_variance(self, depth: int) -> float:
        return float(self.states[depth].concentration_law @ (1 / (CONCENTRATIONS + 1)))

    @cached_property
    def _layouts(self) -> list[tuple[Layout, np.ndarray]]:
        return [
            Layout.of(level.shape, (*np.unravel_index(level.nodes[level.node], level.shape), level.outcome))
            for level in self.levels
        ]

    def _nested(self, depth: int, shares: np.ndarray, inherited: np.ndarray, parent: Any) -> NestedRows:
        layout, positions = self._layouts[depth]
        own = np.zeros(np.shape(layout.successors))  # type: ignore[arg-type]
        own.flat[positions] = shares
        return NestedRows(layout, own, inherited, parent)

    def _draw_nested(self, states: list[Draws], generator: np.random.Generator) -> NestedRows:
        """A row is exactly a Dirichlet mixture of its own outcomes and of G ~ Dirichlet(concentration × parent).

        G would be dense. In its place stands a mixture of the parent and a few atoms drawn from the parent, which has
        G's mean and covariance.
        """
        root = self.levels[0].rows(states[0].counts, self.hierarchy.outcomes)[0]
        rows: Any = dirichlet(self.hierarchy.possible + root, generator)
        drawn = _DrawnRoot(rows.ravel())
        for depth, (level, state) in enumerate(zip(self.levels[1:], states[1:], strict=True), 1):
            drawn = own = _DrawnLevel(level, state, drawn, generator)  # type: ignore[assignment]
            atoms = (np.arange(_ATOMS) < own.active[..., None]) * (own.share / own.active)[..., None]
            rows = NestedRows(Layout(own.atoms), atoms, 1 - own.share, rows)  # type: ignore[arg-type]
            rows = self._nested(depth, own.shares, own.inherited, rows)
        return rows


class _DrawnRoot(NamedTuple):
    row: np.ndarray

    def pick(self, cells: tuple[np.ndarray, ...], generator: np.random.Generator) -> np.ndarray:
        return generator.choice(len(self.row), len(cells[0]), p=self.row)


class _DrawnLevel:
    """One draw of a level's nested rows, from which the level below can `pick` its atoms."""

    def __init__(self, level: Level, state: Draws, parent: Any, generator: np.random.Generator) -> None:
        self.level, self.parent = level, parent
        concentration = _concentrations(level, state, generator)[0]
        seen, rest = generator.gamma(state.counts), generator.gamma(state.concentration) + 1e-300
        total = level.totals(seen) + rest
        self.shares, self.inherited = (seen / total[level.node])[:, 0], level.table(rest / total, 1.0)[0]
        self.active = np.minimum(1 + concentration, _ATOMS).astype(int)
        self.share = np.sqrt(self.active / (1 + concentration))
        cells = tuple(np.indices(level.shape).reshape(3, -1).repeat(_ATOMS, 1))
        self.atoms = parent.pick(cells, generator).astype(np.int32).reshape(*level.shape, _ATOMS)

    def pick(self, cells: tuple[np.ndarray, ...], generator: np.random.Generator) -> np.ndarray:
        """An outcome from the row above each of these cells."""
        level, node = self.level, np.ravel_multi_index(cells, self.level.shape, mode="clip")
        uniform, inherited = generator.random(len(node)), self.inherited.ravel()[node]
        picked = self.atoms.reshape(-1, _ATOMS)[node, generator.integers(self.active.ravel()[node])]
        own, further = uniform >= inherited, uniform < inherited * (1 - self.share.ravel()[node])
        seen, running = np.searchsorted(level.nodes, node[own]), np.append(0, self.shares.cumsum())
        entry = np.searchsorted(running, running[level.first[seen]] + (uniform - inherited)[own], "right") - 1
        picked[own] = level.outcome[np.minimum(entry, np.append(level.first, len(level.node))[seen + 1] - 1)]
        picked[further] = self.parent.pick(tuple(index[further] for index in cells), generator)
        return picked


def _concentrations(level: Level, state: Draws, generator: np.random.Generator) -> np.ndarray:
    """Those of the sampler, and at the nodes without data, draws given the level's spread."""
    size = math.prod(level.shape)
    if len(level.nodes) == size:
        return level.table(state.concentration, 0.0)
    running = prior_grids()[1].cumsum(-1)[:, :-1]
    new = [
        running[spread].searchsorted(uniforms)
        for spread, uniforms in zip(state.spread, generator.random((len(state.spread), size)), strict=True)
    ]
    return level.table(state.concentration, CONCENTRATIONS[np.array(new)])


def row_means(rows: Any, values: np.ndarray) -> Any:
    """Each row's mean of a value for each outcome."""
    if not isinstance(rows, NestedRows):
        return rows @ values
    layout: Any = rows.layout
    return layout.total(rows.own * values[layout.successors]) + rows.inherited * row_means(rows.parent, values)


def dirichlet(concentration: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Along the last axis, and in logarithms, as the gamma variates of a small concentration underflow."""
    logs = np.log(generator.gamma(concentration + 1))
    logs -= generator.standard_exponential(concentration.shape) / np.maximum(concentration, 1e-300)
    weights = np.exp(logs - logs.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
