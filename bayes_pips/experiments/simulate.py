"""Running agents on an MDP over many seeds."""

import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.checks import number, require_memory, whole_number
from bayes_pips.experiments.recorder import Recorder
from bayes_pips.experiments.rounds import Cohort, cohorts
from bayes_pips.io.files import FilePath, holding
from bayes_pips.mdp.mdp import MDP
from bayes_pips.parallel import core_count, progress_bar
from bayes_pips.precision import in_float64

Agents = Mapping[str, Agent] | Sequence[Agent] | Agent
MAX_EPISODES = 2**31 - 1


def named_agents(agents: Agents) -> dict[str, Agent]:
    """Agents by name. Those given without one take their class's."""
    listed: Any = (
        list(agents.values())
        if isinstance(agents, Mapping)
        else agents
        if isinstance(agents, list | tuple)
        else [agents]
    )
    if not listed or not all(isinstance(agent, Agent) for agent in listed):
        raise ValueError(f"agents must be one or more agents, such as agents.PIPS(), not {agents!r}.")
    names = list(map(str, agents)) if isinstance(agents, Mapping) else [type(agent).__name__ for agent in listed]
    if len(set(names)) < len(names):
        raise ValueError(f"Two agents have the same name, in {names}. Pass a dict from names to agents.")
    return dict(zip(names, listed, strict=True))


def seed_list(seeds: int | Sequence[int]) -> Sequence[int]:
    if np.ndim(seeds) == 0 and not isinstance(seeds, range):
        return range(whole_number("seeds", seeds))
    listed = [whole_number("Each seed", seed, 0) for seed in seeds]  # type: ignore[union-attr]
    if not listed or len(set(listed)) < len(listed) or max(listed) >= 2**63:
        raise ValueError("seeds must be a count, or a list of distinct seeds below 2^63.")
    return listed


def checkpoint_list(checkpoints: int | Sequence[int], episodes: int) -> list[int]:
    if whole_number("episodes", episodes) > MAX_EPISODES:
        raise ValueError(f"episodes must be at most {MAX_EPISODES:,}.")
    if isinstance(checkpoints, Integral):
        count = min(whole_number("checkpoints", checkpoints), episodes)
        checkpoints = np.geomspace(episodes, max(episodes / 100, 1), count).round().astype(int).tolist()
    listed = {whole_number("Each checkpoint", episode) for episode in np.ravel(checkpoints).tolist()} | {episodes}
    if max(listed) > episodes:
        raise ValueError(f"The checkpoint {max(listed):,} is after the last episode, {episodes:,}.")
    return sorted(listed)


def recorded_bytes(mdp: MDP, agents: Mapping[str, Agent], seeds: Sequence[int], times: Sequence[int]) -> float:
    return float(mdp.problem.available.size) * (4 * mdp.states + 17) * len(agents) * len(seeds) * len(times)


def plan_runs(
    mdp: MDP,
    agents: Agents,
    episodes: int,
    seeds: int | Sequence[int],
    checkpoints: int | Sequence[int],
    workers: int | None = None,
) -> tuple[dict[str, Agent], Sequence[int], list[int]]:
    """The validated agents, seeds and checkpoints of a simulation that fits in memory."""
    if not isinstance(mdp, MDP):
        raise ValueError(f"mdp must be an MDP, not {type(mdp).__name__}. from_gymnasium and read_mdp make one.")
    named, seeds, times = named_agents(agents), seed_list(seeds), checkpoint_list(checkpoints, episodes)
    runs = len(named) * len(seeds)
    working = 8 * mdp.states * (len(named) + 6 * min(core_count(workers), runs))
    require_memory(
        recorded_bytes(mdp, named, seeds, times) + float(mdp.problem.available.size) * working,
        f"Recording {len(times)} checkpoints of {runs:,} runs",
        "Use fewer checkpoints, seeds or agents, or a shorter horizon.",
    )
    return named, seeds, times


def warn_of_interruption(kept: str, folder: FilePath | None) -> None:
    advice = "Pass folder= to be able to go on" if folder is None else f"The same call goes on from {folder}"
    warnings.warn(f"Interrupted. The result holds only {kept}. {advice}.", stacklevel=4)


@in_float64
def simulate(
    mdp: MDP,
    agents: Agents,
    *,
    episodes: int,
    seeds: int | Sequence[int],
    checkpoints: int | Sequence[int] = 20,
    folder: FilePath | None = None,
    save_every: float = 60.0,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """Run each agent on each seed, and record its statistics and its answer over (agent, seed, episode).

    After Ctrl-C it warns, and gives the runs as far as they came, with the attribute `interrupted`.

    Args:
        seeds: A count, for 0 to count − 1, or a list.
        checkpoints: The episodes at which to record, or how many, spaced evenly in log over the last two
            decades. The last is always `episodes`.
        folder: Where each run is saved: every `save_every` seconds, on Ctrl-C and at its end. A later call goes on
            from there, with more episodes, seeds or agents too. Other settings are refused, and so is a second job.
        workers: Threads. By default, one for each core.
    """
    plan, save_every = plan_runs(mdp, agents, episodes, seeds, checkpoints, workers), number("save_every", save_every)
    with holding(folder):
        recorder = Recorder(mdp, *plan, folder, exact=not isinstance(checkpoints, Integral))
        cohort = None
        try:
            with progress_bar(len(recorder.jobs) * episodes, "episodes", progress, recorder.played) as bar:
                for jobs in cohorts(recorder, workers):
                    cohort = Cohort(recorder, jobs, bar, workers, save_every)
                    cohort.play()
        except KeyboardInterrupt:
            kept = None if cohort is None else cohort.cut_short()
            if kept is None:
                raise
            warn_of_interruption(f"{kept.sizes['seed']} seeds, up to episode {kept['episode'][-1].item():,}", folder)
            return kept
        finally:
            if cohort is not None:
                cohort.save()
    return recorder.dataset()
