"""Sweeps over MDPs, agents, priors and seeds, on any executor."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.experiments.arguments import Agents, named_agents
from bayes_pips.experiments.flat_prior import warn_of_flat_prior
from bayes_pips.experiments.folders import file_name
from bayes_pips.experiments.recorder import warn_of_interruption
from bayes_pips.experiments.runner import Runner
from bayes_pips.experiments.simulate import Simulation, SimulationRecorder
from bayes_pips.inference.priors import Prior
from bayes_pips.io.files import FilePath, holding
from bayes_pips.mdp.mdp import MDP
from bayes_pips.memory import require_memory
from bayes_pips.precision import in_float64

Priors = Mapping[str, Prior | None | Mapping[str, Prior | None]]


@in_float64
def sweep(
    mdps: Mapping[str, MDP] | MDP,
    agents: Agents,
    *,
    episodes: int,
    seeds: int | Sequence[int],
    epsilon: float = 0.0,
    priors: Priors | None = None,
    checkpoints: int | Sequence[int] = 20,
    folder: FilePath | None = None,
    executor: Executor | Any = None,
    save_every: float = 60.0,
    progress: bool = True,
    workers: int | None = None,
) -> dict[str, xr.Dataset]:
    """Run each agent with each prior on each MDP and seed. Gives what `simulate` would, for each MDP by name.

    After Ctrl-C it warns, and gives the runs as far as they came, with the attribute `interrupted`.

    Args:
        mdps: A dict from names to MDPs. A lone MDP is called "mdp".
        epsilon: As in `simulate`.
        priors: A dict from names to priors, which replace the agents' own. For a prior that depends on the MDP,
            give a dict from the MDPs' names in its place. The runs are called "agent, prior".
        folder: Where each run is saved, every `save_every` seconds and at its end. A later call does only what is
            missing. Other settings under the same names are refused. Workers need no access to it.
        executor: A `concurrent.futures.Executor` or a Dask `Client`. By default, `workers` threads, one for each core.
    """
    named, runner = named_agents(agents), Runner(executor, workers, save_every, progress)
    plans = {
        name: Simulation.of(mdp, _with_priors(named, priors, name), episodes, seeds, checkpoints, epsilon)
        for name, mdp in _named_mdps(mdps).items()
    }
    require_memory(
        sum(plan.recorded_bytes for plan in plans.values()),
        "Recording this sweep",
        "Use fewer checkpoints, or sweep over a few MDPs at a time.",
    )
    for plan in plans.values():
        warn_of_flat_prior(plan.mdp, plan.agents.values(), 3)
    recorders = {}
    with ExitStack() as held:
        for name, plan in plans.items():
            own_folder = None if folder is None else Path(folder, file_name(name))
            held.enter_context(holding(own_folder))
            try:
                recorders[name] = SimulationRecorder(plan, own_folder, runner)
            except ValueError as error:
                raise ValueError(f"On the MDP {name!r}: {error}") from error
        runner.play(list(recorders.values()))
    kept = {name: recorder for name, recorder in recorders.items() if recorder.kept}
    if any(recorder.interrupted for recorder in kept.values()):
        warn_of_interruption("only " + "; ".join(f"{each.extent()} of {name!r}" for name, each in kept.items()), folder)
    results = {name: recorder.dataset() for name, recorder in kept.items()}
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
