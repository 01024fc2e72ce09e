"""A forbidden action, marked by −inf or by a huge penalty, changes nothing else."""

import jax
import numpy as np
import pandas as pd
import pytest

import bayes_pips as bp
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.precision import in_float64
from tests.stored import log_of

ROWS, AVAILABLE = np.full((2, 3, 2), 0.5), np.array([[True, True, False], [True, True, True]])


def marked(penalty, **options):
    return bp.MDP(ROWS, [[0.5, 0.6, penalty], [0.1, 0.5, 0.3]], horizon=3, reward_std=0.3, **options)


CLEAN = marked(0.0, available=AVAILABLE)


def posterior_after(mdp, visits):
    counts = np.broadcast_to(visits * ROWS * mdp.available[..., None], (3, 2, 3, 2))
    return bp.posterior(bp.Statistics.from_counts(counts, mdp.rewards, problem=mdp.problem), reward_std=0.3)


@pytest.mark.parametrize("penalty", [-np.inf, -1e9, -1e30])
def test_planning_is_unchanged(penalty):
    solution = bp.solve(mdp := marked(penalty))
    assert (solution.policy == 1).all() and not len(solution.ties) and solution.tolerance < 1e-10
    assert solution.value == pytest.approx(0.6 + 2 * 0.55, abs=1e-12) == bp.evaluate(mdp, solution.policy)
    continuing = bp.solve_average_reward(mdp)
    assert continuing.gain == pytest.approx(0.55, abs=1e-12) and (continuing.policy == 1).all()


def test_real_ties_are_still_found_whatever_their_size():
    transitions = np.zeros((3, 2, 3))
    transitions[0, [0, 1], [1, 2]] = transitions[1:, :, 0] = 1
    for scale in (1e-9, 1, 1e9):
        mdp = bp.MDP(transitions, scale * np.array([[0.1, 0.3], [0.2, -1e9], [0.0, -1e9]]), horizon=2)
        assert bp.solve(mdp).ties.tolist() == [[0, 0]]


def test_minus_infinity_makes_an_action_unavailable():
    np.testing.assert_array_equal(marked(-np.inf).available, CLEAN.available)
    zeros = ROWS * AVAILABLE[..., None]
    assert bp.MDP(zeros, np.where(AVAILABLE, 1, -np.inf), horizon=3).reward_range == (0, 1)
    table = pd.DataFrame({"s": 0, "a": [0, 1], "sp": 0, "p": 1, "r": ["-1", "-Inf"]})
    assert bp.read_mdp(table, horizon=1).available.ravel().tolist() == [True, False]
    with pytest.raises(ValueError, match="state 0, action 2.*sum to 0.*available="):
        bp.MDP(zeros, np.ones((2, 3)), horizon=3)


def test_the_error_probability_and_the_optimal_rate_are_unchanged():
    found, clean = (
        bp.error_probability(posterior_after(mdp, 10_000), np.ones((3, 2), int)) for mdp in (marked(-1e9), CLEAN)
    )
    assert found.reliable and abs(found.log_prob - clean.log_prob) < 4 * np.hypot(found.stderr, clean.stderr)
    assert bp.lower_bound(marked(-1e9)).gamma == pytest.approx(bp.lower_bound(CLEAN).gamma, rel=0.003)


@in_float64
def test_an_agents_draws_keep_their_digits():
    keys = jax.random.split(random_key(seeded(0)), 2000)
    knowledge = jax.device_put(posterior_after(marked(-1e9), 900).knowledge)
    rewards = np.asarray(jax.jit(jax.vmap(knowledge.draw))(keys).rewards)[:, 0, 0, 1]
    assert rewards.mean() == pytest.approx(0.6, abs=4 * 0.01 / 2000**0.5)
    assert rewards.std() == pytest.approx(0.01, rel=4 / 4000**0.5)


def test_a_penalty_that_would_round_the_other_rewards_is_refused():
    with pytest.raises(ValueError, match="rounding would hide.*-inf"):
        bp.simulate(marked(-1e30), bp.agents.PSRL(), episodes=1, seeds=1)
    with pytest.raises(ValueError, match="count as rounding"):
        bp.analyze(bp.read_episodes(log_of(marked(-1e9), 60)))
    costs = {"state": [0] * 30, "action": [0, 1, 2] * 10, "reward": [-1, 0, -1e9] * 10}
    with pytest.raises(ValueError, match="count as rounding"):
        bp.analyze(bp.read_episodes(costs, horizon=1))


def test_a_penalty_does_not_hide_a_wrong_known_reward():
    prior = bp.priors.paper(known_rewards=marked(-1e9).rewards + [0.1, 0, 0])
    with pytest.raises(ValueError, match="which the prior rules out"):
        bp.simulate(marked(-1e9), bp.agents.PSRL(prior=prior), episodes=1, seeds=1)
