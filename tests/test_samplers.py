"""The samplers against SciPy. Each Kolmogorov–Smirnov check would fail by chance once in 10,000 seeds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from bayes_pips.inference.distributions import SparseDirichlet
from bayes_pips.inference.samplers import gamma_rows, random_key, seeded
from bayes_pips.inference.unit_normal import UnitNormal

DRAWS = 50_000
PRECISIONS = pytest.mark.parametrize("precision", [jnp.float32, jnp.float64])
gammas = jax.jit(gamma_rows, static_argnums=2, static_argnames="fractional")
normals = jax.jit(UnitNormal.sample, static_argnums=2)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def unit_normal(mean, std, dtype=jnp.float64, size=DRAWS):
    return UnitNormal.around(jnp.full(size, mean, dtype), jnp.full(size, std**-2.0, dtype))


def scipy_normal(mean, std):
    return stats.truncnorm(-mean / std, (1 - mean) / std, mean, std)


NORMALS = [(-1, 0.1), (-4, 0.1), (1.1, 0.005), (0.3, 0.2), (-0.15, 0.1), (-0.21, 0.1), (0.9, 5), (-30, 4), (0.5, 1e-3)]


@PRECISIONS
@pytest.mark.parametrize(("mean", "std"), NORMALS)
def test_truncated_normal_matches_scipy(mean, std, precision):
    draws = np.asarray(normals(unit_normal(mean, std, precision), random_key(seeded(0)), precision), float)
    assert stats.kstest(draws, scipy_normal(mean, std).cdf).pvalue > 1e-4


@PRECISIONS
@pytest.mark.parametrize("std", [1e6, np.inf])
def test_a_flat_normal_is_uniform(std, precision):
    draws = np.asarray(normals(unit_normal(0.5, std, precision), random_key(seeded(1)), precision))
    assert len(np.unique(draws)) > 0.99 * DRAWS
    assert stats.kstest(draws, "uniform").pvalue > 1e-4


@pytest.mark.parametrize(("mean", "std"), NORMALS)
def test_normal_density_and_means_match_scipy(mean, std):
    ours, theirs = unit_normal(mean, std, size=1), scipy_normal(mean, std)
    points = theirs.ppf([0.01, 0.5, 0.99])
    np.testing.assert_allclose(ours.log_prob(points), theirs.logpdf(points), atol=1e-6)
    assert abs(ours.mean()[0] - theirs.mean()) < 1e-5 * theirs.std()
    assert abs(ours.rough_moments()[0][0] - theirs.mean()) < 0.45 * theirs.std()


def test_a_tilted_uniform_is_a_truncated_exponential():
    tilted = unit_normal(0.0, np.inf).tilted(jnp.full(DRAWS, 7.0))
    draws = 1 - np.asarray(normals(tilted, random_key(seeded(2)), jnp.float32))
    assert stats.kstest(draws, stats.truncexpon(7, scale=1 / 7).cdf).pvalue > 1e-4


@PRECISIONS
@pytest.mark.parametrize("shape", [1, 1.001, 1.5, 2, 9, 400, 1e7])
def test_gamma_matches_scipy(shape, precision):
    draws = gammas(random_key(seeded(3)), jnp.full((DRAWS, 1), shape, precision), precision, fractional=False)
    assert stats.kstest(np.asarray(draws[:, 0], float), stats.gamma(shape).cdf).pvalue > 1e-4


@PRECISIONS
@pytest.mark.parametrize("row", [(1e-3, 1e-3, 0), (0.3, 0, 2.5), (1e-3, 3e-3, 0)])
def test_small_concentrations_give_valid_dirichlet_rows(row, precision):
    draws = gammas(random_key(seeded(4)), jnp.tile(jnp.array(row, precision), (DRAWS, 1)), precision, fractional=True)
    rows = np.asarray(draws / draws.sum(-1, keepdims=True), float)
    assert np.isfinite(rows).all() and not rows[:, np.equal(row, 0)].any()
    for cut in (1e-4, 0.1, 0.9):
        expected = stats.beta(row[0], sum(row[1:])).cdf(cut)
        assert abs((rows[:, 0] < cut).mean() - expected) < 4 * np.sqrt(expected * (1 - expected) / DRAWS) + 1e-5


def test_a_nan_shape_ends_in_nan():
    assert np.isnan(gammas(random_key(seeded(0)), jnp.full((40, 1), np.nan), jnp.float32, fractional=False)).all()


def test_sparse_dirichlet_density():
    assert SparseDirichlet(np.ones(3)).log_prob(np.array([0, 0.5, 0.5])) == pytest.approx(np.log(2))
    assert SparseDirichlet(np.full(8, 1e7)).log_prob(np.full(8, 1 / 8)) == pytest.approx(65.58, abs=0.01)
    sparse = SparseDirichlet(np.array([2.0, 0, 3]))
    assert sparse.log_prob(np.array([0.3, 0, 0.7])) == pytest.approx(stats.beta(2, 3).logpdf(0.3))
    assert sparse.log_prob(np.array([0.3, 0.1, 0.6])) == -np.inf
