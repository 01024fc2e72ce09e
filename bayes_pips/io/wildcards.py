"""Rows of an MDP table that stand for every state or for every action."""

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_pips.io.cells import Column
from bayes_pips.io.tables import Table
from bayes_pips.memory import require_memory

_WORDS = ("all", "any", "(all)", "(any)")
_SETTLE = "Pass wildcard={!r} if it stands for every {}, or wildcard='' if it is a label."


def expanded(table: Table, wildcard: str | None, starts: Collection[Hashable]) -> Table:
    """With a copy of each such row for every state or action. A cell's own rows take the place of the copies."""
    mark = _evident_mark(table, starts) if wildcard is None else wildcard
    if not mark:
        return table
    fault = "As a next state the wildcard means staying, so the row's state must be the wildcard too."
    table.refuse("next_state", _is(table, "next_state", mark) & ~_is(table, "state", mark), fault)
    # States come second, so that a row for one state's every action overrides one for every state.
    for role, sharing in (("action", ["action"]), ("state", ["state", "next_state"])):
        if mark in table.columns[role].texts:
            table = _copied(table, mark, role, sharing)
    return table


def _is(table: Table, role: str, text: str) -> np.ndarray:
    return table.columns[role].holds([text])


def _evident_mark(table: Table, starts: Collection[Hashable]) -> str:
    """A state that nothing leads to and that no episode starts in would have no use, unless it means every state."""
    table.refuse("action", _is(table, "action", "*"), _SETTLE.format("*", "action"))
    entered = set(table.columns["next_state"].texts)
    for text in table.columns["state"].texts:
        if (text != "*" and text.casefold() not in _WORDS) or text in starts:
            continue
        if text == "*" and text not in entered:
            return text
        if not (_is(table, "next_state", text) & ~_is(table, "state", text)).any():
            table.refuse("state", _is(table, "state", text), _SETTLE.format(text, "state"))
    return ""


def _copied(table: Table, mark: str, role: str, sharing: list[str]) -> Table:
    (own, *_), labels = table.labels(*sharing)
    texts = np.array([str(label) for label in labels])
    general, others = _is(table, role, mark), np.flatnonzero(texts != mark)
    size = 200.0 * general.sum() * len(others)
    require_memory(size, f"Copying {general.sum():,} rows for each of {len(others):,} {role}s", "Use fewer.")
    rows = np.r_[np.flatnonzero(~general), np.repeat(np.flatnonzero(general), len(others))]
    label = np.r_[own[~general], np.tile(others, general.sum())]
    rest = [table.labels(other)[0][0] for other in ("state", "action", "stage") if other in table and other != role]
    keys: Any = [label, *(part[rows] for part in rest)]
    cell = np.ravel_multi_index(keys, [key.max(initial=0) + 1 for key in keys])
    kept = ~general[rows] | ~np.isin(cell, cell[~general[rows]])
    copies = table.take(rows[kept])
    filled = {}
    for name in sharing:
        column = copies.columns[name]
        spelled = np.where(_is(copies, name, mark), texts[label[kept]], np.array(column.texts)[column.codes])
        filled[name] = Column.of(column.name, spelled.tolist())
    return replace(copies, columns=copies.columns | filled)
