"""The rows that a Gymnasium vector environment spends on resetting, which are no steps of the task.

After an episode ends, its next `step` ignores the action, pays 0 and returns the next episode's first state.
"""

from dataclasses import replace

import numpy as np

from bayes_pips.io.cells import Column
from bayes_pips.io.tables import Table

_MAX_ENVIRONMENTS = 1024
# Logs of several environments may be joined end to end, so a few ends have no reset after them.
_NEARLY_ALL = 0.9
_FEWEST_ENDS, _SAMPLED_ENDS = 5, 100
_AMBIGUOUS = (
    "Like nearly every row after an episode's end, it starts where that ended and pays 0, as when a vector "
    "environment resets. Pass autoreset=True to leave such rows out, or autoreset=False if they are real steps."
)


def without_resets(
    table: Table, terminated: np.ndarray, ended: np.ndarray, autoreset: bool | None
) -> tuple[Table, list[str]]:
    """The table less those rows, and a note if it had any. By default they must leave states that end an episode."""
    if autoreset is False or not ended.any() or ended.all() or ("next_state" not in table and not autoreset):
        return table, []
    roles = [role for role in ("state", "next_state") if role in table]
    (state, *stated), _ = table.labels(*roles, optional=["next_state"])
    next_state = stated[0] if stated else np.roll(state, -1)
    environments = _environments(table, state, next_state, ended)
    if environments is None:
        if autoreset:
            raise ValueError(
                "autoreset=True, but the rows after the episodes' ends do not start where those ended and pay 0. "
                "Keep the rows in the order in which they were logged."
            )
        if "episode" not in table and "step" not in table:
            _refuse_shuffled(table, state, next_state, terminated, ended)
        return table, []
    ends = np.flatnonzero(ended[:-environments])
    resets = np.zeros(len(state), bool)
    resets[ends + environments] = _look_like_resets(table, ends, environments, state, next_state, ended)
    if not autoreset:
        # An episode may begin where the last ended, if that is where episodes begin.
        foreign = resets & ~np.isin(state, state[:environments])
        if not (foreign & ~np.isin(state, next_state[~terminated])).any():
            table.refuse("state", foreign & (resets.sum() >= _FEWEST_ENDS), _AMBIGUOUS)
            return table, []
    note = f"{resets.sum():,} rows, in which a vector environment was resetting, are left out."
    return _renumbered(table, resets, environments).select(~resets), [note]


def _pays_nothing(table: Table, rows: np.ndarray) -> np.ndarray:
    return table.columns["reward"].take(rows).truth == 0


def _look_like_resets(
    table: Table, ends: np.ndarray, stride: int, state: np.ndarray, next_state: np.ndarray, ended: np.ndarray
) -> np.ndarray:
    after = ends + stride
    return (state[after] == next_state[ends]) & ~ended[after] & _pays_nothing(table, after)


def _environments(table: Table, state: np.ndarray, next_state: np.ndarray, ended: np.ndarray) -> int | None:
    """How many environments' rows alternate, if nearly every end is followed by a reset."""
    ends, rows = np.flatnonzero(ended), np.arange(min(len(state), 2 * _MAX_ENVIRONMENTS))
    strides = np.arange(1, min(_MAX_ENVIRONMENTS, len(state) // 2) + 1)
    sample = ends[:_SAMPLED_ENDS, None]
    within = sample + strides < len(state)
    joined = within & (state[np.where(within, sample + strides, 0)] == next_state[sample])
    for stride in strides[joined.sum(0) >= np.maximum(_NEARLY_ALL * within.sum(0), 1)].tolist():
        continuous = state[rows[stride:]] == next_state[rows[:-stride]]
        followed = ends[ends < len(state) - stride]
        if continuous.mean() >= _NEARLY_ALL:
            if _look_like_resets(table, followed, stride, state, next_state, ended).mean() >= _NEARLY_ALL:
                return stride
            if continuous.all():
                break
    return None


def _refuse_shuffled(
    table: Table, state: np.ndarray, next_state: np.ndarray, terminated: np.ndarray, ended: np.ndarray
) -> None:
    """Out of order, resets show only as the steps from states that end every episode, and in which none began."""
    final = np.isin(state, next_state[terminated]) & ~np.isin(state, next_state[~terminated])
    if final.sum() < _FEWEST_ENDS or ended[final].any() or not _pays_nothing(table, np.flatnonzero(final)).all():
        return
    states = max(state.max(), next_state.max()) + 1
    began = np.bincount(state, minlength=states) > np.bincount(next_state[next_state >= 0], minlength=states)
    if not began[state[final]].any() and not final[0]:
        table.refuse(
            "state",
            final,
            "That state ends every episode that enters it, so this looks like a vector environment's reset. Keep the "
            "rows in the order in which they were logged, or pass autoreset=False if they are real steps.",
        )


def _renumbered(table: Table, resets: np.ndarray, environments: int) -> Table:
    """A reset may have been counted as its episode's first step."""
    if "step" not in table:
        return table
    streams = np.argsort(np.arange(len(resets)) % environments, kind="stable")
    step, after_reset = table.whole_numbers("step")[streams], np.roll(resets[streams], 1)
    restarts = after_reset | np.append(True, step[1:] <= step[:-1]) | (np.diff(streams, prepend=0) < 0)
    start = np.maximum.accumulate(np.where(restarts, np.arange(len(step)), 0))
    renumbered = np.empty_like(step)
    renumbered[streams] = step - np.where(after_reset[start], step[start] - step[0], 0)
    return replace(table, columns=table.columns | {"step": Column(table.columns["step"].name, renumbered)})
