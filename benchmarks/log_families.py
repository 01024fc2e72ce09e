"""Families of logs whose true MDP is known: some suit the model of `analyze`, and some are built to break it."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import bayes_pips as bp
from benchmarks import spibb
from benchmarks.logs import simulate_log, with_random_actions


def mostly_optimal(mdp: bp.MDP, _: int) -> np.ndarray:
    return with_random_actions(mdp, 0.3)


def habit(random_share: float) -> Callable[[bp.MDP, int], np.ndarray]:
    """The first action, mixed with random ones."""
    return lambda mdp, _: np.tile(
        (1 - random_share) * np.eye(mdp.actions)[0] + random_share / mdp.actions, (mdp.states, 1)
    )


class Family(NamedTuple):
    """`noise` draws rewards with given means. `listed` tells the reader of states and actions that the log may lack."""

    mdp: Callable[[int], bp.MDP]
    episodes: int
    behaviour: Callable[[bp.MDP, int], np.ndarray] = habit(1.0)
    dropped: tuple[str, ...] = ()
    noise: Callable[[np.random.Generator, np.ndarray], np.ndarray] | None = None
    listed: bool = False

    def log(self, mdp: bp.MDP, behaviour: np.ndarray, episodes: int, seed: int) -> pd.DataFrame:
        log = simulate_log(mdp, behaviour, episodes, seed).drop(columns=list(self.dropped))
        return log.assign(reward=self.noise(np.random.default_rng([seed, 1]), log["reward"])) if self.noise else log


@cache
def gymnasium(name: str) -> bp.MDP:
    return bp.from_gymnasium(name, horizon=20, check=False)


def random(*sizes: int, **options: object) -> Callable[[int], bp.MDP]:
    return lambda seed: bp.environments.random(*sizes, seed, **options)


def ties(seed: int) -> bp.MDP:
    """Three equal actions and a much worse one, so that pooling cannot cure the winner's curse."""
    base = bp.environments.random(6, 1, 5, seed)
    return bp.MDP(np.repeat(base.transitions, 4, 2), base.rewards - [0, 0, 0, 2])


def drifting(seed: int) -> bp.MDP:
    """Stages that differ by only a fifth, so that sharing them is tempting."""
    common, own = (bp.environments.random(5, 3, 5, 2 * seed + kind, stationary=not kind) for kind in (0, 1))
    return bp.MDP(
        0.8 * common.transitions + 0.2 * own.transitions, 0.8 * common.rewards + 0.2 * own.rewards, reward_std=0.3
    )


def by_transition(seed: int) -> bp.MDP:
    """Skewed rewards that belong to the transition, with noise, and a state that ends the episode."""
    rows = bp.environments.random(6, 3, 8, seed, concentration=0.5, stationary=True).transitions[0]
    rewards = np.random.default_rng(seed).exponential(size=(1, *rows.shape)) ** 2
    return bp.MDP(rows, rewards, horizon=8, terminated=np.arange(6) == 5, reward_std=0.3)


def trial(seed: int) -> bp.MDP:
    """Two stages and a binary outcome at the end."""
    generator = np.random.default_rng(seed)
    rows, rewards = np.zeros((2, 5, 2, 5)), np.zeros((2, 5, 2, 5))
    rows[0, ..., 1:3], rows[1, ..., 3:] = generator.dirichlet([4, 4], (2, 5, 2))
    rewards[1, ..., 4] = 1
    return bp.MDP(rows, rewards, reward_std=0)


def bandit(means: np.ndarray) -> bp.MDP:
    start = np.full(len(means), 1 / len(means))
    return bp.MDP(np.broadcast_to(start, (*means.shape, len(means))), means, reward_std=0, initial=start, horizon=1)


def clicks(generator: np.random.Generator, means: np.ndarray) -> np.ndarray:
    return 1.0 * (generator.random(len(means)) < means)


def purchases(generator: np.random.Generator, means: np.ndarray) -> np.ndarray:
    """Seven in ten are 0, and the others are log-normal, with σ = 1."""
    return (generator.random(len(means)) < 0.3) * means / 0.3 * generator.lognormal(-0.5, 1, len(means))


def placebo(seed: int) -> bp.MDP:
    base = bp.environments.random(4, 1, 4, seed)
    return bp.MDP(np.repeat(base.transitions, 3, 2), np.repeat(base.rewards, 3, 2), reward_std=0.5)


def click_rates(seed: int) -> bp.MDP:
    """Items that are all alike, or that differ by up to a factor of two or so."""
    return bandit(0.005 * np.random.default_rng(seed).lognormal(0, 0.3 * (seed % 3), (4, 25)))


def usual_care(seed: int) -> bp.MDP:
    """The first action is good, and the rare ones are worse on the whole."""
    generator = np.random.default_rng(seed)
    effects = generator.normal(-0.1, 0.04 * (seed % 2), (15, 20)) * (np.arange(20) > 0)
    return bandit(generator.uniform(0.6, 0.85, (15, 1)) + effects)


def levels(seed: int) -> bp.MDP:
    """Four levels of random length, on two tracks. Only the step that ends a level pays, a gain or a loss."""
    generator, rows = np.random.default_rng(seed), np.zeros((9, 2, 9))
    rewards = np.zeros((1, *rows.shape))
    for state in range(8):
        ahead = np.minimum(state - state % 2 + np.array([2, 3]), 8)
        done, upper = generator.uniform(0.25, 0.45, 2), generator.uniform(0.35, 0.65, 2)
        rows[state, :, state] = 1 - done
        for following, share in zip(ahead, (1 - upper, upper), strict=True):
            rows[state, :, following] += done * share
            rewards[0, state, :, following] = generator.normal(5, 30)
    rows[8, :, 8] = 1
    return bp.MDP(rows, rewards, horizon=30, terminated=np.arange(9) == 8, reward_std=0)


def health(seed: int) -> bp.MDP:
    """A step pays if it leads to one of two healthy states, which tend to last. Reward and next value go together."""
    generator, healthy = np.random.default_rng(seed), np.arange(4) < 2
    chance = np.where(healthy, 0.7, 0.2)[:, None, None] + generator.uniform(0, 0.15, (4, 2, 1))
    rows = np.where(healthy, chance, 1 - chance) / 2
    return bp.MDP(rows, np.broadcast_to(1.0 * healthy, (1, *rows.shape)), horizon=6, reward_std=0)


def one_untried(mdp: bp.MDP, seed: int) -> np.ndarray:
    """Uniform, but for one action in each of two states."""
    generator, weights = np.random.default_rng(seed), np.ones((mdp.states, mdp.actions))
    weights[generator.choice(mdp.states, 2, replace=False), generator.integers(mdp.actions, size=2)] = 0
    return weights / weights.sum(-1, keepdims=True)


def safe_or_risky(generator: np.random.Generator, means: np.ndarray) -> np.ndarray:
    return np.where(means > 0.02, clicks(generator, means), means)


def hidden_state(seed: int, strength: float) -> pd.DataFrame:
    """300 episodes. Each has one of two hidden types, whose rewards, or else rows, are those of different MDPs."""
    common, *own = (
        bp.environments.random(4, 2, 6, 3 * seed + kind, concentration=0.5, stationary=True) for kind in range(3)
    )
    logs = []
    for kind, mdp in enumerate(own):
        rows = common.transitions + strength * (seed % 2) * (mdp.transitions - common.transitions)
        rewards = common.rewards + strength * (1 - seed % 2) * (kind - 0.5)
        log = simulate_log(bp.MDP(rows, rewards, reward_std=0.5), np.full((4, 2), 0.5), 150, 2 * seed + kind)
        logs.append(log.assign(episode=2 * log["episode"] + kind))
    return pd.concat(logs)


_ONE_STEP = ("next_state", "terminated", "truncated")
NO_EFFECT = {
    "no_effect": Family(lambda _: bandit(np.full((5, 20), 0.4)), 5_000, dropped=_ONE_STEP, noise=clicks),
    "no_effect_two_arms": Family(lambda _: bandit(np.full((1, 2), 0.2)), 200, dropped=_ONE_STEP, noise=clicks),
    "no_effect_staged": Family(placebo, 300),
}
GARNETS = {f"garnet_{size}": Family(spibb.garnet, size, spibb.baseline, listed=True) for size in (10, 50, 200, 2_000)}
FAMILIES = {
    "frozen_lake": Family(lambda _: gymnasium("FrozenLake-v1"), 20_000, mostly_optimal),
    "frozen_lake_200": Family(lambda _: gymnasium("FrozenLake-v1"), 200, mostly_optimal),
    "frozen_lake_no_next_state": Family(lambda _: gymnasium("FrozenLake-v1"), 5_000, mostly_optimal, ("next_state",)),
    "cliff_walking": Family(lambda _: gymnasium("CliffWalking-v1"), 2_000, mostly_optimal),
    "river_swim_200": Family(lambda _: bp.environments.river_swim(), 200, mostly_optimal),
    "staged": Family(random(5, 3, 4), 2_000),
    "staged_200": Family(random(5, 3, 4), 200),
    "staged_large_200": Family(random(10, 4, 6), 200),
    "staged_sparse_quiet_200": Family(random(6, 3, 5, concentration=0.1, reward_std=0), 200, mostly_optimal),
    "stationary_200": Family(random(5, 3, 6, stationary=True), 200),
    "drifting_200": Family(drifting, 200),
    "habit_200": Family(random(3, 3, 3, stationary=True, reward_std=0.3), 200, habit(0.1)),
    "habit_staged_200": Family(random(4, 3, 4, reward_std=0.3), 200, habit(0.2)),
    "ties": Family(ties, 1_000),
    "by_transition_200": Family(by_transition, 200),
    "trial_200": Family(trial, 200, dropped=_ONE_STEP),
    **NO_EFFECT,
    "rare_clicks": Family(click_rates, 10_000, dropped=_ONE_STEP, noise=clicks),
    "rare_actions": Family(usual_care, 3_000, habit(0.1), _ONE_STEP, clicks),
    "rare_reward": Family(lambda _: bandit(np.array([[0.01, 0.04]])), 80, dropped=_ONE_STEP, noise=safe_or_risky),
    "sparse_rewards": Family(levels, 300),
    "next_state_pays": Family(health, 600),
    "skewed": Family(random(4, 3, 3, stationary=True, reward_std=0), 300, noise=purchases),
    "untried": Family(random(4, 3, 3, stationary=True, reward_std=0), 500, one_untried, noise=clicks, listed=True),
    **GARNETS,
}
