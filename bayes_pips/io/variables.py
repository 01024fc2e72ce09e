"""States and actions that are made of several columns, or of measurements in bins."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.io.bins import Bins, Roles, bounds_by_label, put_into_bins, requested_edges
from bayes_pips.io.cells import Column
from bayes_pips.io.columns import plain
from bayes_pips.io.labels import listing, match_labels, parse_label
from bayes_pips.io.tables import Table
from bayes_pips.mdp.logged import Coding, Variable

# The state that all subjects share, and the one for an episode's end where the log does not say in which it ended.
START, END = "(start)", "(end)"
_AND = " & "
# Labels are no categories if this many, and this share of them, occur in one episode alone.
FEWEST_UNIQUE, NEARLY_ALL = 20, 0.8
_MANY_NUMBERS = 10_000


def joined_label(parts: Iterable[Hashable]) -> str:
    return _AND.join(map(str, parts))


def parts_of(label: Hashable, variables: Sequence[Variable]) -> list[Any] | None:
    """A label's part for each variable, or None if it is not made of these variables."""
    if not variables or label in (START, END):
        return [] if label == START and not variables else None
    if len(variables) == 1:
        parts: list[Any] = [label]
    elif isinstance(label, tuple):
        parts = list(label)
    else:
        parts = str(label).split(_AND)
        if len(parts) > len(variables):
            # A part holds the separator itself.
            choices = (f"({'|'.join(re.escape(str(each)) for each in variable.labels)})" for variable in variables)
            parts = list(match.groups()) if (match := re.fullmatch(_AND.join(choices), str(label))) else parts
    if len(parts) != len(variables):
        return None
    pairs = list(zip(variables, parts, strict=True))
    if any(variable.edges and part not in variable.labels for variable, part in pairs):
        return None
    return [variable.spellings.get(part, part) for variable, part in pairs]


def read_variables(
    table: Table,
    roles: Mapping[str, Sequence[Roles]],
    bins: Bins | None,
    counts: np.ndarray | None,
    markers: bool,
    known: Coding | None,
) -> tuple[dict[Roles, Variable], list[str]]:
    """Bin the state's and the action's columns in place, as `bins` asks or as they are `known` from an earlier log."""
    edges, notes = requested_edges(table, roles, {} if bins is None else bins, counts, markers)
    variables = {}
    for kind, groups in roles.items():
        for position, group in enumerate(groups):
            name = table.columns[group[0]].name
            variable = known and _counterpart(known, kind, name, position, len(groups)) or Variable(name)
            if group in edges:
                variable = Variable(name, edges[group], tuple(bounds_by_label(edges[group])))
            variables[group] = variable
    for group, variable in variables.items():
        for role in group if variable.edges else ():
            put_into_bins(table, role, variable.edges, markers)
    return variables, notes


def _counterpart(known: Coding, kind: str, name: str, position: int, among: int) -> Variable | None:
    """The earlier log's variable of this name, or else the one in the same place."""
    own = known.states if kind == "state" else known.actions
    variables = [variable for stage in own for variable in stage]
    for spelling in (str, plain):
        if found := [variable for variable in variables if spelling(variable.name) == spelling(name)]:
            return found[0]
    return variables[position] if len(own) == 1 and len(variables) == among else None


def joined(table: Table, groups: Sequence[Roles], variables: dict[Roles, Variable]) -> list[Column]:
    """One column for each side, such as the state and the next state. A cell is empty if any of its parts is.

    The `variables` gain the labels of their parts.
    """
    indices = []
    for group in groups:
        variable, texts = variables[group], [text for role in group for text in table.columns[role].texts if text]
        # A short table may not show that 1.10 is a code, as an earlier one did.
        fits = variable.labels and (match_labels(texts, variable.labels)[0] >= 0).all()
        found, labels = table.labels(*group, among=variable.labels if fits else None, optional=group)
        variables[group] = replace(variable, labels=labels)
        indices.append(np.concatenate(found))
    whole, combination = np.min(indices, 0) >= 0, np.zeros(len(indices[0]), np.int64)
    for part in indices:
        combination = pd.factorize(combination * (int(part.max()) + 2) + np.where(whole, part + 1, 0))[0]
    example = np.empty(combination.max() + 1, int)
    example[combination] = np.arange(len(combination))
    parts = (
        np.array([*variables[group].labels, ""], object)[part[example]]
        for group, part in zip(groups, indices, strict=True)
    )
    texts = [joined_label(each) * bool(kept) for kept, *each in zip(whole[example], *parts, strict=True)]
    names = [" + ".join(table.columns[role].name for role in side) for side in zip(*groups, strict=True)]
    if len(repeats := pd.Index(texts)[pd.Index(texts).duplicated()]):
        raise ValueError(f"Different values of {names[0]} join to the one label {repeats[0]!r}. Rename one of them.")
    sides = np.split(combination, len(names))
    return [Column.coded(name, texts, side) for name, side in zip(names, sides, strict=True)]


def measurement_advice(kind: str, names: Sequence[str]) -> str:
    example = {name.partition("[")[0]: 4 for name in names[:1]}
    return (
        f"If they are measurements, put them into bins, as with bins={example}. "
        f"If they are categories, list them in {kind}=."
    )


def refuse_measurements(table: Table, kind: str, roles: Sequence[str]) -> None:
    """A quick look at large arrays of fractions, as spelling out a label for each of their rows takes minutes."""
    for column in (table.columns[role] for role in roles):
        if column.numeric and len(table.rows) > _MANY_NUMBERS:
            values: Any = column.values
            fractions = pd.unique(values[values % 1 > 0])
            if len(fractions) > NEARLY_ALL * len(values):
                raise ValueError(
                    f"Nearly all the values of {column.name!r}, such as {listing(fractions[:3].tolist())}, occur once. "
                    + measurement_advice(kind, [column.name])
                )


def read_labels(
    table: Table, roles: Roles, given: Sequence[Hashable] | None, stages: Sequence[Sequence[Variable]]
) -> tuple[list[np.ndarray], tuple[Hashable, ...]]:
    """As `Table.labels`. Bins come in their own order, and a `given` label of several parts may be a tuple."""
    if given is not None:
        several = {len(variables) for variables in stages} - {1}
        spelled = [joined_label(each) if isinstance(each, tuple) and len(each) in several else each for each in given]
        return table.labels(*roles, among=spelled, optional=["next_state"])[0], tuple(given)
    found, labels = table.labels(*roles, optional=["next_state"])
    edges = {variable.edges for variables in stages for variable in variables if variable.edges}
    if not edges:
        return found, labels
    bounds = {label: pair for each in edges for label, pair in bounds_by_label(each).items()}

    def rank(part: str) -> tuple[Any, ...]:
        value = parse_label(part)
        return (0, *bounds[part]) if part in bounds else (isinstance(value, str), value)

    order = sorted(range(len(labels)), key=lambda index: list(map(rank, str(labels[index]).split(_AND))))
    position = np.append(np.argsort(order), -1).astype(np.int32)
    return [position[indices] for indices in found], tuple(labels[index] for index in order)
