"""The model for logs, against closed forms, dense sampling and known truths."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

import bayes_pips as bp
from bayes_pips.inference.chosen import FittedPrior
from bayes_pips.inference.pooled.fit import fit_model
from bayes_pips.inference.pooled.means import GroupMean, group_means
from bayes_pips.inference.pooled.nest import nested
from bayes_pips.inference.pooled.rows import NestedRows
from bayes_pips.inference.pooled.worlds import PooledPosterior
from benchmarks import log_coverage
from benchmarks.logs import simulate_log, with_random_actions


def statistics_of(mdp, episodes, seed=0, share=1.0):
    return bp.read_episodes(simulate_log(mdp, with_random_actions(mdp, share), episodes, seed))


def test_nested_normals_match_the_joint_normal():
    generator = np.random.default_rng(0)
    group, means, noise = np.array([0, 0, 1, 1, 1]), generator.normal(size=5), generator.random(5)
    found, evidence = group_means([np.zeros(2, int), group], GroupMean(means, 1 / noise), [0.3, 0.2])
    given_root = 0.3 * (group[:, None] == group) + np.diag(0.2 + noise)
    assert evidence - 2.5 * np.log(2 * np.pi) == pytest.approx(
        stats.multivariate_normal(cov=1 + given_root).logpdf(means)
    )
    assert found[0].precision == pytest.approx(np.linalg.inv(given_root).sum())


def rows_of(counts):
    cell, outcome = np.nonzero(counts)
    levels, group = nested([cell], len(cell))
    return NestedRows(levels, group, outcome), counts[cell, outcome].astype(float)


def test_row_evidence_is_exact_for_one_row_and_near_the_integral_otherwise():
    counts = np.array([[6, 1, 0], [2, 3, 1], [5, 0, 2]])
    rows, seen = rows_of(counts)
    assert rows.log_evidence(seen, [1e7]) == pytest.approx(
        gammaln(counts.sum(0) + 1).sum() + gammaln(3) - gammaln(23), abs=1e-3
    )
    pull = 8 * np.random.default_rng(0).dirichlet([1, 1, 1], 100_000)[:, None]
    logs = (gammaln(pull + counts) - gammaln(pull)).sum((1, 2)) - (gammaln(8 + counts.sum(1)) - gammaln(8)).sum()
    assert rows.log_evidence(seen, [8]) == pytest.approx(np.log(np.exp(logs).mean()), abs=0.1)


def test_the_dependence_score_is_standard_when_rows_are_equal():
    generator = np.random.default_rng(0)
    tables = (generator.multinomial([5, 40, 10, 20, 20, 9], generator.dirichlet(np.ones(8))) for _ in range(300))
    scores = [rows.dependence(seen) for rows, seen in map(rows_of, tables)]
    assert abs(np.mean(scores)) < 4 / 300**0.5 and 0.75 < np.std(scores) < 1.2


def test_sparse_draws_have_the_moments_of_dense_dirichlets():
    model = fit_model(statistics_of(bp.environments.random(4, 2, 2, stationary=True, concentration=0.5), 12), True)
    posterior, generator, draws = PooledPosterior(model), np.random.default_rng(0), 40_000
    outcomes = len(model.data.next_state)
    dense = np.zeros((draws, 1, outcomes))
    for (layer,) in posterior.layers:
        shapes = layer.concentration * np.repeat(dense, layer.rows // dense.shape[1], 1)
        shapes[:, layer.row, layer.outcome] += layer.count
        dense = generator.gamma(shapes) + 1e-300
        dense /= dense.sum(-1, keepdims=True)
    worth = generator.normal(size=outcomes)
    sparse = (
        next(posterior.backwards(draws, generator))[1].rows.expect(np.tile(worth, draws)[:, None]).reshape(draws, -1)
    )
    spread = (dense @ worth).std(0)
    assert (abs(sparse.mean(0) - (dense @ worth).mean(0)) < 6 * spread / draws**0.5).all()
    np.testing.assert_allclose(sparse.std(0), spread, rtol=0.03)
    assert (abs(posterior.mean[0].rows.expect(worth[:, None])[:, 0] - sparse.mean(0)) < 5 * spread / draws**0.5).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_evidence_finds_what_differs_between_stages(seed):
    staged, common = (bp.environments.random(5, 3, 4, seed, stationary=kind, reward_std=0.3) for kind in (False, True))
    for rows in (staged, common):
        for rewards in (staged, common):
            model = fit_model(statistics_of(bp.MDP(rows.transitions, rewards.rewards, reward_std=0.3), 400, seed))
            assert model.shared_stages == (rows is rewards is common)


def test_the_evidence_follows_the_concentration():
    for concentration, (least, most) in ((0.02, (0, 1)), (5, (16, 128))):
        mdp = bp.environments.random(10, 4, 8, concentration=concentration, stationary=True)
        assert least <= fit_model(statistics_of(mdp, 1000)).concentrations[-1] <= most


@pytest.mark.parametrize(
    ("shape", "noise", "words"),
    [
        ((1, 1, 1, 4), 0, "the next state, without noise"),
        ((1, 4, 2, 1), 0, "the state and action, without noise"),
        ((1, 4, 2, 4), 0, "the transition, without noise"),
        ((1, 4, 2, 1), 0.2, "the state and action, with noise of about 0.2"),
        ((1, 1, 1, 4), 0.2, "and next state, with noise of about 0.2"),
    ],
)
def test_the_kind_of_reward_is_found(shape, noise, words):
    rewards = np.broadcast_to(np.random.default_rng(0).normal(size=shape), (1, 4, 2, 4))
    mdp = bp.MDP(
        bp.environments.random(4, 2, 5, stationary=True, concentration=3).transitions, rewards, reward_std=noise
    )
    model = fit_model(statistics_of(mdp, 2000))
    assert words.replace("0.2", "") in model.description[2] and model.shared_stages
    assert model.data.scale * model.layout.noise[1] ** 0.5 == pytest.approx(noise, abs=0.02)
    np.testing.assert_allclose(PooledPosterior(model).mean[0].rewards[0], mdp.rewards[0], atol=0.12)


def test_one_rewarding_cell_is_not_pulled_down_to_the_rest():
    generator, arms = np.random.default_rng(0), np.repeat(np.arange(400), 10)
    log = {"state": 0 * arms, "action": arms, "reward": generator.normal(1.0 * (arms == 7), 0.3)}
    mean = PooledPosterior(fit_model(bp.read_episodes(log, horizon=1))).mean[0].rewards[0, 0]
    assert mean[7] > 0.75 * log["reward"][arms == 7].mean()


def test_the_chosen_prior_counts_the_log_once():
    for mdp in (bp.environments.random(4, 2, 3, stationary=True), bp.environments.random(4, 2, 3)):
        statistics = statistics_of(mdp, 600)
        chosen, pooled = bp.choose_model(statistics), PooledPosterior(fit_model(statistics))
        counts = (
            statistics.transition_counts.sum(0, keepdims=True) if chosen.shared_stages else statistics.transition_counts
        )
        rows = (chosen.prior.concentration + counts)[-1].reshape(8, 4)
        np.testing.assert_allclose(rows / rows.sum(1, keepdims=True), pooled.mean[-1].rows.expect(np.eye(4)), atol=0.03)
        assert chosen.prior.concentration.min() > 0 and chosen.prior.concentration.sum(-1).max() < 20
        assert chosen.prior.reward_scale.min() > 0.1 and chosen.reward_std == pytest.approx(1, abs=0.15)


def test_the_chosen_model_is_conjugate_and_is_data():
    mdp = log_coverage.trial(0)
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
