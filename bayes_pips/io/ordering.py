"""Putting a log's rows in order of episode and step, and checking that they join up."""

from typing import Any, NamedTuple

import numpy as np

from bayes_pips.io.tables import Table

UNKNOWN = -1


class Ordered(NamedTuple):
    """A table, and the order of its rows by episode and step."""

    table: Table
    order: Any

    def unsorted(self, mask: np.ndarray) -> np.ndarray:
        result = np.empty_like(mask)
        result[self.order] = mask
        return result

    def refuse(self, role: str, faulty: np.ndarray, fault: str) -> None:
        if faulty.any():
            self.table.refuse(role, self.unsorted(faulty), fault)

    def without(self, dropped: np.ndarray) -> "Ordered":
        kept = ~self.unsorted(dropped)
        return Ordered(self.table.select(kept), (np.cumsum(kept) - 1)[self.order][~dropped])


def places(
    table: Table, stage: np.ndarray, state: np.ndarray, next_state: np.ndarray, ended: np.ndarray, horizon: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's episode and stage. `stage` is 0 throughout if the table has no step column."""
    counts = table.counts
    if "episode" in table:
        table.refuse("episode", table.columns["episode"].empty, "Every row needs an episode.")
        episode = table.columns["episode"].codes.astype(np.int64)
        if "step" not in table:
            lengths = np.bincount(episode)
            stage[np.argsort(episode, kind="stable")] = counting_up(lengths)
            return episode, stage
        sizes = np.ones(episode.max() + 1)
        if "count" in table:
            sizes[episode] = counts
        if 2 * counts[stage == 0].sum() < sizes.sum() + (episode.max() > 0):
            late = ~np.isin(episode, episode[stage == 0])
            fault = "Half of the episodes or more lack a first step. Count each episode's steps from 0 or 1."
            table.refuse("step", late, fault)
        return episode, stage
    if "step" in table:
        joins = (stage[1:] == stage[:-1] + 1) & ~ended[:-1] & _chained(table, state, next_state)
        if stage[0] == 0 and (joins | (stage[1:] == 0)).all():
            return np.cumsum(stage == 0) - 1, stage
    if "next_state" not in table and horizon != 1:
        raise ValueError(
            "The table has no next_state column, and no episode column to find each step's next row. "
            "Add one, or give its name with columns={'next_state': ...} or columns={'episode': ...}."
        )
    return np.arange(len(state)), stage


def split_at_flags(
    table: Table, state: np.ndarray, next_state: np.ndarray, ended: np.ndarray, stationary_horizon: int | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's episode and stage, if the rows are in order and flags mark the episodes' ends.

    With a `stationary_horizon`, rows that have next states may be loose transitions too. They are episodes only if
    they show that they chain, and fit in that horizon.
    """
    if not ended.any():
        return None
    inner, stated = ~ended[:-1], next_state[:-1] != UNKNOWN
    loose = stationary_horizon is not None and (ended.all() or bool(stated[inner].any()))
    if (broken := inner & ~_chained(table, state, next_state)).any():
        if not loose:
            role = "next_state" if (broken & stated).any() else "count"
            fault = (
                "The next row does not go on from it, and no flag ends the episode. Add an episode column. Or are "
                "these transitions in any order, each with its next state? Pass horizon=."
            )
            table.refuse(role, np.append(broken, False), fault)
        return None
    episode = np.append(0, np.cumsum(ended[:-1]))
    lengths = np.bincount(episode)
    if loose and (ended.all() or lengths.max() > stationary_horizon or state.min() == state.max()):
        return None
    return episode, counting_up(lengths)


def counting_up(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... up to each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def _chained(table: Table, state: np.ndarray, next_state: np.ndarray) -> np.ndarray:
    """Whether each row but the last may be followed by the next one."""
    return ((next_state[:-1] == state[1:]) | (next_state[:-1] == UNKNOWN)) & (table.counts[:-1] == table.counts[1:])


def order_of(table: Table, episode: np.ndarray, stage: np.ndarray) -> Any:
    place = episode * (stage.max() + 1) + stage
    if (place[1:] > place[:-1]).all():
        return slice(None)
    order = np.argsort(place)
    place = place[order]
    if (repeats := np.flatnonzero(place[1:] == place[:-1])).size:
        first, second = np.sort(order[place == place[repeats[0]]])[:2]
        fault = f"Row {table.rows[first]} has the same episode, {table.columns['episode'].text(first)!r}, and step."
        table.refuse("step", np.arange(len(order)) == second, fault)
    return order


def linked(
    rows: Ordered, goes_on: np.ndarray, stage: np.ndarray, state: np.ndarray, stated: np.ndarray, ended: np.ndarray
) -> np.ndarray:
    """The next states, filled in from each episode's next row and checked against it."""
    table = rows.table
    follows = goes_on[:-1] & (stage[1:] == stage[:-1] + 1)
    next_state = stated.copy()
    next_state[:-1][follows] = state[1:][follows]
    contradicted, overrun = (stated != UNKNOWN) & (stated != next_state), goes_on & ended
    if (faulty := contradicted | overrun).any():
        first = int(faulty.argmax())
        own, following = np.arange(len(state))[rows.order][first : first + 2]
        hint = "" if "step" in table else " Without a step column, each episode's rows must be in order."
        if overrun[first]:
            role = next(
                role for role in ("terminated", "truncated", "done") if role in table and table.flags(role)[own]
            )
            fault = f"But the episode goes on in row {table.rows[following]}."
        else:
            role, text = "next_state", table.columns["state"].text(following)
            fault = f"But the episode's next step, in row {table.rows[following]}, is in state {text!r}."
        table.refuse(role, np.arange(len(state)) == own, fault + hint)
    return next_state
