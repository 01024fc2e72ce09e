"""The model for logs, against its NumPyro statement, shuffling, dense sampling and known truths."""

import itertools

import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from scipy.special import xlogy

import bayes_pips as bp
from bayes_pips.inference.chosen import FittedPrior
from bayes_pips.inference.pooled.dependence import dependence
from bayes_pips.inference.pooled.hierarchy import ACTION, SHARED, STAGE, STATE, Hierarchy
from bayes_pips.inference.pooled.model import LogModel
from bayes_pips.inference.pooled.posterior import PooledPosterior
from bayes_pips.inference.pooled.rows import RowPosterior, dirichlet
from bayes_pips.inference.pooled.steps import dealt, steps_of
from bayes_pips.mdp.planning import NestedRows, Structure, expect, push
from benchmarks import log_families
from benchmarks.logs import simulate_log, with_random_actions


def statistics_of(mdp, episodes, seed=0, share=1.0):
    return bp.read_episodes(simulate_log(mdp, with_random_actions(mdp, share), episodes, seed))


def model_of(statistics, shared_stages=None):
    return LogModel(statistics, steps_of(statistics, None), shared_stages, None)


def posterior_of(statistics, shared_stages=None):
    model = model_of(statistics, shared_stages)
    return PooledPosterior(model, np.zeros(len(model.steps.count), int), np.random.default_rng(0))


def one_step(action, reward, **options):
    return bp.read_episodes({"state": 0 * np.asarray(action), "action": action, "reward": reward}, horizon=1, **options)


def test_the_sampler_gives_the_posterior_of_the_numpyro_model():
    successes, failures = np.array([[6, 3, 0], [2, 0, 0]]), np.array([[1, 3, 0], [5, 1, 4]])
    rows = [
        (*cell, reward)
        for reward, own in enumerate((failures, successes))
        for cell in np.ndindex(2, 3)
        for _ in range(own[cell])
    ]
    statistics = bp.read_episodes(dict(zip("sar", np.transpose(rows), strict=True)), horizon=1)
    with jax.enable_x64(True):
        sites = ["reward_going_on_by_action", "rewards"]
        prior = Predictive(model_of(statistics), num_samples=50_000, parallel=True, return_sites=sites)
        chances, rewards = map(
            np.asarray, map(jax.jit(lambda key: prior(key, statistics.problem))(jax.random.key(0)).get, sites)
        )
    weights = np.exp(xlogy(np.stack([failures, successes], -1), chances).sum((1, 2, 3, 4)))
    weights, rewards = weights / weights.sum(), rewards.reshape(-1, 6)
    batches = posterior_of(statistics).batches(np.random.default_rng(1))
    draws = np.concatenate([batch.rewards for batch in itertools.islice(batches, 20)]).reshape(-1, 6)
    spread, error = draws.std(0), np.sqrt(weights @ weights + 1 / 500)
    assert (abs(draws.mean(0) - weights @ rewards) < 4 * error * spread).all() and error < 0.07
    np.testing.assert_allclose(spread, np.sqrt(weights @ (rewards - weights @ rewards) ** 2), rtol=3 * error)
    assert draws[:, 2].var() == pytest.approx(1 / 12, rel=0.06)


@pytest.mark.parametrize("response", [[0, 0, 1, 2, 2, 1], [0.5, -2.0, 7.0, 1.0, 1.0, 0.0]])
def test_dependence_has_its_moments_over_all_shuffles(response):
    stratum, predictor, ones = np.zeros(6, int), np.array([0, 0, 0, 1, 1, 2]), np.ones(6)
    found = [dependence(stratum, predictor, np.array(order), ones) for order in itertools.permutations(response)]
    excess = np.array([own.excess for own in found])
    assert excess.mean() == pytest.approx(0, abs=1e-12) and excess.var() == pytest.approx(found[0].variance)
    counted = dependence(stratum, predictor, np.array(response), np.arange(1.0, 7))
    expanded = dependence(*(np.repeat(part, np.arange(1, 7)) for part in (stratum, predictor, response, ones)))
    np.testing.assert_allclose(counted, expanded)


def densely(rows, shape):
    if not isinstance(rows, NestedRows):
        return np.broadcast_to(rows, shape)
    own = rows.layout.by_next_state(rows.own, shape[-1])
    return own + rows.inherited[..., None] * densely(rows.parent, shape)


@pytest.mark.parametrize("tree", [SHARED, (STATE, STAGE, ACTION)])
def test_nested_rows_have_the_moments_of_dense_ones(tree):
    generator, shape, draws = np.random.default_rng(0), (2, 4, 2, 4), 1500
    cells = tuple(generator.integers(size, size=25) for size in shape[:3])
    hierarchy = Hierarchy(tree, shape[:3], np.ones(4, bool), cells, generator.integers(3, size=25))
    counts, worth = 1.0 * np.bincount(hierarchy.entry), generator.normal(size=4)
    posterior = RowPosterior(hierarchy, counts, generator)
    dense, mean = posterior.draw(np.arange(8 * draws), generator) @ worth, posterior.means(counts[:, None])[0].rows
    posterior.dense = False
    nested = np.array([densely(posterior.draw(np.array([at]), generator), mean.shape) @ worth for at in range(draws)])
    assert (abs(nested.mean(0) - dense.mean(0)) < 4.5 * dense.std(0) / draws**0.5).all()
    np.testing.assert_allclose(nested.std(0), dense.std(0), rtol=0.12)
    assert (abs(mean @ worth - dense.mean(0)) < 0.5 * dense.std(0)).all()
    rows = posterior.means(counts[:, None])[0].rows
    np.testing.assert_allclose(densely(rows, mean.shape), mean)
    with jax.enable_x64(True):
        structure, visits = Structure(np.ones(4), np.ones(shape[:3], bool)), generator.random(shape[1:3])
        ahead, arrived = jax.jit(
            lambda: (expect(structure, rows, 1, jax.numpy.array(worth)), push(structure, rows, 1, visits))
        )()
    np.testing.assert_allclose(ahead, mean[-1] @ worth)
    np.testing.assert_allclose(arrived, np.einsum("sa,san", visits, mean[-1]))


def test_the_evidence_finds_what_differs_between_stages():
    shared = []
    for seed in range(3):
        staged, common = (
            bp.environments.random(5, 3, 4, seed, stationary=kind, reward_std=0.3) for kind in (False, True)
        )
        for rows, rewards in itertools.product((staged, common), repeat=2):
            parts = model_of(statistics_of(bp.MDP(rows.transitions, rewards.rewards, reward_std=0.3), 2000, seed)).parts
            for part, source in ((parts["transitions"], rows), (parts["reward_going_on"], rewards)):
                assert (part.log_odds > 10) == (source is staged)
                shared += [part.hierarchy.tree == SHARED] * (source is common)
    assert sum(shared) >= 9


def test_dirichlet_draws_have_their_moments_however_small_the_concentration():
    for concentration in ([1e-4, 3e-4, 0], [0.5, 2, 7]):
        draws = dirichlet(np.tile(concentration, (20_000, 1)), np.random.default_rng(0))
        mean = np.divide(concentration, sum(concentration))
        np.testing.assert_allclose(draws.mean(0), mean, atol=4 * 0.5 / 20_000**0.5)
        np.testing.assert_allclose(draws.var(0), mean * (1 - mean) / (sum(concentration) + 1), rtol=0.08)


def test_stages_are_not_shared_for_lack_of_evidence():
    assert not model_of(statistics_of(bp.environments.random(5, 3, 4, stationary=True), 10)).shared_stages


def test_the_posterior_follows_the_concentration():
    for concentration, (least, most) in ((0.02, (0, 1)), (5, (16, 256))):
        mdp = bp.environments.random(10, 4, 8, concentration=concentration, stationary=True)
        states = posterior_of(statistics_of(mdp, 1000), True).parts["transitions"].states
        assert least <= np.median(states[-1].concentration) <= most


REWARDS = {
    "rare": lambda generator, size: 1.0 * (generator.random(size) < 0.01),
    "mostly_zero": lambda generator, size: (generator.random(size) < 0.1) * generator.exponential(50, size),
    "gains_and_losses": lambda generator, size: (generator.random(size) < 0.2) * generator.normal(5, 30, size),
    "skewed": lambda generator, size: generator.lognormal(0, 1, size),
    "normal": lambda generator, size: generator.normal(-20, 3, size),
}


@pytest.mark.parametrize("kind", REWARDS)
def test_a_mean_reward_has_its_standard_error_and_keeps_its_bounds(kind):
    rewards = REWARDS[kind](np.random.default_rng(0), 4000)
    batches = posterior_of(one_step([0] * 4000, rewards)).batches(np.random.default_rng(0))
    draws = np.concatenate([batch.rewards for batch in itertools.islice(batches, 8)]).ravel()
    stderr = rewards.std() / 4000**0.5
    assert abs(draws.mean() - rewards.mean()) < 0.35 * stderr and 0.93 < draws.std() / stderr < 1.15
    assert rewards.min() <= draws.min() and draws.max() <= rewards.max()


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_reward_that_goes_with_its_next_state_errs_with_the_row(noise):
    mdp = log_families.health(0)
    log = simulate_log(mdp, np.full((4, 2), 0.5), 3000, 0)
    log["reward"] += np.random.default_rng(0).normal(0, noise, len(log))
    posterior, values = posterior_of(bp.read_episodes(log), True), np.array([3.0, 3, 0, 0])
    (_, _, goes_on, rows), rewards = next(posterior.batches(np.random.default_rng(0)))
    stderr = (log["reward"] + values[log["next_state"]]).groupby([log["state"], log["action"]]).sem().to_numpy()
    assert ("reward_going_on" in posterior.model.parts) == bool(noise)
    assert ((rewards + goes_on * (rows @ values)).std(0).ravel() / stderr).mean() == pytest.approx(1, abs=0.1)


def test_rewards_without_noise_are_known_from_one_visit():
    means, arms = np.random.default_rng(0).random(20), np.repeat(np.arange(20), [1] + [300] * 19)
    estimate = posterior_of(one_step(arms, means[arms])).estimates()[0].reward_going_on
    np.testing.assert_allclose(estimate.mean[0, 0], means, atol=2e-3)
    assert estimate.variance.max() < 0.01**2


def test_one_rewarding_cell_is_not_pulled_down_to_the_rest():
    arms = np.repeat(np.arange(400), 10)
    rewards = np.random.default_rng(0).normal(1.0 * (arms == 7), 0.3)
    mean = posterior_of(one_step(arms, rewards)).estimates()[0].parameters.rewards[0, 0]
    assert mean[7] > 0.75 * rewards[arms == 7].mean() and np.delete(mean, 7).std() < 0.02


def test_blocks_hold_whole_episodes_and_sums_stand_in_for_steps():
    statistics = statistics_of(log_families.trial(0), 500)
    steps, block = dealt(steps_of(statistics, None), np.array([0.5, 0.3, 0.2]), np.random.default_rng(0))
    assert steps.count.sum() == 1000 and len(steps.count) < 200 and (block[::2] == block[1::2]).all()
    assert np.bincount(block, steps.count) / 2 == pytest.approx([250, 150, 100], abs=45)
    sums = bp.Statistics.from_counts(
        statistics.transition_counts, statistics.reward_means, reward_squares=statistics.reward_squares
    )
    stand_ins = steps_of(sums, None)
    assert set(stand_ins.reward) == {0, 1} and stand_ins.count @ stand_ins.reward == pytest.approx(
        steps.count @ steps.reward
    )


def test_the_chosen_prior_counts_the_log_once():
    for mdp in (bp.environments.random(4, 2, 3, stationary=True), bp.environments.random(4, 2, 3)):
        statistics = statistics_of(mdp, 600)
        chosen, pooled = bp.choose_model(statistics), posterior_of(statistics).estimates()[0]
        counts = statistics.transition_counts
        rows = (chosen.prior.concentration + (counts.sum(0) if chosen.shared_stages else counts))[-1]
        np.testing.assert_allclose(rows / rows.sum(-1, keepdims=True), pooled.moves[-1], atol=0.03)
        assert chosen.prior.concentration.min() > 0 and chosen.prior.concentration.sum(-1).max() < 20
        assert chosen.prior.reward_scale.min() > 0.1 and chosen.reward_std == pytest.approx(1, abs=0.15)


def test_the_chosen_model_leaves_room_for_what_the_log_lacks():
    arms = np.repeat([0, 1], 40)
    chosen = bp.choose_model(one_step(arms, np.where(arms, 0.0, 0.01)))
    assert chosen.reward_std / 40**0.5 > 0.015 and chosen.prior.reward_scale.min() > 0.015
    chosen = bp.choose_model(one_step(arms, np.where(arms, 20.0, 50.0), actions=3))
    assert chosen.problem.reward_range == (0, 100) and chosen.prior.reward_scale[0, 0, 2] > 100


def test_the_chosen_model_is_conjugate_and_is_data():
    mdp = log_families.trial(0)
    log = simulate_log(mdp, with_random_actions(mdp, 1.0), 3000, 0)
    statistics = bp.read_episodes(log.drop(columns="next_state"))
    chosen = bp.choose_model(statistics)
    assert chosen.likelihood == "bernoulli" and not chosen.shared_stages
    np.testing.assert_equal(vars(FittedPrior(**chosen.prior.arrays())), vars(chosen.prior))
    posterior = chosen.posterior(statistics)
    assert posterior.method == "conjugate"
    np.testing.assert_array_equal(posterior.recommend()[1, 1:], statistics.reward_means[1, 1:].argmax(-1))
    with pytest.raises(ValueError, match="other labels"):
        chosen.posterior(bp.read_episodes(log))
