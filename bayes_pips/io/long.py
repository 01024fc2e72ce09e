"""Logs with one row for each step, as a table with one column for each role."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from bayes_pips.io.bins import Bins, Roles
from bayes_pips.io.columns import COSTS, Schema
from bayes_pips.io.counts import counted, successes_as_reward
from bayes_pips.io.missing import blank, blank_next_states
from bayes_pips.io.sources import Source
from bayes_pips.io.tables import Table, read_table
from bayes_pips.io.variables import joined, read_variables, refuse_measurements
from bayes_pips.mdp.logged import Coding

_REQUIRED = {
    "state": "s obs observation observations states current_state from_state idstatefrom",
    "action": "a act actions idaction",
    "reward": f"r rew rewards | {COSTS}",
}
_OPTIONAL = {
    "episode": "ep episodes episode_id eps_id ep_id episode_index episode_number trajectory trajectory_id traj traj_id",
    "step": "t h stage steps timestep step_id step_index step_number",
    "next_state": "s' sp s_next next_s state' state_next new_state next_states to_state idstateto "
    "next_obs obs_next new_obs next_observation next_observations",
    "terminated": "terminal terminals terminateds termination terminations is_terminal is_terminated",
    "truncated": "truncateds truncation truncations is_truncated timeout timeouts",
    "done": "dones is_done",
    "count": None,
    "successes": None,
}
_OF_SEVERAL = ("state", "next_state", "action")


@lru_cache(16)
def log_schema(columns: tuple[tuple[str, Any], ...] = (), ignore: tuple[str, ...] = ()) -> Schema:
    return Schema(_REQUIRED, _OPTIONAL, dict(columns), ignore, several=_OF_SEVERAL)


def read_long(
    source: Source,
    columns: Mapping[str, Any],
    ignore: tuple[str, ...],
    missing: Collection[str] | None,
    bins: Bins | None,
    listed: Collection[str],
    known: Coding | None,
    **options: Any,
) -> tuple[Table, Coding, list[str]]:
    """The table, how its states and actions were made, and notes. The user has `listed` the labels of some kinds."""
    table = read_table(source, log_schema(tuple(successes_as_reward(columns).items()), ignore), **options)
    if "count" in table:
        episode = "episode" if "episode" in table else None
        table = counted(table, "count", "reward" if "successes" in columns else None, episode)
    for role in (part for whole in (*_OF_SEVERAL, "reward") for part in table.parts(whole)):
        blank(table, role, missing or ())
    roles: dict[str, list[Roles]] = {
        "state": _state_roles(table),
        "action": [(part,) for part in table.parts("action")],
    }
    variables, notes = read_variables(table, roles, bins, table.counts, missing is None, known)
    if missing is None and "states" not in listed and "next_state" in table:
        terminated, _ = read_ends(table)
        for state, following in roles["state"]:
            notes += blank_next_states(table, state, following, terminated)
    for kind, groups in ((kind, groups) for kind, groups in roles.items() if len(groups) > 1):
        if f"{kind}s" not in listed:
            refuse_measurements(table, f"{kind}s", [group[0] for group in groups])
        for role, *_ in groups if kind == "state" else ():
            table.refuse(role, table.columns[role].empty, "Every row needs a label there.")
        whole = joined(table, groups, variables)
        for role in chain(*groups):
            del table.columns[role]
        table.columns.update(zip(groups[0], whole, strict=True))
    states, actions = ((tuple(variables[group] for group in groups),) for groups in roles.values())
    return table, Coding(states, actions), list(dict.fromkeys(notes))


def _state_roles(table: Table) -> list[Roles]:
    sides = [table.parts(role) for role in ("state", "next_state") if role in table]
    if len(sides[0]) != len(sides[-1]):
        state, following = ([table.columns[role].name for role in side] for side in sides)
        raise ValueError(
            f"The state is made of {state} and the next state of {following}. Give the next state a column for each "
            "of the state's, in the same order, or leave it out with ignore=."
        )
    return list(zip(*sides, strict=True))


def read_ends(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Terminated and truncated. `done` is an end of either kind, so it is the kind that the others leave open."""
    terminated, truncated, done = (
        table.flags(role) if role in table else np.zeros(len(table.rows), bool)
        for role in ("terminated", "truncated", "done")
    )
    if "terminated" in table:
        return terminated, truncated | (done & ~terminated)
    return done & ~truncated, truncated
