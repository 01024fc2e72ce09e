"""Exploring until a policy can be certified."""

import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.agents.stopping import StoppingRule
from bayes_pips.alternative.ties import target_policy
from bayes_pips.checks import require_memory
from bayes_pips.experiments.certificate import Certificate, Certifier, check_times, withheld
from bayes_pips.experiments.loop import Run
from bayes_pips.experiments.records import CELL, mdp_variables
from bayes_pips.experiments.simulate import checkpoint_list, seed_list
from bayes_pips.experiments.studies import live
from bayes_pips.experiments.studies.standing import one_agent
from bayes_pips.experiments.studies.study import Study
from bayes_pips.inference.model import read_model
from bayes_pips.inference.online import starting_knowledge
from bayes_pips.io.results import stamp
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.problem import Problem
from bayes_pips.mdp.rollout import Simulator
from bayes_pips.mdp.solution import evaluate, solve
from bayes_pips.parallel import Advance, progress_bar, run_jobs
from bayes_pips.precision import in_float64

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
            It needs a `horizon`, and `reward_bounds` or `reward_std`. It takes `Study`'s other declarations too.
        agent: By default `SharpPIPS()`. Its prior is the stopping rule's too.
        stopping: By default the agent's own rule, or else `PosteriorStopping()`.
    """
    agent, seeds, (limit,) = one_agent(agent), seed_list(seeds), checkpoint_list(1, max_episodes)
    task: dict[str, Any] = {"agent": agent, "delta": delta, "epsilon": epsilon, "stopping": stopping}
    if not isinstance(mdp, MDP):
        if horizon is None or not (isinstance(mdp, str) or hasattr(mdp, "step")):
            raise ValueError("identify takes an MDP, or a Gymnasium environment with horizon=.")
        return _identify_live(mdp, horizon, task | declarations, seeds, limit, progress)
    if misplaced := [*declarations, *["horizon"] * (horizon not in (None, mdp.horizon))]:
        raise ValueError(f"identify takes no {misplaced[0]} with an MDP, which holds its own settings.")
    problem = mdp.problem
    require_memory(len(seeds) * (4.0 * problem.available.size + 4000), f"{len(seeds):,} runs", "Use fewer seeds.")
    model = read_model(agent.prior, problem, agent.likelihood)
    certifier = Certifier(agent, model, delta, epsilon, stopping, limit)
    model.require_covering(mdp)
    model.cells.require_matching_stages(mdp)
    target_policy(mdp, model.knowledge(mdp.likelihood_std), None, certifier.epsilon)
    knowledge, simulator = starting_knowledge(model, mdp.likelihood_std), Simulator.of(mdp)
    certificates: dict[int, Certificate] = {}
    solution = solve(mdp)
    system: dict[str, Any] = {"reachable": solution.reachable, "correlation": _correlation(mdp, agent.likelihood)}

    def work(seed: int, advance: Advance) -> None:
        run = Run(certifier.agent, knowledge, simulator, seed)
        try:
            for episodes in check_times(limit):
                run.play_until(episodes, advance)
                last = episodes == limit
                certificates[seed] = certifier.check(run.knowledge, run.policy, episodes, seed, last, **system)
                if certificates[seed]:
                    break
        except CancelledError:
            certificates[seed] = withheld(run.policy, run.episodes, _INTERRUPTED)

    with _keeping(certificates, len(seeds)) as attributes:
        run_jobs(work, seeds, total=None, unit="episodes", progress=progress, workers=workers)
    begun = {seed: certificates[seed] for seed in seeds if seed in certificates}
    result = identification_result(begun, certifier, problem).assign_attrs(attributes)
    values = np.array([evaluate(mdp, policy) for policy in result["policy"].to_numpy()])
    correct = solution.value - values <= certifier.epsilon + solution.tolerance
    return result.assign({"value": ("seed", values), "correct": ("seed", correct)} | mdp_variables(mdp))


def _correlation(mdp: MDP, likelihood: str) -> np.ndarray | float:
    """The root of the share of the likelihood's variance of a reward that its next state explains."""
    if mdp.transition_rewards is None:
        return 0.0
    means, (low, high) = mdp.rewards, mdp.reward_range
    explained = (mdp.transitions * (mdp.transition_rewards - mdp.mean_rewards[..., None]) ** 2).sum(-1)
    variance = (means - low) * (high - means) if likelihood == "bernoulli" else mdp.likelihood_std**2
    return np.sqrt(np.minimum(explained / np.maximum(variance, 1e-300), 1))


def _identify_live(
    env: Any, horizon: int, options: dict[str, Any], seeds: Sequence[int], limit: int, progress: bool
) -> xr.Dataset:
    """There is one environment, so the seeds take turns."""
    certificates: dict[int, Certificate] = {}
    with progress_bar(None, "episodes", progress) as bar, _keeping(certificates, len(seeds)) as attributes:
        for seed in seeds:
            world = live.Environment(env, horizon)
            study = Study(*world.labels, horizon, seed=seed, **options)
            try:
                certificates[seed] = live.explore(study, world, limit, bar.update)
            except KeyboardInterrupt:
                if study.episodes:
                    certificates[seed] = withheld(study.recommend(), study.episodes, _INTERRUPTED)
                raise
    return identification_result(certificates, study.certifier, study._declared.outline).assign_attrs(attributes)


@contextmanager
def _keeping(certificates: dict[int, Certificate], seeds: int) -> Iterator[dict[str, int]]:
    """Turns Ctrl-C into a warning and an attribute for the result, if there is any result."""
    attributes: dict[str, int] = {}
    try:
        yield attributes
    except KeyboardInterrupt:
        if not certificates:
            raise
        attributes["interrupted"] = 1
        warnings.warn(
            f"Interrupted. The result holds {len(certificates)} of {seeds} seeds, as far as they came.", stacklevel=5
        )


def identification_result(certificates: dict[int, Certificate], certifier: Certifier, problem: Problem) -> xr.Dataset:
    def column(name: str) -> Any:
        return np.array([getattr(certificate, name) for certificate in certificates.values()])

    names = ("episodes", "stopped", "reason", "statement", "loss_bound", "left_out")
    return xr.Dataset(
        {"policy": (("seed", *CELL[:2]), column("policy")), "delta": certifier.delta, "epsilon": certifier.epsilon}
        | {name: ("seed", column(name)) for name in names},
        {"seed": list(certificates), **problem.coords},
        stamp("identification") | {"agent": repr(certifier.agent), "stopping": repr(certifier.rule)},
    )
