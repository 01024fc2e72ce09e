"""The likelihoods, the sampled paths and the gallery, against closed forms and quadrature."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

import bayes_pips as bp

GALLERY = sorted((Path(__file__).parent.parent / "models").glob("*.py"))
VISITS, WINS = np.array([60, 50]), np.array([39, 24])


def bandit(factor=1):
    """Two arms with rewards of 0 or 1."""
    visits, wins = factor * VISITS, factor * WINS
    return bp.Statistics.from_counts(visits.reshape(1, 1, 2, 1), [[wins / visits]], reward_squares=[[wins]])


def second_arm_leads(first, second):
    """log Pr(X₂ > X₁), for SciPy distributions on [0, 1]."""
    grid = np.linspace(0, 1, 20_001)[1:-1]
    return special.logsumexp(first.logpdf(grid) + second.logsf(grid)) - np.log(20_000)


def assert_close(found, expected):
    assert found.reliable and abs(found.log_prob - expected) < 4 * found.stderr < 2


def unit_normals(means, stds):
    return [stats.truncnorm(-m / s, (1 - m) / s, m, s) for m, s in zip(means, stds, strict=True)]


def test_bernoulli_rewards_have_beta_posteriors():
    posterior, weight = bp.posterior(bandit(40), bp.priors.jeffreys(), likelihood="bernoulli", eta=0.5), 0.5
    arms = [stats.beta(weight + 20 * wins, weight + 20 * (n - wins)) for wins, n in zip(WINS, VISITS, strict=True)]
    assert stats.kstest(posterior.sample(2000).posterior["rewards"][0, :, 0, 0, 1], arms[1].cdf).pvalue > 1e-4
    assert_close(bp.error_probability(posterior, [[0]]), second_arm_leads(*arms))
    evidence = special.betaln(weight + 40 * WINS, weight + 40 * (VISITS - WINS)) - special.betaln(weight, weight)
    assert posterior.log_evidence().value == pytest.approx(evidence.sum())
    flat = bp.posterior(bandit(), likelihood="bernoulli").log_evidence()
    assert flat.value == pytest.approx(special.betaln(1 + WINS, 1 + VISITS - WINS).sum())


def test_the_bernoulli_rate_is_the_chernoff_information():
    mdp = bp.MDP.from_outcomes(
        [0] * 4,
        [0, 0, 1, 1],
        [0] * 4,
        [0.7, 0.3, 0.3, 0.7],
        [1, 0, 1, 0],
        state_labels=[0],
        action_labels="ab",
        horizon=1,
    )
    expected = 0.7 * np.log(1.4) + 0.3 * np.log(0.6)
    assert bp.lower_bound(mdp, likelihood="bernoulli").gamma == pytest.approx(expected, rel=1e-3)
    with pytest.raises(ValueError, match="every reward to be an end"):
        bp.lower_bound(bp.environments.moca(), likelihood="bernoulli")
    with pytest.raises(ValueError, match="to be 0 or 2"):
        bp.posterior(replace(bandit(), problem=replace(bandit().problem, reward_range=(0, 2))), likelihood="bernoulli")


def test_a_centred_prior_counts_as_visits_to_the_guess():
    guess = bp.MDP(np.ones((1, 2, 1)), [[0.2, 0.9]], reward_std=0.5)
    posterior = bp.posterior(bandit(), bp.priors.centred(guess, 10), reward_std=0.5)
    arms = unit_normals((WINS + 10 * np.array([0.2, 0.9])) / (VISITS + 10), 0.5 / np.sqrt(VISITS + 10))
    assert_close(bp.error_probability(posterior, [[0]]), second_arm_leads(*arms))

    def density(mean, arm):
        squares = WINS[arm] * (1 - mean) ** 2 + (VISITS[arm] - WINS[arm]) * mean**2
        prior = unit_normals([0.2, 0.9], [0.5 / np.sqrt(10)] * 2)[arm].pdf(mean)
        return prior * np.exp(-2 * squares) * (np.pi / 2) ** (-VISITS[arm] / 2)

    evidence = sum(np.log(integrate.quad(density, 0, 1, (arm,), epsabs=0)[0]) for arm in (0, 1))
    assert posterior.log_evidence().value == pytest.approx(evidence, abs=1e-5)


def test_sparse_rows_and_their_evidence():
    counts = np.broadcast_to([5, 0, 2], (1, 3, 1, 3))
    statistics = bp.Statistics.from_counts(counts, np.zeros((1, 3, 1)))
    posterior = bp.posterior(statistics, bp.priors.sparse(known_rewards=np.zeros((1, 3, 1, 3))))
    orderings = special.comb(7, 2)
    expected = 3 * (stats.dirichlet_multinomial.logpmf([5, 0, 2], [1 / 3] * 3, 7) - np.log(orderings))
    assert posterior.log_evidence().value == pytest.approx(expected) and not posterior.log_evidence().covers_rewards


def test_the_numpyro_model_has_the_scaled_likelihood():
    values = {"transitions": np.ones((1, 1, 2, 1)), "rewards": np.array([[[0.6, 0.3]]])}
    joint = log_density(bp.posterior(bandit(), likelihood="bernoulli", eta=0.1).model, (), {}, values)[0]
    assert joint == pytest.approx(0.1 * (WINS @ np.log([0.6, 0.3]) + (VISITS - WINS) @ np.log([0.4, 0.7])), rel=1e-5)


def test_the_general_path_reaches_a_deep_probability():
    posterior = bp.posterior(bandit(30), reward_std=0.5, method="nuts")
    found = bp.error_probability(posterior, [[0]])
    assert posterior.method == "nuts" and found.method == "tempering"
    assert_close(found, second_arm_leads(*unit_normals(WINS / VISITS, 0.5 / np.sqrt(30 * VISITS))))


@pytest.mark.parametrize("eta", [1, 0.1])
def test_nuts_matches_the_closed_form(eta):
    posterior = bp.posterior(bandit(), reward_std=0.5, eta=eta, method="nuts")
    arms = unit_normals(WINS / VISITS, 0.5 / np.sqrt(eta * VISITS))
    draws = posterior.sample(400).posterior["rewards"][:, :, 0, 0]
    assert draws.sizes["chain"] == 4 and stats.kstest(draws[..., 0].to_numpy().ravel(), arms[0].cdf).pvalue > 1e-4
    wrong = bp.sample_alternatives(posterior, [[0]], 300).posterior
    assert (wrong["rewards"].diff("action") > 0).all()
    assert abs(wrong.attrs["log_prob"] - second_arm_leads(*arms)) < 4 * wrong.attrs["stderr"]
    evidence, exact = posterior.log_evidence(), bp.posterior(bandit(), reward_std=0.5).log_evidence()
    assert exact.exact and not evidence.exact and abs(evidence.value - exact.value) < 5 * evidence.stderr


def test_unknown_variance_matches_quadrature():
    posterior = bp.posterior(bandit(8), likelihood="unknown_variance")
    visits, means = 8 * VISITS, WINS / VISITS
    sigmas = np.linspace(0.4, 0.6, 81)
    within = (visits * means * (1 - means)).sum()
    weights = (
        stats.lognorm.logpdf(sigmas, 2, scale=0.25) - (visits.sum() - 2) * np.log(sigmas) - within / (2 * sigmas**2)
    )
    weights -= special.logsumexp(weights)
    given = stats.norm.logsf(np.ptp(means) / (sigmas * np.sqrt((1 / visits).sum())))
    assert posterior.method == "collapsed"
    assert_close(bp.error_probability(posterior, [[0]]), special.logsumexp(weights + given))
    draws = posterior.sample(400).posterior["reward_std"]
    assert abs(draws.mean() - np.exp(weights) @ sigmas) < 4 * draws.std() / np.sqrt(200)
    with pytest.raises(ValueError, match="needs reward_squares"):
        bp.posterior(replace(bandit(), reward_squares=None), likelihood="unknown_variance")


def test_chains_that_disagree_make_the_estimate_unreliable():
    def two_far_modes(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.sample("rewards", dist.Uniform().expand((1, 2)))
        signs = numpyro.sample("signs", dist.Normal().expand((8,)))
        numpyro.factor("modes", -100 * ((signs**2 - 4) ** 2).sum())

    posterior = bp.posterior(bandit(), two_far_modes, reward_std=0.5, eta=0.1, method="nuts")
    assert "NUTS" in posterior.doubt and not bp.error_probability(posterior, [[0]]).reliable
    with pytest.warns(UserWarning, match="may not represent"):
        posterior.sample(8)


def test_a_model_that_changes_is_not_served_from_an_old_compilation():
    centre = [0.0]

    def model(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.sample("rewards", dist.Laplace(np.full((1, 2), centre[0])))

    def program():
        return bp.posterior(bandit(), model, reward_std=0.5).read.program

    first, again = program(), program()
    centre[0] = 0.5
    assert first == again != program()


@pytest.mark.parametrize("path", GALLERY, ids=lambda path: path.stem)
def test_gallery_contract(path):
    """Each prior draws valid MDPs, and its posterior finds one of its own draws again."""
    prior, generator, shape = bp.read_prior(path), np.random.default_rng(0), (2, 3, 2)
    empty = bp.Statistics.from_counts(np.zeros((*shape, 3)), np.zeros(shape), initial=0)
    before = bp.posterior(empty, prior, reward_std=0.5)
    truth = before.sample_prior(1).posterior.isel(chain=0, draw=0)
    mdp = bp.MDP(truth["transitions"].to_numpy(), truth["rewards"].to_numpy(), reward_range=(0, 1), horizon=2)
    counts, means = generator.multinomial(400, mdp.transitions, shape), generator.normal(mdp.rewards, 0.025, shape)
    draws = replace(before, data=bp.Statistics.from_counts(counts, means)).sample(400).posterior
    assert before.method != "conjugate" and not draws.attrs["doubt"]
    for name in ("transitions", "rewards"):
        spread = draws[name].std(("chain", "draw"))
        assert (spread < 0.03).all() and (
            abs(draws[name].mean(("chain", "draw")) - truth[name]) < 5 * spread + 0.003
        ).all()


def test_a_sampled_prior_drives_the_agents_and_the_curve(tmp_path, monkeypatch):
    def laplace(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.sample("rewards", dist.Laplace(np.full((1, 2), 5000.0), 1000.0))

    # Large units, which the chains must adapt to.
    mdp = bp.MDP(np.ones((1, 2, 1)), [[5100, 4900]], horizon=1, reward_std=500, reward_range=(4500, 5500))
    agents = {
        "PIPS": bp.agents.PIPS(prior=laplace),
        "PSRL": bp.agents.PSRL(prior=laplace),
        "noise": bp.agents.PSRL(likelihood="unknown_variance"),
    }
    runs = bp.simulate(mdp, agents, episodes=600, seeds=9, checkpoints=1, progress=False)
    share = runs["transition_counts"].sel(action=1).median("seed").squeeze() / 600
    # Two arms are told apart fastest by even play, and Thompson sampling drops the worse one.
    assert 0.3 < share.sel(agent="PIPS") < 0.7 and (share.sel(agent=["PSRL", "noise"]) < 0.15).all()
    assert list(runs["prior_method"]) == ["nuts", "nuts", "collapsed"]
    one = runs.sel(agent=["PSRL"], seed=[0])
    found, flat = (bp.contraction(one, prior=prior, progress=False).squeeze() for prior in (None, bp.priors.paper()))
    assert found["reliable"] and abs(found["log_prob"] - flat["log_prob"]) < 0.7

    bp.save(one, tmp_path / "runs.nc")
    with pytest.raises(ValueError, match="Pass it again"):
        bp.contraction(bp.load(tmp_path / "runs.nc"))
