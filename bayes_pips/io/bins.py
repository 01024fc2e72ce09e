"""Putting measurements into bins. A bin holds its lower edge and not its upper one, and the outer bins are open."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from bayes_pips.io.cells import Column
from bayes_pips.io.columns import plain
from bayes_pips.io.labels import listing
from bayes_pips.io.missing import MARKERS, Guess
from bayes_pips.io.tables import Table

Bins = Mapping[str | tuple[str, ...], int | ArrayLike]
Edges = tuple[float, ...]
# The roles of the columns that hold one variable, such as a state's column and the next state's.
Roles = tuple[str, ...]

# More quantile bins than this may be a cut point that lacks its brackets.
_MANY_BINS, _MOST_BINS = 12, 10**6


def bounds_by_label(edges: Edges) -> dict[str, tuple[float, float]]:
    """Each bin's label, in order, with its edges."""
    texts = [repr(edge).removesuffix(".0") for edge in edges]
    labels = [f"<{texts[0]}", *(f"{low} to <{high}" for low, high in pairwise(texts)), f"{texts[-1]}+"]
    return dict(zip(labels, pairwise([-math.inf, *edges, math.inf]), strict=True))


def bin_indices(values: np.ndarray, edges: Edges) -> np.ndarray:
    # In single precision, 0.7 lies just below the edge 0.7.
    return np.searchsorted(np.array(edges, values.dtype if values.dtype.kind == "f" else float), values, "right")


def put_into_bins(table: Table, role: str, edges: Edges, markers: bool) -> None:
    """Replace a column's numbers by their bins' labels. A cell may hold such a label already."""
    column, labels = table.columns[role], list(bounds_by_label(edges))
    indices = np.full(len(table.rows), -1)
    if not column.numeric:
        indices = pc.index_in(column.values, pa.array(labels)).fill_null(-1).to_numpy().copy()
    rows, values = _measurements(table, role, markers, indices < 0)
    indices[rows] = bin_indices(values, edges)
    table.columns[role] = Column.coded(column.name, labels, indices)


def _measurements(table: Table, role: str, markers: bool, among: Any = True) -> tuple[np.ndarray, np.ndarray]:
    """The rows that hold a number, and those numbers. With `markers`, one such as NA is an empty cell."""
    column = table.columns[role]
    held = among & ~column.empty
    if markers and not column.numeric:
        held &= ~pc.is_in(pc.utf8_lower(column.values), pa.array(sorted(MARKERS))).to_numpy()
    alone = replace(table, columns={role: column}, unused=[]).take(rows := np.flatnonzero(held))
    (values,) = alone.numbers(role)
    return rows, alone.columns[role].values if column.numeric and column.values.dtype.kind == "f" else values


def requested_edges(
    table: Table, variables: Mapping[str, Sequence[Roles]], bins: Bins, counts: np.ndarray | None, markers: bool
) -> tuple[dict[Roles, Edges], list[str]]:
    """The edges for those of the state's and the action's `variables` that `bins` names, and notes on them."""
    if not isinstance(bins, Mapping):
        raise ValueError("bins must map a column to its cut points or its number of bins, such as {'age': [40, 65]}.")
    found: dict[Roles, Edges] = {}
    notes: list[str] = []
    for key, request in bins.items():
        named = [each for name in (key if isinstance(key, tuple) else [key]) for each in _named(table, variables, name)]
        for group in [named] if isinstance(key, tuple) else [[roles] for roles in named]:
            name = " and ".join(repr(table.columns[roles[0]].name) for roles in group)
            if isinstance(request, Integral):
                rows, values = map(
                    np.concatenate, zip(*(_measurements(table, roles[0], markers) for roles in group), strict=True)
                )
                edges = _quantile_edges(name, values, None if counts is None else counts[rows], int(request))
                notes.append(_note(name, edges, int(request), values))
            else:
                edges = _checked_edges(name, request)
            if any(found.setdefault(roles, edges) != edges for roles in group):
                raise ValueError(f"bins gives {name} two sets of bins. A next state's column takes its state's bins.")
    return found, list(dict.fromkeys(notes))


def _named(table: Table, variables: Mapping[str, Sequence[Roles]], name: str) -> Sequence[Roles]:
    """The variable in the column of this name, or else those in the array or the role of this name."""
    names = {roles: [table.columns[role].name for role in roles] for each in variables.values() for roles in each}
    for spelling in (str, plain):
        if found := [roles for roles, own in names.items() if spelling(str(name)) in map(spelling, own)]:
            return found
    in_array = [roles for roles, own in names.items() if any(each.startswith(f"{name}[") for each in own)]
    if in_array or variables.get(name):
        return in_array or variables[name]
    raise ValueError(
        f"bins names {name!r}, which is no column of the state or the action. "
        f"Those are {listing([own[0] for own in names.values()])}. Choose others with columns=."
    )


def _checked_edges(name: str, request: Any) -> Edges:
    edges = np.asarray(request)
    if edges.ndim == 1 and edges.dtype.kind in "iuf" and (edges[1:] > edges[:-1]).all() and np.isfinite(edges).any():
        # The outer bins are open anyway. The text of a single-precision number is the one that was meant.
        return tuple(float(str(edge)) + 0.0 for edge in edges if np.isfinite(edge))
    raise ValueError(
        f"The bins of {name} must be a list of increasing cut points, such as [40, 65], or a whole number of "
        f"quantile bins, not {request!r}."
    )


def _quantile_edges(name: str, values: np.ndarray, counts: np.ndarray | None, bins: int) -> Edges:
    """Cuts in the gaps between values that come nearest to the quantiles. Equal values stay together."""
    if not 2 <= bins <= _MOST_BINS:
        raise ValueError(f"{name} cannot be put into {bins} bins. For one cut point, pass a list: [{bins}].")
    distinct, position = np.unique(values, return_inverse=True)
    if len(distinct) < 2:
        raise ValueError(f"{name} has fewer than two different values, so it has no quantiles. Give cut points.")
    totals = np.bincount(position, counts).cumsum()
    below, wanted = totals[:-1], totals[-1] * np.arange(1, bins) / bins
    gaps = np.unique(np.searchsorted((below[1:] + below[:-1]) / 2, wanted))
    return tuple(_roundest(distinct[gap], distinct[gap + 1]) for gap in gaps)


def _roundest(low: float, high: float) -> float:
    """The number with the fewest digits above `low`, up to `high`."""
    bottom, top = Decimal(str(low)), Decimal(str(high))
    place = max(bottom.adjusted(), top.adjusted()) + 1
    while (edge := top.quantize(Decimal(1).scaleb(place), ROUND_FLOOR)) <= bottom:
        place -= 1
    return float(edge) + 0.0


def _note(name: str, edges: Edges, asked: int, values: np.ndarray) -> str:
    note = f"The quantile bins of {name} are {listing(list(bounds_by_label(edges)))}."
    if len(edges) + 1 < asked:
        note += f" Equal values leave {len(edges) + 1} bins of the {asked}."
    if asked > _MANY_BINS and values.min() < asked <= values.max():
        return Guess(f"{note} If {asked} is a cut point, pass [{asked}], or '{asked},' on the command line.")
    return note
