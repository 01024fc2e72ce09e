"""The models under which runs are scored: each agent's own, one that the user names, or several side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.experiments.records import model_of
from bayes_pips.inference.model import Model, read_model
from bayes_pips.inference.priors import Prior
from bayes_pips.io.labels import listing
from bayes_pips.io.visited import RUN
from bayes_pips.mdp.problem import Problem


def with_run_dims(results: xr.Dataset) -> xr.Dataset:
    """Restore the agent, seed or episode dimension that a selection has dropped."""
    return results.expand_dims([dim for dim in RUN if dim not in results.dims])


def agents_models(
    runs: xr.Dataset, problem: Problem, prior: Prior | Mapping[str, Prior] | None, likelihood: str | None
) -> list[Model]:
    """One for each agent. `prior` may be a dict by agent name."""
    names = list(map(str, runs["agent"].to_numpy()))
    priors: Any = (
        {str(name): each for name, each in prior.items()} if isinstance(prior, Mapping) else dict.fromkeys(names, prior)
    )
    # A selection of the runs may be given all the priors, as long as each of its agents finds its own.
    if (unknown := [name for name in priors if name not in names]) and not set(names) <= set(priors):
        raise ValueError(
            f"prior names {listing(unknown)}, but the agents in these runs are {listing(names)}. "
            "To score every agent under each of several priors, pass them as priors=."
        )
    return [
        _agents_model(runs.isel(agent=index), problem, priors.get(name), likelihood) for index, name in enumerate(names)
    ]


def _agents_model(one_agent: xr.Dataset, problem: Problem, given: Prior | None, likelihood: str | None) -> Model:
    name, own = str(one_agent["agent"].item()), model_of(one_agent, problem)
    if given is not None:
        return read_model(given, problem, likelihood or own.problem.likelihood)
    if likelihood not in (None, own.problem.likelihood):
        raise ValueError("To change the likelihood, pass prior= as well.")
    if not own.is_data and own.prior is None:
        raise ValueError(
            f"The prior of {name!r} is not conjugate, so a saved file could not hold it. "
            f"Pass it again, as prior={{{name!r}: ...}}."
        )
    return own


def named_models(
    runs: xr.Dataset, problem: Problem, priors: Mapping[str, Prior | None], likelihood: str | None
) -> dict[str, Model]:
    if not isinstance(priors, Mapping) or not priors or len(set(map(str, priors))) < len(priors):
        raise ValueError("priors must be a dict from distinct names to priors, such as {'flat': priors.paper()}.")
    own = list(map(str, np.unique(runs["prior_likelihood"])))
    if likelihood is None and len(own) > 1:
        raise ValueError(f"The agents have the likelihoods {listing(own)}. Choose one with likelihood=.")
    return {str(name): read_model(prior, problem, likelihood or own[0]) for name, prior in priors.items()}


def scored_models(curve: xr.Dataset, problem: Problem) -> Iterator[tuple[str, Model]]:
    """Those of a curve, each with the name of its prior or else of its agent."""
    dim = "prior" if "prior" in curve.coords else "agent"
    curve = curve if dim in curve.dims else curve.expand_dims(dim)
    for index, name in enumerate(curve[dim].to_numpy()):
        yield str(name), model_of(curve.isel({dim: index}), problem)
