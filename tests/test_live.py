import json

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

import bayes_pips as bp
from bayes_pips.cli import main
from tests.interruptions import press_ctrl_c
from tests.oracles import instance
from tests.systems import step

DENSE = instance("dense")
EASY = bp.MDP(DENSE.transitions, np.broadcast_to([0.1, 0.9, 0.1], (3, 4, 3)), reward_std=0.3)
UNIFORM = bp.agents.Uniform()


class Hidden(gymnasium.Env):
    """An MDP behind reset and step, with spaces that do not start at 0."""

    observation_space, action_space = Discrete(4, start=10), Discrete(3, start=-1)

    def __init__(self, interrupt_at=None, spoil=lambda *result: result):
        self.episodes, self._interrupt_at, self._spoil = 0, interrupt_at, spoil

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self._stage, self._state = self.episodes + 1, 0, 0
        return np.int64(10), {}

    def step(self, action):
        if self.episodes == self._interrupt_at and self._stage:
            raise KeyboardInterrupt
        self._state, reward, _ = step(EASY, self._stage, self._state, action + 1, self.np_random)
        self._stage += 1
        return self._spoil(np.int64(10 + self._state), np.float32(reward), False, False, {})


def identify(env, **options):
    declared = {} if isinstance(env, bp.MDP) else {"reward_std": 0.3}
    return bp.identify(env, **({"delta": 0.05, "horizon": 3, "agent": UNIFORM, "progress": False} | declared | options))


def test_identify_certifies_a_policy_through_reset_and_step_alone():
    result = identify(env := Hidden(), agent=None, initial=10, seeds=1)
    assert result["stopped"].all() and result["episodes"].sum() == env.episodes and "value" not in result
    assert all(bp.evaluate(EASY, policy) == pytest.approx(2.7) for policy in result["policy"].to_numpy())
    assert result["action"].to_numpy().tolist() == [-1, 0, 1]


def test_an_exact_run_that_cannot_end_says_why_once(monkeypatch):
    monkeypatch.setattr("bayes_pips.experiments.studies.study._PATIENCE", 10)
    with pytest.warns(UserWarning, match="After 10 episodes, the policy may reach stage 0, state 11.*initial") as seen:
        result = identify(Hidden(), max_episodes=30)
    assert len(seen) == 1 and result["episodes"] == 30


def test_a_live_run_depends_on_its_seed_alone():
    both, alone = (identify(Hidden(), seeds=seeds, max_episodes=5) for seeds in (2, [1]))
    assert (alone["policy"][0] == both["policy"][1]).all() and (both["policy"][0] != both["policy"][1]).any()


def test_ctrl_c_keeps_the_whole_episodes(tmp_path):
    with pytest.warns(UserWarning, match="holds 1 of 3 seeds"):
        result = identify(Hidden(interrupt_at=31), seeds=3)
    assert result.attrs["interrupted"] and result["episodes"].item() == 30 and not result["stopped"].item()
    study = bp.Study.from_gymnasium(Hidden(), horizon=3, agent=UNIFORM, reward_std=0.3)
    with pytest.warns(UserWarning, match="keeps its 30 episodes"):
        assert not study.explore(Hidden(interrupt_at=31), path=tmp_path / "study", progress=False)
    loaded = bp.Study.load(tmp_path / "study")
    assert loaded.explore(Hidden(), max_episodes=5, progress=False).episodes == 35
    assert loaded.statistics.visits.sum() == 105


def test_ctrl_c_keeps_a_simulated_identification(monkeypatch):
    press_ctrl_c(monkeypatch, after=40)
    with pytest.warns(UserWarning, match="holds 1 of 5 seeds"):
        result = identify(DENSE, seeds=5, workers=1)
    assert 40 <= result["episodes"].item() < 1000 and "interrupted" in result["statement"].item()
    assert result["value"].item() == bp.evaluate(DENSE, result["policy"][0]) and not result["stopped"].item()


def test_products_of_discrete_spaces_are_labelled_by_tuples():
    env = gymnasium.wrappers.TransformObservation(
        Hidden(), lambda state: divmod(state - 10, 2), Tuple([Discrete(2), Discrete(2)])
    )
    env = gymnasium.wrappers.TransformAction(env, lambda action: action.sum() - 1, MultiDiscrete([3, 1]))
    study = bp.Study.from_gymnasium(env, horizon=3, agent=UNIFORM, initial=(0, 0), reward_std=0.3)
    study.explore(env, max_episodes=200, progress=False)
    assert study.table().at[(0, 0), 0] == (1, 0)


def test_the_command_drives_a_registered_environment():
    gymnasium.register("HiddenForTests-v0", Hidden, disable_env_checker=True)
    arguments = "identify HiddenForTests-v0 --live --horizon 3 --agent uniform --epsilon 0.1 --max-episodes 20 --json"
    assert "reward_bounds" in CliRunner().invoke(main, arguments.split()).stderr
    arguments += " --reward-bounds -5 5"
    assert "No initial" in CliRunner().invoke(main, arguments.split()).stdout
    (run,) = json.loads(CliRunner().invoke(main, [*arguments.split(), "--initial", "10"]).stdout)["runs"]
    assert run["episodes"] == 20 and not run["stopped"] and "No initial" not in run["statement"]
    assert "does not apply to a live" in CliRunner().invoke(main, [*arguments.split(), "--known-rewards"]).stderr


def continuous():
    env = Hidden()
    env.observation_space = Box(0, 1)
    return env


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (continuous(), {}, "observation_space must be Discrete"),
        (Hidden(), {"horizon": None}, "with horizon="),
        ("FrozenLake-v1", {"horizon": 101}, "truncates episodes after 100 steps"),
        (gymnasium.wrappers.TimeLimit(Hidden(), 2), {}, "truncates episodes after 2 steps"),
        (Hidden(spoil=lambda state, *rest: (99, *rest)), {}, "observation 99"),
        (Hidden(spoil=lambda state, _, *rest: (state, np.nan, *rest)), {}, "reward nan"),
        (Hidden(spoil=lambda state, _, *rest: (state, -100, *rest)), {}, "Pass a reward_range"),
        (DENSE, {"reward_std": 2}, "no reward_std with an MDP"),
    ],
)
def test_unsuitable_environments_are_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        identify(env, **options)
