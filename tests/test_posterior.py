import subprocess
import sys
from dataclasses import replace

import arviz_stats
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bayes_pips as bp
from tests.oracles import optimal_q, random_case

SHAPE = (2, 4, 2)


def small_case(**options):
    return random_case(np.random.default_rng(0), SHAPE, **options).scaled(0.1)


def statistics(**options):
    case = small_case()
    return bp.Statistics.from_counts(case.counts, case.means, **options)


@pytest.mark.parametrize(
    ("structure", "model"), [({}, {}), ({}, {"eta": 0.1}), ({"shared": True, "successors": 2}, {"concentration": 0.3})]
)
def test_draws_match_numpy(structure, model):
    case = replace(small_case(**structure), **model)
    ours = case.posterior().sample(4000, seed=1)["posterior"]
    assert ours["transitions"].dims == (
        "chain",
        "draw",
        *["stage"] * (not case.shared),
        "state",
        "action",
        "next_state",
    )
    for name, theirs in zip(("transitions", "rewards"), case.draw(4000, np.random.default_rng(1)), strict=True):
        pvalues = stats.ks_2samp(
            ours[name].to_numpy()[0], theirs[:, 0] if case.shared else theirs, method="asymp"
        ).pvalue
        assert pvalues.min() > 1e-4 / pvalues.size


def test_draws_are_reproducible_and_arviz_reads_them():
    posterior = small_case().posterior()
    tree = posterior.sample(400, seed=3)
    assert tree["posterior"]["rewards"].equals(posterior.sample(400, seed=3)["posterior"]["rewards"])
    assert not tree["posterior"]["rewards"].equals(posterior.sample(400, seed=4)["posterior"]["rewards"])
    assert arviz_stats.ess(tree, var_names="rewards")["rewards"].min() > 200


def test_the_recommendation_is_optimal_for_the_posterior_mean():
    case = small_case()
    means = [part.mean(0) for part in case.draw(100_000, np.random.default_rng(0))]
    q = optimal_q(*means)
    chosen = np.take_along_axis(q, case.posterior().recommend()[..., None], -1)[..., 0]
    np.testing.assert_allclose(chosen, q.max(-1), atol=0.01)


def plated(problem):
    with (
        numpyro.plate("stage", problem.horizon, dim=-3),
        numpyro.plate("state", problem.states, dim=-2),
        numpyro.plate("action", problem.actions, dim=-1),
    ):
        numpyro.sample("transitions", dist.Dirichlet(jnp.ones(problem.states)))
        numpyro.sample("rewards", dist.Uniform())


def unplated(problem):
    cells = (problem.horizon, problem.states, problem.actions)
    numpyro.sample("transitions", dist.Dirichlet(jnp.ones((*cells, problem.states))))
    numpyro.sample("rewards", dist.Uniform(), sample_shape=cells)


@pytest.mark.parametrize("prior", [plated, unplated])
def test_a_hand_written_prior_is_read_like_the_built_in_one(prior):
    draws = [bp.posterior(statistics(), each, reward_std=0.5).sample(5)["posterior"] for each in (prior, None)]
    assert draws[0].equals(draws[1])


def with_sites(transitions=None, rewards=None, extra=None):
    def model(problem):
        shared = extra() if extra else 1.0
        rows = numpyro.sample("transitions", transitions or dist.Dirichlet(shared * np.ones((*SHAPE, 4))))
        numpyro.sample("rewards", rewards(rows) if rewards else dist.Uniform().expand(SHAPE))

    return model


@pytest.mark.parametrize(
    ("prior", "method"),
    [
        (with_sites(rewards=lambda rows: dist.Normal().expand(SHAPE)), "conjugate"),
        (with_sites(extra=lambda: numpyro.sample("strength", dist.Exponential())), "collapsed"),
        (with_sites(extra=lambda: numpyro.factor("penalty", -1.0) or 1.0), "nuts"),
        (with_sites(rewards=lambda rows: dist.Uniform(0, 1 + (rows[..., 0] > 0.9))), "nuts"),
        (with_sites(rewards=lambda rows: dist.Beta(2, 2).expand(SHAPE)), "nuts"),
    ],
    ids=["normal", "hierarchical", "factor", "coupled", "beta"],
)
def test_the_path_follows_the_dependencies_and_not_the_types(prior, method):
    assert bp.posterior(statistics(), prior, reward_std=0.5).method == method


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (with_sites(extra=lambda: 1 + numpyro.sample("switch", dist.Bernoulli(0.5))), "'switch' is discrete"),
        (with_sites(extra=lambda: numpyro.param("fitted", 1.0)), "'fitted' is a numpyro.param"),
        (with_sites(transitions=dist.Normal().expand((*SHAPE, 4))), "'transitions' is not a probability vector"),
        (with_sites(transitions=dist.Dirichlet(np.ones((3, 4)))), r"'transitions' has shape \(3, 4\)"),
        (lambda problem: None, "no site 'transitions'"),
        (bp.priors.paper(support=np.eye(4)[:, None].repeat(2, 1)), "rules out the transition from stage 0, state 0"),
        (bp.priors.paper(reward_range=(5, 6)), "standard errors outside"),
        (bp.priors.paper(known_rewards=np.full(SHAPE, 9.0)), "from the prior's known reward"),
    ],
)
def test_an_unusable_prior_is_refused_by_name(prior, message):
    with pytest.raises(ValueError, match=message):
        bp.posterior(statistics(), prior, reward_std=0.5)


def test_sigma_comes_from_the_squares_or_is_asked_for():
    rewards = np.random.default_rng(0).normal([0.2, 0.7], 0.3, (500, 2))
    arrays = (np.full((1, 1, 2, 1), 500), [[rewards.mean(0)]])
    given = bp.Statistics.from_counts(*arrays, reward_squares=[[(rewards**2).sum(0)]])
    assert bp.posterior(given).reward_std == pytest.approx(np.sqrt(rewards.var(0, ddof=1).mean()))
    with pytest.raises(ValueError, match="Pass reward_std"):
        bp.posterior(bp.Statistics.from_counts(*arrays))
    with pytest.raises(ValueError, match="sum of the squared rewards"):
        bp.Statistics.from_counts(*arrays, reward_squares=[[(rewards**2).mean(0)]])


def test_any_reward_range_gives_the_rescaled_posterior():
    case = small_case()
    stretched = bp.Statistics.from_counts(case.counts, 200 * case.means - 100, reward_range=(-100, 100))
    rewards = bp.posterior(stretched, reward_std=100).sample(5)["posterior"]["rewards"]
    np.testing.assert_allclose(rewards, 200 * case.posterior().sample(5)["posterior"]["rewards"] - 100, atol=1e-8)


@pytest.mark.parametrize(
    ("counts", "means", "message"),
    [
        (np.ones((2, 2, 2)), np.ones((2, 2)), "must have shape"),
        (-np.ones((1, 1, 1, 1)), [[[0]]], "negative"),
        (np.ones((1, 1, 2, 1)), [[[0, np.nan]]], "NaN or infinite at state 0, action 1"),
    ],
)
def test_bad_statistics_are_refused(counts, means, message):
    with pytest.raises(ValueError, match=message):
        bp.Statistics.from_counts(counts, means)


def test_using_the_package_changes_no_jax_setting():
    script = "import bayes_pips as bp, jax; bp.solve(bp.environments.moca()); assert not jax.config.jax_enable_x64"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
