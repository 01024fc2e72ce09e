"""Running agents on a continuing task over many seeds, and measuring their regret."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.agents.base import Agent
from bayes_pips.agents.continuing import ContinuingAgent, ContinuingUniform
from bayes_pips.agents.continuing_psrl import ContinuingPSRL
from bayes_pips.agents.psrl import PSRL
from bayes_pips.agents.ucrl2 import UCRL2, reward_scale
from bayes_pips.agents.uniform import Uniform
from bayes_pips.checks import KeywordError, number, whole_number
from bayes_pips.experiments.arguments import Agents, checkpoint_list, named_agents, require_room_to_record, seed_list
from bayes_pips.experiments.continuing_loop import ContinuingSetup, Record
from bayes_pips.experiments.recorder import Recorder, warn_of_interruption
from bayes_pips.experiments.records import mdp_variables
from bayes_pips.experiments.runner import Runner
from bayes_pips.io.files import FilePath, holding
from bayes_pips.io.results import stamp
from bayes_pips.mdp.average_reward import AverageRewardSolution, diameter, solve_average_reward
from bayes_pips.mdp.continuing import continuing_form, missing_route
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.objective import Objective
from bayes_pips.parallel import core_count
from bayes_pips.precision import in_float64

RUN = ("agent", "seed", "step")
_FEWER = "Use fewer checkpoints, seeds or agents."
_CONTINUING_FORMS: dict[type[Agent], type[ContinuingAgent]] = {PSRL: ContinuingPSRL, Uniform: ContinuingUniform}


class _RegretRecorder(Recorder):
    kind, unit = "checkpoint of regret", "step"
    setups: list[ContinuingSetup]  # type: ignore[assignment]


@in_float64
def regret(
    mdp: MDP,
    agents: Agents,
    *,
    steps: int,
    seeds: int | Sequence[int],
    checkpoints: int | Sequence[int] = 50,
    bounds: bool = True,
    epsilon: float | None = None,
    weakly_communicating: bool = False,
    folder: FilePath | None = None,
    executor: Executor | Any = None,
    save_every: float = 60.0,
    progress: bool = True,
    workers: int | None = None,
) -> xr.Dataset:
    """Run each agent on each seed without episodes of fixed length, and record Tρ* − Σ rewards.

    The MDP must be stationary and communicating. Its horizon and discount are ignored, and an episode that ends
    restarts. The result is over (agent, seed, step).

    Args:
        agents: `UCRL2`, `ContinuingPSRL` or another `ContinuingAgent`. `PSRL` and `Uniform` stand for their
            continuing forms.
        seeds: A count, for 0 to count − 1, or a list.
        checkpoints: The steps at which to record, or how many, evenly spaced. The last is always `steps`.
        bounds: Compute the diameter, and UCRL2's two regret bounds.
        epsilon: The loss a step that the second bound allows. By default, a tenth of the rewards' scale.
        weakly_communicating: Accept an MDP that is not communicating, if its best gain is the same from every
            state. It has no bounds, and UCRL2's regret on it can grow linearly.
        folder, executor, save_every, workers: As in `simulate`, and so is Ctrl-C.

    Returns:
        `regret`, which has the rewards' noise, and `pseudo_regret` = Σ visits × gaps, which has less. The plans made,
        as `episodes`, and those left `unconverged`. The `visits`, the `policy`, the `gain` and the `diameter` D.
        UCRL2's bounds, in the rewards' units, are `sqrt_bound` = 34 D S √(AT log(T/δ)) and `log_bound` = 34² D² S² A
        log(T/δ)/ε + εT. They hold for no other agent, and at practical lengths exceed any possible regret.

    Note:
        A restart takes no step and earns nothing, and states that no episode can occupy are left out. A diameter above
        about 10¹¹ is refused. Finding it takes a linear system for each state, so pass `bounds=False` for thousands.
    """
    task, given, seeds, times = continuing_form(mdp), named_agents(agents), seed_list(seeds), _times(checkpoints, steps)
    players = {name: _continuing(name, agent) for name, agent in given.items()}
    epsilon = None if epsilon is None else number("epsilon", epsilon, positive=True)
    runs, runner = len(players) * len(seeds), Runner(executor, workers, save_every, progress)
    require_room_to_record(runs, len(times), 12.0 * len(times) * task.available.size, _FEWER)
    solution, cause = solve_average_reward(task), missing_route(task)
    if cause and not weakly_communicating:
        raise KeywordError(
            f"{cause} Its diameter is infinite, so UCRL2 promises nothing. Its best gain is the same from every "
            "state, so you can set",
            "weakly_communicating",
            "to run it without bounds.",
        )
    setup_for = partial(ContinuingSetup, task, threads=min(core_count(workers), runs))
    with holding(folder):
        recorder = _RegretRecorder(setup_for, players, seeds, times, folder, not isinstance(checkpoints, Integral))
        limits_at = _bounds(task, recorder.setups, epsilon) if bounds and not cause else None
        runner.play([recorder], "steps")
    if recorder.interrupted:
        warn_of_interruption(f"only {recorder.extent()}", folder)
    recorded, reached = Record(**recorder.columns()), np.array(recorder.times)
    for name, count in zip(given, recorded.unconverged[..., -1].sum(-1), strict=True):
        if count:
            warnings.warn(
                f"{name}'s planner did not finish, or left a state without an action, in {count:,} episodes. "
                "The variable unconverged counts them. For UCRL2, raise max_iterations.",
                stacklevel=3,
            )
    settings = {"agent_settings": ("agent", [repr(agent) for agent in players.values()])}
    return xr.Dataset(
        _variables(recorded, solution, reached, task.objective)
        | (limits_at(reached) if limits_at else {})
        | settings
        | mdp_variables(task),
        recorder.coords() | task.problem.coords,
        stamp("regret") | recorder.attributes(),
    )


def _times(checkpoints: int | Sequence[int], steps: int) -> list[int]:
    steps = whole_number("steps", steps)
    if isinstance(checkpoints, Integral):
        count = min(whole_number("checkpoints", checkpoints), steps)
        require_room_to_record(1, count, 0, _FEWER)
        checkpoints = [steps * index // count for index in range(1, count + 1)]
    return checkpoint_list(checkpoints, steps, "step")


def _continuing(name: str, agent: Agent) -> ContinuingAgent:
    if isinstance(agent, ContinuingAgent):
        return agent
    if type(agent) not in _CONTINUING_FORMS:
        raise ValueError(
            f"The agent {name!r} is a {type(agent).__name__}, which plays episodes and has no form for continuing "
            "tasks. Use UCRL2, PSRL, Uniform or a ContinuingAgent, or run it with simulate."
        )
    return _CONTINUING_FORMS[type(agent)](prior=agent.prior, likelihood=agent.likelihood)


def _bounds(task: MDP, setups: list[ContinuingSetup], epsilon: float | None) -> Callable[[np.ndarray], dict[str, Any]]:
    """The two bounds by step, in the rewards' own units, for the least δ and the widest scale of any UCRL2 agent."""
    optimists: Any = [setup for setup in setups if isinstance(setup.agent, UCRL2)] or [ContinuingSetup(task, UCRL2())]
    delta, scale = (
        min(each.agent.delta for each in optimists),
        max(float(reward_scale(each.start)) for each in optimists),
    )
    epsilon, length = epsilon or scale / 10, diameter(task)
    # Staying put takes no steps, but a task of one state is still a bandit with regret.
    size = scale * 34 * max(length, 1) * task.states * math.sqrt(task.actions)
    return lambda steps: {
        "diameter": length,
        "delta": delta,
        "epsilon": epsilon,
        "sqrt_bound": ("step", size * np.sqrt(steps * np.log(steps / delta))),
        "log_bound": ("step", size**2 * np.log(steps / delta) / epsilon + epsilon * steps),
    }


def _variables(
    recorded: Record, solution: AverageRewardSolution, steps: np.ndarray, objective: Objective
) -> dict[str, Any]:
    return {
        "regret": (RUN, steps * objective.signed(solution.gain) - recorded.rewards),
        "pseudo_regret": (RUN, np.einsum("...sa,sa", recorded.visits, np.nan_to_num(solution.gaps, posinf=0))),
        "visits": ((*RUN, "state", "action"), recorded.visits),
        "policy": ((*RUN, "state"), recorded.policy),
        "episodes": (RUN, recorded.episodes),
        "unconverged": (RUN, recorded.unconverged),
        "gain": solution.gain,
    }
