"""An MDP from a table of transitions or from saved arrays."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayes_pips.io.columns import COSTS, Schema, costs_as_rewards, holds_costs
from bayes_pips.io.labels import Start, start_weights, state_mask
from bayes_pips.io.npz import read_arrays
from bayes_pips.io.tables import Table, read_table
from bayes_pips.io.wildcards import expanded
from bayes_pips.mdp.arrays import Order
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.objective import TerminalValues
from bayes_pips.mdp.problem import SUM_TOLERANCE, Labels

_TERMINATED = "terminal terminates done is_terminal is_terminated is_done"
_COLUMNS = {
    "state": "s idstatefrom from from_state state_from current_state source",
    "action": "a idaction act",
    "next_state": "s' sp s_next next_s state' state_next idstateto to to_state state_to new_state target",
    "probability": "p pr prob transition_probability transition_prob",
    "reward": f"r rew rewards | {COSTS}",
}
_OPTIONAL_COLUMNS = {"stage": "h t step time timestep", "terminated": _TERMINATED}
_ARRAYS = {
    "transitions": "P T tx_mat transition transition_matrix transition_probabilities transition_probs",
    "rewards": f"R r_mat reward reward_matrix | {COSTS}",
}
_OPTIONAL_ARRAYS = {
    "initial": "d_0 p_0 mu_0 rho_0 isd start initial_state initial_distribution initial_state_distrib",
    "horizon": "",
    "terminated": _TERMINATED,
    "available": "",
    "state_labels": "",
    "action_labels": "",
}


def read_mdp(
    path: str | PathLike[str] | pd.DataFrame,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    terminal_values: TerminalValues = None,
    initial: Start | None = None,
    terminal_states: Iterable[Hashable] | Hashable = (),
    reward_std: float = 0.0,
    reward_range: tuple[float, float] | None = None,
    columns: Mapping[str, str] | None = None,
    ignore: Collection[str] = (),
    order: Order | None = None,
    wildcard: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> MDP:
    """Read an MDP from a table with one row for each transition, or from the arrays in an `.npz` file.

    A column or an array of costs is minimised, and `reward_range` and `terminal_values` are then costs too.

    Args:
        path: A CSV or TSV file, a data frame, or an `.npz` file.
        horizon: The number of stages. By default the file's, if it has one.
        discount, terminal_values: As in `MDP`.
        initial: A state's label, a mapping from labels to probabilities, or a vector of probabilities.
            By default the file's start distribution, or else the state labelled 0.
        terminal_states: States that end the episode when entered. They need no rows.
        reward_std: The standard deviation of the Gaussian noise added to each reward.
        reward_range: Bounds on the mean rewards, for the prior.
        columns: The file's names for roles that are not recognised, such as `{"reward": "payoff"}` or
            `{"cost": "euros"}`.
        ignore: Columns or arrays to leave out.
        order: For arrays, "action-first" reads `(action, state, next_state)`.
        wildcard: For tables, the text that stands for every state or every action, or "" for none. By default "*"
            is every state, if no row leads to it.
        decimal: For tables, "." or ",". Needed only when the numbers do not show it.
        encoding: For tables, the text encoding.

    Note:
        Names match whatever their case, spaces and punctuation. An unused column gives a warning, or an error if it
        looks like a termination flag. A table's columns are:

        - `state`, or `s`, `idstatefrom`, `from`, `from_state`, `state_from`, `current_state`, `source`
        - `action`, or `a`, `idaction`, `act`
        - `next_state`, or `s'`, `sp`, `s_next`, `next_s`, `state'`, `state_next`, `idstateto`, `to`, `to_state`,
          `state_to`, `new_state`, `target`
        - `probability`, or `p`, `pr`, `prob`, `transition_probability`, `transition_prob`
        - `reward`, or `r`, `rew`, `rewards`, or failing those `cost` or `costs`
        - optionally `stage`, from 0 or 1, or `h`, `t`, `step`, `time`, `timestep`
        - optionally `terminated`, or `terminal`, `terminates`, `done`, `is_terminal`, `is_terminated`, `is_done`

        Labels are kept, with numbers in order before text. 1 and 1.0 are one label, and NA, 007 and 12E4 are text. A
        column with one number in two forms, such as 1.1 and 1.10, is all text. A state's own rows take the place of a
        wildcard's. A named `wildcard` may also be an action, or both state and next state, for staying.

        The delimiter is a comma, semicolon, tab or bar. Titles and empty rows are skipped. Numbers may have a decimal
        comma, or be fractions or percentages.

        The arrays of an `.npz` file mean what they do in `MDP`. Pickles are never loaded, and keywords override the
        file:

        - `transitions`, or `P`, `T`, `tx_mat`, `transition`, `transition_matrix`, `transition_probabilities`,
          `transition_probs`
        - `rewards`, or `R`, `r_mat`, `reward`, `reward_matrix`, or failing those `cost` or `costs`
        - optionally `initial`, or `d_0`, `p_0`, `mu_0`, `rho_0`, `isd`, `start`, `initial_state`,
          `initial_distribution`, `initial_state_distrib`
        - optionally `terminated`, `horizon`, `available`, `state_labels` and `action_labels`
    """
    settings: dict[str, Any] = {"reward_std": reward_std, "reward_range": reward_range}
    settings |= {"discount": discount, "terminal_values": terminal_values}
    if not isinstance(path, pd.DataFrame) and Path(path).suffix.lower() == ".npz":
        schema = Schema(_ARRAYS, _OPTIONAL_ARRAYS, costs_as_rewards(columns, "rewards"), ignore, "array")
        named, unused = read_arrays(Path(path), schema, by_name=True)
        names = {role: list(named)[position] for role, position in schema.match(list(named)).items()}
        if holds_costs(columns, names["rewards"], "rewards"):
            names["costs"] = names.pop("rewards")
        arrays = {role: named[name] for role, name in names.items()}
        mdp = _from_arrays(arrays, horizon, initial, terminal_states, order=order, **settings)
    else:
        if order is not None:
            raise ValueError("order applies only to .npz files. A table's columns are found by name.")
        schema = Schema(_COLUMNS, _OPTIONAL_COLUMNS, costs_as_rewards(columns), ignore)
        table = read_table(path, schema, decimal=decimal, encoding=encoding)
        unused = [column.name for column in table.unused]
        starts: Any = (
            list(initial.keys()) if isinstance(initial, Mapping | pd.Series) else [initial] * isinstance(initial, str)
        )
        noun = "cost" if holds_costs(columns, table.columns["reward"].name) else "reward"
        table = expanded(table, wildcard, starts)
        mdp = _from_table(table, noun, initial, terminal_states, horizon=horizon, **settings)
    schema.warn_unused(unused)
    return mdp


def _from_arrays(
    arrays: dict[str, Any], horizon: int | None, initial: Start | None, terminal_states: Any, **settings: Any
) -> MDP:
    transitions = arrays["transitions"]
    if transitions.ndim < 3:
        raise ValueError(f"transitions must have 3 or 4 axes, not the shape {transitions.shape}.")
    states = Labels.of(transitions.shape[-1], 1, arrays.get("state_labels")).states
    terminal = state_mask("terminal_states", terminal_states, states)
    if terminal.any():
        if "terminated" in arrays:
            raise ValueError("The file already says where episodes end, so leave out terminal_states.")
        arrays["terminated"] = terminal
    arrays["initial"] = start_weights(arrays.get("initial") if initial is None else initial, states)
    if horizon is None and "horizon" in arrays:
        horizon = arrays["horizon"].squeeze().tolist()
    return MDP(**{**arrays, "horizon": horizon}, **settings)


def _from_table(table: Table, noun: str, initial: Start | None, terminal_states: Any, **settings: Any) -> MDP:
    (state, next_state), states = table.labels("state", "next_state")
    (action,), actions = table.labels("action")
    # NaN and infinity pass here, so that the MDP's own check names their state and action.
    probability, reward = table.numbers("probability", "reward", finite=False)
    stage, first_stage = _stages(table) if "stage" in table else (None, 0)
    terminated = state_mask("terminal_states", terminal_states, states)[next_state]
    if "terminated" in table:
        terminated |= table.flags("terminated")
    _refuse_several_models(table, [state, action] + ([] if stage is None else [stage]), probability)
    _refuse_unexplained_flags(table)
    start, settings[noun] = start_weights(initial, states), reward
    try:
        return MDP.from_outcomes(
            state,
            action,
            next_state,
            probability,
            state_labels=states,
            action_labels=actions,
            stage=stage,
            terminated=terminated,
            initial=start,
            **settings,
        )
    except ValueError as error:
        if first_stage and "stage " in str(error):
            raise ValueError(f"{error} Stages count from 0 here: stage 0 is the table's stage 1.") from error
        raise


def _stages(table: Table) -> tuple[np.ndarray, int]:
    """Stages counted from 0, and the table's number for the first."""
    stage = table.whole_numbers("stage")
    present = np.unique(stage)
    first = int(present[0] == 1)
    misplaced = present[present != first + np.arange(len(present))]
    table.refuse("stage", np.isin(stage, misplaced[:1]), "Stages must count up from 0 or 1, without gaps.")
    return stage - first, first


def _refuse_several_models(table: Table, cell: list[np.ndarray], probability: np.ndarray) -> None:
    def sums(keys: list[np.ndarray]) -> np.ndarray:
        return pd.Series(probability).groupby(keys).sum().to_numpy()

    if not table.unused or (largest := sums(cell).max()) <= 1 + SUM_TOLERANCE:
        return
    # No one column may be enough, as with a model number and a stage under an unknown name.
    for group in [*([column] for column in table.unused), table.unused]:
        if (np.abs(sums(cell + [column.codes for column in group]) - 1) <= SUM_TOLERANCE).all():
            names = " and ".join(repr(column.name) for column in group)
            raise ValueError(
                f"The probabilities of a state and action sum to as much as {largest:.6g}, but to 1 for each "
                f"value of {names}. If that column numbers several models, keep the rows of one. If it is "
                "the stage, name it with columns={'stage': ...}."
            )


def _refuse_unexplained_flags(table: Table) -> None:
    if "terminated" in table:
        return
    for column in table.unused:
        truth = column.truth[~column.empty]
        if truth.min() >= 0 and truth.any():
            raise ValueError(
                f"Column {column.name!r} holds true or false. If it says that the episode ends, pass "
                f"columns={{'terminated': {column.name!r}}}. If not, pass ignore=[{column.name!r}]."
            )
