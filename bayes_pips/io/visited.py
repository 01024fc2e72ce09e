"""The statistics of runs on a large MDP, which a result holds only where the runs have been.

Each run lists the flat positions of its `visited_transitions` and `visited_cells`, padded with −1. The dense variables
are then made on demand, for the part that is read.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayes_pips.memory import require_memory

RUN = ("agent", "seed", "episode")
CELL = ("stage", "state", "action")
ROW = (*CELL, "next_state")
# Each dense variable's dimensions, and the variable that lists its positions. `visited_NAME` has its values.
DENSE_VARIABLES = {
    "transition_counts": (ROW, "visited_transitions"),
    "reward_means": (CELL, "visited_cells"),
    "reward_squares": (CELL, "visited_cells"),
}
_TYPES = {"transition_counts": np.int32, "reward_means": float, "reward_squares": float}
# Marks a dense variable that is made from the lists. Selections keep an encoding, and arithmetic drops it.
_VIEW = "bayes_pips_view"

Record = Mapping[str, np.ndarray]


def as_listed(record: Record) -> dict[str, np.ndarray]:
    """One run's record at one checkpoint, in the listed form."""
    if "transition_counts" not in record:
        return dict(record)
    listed = {name: value for name, value in record.items() if name not in DENSE_VARIABLES}
    counts = record["transition_counts"]
    listed |= {"visited_transitions": np.flatnonzero(counts), "visited_cells": np.flatnonzero(counts.any(-1))}
    return listed | {f"visited_{name}": record[name].flat[listed[keys]] for name, (_, keys) in DENSE_VARIABLES.items()}


def as_dense(record: Record, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    if "transition_counts" in record:
        return dict(record)
    dense = {name: value for name, value in record.items() if not name.startswith("visited_")}
    for name, (dims, keys) in DENSE_VARIABLES.items():
        dense[name] = np.zeros(shape[: len(dims)], _TYPES[name])
        dense[name].flat[record[keys]] = record[f"visited_{name}"]
    return dense


def visited_variables(records: Sequence[Sequence[Sequence[Record]]]) -> xr.Dataset:
    """Of listed records, by agent, seed and checkpoint. A run's last has been wherever its others have."""
    shape, found = (len(records), len(records[0]), len(records[0][0])), xr.Dataset()
    for name, (_, keys) in DENSE_VARIABLES.items():
        length, dim = max(len(run[-1][keys]) for runs in records for run in runs), keys.removesuffix("s")
        positions, values = np.full((*shape[:2], length), -1), np.zeros((*shape, length), _TYPES[name])
        for agent, seed, checkpoint in np.ndindex(shape):
            last, record = records[agent][seed][-1][keys], records[agent][seed][checkpoint]
            positions[agent, seed, : len(last)] = last
            values[agent, seed, checkpoint, np.searchsorted(last, record[keys])] = record[f"visited_{name}"]
        variables = {keys: ((*RUN[:2], dim), positions), f"visited_{name}": ((*RUN, dim), values)}
        found = found.assign(variables).assign_coords({dim: np.arange(length)})
    return found


def is_listed(results: xr.Dataset) -> bool:
    """Whether the lists still describe the runs: not after a mean, a selection of states or new values."""
    return (
        "visited_cells" in results
        and all(results[name].encoding.get(_VIEW) for name in DENSE_VARIABLES if name in results)
        and all(dim in results.coords for dim in RUN)
        and np.array_equal([results.sizes.get(dim, 0) for dim in ROW], results.attrs.get("visited_shape", ()))
    )


def listed_entries(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without the padding, which is NaN if results have been joined."""
    return keys[keys >= 0].astype(np.int64), values[keys >= 0]


class _DenseView(BackendArray):
    def __init__(self, name: str, keys: np.ndarray, values: np.ndarray, table: tuple[int, ...]) -> None:
        self._name, self._keys, self._values, self._table = name, keys, values, table
        self.shape, self.dtype = (*values.shape[:-1], *table), np.dtype(_TYPES[name])

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        wanted = [np.atleast_1d(np.arange(length)[part]) for length, part in zip(self.shape, key, strict=True)]
        shape, runs = tuple(map(len, wanted)), self._values.ndim - 1
        remedy = "Select fewer runs, checkpoints or stages first, or use statistics_of."
        require_memory(self.dtype.itemsize * math.prod(shape), f"{self._name} of shape {shape}", remedy)
        places = [np.full(length, -1) for length in self._table]
        for place, chosen in zip(places, wanted[runs:], strict=True):
            place[chosen] = np.arange(len(chosen))
        dense = np.zeros(shape, self.dtype)
        for run in np.ndindex(shape[:runs]):
            source = tuple(chosen[index] for chosen, index in zip(wanted, run, strict=False))
            keys, values = listed_entries(self._keys[source], self._values[source])
            where = np.array([place[at] for place, at in zip(places, np.unravel_index(keys, self._table), strict=True)])
            inside = (where >= 0).all(0)
            dense[(*run, *where[:, inside])] = values[inside]
        return dense[tuple(slice(None) if isinstance(part, slice) else 0 for part in key)]


def with_dense_views(results: xr.Dataset) -> xr.Dataset:
    """With the dense variables, if it has only the lists."""
    if "transition_counts" in results or not is_listed(results):
        return results
    views = {}
    for name, (dims, keys) in DENSE_VARIABLES.items():
        values = results[f"visited_{name}"].variable.transpose(..., keys.removesuffix("s"))
        positions = results[keys].variable.set_dims(dict(values.sizes))
        view = _DenseView(name, positions.to_numpy(), values.to_numpy(), tuple(results.sizes[dim] for dim in dims))
        views[name] = xr.Variable((*values.dims[:-1], *dims), indexing.LazilyIndexedArray(view), None, {_VIEW: True})
    return results.assign(views)


def without_dense_views(results: xr.Dataset) -> xr.Dataset:
    return results.drop_vars(DENSE_VARIABLES, errors="ignore") if is_listed(results) else results
