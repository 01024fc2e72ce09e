"""Gymnasium environments as MDPs."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import bayes_pips as bp


class Corridor(gym.Env):
    """States 5 to 7, and actions −1 and +1. Reaching state 7 pays 1 and ends the episode."""

    observation_space = gym.spaces.Discrete(3, start=5)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self):
        self.P = {
            state: {move: [(1.0, max(state + move, 5), state + move == 7, state + move == 7)] for move in (-1, 1)}
            for state in (5, 6)
        }

    def reset(self, *, seed=None, options=None):
        self.state = 5
        return self.state, {}

    def step(self, action):
        ((_, self.state, reward, terminated),) = self.P[self.state][action]
        return self.state, reward, terminated, False, {}


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [
        ("FrozenLake-v1", 20, 0.199132700835),
        ("FrozenLake-v1", 100, 0.744190287829),
        ("CliffWalking-v1", 20, -13),
        ("Taxi-v4", 20, 7.93),
    ],
)
def test_optimal_values(name, horizon, value):
    assert bp.solve(bp.from_gymnasium(name, horizon=horizon)).value == pytest.approx(value, abs=1e-11)


def test_the_start_distribution_is_the_environments_unless_given():
    assert np.count_nonzero(bp.from_gymnasium("Taxi-v4", horizon=1).initial) == 300
    assert bp.solve(bp.from_gymnasium("CliffWalking-v1", horizon=20, initial="35")).value == -1


def test_one_transition_keeps_both_of_its_rewards():
    # From the start, going up can slip into the wall (−1) or off the cliff (−100). Both return to the start.
    mdp = bp.from_gymnasium(gym.make("CliffWalking-v1", is_slippery=True), horizon=1)
    assert mdp.rewards[0, 36, 0] == pytest.approx(-34)
    assert (mdp.reward_std, mdp.likelihood_std, mdp.reward_range) == (0, 49.5, (-100, 1))


def test_noise_and_range_pass_through():
    mdp = bp.from_gymnasium("FrozenLake-v1", horizon=1, reward_std=2, reward_range=(-1, 3))
    assert (mdp.reward_std, mdp.reward_range) == (2, (-1, 3))


def test_the_horizon_is_within_the_tightest_step_limit():
    with pytest.raises(ValueError, match="step limit of 100"):
        bp.from_gymnasium("FrozenLake-v1", horizon=101)
    longer = gym.make("FrozenLake-v1", max_episode_steps=200)
    assert bp.from_gymnasium(longer, horizon=200).horizon == 200
    with pytest.raises(ValueError, match="step limit of 200"):
        bp.from_gymnasium(gym.wrappers.TimeLimit(longer, 500), horizon=201)


@pytest.mark.parametrize(
    ("name", "cause"), [("Blackjack-v1", "no transition table P"), ("FrozenLak-v1", "cannot make")]
)
def test_an_id_without_an_mdp_names_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        bp.from_gymnasium(name, horizon=5)


def test_gymnasium_is_needed_only_for_an_id(monkeypatch):
    env = gym.make("FrozenLake-v1")
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert bp.from_gymnasium(env, horizon=5).states == 16
    with pytest.raises(ImportError, match="pip install gymnasium"):
        bp.from_gymnasium("FrozenLake-v1", horizon=5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward),
        lambda env: gym.wrappers.TransformAction(env, lambda action: 3 - action, None),
        gym.wrappers.FlattenObservation,
    ],
)
def test_wrappers_that_change_the_task_are_refused(wrap):
    wrapped = wrap(gym.make("FrozenLake-v1"))
    with pytest.raises(ValueError, match=type(wrapped).__name__):
        bp.from_gymnasium(gym.wrappers.RecordEpisodeStatistics(wrapped), horizon=5)


def test_taxi_may_be_rainy_but_not_fickle():
    assert bp.solve(bp.from_gymnasium(gym.make("Taxi-v4", is_rainy=True), horizon=20)).value < 7.9
    with pytest.raises(ValueError, match="fickle"):
        bp.from_gymnasium(gym.make("Taxi-v4", fickle_passenger=True), horizon=20)


class StepCost(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 0.01, *rest


class Windy(FrozenLakeEnv):
    """Every outcome is listed in P, but with another probability."""

    def step(self, action):
        if (self.s, action) == (0, 1):
            return 0, 0, False, False, {}
        return super().step(action)


@pytest.mark.parametrize("make", [StepCost, Windy])
def test_a_step_that_contradicts_the_table_is_refused(make):
    with pytest.raises(ValueError, match="P does not describe what step does"):
        bp.from_gymnasium(make(), horizon=20)
    assert bp.solve(bp.from_gymnasium(make(), horizon=20, check=False)).value == pytest.approx(0.1991327)


def test_an_environment_that_truncates_by_itself_is_refused():
    class Hasty(Corridor):
        def step(self, action):
            return *super().step(action)[:3], True, {}

    with pytest.raises(ValueError, match="truncated an episode after 1"):
        bp.from_gymnasium(Hasty(), horizon=2, initial=5)


def test_state_0_is_not_the_start_if_reset_disagrees():
    class Elsewhere(FrozenLakeEnv):
        def reset(self, **options):
            self.s = 4
            return 4, {}

    env = Elsewhere()
    del env.initial_state_distrib
    with pytest.raises(ValueError, match="in state 4.*Set initial"):
        bp.from_gymnasium(env, horizon=5)


def test_the_users_environment_is_left_as_it_was():
    env = gym.make("Taxi-v4").unwrapped
    env.reset(seed=3)
    before = (env.s, env.np_random.bit_generator.state)
    bp.from_gymnasium(env, horizon=5)
    assert (env.s, env.np_random.bit_generator.state) == before


def test_spaces_that_do_not_start_at_0_keep_their_numbers():
    mdp = bp.from_gymnasium(Corridor(), horizon=2, initial=5)
    solution = bp.solve(mdp)
    assert (mdp.labels.states, mdp.labels.actions) == ((5, 6, 7), (-1, 0, 1))
    assert (solution.value, mdp.labels.actions[solution.policy[0, 0]]) == (1, 1)
    with pytest.raises(ValueError, match="set initial"):
        bp.from_gymnasium(Corridor(), horizon=2)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("observation_space", gym.spaces.Discrete(16, start=1), "runs from 1 to 16"),
        ("action_space", gym.spaces.Box(0, 1), "must be Discrete"),
        ("P", np.full((16, 4, 16), 1 / 16), "must list"),
    ],
)
def test_a_table_that_does_not_fit_its_spaces_is_refused(attribute, value, cause):
    env = FrozenLakeEnv()
    setattr(env, attribute, value)
    with pytest.raises(ValueError, match=cause):
        bp.from_gymnasium(env, horizon=2)
