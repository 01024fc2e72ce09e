"""Texts such as NA, which may be a label or may stand for an empty cell."""

from collections.abc import Collection

import numpy as np

from bayes_pips.io.cells import Column
from bayes_pips.io.ordering import Ordered
from bayes_pips.io.tables import Table

# What statistical programs write for a missing value, and what people write, who may also mean "no treatment".
MARKERS = frozenset(["na", "n/a", "#n/a", "nan", "<na>", "null", "\\n", "."])
WORDS = frozenset(["none", "-", "–", "—", "--", "?", "missing"])
SETTLE = "Pass missing=[{!r}] if it stands for an empty cell, or missing=[] if it is a label."


class Guess(str):
    """A note on something that the table leaves open, and that the results depend on."""


def taken_as_missing(what: str, text: str, keyword: str) -> Guess:
    return Guess(
        f"The {what} {text!r} is taken as missing. Confirm that with missing=[{text!r}], or, if it is a label, "
        f"list it in {keyword}=."
    )


def suspects(column: Column, among: Collection[str] = MARKERS) -> list[str]:
    return [] if column.numeric else [text for text in column.texts if text.casefold() in among]


def blank(table: Table, role: str, texts: Collection[str], where: np.ndarray | bool = True) -> None:
    """Empty a role's cells that hold these texts."""
    if texts and (rows := table.columns[role].holds(texts) & where).any():
        table.columns[role] = table.columns[role].blanked(rows)


def blank_next_states(table: Table, state: str, following: str, terminated: np.ndarray) -> list[str]:
    """Empty the markers among the next states. A real state of that name would be acted in, or be terminal."""
    notes: list[str] = []
    for text in suspects(table.columns[following], MARKERS | {"none"}):
        entered = table.counts[table.columns[following].holds([text]) & ~terminated].sum()
        if text not in table.columns[state].texts and entered >= 5:
            blank(table, following, [text])
            notes.append(taken_as_missing("next state", text, "states"))
    return notes


def blank_closing_rows(table: Table) -> None:
    """Empty the markers in rows without a step."""
    columns = table.columns
    marked = suspects(columns["action"], MARKERS | WORDS)
    if (idle := columns["action"].holds(marked) | columns["action"].empty).any():
        # No reward is a marker, so such a row holds only the state in which its episode ended.
        rewards = columns["reward"].select(idle)
        markers = suspects(rewards, MARKERS | WORDS)
        idle[idle] = rewards.holds(markers) | rewards.empty
        blank(table, "action", marked, idle)
        blank(table, "reward", markers, idle)


def doubt_actions(rows: Ordered, closing: np.ndarray) -> list[str]:
    """Refuse an action such as NA that comes only in `closing` steps, where none may have been taken. Note others."""
    notes: list[str] = []
    for text in suspects(column := rows.table.columns["action"]):
        marked = column.holds([text])[rows.order]
        if closing[marked].all():
            rows.refuse("action", marked, "That happens only in episodes' last steps. " + SETTLE.format(text))
        notes.append(Guess(f"{text!r} is taken as an action. {SETTLE.format(text)}"))
    return notes
