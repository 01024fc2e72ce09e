"""SharpPIPS's parts against explicit sums, and ε-PIPS's sticky answer."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import bayes_pips as bp
from bayes_pips.agents.pips import PIPSState
from bayes_pips.alternative.gaps import deviation_costs, gap_information
from bayes_pips.alternative.probability import prepare
from tests.oracles import instance, optimal_q, random_case, reference

SHAPE = 3, 4, 3


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def prepared(case):
    knowledge = case.posterior().knowledge
    return knowledge, prepare(knowledge, 1.0, case.policy.astype(np.int32), 0.0, True, None)[1]


@pytest.mark.parametrize("shared", [False, True])
def test_each_deviations_cost_is_that_of_its_gap_in_posterior_draws(shared):
    case = random_case(np.random.default_rng(3), SHAPE, shared=shared).scaled(400)
    knowledge, event = prepared(case)
    q = optimal_q(*case.draw(20_000, np.random.default_rng(0)), case.policy)
    gaps = np.take_along_axis(q, np.broadcast_to(case.policy[..., None], (*q.shape[:-1], 1)), -1) - q
    deviations = np.asarray(event.deviations)
    expected = gaps.mean(0)[deviations] ** 2 / (2 * gaps.var(0)[deviations])
    costs = jax.jit(lambda: deviation_costs(jax.random.key(0), knowledge.belief(), event))()
    # A variance from 20,000 draws has a relative error of 1%.
    np.testing.assert_allclose(np.asarray(costs)[deviations], expected, rtol=0.05, atol=0.05)


def test_the_reward_is_the_kl_to_the_likeliest_alternative_of_a_bandit():
    visits, means, sigma = np.array([4e4, 1e4]), np.array([0.6, 0.5]), 0.5
    knowledge = bp.posterior(bp.Statistics.from_counts([[visits[:, None]]], [[means]]), reward_std=sigma).knowledge
    event = prepare(knowledge, 1.0, np.zeros((1, 1), np.int32), 0.0, True, None)[1]
    reward, depth = jax.jit(lambda: gap_information(None, knowledge.belief().information(sigma), event, 0.0))()
    divergences = (means - visits @ means / visits.sum()) ** 2 / (2 * sigma**2)
    np.testing.assert_allclose(reward[0, 0], divergences, rtol=0.01)
    assert depth == pytest.approx(visits @ divergences, rel=0.01)


def test_sharp_pips_nears_the_optimal_rate():
    mdp, gamma = instance("moca"), reference("instances")["moca"]["gamma_lower"]
    runs = bp.simulate(mdp, bp.agents.SharpPIPS(), episodes=round(50 / gamma), seeds=4, checkpoints=1, progress=False)
    assert (bp.contraction(runs, progress=False)["rate"] > 0.8 * gamma).all()


def test_the_answer_sticks_while_it_is_epsilon_optimal():
    statistics = bp.Statistics.from_counts([[[[50], [50], [50]]]], [[[0.6, 0.55, 0.45]]])
    knowledge, agent = bp.posterior(statistics, reward_std=0.5).knowledge, bp.agents.PIPS(epsilon=0.1)

    def after(agent, answer):
        return agent.recommend(PIPSState(np.array([[answer]]), (), (), ()), knowledge).item()

    assert [after(agent, answer) for answer in range(3)] == [0, 1, 0]
    assert after(replace(agent, stickiness=0.4), 1) == after(bp.agents.PIPS(epsilon=0.0), 1) == 0


def test_parts_mix_and_can_be_the_users_own():
    class Greedy(bp.agents.Learner):
        def respond(self, state, knowledge, reward, episode, key):
            return 1.0 * (reward == reward.max(-1, keepdims=True)), state

    bandit = bp.MDP(np.ones((1, 1, 3, 1)), [[[0.1, 0.6, 0.5]]], reward_std=0.5)
    agent = bp.agents.PIPS(challenger=bp.agents.SharpChallenger(), learner=Greedy(), inflation=0.0)
    visits = bp.simulate(bandit, agent, episodes=20_000, seeds=1, checkpoints=1, progress=False)["transition_counts"]
    np.testing.assert_allclose(visits.to_numpy().ravel() / 20_000, [0.01, 0.495, 0.495], atol=0.03)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="learner must be an instance"):
        bp.agents.SharpPIPS(learner=bp.agents.AdaHedge)
    with pytest.raises(ValueError, match="epsilon must be"):
        bp.agents.SharpPIPS(epsilon=-1)
