"""Values, optimal actions and the map of doubt. Each comparison allows 4.5 standard errors."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import bayes_pips as bp
from tests.oracles import Case, optimal_q

COUNTS = np.array([[[[14, 6], [5, 10]], [[0, 0], [0, 0]]], [[[6, 6], [4, 3]], [[3, 5], [5, 3]]]])
MEANS = np.array([[[0.7, 0.45], [0, 0]], [[0.8, 0.35], [0.3, 0.6]]])
CASE = Case(COUNTS, MEANS, np.array([[0, 0], [0, 1]]))


def labelled(counts, means, **labels):
    problem = bp.MDP(np.full((2, 2, 2, 2), 0.5), np.zeros((2, 2, 2)), reward_std=0.5, **labels).problem
    return bp.posterior(bp.Statistics.from_counts(counts, means, problem=problem))


def test_values_are_those_of_the_posteriors_own_draws():
    posterior = CASE.posterior()
    found = bp.value_posterior(posterior, CASE.policy, draws=300, seed=3)["posterior"]
    draws = posterior.sample(300, 3)["posterior"]
    arrays = draws["transitions"].to_numpy(), draws["rewards"].to_numpy()
    best, own = optimal_q(*arrays)[..., 0, 0, :].max(-1), optimal_q(*arrays, CASE.policy)[..., 0, 0, 0]
    for name, expected in (("optimal_value", best), ("policy_value", own), ("loss", best - own)):
        np.testing.assert_allclose(found[name], expected, atol=1e-12)


def test_optimal_actions_match_independent_draws():
    found = bp.optimal_actions(CASE.posterior())
    q = optimal_q(*CASE.draw(200_000, np.random.default_rng(0)))
    expected = (q == q.max(-1, keepdims=True)).mean(0)
    expected[0, 1] = np.nan
    assert np.array_equal(found["probability"].isnull(), np.isnan(expected))
    assert (abs(found["probability"] - expected) / found["stderr"]).max() < 4.5
    np.testing.assert_allclose(found["stderr"], np.sqrt(expected * (1 - expected) / 4000), rtol=0.25)


def test_termination_unavailable_actions_and_ties():
    # From "start", "quit" ends the episode and "go" leads to "next", where two actions pay the same.
    transitions, rewards, available = np.zeros((3, 3, 3)), np.zeros((3, 3)), np.ones((3, 3), bool)
    transitions[..., 2], transitions[0, 0] = 1, [0, 1, 0]
    rewards[0], rewards[1], rewards[2] = [0.1, 0.3, 0.9], [0.7, 0.7, 0.2], 1
    available[0, 2] = False
    names = {"state_labels": ["start", "next", "end"], "action_labels": ["go", "quit", "wait"]}
    mdp = bp.MDP(
        transitions, rewards, horizon=2, terminated=[False, False, True], available=available, initial="start", **names
    )
    empty = bp.Statistics.from_counts(np.zeros((2, 3, 3, 3)), np.zeros((2, 3, 3)), problem=mdp.problem)
    posterior = bp.posterior(empty, bp.priors.paper(support=mdp, known_rewards=mdp))
    found = bp.optimal_actions(posterior, draws=50)["probability"]
    assert found.sel(stage=0, state="start").to_numpy().tolist() == [1, 0, 0]
    assert found.sel(stage=1, state="next").to_numpy().tolist() == [1, 1, 0]
    assert found.sel(state="end").isnull().all()
    values = bp.value_posterior(posterior, [1, 0, 0], draws=50)["posterior"]
    np.testing.assert_allclose(values["optimal_value"], 0.8)
    np.testing.assert_allclose(values["loss"], 0.5)


@pytest.mark.parametrize("epsilon", [0.0, 0.01])
def test_map_matches_rejection_sampling(epsilon):
    case = replace(CASE, epsilon=epsilon)
    found = bp.doubt_map(case.posterior(), case.policy, epsilon=epsilon)
    transitions, rewards = case.rejection(400_000, np.random.default_rng(0))
    q = optimal_q(transitions, rewards)
    gaps = q.max(-1) - np.take_along_axis(q, case.policy[None, ..., None], -1)[..., 0]
    wrong = (gaps > 0) & case.scope()
    visits = np.stack([np.broadcast_to([1, 0], (len(q), 2)), transitions[:, 0, 0, 0]], 1)
    blame = gaps * visits if epsilon else wrong
    for name, draws in (("wrong", wrong), ("share", blame / blame.sum((1, 2), keepdims=True))):
        stderr = np.hypot(found[f"{name}_stderr"], draws.std(0) / np.sqrt(len(draws)))
        assert (abs(found[name] - draws.mean(0)) / stderr).max() < 4.5
        assert np.array_equal(found[name].notnull(), case.scope())
    assert float(found["share"].sum()) == pytest.approx(1)
    np.testing.assert_allclose(found["rival_share"].sum("action", skipna=False), found["share"])


@pytest.fixture(scope="module")
def deep():
    """Two last-stage decisions whose errors are normal tails near exp(−500)."""
    visits, scores = 100_000, np.array([31.5, 31.53])
    gaps = scores * 0.5 * np.sqrt(2 / visits)
    counts = np.where(COUNTS > 0, visits // 2, 0)
    means = np.array([[[0.8, 0.2], [0, 0]], [[0.5 + gaps[0], 0.5], [0.5, 0.5 + gaps[1]]]])
    posterior = labelled(counts, means, state_labels=["$a^^$", "b"], action_labels=["stay", "$_$"], initial="$a^^$")
    return bp.doubt_map(posterior), stats.norm.logsf(scores)


def test_map_far_in_the_tail_matches_the_closed_form(deep):
    found, log_probs = deep
    assert found.attrs["reliable"] and log_probs.max() < -500
    assert abs(found.attrs["log_prob"] - special.logsumexp(log_probs)) < 4.5 * found.attrs["stderr"]
    last = found.sel(stage=1)
    assert (abs(last["share"] - special.softmax(log_probs)) < 4.5 * last["share_stderr"]).all()
    assert found["share"].sel(stage=0, state="$a^^$") == 0
    assert last["rival_share"].sel(state="b", action="stay") == last["share"].sel(state="b")


def test_plot_shows_labels_as_text_and_says_what_it_hides(deep):
    figure = Figure()
    ax = bp.plot_doubt_map(deep[0], states=1, ax=figure.subplots())
    figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$a^^$"]
    assert ax.texts[0].get_text().endswith("→ $_$")
    assert "1 of 2" in ax.get_ylabel()


def test_bad_input_is_named():
    posterior = CASE.posterior()
    for call in (bp.value_posterior, bp.optimal_actions, bp.doubt_map):
        with pytest.raises(ValueError, match="takes a Posterior"):
            call(posterior.statistics)
        with pytest.raises(ValueError, match="draws"):
            call(posterior, draws=0)
    with pytest.raises(ValueError, match="policy must have shape"):
        bp.doubt_map(posterior, [0, 0, 0])
    with pytest.raises(ValueError, match="result of doubt_map"):
        bp.plot_doubt_map(bp.optimal_actions(posterior, draws=10))
