"""The experiments of Kone and Jamieson (2026): Figures 1 and 4 to 7, with SharpPIPS added."""

import os
import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayes_pips.agents import PIPS, PSRL, SSR, UCBVI, Agent, RejectionChallenger, SharpPIPS
from bayes_pips.checks import whole_number
from bayes_pips.diagnostics.resampling_cost import resampling_cost
from bayes_pips.environments import builtin
from bayes_pips.environments.shuffled import shuffle_actions
from bayes_pips.experiments.arguments import require_room_to_record
from bayes_pips.experiments.simulate import simulate
from bayes_pips.io.files import holding
from bayes_pips.io.results import load, save, stamp
from bayes_pips.parallel import Advance, run_jobs

# The last episode on each panel's axis in the paper's Figure 1, and in its Figures 5 to 7.
EPISODES = {"moca": 15_000, "river_swim": 30_000, "combination_lock": 10_000}
_COST_EPISODES, _SEEDS = 10_000, 64
_QUICK_SHARE, _QUICK_SEEDS = 0.1, 4
_COST_AGENTS = ("PIPS", "PSRL", "SharpPIPS")


class _Experiment(NamedTuple):
    """`cost_times` are the checkpoints at which the draws to find an alternative are measured."""

    environment: str
    seeds: int
    times: list[int]
    cost_times: list[int]

    @classmethod
    def of(cls, environment: str, quick: bool, seeds: int) -> "_Experiment":
        def checkpoints(last: int, halvings: int, steps: int, finest: float) -> list[int]:
            shares = np.r_[np.arange(1, steps + 1) / steps, finest / 2.0 ** np.arange(1, halvings + 1)]
            return sorted({int(time) for time in np.ceil(shares * last * (_QUICK_SHARE if quick else 1) - 1e-9)})

        cost_times = checkpoints(_COST_EPISODES, 4, 4, 1 / 4) if environment == "moca" else []
        times = checkpoints(EPISODES[environment], 2, 40, 1 / 40)
        return cls(environment, seeds, sorted({*times, *cost_times}), cost_times)

    @property
    def agents(self) -> dict[str, Agent]:
        # Ties keep alternatives common in the other two, where the paper's rejection loop is the quicker way.
        pips = PIPS() if self.environment == "moca" else PIPS(challenger=RejectionChallenger())
        return {"PIPS": pips, "UCBVI": UCBVI(), "PSRL": PSRL(), "SSR": SSR(), "SharpPIPS": SharpPIPS()}

    def run(self, progress: bool, workers: int | None) -> xr.Dataset:
        mdp, agents, episodes = getattr(builtin, self.environment)(), self.agents, self.times[-1]
        found: dict[tuple[int, str], xr.Dataset] = {}

        def work(job: tuple[int, str], advance: Advance) -> None:
            seed, name = job
            options: Any = {"episodes": episodes, "checkpoints": self.times, "progress": False, "workers": 1}
            runs = simulate(shuffle_actions(mdp, seed), {name: agents[name]}, seeds=[seed], **options)
            found[job] = runs[["correct", "performance"]]
            if self.cost_times and name in _COST_AGENTS:
                cost = resampling_cost(runs.sel(episode=self.cost_times))
                found[job] = found[job].assign(cost.rename(agent="cost_agent", episode="cost_episode").data_vars)
            advance(episodes)

        jobs, started = list(product(range(self.seeds), agents)), (time.process_time(), time.perf_counter())
        run_jobs(work, jobs, total=len(jobs) * episodes, unit="episodes", progress=progress, workers=workers)
        result = _joined(found, list(agents), "agent", self.seeds)
        if self.cost_times:
            result = result.assign(_joined(found, _COST_AGENTS, "cost_agent", self.seeds).data_vars)
        result.attrs = stamp("reproduction") | {
            "environment": self.environment,
            "cpu_seconds": time.process_time() - started[0],
            "wall_seconds": time.perf_counter() - started[1],
        }
        return result.assign(agent_settings=("agent", [repr(agent) for agent in agents.values()]))

    def read(self, path: Path) -> xr.Dataset:
        saved = load(path)
        own = saved.attrs["bayes_pips_result"] == "reproduction" and saved.attrs["environment"] == self.environment
        if not own or saved.sizes["seed"] != self.seeds or saved["episode"][-1] != self.times[-1]:
            raise ValueError(f"{path} holds results of another experiment or size. Choose another folder, or move it.")
        return saved


def _joined(found: dict[tuple[int, str], xr.Dataset], names: Sequence[str], dim: str, seeds: int) -> xr.Dataset:
    kept = [name for name, variable in found[0, names[0]].items() if dim in variable.dims]
    by_agent = [xr.concat([found[seed, name][kept] for seed in range(seeds)], "seed") for name in names]
    return xr.concat(by_agent, dim)


def cost_of(moca: xr.Dataset) -> xr.Dataset:
    """The draws to find an alternative, from the result for MOCA, over (agent, seed, episode)."""
    return moca.drop_dims(["agent", "episode"]).rename(cost_agent="agent", cost_episode="episode")


def result_path(folder: str | os.PathLike[str], environment: str) -> Path:
    return Path(folder, f"{environment}.nc")


def reproduce(
    folder: str | os.PathLike[str] | None = None,
    *,
    quick: bool = False,
    environments: Sequence[str] = tuple(EPISODES),
    seeds: int | None = None,
    progress: bool = True,
    workers: int | None = None,
) -> dict[str, xr.Dataset]:
    """Run the paper's experiments, each run with its own order of the actions. Gives a Dataset for each environment.

    Each has `correct` and `performance` over (agent, seed, episode). MOCA's also has the draws to find an alternative.

    Args:
        folder: Each result is saved here when it is complete. One that is here already is read, not run again.
        quick: A tenth of the episodes, and 4 seeds in place of 64.

    Note:
        These settings are ours: the environments' numbers, the shuffled actions, 64 runs throughout, and the empirical
            MDP's optimal policy as every agent's answer. The episodes are the last ticks of the paper's Figure 1.
            RiverSwim has §5.1's σ² = 1/1000, where Appendix M.1 says 1/20. PIPS has its defaults, with the conditional
            challenger on MOCA and rejection elsewhere. The draws to find an alternative are 1/Pr(Alt), checked by one
            real loop of up to 2,000 draws on each inflated posterior.
    """
    names = [environments] if isinstance(environments, str) else list(dict.fromkeys(environments))
    if not names or not set(names) <= set(EPISODES):
        raise ValueError(f"environments must be one or more of {', '.join(EPISODES)}, not {environments!r}.")
    seeds = (_QUICK_SEEDS if quick else _SEEDS) if seeds is None else whole_number("seeds", seeds)
    experiments = {name: _Experiment.of(name, quick, seeds) for name in names}
    require_room_to_record(seeds, sum(len(experiment.times) for experiment in experiments.values()), 0)
    paths = {} if folder is None else {name: result_path(folder, name) for name in names}
    if folder is not None:
        # A mistyped path is refused, and not made.
        Path(folder).mkdir(exist_ok=True)
    with holding(folder):
        results = {name: experiments[name].read(path) for name, path in paths.items() if path.exists()}
        missing = [name for name in names if name not in results]
        if missing and folder is not None and not os.access(folder, os.W_OK):
            raise PermissionError(f"The folder {folder} cannot be written to.")
        for name in missing:
            results[name] = experiments[name].run(progress, workers)
            if paths:
                save(results[name], paths[name])
    return {name: results[name] for name in names}
