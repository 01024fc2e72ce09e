"""The pooled posterior's mean MDP and its draws, held sparsely and made one stage at a time.

Given its parent, a row is exactly w·(its own outcomes) + w₀·G, with (w, w₀) ~ Dirichlet(counts, concentration) and G a
Dirichlet around the parent. G alone would be dense, so it is replaced by a mixture of the parent and a few outcomes
drawn from the parent, which has G's mean and covariance.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from bayes_pips.inference.pooled.fit import PooledModel, Sample
from bayes_pips.inference.pooled.means import GroupMean, group_means, widened
from bayes_pips.inference.pooled.nest import STAGE

_ATOMS = 4


class Layer(NamedTuple):
    """One level of the tree at one stage, with a row for every group, seen or not.

    `row`, `outcome` and `count` list the entries, and `entry` is their place in the layout. A mean reward is normal
    around its parent's with `variance`, and `seen` is what the data say of it.
    """

    rows: int
    entry: np.ndarray
    row: np.ndarray
    outcome: np.ndarray
    count: np.ndarray  # type: ignore[assignment]
    concentration: float
    variance: np.ndarray
    seen: GroupMean

    @property
    def atoms(self) -> int:
        return int(min(1 + self.concentration, _ATOMS))


class PooledPosterior:
    """The model given a sample, by default all of its log. Draws cover the first `drawn_stages`."""

    def __init__(self, model: PooledModel, sample: Sample | None = None) -> None:
        self.model, self.data, layout = model, model.data, model.layout
        sample, self.drawn_stages = sample or layout.sample, model.data.problem.horizon
        self.counts, self.tables = layout.rows.tables(sample.count * layout.real, model.concentrations)
        group_mean = layout.group_mean(sample)
        self.variances = widened(layout.parents, group_mean, model.variances)
        self.seen = group_means(layout.parents, group_mean, self.variances)[0]
        self.from_parent = layout.rows.means(self.counts[:-1], model.concentrations)[-1][layout.rows.entries[-1].parent]
        self.layers = [self._layers(depth) for depth in range(len(layout.levels))]

    def _layers(self, depth: int) -> list[Layer]:
        """One for each stage, or one for all."""
        model, shape = self.model, self.data.problem.available.shape
        level, (group, outcome, _) = model.layout.levels[depth], model.layout.rows.entries[depth]
        stage, row, rows = 0 * level.parent, 0 * level.parent, 1
        for axis, index in zip(model.layout.tree, level.indices, strict=False):
            stage, row, rows = (
                (index, row, rows) if axis == STAGE else (stage, row * shape[axis] + index, rows * shape[axis])
            )
        stages = shape[STAGE] if STAGE in model.layout.tree[:depth] else 1
        seen = np.zeros((2, stages, rows))
        seen[:, stage, row] = self.seen[depth]
        order = np.argsort(stage[group], kind="stable")
        counts = self.counts[depth] + (depth == 0)
        weight, variance = 0.0, np.full((stages, rows), float(not self.data.payoff_only))
        if depth:
            weight, variance[:] = model.concentrations[depth - 1], model.variances[depth - 1]
            variance[stage, row] = self.variances[depth - 1]
        return [
            Layer(
                rows,
                entry,
                row[group[entry]],
                outcome[entry],
                counts[entry],
                weight,
                variance[at],
                GroupMean(*seen[:, at]),
            )
            for at, entry in enumerate(np.split(order, np.searchsorted(stage[group][order], np.arange(1, stages))))
        ]

    @cached_property
    def mean(self) -> list["Stage"]:
        """The posterior mean MDP, from the first stage to the last."""
        return [stage for _, stage in self.backwards(1, None)][::-1]

    @cached_property
    def size(self) -> int:
        """The number of entries in a draw of the largest stage."""
        return sum(max(len(layer.row) + layer.rows * (1 + layer.atoms) for layer in level) for level in self.layers)

    def backwards(self, batch: int, generator: np.random.Generator | None) -> Iterator[tuple[int, "Stage"]]:
        """A batch of draws, from the last stage to the first. Without a generator, the mean."""
        data, common = self.data, None
        payoffs = np.broadcast_to(data.payoffs, (batch, len(data.payoffs)))
        if generator is not None and data.by_outcome and not data.exact:
            errors = np.sqrt(self.model.layout.noise[1] / np.bincount(data.outcome, data.steps.count))
            payoffs = payoffs + errors * generator.standard_normal(payoffs.shape)
        fixed = next((depth for depth, level in enumerate(self.layers) if len(level) > 1), len(self.layers))
        for (layer,) in self.layers[:fixed]:
            common = Rows(layer, common, payoffs.shape, generator)
        made = None
        for stage in reversed(range(data.problem.horizon if generator is None else self.drawn_stages)):
            rows = common
            for level in self.layers[fixed:]:
                rows = Rows(level[stage], rows, payoffs.shape, generator)
            if made is None or rows is not common:
                made = Stage(self, rows, payoffs, generator)  # type: ignore[arg-type]
            yield stage, made


class Rows:
    """A layer's transition rows and mean rewards in a batch of draws, laid end to end."""

    def __init__(
        self, layer: Layer, parent: "Rows | None", shape: tuple[int, ...], generator: np.random.Generator | None
    ) -> None:
        batch, outcomes = shape
        self.layer, self.parent, size = layer, parent, batch * layer.rows
        self.fan = 1 if parent is None else layer.rows // parent.layer.rows
        draw = np.arange(batch)[:, None]
        self.row = (layer.row + layer.rows * draw).ravel()
        weights, rest = np.tile(layer.count, batch), np.full(size, layer.concentration)
        if generator is not None:
            weights, rest = generator.standard_gamma(weights), generator.standard_gamma(rest)
        # A tiny concentration's variate can underflow, and a row without counts is still its parent's.
        rest = rest + 1e-300 * (parent is not None)
        total = np.bincount(self.row, weights, size) + rest
        starts = np.append(0, np.tile(np.bincount(layer.row, minlength=layer.rows), batch).cumsum())
        columns = (layer.outcome + outcomes * draw).ravel()
        self.own = _matrix(weights / total[self.row], columns, starts, batch * outcomes)
        self.rest = self.inherited = rest / total
        self.atoms = None
        if parent is not None and generator is not None:
            share = self.rest * np.sqrt(layer.atoms / (1 + layer.concentration))
            picked = parent.pick(np.arange(size * layer.atoms) // (layer.atoms * self.fan), generator)
            starts = layer.atoms * np.arange(size + 1)
            self.atoms = _matrix(np.repeat(share / layer.atoms, layer.atoms), picked, starts, batch * outcomes)
            self.inherited = self.rest - share
        above = np.zeros(size) if parent is None else np.repeat(parent.reward, self.fan)
        self.reward: np.ndarray = _around(above.reshape(batch, -1), layer.seen, layer.variance, generator).ravel()

    def pick(self, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """An outcome's column, drawn from each of these rows."""
        uniform, picked = generator.random(len(rows)), np.empty(len(rows), int)
        inherited, own = uniform < self.inherited[rows], uniform >= self.rest[rows]
        starts = self.own.indptr
        found = np.searchsorted(self._running, self._running[starts[rows[own]]] + (uniform - self.rest[rows])[own])
        picked[own] = self.own.indices[np.clip(found - 1, starts[rows[own]], starts[rows[own] + 1] - 1)]
        if self.parent is not None and self.atoms is not None:
            picked[inherited] = self.parent.pick(rows[inherited] // self.fan, generator)
            atom, width = ~own & ~inherited, self.layer.atoms
            picked[atom] = self.atoms.indices[width * rows[atom] + generator.integers(width, size=atom.sum())]
        return picked

    @cached_property
    def _running(self) -> np.ndarray:
        return np.append(0, self.own.data.cumsum())

    @cached_property
    def _inheritance(self) -> csr_array:
        rows = np.arange(len(self.inherited) + 1)
        return _matrix(self.inherited, rows[:-1] // self.fan, rows, rows[-1] // self.fan)

    def expect(self, values: np.ndarray) -> np.ndarray:
        """Each row's mean of `values`, which are (draw and outcome, column)."""
        result = self.own @ values
        if self.atoms is not None:
            result += self.atoms @ values
        if self.parent is not None:
            result += self._inheritance @ self.parent.expect(values)
        return result

    def spread(self, flow: np.ndarray) -> np.ndarray:
        """Where a flow into the mean's rows goes, by outcome."""
        result = np.bincount(self.own.indices, self.own.data * flow[self.row], self.own.shape[1])
        if self.parent is not None:
            result = result + self.parent.spread((self.inherited * flow).reshape(-1, self.fan).sum(1))
        return result

    @cached_property
    def reward_variance(self) -> np.ndarray:
        """The posterior variance of the mean's rewards."""
        kept = 1 / (1 + self.layer.variance * self.layer.seen.precision)
        above = 0 if self.parent is None else np.repeat(self.parent.reward_variance, self.fan)
        return kept * (self.layer.variance + kept * above)


def _matrix(weights: np.ndarray, columns: np.ndarray, starts: np.ndarray, width: int) -> csr_array:
    return csr_array((weights, columns.astype(np.int32), starts.astype(np.int32)), (len(starts) - 1, width))


def _around(
    above: np.ndarray, seen: GroupMean, variance: np.ndarray, generator: np.random.Generator | None
) -> np.ndarray:
    """A mean reward given its parent's."""
    kept = 1 / (1 + variance * seen.precision)
    mean = seen.mean + kept * (above - seen.mean)
    if generator is None or not variance.any():
        return mean
    return mean + np.sqrt(variance * kept) * generator.standard_normal(mean.shape)


class Stage:
    """One stage of a batch of MDPs, in the user's units. `rewards` are (draw, state, action)."""

    def __init__(
        self, posterior: PooledPosterior, rows: Rows, payoffs: np.ndarray, generator: np.random.Generator | None
    ) -> None:
        self.rows, self.data, layer = rows, posterior.data, rows.layer
        batch, data = len(payoffs), self.data
        rewards = rows.reward + (rows.expect(payoffs.reshape(-1, 1))[:, 0] if data.by_outcome else data.payoffs[0])
        if data.by_transition:
            cells, variance = rows.reward[rows.row].reshape(batch, -1), posterior.model.variances[-1]
            seen = GroupMean(*(part[layer.entry] for part in posterior.seen[-1]))
            weights = rows.own.data + rows.rest[rows.row] * np.tile(posterior.from_parent[layer.entry], batch)
            excess = weights * (_around(cells, seen, posterior.variances[-1][layer.entry], generator) - cells).ravel()
            rewards += np.bincount(rows.row, excess, len(rewards))
            if generator is not None:
                rewards += generator.normal(0, rows.rest * np.sqrt(variance / (1 + layer.concentration)))
        self.rewards = np.clip(data.scale * rewards, *data.reward_range).reshape(batch, data.problem.states, -1)

    def by_outcome(self, values: np.ndarray) -> np.ndarray:
        """The next states' values, (draw, state, column), as (draw, outcome, column)."""
        return values[:, self.data.next_state] * self.data.goes_on[:, None]

    def ahead(self, values: np.ndarray) -> np.ndarray:
        """The expected next value, (draw, state, action, column), for the next states' (draw, state, column)."""
        columns = values.shape[-1]
        return self.rows.expect(self.by_outcome(values).reshape(-1, columns)).reshape(*self.rewards.shape, columns)

    def arrivals(self, visits: np.ndarray) -> np.ndarray:
        """In the mean MDP, the chance of each next state after these (state, action)."""
        return np.bincount(self.data.next_state, self.rows.spread(visits.ravel()) * self.data.goes_on, len(visits))
