"""Tolerances are four standard errors, which an exact estimate exceeds once in 15,000 seeds."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

import bayes_pips as bp
from tests.oracles import Case, random_case, reference, scaled_to

REFERENCE = reference("error_probabilities")


def estimate(case, **options):
    return bp.error_probability(case.posterior(), case.policy, epsilon=case.epsilon, **options)


def assert_matches_plain_sampling(case, found, draws=100_000):
    hits = len(case.rejection(draws, np.random.default_rng(0))[0])
    assert found.reliable and hits > 50
    assert abs(found.log_prob - np.log(hits / draws)) < 4 * np.hypot(found.stderr, hits**-0.5)


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_values(name):
    found, expected = estimate(Case.from_reference(name)), REFERENCE[name]
    assert found.reliable and found.stderr < 0.1
    assert abs(found.log_prob - expected["log_prob"]) < 4 * np.hypot(found.stderr, max(expected["stderr"], 0.01))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "family",
    [
        {"shape": (3, 4, 3), "unvisited": True},
        {"shape": (3, 4, 2), "successors": 2, "shared": True, "unvisited": True, "epsilon": 0.05},
    ],
    ids=["exact", "shared-sparse"],
)
def test_random_problems_match_plain_sampling(family, seed):
    case = scaled_to(random_case(np.random.default_rng(seed), **family), -4.5)
    assert_matches_plain_sampling(case, estimate(case, method="tilting"))


def test_tempering_agrees_with_quadrature():
    found = estimate(Case.from_reference("two_coins_epsilon"), method="tempering")
    assert found.reliable and found.method == "tempering"
    assert abs(found.log_prob - REFERENCE["two_coins_epsilon"]["log_prob"]) < 4 * found.stderr < 2


@pytest.mark.parametrize(
    ("name", "factor", "method"), [("many_small_losses", 0.1, "annealing"), ("dense_shallow", 1, "splitting")]
)
def test_a_second_method_takes_over_when_the_mixture_is_in_doubt(name, factor, method, monkeypatch):
    case = Case.from_reference(name).scaled(factor)
    tilted = estimate(case)
    monkeypatch.setattr("bayes_pips.alternative.importance._POOR_FIT", 1.0)
    second = estimate(case, target_stderr=0.1)
    assert (tilted.method, second.method) == ("tilting", method) and second.reliable
    assert abs(second.log_prob - tilted.log_prob) < 4 * np.hypot(second.stderr, tilted.stderr) < 1
    assert method == "annealing" or not estimate(Case.from_reference("dense_deep")).reliable


def test_a_deviation_may_pay_only_with_a_second_one_outside_the_scope():
    # Action 1 leads to state 1, which the policy never reaches. There the policy's action is bad, and the other
    # is nearly good enough to make the detour worthwhile.
    support = np.zeros((2, 2, 2, 2), bool)
    support[..., 0], support[0, 0, 1] = True, [False, True]
    visits = np.array([[[900, 900], [0, 0]], [[900, 900], [900, 40]]])
    means = np.array([[[0.5, 0.4], [0, 0]], [[0.6, 0.1], [0.1, 0.5]]])
    case = Case(visits[..., None] * support, means, np.zeros((2, 2), int), support=support)
    assert_matches_plain_sampling(case, estimate(case, method="tilting"))


def test_unvisited_states_are_left_out_and_counted_but_an_empty_log_certifies_nothing():
    case = Case.from_reference("ladder_with_unvisited_states")
    assert estimate(case).left_out == 3
    nothing = estimate(case.scaled(0))
    assert abs(nothing.log_prob - np.log(2 / 3)) < 4 * nothing.stderr


def test_known_transition_rewards_count_each_transition_once():
    # Two coins that pay 1 on heads, so the event is that one beta variate exceeds another.
    counts = np.array([[[[700, 300], [800, 200]], [[0, 0], [0, 0]]]])
    statistics = bp.Statistics.from_counts(counts, [[[0.3, 0.2], [0, 0]]])
    posterior = bp.posterior(statistics, bp.priors.paper(known_rewards=np.broadcast_to([0.0, 1.0], counts.shape)))
    found = bp.error_probability(posterior, [[0, 0]])
    exact = integrate.quad(lambda x: stats.beta.pdf(x, 301, 701) * stats.beta.sf(x, 201, 801), 0.15, 0.35, epsabs=0)[0]
    assert found.reliable and abs(found.log_prob - np.log(exact)) < 4 * found.stderr


def test_an_impossible_error_has_probability_zero():
    one_action = Case(np.ones((2, 2, 1, 2)), np.zeros((2, 2, 1)), np.zeros((2, 2), int))
    for case in (one_action, replace(Case.from_reference("bandit_epsilon"), epsilon=1.0)):
        found = estimate(case)
        assert (found.log_prob, found.stderr, found.reliable) == (-np.inf, 0, True)
    with pytest.raises(ValueError, match="no alternatives"):
        bp.sample_alternatives(one_action.posterior(), one_action.policy, 10)


def test_counting_without_a_hit_is_not_an_estimate():
    found = estimate(Case.from_reference("bandit_deep"), method="counting")
    assert np.isnan(found.log_prob) and not found.reliable and "no draw" in found.doubt


def test_a_seed_repeats():
    case = Case.from_reference("dense_shallow")
    assert estimate(case, seed=5) == estimate(case, seed=5) != estimate(case, seed=6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": [[4]]}, "from 0 to 3"),
        ({"policy": [[-1]]}, "from 0 to 3"),
        ({"policy": [[0, 0]]}, "shape"),
        ({"epsilon": -0.1}, "epsilon"),
        ({"epsilon": np.nan}, "epsilon"),
        ({"seed": 1.5}, "seed"),
        ({"method": "guess"}, "method"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bp.error_probability(Case.from_reference("bandit_deep").posterior(), **({"policy": [[0]]} | options))


def alternatives(case, draws):
    group = bp.sample_alternatives(case.posterior(), case.policy, draws, epsilon=case.epsilon)["posterior"]
    return group["transitions"].to_numpy()[0], group["rewards"].to_numpy()[0], group.attrs


@pytest.mark.parametrize(("name", "factor"), [("dense_shallow", 1), ("many_small_losses", 0.025)])
def test_draws_given_alt_match_rejection(name, factor):
    case = Case.from_reference(name).scaled(factor)
    *ours, attrs = alternatives(case, 1500)
    assert attrs["log_prob"] < -3 and case.in_alternative(*ours).all()
    for mine, theirs in zip(ours, case.rejection(150_000, np.random.default_rng(0)), strict=True):
        pvalues = stats.ks_2samp(mine.round(12), theirs.round(12), method="asymp").pvalue
        assert pvalues.min() > 1e-4 / pvalues.size


@pytest.mark.parametrize("name", ["dense_deep", "two_coins_unseen_outcome", "many_small_losses"])
def test_deep_draws_lie_in_alt_and_are_nearly_all_distinct(name):
    case = Case.from_reference(name)
    transitions, rewards, attrs = alternatives(case, 1000)
    assert case.in_alternative(transitions, rewards).all()
    assert attrs["ess"] > 700 and len(np.unique(rewards, axis=0)) > 800


@pytest.mark.parametrize("seed", range(2))
def test_annealing_matches_plain_sampling_with_shared_sparse_rows(seed):
    family = {"shape": (3, 4, 2), "successors": 2, "shared": True, "unvisited": True, "epsilon": 0.05}
    case = scaled_to(random_case(np.random.default_rng(seed), **family), -4.5)
    assert_matches_plain_sampling(case, estimate(case, method="annealing", target_stderr=0.06))
