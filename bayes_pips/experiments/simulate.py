"""Running agents on an MDP over many seeds."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.checks import require_memory, whole_number
from bayes_pips.experiments.loop import Run
from bayes_pips.experiments.records import CELL, ROW, RUN, mdp_variables, model_variables
from bayes_pips.inference.model import read_model
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.io.results import stamp
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.rollout import Simulator
from bayes_pips.mdp.solution import evaluate, solve
from bayes_pips.parallel import Advance, core_count, run_jobs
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


def plan_runs(
    mdp: MDP,
    agents: Agents,
    episodes: int,
    seeds: int | Sequence[int],
    checkpoints: int | Sequence[int],
    workers: int | None = None,
) -> tuple[dict[str, Agent], Sequence[int], list[int]]:
    """The validated agents, seeds and checkpoints of a simulation that fits in memory."""
    named, seeds, times = named_agents(agents), seed_list(seeds), checkpoint_list(checkpoints, episodes)
    runs = len(named) * len(seeds)
    recorded = (4 * mdp.states + 17) * runs * len(times)
    working = 8 * mdp.states * (len(named) + 6 * min(core_count(workers), runs))
    require_memory(
        float(mdp.problem.available.size) * (recorded + working),
        f"Recording {len(times)} checkpoints of {runs:,} runs",
        "Use fewer checkpoints, seeds or agents, or a shorter horizon.",
    )
    return named, seeds, times


@in_float64
def simulate(
    mdp: MDP,
    agents: Agents,
    *,
    episodes: int,
    seeds: int | Sequence[int],
    checkpoints: int | Sequence[int] = 20,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """Run each agent on each seed, and record its statistics and its answer over (agent, seed, episode).

    Args:
        seeds: A count, for 0 to count − 1, or a list.
        checkpoints: The episodes at which to record, or how many, spaced evenly in log over the last two
            decades. The last is always `episodes`.
        workers: Threads. By default, one for each core.
    """
    named, seeds, times = plan_runs(mdp, agents, episodes, seeds, checkpoints, workers)
    problem, shape = mdp.problem, (len(named), len(seeds), len(times))
    models = [read_model(agent.prior, problem, agent.likelihood) for agent in named.values()]
    for model in models:
        model.require_covering(mdp)
    knowledge = [starting_knowledge(model, mdp.likelihood_std) for model in models]
    simulator, recorder = Simulator.of(mdp), _Recorder(mdp, shape)

    def work(job: tuple[int, int], advance: Advance) -> None:
        run = Run(list(named.values())[job[0]], knowledge[job[0]], simulator, seeds[job[1]])
        for index, episode in enumerate(times):
            run.play_until(episode, advance)
            recorder.record((*job, index), run)

    # Alternating the agents lets their loops compile side by side.
    jobs = [(agent, seed) for seed, agent in product(range(len(seeds)), range(len(named)))]
    run_jobs(work, jobs, total=len(jobs) * episodes, unit="episodes", progress=progress, workers=workers)
    settings = {"agent_settings": ("agent", [repr(agent) for agent in named.values()])}
    runs = xr.Dataset(
        recorder.variables() | settings | mdp_variables(mdp) | model_variables(models),
        {"agent": list(named), "seed": list(seeds), "episode": times, **problem.coords},
        stamp("runs"),
    )
    _warn_of_misses(runs)
    return runs


class _Recorder:
    def __init__(self, mdp: MDP, shape: tuple[int, int, int]) -> None:
        self._mdp, self._solution = mdp, solve(mdp)
        cells = (*shape, *mdp.available.shape)
        self._counts = np.zeros((*cells, mdp.states), np.int32)
        self._means, self._squares = np.zeros((2, *cells))
        self._policies = np.zeros(cells[:-1], np.int32)
        self._values, self._regrets = np.zeros((2, *shape))
        self._reports: dict[str, np.ndarray] = {}
        self._gaps = np.where(mdp.available, self._solution.values[..., None] - self._solution.q, 0)

    def record(self, index: tuple[int, int, int], run: Run) -> None:
        counts, visits, sums, squares = map(np.asarray, run.knowledge.tally)
        self._counts[index] = run.knowledge.by_next_state(counts)
        self._means[index], self._squares[index] = sums / np.maximum(visits, 1), squares
        self._policies[index] = run.policy
        self._values[index] = evaluate(self._mdp, self._policies[index])
        self._regrets[index] = (visits * self._gaps).sum()
        for name, value in run.report.items():
            self._reports.setdefault(name, np.full(self._values.shape, np.nan))[index] = value

    def variables(self) -> dict[str, Any]:
        optimum = self._solution.value
        correct = optimum - self._values <= self._solution.tolerance
        return {
            "transition_counts": ((*RUN, *ROW), self._counts),
            "reward_means": ((*RUN, *CELL), self._means),
            "reward_squares": ((*RUN, *CELL), self._squares),
            "policy": ((*RUN, *CELL[:2]), self._policies),
            "value": (RUN, self._values),
            "correct": (RUN, correct),
            "performance": (RUN, np.where(correct, 1, 1 - (optimum - self._values) / (abs(optimum) or np.nan))),
            "regret": (RUN, self._regrets),
            **{name: (RUN, values) for name, values in sorted(self._reports.items())},
        }


def _warn_of_misses(runs: xr.Dataset) -> None:
    if "challenger_misses" not in runs:
        return
    last = runs.isel(episode=-1)
    for name, share in (last["challenger_misses"].mean("seed") / last["episode"]).to_series().items():
        if share > 0.01:
            warnings.warn(
                f"{name} reached its cap on draws without finding an alternative in {share:.0%} of its episodes. "
                "challenger_misses counts them. Raise max_draws, unless the prior allows no alternative.",
                stacklevel=4,
            )
