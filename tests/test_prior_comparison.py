"""Comparing priors, predictive checks and power scaling. Each comparison allows 4.5 standard errors."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import integrate, special, stats

import bayes_pips as bp
from tests.oracles import Case, optimal_q

PROBLEM = bp.MDP(
    np.full((2, 2, 2, 2), 0.5),
    np.zeros((2, 2, 2)),
    reward_std=0.5,
    state_labels=["low", "$h^^$"],
    action_labels=["wait", "$_$"],
    initial="low",
).problem
COUNTS = np.array([[[[18, 2], [1, 4]], [[0, 0], [0, 0]]], [[[12, 0], [7, 0]], [[0, 3], [1, 2]]]])
MEANS = np.array([[[0.6, 0.35], [0, 0]], [[0.3, 0.1], [0.9, 0.6]]])
VISITS = COUNTS.sum(-1)
STATISTICS = bp.Statistics.from_counts(COUNTS, MEANS, problem=PROBLEM)
CONCENTRATIONS = {"stiff $^^$": 50.0, "paper": 1.0, "firm": 3.0}


@pytest.fixture(scope="module")
def table():
    return bp.compare_priors(STATISTICS, {name: bp.priors.paper(each) for name, each in CONCENTRATIONS.items()})


def log_row_evidence(concentration):
    seen = VISITS > 0
    return stats.betabinom.logpmf(COUNTS[seen][:, 0], VISITS[seen], concentration, concentration).sum()


def test_evidence_differences_are_beta_binomial(table):
    expected = np.array([log_row_evidence(each) for each in CONCENTRATIONS.values()])
    np.testing.assert_allclose(table["difference"], expected - expected.max(), atol=1e-8)
    assert list(table.index) == list(CONCENTRATIONS) and table.attrs["best"] == "paper"
    assert (table["method"] == "conjugate").all() and (table["difference_stderr"] == 0).all()


def test_recommendations_and_error_probabilities_match_independent_draws(table):
    generator = np.random.default_rng(0)
    for name, concentration in CONCENTRATIONS.items():
        row = table.loc[name]
        case = Case(COUNTS, MEANS, row["policy"], concentration=concentration)
        draws = case.draw(100_000, generator)
        expected = optimal_q(*(part.mean(0) for part in draws)).argmax(-1)
        assert np.array_equal(row["policy"][case.scope()], expected[case.scope()])
        share = case.in_alternative(*draws).mean()
        assert abs(row["log_prob"] - np.log(share)) < 4.5 * np.hypot(row["stderr"], np.sqrt(1 / share / 100_000))
    assert table["recommendation"].tolist() == [1, 2, 1] and table["changes"].tolist() == [1, 0, 1]
    assert table.loc["firm", "changed"] == "stage 0, state 'low', action 'wait' instead of '$_$'"


def test_evidence_without_the_rewards_is_not_ranked():
    payoffs = MEANS[..., None] + [0, 0.01]
    with pytest.warns(UserWarning, match="'known', its evidence leaves out the rewards"):
        found = bp.compare_priors(STATISTICS, {"known": bp.priors.paper(known_rewards=payoffs), "paper": None})
    assert np.isnan(found.loc["known", "difference"]) and found.loc["paper", "difference"] == 0
    left, _ = bp.plot_prior_comparison(found, axes=Figure().subplots(1, 2))
    assert [text.get_text() for text in left.texts] == ["no value"]


@pytest.mark.parametrize("kind", ["prior", "posterior"])
def test_replicates_follow_the_predictive_distribution(kind):
    check = bp.predictive_check(bp.posterior(STATISTICS), kind, draws=4000)
    replicates = check.data[f"{kind}_predictive"]
    assert (replicates["transition_counts"].sum("next_state") == check.data["constant_data"]["visits"]).all()
    cell = replicates.sel(stage=0, state="low", action="wait")
    rows = stats.betabinom(20, *(1 + COUNTS[0, 0, 0] * (kind == "posterior")))
    noise = 0.5 / np.sqrt(20)
    mean = stats.uniform() if kind == "prior" else stats.truncnorm(-0.6 / noise, 0.4 / noise, 0.6, noise)

    def below(value):
        return integrate.quad(lambda centre: mean.pdf(centre) * special.ndtr((value - centre) / noise), 0, 1)[0]

    pairs = [(cell["transition_counts"].sel(next_state="low") <= count, rows.cdf(count)) for count in (14, 17, 19)]
    for found, expected in pairs + [(cell["reward_means"] <= value, below(value)) for value in (0.4, 0.6, 0.8)]:
        assert abs(found.mean() - expected) < 4.5 * np.sqrt(expected * (1 - expected) / 4000)
    p_value = check.p_values["reward_means"].sel(stage=0, state="low", action="wait")
    assert abs(p_value - 2 * min(below(0.6), 1 - below(0.6))) < 4.5 / np.sqrt(4000)


def test_prior_p_values_are_uniform_for_data_from_the_prior():
    generator, visits, found = np.random.default_rng(0), np.full((2, 2, 2), 30), []
    for seed in range(60):
        counts = generator.multinomial(visits, generator.dirichlet([1, 1], visits.shape))
        rewards = generator.normal(generator.random(visits.shape), 0.5, (30, *visits.shape))
        data = bp.Statistics.from_counts(counts, rewards.mean(0), reward_squares=(rewards**2).sum(0), problem=PROBLEM)
        check = bp.predictive_check(bp.posterior(data), "prior", draws=200, seed=seed)
        found.append(check.summary[["p_value", "worst_p_value"]].to_numpy().ravel())
    assert (stats.kstest(found, "uniform").pvalue > 1e-5).all()


def test_checks_name_the_cell_that_does_not_fit():
    counts, means, variances = np.full((2, 2, 2, 2), 100), np.full((2, 2, 2), 0.5), np.full((2, 2, 2), 0.25)
    counts[1, 1, 0], variances[0, 0, 1] = [195, 5], 1.0
    data = bp.Statistics.from_counts(counts, means, reward_squares=200 * (variances + means**2), problem=PROBLEM)
    check = bp.predictive_check(bp.posterior(data, bp.priors.paper(200.0)))
    place = ["stage", "state", "action"]
    assert check.summary.loc["transition_counts", place].tolist() == [1, "$h^^$", "wait"]
    assert check.summary.loc["reward_variances", place].tolist() == [0, "low", "$_$"]
    assert (check.summary["worst_p_value"] < 0.005).tolist() == [True, False, True]
    figure = Figure()
    rows, _, _ = bp.plot_predictive_check(check, axes=figure.subplots(1, 3))
    figure.draw_without_rendering()
    assert rows.get_yticklabels()[0].get_text().startswith("1, $h^^$, wait → ")


def test_bernoulli_replicates_are_shares_of_the_range():
    successes = np.round(MEANS * VISITS)
    means = -1 + 3 * successes / np.maximum(VISITS, 1)
    data = bp.Statistics.from_counts(COUNTS, means, problem=replace(PROBLEM, reward_range=(-1.0, 2.0)))
    check = bp.predictive_check(bp.posterior(data, likelihood="bernoulli"), draws=4000)
    found = (check.data["posterior_predictive"]["reward_means"].to_numpy()[..., 0, 0, 0] + 1) / 3 * 20
    np.testing.assert_allclose(found, found.round(), atol=1e-9)
    assert abs((found.round() <= 9).mean() - stats.betabinom.cdf(9, 20, 13, 9)) < 4.5 * 0.5 / np.sqrt(4000)


def test_learned_variance_is_replicated_from_every_chain():
    visits = np.full((2, 2, 2), 10)
    squares = visits * 0.5**2 + (visits - 1) * 0.05**2
    data = bp.Statistics.from_counts(np.full((2, 2, 2, 2), 5), np.full((2, 2, 2), 0.5), reward_squares=squares)
    posterior = bp.posterior(replace(data, problem=PROBLEM), likelihood="unknown_variance")
    draws = posterior.sample(1000)["posterior"]
    assert draws.sizes["chain"] > 1
    variances = bp.predictive_check(posterior).data["posterior_predictive"]["reward_variances"]
    scaled = (9 * variances / draws["reward_std"] ** 2).to_numpy().ravel()
    assert stats.kstest(scaled, stats.chi2(9).cdf).pvalue > 1e-5
    q = optimal_q(draws["transitions"].to_numpy(), draws["rewards"].to_numpy())
    values = bp.value_posterior(posterior, draws=1000)["posterior"]
    np.testing.assert_allclose(values["optimal_value"], q[..., 0, 0, :].max(-1))
    last = bp.optimal_actions(posterior, draws=1000).sel(stage=1)
    assert (abs(last["probability"] - 0.5) < 4.5 * last["stderr"]).all()


def test_known_rewards_are_not_replicated():
    check = bp.predictive_check(bp.posterior(STATISTICS, bp.priors.paper(known_rewards=MEANS[..., None])), draws=100)
    assert list(check.summary.index) == ["transition_counts"]


def test_power_scaling_matches_the_closed_form():
    # The rewards are known, and V* is the chance of reaching the second state: a beta variable.
    rewards, counts = np.zeros((2, 2, 2)), np.zeros((2, 2, 2, 2))
    rewards[1, 1], counts[0, 0] = 1, [[10, 90], [4000, 0]]
    data = bp.Statistics.from_counts(counts, rewards, problem=PROBLEM)
    posterior = bp.posterior(data, bp.priors.paper(20.0, known_rewards=rewards[..., None]))
    with pytest.warns(UserWarning, match="for loss, it takes the same value in all but 0 draws"):
        found = bp.power_sensitivity(posterior, draws=20_000)

    def sensitivity(exponents):
        # Kallioinen et al.'s cumulative Jensen-Shannon distance, by quadrature over the draws' expected range.
        base, distances = stats.beta(110, 30), []
        grid = np.linspace(*base.ppf([1 / 20_000, 1 - 1 / 20_000]), 4000)
        for power in (0.99, 1.01):
            scaled = stats.beta(*(np.array([110, 30]) + (power - 1) * np.array(exponents)))
            tails = [(base.cdf(grid), scaled.cdf(grid)), (base.sf(grid), scaled.sf(grid))]
            gaps = [sum(special.rel_entr(one, sum(two) / 2).sum() for one in two) / np.sum(two) for two in tails]
            distances.append(np.sqrt(max(gaps) / np.log(2)) / abs(np.log2(power)))
        return np.mean(distances)

    row = found.loc["optimal_value"]
    for part, exponents in (("prior", [19, 19]), ("likelihood", [90, 10])):
        # The distance also scales with the draws' range, whose standard deviation is about 5% of it.
        assert abs(row[part] - sensitivity(exponents)) < 4.5 * np.hypot(row[f"{part}_noise"], 0.025 * row[part])
    assert row["reliable"] and row["diagnosis"] == "possible prior-data conflict"
    assert not found.loc["loss", "reliable"] and np.isnan(found.loc["loss", "prior"])


@pytest.mark.filterwarnings("ignore:This result is not reliable")
def test_a_flat_prior_has_no_sensitivity():
    found = bp.power_sensitivity(bp.posterior(STATISTICS))
    assert (found["prior"] == 0).all() and found.loc["optimal_value", "diagnosis"].startswith("flat prior")


def test_weights_for_an_improper_power_are_not_trusted():
    # Dirichlet(0.005) to the power 1.01 has no finite integral.
    with pytest.warns(UserWarning, match="Pareto k|not finite"):
        found = bp.power_sensitivity(bp.posterior(STATISTICS, bp.priors.paper(0.005)))
    assert not found["reliable"].any() and (found["diagnosis"] == "").all()


def test_comparison_plot_shows_names_as_text(table):
    figure = Figure()
    left, right = bp.plot_prior_comparison(table, axes=figure.subplots(1, 2))
    figure.draw_without_rendering()
    assert [label.get_text() for label in left.get_yticklabels()] == list(CONCENTRATIONS)
    assert [bars.lines[0].get_xdata()[0] for bars in right.containers] == table["log_prob"].tolist()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="map a name"):
        bp.compare_priors(STATISTICS, [bp.priors.paper()])
    with pytest.raises(ValueError, match="With the prior 'narrow'.*support"):
        bp.compare_priors(STATISTICS, {"narrow": bp.priors.paper(support=np.broadcast_to([True, False], (2, 2, 2)))})
    with pytest.raises(ValueError, match="kind"):
        bp.predictive_check(bp.posterior(STATISTICS), "both")
    for factor, fault in ((0.5, "whole counts"), (0, "no visits")):
        with pytest.raises(ValueError, match=fault):
            bp.predictive_check(bp.posterior(bp.Statistics.from_counts(factor * COUNTS, MEANS, problem=PROBLEM)))


def test_what_cannot_be_replicated_is_refused_before_any_draw(monkeypatch):
    posterior = bp.posterior(bp.Statistics.from_counts(COUNTS / 2, MEANS, problem=PROBLEM))
    monkeypatch.setattr(type(posterior), "_draws", None)
    for call in (lambda: bp.predictive_check(posterior), lambda: posterior.sample(100, full=True)):
        with pytest.raises(ValueError, match="whole counts"):
            call()
