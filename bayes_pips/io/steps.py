"""A log of episodes as validated arrays, with one entry for each step."""

from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from bayes_pips.checks import whole_number
from bayes_pips.io.bins import Bins
from bayes_pips.io.columns import costs_as_rewards, holds_costs
from bayes_pips.io.counts import doubt_totals
from bayes_pips.io.labels import listing
from bayes_pips.io.long import read_ends, read_long
from bayes_pips.io.missing import Guess, blank_closing_rows, doubt_actions
from bayes_pips.io.ordering import UNKNOWN, Ordered, linked, order_of, places, split_at_flags
from bayes_pips.io.resets import without_resets
from bayes_pips.io.schedules import read_stages
from bayes_pips.io.sources import Source
from bayes_pips.io.tables import Table
from bayes_pips.io.variables import read_labels
from bayes_pips.io.wide import is_wide, read_wide
from bayes_pips.mdp.logged import Coding
from bayes_pips.mdp.problem import Labels

EarlyEnd = Literal["terminated", "truncated"] | None
_ENDS_IN_COMMON = 3


class Steps(NamedTuple):
    """Steps in order of episode and stage. States and actions are indices into `labels`, and stages count from 0.

    `episode` numbers the episodes from 0, and `episode_names` holds their texts if the table names them. A row that
    cannot be tied to others is an episode of its own. `next_state` is `UNKNOWN` where the table does not show it.
    `row` is the table's row number. A `stationary` log has no stages, so all are 0. `notes` say what was inferred.
    `counts` says how many identical episodes each step's stands for, and is None if the table has no such column.
    `costs` says that the table gave minus the `reward`. With an `infinite` horizon, the model has one stage.
    """

    episode: np.ndarray
    stage: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    row: np.ndarray
    labels: Labels
    horizon: int
    stationary: bool
    episode_names: list[str] | None
    unused: list[str]
    notes: list[str]
    counts: np.ndarray | None = None
    coding: Coding = Coding()
    costs: bool = False
    infinite: bool = False

    @property
    def model_stage(self) -> np.ndarray:
        return np.zeros_like(self.stage) if self.infinite else self.stage

    @property
    def weights(self) -> np.ndarray:
        return np.broadcast_to(1.0, len(self.state)) if self.counts is None else self.counts

    @property
    def episodes(self) -> int:
        if self.counts is None:
            return int(self.episode[-1]) + 1
        return int(self.counts[np.diff(self.episode, prepend=-1) > 0].sum())


def read_steps(
    source: Source,
    *,
    horizon: int | None = None,
    states: int | Sequence[Hashable] | None = None,
    actions: int | Sequence[Hashable] | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
    bins: Bins | None = None,
    early_end: EarlyEnd = None,
    missing: Collection[str] | None = None,
    autoreset: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    known: Coding | None = None,
    infinite: bool = False,
) -> Steps:
    """Validate a log, against the `horizon`, `states` and `actions` if given. The keywords are `read_episodes`'s.

    A study passes the coding that is `known` to it, so that all its tables get the same bins and stages. With an
    `infinite` horizon, episodes may have any length and be cut anywhere.
    """
    if early_end not in (None, "terminated", "truncated"):
        raise ValueError(f"early_end must be 'terminated' or 'truncated', not {early_end!r}.")
    horizon = None if horizon is None else whole_number("horizon", horizon)
    ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    missing = (missing,) if isinstance(missing, str) else missing if missing is None else tuple(map(str, missing))
    given_states, given_actions = _given("states", states), _given("actions", actions)
    named = {role: _as_tuples(names) for role, names in (columns or {}).items()}
    columns, text = costs_as_rewards(named), {"decimal": decimal, "encoding": encoding}
    if is_wide(columns):
        table, coding, notes = read_wide(source, columns, ignore, missing, bins, given_actions, known, **text)
        horizon = None if infinite else horizon or len(columns["action"])
        if isinstance(columns.get("reward", ""), str):
            # A subject with a final outcome has finished, after however few stages.
            early_end = early_end or "terminated"
    else:
        listed = [kind for kind, given in (("states", states), ("actions", actions)) if given is not None]
        table, coding, notes = read_long(source, columns, ignore, missing, bins, listed, known, **text)
    coding = replace(coding, columns=tuple(named.items()), ignore=ignore, missing=missing)
    unused, costs = [column.name for column in table.unused], holds_costs(named, table.columns["reward"].name)
    terminated, truncated = read_ends(table)
    if missing is None:
        blank_closing_rows(table)
    table, left_out = without_resets(table, terminated, terminated | truncated, autoreset)
    if left_out:
        (terminated, truncated), notes = read_ends(table), notes + left_out
    roles = ("state", "next_state") if "next_state" in table else ("state",)
    (state, *stated), state_labels = read_labels(table, roles, given_states, coding.states)
    next_state = stated[0] if stated else np.full(len(state), UNKNOWN, np.int32)
    ended, longest = terminated | truncated, len(state) + 1 if infinite else horizon
    episode, stage, stationary, times = _places(table, state, next_state, ended, longest, known, notes)
    if times and not (coding.wide or infinite):
        coding = replace(coding, step_name=table.columns["step"].name, step_values=times)
    order = order_of(table, episode, stage)
    rows = Ordered(table, order)
    episode, stage, state, next_state, terminated, truncated = (
        part[order] for part in (episode, stage, state, next_state, terminated, truncated)
    )
    goes_on = np.append(episode[1:] == episode[:-1], False)
    next_state = linked(rows, goes_on, stage, state, next_state, terminated | truncated)

    # An episode's last row may hold only the state in which it ended.
    closing = table.columns["action"].empty & table.columns["reward"].empty
    if closing.any():
        closing = closing[order] & ~goes_on & np.roll(goes_on, 1) & (stage == np.roll(stage, 1) + 1)
        terminated, truncated = (flag | np.roll(flag & closing, -1) for flag in (terminated, truncated))
        goes_on = goes_on & ~np.roll(closing, -1)
        episode, stage, state, next_state, terminated, truncated, goes_on = (
            part[~closing] for part in (episode, stage, state, next_state, terminated, truncated, goes_on)
        )
        rows = rows.without(closing)
    table, order = rows
    (action,), action_labels = read_labels(table, ("action",), given_actions, coding.actions)
    (reward,) = table.numbers("reward")
    counts = table.counts[order]
    if "count" in table:
        notes += doubt_totals(table, reward)
    if coding.has_times:
        notes += _notes_on_times(coding, counts[np.roll(~goes_on, 1) & (stage > 0) & ("episode" in table)].sum())
    if missing is None and actions is None:
        notes += doubt_actions(rows, ~goes_on & (stage > 0))

    logged = int(stage.max()) + 1
    if horizon is not None and logged > horizon:
        fault = f"That is step {horizon + 1} of its episode, and the horizon is {horizon}."
        role = next(role for role in ("step", "episode", "state") if role in table)
        rows.refuse(role, stage == stage[stage >= horizon].min(), fault)
    if horizon is None and not infinite:
        notes.append(f"The horizon, {logged}, is the length of the longest episode.")
    if "terminated" not in table and "done" not in table and (infinite or (horizon or logged) > 1):
        whole = "episode" in table or bool(goes_on.any())
        early = ~goes_on & ~truncated & (infinite | stationary | (stage < ((early_end and horizon) or logged) - 1))
        if infinite and early_end is None:
            early &= _at_a_common_end(state, next_state, counts)
        terminated = _inferred_ends(early, ~goes_on, state, next_state, counts, early_end, whole, notes)
    names = table.columns["episode"].texts if "episode" in table else None
    return Steps(
        *(
            episode,
            stage,
            state,
            action[order],
            0 - reward[order] if costs else reward[order],
            next_state,
            terminated,
            truncated,
            table.rows[order],
        ),
        *(Labels(state_labels, action_labels), 1 if infinite else horizon or logged, stationary, names, unused, notes),
        counts if "count" in table else None,
        coding,
        costs,
        infinite,
    )


def _at_a_common_end(state: np.ndarray, next_state: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An episode may be cut anywhere, so only a state that is often entered and never acted in looks like an end."""
    entered = np.bincount(next_state + 1, counts)[next_state + 1]
    return (next_state != UNKNOWN) & (entered >= _ENDS_IN_COMMON) & ~np.isin(next_state, state)


def _as_tuples(names: Any) -> Any:
    return (
        tuple(map(_as_tuples, names)) if isinstance(names, Collection) and not isinstance(names, str | Set) else names
    )


def _places(
    table: Table,
    state: np.ndarray,
    next_state: np.ndarray,
    ended: np.ndarray,
    horizon: int | None,
    known: Coding | None,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray, bool, tuple[float, ...]]:
    """Each row's episode and stage, whether the log is stationary, and the step column's value at each stage."""
    stationary = "episode" not in table and "step" not in table
    if (
        stationary
        and horizon != 1
        and (split := split_at_flags(table, state, next_state, ended, None if known else horizon))
    ):
        notes.append("The rows are taken to be in order, and are split into episodes at the flags.")
        absent = [role for role in ("terminated", "truncated") if role not in table and "done" not in table]
        if absent and not ended.all() and (next_state[~ended] == UNKNOWN).any():
            note = f"No column marks {absent[0]} episodes, so any such episode is joined to the next."
            notes.append(Guess(f"{note} Add that column, or an episode column."))
        return *split, False, ()
    if stationary and horizon is None:
        raise ValueError(
            "The table has no episode or step column, so its rows are taken as transitions of a stationary model. "
            "Pass horizon=, or name those columns with columns={'episode': ..., 'step': ...}."
        )
    stage, times = read_stages(table, ended, known) if "step" in table else (np.zeros(len(state), np.int64), ())
    return *places(table, stage, state, next_state, ended, horizon), stationary, times


def _notes_on_times(coding: Coding, late: float) -> list[str]:
    name, times = coding.step_name, coding.step_values
    notes = [f"The values of {name!r}, {listing(times)}, are taken as the stages from 0 on."]
    if late:
        note = f"{late:,.0f} episodes begin after {name} {times[0]}, and are taken to lack their first steps."
        notes.append(Guess(f"{note} If they merely began later, count each episode's time from its own start."))
    return notes


def _given(keyword: str, labels: int | Sequence[Hashable] | None) -> tuple[Hashable, ...] | None:
    if labels is None or isinstance(labels, tuple):
        return labels
    if isinstance(labels, Integral | float | str):
        return tuple(range(whole_number(keyword, labels)))
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)  # type: ignore[union-attr]


def _inferred_ends(
    early: np.ndarray,
    last: np.ndarray,
    state: np.ndarray,
    next_state: np.ndarray,
    counts: np.ndarray,
    early_end: EarlyEnd,
    whole: bool,
    notes: list[str],
) -> np.ndarray:
    """Which of the episodes' `last` steps ended them, where no column says. Those that stop `early` show it.

    Unless the episodes are `whole`, a row may be last only because nothing ties it to the next.
    """
    if not early.any() or early_end == "truncated":
        return np.zeros_like(early)
    unused = early & ~np.isin(next_state, state)
    ended = early if early_end and whole else unused
    if not early_end and unused.any():
        notes.append(
            Guess(
                f"No column marks termination. {counts[unused].sum():,.0f} episodes that stop early, in a state that "
                "is unknown or never acted in, are taken to have ended. If they were cut short, pass "
                "early_end='truncated'."
            )
        )
    if whole and (cut := int(counts[early & ~ended].sum())):
        notes.append(
            Guess(
                f"No column marks termination. {cut:,} episodes that stop early, in a state from which others go on, "
                "are taken to have been cut short. If they ended, pass early_end='terminated'."
            )
        )
    return ended | (last & (next_state != UNKNOWN) & np.isin(next_state, next_state[unused]))
