"""Finding the stages, states and actions that a user names: by label, by their parts, or by raw measurements."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.io.bins import bin_indices
from bayes_pips.io.columns import MissingColumnError, Schema, plain
from bayes_pips.io.labels import label_finder, listing, parse_label
from bayes_pips.io.tables import Table, read_table
from bayes_pips.io.text import unprotected
from bayes_pips.io.variables import END, joined_label
from bayes_pips.mdp.logged import Coding, Variable
from bayes_pips.mdp.problem import Labels

# The stage of an entry that holds at every stage.
EVERY_STAGE = -1
# Unlike `stage`, a column of one of these names holds the steps as the log does.
STEP_NAMES = ("step", "t", "h", "timestep")


class Entries(NamedTuple):
    """The cell that each row of a `table` names."""

    stage: np.ndarray
    state: np.ndarray
    action: np.ndarray
    table: Table


class Lookup:
    def __init__(self, labels: Labels, horizon: int, coding: Coding | None = None) -> None:
        self.labels, self.horizon, self.coding = labels, horizon, coding or Coding()
        self._finder = cache(lambda kind: label_finder(getattr(labels, kind)))
        self._part_finder = cache(lambda variable: label_finder(variable.labels))

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return self.horizon, len(self.labels.states), len(self.labels.actions)

    def matches(self, kind: str, value: Any, stage: int | None = None) -> list[int]:
        """The "states" or "actions" that a value may stand for."""
        find = self._finder(kind)
        for label in (value, unprotected(value)) if isinstance(value, str) else (value,):
            if not isinstance(label, Mapping | pd.Series) and (index := find(label)) >= 0:
                return [index]
        found = (max(find(joined_label(parts)), find(tuple(parts))) for parts in self._readings(kind, value, stage))
        return sorted(set(found) - {-1})

    def _readings(self, kind: str, value: Any, stage: int | None) -> list[list[Any]]:
        """The labels of a value's parts, for each set of columns that it fits."""
        choices = [variables for variables in self.coding.variables(kind, stage) if variables]
        if isinstance(value, Mapping | pd.Series):
            named = {plain(str(name)): part for name, part in value.items()}
            wanted = {variables: [plain(variable.name) for variable in variables] for variables in choices}
            exact = [variables for variables in choices if set(wanted[variables]) == set(named)]
            fitting = exact or [variables for variables in choices if set(wanted[variables]) <= set(named)]
            given = {variables: [named[name] for name in wanted[variables]] for variables in fitting}
        else:
            parts = list(value) if pd.api.types.is_list_like(value) else [value]
            given = {variables: parts for variables in choices if len(variables) == len(parts)}
        return [list(map(self._part, variables, parts)) for variables, parts in given.items()]

    def _part(self, variable: Variable, value: Any) -> Any:
        value = unprotected(value) if isinstance(value, str) else value
        number = parse_label(value.strip()) if isinstance(value, str) else value
        if variable.edges and isinstance(number, Real) and math.isfinite(number):
            return variable.labels[int(bin_indices(np.asarray(number), variable.edges))]
        index = self._part_finder(variable)(value)
        return value if index < 0 else variable.labels[index]

    def index(self, kind: str, value: Any, stage: int | None = None) -> int:
        """The one of the "states" or "actions" that a value stands for."""
        labels, found = getattr(self.labels, kind), self.matches(kind, value, stage)
        if len(found) == 1:
            return found[0]
        shown = dict(value) if isinstance(value, pd.Series) else value
        if found:
            raise ValueError(f"{shown!r} could be {listing([labels[index] for index in found])}. Give the label.")
        readings = [joined_label(parts) for parts in self._readings(kind, value, stage)]
        read = f", read as {readings[0]!r}," if readings and readings[0] != str(value) else ""
        columns = [[variable.name for variable in each] for each in self.coding.variables(kind, stage) if len(each) > 1]
        made = f" They are made of {' or '.join(map(str, columns))}." * bool(columns)
        raise ValueError(f"{shown!r}{read} is not among the {kind}, which are {listing(labels)}.{made}")

    def place(self, key: Any) -> tuple[int, int]:
        """The stage and the state that a mapping's key names: a state at `EVERY_STAGE`, or (stage, state)."""
        if not (isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], Integral)):
            return EVERY_STAGE, self.index("states", key)
        stage, as_state = int(key[0]), self.matches("states", key)
        as_pair = self.matches("states", key[1], stage)
        if as_state and as_pair and stage in range(self.horizon):
            raise ValueError(f"{key!r} could be a state, or a stage and a state. Use a table with those columns.")
        two_parts = any(len(variables) == 2 for variables in self.coding.states) and not isinstance(key[1], tuple)
        if as_state or (two_parts and not as_pair):
            return EVERY_STAGE, self.index("states", key)
        return self._stage(stage), self.index("states", key[1], stage)

    def _stage(self, stage: Any) -> int:
        if stage not in range(self.horizon):
            raise ValueError(f"There is no stage {stage!r}. Stages count from 0 to {self.horizon - 1}.")
        return int(stage)

    def _step(self, step: Any) -> int:
        if not (values := self.coding.step_values):
            return self._stage(step)
        if step not in values[: self.horizon]:
            raise ValueError(f"It must be one of the log's steps, {listing(values[: self.horizon])}.")
        return values.index(step)

    def with_end(self, array: np.ndarray, axis: int, filler: Any) -> np.ndarray:
        """An array over the states, which may lack the one that was added for the episodes' end."""
        states = self.labels.states
        if states[-1] != END or array.ndim < -axis or array.shape[axis] != len(states) - 1:
            return array
        return np.insert(array, len(states) - 1, filler, axis)

    def is_table(self, source: Any) -> bool:
        """Whether it is a table in any form that `entries` reads, and no mapping from states or array."""
        if isinstance(source, Mapping):
            return {"state", "action"} <= source.keys() and not self.matches("states", "state")
        records = isinstance(source, list | tuple) and len(source) > 0 and isinstance(source[0], Mapping)
        frame = hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.Series)
        return records or frame or isinstance(source, str | PathLike | pd.DataFrame)

    def entries(self, source: Any, optional: Mapping[str, str]) -> Entries:
        """Read a table of `[stage,] state, action`, or of the log's own columns for those."""
        table = self._table(source, optional)
        stage = np.full(len(table.rows), EVERY_STAGE)
        if role := next((role for role in ("stage", "step") if role in table), None):
            filled = table.select(rows := ~table.columns[role].empty)
            numbers = [int(value) if value % 1 == 0 else value for value in filled.numbers(role)[0].tolist()]
            stage[rows] = _each(filled, role, numbers, self._stage if role == "stage" else self._step)
        # Only in a wide log does the stage bear on what a value means.
        stages = [None if each == EVERY_STAGE or not self.coding.wide else each for each in stage.tolist()]
        return Entries(stage, self._column(table, "state", stages), self._column(table, "action", stages), table)

    def _table(self, source: Any, optional: Mapping[str, str]) -> Table:
        steps = {*STEP_NAMES, plain(self.coding.step_name)} - {"stage"}
        optional = {"stage": "", "step": " ".join(steps), **optional}
        required = {"state": "", "action": ""}
        try:
            return read_table(source, Schema(required, optional, {}))
        except MissingColumnError as error:
            if self.coding.wide or not self.coding.states:
                raise
            own = {role: tuple(each.name for each in getattr(self.coding, f"{role}s")[0]) for role in error.roles}
            try:
                return read_table(source, Schema(required, optional, own, several=required))
            except MissingColumnError:
                raise error from None

    def _column(self, table: Table, role: str, stages: Sequence[int | None]) -> np.ndarray:
        parts = [table.columns[part].as_text().to_pylist() for part in table.parts(role)]
        for part in table.parts(role):
            table.refuse(part, table.columns[part].empty, "Every row needs a label there.")
        values = list(zip(parts[0] if len(parts) == 1 else zip(*parts, strict=True), stages, strict=True))
        return _each(table, role, values, lambda pair: self.index(f"{role}s", *pair))


def _each(table: Table, role: str, values: Sequence[Any], find: Callable[[Any], int]) -> np.ndarray:
    """Look each distinct value up once, and refuse a faulty one with its row."""
    find, found = cache(find), np.empty(len(values), int)
    for row, value in enumerate(values):
        try:
            found[row] = find(value)
        except ValueError as error:
            table.refuse(role, np.arange(len(values)) == row, str(error))
    return found


def loaded(source: Any) -> Any:
    """A JSON file's records or mapping, with tuples for the lists that are labels. Anything else stays as it is."""
    if not (isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".json"):
        return source
    try:
        content = json.loads(Path(source).read_bytes(), object_pairs_hook=_distinct)
    except ValueError as error:
        raise ValueError(f"{Path(source).name} cannot be read as JSON: {error}") from error
    if isinstance(content, list) and all(isinstance(record, dict) for record in content):
        return [
            {name: tuple(cell) if isinstance(cell, list) else cell for name, cell in each.items()} for each in content
        ]
    return content


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(name for name, _ in pairs).most_common(1)[0][0]!r} twice.")
    return mapping
