"""An MDP from a Gymnasium environment that lists its transitions in `P`."""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.special import rel_entr

from bayes_pips.checks import whole_number
from bayes_pips.io.labels import Start, start_weights
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.objective import TerminalValues

# Gymnasium's wrappers that leave an episode's states, actions and rewards as they are.
_TRANSPARENT_WRAPPERS = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
_TRIAL_STEPS, _TRIAL_LENGTH = 5_000, 100
# By Chernoff's bound, an outcome of a faithful environment strays this far with probability below 2e^−25.
_SURPRISE_LIMIT = 25.0
_SKIP_CHECK = "Pass check=False to use P as it is."


def from_gymnasium(
    env: Any,
    *,
    horizon: int | None = None,
    discount: float | None = None,
    terminal_values: TerminalValues = None,
    initial: Start | None = None,
    reward_std: float = 0.0,
    reward_range: tuple[float, float] | None = None,
    check: bool = True,
) -> MDP:
    """The MDP in `P[state][action]`, which lists (probability, next state, reward, terminated).

    Args:
        env: An environment with discrete spaces, or a registered id such as "FrozenLake-v1".
        horizon: The number of stages, at most the environment's step limit.
        discount, terminal_values: As in `MDP`. Without a horizon, the step limit is ignored.
        initial: A state or a distribution. By default the environment's start distribution, or else state 0.
        reward_std: The standard deviation of the Gaussian noise added to each reward.
        reward_range: Bounds on the mean rewards, for the prior.
        check: Play random actions in a copy of the environment, and refuse it if they contradict `P`.

    Note:
        A wrapper is refused unless it is Gymnasium's own for time limits, resets, checks, statistics or recording: pass
        `env.unwrapped`. So is Taxi with `fickle_passenger=True`, which `P` leaves out. The check plays 5,000 steps. It
        misses small differences in probability, and states that random play does not reach.
    """
    if horizon is None and discount is None:
        raise ValueError("from_gymnasium needs horizon=, the number of steps in an episode, or discount=.")
    horizon = None if horizon is None else whole_number("horizon", horizon)
    env = _unwrap(make_environment(env) if isinstance(env, str) else env, horizon)
    if not hasattr(env, "P"):
        raise ValueError(
            f"{type(env).__name__} has no transition table P, so its MDP is unknown. Use an environment that "
            "has one, such as FrozenLake-v1, or give the transitions to MDP or read_mdp."
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError("P leaves out the fickle passenger's change of mind. Use fickle_passenger=False.")
    states, actions = _values(env, "observation_space"), _values(env, "action_space")
    state, action, next_state, probability, reward, terminated = _outcome_columns(env.P, states, actions)
    own_start = getattr(env, "initial_state_distrib", getattr(env, "isd", None))
    mdp = MDP.from_outcomes(
        state,
        action,
        next_state,
        probability,
        reward,
        terminated=terminated,
        state_labels=states,
        action_labels=actions,
        horizon=horizon,
        discount=discount,
        terminal_values=terminal_values,
        initial=start_weights(own_start if initial is None else initial, states),
        reward_std=reward_std,
        reward_range=reward_range,
    )
    if check:
        starts, steps = _play(env, mdp)
        if initial is None:
            _check_starts(mdp, starts)
        _check_steps(mdp, steps)
    return mdp


def make_environment(name: str, /, **options: Any) -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError(f"Making {name!r} needs Gymnasium: pip install gymnasium") from error
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, TypeError, KeyError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


def _unwrap(env: Any, horizon: int | None) -> Any:
    while env is not getattr(env, "unwrapped", env):
        wrapper = type(env)
        if wrapper.__name__ not in _TRANSPARENT_WRAPPERS or not wrapper.__module__.startswith("gymnasium."):
            raise ValueError(
                f"The wrapper {wrapper.__name__} may change rewards, observations or actions, and P does not "
                "show that. Pass env.unwrapped for the MDP without it."
            )
        if wrapper.__name__ == "TimeLimit" and horizon and horizon > env._max_episode_steps:
            raise ValueError(
                f"horizon is {horizon}, above the environment's step limit of {env._max_episode_steps}. "
                f"Shorten it, or use gymnasium.make(..., max_episode_steps={horizon})."
            )
        env = env.env
    return env


def _values(env: Any, name: str) -> range:
    space: Any = getattr(env, name, None)
    if not any(kind.__name__ == "Discrete" for kind in type(space).__mro__):
        raise ValueError(f"The environment's {name} must be Discrete, not {space}.")
    start = int(getattr(space, "start", 0))
    return range(start, start + int(space.n))


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, Mapping) else enumerate(table)


def _outcome_columns(table: Any, states: range, actions: range) -> list[np.ndarray]:
    """Columns of state, action, next state (all three as indices), probability, reward and termination."""
    try:
        rows = [
            (state, action, next_state, probability, reward, terminated)
            for state, by_action in _items(table)
            for action, outcomes in _items(by_action)
            for probability, next_state, reward, terminated in outcomes
        ]
        columns = list(np.array(rows, dtype=float).reshape(-1, 6).T)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "P[state][action] must list (probability, next state, reward, terminated), each a single number. "
            "For an array of probabilities, use MDP."
        ) from error
    for position, (kind, space) in enumerate([("state", states), ("action", actions), ("next state", states)]):
        outside = ~np.isin(columns[position], space)
        if outside.any():
            raise ValueError(
                f"P has the {kind} {columns[position][outside][0]:g}, but its space runs from {space[0]} to "
                f"{space[-1]}. Number P as the spaces are numbered."
            )
        columns[position] = columns[position].astype(int) - space.start
    return columns


_Steps = dict[tuple[int, int], Counter[tuple[int, float, bool]]]


def _play(env: Any, mdp: MDP) -> tuple[Counter[int], _Steps]:
    """Counts of start states, and of each cell's (next state, reward, terminated), under random actions."""
    index = {label: position for position, label in enumerate(mdp.labels.states)}
    choices = [np.flatnonzero(row) for row in mdp.outcomes.available[0]]
    generator = np.random.default_rng(0)
    starts: Counter[int] = Counter()
    steps: _Steps = defaultdict(Counter)
    horizon = mdp.horizon or _TRIAL_LENGTH
    try:
        trial = copy.deepcopy(env, {id(env.P): env.P})
        trial.render_mode = None
        stage, state = horizon, 0
        for step in range(_TRIAL_STEPS):
            if stage == horizon or not len(choices[state]):
                stage, state = 0, index[int(trial.reset(seed=None if step else 0)[0])]
                starts[state] += 1
                continue
            action = int(choices[state][generator.integers(len(choices[state]))])
            observation, reward, terminated, truncated, _ = trial.step(mdp.labels.actions[action])
            steps[state, action][index[int(observation)], float(reward), bool(terminated)] += 1
            ended = terminated or (truncated and mdp.horizon is None)
            stage, state = horizon if ended else stage + 1, index[int(observation)]
            if truncated and stage < horizon:
                break
        else:
            return starts, steps
    except Exception as error:
        raise ValueError(f"Playing a copy of the environment failed with {error!r}. {_SKIP_CHECK}") from error
    raise ValueError(f"horizon is {horizon}, but the environment truncated an episode after {stage} steps.")


def _surprising(count: int, total: int, probability: float) -> bool:
    share, probability = count / total, min(probability, 1.0)
    return total * (rel_entr(share, probability) + rel_entr(1 - share, 1 - probability)) > _SURPRISE_LIMIT


def _check_starts(mdp: MDP, starts: Counter[int]) -> None:
    for state, count in starts.items():
        if _surprising(count, starts.total(), mdp.initial[state]):
            raise ValueError(
                f"reset began {count} of {starts.total()} episodes in {mdp.labels.cell(None, state)}, whose "
                f"start probability was taken to be {mdp.initial[state]:.3g}. Set initial to the start state "
                "or distribution."
            )


def _check_steps(mdp: MDP, steps: _Steps) -> None:
    outcomes = mdp.outcomes.listed()
    for (state, action), seen in steps.items():
        own = outcomes.select((outcomes.state == state) & (outcomes.action == action))
        listed = list(zip(*(column.tolist() for column in own[3:]), strict=True))
        for (next_state, reward, terminated), count in seen.items():
            probability = sum(
                chance
                for target, chance, payoff, ends in listed
                # step may round its reward to 32 bits.
                if (target, ends) == (next_state, terminated) and math.isclose(payoff, reward, rel_tol=1e-6)
            )
            if _surprising(count, seen.total(), probability):
                raise ValueError(
                    f"P does not describe what step does. At {mdp.labels.cell(None, state, action)}, "
                    f"{count} of {seen.total()} steps led to {mdp.labels.cell(None, next_state)} with reward "
                    f"{reward:g} and terminated={terminated}, whose probability in P is {probability:.3g}. "
                    + _SKIP_CHECK
                )
