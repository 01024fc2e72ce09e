"""How compiled code holds a value for each possible transition."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from bayes_pips.mdp.sparse import Indices, Table, entries, lookup
from bayes_pips.memory import require_memory

# Blocks cost a second pass over the rows, which pays from this many entries a stage, if padding adds half again.
BLOCKED_ENTRIES, _PADDING = 2**16, 1.5
# Finding a block's cell costs about as much as this many entries.
_BLOCK_OVERHEAD = 2

Rows = Float[Array, "*batch state action outcome"]
Cells = Float[Array, "*batch state action"]


class Layout(NamedTuple):
    """The form of a table of rows. Its methods hide which of three it is.

    Dense: `(stage, state, action, next_state)`, and every field is None.
    Padded: `(stage, state, action, outcome)`, where `successors` gives each outcome's next state.
    Blocked, for rows of very unequal widths: `(stage, block, 1, outcome)`. A cell's row is the blocks from its
    `first`, which have its flat index as their `owners`. `depths` counts up to the most blocks in a row.
    `one_action` has room for each state's widest row.

    Padding repeats its row's last successor, and has probability 0.
    """

    successors: Int[Array, "#stage state action outcome"] | None = None
    owners: Int[Array, "block"] | None = None
    first: Int[Array, "state action"] | None = None
    depths: Int[Array, "depth"] | None = None
    one_action: "Layout | None" = None

    @classmethod
    def of(cls, shape: tuple[int, ...], indices: Indices, *, blocks: bool = True) -> tuple["Layout", np.ndarray]:
        """A listing of these transitions, which are in order of their cells, and the flat position of each in it."""
        stages, states, actions = shape[:3]
        cell = np.asarray(np.ravel_multi_index(indices[:3], shape[:3]))
        counts = np.bincount(cell, minlength=stages * states * actions)
        widths = counts.reshape(stages, -1).max(0)
        width = (blocks and block_width(widths)) or int(widths.max())
        lengths = np.maximum(-(-widths // width), 1)
        first, size = lengths.cumsum() - lengths, int(lengths.sum())
        require_memory(
            64.0 * stages * size * width,
            f"A table for {states:,} states, {actions:,} actions and up to {widths.max():,} outcomes of each",
            "Merge states or actions.",
        )
        starts = ((np.arange(stages)[:, None] * size + first) * width).ravel()
        positions = (starts - (counts.cumsum() - counts))[cell] + np.arange(len(cell))
        last = np.zeros(len(counts), np.int32)
        last[cell] = indices[3]
        successors = np.repeat(last, np.tile(lengths * width, stages))
        successors[positions] = indices[3]
        if size == len(widths):
            return cls(successors.reshape(stages, states, actions, width)), positions  # type: ignore[arg-type]
        lengths, listed = lengths.reshape(states, actions), successors.reshape(stages, size, 1, width)
        one_action = cls._blocked(lengths.max(-1, keepdims=True))
        return cls._blocked(lengths)._replace(successors=listed, one_action=one_action), positions  # type: ignore[arg-type]

    @classmethod
    def _blocked(cls, lengths: Int[np.ndarray, "state action"]) -> "Layout":
        first = lengths.cumsum().reshape(lengths.shape) - lengths
        parts = np.repeat(np.arange(lengths.size), lengths.ravel()), first, np.arange(lengths.max())
        return cls(None, *(part.astype(np.int32) for part in parts))  # type: ignore[arg-type]

    def spread(self, cells: Any) -> Any:
        """Each cell's value, in a shape that broadcasts against its row."""
        if self.first is None:
            return cells[..., None]
        xp = _module(cells, self.owners)
        cells = xp.broadcast_to(cells, (*cells.shape[:-2], *self.first.shape))
        return cells.reshape(*cells.shape[:-2], -1)[..., xp.asarray(self.owners), None, None]

    def total(self, rows: Any) -> Any:
        return self._over_blocks(rows.sum(-1), "add", 0)

    def maximum(self, rows: Any) -> Any:
        return self._over_blocks(rows.max(-1), "max", -np.inf)

    def _over_blocks(self, by_block: Any, operation: str, identity: float) -> Any:
        if self.first is None:
            return by_block
        batch, by_block = by_block.shape[:-2], by_block[..., 0]
        if _module(by_block, self.owners) is np:
            cells = (np.add if operation == "add" else np.maximum).reduceat(
                by_block, np.asarray(self.first).ravel(), -1
            )
        else:
            owned = jnp.full((*batch, self.first.size), identity, by_block.dtype).at[..., self.owners]
            cells = getattr(owned, operation)(by_block, indices_are_sorted=True, mode="promise_in_bounds")
        return cells.reshape(*batch, *self.first.shape)

    def normalised(self, weights: Any) -> Any:
        return weights * self.spread(1 / self.total(weights))

    def moments(self, rows: Rows, values: Array) -> tuple[Cells, Cells]:
        """The mean and the variance of the values under each row."""
        mean = self.total(rows * values)
        return mean, self.total(rows * (values - self.spread(mean)) ** 2)

    def widest(self, rows: Any) -> int:
        """The room for outcomes in the widest row."""
        return rows.shape[-1] * (1 if self.depths is None else len(self.depths))

    def leading(self, values: Float[Array, "stage state action few"], width: int) -> Rows:
        """Rows of this width that begin with these values, and are 0 after them."""
        rows = jnp.pad(values, [(0, 0)] * 3 + [(0, width - values.shape[-1])])
        if self.first is None or self.owners is None:
            return rows
        blank = jnp.zeros((len(rows), len(self.owners), 1, width), rows.dtype)
        return blank.at[:, self.first, 0].set(rows)

    def first_entries(self, rows: Rows) -> Cells:
        return rows[..., 0] if self.first is None else rows[..., self.first, 0, 0]

    def row(self, table: Array, stage: Any, state: Any, action: Any, fill: Any = 0) -> Array:
        """The rows of some cells, filled up to the widest."""
        stage = jnp.minimum(stage, len(table) - 1)
        if self.first is None or self.owners is None or self.depths is None:
            return table[stage, state, action]
        blocks = jnp.asarray(self.first)[state, action][..., None] + self.depths
        owners = jnp.asarray(self.owners).at[blocks].get(mode="fill", fill_value=-1)
        own = owners == jnp.expand_dims(state * self.first.shape[1] + action, -1)
        rows = jnp.where(own[..., None], jnp.asarray(table)[stage[..., None], blocks, 0], fill)
        return rows.reshape(*blocks.shape[:-1], -1)

    def taken(self, cells: Int[Array, "state"]) -> tuple["Layout", Array, Any]:
        """For the flat index of one cell in each state: their rows' layout, their places, and which of those are real.

        The places count through a stage's rows or blocks. The layout has no `successors`.
        """
        if self.one_action is None:
            return DENSE, cells, True
        states, first, owners = (jnp.asarray(part) for part in (*self.one_action[1:3], self.owners))
        depths = jnp.arange(len(states), dtype=jnp.int32) - first[states, 0]
        blocks = jnp.ravel(jnp.asarray(self.first))[cells][states] + depths
        own = owners.at[blocks].get(mode="fill", fill_value=-1) == cells[states]
        return self.one_action, jnp.where(own, blocks, 0), own[:, None, None]

    def position(self, state: Any, action: Any, outcome: Any) -> Indices:
        """Where a stage's table holds an outcome, which counts from the start of its row."""
        if self.first is None or self.successors is None:
            return state, action, outcome
        block, place = jnp.divmod(outcome, self.successors.shape[-1])
        return jnp.asarray(self.first)[state, action] + block, 0, place

    def locate(self, stage: Any, state: Any, action: Any, next_state: Any) -> Indices:
        """Where a stage's table holds a transition, which must be a possible one."""
        if self.successors is None:
            return state, action, next_state
        found = self.row(self.successors, stage, state, action, -1) == jnp.expand_dims(next_state, -1)
        return self.position(state, action, found.argmax(-1))

    def transitions(self, shape: tuple[int, ...]) -> Indices:
        """The stage, state, action and next state of each entry of a table of this shape, as open grids."""
        stage, state, action, outcome = np.indices(shape, sparse=True)
        if self.first is not None:
            state, action = np.divmod(np.asarray(self.owners)[:, None, None], self.first.shape[1])
        return stage, state, action, outcome if self.successors is None else np.asarray(self.successors)

    def gather(self, table: Table) -> np.ndarray:
        """A table over next states, as rows. Padding gets the value of the outcome that it repeats."""
        if self.successors is None:
            return np.asarray(table)
        shape = (max(len(table), len(self.successors)), *self.successors.shape[1:])
        return np.broadcast_to(lookup(table, self.transitions(shape)), shape)

    def place(self, table: Table) -> np.ndarray:
        """Weights or counts over next states, as rows. They must be 0 at every transition that is not listed."""
        if self.successors is None:
            return np.asarray(table, float)
        stages, shape = len(self.successors), self.successors.shape[1:]
        (stage, *rest), values = entries(table, stages)
        sizes = (stages, *table.shape[1:])
        listed = np.ravel_multi_index(self.transitions((stages, *shape)), sizes).ravel()
        positions = np.searchsorted(listed, np.ravel_multi_index((stage % stages, *rest), sizes))
        rows = np.zeros((max(len(table), stages), *shape))
        rows.reshape(len(rows), -1)[stage, positions % math.prod(shape)] = values
        return rows

    def entries(self, rows: Any) -> tuple[Indices, np.ndarray]:
        """The stage, state, action and next state of the nonzero entries of some rows, and their values."""
        rows = np.asarray(rows)
        where = np.unravel_index(np.flatnonzero(rows != 0), rows.shape)
        grids = self.transitions(rows.shape)
        return tuple(np.broadcast_to(grid, rows.shape)[where] for grid in grids), rows[where]

    def by_next_state(self, rows: Any, states: int) -> Any:
        """Rows with any leading axes, as dense rows."""
        if self.successors is None:
            return rows
        xp, stages = _module(rows, self.successors), rows.shape[-4]
        stage, state, action, _ = np.indices(rows.shape[-4:], sparse=True)
        if self.first is not None:
            state, action = xp.divmod(xp.asarray(self.owners)[:, None, None], self.first.shape[1])
        actions = rows.shape[-2] if self.first is None else self.first.shape[1]
        table = xp.zeros((*rows.shape[:-4], stages, states, actions, states), rows.dtype)
        where: Any = (..., stage, state, action, xp.asarray(self.successors)[:stages])
        if xp is jnp:
            return table.at[where].add(rows)
        np.add.at(table, where, rows)
        return table


DENSE = Layout()


def block_width(widths: np.ndarray) -> int | None:
    """The width of the blocks that hold rows of these widths most cheaply, or None if padding is no worse."""
    padded = widths.size * int(widths.max())
    if padded <= BLOCKED_ENTRIES:
        return None
    # A Bernoulli reward's two pseudo-counts must fit in one block.
    costs = {width: np.maximum(-(-widths // width), 1).sum() * (width + _BLOCK_OVERHEAD) for width in range(2, 33)}
    best = min(costs, key=costs.__getitem__)
    return best if _PADDING * costs[best] <= padded else None


def _module(values: Any, indices: Any) -> Any:
    """NumPy for NumPy's values outside compiled code, which keeps their precision whatever JAX's mode."""
    return jnp if isinstance(values, jax.Array) or isinstance(indices, jax.core.Tracer) else np
