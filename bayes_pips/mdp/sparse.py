"""Tables over (stage, state, action, next state) that are too large to hold in full."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from bayes_pips.memory import require_memory

# A table of up to this many entries takes 8 MB in full, and is quicker to read that way.
DENSE_ENTRIES = 2**20

# One array of positions for each axis. They broadcast against each other.
Indices = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class SparseTable:
    """The `values` at the flat positions `keys`, in order. NumPy makes an array of it, if that fits in memory.

    Any other entry is its next state's in `by_next_state`, or its cell's in `by_cell` where that is NaN or absent.
    """

    shape: tuple[int, ...]
    keys: Int[np.ndarray, "entry"]
    values: Float[np.ndarray, "entry"]
    by_next_state: Float[np.ndarray, "state"] | None = None
    by_cell: Float[np.ndarray, "#stage #state #action"] | float = 0.0

    @classmethod
    def of(cls, shape: tuple[int, ...], indices: Indices, values: Any) -> "SparseTable":
        """Zeros, except at these positions. Values at the same position add up."""
        *indices_, values = np.broadcast_arrays(*indices, np.asarray(values, float))
        keys, values = np.ravel_multi_index(indices_, shape).ravel(), values.ravel()
        if not (keys[1:] > keys[:-1]).all():
            keys, group = np.unique(keys, return_inverse=True)
            values = np.bincount(group, values)
        return cls(tuple(map(int, shape)), keys, values)

    @classmethod
    def from_scipy(cls, matrices: Any) -> "SparseTable":
        """Of a SciPy sparse array of any dimension, or a list of matrices."""
        if sparse.issparse(matrices):
            listed = sparse.coo_array(matrices)
            return cls.of(listed.shape, listed.coords, listed.data)
        stacked = sparse.vstack([sparse.coo_array(matrix) for matrix in matrices])
        if len({np.shape(matrix) for matrix in matrices}) > 1:
            raise ValueError("The matrices in a list must all have one shape.")
        return cls.from_scipy(stacked).reshape(len(matrices), *matrices[0].shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "SparseTable":
        """As an array's. Only for a table that is zero where it lists nothing, as is `swapaxes`."""
        free = self.size // -math.prod(shape)
        return SparseTable(tuple(free if length < 0 else length for length in shape), self.keys, self.values)

    def swapaxes(self, first: int, second: int) -> "SparseTable":
        shape, indices = list(self.shape), list(np.unravel_index(self.keys, self.shape))
        for part in (shape, indices):
            part[first], part[second] = part[second], part[first]  # type: ignore[assignment, call-overload]
        return SparseTable.of(tuple(shape), tuple(indices), self.values)

    def _unlisted(self, indices: Indices) -> Any:
        found = lookup(self.by_cell, indices[:3]) if isinstance(self.by_cell, np.ndarray) else self.by_cell
        if self.by_next_state is None:
            return found
        agreed = self.by_next_state[indices[3]]
        return np.where(np.isnan(agreed), found, agreed)

    def __getitem__(self, indices: Indices) -> np.ndarray:
        keys = np.ravel_multi_index(indices, self.shape)
        if not len(self.keys):
            return np.full(np.shape(keys), self._unlisted(indices))
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.values[places], self._unlisted(indices))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        require_memory(
            8.0 * self.size,
            f"A dense table of shape {self.shape}",
            "Declare the prior's support, merge states or actions, or shorten the horizon.",
        )
        table = np.full(self.shape, self._unlisted(np.indices(self.shape, sparse=True)), dtype or float)
        table.flat[self.keys] = self.values
        return table


Table = np.ndarray | SparseTable


def as_array(value: Any) -> Any:
    """A sparse table in full. Anything else, such as a tracer, stays as it is."""
    return np.asarray(value) if isinstance(value, SparseTable) else value


def dense_if_small(table: Table) -> Table:
    return as_array(table) if table.size <= DENSE_ENTRIES else table


def broadcast_table(values: np.ndarray, shape: tuple[int, ...]) -> Table:
    """`values` with this shape. Those that depend on the cell alone, or on the next state alone, are not repeated."""
    values, nothing = np.array(values, float, copy=None, ndmin=4), (np.zeros(0, np.int64), np.zeros(0))
    if math.prod(shape) > DENSE_ENTRIES and values.shape[-1] == 1:
        return SparseTable(shape, *nothing, by_cell=values[..., 0])
    if math.prod(shape) > DENSE_ENTRIES and values.size == shape[-1]:
        return SparseTable(shape, *nothing, values.ravel())
    return np.broadcast_to(values, shape)


def lookup(table: Table, indices: Indices) -> np.ndarray:
    """The entries at these positions. An axis of length 1 stands for every position on it."""
    return table[tuple(index if length > 1 else 0 * index for index, length in zip(indices, table.shape, strict=True))]


def entries(table: Table, stages: int = 1) -> tuple[Indices, np.ndarray]:
    """The nonzero weights or counts in a table, in order, with their positions. A lone stage is repeated."""
    if isinstance(table, SparseTable):
        nonzero = table.values != 0
        indices, values = np.unravel_index(table.keys[nonzero], table.shape), table.values[nonzero]
    else:
        indices = np.nonzero(table)
        values = table[indices]
    if len(table) >= stages:
        return indices, values
    require_memory(80.0 * stages * len(values), f"{len(values):,} transitions at each of {stages:,} stages", _SHARE)
    stage = np.repeat(np.arange(stages), len(values))
    return (stage, *(np.tile(index, stages) for index in indices[1:])), np.tile(values, stages)


_SHARE = "Share the parameters between the stages, or shorten the horizon."


def row_sums(table: Table, weights: Table | None = None) -> Float[np.ndarray, "#stage state action"]:
    """The sum over next states of the table, or of its product with `weights`."""
    if weights is None and isinstance(table, np.ndarray):
        return table.sum(-1)
    stages = len(table) if weights is None else max(len(table), len(weights))
    shape, (indices, values) = (stages, *table.shape[1:3]), entries(table, stages)
    terms = values if weights is None else values * lookup(weights, indices)
    return np.bincount(np.ravel_multi_index(indices[:3], shape), terms, math.prod(shape)).reshape(shape).astype(float)


def extremes_by_next_state(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the entries that lead to each state. They are exact, unless the unlisted ones vary with the cell."""
    if isinstance(table, np.ndarray):
        return table.min((0, 1, 2)), table.max((0, 1, 2))
    states = table.shape[-1]
    agreed = np.full(states, np.nan) if table.by_next_state is None else table.by_next_state
    least, greatest = (np.where(np.isnan(agreed), end(table.by_cell), agreed) for end in (np.min, np.max))
    np.minimum.at(least, table.keys % states, table.values)
    np.maximum.at(greatest, table.keys % states, table.values)
    return least, greatest


def negated(table: Table) -> Table:
    """Of a table whose unlisted entries are 0."""
    return replace(table, values=0 - table.values) if isinstance(table, SparseTable) else 0 - table
