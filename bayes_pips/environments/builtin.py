"""The paper's three environments, and random MDPs."""

import numpy as np

from bayes_pips.checks import number, whole_number
from bayes_pips.mdp.mdp import MDP
from bayes_pips.memory import require_memory


def _zero_rows(stages: int, states: int, actions: int) -> np.ndarray:
    require_memory(
        100.0 * stages * states * actions * states,
        f"An MDP with {states:,} states, {actions:,} actions and {stages:,} distinct stages",
        "Use fewer states, actions or stages.",
    )
    return np.zeros((stages, states, actions, states))


def moca(
    branches: int = 8, *, high: float = 0.9, low: float = 0.1, reward_std: float = 0.5, discount: float | None = None
) -> MDP:
    """Two stages in which the best first action rarely visits the states that must be explored.

    Action 0 pays `high` and leads to state l with probability 2^−l. Action l pays `low` and leads there for
    certain. In states 1 to `branches` (the paper's L), action 0 pays `high` and the others pay `low`.
    """
    size = whole_number("branches", branches) + 1
    transitions = _zero_rows(2, size, size)
    transitions[..., 0] = 1
    transitions[0, 0] = np.eye(size)
    transitions[0, 0, 0] = np.r_[0, 0.5 ** np.arange(1, branches), 0.5 ** (branches - 1)]
    rewards = np.full((2, size, size), low, dtype=float)
    rewards[0, 0, 0] = rewards[1, 1:, 0] = high
    return MDP(transitions, rewards, reward_std=reward_std, discount=discount)


def river_swim(
    states: int = 8,
    horizon: int | None = None,
    *,
    advance: float = 0.6,
    fall_back: float = 0.05,
    last_fall_back: float | None = None,
    bank_reward: float = 0.005,
    reward_std: float = 1000**-0.5,
    discount: float | None = None,
) -> MDP:
    """A chain in which action 0 drifts left to a small reward and action 1 swims right to a reward of 1.

    Swimming falls back from the last state with `last_fall_back`, which is 1 − `advance` by default. Without a
    `discount`, the horizon is 10 by default.
    """
    advance = number("advance", advance, maximum=1)
    fall_back = number("fall_back", fall_back, maximum=1 - advance + 1e-12)
    transitions = _zero_rows(1, whole_number("states", states, 2), 2)[0]
    index = np.arange(states)
    middle = index[1:-1]
    transitions[index, 0, np.maximum(index - 1, 0)] = 1
    transitions[middle, 1, middle - 1] = fall_back
    transitions[middle, 1, middle] = max(1 - advance - fall_back, 0)
    transitions[middle, 1, middle + 1] = advance
    transitions[0, 1, :2] = transitions[-1, 1, -2:] = 1 - advance, advance
    if last_fall_back is not None:
        transitions[-1, 1, -2:] = number("last_fall_back", last_fall_back, maximum=1), 1 - last_fall_back
    rewards = np.zeros((states, 2))
    rewards[0, 0], rewards[-1, 1] = bank_reward, 1
    horizon = 10 if horizon is None and discount is None else horizon
    return MDP(transitions, rewards, horizon=horizon, discount=discount, reward_std=reward_std, order="state-first")


def combination_lock(
    states: int = 10,
    actions: int = 3,
    horizon: int | None = None,
    *,
    slip: float = 0.01,
    reward_std: float = 20**-0.5,
    seed: int = 0,
    discount: float | None = None,
) -> MDP:
    """A chain in which one action of each state advances, and the others return to the start.

    The last state absorbs and pays 1. `seed` draws the combination, and without a `discount`, `horizon` defaults
    to `states`.
    """
    slip = number("slip", slip, maximum=1)
    transitions = _zero_rows(1, whole_number("states", states, 2), whole_number("actions", actions))[0]
    dials = np.arange(states - 1)
    combination = np.random.default_rng(whole_number("seed", seed, 0)).integers(actions, size=states - 1)
    transitions[dials, :, 0] = 1
    transitions[dials, combination, 0] = slip
    transitions[dials, combination, dials + 1] = 1 - slip
    transitions[-1, :, -1] = 1
    rewards = np.zeros((states, actions))
    rewards[-1] = 1
    horizon = states if horizon is None and discount is None else horizon
    return MDP(transitions, rewards, horizon=horizon, discount=discount, reward_std=reward_std, order="state-first")


def random(
    states: int,
    actions: int,
    horizon: int | None = None,
    seed: int = 0,
    *,
    concentration: float = 1.0,
    stationary: bool = False,
    reward_std: float = 1.0,
    discount: float | None = None,
) -> MDP:
    """Dirichlet(`concentration`) rows and Uniform(0, 1) mean rewards, drawn for each stage unless `stationary`."""
    stages = 1 if stationary or (horizon is None and discount is not None) else whole_number("horizon", horizon)
    cells = _zero_rows(stages, whole_number("states", states), whole_number("actions", actions)).shape[:3]
    generator = np.random.default_rng(whole_number("seed", seed, 0))
    weights = np.full(states, number("concentration", concentration, positive=True))
    tables = generator.dirichlet(weights, cells), generator.random(cells)
    return MDP(*tables, horizon=horizon, discount=discount, reward_std=reward_std)
