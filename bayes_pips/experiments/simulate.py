"""Running agents on an MDP over many seeds."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.checks import number
from bayes_pips.experiments.arguments import (
    Agents,
    checkpoint_list,
    named_agents,
    require_countable_steps,
    require_room_to_record,
    seed_list,
)
from bayes_pips.experiments.flat_prior import warn_of_flat_prior
from bayes_pips.experiments.loop import EpisodicSetup, solved
from bayes_pips.experiments.recorder import Job, Recorder, warn_of_interruption
from bayes_pips.experiments.records import mdp_variables, model_variables
from bayes_pips.experiments.runner import Runner
from bayes_pips.io.archives import Arrays
from bayes_pips.io.files import FilePath, holding
from bayes_pips.io.results import stamp
from bayes_pips.io.visited import DENSE_VARIABLES, RUN, as_dense, as_listed, visited_variables, with_dense_views
from bayes_pips.mdp.mdp import MDP
from bayes_pips.precision import in_float64

# Statistics that would take more than this many bytes in full are held only where the runs have been.
DENSE_BYTES = 2**29
_DIMS = {name: dims for name, (dims, _) in DENSE_VARIABLES.items()}


class Simulation(NamedTuple):
    """The checked arguments of a simulation."""

    mdp: MDP
    agents: dict[str, Agent]
    seeds: Sequence[int]
    times: list[int]
    exact: bool
    epsilon: float

    @classmethod
    def of(
        cls,
        mdp: MDP,
        agents: Agents,
        episodes: int,
        seeds: int | Sequence[int],
        checkpoints: int | Sequence[int],
        epsilon: float = 0.0,
    ) -> "Simulation":
        if not isinstance(mdp, MDP):
            raise ValueError(f"mdp must be an MDP, not {type(mdp).__name__}. from_gymnasium and read_mdp make one.")
        times, epsilon = checkpoint_list(checkpoints, episodes), number("epsilon", epsilon)
        named = {name: agent.measured_at(epsilon) for name, agent in named_agents(agents).items()}
        require_countable_steps(mdp, episodes)
        for agent in named.values():
            agent.require_suited(mdp.objective)
        plan = cls(mdp, named, seed_list(seeds), times, not isinstance(checkpoints, Integral), epsilon)
        remedy = "Use fewer checkpoints, seeds or agents, or a shorter horizon."
        require_room_to_record(plan.runs, len(times), plan.recorded_bytes / plan.runs, remedy)
        return plan

    @property
    def runs(self) -> int:
        return len(self.agents) * len(self.seeds)

    @property
    def _dense_bytes(self) -> float:
        return float(self.mdp.problem.available.size) * (4 * self.mdp.states + 17) * self.runs * len(self.times)

    @property
    def listed(self) -> bool:
        return self._dense_bytes > DENSE_BYTES

    @property
    def recorded_bytes(self) -> float:
        """At most, as each step adds at most one transition."""
        if not self.listed:
            return self._dense_bytes
        mdp, played = self.mdp, np.array(self.times, float) * self.mdp.objective.steps(1)
        possible = np.count_nonzero(mdp.outcomes.probability) / len(mdp.outcomes.probability)
        transitions, cells = np.minimum(played, possible), np.minimum(played, mdp.states * mdp.actions)
        records = (12 * transitions + 24 * cells).sum()
        result = len(played) * (4 * transitions[-1] + 16 * cells[-1] + mdp.states * self.policy_type.itemsize)
        return self.runs * mdp.problem.horizon * (records + result)

    @property
    def policy_type(self) -> np.dtype:
        return np.min_scalar_type(-self.mdp.actions) if self.listed else np.dtype(np.int32)


class SimulationRecorder(Recorder):
    setups: list[EpisodicSetup]  # type: ignore[assignment]

    def __init__(self, plan: Simulation, folder: FilePath | None, runner: Runner) -> None:
        self._mdp, self._listed, self._policy_type = plan.mdp, plan.listed, plan.policy_type
        self._measured = {"epsilon": plan.epsilon} if plan.epsilon else {}
        threads = min(runner.workers, plan.runs)
        # A batch must not leave a core idle.
        spare = min(len(plan.seeds), plan.runs // threads) if runner.is_local else None
        options: dict[str, Any] = {"listed": self._listed, "threads": threads, "seeds_a_thread": spare}
        options["result_bytes"] = plan.recorded_bytes if runner.is_local else 0
        setup_for = partial(EpisodicSetup, plan.mdp, truth=solved(plan.mdp), **options)
        super().__init__(setup_for, plan.agents, plan.seeds, plan.times, folder, plan.exact)

    def _stored(self, job: Job, index: int, record: Arrays) -> Arrays:
        record = record | {"policy": record["policy"].astype(self._policy_type, copy=False)}
        if not self._listed:
            return super()._stored(job, index, as_dense(record, (*self._mdp.problem.available.shape, self._mdp.states)))
        record = as_listed(record)
        alike = {name: value for name, value in record.items() if not name.startswith("visited_")}
        return record | super()._stored(job, index, alike)

    def dataset(self) -> xr.Dataset:
        mdp, solution, columns = self._mdp, self.setups[0].solution, self.columns()
        loss = solution.value - columns["value"]
        columns["correct"] = loss <= solution.tolerance
        columns["performance"] = np.where(columns["correct"], 1, 1 - loss / (abs(solution.value) or np.nan))
        columns["value"], policy = mdp.objective.signed(columns["value"]), columns.pop("policy")
        runs = xr.Dataset(
            {name: ((*RUN, *_DIMS.get(name, ())), column) for name, column in columns.items()}
            | {"policy": mdp.problem.labelled_policy(policy, *RUN)}
            | {"agent_settings": ("agent", [repr(setup.agent) for setup in self.setups])}
            | self._measured
            | mdp_variables(mdp)
            | model_variables([setup.model for setup in self.setups]),
            self.coords() | mdp.problem.coords,
            stamp("runs") | self.attributes(),
        )
        _warn_of_misses(runs)
        if not self._listed:
            return runs
        records = [
            [[self.records[agent, seed][episode] for episode in self.times] for seed in self.kept]
            for agent in range(len(self.names))
        ]
        runs = runs.assign(visited_variables(records))
        return with_dense_views(runs.assign_attrs(visited_shape=np.array([*mdp.problem.available.shape, mdp.states])))


def _warn_of_misses(runs: xr.Dataset) -> None:
    if "challenger_misses" not in runs:
        return
    last = runs["challenger_misses"].isel(episode=-1)
    for name, share in (last.mean("seed") / last["episode"]).to_series().items():
        if share > 0.01:
            warnings.warn(
                f"{name} reached its cap on draws without finding an alternative in {share:.0%} of its episodes. "
                "challenger_misses counts them. Raise max_draws, unless the prior allows no alternative.",
                stacklevel=5,
            )


@in_float64
def simulate(
    mdp: MDP,
    agents: Agents,
    *,
    episodes: int,
    seeds: int | Sequence[int],
    epsilon: float = 0.0,
    checkpoints: int | Sequence[int] = 20,
    folder: FilePath | None = None,
    executor: Executor | Any = None,
    save_every: float = 60.0,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """Run each agent on each seed, and record its statistics and its answer over (agent, seed, episode).

    After Ctrl-C it warns, and gives the runs as far as they came, with the attribute `interrupted`.

    Args:
        seeds: A count, for 0 to count − 1, or a list.
        epsilon: The ε that `contraction` will measure. PIPS and SharpPIPS aim at it, unless they have their own.
        checkpoints: The episodes at which to record, or how many, spaced evenly in log over the last two
            decades. The last is always `episodes`.
        folder: Where each run is saved: every `save_every` seconds, on Ctrl-C and at its end. A later call goes on
            from there, with more episodes, seeds or agents too. Other settings are refused, and so is a second job.
        executor: A `concurrent.futures.Executor` or a Dask `Client`, in place of the threads.
        workers: Threads. By default, one for each core.

    Returns:
        The statistics so far, as `transition_counts`, `reward_means` and the summed `reward_squares`. The agent's
        `policy`, its true `value`, whether that is `correct`, and `performance` = 1 − (V* − value)/abs(V*). `regret`
        sums V* − Q* over the steps taken. The configuration is in `agent_settings` and the variables that begin with
        `mdp` and `prior`.

    Note:
        Past 512 MB of statistics, a result lists them: `visited_transitions` and `visited_cells` are flat positions,
            padded with −1, and `visited_transition_counts`, `visited_reward_means` and `visited_reward_squares` are the
            values. The dense variables are then made when they are read, so select a part first.

        A `folder` compares the MDP and the package's agents field by field, a conjugate prior by its tables, and your
        own code by a digest of the compiled loop. It warns if the versions of bayes-pips or JAX differ. It cannot give
        a checkpoint that a run passed without recording: a count of checkpoints takes the recorded ones, and a list is
        refused.

        After Ctrl-C every run is kept up to the leading one's episode. On other processes, or after a second Ctrl-C,
        that is the last checkpoint that all had passed. Runs whose states would pass 200 MB go in groups of seeds, and
        only `folder` keeps a later group that is cut short.

        With a conjugate prior, PSRL, UCBVI, SSR and Uniform play their seeds in batches: of 8 on a CPU if the MDP is
            small, and of up to 1,024 on a GPU.
    """
    plan, runner = (
        Simulation.of(mdp, agents, episodes, seeds, checkpoints, epsilon),
        Runner(executor, workers, save_every, progress),
    )
    warn_of_flat_prior(mdp, plan.agents.values(), 3)
    with holding(folder):
        recorder = SimulationRecorder(plan, folder, runner)
        runner.play([recorder])
    if recorder.interrupted:
        warn_of_interruption(f"only {recorder.extent()}", folder)
    return recorder.dataset()
