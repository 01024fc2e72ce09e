"""Reading the array layouts in which users hold an MDP."""

import warnings
from typing import Any, Literal

import numpy as np
from scipy import sparse

from bayes_pips.mdp.sparse import SparseTable, Table, dense_if_small, entries
from bayes_pips.memory import require_memory

Order = Literal["state-first", "action-first"]


def as_table(name: str, values: Any) -> Any:
    """A float array from nested lists or an array. SciPy sparse input, or a list of that, stays sparse if large."""
    if isinstance(values, np.ndarray):
        remedy = "Leave out the stage axis if stages are alike, or pass a SciPy sparse array."
        require_memory(24 * values.size, f"{name} of shape {values.shape}", remedy)
    try:
        if is_sparse(values):
            return dense_if_small(values if isinstance(values, SparseTable) else SparseTable.from_scipy(values))
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error


def is_sparse(values: Any) -> bool:
    return isinstance(values, SparseTable) or sparse.issparse(values) or _lists_sparse_matrices(values)


def _lists_sparse_matrices(values: Any) -> bool:
    listed = isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object)
    return listed and len(values) > 0 and sparse.issparse(values[0])


def transition_array(transitions: Any, order: Order | None) -> tuple[Table, Order]:
    """Transitions as ([stage,] state, action, next state), and the order in which they came."""
    if order not in (None, "state-first", "action-first"):
        raise ValueError(f"order must be 'state-first' or 'action-first', not {order!r}.")
    array = as_table("transitions", transitions)
    if sparse.issparse(transitions) and array.ndim == 2 and len(array) % array.shape[1] == 0:
        states = array.shape[1]
        by_state, by_action = array.reshape(states, -1, states), array.reshape(-1, states, states)
        if order is None:
            _warn_if_order_matters(by_state, by_action, "The rows are stacked in one matrix")
        array = by_action if order == "action-first" else by_state
    elif order is None and _lists_sparse_matrices(transitions) and len(array) != array.shape[1] == array.shape[2]:
        order = "action-first"
    elif order is None and array.ndim == 3 and len(set(array.shape)) == 1:
        _warn_if_order_matters(array, array, "There are as many actions as states")
    if array.ndim not in (3, 4) or array.size == 0:
        raise ValueError(f"transitions must have shape ([stage,] state, action, next state), not {array.shape}.")
    if order == "action-first":
        array = array.swapaxes(-3, -2)
    if array.shape[-3] != array.shape[-1]:
        advice = " For (action, state, next state), as in pymdptoolbox, pass order='action-first'."
        raise ValueError(
            f"transitions must have shape ([stage,] state, action, next state), not {array.shape}."
            + advice * (order != "action-first" and array.shape[-2] == array.shape[-1])
        )
    return array, order or "state-first"


def sparse_rows(values: Any) -> Table:
    """Sparse input as ([stage,] state, action, next state). A list has a matrix for each action."""
    return transition_array(values, "action-first" if _lists_sparse_matrices(values) else "state-first")[0]


def _warn_if_order_matters(by_state: Table, by_action: Table, cause: str) -> None:
    first, second = (
        np.vstack([*where, values]) for where, values in map(entries, (by_state, by_action.swapaxes(0, 1)))
    )
    if not np.array_equal(first, second, equal_nan=True):
        warnings.warn(
            f"{cause}, so the shape of transitions does not show their order. "
            "They are read as (state, action, next state). Pass order='state-first' to confirm that, or "
            "order='action-first' for (action, state, next state), as in pymdptoolbox.",
            stacklevel=4,
        )


def per_transition(
    name: str, values: Any, sizes: tuple[int | None, int, int], *, staged: bool, order: Order = "state-first"
) -> Table:
    """Values for each cell or each transition, as (1 or stage, state, action, 1 or next state).

    `staged` settles the one shape that can be read both ways: (stage, state, action) if it is set.
    """
    horizon, states, actions = sizes
    array = as_table(name, values)
    stages = {1, horizon}
    transition_shape = (actions, states, states) if order == "action-first" else (states, actions, states)
    if array.shape == (states, actions):
        return np.asarray(array)[None, :, :, None]
    if is_sparse(values) and array.shape == (states * actions, states):
        array = array.reshape(*transition_shape)
    by_stage = array.shape[1:] == (states, actions) and len(array) in stages
    by_transition = array.shape == transition_shape or (array.shape[1:] == transition_shape and len(array) in stages)
    if by_stage and by_transition and not staged and states > 1:
        raise ValueError(
            f"{name} of shape {array.shape} could be (stage, state, action) or (state, action, next state). "
            f"Pass {name}[..., None] for the first, or {name}[None] for the second."
        )
    if by_stage:
        return np.asarray(array)[..., None]
    if by_transition:
        array = array.reshape(-1, *transition_shape)
        return array.swapaxes(1, 2) if order == "action-first" else array
    if array.shape[1:] == (states, actions, 1) and len(array) in stages:
        return np.asarray(array)
    raise ValueError(
        f"{name} must have shape ([stage,] state, action[, next state]), with {states} states, "
        f"{actions} actions and horizon {horizon}, not {array.shape}."
    )


def flags(name: str, values: Table) -> Any:
    if not np.isin(values.values if isinstance(values, SparseTable) else values, (0, 1)).all():
        raise ValueError(f"{name} must hold only true and false.")
    return values if isinstance(values, SparseTable) else values.astype(bool)
