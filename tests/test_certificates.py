"""Certificates on systems and data built to get a false one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import bayes_pips as bp
from bayes_pips.inference.posterior import posterior_of
from bayes_pips.precision import in_float64
from tests.stored import DENSE, log_of
from tests.test_study import PSRL, QUESTIONS, Recording, new_study


def pulls(*rewards):
    """A table of one-step episodes, from each action's rewards."""
    action = np.repeat(range(len(rewards)), [len(each) for each in rewards])
    return pd.DataFrame({"step": 0, "state": 0, "action": action, "reward": np.concatenate(rewards), "next_state": 0})


def bandit(*rewards, **options):
    study = bp.Study(1, 2, 1, **({"agent": PSRL, "epsilon": 0.1} | options))
    study.tell(pulls(*rewards))
    return study


def test_with_nothing_declared_all_works_but_a_certificate(tmp_path):
    study = bandit([0.1] * 500, [0.9] * 500)
    study.ask()
    study.save(tmp_path / "study")
    study = bp.Study.load(tmp_path / "study")
    assert study.recommend().item() == 1 and not study.certificate()
    for call in (study.should_stop, bp.Study(1, 2, 1, reward_range=(0, 1)).should_stop):
        with pytest.raises(ValueError, match="reward_bounds=.*reward_std="):
            call()
    with pytest.raises(ValueError, match="reward_bounds="):
        bp.identify("FrozenLake-v1", horizon=3, delta=0.1, epsilon=0.1, progress=False)
    study.declare(reward_bounds=(0, 1))
    assert study.should_stop() and "Every reward is taken to lie between 0 and 1" in study.certificate().statement
    assert bandit([0] * 50, [1] * 50, agent=replace(PSRL, likelihood="bernoulli")).should_stop()


@pytest.mark.parametrize("count", [500, 100_000])
def test_far_more_data_than_needed_still_certify(count):
    assert bandit([0] * count, [1] * count, reward_bounds=(0, 1)).should_stop()


@pytest.mark.parametrize(("bounds", "from_log"), [((0, 200), False), ((0, 200), True), ((-200, 1), False)])
def test_a_reward_that_could_still_be_unseen_blocks_a_certificate(bounds, from_log):
    # A chance of 0.004 of reaching the far bound reverses the order, and 300 pulls miss it 3 times in 10.
    log = pulls([0.5] * 300, [0.0] * 300)
    options = {"agent": PSRL, "epsilon": 0.1, "reward_bounds": bounds}
    study = bp.Study.from_log(log, **options) if from_log else bandit([0.5] * 300, [0.0] * 300, **options)
    assert not study.should_stop()
    study.tell(pulls([0.5] * 20_000, [0.0] * 20_000))
    assert study.should_stop() and study.recommend().item() == 0


def test_bounds_give_the_posterior_of_rewards_at_the_bounds():
    QUESTIONS.clear()
    bandit([2.0] * 40, [-1.0, 5.0] * 15, reward_bounds=(-2, 8), epsilon=0, stopping=Recording()).certificate()
    (question,) = QUESTIONS
    found = bp.error_probability(posterior_of(question.knowledge, question.model, 5.0), [[0]])
    own, rival = stats.beta(1 + 16, 1 + 24), stats.beta(1 + 12, 1 + 18)
    expected = integrate.quad(lambda mean: own.pdf(mean) * rival.sf(mean), 0, 1)[0]
    assert abs(found.log_prob - np.log(expected)) < 4 * found.stderr


def test_a_reward_outside_the_bounds_is_refused_with_its_row():
    study = bandit([0.5], [1.5], reward_bounds=(0, 2))
    with pytest.raises(ValueError, match=r"row 3 is 2.5, outside reward_bounds \[0, 2\]"):
        study.tell(pulls([0.0, 1.0], [2.5]))
    with pytest.raises(ValueError, match="so far is 1.5"):
        study.declare(reward_bounds=(0, 1))
    with pytest.raises(ValueError, match="row 2 is -1"):
        bp.read_episodes(pulls([0.0], [-1.0]), reward_bounds=(0, 1))
    assert study.episodes == 2


def test_a_declared_std_can_be_contradicted_before_it_certifies():
    assert not bandit([0.3] * 2, [0.0] * 2, reward_std=0.01).should_stop()
    assert bandit([0.3] * 10, [0.0] * 10, reward_std=0.01).should_stop()
    noisy = [0.3] * 300, [0.0] * 290 + [1.0] * 10
    with pytest.warns(UserWarning, match="vary more than reward_std = 0.01"):
        assert not bandit(*noisy, reward_std=0.01).should_stop()
    bounded = bandit(*noisy, reward_std=0.01, reward_bounds=(0, 1))
    assert bounded.should_stop() and "only the bounds are used" in bounded.certificate().statement


@pytest.mark.parametrize("options", [{"stopping": bp.agents.ProvedStopping()}, {"agent": bp.agents.BPIUCBVI()}])
def test_steps_with_no_next_state_say_nothing_of_the_transitions(options):
    def log(known):
        """Action 1 leads to the state that pays. Nearly all episodes are cut off after their first step."""
        first = pd.DataFrame({"episode": range(30_000), "step": 0, "state": 0, "reward": 0.0})
        first["action"] = first["episode"] % 2
        first["next_state"] = first["action"].where(known | (first["episode"] < 4))
        last = pd.DataFrame({"episode": range(30_000, 50_000), "step": 1, "next_state": 0})
        last = last.assign(state=last["episode"] % 2, action=last["episode"] // 2 % 2, reward=last["episode"] % 2 * 1.0)
        return pd.concat([first, last]).assign(truncated=True)

    for known in (False, True):
        study = bp.Study(2, 2, 2, epsilon=0.5, reward_std=0.1, initial=0, **({"agent": PSRL} | options))
        study.tell(log(known))
        assert study.should_stop() == known


def rare_state():
    """One episode in 500 enters state 2, whose best action is not the first."""
    transitions = np.zeros((2, 3, 2, 3))
    transitions[0, ..., 1:], transitions[1, ..., 0] = [0.998, 0.002], 1
    rewards = np.broadcast_to([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9]], (2, 3, 2))
    return bp.MDP(transitions, rewards, reward_std=0.1)


def test_an_exact_certificate_waits_for_a_rare_state():
    result = bp.identify(rare_state(), delta=0.05, agent=bp.agents.Uniform(), seeds=5, progress=False)
    assert result["stopped"].all() and (result["policy"][:, 1, 2] == 1).all() and not result["loss_bound"].any()
    early = bp.identify(rare_state(), delta=0.05, agent=bp.agents.Uniform(), max_episodes=5, progress=False)
    assert "stage 1, state 2, which no episode has visited" in early["reason"].item()


def test_an_exact_study_waits_for_every_state_that_its_prior_allows():
    log = log_of(bp.MDP(DENSE.transitions, np.broadcast_to([0.1, 0.9, 0.1], (3, 4, 3)), reward_std=0.3), 2000)
    study = new_study(reward_std=0.3)
    study.tell(log)
    assert not study.should_stop() and "no episode has visited (such decisions: 3)" in study.certificate().reason
    study.declare(initial=0)
    assert study.should_stop() and study.certificate().loss_bound == 0


@in_float64
@pytest.mark.parametrize("paid_on_arrival", [False, True])
def test_a_reward_that_goes_with_its_next_state_is_not_counted_twice(paid_on_arrival):
    log, generator = log_of(DENSE, 1500), np.random.default_rng(0)
    signs = log["next_state"] % 2 if paid_on_arrival else generator.integers(2, size=len(log))
    study = new_study(reward_std=0.5, epsilon=0.1, stopping=Recording())
    study.tell(log.assign(reward=1.0 * signs))
    QUESTIONS.clear()
    study.certificate()
    visits = np.asarray(QUESTIONS[0].knowledge.tally.visits)[0, 0]
    weights = np.asarray(QUESTIONS[0].decorrelated().knowledge.tally.visits)[0, 0] / visits
    odd = DENSE.transitions[0, 0, :, 1::2].sum(-1)
    np.testing.assert_allclose(weights, 1 / (1 + paid_on_arrival * 2 * np.sqrt(odd * (1 - odd))), atol=0.12)


LOG = log_of(DENSE, 40)


@pytest.mark.parametrize(
    "again",
    [
        LOG,
        pd.concat([LOG, log_of(DENSE, 100, 40)]),
        LOG.tail(30),
        LOG.sample(frac=1, random_state=0),
        pd.concat([LOG, log_of(DENSE, 5, 40)]).drop(columns="episode"),
        LOG.assign(episode=LOG["episode"] + 1000),
    ],
    ids=["same", "cumulative", "overlap", "shuffled", "unnamed", "renamed"],
)
def test_a_starting_log_cannot_be_told_again(again, tmp_path):
    LOG.to_csv(tmp_path / "log.csv", index=False)
    bp.Study.from_log(bp.read_episodes(tmp_path / "log.csv"), agent=PSRL).save(tmp_path / "study")
    loaded = bp.Study.load(tmp_path / "study")
    for study in (loaded, bp.Study.from_log(loaded.statistics, agent=PSRL)):
        with pytest.raises(ValueError, match="must not count twice"):
            study.tell(again)
        study.tell(log_of(DENSE, 5, 40))
        assert study.episodes == 45


def test_unnamed_episodes_that_agree_by_chance_all_count():
    study = bandit([1.0, 0.0], [1.0])
    for _ in range(3):
        study.tell(pulls([1.0, 0.0], [1.0]))
    assert study.episodes == 12
