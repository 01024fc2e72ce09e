"""The configuration inside a result: its MDP and its priors, as plain variables that NetCDF can hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.inference.conjugate import ConjugatePrior
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.outcomes import Outcomes
from bayes_pips.mdp.statistics import Statistics

CELL = ("stage", "state", "action")
ROW = (*CELL, "next_state")
RUN = ("agent", "seed", "episode")
_PRIOR_FIELDS = {"concentration": ROW, "reward_low": CELL, "reward_high": CELL, "payoffs": ROW}
# Arrays say more about transitions of probability 0 than the outcomes do.
_MDP_TABLES = ("continuation", "transition_rewards")


def mdp_variables(mdp: MDP) -> dict[str, Any]:
    variables: dict[str, Any] = {
        f"mdp_{name}": (("mdp_stage", *CELL[1:], "outcome"), column) for name, column in mdp.outcomes._asdict().items()
    }
    for name in _MDP_TABLES:
        if (table := getattr(mdp, name)) is not None:
            variables[f"mdp_{name}"] = (("mdp_stage", *ROW[1:]), table)
    return variables | {
        "mdp_initial": ("state", mdp.initial),
        "mdp_reward_std": mdp.reward_std,
        "mdp_reward_range": ("end", np.array(mdp.reward_range)),
    }


def stored(results: xr.Dataset, name: str) -> np.ndarray:
    if not isinstance(results, xr.Dataset) or name not in results:
        raise ValueError(f"This is not a whole result of simulate or contraction: it has no variable '{name}'.")
    # Joining results along the run dimensions repeats the configuration.
    variable = results[name].transpose(*RUN, ..., missing_dims="ignore")
    values = variable.to_numpy()
    first = values[(0,) * sum(dim in RUN for dim in variable.dims)]
    if not (values == first).all():
        raise ValueError(f"These results mix several settings: '{name}' differs between them.")
    return first


def mdp_of(results: xr.Dataset) -> MDP:
    """The MDP that produced some runs or a contraction curve."""
    outcomes = Outcomes(*(stored(results, f"mdp_{name}") for name in Outcomes._fields))
    stage, state, action, _ = listed = np.nonzero(outcomes.probability)
    next_state, probability, reward, terminated = (column[listed] for column in outcomes)
    mdp = MDP.from_outcomes(
        state,
        action,
        next_state,
        probability,
        reward,
        terminated=terminated,
        stage=stage if len(outcomes.probability) > 1 else None,
        horizon=results.sizes["stage"],
        state_labels=results["state"].to_numpy().tolist(),
        action_labels=results["action"].to_numpy().tolist(),
        initial=stored(results, "mdp_initial"),
        reward_std=float(stored(results, "mdp_reward_std")),
        reward_range=tuple(stored(results, "mdp_reward_range")),
    )
    for name in _MDP_TABLES:
        if f"mdp_{name}" in results:
            setattr(mdp, name, stored(results, f"mdp_{name}"))
    return mdp


def prior_variables(priors: Sequence[ConjugatePrior], mdp: MDP) -> dict[str, Any]:
    """Each agent's prior. `_stages` is the length of a table's own stage axis: 1 if shared, 0 if absent."""
    variables: dict[str, Any] = {}
    for name, dims in _PRIOR_FIELDS.items():
        tables = [getattr(prior, name) for prior in priors]
        shape = (*mdp.available.shape, mdp.states)[: len(dims)]
        variables[f"prior_{name}_stages"] = (
            "agent",
            [0 if table is None else len(table) for table in tables],
        )
        if any(table is not None for table in tables):
            filled = [np.broadcast_to(0.0 if table is None else table, shape) for table in tables]
            variables[f"prior_{name}"] = (("agent", *dims), np.stack(filled))
    return variables


def prior_of(one_agent: xr.Dataset) -> ConjugatePrior:
    lengths = {name: int(stored(one_agent, f"prior_{name}_stages")) for name in _PRIOR_FIELDS}
    tables: Any = {
        name: stored(one_agent, f"prior_{name}")[:length] if length else None for name, length in lengths.items()
    }
    return ConjugatePrior(**tables)


def statistics_of(run: xr.Dataset) -> Statistics:
    """The statistics of one run at one checkpoint, such as `runs.sel(agent="PIPS", seed=0, episode=1000)`."""
    problem = mdp_of(run).problem
    run = run.squeeze([dim for dim in RUN if run.sizes.get(dim) == 1])
    if several := [dim for dim in RUN if dim in run.dims]:
        raise ValueError(f"Select one {' and one '.join(several)} first, with .sel or .isel.")
    counts, means, squares = (stored(run, name) for name in ("transition_counts", "reward_means", "reward_squares"))
    return Statistics.from_counts(counts, means, reward_squares=squares, problem=problem)
