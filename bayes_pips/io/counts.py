"""A column that says how many identical rows, subjects or episodes each row stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.io.cells import Column
from bayes_pips.io.columns import plain
from bayes_pips.io.missing import Guess
from bayes_pips.io.tables import Table

_TRIALS = frozenset(["impressions", "trials", "views", "visitors", "sent"])
_SUCCESSES = frozenset(["clicks", "conversions", "successes", "responders", "wins"])
_NAMES = _TRIALS | {"count", "counts", "n", "num", "number", "freq", "frequency", "size", "weight", "fweight"}
# Beyond this, floats no longer count in ones.
_MOST_STEPS = 2**53


def count_hint(unused: Sequence[str]) -> str:
    """Such a column may as well be a row counter or a covariate, so it is never taken by its name."""
    names = [name for name in unused if plain(name) in _NAMES]
    if not names:
        return ""
    return f" Each row counts once. If {names[0]!r} counts identical rows, pass columns={{'count': {names[0]!r}}}."


def successes_as_reward(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns, with that of the successes in the reward's place."""
    if "successes" not in columns:
        return dict(columns)
    if "count" not in columns or "reward" in columns or not isinstance(columns["successes"], str):
        raise ValueError(
            "successes takes the place of reward, and needs a count, as in "
            "columns={'count': 'impressions', 'successes': 'clicks'}."
        )
    return {"reward" if role == "successes" else role: names for role, names in columns.items()}


def counted(table: Table, count: str, successes: str | None, episode: str | None) -> Table:
    """The table with its counts as numbers, less the rows that count 0. The arguments name roles.

    A row with `successes` becomes one that pays 1 and one that pays 0.
    """
    counts = table.whole_numbers(count)
    table.refuse(count, counts < 0, "A count cannot be negative.")
    if not 0 < (total := counts.sum(dtype=float)) <= _MOST_STEPS:
        raise ValueError(f"The counts in column {table.columns[count].name!r} add up to {total:g}.")
    if episode is not None:
        codes = table.columns[episode].codes
        first = np.unique(codes, return_index=True)[1][codes]
        fault = "Its episode's first row has another count. If the rows count transitions, ignore the episode column."
        table.refuse(count, counts != counts[first], fault)
    if successes is not None:
        if episode is not None:
            name = table.columns[episode].name
            raise ValueError(f"A row with successes holds different episodes, so leave out the column {name!r}.")
        won = table.whole_numbers(successes)
        table.refuse(successes, (won < 0) | (won > counts), "Successes must lie between 0 and the row's count.")
        table, counts = table.take(np.arange(len(won)).repeat(2)), np.stack([won, counts - won], 1).ravel()
        table.columns[successes] = Column(table.columns[successes].name, np.tile([1.0, 0.0], len(won)))
    table = replace(table, columns=table.columns | {count: Column(table.columns[count].name, counts.astype(float))})
    return table if counts.all() else table.select(counts > 0)


def doubt_totals(table: Table, rewards: np.ndarray) -> list[str]:
    """A note if the rewards look like totals over each row's count, as clicks are beside impressions."""
    name, keys = table.columns["reward"].name, [role for role in ("step", "state", "action") if role in table]
    if rewards.max() <= 1 or not ((rewards >= 0) & (rewards <= table.counts) & (rewards % 1 == 0)).all():
        return []
    cells = pd.DataFrame({role: table.columns[role].codes for role in keys})
    one_row_a_cell = "next_state" not in table and "episode" not in table and not cells.duplicated().any()
    if not (one_row_a_cell or plain(name) in _SUCCESSES or plain(table.columns["count"].name) in _TRIALS):
        return []
    note = Guess(
        f"{name!r} is taken as the reward of each one that a row counts. If it says how many of them succeeded, "
        f"pass columns={{'successes': {name!r}}} in place of the reward."
    )
    return [note]
