"""The actions on offer in each state, as users state them."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from bayes_pips.io.labels import listing
from bayes_pips.io.lookup import EVERY_STAGE, Lookup, loaded
from bayes_pips.io.sources import Source
from bayes_pips.mdp.arrays import flags
from bayes_pips.mdp.logged import Transitions

Available: TypeAlias = Mapping[Any, Any] | Source | ArrayLike
Mask: TypeAlias = Bool[np.ndarray, "stage state action"]


def read_available(available: Available, lookup: Lookup, logged: Transitions | None, usual: Mask | None = None) -> Mask:
    """`usual` holds where the user says nothing, and narrows what they say of a state without naming a stage."""
    usual = np.broadcast_to(True if usual is None else usual, lookup.shape)
    # The extra, last stage holds the entries for every stage.
    listed, offered = (
        np.zeros((lookup.horizon + 1, usual.shape[1]), bool),
        np.zeros((lookup.horizon + 1, *usual.shape[1:]), bool),
    )
    source = _without_grid(loaded(available))
    if isinstance(source, str) and source == "logged":
        if logged is None or not len(logged.state):
            raise ValueError("available='logged' needs a log. Start with Study.from_log, or declare it later.")
        listed[EVERY_STAGE, logged.state] = offered[EVERY_STAGE, logged.state, logged.action] = True
    elif isinstance(source, Mapping | pd.Series) or lookup.is_table(source):
        try:
            (_from_table if lookup.is_table(source) else _from_mapping)(source, lookup, listed, offered)
        except ValueError as error:
            hint = " List any that the log lacks in states= or actions=." * ("is not among" in str(error))
            raise ValueError(f"available: {error}{hint}") from error
    else:
        return _from_array(source, lookup)
    if (twice := listed[:-1] & listed[EVERY_STAGE]).any():
        state = lookup.labels.states[twice.any(0).argmax()]
        raise ValueError(f"available has the state {state!r} both with a stage and without one.")
    narrowed = offered[EVERY_STAGE] & usual
    always = np.where(narrowed.any(-1, keepdims=True), narrowed, offered[EVERY_STAGE])
    mask = np.where(listed[:-1, :, None], offered[:-1], np.where(listed[EVERY_STAGE, :, None], always, usual))
    if not mask.any():
        raise ValueError("available offers no action in any state.")
    return mask


def _without_grid(source: Any) -> Any:
    """A data frame of flags, with a row for each state and a column for each action, as a mapping or an array."""
    if not isinstance(source, pd.DataFrame):
        return source
    if all(isinstance(axis, pd.RangeIndex) for axis in source.axes):
        return source.to_numpy()
    if (source.dtypes == "bool").all() and "action" not in source:
        return {state: list(row.index[row]) for state, row in source.iterrows()}
    return source


def _from_mapping(source: Any, lookup: Lookup, listed: np.ndarray, offered: np.ndarray) -> None:
    for key, actions in source.items():
        if listed[place := lookup.place(key)]:
            raise ValueError(f"The state {lookup.labels.states[place[1]]!r} is given twice.")
        if isinstance(actions, Mapping):
            raise ValueError(f"List the actions on offer in {key!r}, in place of {actions!r}.")
        lone = not pd.api.types.is_list_like(actions) or (
            isinstance(actions, tuple) and actions in lookup.labels.actions
        )
        listed[place] = True
        for action in [actions] if lone else actions:
            if isinstance(action, bool | np.bool_) and str(action) not in map(str, lookup.labels.actions):
                raise ValueError("List each state's actions by their labels, not as true and false.")
            offered[(*place, lookup.index("actions", action, None if place[0] == EVERY_STAGE else place[0]))] = True


def _from_table(source: Any, lookup: Lookup, listed: np.ndarray, offered: np.ndarray) -> None:
    """With a column of flags, a state that has only false rows offers all the other actions."""
    stage, state, action, table = lookup.entries(source, {"available": "offered allowed"})
    marked = table.flags("available") if "available" in table else np.ones(len(stage), bool)
    listed[stage, state] = offered[stage[marked], state[marked], action[marked]] = True
    if not marked.all():
        table.refuse("available", ~marked & offered[stage, state, action], "Another row offers that action.")
        offered[listed & ~offered.any(-1)] = True
        offered[stage[~marked], state[~marked], action[~marked]] = False
    if table.unused:
        names = listing([column.name for column in table.unused])
        warnings.warn(f"These columns of available are not used: {names}. Each row offers its action.", stacklevel=6)


def _from_array(source: Any, lookup: Lookup) -> Mask:
    mask = lookup.with_end(flags("available", np.asarray(source)), -2, True)
    if mask.shape not in (lookup.shape, lookup.shape[1:]) or not mask.any():
        raise ValueError(f"available must mark some cells, with shape {lookup.shape} or {lookup.shape[1:]}.")
    return np.broadcast_to(mask, lookup.shape).copy()
