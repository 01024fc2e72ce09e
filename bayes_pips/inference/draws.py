"""Draws of a prior's sites: their labels and their log densities."""

from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from numpyro.infer.util import log_density

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.inference.likelihood import log_likelihood, with_noise_site
from bayes_pips.inference.model import CELL_SITES, Model
from bayes_pips.io.visited import ROW
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.sparse import as_array

# Site values with one leading axis of draws. Transitions are in the layout of the posterior's knowledge.
Draws = dict[str, np.ndarray]
SAMPLE = ("chain", "draw")


class Drawn(NamedTuple):
    """Draws from so many `chains`, end to end. `attrs` describe the chains, and `stats` each of their steps."""

    sites: Draws
    chains: int
    attrs: dict[str, Any]
    stats: Draws


def labelled_draws(sites: Draws, chains: int, knowledge: Knowledge, problem: Problem, sparse: bool) -> xr.Dataset:
    """A site that the stages share has no stage dimension."""
    by_chain: Any = {name: values.reshape(chains, -1, *values.shape[1:]) for name, values in sites.items()}
    group = knowledge.labelled(
        Parameters(*(by_chain.pop(name) for name in CELL_SITES)), problem, ("chain", "draw"), sparse
    )
    shared = {"transitions": len(knowledge.concentration) == 1 and not sparse}
    payoffs = knowledge.structure.payoffs
    alike = len(knowledge.reward_low) == 1 and (payoffs is None or len(payoffs) == len(knowledge.concentration) == 1)
    for name, once in (shared | dict.fromkeys(("rewards", "costs"), alike)).items():
        if once and name in group and problem.horizon > 1:
            group[name] = group[name].isel(stage=0, drop=True)
    for name, values in by_chain.items():
        group[name] = (("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(values.ndim - 2))), values)
    return group


def at_every_stage(site: xr.DataArray, problem: Problem) -> np.ndarray:
    """Labelled draws of a cell site as (chain, draw, stage, state, action[, next state]), without copying."""
    site = site if "stage" in site.dims else site.expand_dims(stage=problem.horizon)
    return site.transpose(*SAMPLE, *ROW, missing_dims="ignore").to_numpy()


def draw_log_densities(sites: Draws, model: Model, knowledge: Knowledge, eta: float) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's log prior density, and its η-scaled log likelihood."""
    cells, tally = model.cells, knowledge.tally_by_next_state()
    # A probability that has underflowed would make a Dirichlet's density infinite.
    rows = np.maximum(knowledge.by_next_state(sites["transitions"]), 1e-300 * (as_array(cells.concentration) > 0))
    values = sites | {"transitions": rows}
    if cells.knows_rewards:
        del values["rewards"]
    known = {"rewards": cells.reward_low if cells.payoffs is None else as_array(cells.payoffs)}

    def densities(draw: dict[str, Any]) -> tuple[Any, Any]:
        log_prior = log_density(with_noise_site(model.prior), (model.problem,), {}, draw)[0]
        return log_prior, eta * log_likelihood(model.problem, tally, known | draw, knowledge.reward_std)

    return jax.device_get(jax.jit(jax.vmap(densities))(values))
