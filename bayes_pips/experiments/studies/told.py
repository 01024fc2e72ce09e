"""Reading the tables that a study is told."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.experiments.studies.declarations import Declarations
from bayes_pips.io.columns import COSTS, MissingColumnError
from bayes_pips.io.sources import Source
from bayes_pips.io.steps import Steps, read_steps
from bayes_pips.io.wide import is_wide
from bayes_pips.mdp.logged import Coding
from bayes_pips.mdp.problem import Labels

# The keywords of `read_episodes` that say how a table is laid out.
LAYOUT = ("columns", "ignore", "missing", "autoreset", "decimal", "encoding")
_UNCODED = Coding()
_LONGEST_PLAIN = 10_000
_NEEDED = {"step", "state", "action", "reward", "next_state"}
_TYPES = (
    dict.fromkeys(["step", "reward"], frozenset([int, float]))
    | dict.fromkeys(["episode", "state", "action", "next_state"], frozenset([int, float, str]))
    | dict.fromkeys(["terminated", "truncated"], frozenset([int, float, bool]))
)


def episode_steps(
    labels: Labels,
    horizon: int | None,
    path: list[int],
    actions: list[int],
    rewards: list[float],
    ends: tuple[bool, bool],
    name: str | None = None,
) -> Steps:
    """One episode through the states of `path`. `ends` says whether its last step terminated, and was truncated."""
    stages, states, flags = np.arange(len(actions)), np.array(path), np.zeros((2, len(actions)), bool)
    flags[:, -1], names = ends, None if name is None else [name]
    columns: Any = (0 * stages, stages, states[:-1], np.array(actions), np.array(rewards, float), states[1:], *flags)
    return Steps._make(
        [*columns, stages + 1, labels, horizon or 1, False, names, [], [], None, _UNCODED, False, not horizon]
    )


def _plain_columns(table: Source, horizon: int) -> dict[Any, list[Any]]:
    if isinstance(table, pd.DataFrame) and len(table) <= horizon and not any(table.index.names):
        names = table.columns.tolist()
        return dict(zip(names, table.to_numpy(object).T.tolist(), strict=True)) if len(set(names)) == len(names) else {}
    if not isinstance(table, dict):
        return {}
    columns = {
        name: column.tolist() if type(column) is np.ndarray and column.size <= horizon else column
        for name, column in table.items()
    }
    return columns if all(type(column) is list for column in columns.values()) else {}


def _plain_episode(table: Source, declared: Declarations) -> Steps | None:
    """One faultless episode under the usual names, in a tenth of `read_steps`'s time. Anything else gives None."""
    horizon = None if declared.objective.infinite else declared.horizon
    columns = _plain_columns(table, horizon or _LONGEST_PLAIN)
    length = len(columns.get("step", ()))
    if not (_NEEDED <= columns.keys() <= _TYPES.keys() and 0 < length <= (horizon or length)):
        return None
    for name, column in columns.items():
        if len(column) != length or not _TYPES[name].issuperset(map(type, column)):
            return None
    (name, *others), (states, actions) = columns.get("episode", [None]), declared.positions
    terminated, truncated = (columns.get(flag, [False]) for flag in ("terminated", "truncated"))
    ends = terminated[-1], truncated[-1]
    path = [states.get(state, -1) for state in (columns["state"][0], *columns["next_state"])]
    chosen = [actions.get(action, -1) for action in columns["action"]]
    faultless = (
        columns["step"] == list(range(length))
        and columns["state"][1:] == columns["next_state"][:-1]
        and min(*path, *chosen) >= 0
        and all(abs(reward) < 1e300 for reward in columns["reward"])
        and set(terminated[:-1] + truncated[:-1]) <= {0}
        and set(ends) <= {0, 1}
        and (length == (horizon or length) or any(ends))
        and set(others) <= {name}
        and (name is None or (name == name.strip() != "" if isinstance(name, str) else abs(name) < 2**53))
    )
    text = None if name is None else str(name)
    return episode_steps(declared.labels, horizon, path, chosen, columns["reward"], ends, text) if faultless else None


def _in_the_logs_layout(table: Source, columns: dict[str, Any], **options: Any) -> Steps:
    """Read a table by the `columns` of the study's log, as far as it has them, and otherwise by the usual names."""
    try:
        return read_steps(table, columns=columns, **options)
    except MissingColumnError as error:
        absent = set(error.roles)
        if is_wide(columns):
            # There, a role is a column's name. The stages' columns stand or fall together.
            optional = {columns[role]: role for role in ("episode", "count") if role in columns}
            absent = {optional[name] for name in absent} if absent <= optional.keys() else columns.keys() - {"count"}
        if "reward" in absent:
            absent |= {"successes", *COSTS.split()}
        if absent.isdisjoint(columns):
            raise
        try:
            return _in_the_logs_layout(
                table, {role: columns[role] for role in columns if role not in absent}, **options
            )
        except MissingColumnError:
            raise error from None


def read_told(table: Source, declared: Declarations, layout: dict[str, Any]) -> tuple[Steps, list[int]]:
    """A table's steps, and the states in which its episodes stop early although no column could say why."""
    coding = declared.coding or _UNCODED
    recoded = coding.has_times or coding.has_bins or coding.missing or not _TYPES.keys().isdisjoint(coding.ignore)
    objective = declared.objective
    if not (layout or recoded or objective.costs) and (plain := _plain_episode(table, declared)) is not None:
        return plain, []
    if unknown := layout.keys() - set(LAYOUT):
        raise ValueError(f"tell takes {', '.join(LAYOUT)}, not {min(unknown)}. See Study.declare.")
    sizes: dict[str, Any] = {"horizon": declared.horizon, **vars(declared.labels), "known": coding}
    sizes |= {"horizon": None, "infinite": True} if objective.infinite else {}
    sizes |= {"ignore": coding.ignore, "missing": coding.missing} | layout
    columns, early_end = sizes.pop("columns", None), declared.early_end or "truncated"
    if columns is None:
        steps = _in_the_logs_layout(table, dict(coding.columns), early_end=early_end, **sizes)
    else:
        steps = read_steps(table, columns=columns, early_end=early_end, **sizes)
    if steps.costs != objective.costs:
        remedy = "Make it with costs=True" if steps.costs else "Call the column cost, or pass columns={'cost': ...}"
        raise ValueError(f"This study is in {objective.noun}s, and the table is not. {remedy}.")
    if declared.last_stage == 0:
        return steps, []
    if steps.stationary or (steps.episode_names is None and steps.episode[-1] >= np.count_nonzero(steps.stage == 0)):
        raise ValueError(
            "The table must show its episodes. Give it an episode column, or put each one's steps in order."
        )
    short = steps.stage < declared.horizon - 1
    short[:-1] &= steps.episode[1:] != steps.episode[:-1]
    if declared.early_end or objective.infinite or not (short & ~steps.terminated & ~steps.truncated).any():
        return steps, []
    # The two readings differ only where there is no such column.
    ended = read_steps(table, columns=dict(steps.coding.columns), early_end="terminated", **sizes).terminated
    ended = ended & ~steps.terminated
    return steps, steps.next_state[
        ended if steps.episode_names else short & ~steps.terminated & ~steps.truncated
    ].tolist()
