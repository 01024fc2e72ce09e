"""Sweeps over MDPs, agents, priors and seeds, on any executor."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.checks import number, require_memory
from bayes_pips.experiments.dispatch import play_all
from bayes_pips.experiments.folders import file_name
from bayes_pips.experiments.recorder import Recorder
from bayes_pips.experiments.simulate import Agents, named_agents, plan_runs, recorded_bytes, warn_of_interruption
from bayes_pips.inference.priors import Prior
from bayes_pips.io.files import FilePath, holding
from bayes_pips.mdp.mdp import MDP
from bayes_pips.precision import in_float64

Priors = Mapping[str, Prior | None | Mapping[str, Prior | None]]


@in_float64
def sweep(
    mdps: Mapping[str, MDP] | MDP,
    agents: Agents,
    *,
    episodes: int,
    seeds: int | Sequence[int],
    priors: Priors | None = None,
    checkpoints: int | Sequence[int] = 20,
    folder: FilePath | None = None,
    executor: Executor | Any = None,
    save_every: float = 60.0,
    progress: bool = True,
) -> dict[str, xr.Dataset]:
    """Run each agent with each prior on each MDP and seed. Gives what `simulate` would, for each MDP by name.

    After Ctrl-C it warns, and gives the seeds that every agent has finished, with the attribute `interrupted`.

    Args:
        mdps: A dict from names to MDPs. A lone MDP is called "mdp".
        priors: A dict from names to priors, which replace the agents' own. For a prior that depends on the MDP,
            give a dict from the MDPs' names in its place. The runs are called "agent, prior".
        folder: Where each run is saved, every `save_every` seconds and at its end. A later call does only what is
            missing. Other settings under the same names are refused. Workers need no access to it.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, a thread for each core.
    """
    named_mdps, named, save_every = _named_mdps(mdps), named_agents(agents), number("save_every", save_every)
    plans = {
        name: plan_runs(mdp, _with_priors(named, priors, name), episodes, seeds, checkpoints)
        for name, mdp in named_mdps.items()
    }
    require_memory(
        sum(recorded_bytes(named_mdps[name], *plan) for name, plan in plans.items()),
        "Recording this sweep",
        "Use fewer checkpoints, or sweep over a few MDPs at a time.",
    )
    recorders, exact = {}, not isinstance(checkpoints, Integral)
    with ExitStack() as held:
        for name, plan in plans.items():
            own_folder = None if folder is None else Path(folder, file_name(name))
            held.enter_context(holding(own_folder))
            try:
                recorders[name] = Recorder(named_mdps[name], *plan, own_folder, exact)
            except ValueError as error:
                raise ValueError(f"On the MDP {name!r}: {error}") from error
        try:
            play_all(list(recorders.values()), executor, save_every, progress)
            results = {name: recorder.dataset() for name, recorder in recorders.items()}
        except KeyboardInterrupt:
            kept = {name: recorder.cut_short(recorder.finished_seeds(), 0, {}) for name, recorder in recorders.items()}
            if not (results := {name: runs for name, runs in kept.items() if runs is not None}):
                raise
            warn_of_interruption(
                ", ".join(f"{runs.sizes['seed']} seeds of {name!r}" for name, runs in results.items()), folder
            )
    if priors is None:
        return results
    parts = {
        "algorithm": ("agent", [agent for agent in named for _ in priors]),
        "prior": ("agent", [str(prior) for _ in named for prior in priors]),
    }
    return {name: runs.assign_coords(parts) for name, runs in results.items()}


def _named_mdps(mdps: Mapping[str, MDP] | MDP) -> dict[str, MDP]:
    named = {"mdp": mdps} if isinstance(mdps, MDP) else mdps
    if not isinstance(named, Mapping) or not named or not all(isinstance(name, str) for name in named):
        raise ValueError("mdps must be a dict from names to MDPs, such as {'moca': environments.moca()}.")
    return dict(named)


def _with_priors(agents: dict[str, Agent], priors: Priors | None, mdp_name: str) -> dict[str, Agent]:
    if priors is None:
        return agents
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError("priors must be a dict from names to priors, such as {'sparse': priors.sparse()}.")
    crossed = {}
    for agent_name, agent in agents.items():
        if agent.prior is not None:
            raise ValueError(f"{agent_name!r} has a prior of its own, which priors= would replace. Give only one.")
        for prior_name, prior in priors.items():
            if isinstance(prior, Mapping) and mdp_name not in prior:
                raise ValueError(f"The prior {prior_name!r} has no entry for the MDP {mdp_name!r}.")
            chosen = prior[mdp_name] if isinstance(prior, Mapping) else prior
            crossed[f"{agent_name}, {prior_name}"] = replace(agent, prior=chosen)
    if len(crossed) < len(agents) * len(priors):
        raise ValueError(f"Two pairs of an agent and a prior have the same name, among {list(crossed)}.")
    return crossed
