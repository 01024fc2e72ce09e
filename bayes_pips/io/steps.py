"""A log of episodes as validated arrays, with one entry for each step."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from bayes_pips.checks import whole_number
from bayes_pips.io.columns import Schema
from bayes_pips.io.missing import Guess, blank, blank_in_log, doubt_actions
from bayes_pips.io.ordering import UNKNOWN, Ordered, linked, order_of, places
from bayes_pips.io.resets import without_resets
from bayes_pips.io.sources import Source
from bayes_pips.io.tables import Table, read_table
from bayes_pips.io.wide import is_wide, read_wide
from bayes_pips.mdp.problem import Labels

EarlyEnd = Literal["terminated", "truncated"] | None

_REQUIRED = {
    "state": "s obs observation observations states current_state from_state idstatefrom",
    "action": "a act actions idaction",
    "reward": "r rew rewards",
}
_OPTIONAL = {
    "episode": "ep episodes episode_id eps_id ep_id episode_index episode_number trajectory trajectory_id traj traj_id",
    "step": "t h stage steps timestep step_id step_index step_number",
    "next_state": "s' sp s_next next_s state' state_next new_state next_states to_state idstateto "
    "next_obs obs_next new_obs next_observation next_observations",
    "terminated": "terminal terminals terminateds termination terminations is_terminal is_terminated",
    "truncated": "truncateds truncation truncations is_truncated timeout timeouts",
    "done": "dones is_done",
}


class Steps(NamedTuple):
    """Steps in order of episode and stage. States and actions are indices into `labels`, and stages count from 0.

    `episode` numbers the episodes from 0, and `episode_names` holds their texts if the table names them. A row that
    cannot be tied to others is an episode of its own. `next_state` is `UNKNOWN` where the table does not show it.
    `row` is the table's row number. A `stationary` log has no stages, so all are 0. `notes` say what was inferred.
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


def read_steps(
    source: Source,
    *,
    horizon: int | None = None,
    states: int | Sequence[Hashable] | None = None,
    actions: int | Sequence[Hashable] | None = None,
    columns: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
    early_end: EarlyEnd = None,
    missing: Collection[str] | None = None,
    autoreset: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> Steps:
    """Validate a log, against the `horizon`, `states` and `actions` if given. The keywords are `read_episodes`'s."""
    if early_end not in (None, "terminated", "truncated"):
        raise ValueError(f"early_end must be 'terminated' or 'truncated', not {early_end!r}.")
    horizon = None if horizon is None else whole_number("horizon", horizon)
    ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    missing = [missing] if isinstance(missing, str) else missing if missing is None else list(map(str, missing))
    given_states, given_actions, notes = _given("states", states), _given("actions", actions), list[str]()
    if is_wide(columns := columns or {}):
        table, notes = read_wide(source, columns, ignore, missing, given_actions, decimal=decimal, encoding=encoding)
        horizon = horizon or len(columns["action"])
        if isinstance(columns["reward"], str):
            # A subject with a final outcome has finished, after however few stages.
            early_end = early_end or "terminated"
    else:
        table = read_table(source, log_schema(tuple(columns.items()), ignore), decimal=decimal, encoding=encoding)
        for role in table.columns.keys() & {"state", "action", "reward", "next_state"}:
            blank(table, role, missing or ())
    unused = [column.name for column in table.unused]
    terminated, truncated = _ends(table)
    if missing is None:
        notes += blank_in_log(table, terminated, states is None)
    table, left_out = without_resets(table, terminated, terminated | truncated, autoreset)
    if left_out:
        (terminated, truncated), notes = _ends(table), notes + left_out
    roles = ("state", "next_state") if "next_state" in table else ("state",)
    (state, *stated), state_labels = table.labels(*roles, among=given_states, optional="next_state")
    next_state = stated[0] if stated else np.full(len(state), UNKNOWN, np.int32)
    stationary = "episode" not in table and "step" not in table
    if stationary and horizon is None:
        raise ValueError(
            "The table has no episode or step column, so its rows are taken as transitions of a stationary model. "
            "Pass horizon=, or name those columns with columns={'episode': ..., 'step': ...}."
        )
    episode, stage = places(table, state, next_state, terminated | truncated, horizon)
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
    (action,), action_labels = table.labels("action", among=given_actions)
    (reward,) = table.numbers("reward")
    if missing is None and actions is None:
        notes += doubt_actions(rows, ~goes_on & (stage > 0))

    logged = int(stage.max()) + 1
    if horizon is not None and logged > horizon:
        fault = f"That is step {horizon + 1} of its episode, and the horizon is {horizon}."
        rows.refuse("step" if "step" in table else "episode", stage == stage[stage >= horizon].min(), fault)
    if horizon is None:
        notes.append(f"The horizon, {logged}, is the length of the longest episode.")
    if "terminated" not in table and "done" not in table and (horizon or logged) > 1:
        whole = "episode" in table or bool(goes_on.any())
        early = ~goes_on & ~truncated & (stationary | (stage < ((early_end and horizon) or logged) - 1))
        terminated = _inferred_ends(early, ~goes_on, state, next_state, early_end, whole, notes)
    names = table.columns["episode"].texts if "episode" in table else None
    return Steps(
        *(episode, stage, state, action[order], reward[order], next_state, terminated, truncated, table.rows[order]),
        *(Labels(state_labels, action_labels), horizon or logged, stationary, names, unused, notes),
    )


@lru_cache(16)
def log_schema(columns: tuple[tuple[str, str], ...] = (), ignore: tuple[str, ...] = ()) -> Schema:
    return Schema(_REQUIRED, _OPTIONAL, dict(columns), ignore)


def _given(keyword: str, labels: int | Sequence[Hashable] | None) -> tuple[Hashable, ...] | None:
    if labels is None or isinstance(labels, tuple):
        return labels
    if isinstance(labels, Integral | float | str):
        return tuple(range(whole_number(keyword, labels)))
    return tuple(label.item() if isinstance(label, np.generic) else label for label in labels)  # type: ignore[union-attr]


def _ends(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """`done` is an end of either kind, so it counts as the kind that the other columns leave open."""
    terminated, truncated, done = (
        table.flags(role) if role in table else np.zeros(len(table.rows), bool)
        for role in ("terminated", "truncated", "done")
    )
    if "terminated" in table:
        return terminated, truncated | (done & ~terminated)
    return done & ~truncated, truncated


def _inferred_ends(
    early: np.ndarray,
    last: np.ndarray,
    state: np.ndarray,
    next_state: np.ndarray,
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
                f"No column marks termination. {unused.sum():,} episodes that stop early, in a state that is unknown "
                "or never acted in, are taken to have ended. If they were cut short, pass early_end='truncated'."
            )
        )
    if whole and (cut := np.count_nonzero(early & ~ended)):
        notes.append(
            Guess(
                f"No column marks termination. {cut:,} episodes that stop early, in a state from which others go on, "
                "are taken to have been cut short. If they ended, pass early_end='terminated'."
            )
        )
    return ended | (last & (next_state != UNKNOWN) & np.isin(next_state, next_state[unused]))
