"""The stages behind a column of steps, which may count from 0 or 1, or hold times such as months 0, 3 and 6."""

import numpy as np
import pandas as pd

from bayes_pips.io.columns import plain
from bayes_pips.io.labels import listing
from bayes_pips.io.tables import Table
from bayes_pips.mdp.logged import Coding

_COUNTING = "Steps must be whole numbers that count up from 0 or 1, without gaps"
_SHARED = f"{_COUNTING}, or times that the episodes share, such as months 0, 3 and 6."


def read_stages(table: Table, ended: np.ndarray, known: Coding | None) -> tuple[np.ndarray, tuple[float, ...]]:
    """Each row's stage, and each stage's value in the table. A study keeps to the times that are `known` to it."""
    column = table.columns["step"]
    integers = column.numeric and column.values.dtype.kind == "i"
    step = table.whole_numbers("step") if integers else table.numbers("step")[0]
    first, last = step.min(), step.max()
    counting = first in (0, 1) and last <= len(step) and (integers or not (step % 1).any())
    counting = counting and np.bincount(stage := (step - first).astype(np.int64, copy=False)).all()
    if known and known.has_times and (plain(column.name) == plain(known.step_name) or not counting):
        stage = pd.Index(known.step_values).get_indexer(step)
        table.refuse("step", stage < 0, f"It must be one of the log's steps, {listing(known.step_values)}.")
        return stage, known.step_values
    if counting:
        return stage, tuple(range(int(first), int(last) + 1))
    stage, values = pd.factorize(step, sort=True)
    if known:
        # One table need not show all the times, so its own would give other stages than the next table's.
        fault = f"{_COUNTING}, unless the study starts from a log with other times."
        table.refuse("step", step != stage + (first == 1), fault)
    stray = _stray_in_episodes(table, stage, values) if "episode" in table else _stray_in_rows(table, stage, ended)
    table.refuse("step", stage == stray, _SHARED)
    return stage, tuple(int(value) if value % 1 == 0 else value for value in values.tolist())


def _stray_in_episodes(table: Table, stage: np.ndarray, values: np.ndarray) -> int:
    """A stage that is no part of a common schedule, or -1. Most episodes must reach each one from the one before."""
    order = np.lexsort((stage, table.columns["episode"].codes))
    episode, stage, counts = table.columns["episode"].codes[order], stage[order], table.counts[order]
    advance = np.where(episode[1:] == episode[:-1], np.diff(stage), 0)
    direct, skipping = (np.bincount(stage[1:], counts[1:] * kind, len(values)) for kind in (advance == 1, advance > 1))
    if not (broken := ((direct == 0) | (direct < skipping))[1:]).any():
        return -1
    before, rows = int(broken.argmax()), np.bincount(stage)
    rarer = (rows[before], values[before] == values[0] + before) < (rows[before + 1], True)
    return before if rarer else before + 1


def _stray_in_rows(table: Table, stage: np.ndarray, ended: np.ndarray) -> int:
    """Without episodes, times are shared if the first repeats, and no more rows hold one than went on to it."""
    present, going_on = np.bincount(stage, table.counts), np.bincount(stage, table.counts * ~ended)
    unexplained = np.append(present[0] < 2, present[1:] > going_on[:-1])
    return int(unexplained.argmax()) if unexplained.any() else -1
