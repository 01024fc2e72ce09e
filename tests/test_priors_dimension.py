"""The same runs under several priors, the probability of being right, ties, and what explains a rate."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats
from scipy.special import log_ndtr, logsumexp

import bayes_pips as bp
from bayes_pips.alternative.complement import complement
from bayes_pips.alternative.goal import Goal
from bayes_pips.precision import in_float64
from tests.oracles import random_case, share_mistaken

QUIET = {"progress": False}
MEANS, STD = np.array([0.6, 0.5, 0.3]), 0.5
WRONG, SPREAD = np.array([0.3, 0.6, 0.6]), 0.02
BANDIT = bp.MDP(np.ones((1, 1, 3, 1)), MEANS[None, None], reward_std=STD)


def wrong(problem):
    numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 3, 1))).to_event(3))
    numpyro.sample("rewards", dist.Normal(WRONG[None, None], SPREAD).to_event(3))


def two_camps(problem):
    """The camp in which action 0 is best is far from the other, and e^30 times lighter."""
    gap = numpyro.sample("gap", dist.Uniform(-0.5, 0.5))
    numpyro.factor("camps", jnp.logaddexp(-(((gap + 0.2) / 0.01) ** 2) / 2, -30 - ((gap - 0.1) / 0.01) ** 2 / 2))
    numpyro.deterministic("transitions", np.ones((1, 3, 1)))
    numpyro.deterministic("rewards", np.array([[0.5, 0.5, 0.3]]) + gap * np.array([1, 0, 0]))


PRIORS = {"flat": None, "$wrong$": wrong, "_camps": two_camps}


@pytest.fixture(scope="module")
def runs():
    agents = {"Uniform": bp.agents.Uniform(), "PSRL": bp.agents.PSRL()}
    return bp.simulate(BANDIT, agents, episodes=30_000, seeds=2, checkpoints=[30, 10_000], **QUIET)


@pytest.fixture(scope="module")
def curve(runs):
    return bp.contraction(runs, priors=PRIORS, **QUIET)


def data(runs, **point):
    statistics = bp.statistics_of(runs.sel(point))
    return statistics.visits.ravel(), statistics.reward_means.ravel()


def test_each_prior_scores_as_it_does_alone(runs, curve, tmp_path):
    assert curve["log_prob"].dims == ("prior", "agent", "seed", "episode") and curve["reliable"].all()
    alone = bp.contraction(runs, prior=wrong, **QUIET)
    for name in ("log_prob", "log_prob_right"):
        np.testing.assert_array_equal(curve[name].sel(prior="$wrong$"), alone[name])
    bp.save(curve, tmp_path / "curve.nc")
    xr.testing.assert_equal(bp.load(tmp_path / "curve.nc")["rate"], curve["rate"])
    for options, message in [({"priors": {}}, "dict from"), ({"priors": PRIORS, "prior": wrong}, "not both")]:
        with pytest.raises(ValueError, match=message):
            bp.contraction(runs, **options)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_probability_of_being_right_matches_quadrature(runs, curve, seed):
    point = {"agent": "Uniform", "seed": seed, "episode": 30}
    (visits, means), grid = data(runs, **point), np.linspace(-0.5, 1, 300_001)
    precisions = SPREAD**-2 + visits / STD**2
    centres, spreads = (WRONG / SPREAD**2 + visits * means / STD**2) / precisions, precisions**-0.5
    terms = stats.norm.logpdf(grid, centres[0], spreads[0]) + log_ndtr((grid[:, None] - centres[1:]) / spreads[1:]).sum(
        -1
    )
    camps = np.logaddexp(-(((grid + 0.2) / 0.01) ** 2) / 2, -30 - ((grid - 0.1) / 0.01) ** 2 / 2)
    camps -= visits[0] * (0.5 + grid - means[0]) ** 2 / (2 * STD**2)
    exact = {
        "$wrong$": logsumexp(terms) + np.log(grid[1] - grid[0]),
        "_camps": logsumexp(camps[grid > 0]) - logsumexp(camps),
    }
    for name, value in exact.items():
        found = curve.sel(point).sel(prior=name)
        assert (
            value < -20
            and found["doubt_right"] == ""
            and abs(found["log_prob_right"] - value) < 4 * found["stderr_right"] < 1.5
        )


def test_the_plot_has_a_colour_an_agent_a_style_a_prior_and_keeps_its_legend(curve):
    ax = bp.plot_contraction(curve)
    lines = ax.lines[:6]
    assert len({line.get_color() for line in lines}) == 2 and len({line.get_linestyle() for line in lines}) == 3
    before = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(before) == 7 and sum("Γ" in text for text in before) == 2 and ax.get_yscale() == "log"
    bp.plot_contraction(curve.sel(prior="flat", agent="PSRL"), label="again", bound=False, ax=ax)
    ax.axhline(1e-3, label="mine")
    assert [text.get_text() for text in ax.legend().get_texts()] == [*before, "PSRL, again", "mine"]
    odds = bp.plot_contraction(curve.sel(prior="$wrong$", agent="Uniform"), quantity="log_odds").lines[0].get_ydata()
    assert odds[0] > 20 and odds[-1] < -5
    plt.close("all")


def bandit_rate(shares, gaps):
    return min(gap**2 / (2 * STD**2 * (1 / shares[0] + 1 / share)) for gap, share in zip(gaps, shares[1:], strict=True))


def test_an_allocations_rate_and_bottleneck_match_the_closed_form(runs):
    rates = bp.allocation_rates(runs, **QUIET)
    for point in np.ndindex(2, 2):
        shares = rates["allocation"][point].to_numpy().ravel()
        assert shares.sum() == pytest.approx(1)
        assert rates["rate"][point] == pytest.approx(bandit_rate(shares, MEANS[0] - MEANS[1:]), rel=0.01)
    assert (rates["rate"] < rates["gamma"]).all() and (rates["gain"].sel(agent="PSRL").argmax("action") > 0).all()
    assert [ax.get_title().split(":")[0] for ax in bp.plot_allocation(rates)] == ["Uniform", "PSRL"]
    plt.close("all")


def test_the_slopes_interval_covers_and_ignores_a_head_start():
    generator, episodes = np.random.default_rng(0), np.array([10, 100, 400, 700, 1000])
    steps = generator.normal(0.05 * np.diff(episodes, prepend=0), np.diff(episodes, prepend=0) ** 0.5 / 10, (400, 5, 5))
    dims = ("agent", "seed", "episode")
    curve = xr.Dataset(
        {"log_prob": (dims, -30 - steps.cumsum(-1)), "reliable": (dims, steps < np.inf)}, {"episode": episodes}
    )
    found = bp.contraction_slope(curve)
    assert ((found["low"] < 0.05) & (found["high"] > 0.05)).mean() == pytest.approx(
        0.9, abs=4 * 0.015
    ) and found.start == 400
    with pytest.raises(ValueError, match="two checkpoints"):
        bp.contraction_slope(curve, start=900)


def test_with_ties_a_bandit_matches_quadrature_and_its_rate_a_closed_form():
    mdp = bp.MDP(np.ones((1, 1, 3, 1)), [[[0.6, 0.6, 0.4]]], reward_std=STD)
    runs = bp.simulate(mdp, bp.agents.Uniform(), episodes=9000, seeds=1, checkpoints=[60, 900], **QUIET)
    with pytest.warns(UserWarning, match="tied at 1 decision"):
        curve = bp.contraction(runs, **QUIET).isel(agent=0, seed=0)
    for episode in curve["episode"].to_numpy():
        (visits, means), grid = data(runs, episode=episode), np.linspace(0, 1, 100_001)[1:]
        laws = [stats.truncnorm(-m / s, (1 - m) / s, m, s) for m, s in zip(means, STD / visits**0.5, strict=True)]
        exact = logsumexp(laws[2].logpdf(grid) + laws[0].logcdf(grid) + laws[1].logcdf(grid)) + np.log(1e-5)
        found = curve.sel(episode=episode)
        assert found["reliable"] and abs(found["log_prob"] - exact) < 4 * found["stderr"]
    # Both tied arms must fall to the third, so together they act as one arm.
    bound = bp.lower_bound(mdp, **QUIET)
    assert bound.ties == 1 and bound.gamma == pytest.approx(0.2**2 / (8 * STD**2), rel=0.02)
    with pytest.warns(UserWarning, match="not a lower bound"):
        bound.episodes(0.1)
    assert "best action" in bp.plot_contraction(curve, bound=bound).get_ylabel()
    plt.close("all")


def test_simulate_accepts_ties_and_contraction_says_how_it_counts_them():
    runs = bp.simulate(bp.environments.river_swim(), bp.agents.Uniform(), episodes=5, seeds=1, **QUIET)
    with pytest.warns(UserWarning, match="tied at 12 decisions, so any of them counts as right"):
        assert bp.contraction(runs)["ties"] == 12


def test_with_ties_a_lock_matches_plain_sampling_on_both_sides():
    mdp = bp.environments.combination_lock(states=3, horizon=3, actions=2, reward_std=0.6)
    runs = bp.simulate(mdp, bp.agents.Uniform(), episodes=90, seeds=1, checkpoints=[2], **QUIET)
    # No choice matters in the three states of the last stage, nor back at the start one stage before.
    with pytest.warns(UserWarning, match="tied at 4 decisions, so any of them counts as right"):
        curve = bp.contraction(runs, right=True, **QUIET).squeeze()
    assert curve["ties"] == 4
    for episode in curve["episode"].to_numpy():
        share = share_mistaken(mdp, bp.statistics_of(runs.sel(episode=episode)), 200_000, np.random.default_rng(0))
        found = curve.sel(episode=episode)
        for side, hits in (("", 200_000 * share), ("_right", 200_000 * (1 - share))):
            error = np.hypot(found[f"stderr{side}"], (1 / hits - 1 / 200_000) ** 0.5)
            assert hits > 20 and abs(found[f"log_prob{side}"] - np.log(hits / 200_000)) < 4 * error


@pytest.mark.parametrize("epsilon", [0.0, 0.05])
def test_the_probability_of_being_right_over_several_stages_matches_plain_sampling(epsilon):
    generator = np.random.default_rng(0)
    case = random_case(generator, (3, 3, 2), epsilon=epsilon).scaled(0.1)
    case.policy = np.where(generator.random(case.policy.shape) < 0.5, 1 - case.policy, case.policy)
    hits = 200_000 - len(case.rejection(200_000, generator)[0])
    found = in_float64(complement)(case.posterior(), case.policy, epsilon, Goal(0.15), generator, None, None)
    assert 50 < hits < 5000 and not found.doubt
    assert abs(found.log_prob - np.log(hits / 200_000)) < 4 * np.hypot(found.stderr, hits**-0.5)


def test_the_probability_of_being_right_is_the_same_without_conjugacy():
    generator = np.random.default_rng(3)
    case = random_case(generator, (3, 3, 2)).scaled(0.1)
    policy = np.where(generator.random(case.policy.shape) < 0.5, 1 - case.policy, case.policy)
    exact, sampled = (
        in_float64(complement)(case.posterior(method=method), policy, 0.05, Goal(0.25), generator, None, None)
        for method in ("auto", "nuts")
    )
    assert exact.log_prob < -10 and not exact.doubt and not sampled.doubt
    assert abs(exact.log_prob - sampled.log_prob) < 4 * np.hypot(exact.stderr, sampled.stderr)


def test_the_bottleneck_is_a_cell_that_can_be_visited():
    mdp = bp.MDP(np.full((2, 2, 2, 2), 0.5), [[[0.6, 0.4], [1.0, 0.0]], [[0.9, 0.1], [0.9, 0.1]]], reward_std=STD)
    rates = bp.allocation_rates(bp.simulate(mdp, bp.agents.Uniform(), episodes=500, seeds=1, **QUIET), **QUIET)
    assert not rates["gain"].sel(stage=0, state=1).any() and rates["gain"].max(["state", "action"]).argmax("stage") == 0
    assert (rates["gain"] * rates["allocation"]).sum() == pytest.approx(rates["rate"].item(), rel=0.01)
