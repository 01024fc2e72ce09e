"""Logs with one row for each subject and columns for each stage, turned into one row for each step."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayes_pips.io.cells import Column
from bayes_pips.io.columns import Schema
from bayes_pips.io.missing import MARKERS, SETTLE, WORDS, blank, suspects, taken_as_missing
from bayes_pips.io.sources import Source
from bayes_pips.io.tables import Table, read_table

START = "(start)"
_EXAMPLE = "columns={'state': ['s1', 's2'], 'action': ['a1', 'a2'], 'reward': ['r1', 'r2']}"


def is_wide(columns: Mapping[str, Any]) -> bool:
    return any(not isinstance(names, str) for names in columns.values())


def read_wide(
    source: Source,
    columns: Mapping[str, Any],
    ignore: Collection[str],
    missing: Collection[str] | None,
    known_actions: Collection[Hashable] | None,
    **options: Any,
) -> tuple[Table, list[str]]:
    """The table of steps, and what was guessed. Its `rows` are the subjects', so that messages point into the file."""
    states, actions, rewards = _checked_mapping(columns)
    entries = [*states, *actions, *([rewards] if isinstance(rewards, str) else rewards), columns.get("episode")]
    names = {name: name for entry in entries for name in _names(entry)}
    wide = read_table(source, Schema(dict.fromkeys(names, ""), {}, names, ignore), **options)
    stages, subjects = len(actions), len(wide.rows)
    for name in names:
        blank(wide, name, missing or ())
    notes = _blank_stages_not_reached(wide, states, actions, rewards, known_actions) if missing is None else []
    acted = np.array([~wide.columns[name].empty for name in actions] + [np.zeros(subjects, bool)])
    wide.refuse(actions[0], ~acted[0], "Every subject needs a first action.")
    for stage in range(1, stages):
        wide.refuse(actions[stage - 1], acted[stage] & ~acted[stage - 1], "A later stage has an action.")
        for name in _names(states[stage]):
            wide.refuse(name, acted[stage] & wide.columns[name].empty, "A stage with an action needs a state.")
    seen = [_state(wide, entry) for entry in states]
    seen += [_constant("", subjects)] * (stages + 1 - len(seen))
    episode = Column("subject", np.arange(subjects))
    if "episode" in columns:
        episode = wide.columns[columns["episode"]]
        repeated = np.ones(subjects, bool)
        repeated[np.unique(episode.codes, return_index=True)[1]] = False
        wide.refuse(columns["episode"], repeated, "An earlier row has that subject too.")
    steps = {
        "episode": Column.stacked(episode.name, [episode] * stages),
        "step": Column("stage", np.repeat(np.arange(stages), subjects)),
        "state": Column.stacked(_title(states[:stages]), seen[:-1]),
        "action": Column.stacked(_title(actions), [wide.columns[name] for name in actions]),
        "reward": Column("reward", _rewards(wide, rewards, acted).ravel()),
        "next_state": Column.stacked(_title(states[1:]), seen[1:]),
    }
    long = Table(steps, [], np.tile(wide.rows, stages), wide.decimal, wide.usual_decimal).select(acted[:-1].ravel())
    long.unused.extend(wide.unused)
    return long, notes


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
            rows, state = column.holds([text]), _state(wide, states[stage]).codes
            if not np.isin(state[rows], state[~rows & ~column.empty]).any():
                wide.refuse(name, rows, SETTLE.format(text))
        stopped = wide.columns[name].empty
        for other in _names(states[stage]):
            markers = [
                text for text in suspects(wide.columns[other]) if stopped[wide.columns[other].holds([text])].all()
            ]
            blank(wide, other, markers)
        for other in [] if isinstance(rewards, str) else _names(rewards[stage]):
            blank(wide, other, suspects(wide.columns[other], MARKERS | WORDS), stopped)
    return list(notes.values()) if known is None else []


def _checked_mapping(columns: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[str], Any]:
    actions, rewards = columns.get("action"), columns.get("reward")
    if set(columns) - {"episode", "state", "action", "reward"} or not isinstance(columns.get("episode", ""), str):
        raise ValueError(f"A wide log's columns are state, action, reward and one episode name, as in {_EXAMPLE}.")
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


def _title(entries: Sequence[Any]) -> str:
    return " or ".join(name for entry in entries for name in _names(entry))


def _constant(text: str, rows: int) -> Column:
    return Column("", pa.chunked_array([pa.repeat(text, rows)]))


def _state(wide: Table, entry: Any) -> Column:
    """Several columns, such as the first treatment and the response, make one state. It is empty if any is."""
    names = _names(entry)
    if len(names) < 2:
        return wide.columns[names[0]] if names else _constant(START, len(wide.rows))
    parts = []
    for name in names:
        (indices,), labels = wide.labels(name, optional=name)
        parts.append(pa.array(map(str, labels), pa.string()).take(pa.array(indices, mask=indices < 0)))
    return Column.of("", pa.chunked_array([pc.binary_join_element_wise(*parts, " & ")]))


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
