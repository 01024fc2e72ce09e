"""Policies in the user's terms: reading those that they give, and spelling ours out in their table's own values."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from bayes_pips.io.bins import bounds_by_label
from bayes_pips.io.columns import plain
from bayes_pips.io.labels import listing
from bayes_pips.io.lookup import EVERY_STAGE, STEP_NAMES, Lookup, loaded
from bayes_pips.io.variables import END, parts_of
from bayes_pips.mdp.logged import Coding, Variable
from bayes_pips.mdp.problem import SUM_TOLERANCE
from bayes_pips.mdp.sparse import extremes_by_next_state
from bayes_pips.mdp.statistics import Statistics

# The columns to which `read_policy` gives a meaning, also where an export lacks them.
_RESERVED = ("stage", "state", "action", "probability", "prob")


def _lookup(statistics: Statistics) -> Lookup:
    return Lookup(statistics.problem.labels, statistics.problem.horizon, getattr(statistics, "coding", None))


def state_index(statistics: Statistics, state: Any, stage: int | None = None) -> int:
    """A state's index from its label, or from a tuple or mapping of its parts, which may be raw measurements.

    In a wide log, the `stage` says which columns the parts belong to.
    """
    return _lookup(statistics).index("states", state, stage)


def read_policy(policy: Any, statistics: Statistics) -> Float[np.ndarray, "stage state action"]:
    """Action probabilities, with a row of zeros where the policy says nothing.

    Args:
        policy: An array of action indices `([stage,] state)` or of probabilities `([stage,] state, action)`; an action,
            to be taken wherever it is on offer; a mapping from a state or from `(stage, state)` to an action or to
            `{action: probability}`; a function of the stage and the state's label that gives either, or None; or a
            table or file of `[stage,] state, action[, probability]`.
    """
    lookup, available = _lookup(statistics), statistics.problem.available
    if (
        not (callable(policy) or pd.api.types.is_list_like(policy))
        or isinstance(policy, tuple)
        and policy in lookup.labels.actions
    ):
        if not isinstance(policy, Path) and lookup.matches("actions", policy):
            return _always(lookup.index("actions", policy), lookup, available)
        if not (lookup.is_table(policy) and Path(policy).exists()):
            raise ValueError(f"The policy {policy!r} is neither a file nor one of {listing(lookup.labels.actions)}.")
    # The extra, last stage holds the entries for every stage.
    chances, policy = np.zeros((lookup.horizon + 1, *lookup.shape[1:])), loaded(policy)
    if isinstance(policy, pd.DataFrame) and (policy.index.name, policy.columns.name) == ("state", "stage"):
        policy = policy.T.stack().dropna()
    visited: Any = statistics.visits.any(-1)
    visited = np.broadcast_to(visited.any(0), visited.shape) if statistics.stationary else visited
    if callable(policy):
        _from_entries(_answers(policy, statistics, lookup, visited), lookup, chances)
    elif lookup.is_table(policy):
        _from_table(policy, lookup, chances)
    elif isinstance(policy, Mapping | pd.Series):
        _from_entries(((lookup.place(key), choice) for key, choice in policy.items()), lookup, chances)
    else:
        _from_array(policy, lookup, chances)
    said: Any = chances.any(-1)
    if (twice := said[:-1] & said[EVERY_STAGE]).any():
        state = lookup.labels.states[twice.any(0).argmax()]
        raise ValueError(f"The policy has the state {state!r} both with a stage and without one.")
    chances = (chances[:-1] + chances[EVERY_STAGE]) * available.any(-1, keepdims=True)
    illegal = (chances > 0) & ~available
    # A rule for every stage need not suit a stage at which the log never shows that state.
    excused = ~visited & (callable(policy) | said[EVERY_STAGE] & (chances.any(-1) & ~illegal.any(-1)).any(0))
    if (refused := illegal & ~excused[..., None]).any():
        raise ValueError(f"The policy takes an unavailable action at {lookup.labels.first(refused)}.")
    chances[illegal.any(-1)] = 0
    if not chances.any():
        raise ValueError("The policy gives no action in any state.")
    return chances / np.where(chances.any(-1), chances.sum(-1), 1)[..., None]


def _always(action: int, lookup: Lookup, available: np.ndarray) -> np.ndarray:
    chances = 1.0 * (available & (np.arange(available.shape[-1]) == action))
    if not chances.any():
        raise ValueError(f"The action {lookup.labels.actions[action]!r} is unavailable in every state.")
    return chances


def _answers(policy: Any, statistics: Statistics, lookup: Lookup, visited: np.ndarray) -> Iterator[Any]:
    """Ask a function about each state in which an episode may need an action."""
    problem, coding = statistics.problem, lookup.coding
    ends = problem.continuation is not None and extremes_by_next_state(problem.continuation)[1] == 0
    needed = visited | (problem.available.any(-1) & ~(ends & ~visited.any(0) & (problem.initial == 0)))
    for stage, state in np.argwhere(needed).tolist():
        label = lookup.labels.states[state]
        foreign = coding.wide and all(parts_of(label, each) is None for each in coding.variables("states", stage))
        if not visited[stage, state] and (foreign or label == END):
            continue
        try:
            choice = policy(stage, label)
        except LookupError:
            if visited[stage, state]:
                raise
        else:
            yield (stage, state), choice


def _from_entries(entries: Iterator[Any], lookup: Lookup, chances: np.ndarray) -> None:
    said = np.zeros(chances.shape[:2], bool)
    for place, choice in entries:
        if choice is None:
            continue
        stage = None if place[0] == EVERY_STAGE else place[0]
        where, seen = f"At {lookup.labels.cell(stage, place[1])}", set()
        if said[place]:
            raise ValueError(f"{where}, the policy has two entries.")
        said[place] = True
        for label, chance in choice.items() if isinstance(choice, Mapping | pd.Series) else [(choice, 1.0)]:
            try:
                action = lookup.index("actions", label, stage)
            except ValueError as error:
                raise ValueError(f"{where}, the policy's {error}") from None
            if action in seen or not isinstance(chance, Real):
                raise ValueError(f"{where}, the policy needs one number as the probability of {label!r}.")
            seen.add(action)
            chances[(*place, action)] = chance
    _require_distributions(chances, said, lookup)


def _from_table(source: Any, lookup: Lookup, chances: np.ndarray) -> None:
    stage, state, action, table = lookup.entries(source, {"probability": "prob"})
    weighted = "probability" in table
    repeated = pd.MultiIndex.from_arrays([stage, state, *[action] * weighted]).duplicated()
    fault = "and action too." if weighted else "too. A policy with several actions there needs a probability column."
    table.refuse("state", repeated, f"An earlier row has that {'stage, ' * bool(stage.max() >= 0)}state {fault}")
    chances[stage, state, action] = table.numbers("probability")[0] if weighted else 1.0
    said = np.zeros(chances.shape[:2], bool)
    said[stage, state] = True
    _require_distributions(chances, said, lookup)


def _from_array(policy: Any, lookup: Lookup, chances: np.ndarray) -> None:
    array, (horizon, states, actions) = np.asarray(policy), lookup.shape
    if array.dtype.kind not in "biuf":
        raise ValueError("A policy's array must hold action indices or probabilities. Give labels in a mapping.")
    rows, indices = lookup.with_end(array, -2, 0), lookup.with_end(array.astype(float), -1, -math.inf)
    as_rows, as_indices = (
        rows.shape in (lookup.shape, (states, actions)),
        indices.shape in ((horizon, states), (states,)),
    )
    if as_rows and (rows.ndim == 3 or array.dtype.kind in "bf"):
        chances[slice(-1) if rows.ndim == 3 else EVERY_STAGE] = rows
        _require_distributions(chances, np.count_nonzero(chances, -1) > 0, lookup)
    elif as_indices:
        if array.dtype == bool or not np.isin(array, np.arange(actions)).all():
            raise ValueError(f"A policy must hold action indices from 0 to {actions - 1}.")
        chances[slice(-1) if indices.ndim == 2 else EVERY_STAGE] = indices[..., None] == np.arange(actions)
    else:
        raise ValueError(
            f"A policy's array must hold action indices in the shape {(horizon, states)} or {(states,)}, or "
            f"probabilities, as floats, in the shape {lookup.shape} or {(states, actions)}. This has {array.shape}."
        )


def _require_distributions(chances: np.ndarray, said: np.ndarray, lookup: Lookup) -> None:
    faulty = said & ~((chances >= 0).all(-1) & (abs(chances.sum(-1) - 1) <= SUM_TOLERANCE))
    if faulty.any():
        stage, state = np.argwhere(faulty)[0].tolist()
        row, where = chances[stage, state], lookup.labels.cell(stage if stage < lookup.horizon else None, state)
        raise ValueError(
            f"At {where}, the policy's probabilities must be 0 or more and sum to 1. "
            f"They are [{listing(row[row != 0].tolist())}], and sum to {row.sum():g}."
        )


def spelled_out(table: pd.DataFrame, statistics: Statistics) -> pd.DataFrame:
    """A table of stages, states and actions, with columns that say the same in the log's own values.

    They are the step, if the log has times; each part of a label of several; and `NAME_from` and `NAME_below` for a
    column in bins. A name that is taken gets `logged_` in front.
    """
    coding = _lookup(statistics).coding
    stages: list[Any] = table["stage"].tolist() if "stage" in table else [None] * len(table)
    added: dict[str, list[Any]] = {}
    if coding.has_times and "stage" in table:
        added[coding.step_name] = list(map(dict(enumerate(coding.step_values)).get, stages))
    for kind in (kind for kind in ("state", "action") if kind in table):
        for name, values in _columns(coding, f"{kind}s", stages, table[kind].tolist()).items():
            # In a wide log, one stage's action may be part of the next one's state.
            added[name] = [
                old if new is None else new for old, new in zip(added.get(name, values), values, strict=True)
            ]
    taken = {plain(str(name)) for name in (*table.columns, *_RESERVED)} | set(STEP_NAMES) - {plain(coding.step_name)}
    columns = {}
    for name, values in added.items():
        while plain(name) in taken:
            name = f"logged_{name}"
        taken.add(plain(name))
        text = any(isinstance(value, str) for value in values)
        columns[name] = pd.array(
            values, "string" if text else None if any(value is not None for value in values) else "Float64"
        )
    return table.assign(**columns) if columns else table


def _columns(coding: Coding, kind: str, stages: list[Any], labels: list[Any]) -> dict[str, list[Any]]:
    """The parts and the bins' edges for each row's label. They are None where they do not apply."""
    every = coding.variables(kind, None)
    with_parts = any(len(variables) > 1 for variables in every)

    def cells(variable: Variable, part: Any) -> dict[str, Any]:
        found = {variable.name: part} if with_parts else {}
        if variable.edges:
            bounds = bounds_by_label(variable.edges).get(part, (math.inf, math.inf))
            found |= {
                f"{variable.name}_{end}": edge if math.isfinite(edge) else None
                for end, edge in zip(("from", "below"), bounds, strict=True)
            }
        return found

    def row(stage: int | None, label: Any) -> dict[str, Any]:
        readings = [(variables, parts_of(label, variables)) for variables in coding.variables(kind, stage)]
        pairs = (pair for variables, parts in readings if parts for pair in zip(variables, parts, strict=True))
        return {name: value for pair in pairs for name, value in cells(*pair).items()}

    names = [name for variables in every for variable in variables for name in cells(variable, None)]
    keys = list(zip(stages if coding.wide else [None] * len(labels), labels, strict=True)) if names else []
    rows = {key: row(*key) for key in set(keys)}
    return {name: [rows[key].get(name) for key in keys] for name in names}
