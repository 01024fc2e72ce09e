"""Draws that ArviZ takes whole."""

import arviz_plots as azp
import arviz_stats as azs
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats
from scipy.special import betaln

import bayes_pips as bp

SHAPE, STD = (2, 2, 2), 0.4


def observed(generator, draw):
    """Statistics with an unvisited cell, and each cell's single rewards."""
    counts = generator.integers(4, 15, (*SHAPE, 2))
    counts[0, 1] = 0
    rewards = {cell: draw(counts[cell].sum()) for cell in np.ndindex(SHAPE) if counts[cell].any()}
    means, squares = np.zeros((2, *SHAPE))
    for cell, own in rewards.items():
        means[cell], squares[cell] = own.mean(), (own**2).sum()
    return bp.Statistics.from_counts(counts, means, reward_squares=squares), rewards


def gaussian_evidence(rewards):
    """Of one cell, under a uniform mean."""
    mean, spread = rewards.mean(), STD / len(rewards) ** 0.5
    inside = stats.norm.cdf(1, mean, spread) - stats.norm.cdf(0, mean, spread)
    return stats.norm.logpdf(rewards, mean, STD).sum() + np.log(np.sqrt(2 * np.pi) * spread * inside)


def bernoulli_evidence(rewards):
    return betaln(1 + rewards.sum(), 1 + len(rewards) - rewards.sum())


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_loo_agrees_with_exact_leave_one_out(likelihood):
    generator = np.random.default_rng(0)
    # Skewed rewards show that only their two sums matter.
    draw, evidence = {
        "gaussian": (lambda size: 0.1 + generator.exponential(STD, size), gaussian_evidence),
        "bernoulli": (lambda size: 1.0 * (generator.random(size) < 0.4), bernoulli_evidence),
    }[likelihood]
    statistics, rewards = observed(generator, draw)
    counts = statistics.transition_counts
    exact = sum(n * np.log(n / (row.sum() + 1)) for row in counts.reshape(-1, 2) for n in row if n)
    exact += sum(evidence(own) - evidence(np.delete(own, i)) for own in rewards.values() for i in range(len(own)))
    posterior = bp.posterior(statistics, reward_std=STD, likelihood=likelihood)
    draws = posterior.sample(4000, log_densities=True)
    found = azs.loo(draws)
    assert found.n_data_points == 2 * counts.sum() and found.elpd == pytest.approx(exact, abs=0.4) and found.p > 7
    whole = posterior.sample_with_densities(4000, 0)[1]["likelihood"]
    assert np.allclose(draws["log_likelihood"]["steps"].sum("observation"), whole)


def test_loo_takes_observations_that_the_prior_knows():
    statistics = bp.Statistics.from_counts([[[[30], [20]]]], [[[0.6, 0.5]]], reward_squares=[[[15, 9]]])
    draws = bp.posterior(statistics, reward_std=STD).sample(1000, log_densities=True)
    found, known = azs.loo(draws, pointwise=True), draws["log_likelihood"]["observed_kind"] == "transition"
    assert known.sum() == 50 and abs(found.elpd_i[known.to_numpy()]).max() < 1e-8 and found.pareto_k.max() < 0.7


def one_mean(problem):
    level = numpyro.sample("level", dist.Uniform(0, 1))
    numpyro.sample("transitions", dist.Dirichlet(np.ones((2, 2, 2))).to_event(2))
    numpyro.deterministic("rewards", level * np.ones((2, 2)))


@pytest.fixture(scope="module")
def trees():
    generator = np.random.default_rng(1)
    statistics = observed(generator, lambda size: generator.normal(0.5, STD, size))[0]
    priors = {"flat": None, "one mean": one_mean}
    return {
        name: bp.posterior(statistics, prior, reward_std=STD).sample(400, full=True) for name, prior in priors.items()
    }


def test_compare_prefers_the_simpler_true_model(trees):
    assert azs.compare(trees).index.tolist() == ["one mean", "flat"]


@pytest.mark.parametrize("name", ["flat", "one mean"])
def test_arviz_summarises_and_plots(trees, name):
    draws = trees[name]
    assert len(azs.summary(draws, var_names="rewards")) == draws["posterior"]["rewards"][0, 0].size
    azp.plot_energy(draws, backend="matplotlib")
    azp.plot_prior_posterior(draws, var_names=["rewards"], backend="matplotlib")
    azp.plot_ppc_dist(draws, backend="matplotlib")
    assert len(plt.get_fignums()) >= 3
    plt.close("all")


def test_shared_sites_come_once_and_nuts_reports_its_steps(trees):
    draws = trees["one mean"]
    for group in ("prior", "posterior"):
        assert draws[group]["transitions"].dims == ("chain", "draw", "state", "action", "next_state")
        assert draws[group]["rewards"].dims == ("chain", "draw", "state", "action")
    assert "stage" in trees["flat"]["posterior"]["rewards"].dims
    steps = draws["sample_stats"]
    # The kinetic energy of one coordinate has a mean of 1/2, and a standard deviation of 0.71.
    assert (steps["energy"] + steps["lp"]).mean() == pytest.approx(0.5, abs=4 * 0.71 / 20) and not steps[
        "diverging"
    ].any()


def test_draws_are_saved_whole(trees, tmp_path):
    bp.save(trees["one mean"], path := tmp_path / "draws.nc")
    xr.testing.assert_identical(bp.load(path), trees["one mean"])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged|not a whole"):
        bp.load(path)
