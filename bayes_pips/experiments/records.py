"""The configuration inside a result: its MDP and its priors, as plain variables that NetCDF can hold."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.inference.model import Model
from bayes_pips.io.visited import CELL, DENSE_VARIABLES, ROW, RUN, is_listed, listed_entries
from bayes_pips.mdp import sparse
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.outcomes import Listing, Outcomes
from bayes_pips.mdp.problem import Labels, Problem
from bayes_pips.mdp.sparse import SparseTable, Table, as_array, dense_if_small
from bayes_pips.mdp.statistics import Statistics

_PRIOR_FIELDS = {
    part.name: ROW if part.name in ("concentration", "payoffs") else CELL for part in fields(ConjugatePrior)
}
_OUTCOME_COLUMNS = Listing._fields[3:]
# Arrays say more about transitions of probability 0 than the outcomes do.
MDP_TABLES = ("continuation", "transition_rewards")
_MDP_SETTINGS = ("initial", "reward_std", "reward_range")
_MDP_ROW = ("mdp_stage", *ROW[1:])


def mdp_arrays(mdp: MDP, *, padded: bool = False) -> dict[str, Any]:
    """The outcomes are padded rows. Rows of very unequal widths are lists, with each outcome's flat `cell`."""
    outcomes = mdp.outcomes
    if outcomes.layout.owners is not None and padded:
        outcomes = Outcomes.of(outcomes.shape, outcomes.listed(), blocks=False)
    if outcomes.layout.owners is None:
        next_state = np.where(outcomes.probability > 0, np.asarray(outcomes.layout.successors, np.int64), 0)
        arrays: dict[str, Any] = dict(zip(_OUTCOME_COLUMNS, (next_state, *outcomes[1:]), strict=True))
    else:
        listed = outcomes.listed()
        arrays = dict(zip(_OUTCOME_COLUMNS, listed[3:], strict=True))
        arrays["cell"] = np.ravel_multi_index(listed[:3], outcomes.shape[:3])
    arrays |= {name: getattr(mdp, name) for name in (*MDP_TABLES, *_MDP_SETTINGS)}
    objective = mdp.objective
    arrays |= {"discount": objective.discount if objective.discount < 1 else None, "costs": objective.costs or None}
    return arrays | {"terminal_values": objective.terminal_values, "reward_range": np.array(mdp.reward_range)}


def mdp_variables(mdp: MDP) -> dict[str, Any]:
    arrays = mdp_arrays(mdp)
    listed = ("outcome",) if "cell" in arrays else (*_MDP_ROW[:3], "outcome")
    dims = {"initial": "state", "reward_std": (), "reward_range": "end"} | dict.fromkeys(MDP_TABLES, _MDP_ROW)
    dims |= {"discount": (), "costs": (), "terminal_values": "state"}
    variables: dict[str, Any] = {"mdp_infinite": True} if mdp.objective.infinite else {}
    for name, array in arrays.items():
        if isinstance(array, SparseTable):
            agreed = np.full(mdp.states, np.nan) if array.by_next_state is None else array.by_next_state
            variables |= {
                f"mdp_{name}_keys": (f"mdp_{name}_entry", array.keys),
                f"mdp_{name}_values": (f"mdp_{name}_entry", array.values),
                f"mdp_{name}_by_next_state": ("next_state", agreed),
                f"mdp_{name}_by_cell": (_MDP_ROW[:3], np.broadcast_to(array.by_cell, array.shape[:3])),
            }
        elif array is not None:
            variables[f"mdp_{name}"] = (dims.get(name, listed), array)
    return variables


def stored(results: xr.Dataset, name: str, last: Sequence[str] = ()) -> Any:
    """A variable that is the same for every run, with the dimensions `last` in that order."""
    if not isinstance(results, xr.Dataset) or name not in results:
        raise ValueError(f"This is not a whole result of simulate or contraction: it has no variable '{name}'.")
    # Joining results along the run dimensions repeats the configuration.
    variable = results.variables[name].transpose(*RUN, ..., *last, missing_dims="ignore")
    values = variable.to_numpy()
    first = values[(0,) * sum(dim in RUN for dim in variable.dims)]
    if values.size > np.size(first) and not ((values == first) | ((values != values) & (first != first))).all():
        raise ValueError(f"These results mix several settings: '{name}' differs between them.")
    return first


def mdp_of(results: xr.Dataset) -> MDP:
    """The MDP that produced some runs or a contraction curve."""
    arrays = {name: stored(results, f"mdp_{name}") for name in (*_OUTCOME_COLUMNS, *_MDP_SETTINGS)}
    optional = (*MDP_TABLES, "cell", "discount", "costs", "terminal_values")
    arrays |= {name: stored(results, f"mdp_{name}") for name in optional if f"mdp_{name}" in results}
    states, actions = (results[dim].to_numpy().tolist() for dim in CELL[1:])
    for name in (name for name in MDP_TABLES if f"mdp_{name}_keys" in results):
        parts = [stored(results, f"mdp_{name}_{part}") for part in ("keys", "values", "by_next_state", "by_cell")]
        arrays[name] = SparseTable((*parts[-1].shape, len(states)), *parts)
    return rebuilt_mdp(None if "mdp_infinite" in results else results.sizes["stage"], states, actions, **arrays)


def rebuilt_mdp(horizon: int | None, states: Sequence[Any], actions: Sequence[Any], **arrays: Any) -> MDP:
    """The MDP with these `mdp_arrays`. Normalising them again would change the last digits, and with them a run."""
    labels, columns = Labels.of(len(states), len(actions), states, actions), [arrays[each] for each in _OUTCOME_COLUMNS]
    if "cell" in arrays:
        shape = (int(arrays["cell"].max()) // (len(states) * len(actions)) + 1, len(states), len(actions))
        listed = Listing(*np.unravel_index(arrays["cell"], shape), *columns)
    else:
        shape, where = (len(columns[0]), len(states), len(actions)), np.nonzero(arrays["probability"])
        if columns[0].shape[:3] != shape:
            raise ValueError("This is not a whole result of simulate or contraction: states or actions are missing.")
        listed = Listing(*where[:3], *(column[where] for column in columns))
    discount, terminal, costs = map(arrays.get, ("discount", "terminal_values", "costs"))
    objective = Objective(float(discount or 1), horizon is None and discount is not None, terminal, bool(costs))
    settings = arrays["initial"], float(arrays["reward_std"]), objective.signed_range(arrays["reward_range"]), objective
    mdp = MDP._of(Outcomes.of(shape, listed), labels, horizon, *settings)
    mdp.initial = arrays["initial"]
    for name in MDP_TABLES:
        if arrays.get(name) is not None:
            setattr(mdp, name, arrays[name])
    return mdp


class _Token(str):
    """A prior that is not conjugate is code, which no file holds. It lives as long as a result with its token."""

    model: Model | None = None

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return str, ("".join(self),)


def model_variables(models: Sequence[Model], along: str = "agent") -> dict[str, Any]:
    """Each `Model.cells`. `_stages` is the length of a table's stage axis: 1 if shared, 0 if absent."""
    problem, tokens = models[0].problem, np.full(len(models), "", object)
    for index, model in enumerate(models):
        # NetCDF takes no mix of types.
        tokens[index] = _Token("" if model.is_data else "code")
        tokens[index].model = None if model.is_data else model
    variables: dict[str, Any] = {
        "prior_method": (along, [model.method for model in models]),
        "prior_likelihood": (along, [model.problem.likelihood for model in models]),
        "prior_fills_outline": (along, [model.full_support for model in models]),
        # Without the fast path, xarray would turn the tokens into plain text.
        "prior_token": xr.Variable(along, tokens, fastpath=True),
    }
    large = problem.available.size * problem.states > sparse.DENSE_ENTRIES
    for name, dims in _PRIOR_FIELDS.items():
        tables = [
            model.cells.possible_payoffs() if large and name == "payoffs" else getattr(model.cells, name)
            for model in models
        ]
        shape = (*problem.available.shape, problem.states)[: len(dims)]
        variables[f"prior_{name}_stages"] = (along, [0 if table is None else len(table) for table in tables])
        if all(table is None for table in tables):
            continue
        if large and dims == ROW:
            variables |= _listed_tables(f"prior_{name}", tables, along)
        else:
            filled = [np.broadcast_to(0.0 if table is None else as_array(table), shape) for table in tables]
            variables[f"prior_{name}"] = ((along, *dims), np.stack(filled))
    return variables


def _listed_tables(name: str, tables: Sequence[Table | None], along: str) -> dict[str, Any]:
    """Each table's nonzero entries, and their flat positions, padded with −1."""
    listed = {row: table for row, table in enumerate(tables) if table is not None}
    stored_values = {row: table.values if isinstance(table, SparseTable) else table for row, table in listed.items()}
    shape, dim = (len(tables), max(map(np.count_nonzero, stored_values.values())) or 1), f"{name}_entry"
    keys, values = np.full(shape, -1), np.zeros(shape)
    for row, table in listed.items():
        places = np.flatnonzero(stored_values[row])
        keys[row, : len(places)] = table.keys[places] if isinstance(table, SparseTable) else places
        values[row, : len(places)] = stored_values[row].flat[places]
    # The coordinate lets results of unequal lengths be joined.
    coordinate = (dim, pd.RangeIndex(shape[1]))
    return {f"{name}_keys": ((along, dim), keys), f"{name}_values": ((along, dim), values), dim: coordinate}


def model_of(one_agent: xr.Dataset, problem: Problem) -> Model:
    """An agent's model. A sampled one that has been through a file has only its `cells`, and no `prior`."""
    if isinstance(token := stored(one_agent, "prior_token"), _Token) and token.model is not None:
        return token.model
    method, likelihood, fills = (
        np.asarray(stored(one_agent, f"prior_{name}")).item() for name in ("method", "likelihood", "fills_outline")
    )
    tables: dict[str, Any] = {}
    for name in _PRIOR_FIELDS:
        if not (stages := int(stored(one_agent, f"prior_{name}_stages"))):
            continue
        if f"prior_{name}_keys" in one_agent:
            listed = listed_entries(*(stored(one_agent, f"prior_{name}_{part}") for part in ("keys", "values")))
            tables[name] = dense_if_small(
                SparseTable((stages, problem.states, problem.actions, problem.states), *listed)
            )
        else:
            tables[name] = stored(one_agent, f"prior_{name}")[:stages]
    without_code: Any = None
    return Model(without_code, replace(problem, likelihood=likelihood), method, ConjugatePrior(**tables), fills)


def recorded_statistics(run: xr.Dataset, problem: Problem) -> Statistics:
    """Of one run at one checkpoint, unchecked."""
    tables: list[Any] = []
    for name, (dims, keys) in DENSE_VARIABLES.items():
        if dims == ROW and is_listed(run):
            listed = listed_entries(stored(run, keys), stored(run, f"visited_{name}").astype(float))
            tables.append(SparseTable((*problem.available.shape, problem.states), *listed))
        else:
            tables.append(stored(run, name, dims))
    return Statistics(*tables, problem)  # type: ignore[call-arg]


def statistics_of(run: xr.Dataset) -> Statistics:
    """The statistics of one run at one checkpoint, such as `runs.sel(agent="PIPS", seed=0, episode=1000)`."""
    problem = mdp_of(run).problem
    run = run.squeeze([dim for dim in RUN if run.sizes.get(dim) == 1])
    if several := [dim for dim in RUN if dim in run.dims]:
        raise ValueError(f"Select one {' and one '.join(several)} first, with .sel or .isel.")
    found = recorded_statistics(run, problem)
    return Statistics.from_counts(
        found.counts, found.reward_means, reward_squares=found.reward_squares, problem=problem
    )  # type: ignore[arg-type]
