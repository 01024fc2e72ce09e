"""Logs with one row for each subject and columns for each stage, turned into one row for each step."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from bayes_pips.io.bins import Bins, Roles
from bayes_pips.io.cells import Column
from bayes_pips.io.columns import Schema
from bayes_pips.io.counts import counted, successes_as_reward
from bayes_pips.io.missing import MARKERS, SETTLE, WORDS, blank, suspects, taken_as_missing
from bayes_pips.io.sources import Source
from bayes_pips.io.tables import Table, read_table
from bayes_pips.io.variables import START, joined, read_variables
from bayes_pips.mdp.logged import Coding, Variable

_EXAMPLE = "columns={'state': ['s1', 's2'], 'action': ['a1', 'a2'], 'reward': ['r1', 'r2']}"


def is_wide(columns: Mapping[str, Any]) -> bool:
    return isinstance(columns.get("action"), list | tuple)


def read_wide(
    source: Source,
    columns: Mapping[str, Any],
    ignore: Collection[str],
    missing: Collection[str] | None,
    bins: Bins | None,
    known_actions: Collection[Hashable] | None,
    known: Coding | None,
    **options: Any,
) -> tuple[Table, Coding, list[str]]:
    """The table of steps, how its states and actions were made, and notes.

    Its `rows` are the subjects', so that messages point into the file.
    """
    states, actions, rewards = _checked_mapping(successes_as_reward(columns))
    others = [*actions, *([rewards] if isinstance(rewards, str) else rewards), *map(columns.get, ("episode", "count"))]
    names = {name: name for entry in (*states, *others) for name in _names(entry)}
    wide = read_table(
        source, Schema(dict.fromkeys(names, ""), {}, names, ignore, several=set(names) - set(others)), **options
    )
    states = [[part for name in _names(entry) for part in wide.parts(name)] for entry in states]
    for name in wide.columns:
        blank(wide, name, missing or ())
    if "episode" in columns:
        repeated = np.ones(len(wide.rows), bool)
        repeated[np.unique(wide.columns[columns["episode"]].codes, return_index=True)[1]] = False
        wide.refuse(columns["episode"], repeated, "An earlier row has that subject too.")
    counts = None
    if "count" in columns:
        wide = counted(wide, columns["count"], columns.get("successes"), columns.get("episode"))
        counts = wide.columns[columns["count"]].values
    stages, subjects = len(actions), len(wide.rows)
    notes = _blank_stages_not_reached(wide, states, actions, rewards, known_actions) if missing is None else []
    roles = {"state": [name for entry in states for name in entry], "action": actions}
    groups = {kind: [(name,) for name in dict.fromkeys(each)] for kind, each in roles.items()}
    variables, on_bins = read_variables(wide, groups, bins, counts, missing is None, known)
    acted = np.array([~wide.columns[name].empty for name in actions] + [np.zeros(subjects, bool)])
    wide.refuse(actions[0], ~acted[0], "Every subject needs a first action.")
    for stage in range(stages):
        wide.refuse(actions[stage - 1], acted[stage] & ~acted[max(stage - 1, 0)], "A later stage has an action.")
        for name in states[stage]:
            wide.refuse(name, acted[stage] & wide.columns[name].empty, "A stage with an action needs a state.")
    seen = [_state(wide, entry, variables) for entry in states]
    seen += [_constant("", subjects)] * (stages + 1 - len(seen))
    episode = wide.columns[columns["episode"]] if "episode" in columns else Column("subject", np.arange(subjects))
    steps = {
        "episode": Column.stacked(episode.name, [episode] * stages),
        "step": Column("stage", np.repeat(np.arange(stages), subjects)),
        "state": Column.stacked(_title(wide, states[:stages]), seen[:-1]),
        "action": Column.stacked(_title(wide, actions), [wide.columns[name] for name in actions]),
        "reward": Column(rewards if isinstance(rewards, str) else "reward", _rewards(wide, rewards, acted).ravel()),
        "next_state": Column.stacked(_title(wide, states[1:]), seen[1:]),
    }
    if counts is not None:
        steps["count"] = Column(columns["count"], np.tile(counts, stages))
    long = Table(steps, [], np.tile(wide.rows, stages), wide.decimal, wide.usual_decimal).select(acted[:-1].ravel())
    long.unused.extend(wide.unused)
    made_of = (tuple(tuple(variables[name,] for name in _names(entry)) for entry in each) for each in (states, actions))
    return long, Coding(next(made_of), next(made_of), wide=True), notes + on_bins


def _blank_stages_not_reached(
    wide: Table, states: Sequence[Any], actions: Sequence[str], rewards: Any, known: Collection[Hashable] | None
) -> list[str]:
    """Empty the markers that stand where a subject had no further action. Every subject has a first one."""
    labels, notes = set(wide.columns[actions[0]].texts if known is None else map(str, known)), {}
    for stage, name in enumerate(actions[1:], 1):
        column = wide.columns[name]
        for text in set(suspects(column, MARKERS | WORDS)) - labels:
            if known is not None or text.casefold() in MARKERS:
                blank(wide, name, [text])
                notes[text] = taken_as_missing("action", text, "actions")
                continue
            # "none" is a treatment if subjects in the same state got others.
            unbinned: dict[Roles, Variable] = {(part,): Variable(part) for part in states[stage]}
            rows, state = column.holds([text]), _state(wide, states[stage], unbinned).codes
            if not np.isin(state[rows], state[~rows & ~column.empty]).any():
                wide.refuse(name, rows, SETTLE.format(text))
        stopped = wide.columns[name].empty
        for other in states[stage]:
            markers = [
                text for text in suspects(wide.columns[other]) if stopped[wide.columns[other].holds([text])].all()
            ]
            blank(wide, other, markers)
        for other in [] if isinstance(rewards, str) else _names(rewards[stage]):
            blank(wide, other, suspects(wide.columns[other], MARKERS | WORDS), stopped)
    return list(notes.values()) if known is None else []


def _checked_mapping(columns: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[str], Any]:
    actions, rewards = columns.get("action"), columns.get("reward")
    single = [columns.get(role, "") for role in ("episode", "count")]
    if set(columns) - {"episode", "count", "state", "action", "reward"} or not all(map(_is_name, single)):
        raise ValueError(
            f"A wide log's columns are state, action and reward, as in {_EXAMPLE}, and one name each for episode "
            "and count."
        )
    if isinstance(actions, str) or actions is None or not len(actions) or not all(map(_is_name, actions)):
        raise ValueError(f"A wide log needs an action column for each stage, as in {_EXAMPLE}.")
    states = columns.get("state", ())
    if isinstance(states, str) or len(states) - len(actions) not in (0, 1):
        raise ValueError(
            f"With {len(actions)} actions, state must list {len(actions)} columns, or one more for the last state. "
            "None stands for a state that all subjects share."
        )
    if rewards is None or not (isinstance(rewards, str) or len(rewards) == len(actions)):
        raise ValueError(
            f"With {len(actions)} actions, reward must list {len(actions)} columns, with None for a stage without "
            "reward, or must name the one column of the final outcome."
        )
    return list(states), list(actions), rewards


def _is_name(entry: Any) -> bool:
    return isinstance(entry, str)


def _names(entry: Any) -> list[str]:
    return [] if entry is None else [entry] if _is_name(entry) else list(entry)


def _title(wide: Table, entries: Sequence[Any]) -> str:
    return " or ".join(wide.columns[name].name for entry in entries for name in _names(entry))


def _constant(text: str, rows: int) -> Column:
    return Column("", pa.chunked_array([pa.repeat(text, rows)]))


def _state(wide: Table, names: Sequence[str], variables: dict[Roles, Variable]) -> Column:
    """Several columns, such as the first treatment and the response, make one state."""
    if len(names) < 2:
        return wide.columns[names[0]] if names else _constant(START, len(wide.rows))
    return joined(wide, [(name,) for name in names], variables)[0]


def _rewards(wide: Table, rewards: Any, acted: np.ndarray) -> np.ndarray:
    """(stage, subject). A single column is the final outcome, which belongs to each subject's last step."""
    if isinstance(rewards, str):
        return (acted[:-1] & ~acted[1:]) * wide.numbers(rewards)[0]
    values = np.zeros(acted[:-1].shape)
    for stage, name in enumerate(rewards):
        if name is not None:
            fault = f"That stage has no action. If this is the final outcome, pass 'reward': {name!r}, without a list."
            wide.refuse(name, ~acted[stage] & ~wide.columns[name].empty, fault)
            if acted[stage].any():
                values[stage, acted[stage]] = wide.select(acted[stage]).numbers(name)[0]
    return values
