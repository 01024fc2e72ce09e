"""Exploring until a policy can be certified."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.agents.stopping import StoppingRule
from bayes_pips.alternative.ties import require_no_ties
from bayes_pips.checks import error_chance, number
from bayes_pips.experiments.arguments import checkpoint_list, require_room_to_record, seed_list
from bayes_pips.experiments.certificate import Certificate, Certifier, check_times, withheld
from bayes_pips.experiments.flat_prior import warn_of_flat_prior
from bayes_pips.experiments.loop import EpisodicRun, EpisodicSetup
from bayes_pips.experiments.recorder import Job, Recorder, warn_of_interruption
from bayes_pips.experiments.records import mdp_variables
from bayes_pips.experiments.runner import Runner
from bayes_pips.experiments.studies import live
from bayes_pips.experiments.studies.state import one_agent
from bayes_pips.experiments.studies.study import Study
from bayes_pips.inference.families import reward_family
from bayes_pips.io.archives import Arrays
from bayes_pips.io.files import FilePath, holding
from bayes_pips.io.results import stamp
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.solution import expected_return
from bayes_pips.parallel import Advance, core_count, progress_bar
from bayes_pips.precision import in_float64

_COLUMNS = ("policy", "episodes", "stopped", "reason", "statement", "loss_bound", "left_out")
_INTERRUPTED = "the run was interrupted"


@in_float64
def identify(
    mdp: MDP | Any,
    *,
    delta: float,
    epsilon: float = 0.0,
    agent: Agent | None = None,
    stopping: StoppingRule | None = None,
    seeds: int | Sequence[int] = 1,
    max_episodes: int = 1_000_000,
    folder: FilePath | None = None,
    executor: Executor | Any = None,
    save_every: float = 60.0,
    progress: bool = True,
    workers: int | None = None,
    horizon: int | None = None,
    **declarations: Any,
) -> xr.Dataset:
    """Explore until a policy is certified to lose at most `epsilon`, with an error probability of at most `delta`.

    Gives, over `seed`: the `policy`, the `episodes` used, whether it `stopped` before the limit, the `reason`, and
    a `statement` of what is guaranteed. `value` and `correct` come from the true MDP, which the agent never sees.
    After Ctrl-C it warns, and gives the seeds that had begun, with the attribute `interrupted`.

    Args:
        mdp: An MDP, or a live Gymnasium environment or its id. A `Study` then drives it through `reset` and `step`.
            It needs a `horizon` or a `discount`, and `reward_bounds` or `reward_std`. It takes `Study`'s other
            declarations too.
        agent: By default `SharpPIPS()`. Its prior is the stopping rule's too.
        stopping: By default the agent's own rule, or else `PosteriorStopping()`.
        folder, executor, save_every, workers: As in `simulate`, for an MDP. A later call may raise `max_episodes`.
    """
    agent, seeds, (limit,) = one_agent(agent), seed_list(seeds), checkpoint_list(1, max_episodes)
    task: dict[str, Any] = {"agent": agent, "delta": delta, "epsilon": epsilon, "stopping": stopping}
    if not isinstance(mdp, MDP):
        if (horizon is None and "discount" not in declarations) or not (isinstance(mdp, str) or hasattr(mdp, "step")):
            raise ValueError("identify takes an MDP, or a Gymnasium environment with horizon= or discount=.")
        if folder is not None or executor is not None:
            raise ValueError("A live environment takes no folder or executor. Study.explore(path=) saves as it goes.")
        return _identify_live(mdp, horizon, task | declarations, seeds, limit, progress)
    if misplaced := [*declarations, *["horizon"] * (horizon not in (None, mdp.horizon))]:
        raise ValueError(f"identify takes no {misplaced[0]} with an MDP, which holds its own settings.")
    require_room_to_record(len(seeds), 1, 4.0 * mdp.problem.available.size)
    task |= {"delta": error_chance("delta", delta), "epsilon": number("epsilon", epsilon), "limit": limit}
    agents = {type(agent).__name__: task.pop("agent").aimed_at(task["delta"], task["epsilon"])}
    setup_for = partial(_Identification, mdp, threads=min(core_count(workers), len(seeds)), **task)
    runner = Runner(executor, workers, save_every, progress)
    warn_of_flat_prior(mdp, [agent], 3)
    with holding(folder):
        recorder = _Verdicts(setup_for, agents, seeds, list(check_times(limit)), folder, exact=False)
        runner.play([recorder])
    if recorder.interrupted:
        warn_of_interruption(f"{len(recorder.kept)} of {len(seeds)} seeds, as far as they came", folder)
    setup, verdicts = recorder.setups[0], {seeds[seed]: recorder.latest((0, seed)) for seed in recorder.kept}
    result = _result(verdicts, setup.certifier, mdp.problem).assign_attrs(recorder.attributes())
    values = np.array([expected_return(mdp, policy) for policy in result["policy"].to_numpy()])
    correct = setup.solution.value - values <= setup.certifier.epsilon + setup.solution.tolerance
    scores = {"value": ("seed", mdp.objective.signed(values)), "correct": ("seed", correct)}
    return result.assign(scores | mdp_variables(mdp))


class _Identification(EpisodicSetup):
    """Its further options are `delta`, `epsilon`, `stopping` and the `limit` on episodes."""

    records_tally = False

    def __init__(self, mdp: MDP, agent: Agent, **options: Any) -> None:
        super().__init__(mdp, agent, **options)
        self.certifier = Certifier(agent, self.model, *map(options.get, ("delta", "epsilon", "stopping", "limit")))  # type: ignore[arg-type]
        self.model.cells.require_matching_stages(mdp)
        require_no_ties(mdp, self.model, self.certifier.epsilon)
        self.system = {"reachable": self.solution.reachable, "correlation": _correlation(mdp, agent.likelihood)}

    def new_run(self, seeds: Sequence[int]) -> "_CheckedRun":
        return _CheckedRun(self, seeds)

    def parts(self) -> dict[str, Any]:
        certifier = self.certifier
        return super().parts() | {"delta": certifier.delta, "epsilon": certifier.epsilon, "stopping": certifier.rule}


class _CheckedRun(EpisodicRun):
    """Its records are the stopping rule's verdicts, and it ends at the first certificate. It has one seed."""

    _setup: _Identification

    def play(self, goal: int, checkpoints: Sequence[int], advance: Advance) -> Iterator[tuple[int, list[Arrays]]]:
        setup, (seed,) = self._setup, self.seeds
        for episodes in checkpoints:
            yield from super().play(episodes, (), advance)
            last = episodes == setup.options["limit"]
            verdict = setup.certifier.check(self.knowledge, self.policies[0], episodes, seed, last, **setup.system)
            yield episodes, [_as_record(verdict)]
            if verdict:
                return
        yield from super().play(goal, (), advance)

    def records(self) -> list[Arrays]:
        policies = map(self._setup.mdp.objective.shown, self.policies)
        return [_as_record(withheld(policy, self.episodes, _INTERRUPTED)) for policy in policies]


class _Verdicts(Recorder):
    """Keeps each run's latest verdict alone."""

    kind, keeps_level = "checkpoint of identify", False
    setups: list[_Identification]  # type: ignore[assignment]
    _interrupted: Mapping[Job, Arrays] = MappingProxyType({})

    def record(self, job: Job, episode: int, record: Arrays) -> None:
        self.records[job] = {episode: record}

    def latest(self, job: Job) -> Arrays:
        return self._interrupted.get(job) or next(iter(self.records[job].values()), {})

    def missing(self, job: Job) -> list[int]:
        checked = max(self.records[job], default=0)
        return [] if checked and self.records[job][checked]["stopped"] else [at for at in self.times if at > checked]

    def cut_short(self, seeds: Sequence[int], latest: dict[Job, tuple[int, Arrays]]) -> bool:
        self._interrupted, self.interrupted = {job: record for job, (_, record) in latest.items()}, True
        self.kept = [seed for _, seed in self.jobs if self.latest((0, seed))]
        return bool(self.kept)


def _as_record(certificate: Certificate) -> Arrays:
    return {name: np.array(getattr(certificate, name)) for name in _COLUMNS}


def _correlation(mdp: MDP, likelihood: str) -> np.ndarray | float:
    """The root of the share of the likelihood's variance of a reward that its next state explains."""
    if mdp.transition_rewards is None:
        return 0.0
    layout = mdp.outcomes.layout
    explained = mdp.outcomes.expect((layout.gather(mdp.transition_rewards) - layout.spread(mdp.mean_rewards)) ** 2)
    variance = reward_family(likelihood).variance(mdp)
    return np.sqrt(np.minimum(explained / np.maximum(variance, 1e-300), 1))


def _identify_live(
    env: Any, horizon: int | None, options: dict[str, Any], seeds: Sequence[int], limit: int, progress: bool
) -> xr.Dataset:
    """There is one environment, so the seeds take turns."""
    verdicts, attributes = {}, {}
    try:
        with progress_bar(None, "episodes", progress) as bar:
            for seed in seeds:
                world = live.Environment(env, horizon)
                study = Study(*world.labels, horizon, seed=seed, **options)
                try:
                    verdicts[seed] = _as_record(study._explore(world, limit, bar.update))
                except KeyboardInterrupt:
                    if study.episodes:
                        verdicts[seed] = _as_record(withheld(study.recommend(), study.episodes, _INTERRUPTED))
                    raise
    except KeyboardInterrupt:
        if not verdicts:
            raise
        attributes["interrupted"] = 1
        message = f"Interrupted. The result holds {len(verdicts)} of {len(seeds)} seeds, as far as they came."
        warnings.warn(message, stacklevel=4)
    return _result(verdicts, study.certifier, study._declared.problem).assign_attrs(attributes)


def _result(verdicts: dict[int, Arrays], certifier: Certifier, problem: Problem) -> xr.Dataset:
    columns = {name: np.array([verdict[name] for verdict in verdicts.values()]) for name in _COLUMNS}
    return xr.Dataset(
        {"policy": (("seed", *problem.objective.policy_dims), columns.pop("policy"))}
        | {"delta": certifier.delta, "epsilon": certifier.epsilon}
        | {name: ("seed", column) for name, column in columns.items()},
        {"seed": list(verdicts), **problem.coords},
        stamp("identification") | {"agent": repr(certifier.agent), "stopping": repr(certifier.rule)},
    )
