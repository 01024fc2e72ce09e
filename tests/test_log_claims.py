"""The claims of `analyze` on logs that are built to break them, and its checks."""

import json

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import bayes_pips as bp
from bayes_pips.inference.pooled.steps import steps_of
from bayes_pips.logs.checks import markov_check, observed_return
from bayes_pips.logs.fitted import FittedLog
from benchmarks.log_families import FAMILIES, hidden_state, levels
from benchmarks.logs import behaviour_value, simulate_log, with_random_actions

# Logs of one step all have these sizes, and so share their compiled code.
STATES, ACTIONS = 3, 12


def clicks(chances, size, seed, habit=None, **options):
    generator = np.random.default_rng(seed)
    state, action = generator.integers(STATES, size=size), generator.choice(ACTIONS, size, p=habit)
    reward = 1 * (generator.random(size) < np.broadcast_to(chances, ACTIONS)[action])
    return bp.read_episodes({"s": state, "a": action, "r": reward}, horizon=1, actions=ACTIONS, **options)


def test_held_out_scores_are_standard_under_ties():
    scores, in_sample = [], []
    for seed in range(40):
        with jax.enable_x64(True):
            log = FittedLog(clicks(0.5, 1000, seed), None, None, None, False, 0)
            policies = [log.weights(log.recommended(estimate).policy) for estimate in (*log.earlier, log.estimate)]
            for found, scorer, *scored in (
                (scores, log.held_out, log.earlier, policies),
                (in_sample, log.in_sample, [log.estimate], policies[-1:]),
            ):
                value, stderr, _ = scorer.mean(scorer.score(*scored))
                found.append((value - 0.5) / stderr)
    assert abs(np.mean(scores)) < 3.5 / 40**0.5 and 0.6 < np.std(scores) < 1.4 and np.mean(in_sample) > 2


def test_rare_clicks_stay_within_their_bounds():
    for seed in range(3):
        analysis = bp.analyze(clicks(0.004, 4000, seed), draws=200)
        low, high = analysis.policy_value_interval(0.98)
        assert 0 <= low <= 0.004 <= high and 0 < analysis.value < 0.012 and analysis.values.min().min() >= 0


def test_the_usual_action_is_left_only_on_evidence():
    habit, chances = np.append(0.945, np.full(11, 0.005)), np.append(0.8, np.full(11, 0.7))
    policies = [bp.analyze(clicks(chances, 1200, seed, habit), draws=100).policy for seed in range(6)]
    assert np.count_nonzero(policies) <= 1
    chances[5] = 0.97
    analysis = bp.analyze(clicks(chances, 60_000, 0, habit), draws=200)
    table = analysis.table
    assert (table["action"] == 5).all() and table["departs"].all() and (table["usual_action"] == 0).all()
    assert table["logged_share"].max() < 0.01 and analysis.beats_behaviour > 0.99


def two_arms(first, second, **options):
    rewards = np.append(np.resize(first, 40), np.resize(second, 40))
    return bp.read_episodes({"s": [0] * 80, "a": [0] * 40 + [1] * 40, "r": rewards}, horizon=1, **options)


def test_a_reward_not_yet_seen_may_exist():
    analysis = bp.analyze(two_arms(0.01, 0.0), epsilon=0.01)
    # No success in 40 leaves a chance of 4% plausible.
    assert analysis.action(0, 0) == 0 and analysis.error_probability > 0.1 and analysis.value_interval()[1] > 0.04
    assert bp.analyze(two_arms(0.01, 0.0, reward_bounds=(0, 0.01)), epsilon=0.002).error_probability == 0


@pytest.mark.parametrize(
    ("second", "options", "chance"),
    [
        (0.5, {}, 0.45),
        (50.0, {}, 0.5),
        (1.0, {}, 0.475),
        (-0.1, {}, 1.05 / 1.2),
        (5.0, {"reward_bounds": (-1, 6)}, 0.95 / 7),
    ],
)
def test_an_untried_action_may_pay_anything_in_its_range(second, options, chance):
    first = -0.2 if second < 0 else 0.2
    analysis = bp.analyze(two_arms(first, second, actions=3, **options), epsilon=0.05)
    assert analysis.action(0, 0) == 1 and analysis.error_probability == pytest.approx(chance, abs=0.045)


def test_room_for_unseen_rewards_does_not_move_the_estimate():
    analysis = bp.analyze(two_arms([1e-7, 3e-7], [0, 2e-7]))
    assert analysis.value == pytest.approx(2e-7, rel=0.2) and "declare reward_bounds" in str(analysis)


def test_rewards_at_the_ends_of_levels_of_varying_length():
    mdp, behaviour = levels(0), np.full((9, 2), 0.5)
    log = simulate_log(mdp, behaviour, 1000, 0)
    analysis, returns = bp.analyze(bp.read_episodes(log, horizon=30), draws=200), log.groupby("episode")["reward"].sum()
    low, high = analysis.policy_value_interval(0.99)
    assert low < bp.evaluate(mdp, analysis.policy_for(mdp)) < high < low + 15 * returns.sem()
    assert analysis.behaviour_value == pytest.approx(returns.mean()) and all(check.passed for check in analysis.checks)


def test_the_observed_return_is_the_mean_return_and_allows_for_episodes_cut_short():
    mdp = FAMILIES["by_transition_200"].mdp(0)
    log = simulate_log(mdp, behaviour := with_random_actions(mdp, 1.0), 3000, 0)
    returns, problem = log.groupby("episode")["reward"].sum(), mdp.problem
    found = observed_return(steps_of(bp.read_episodes(log), None), problem)
    assert found == pytest.approx((returns.mean(), returns.sem(), 2999))
    cut = observed_return(steps_of(bp.read_episodes(log[(log["step"] < 2) | (log["episode"] % 2 == 0)]), None), problem)
    assert cut.value == pytest.approx(behaviour_value(mdp, behaviour), abs=4 * cut.stderr) and cut.stderr > found.stderr


def test_the_markov_check_finds_a_hidden_state_and_nothing_else():
    def failures(strength):
        logs = (bp.read_episodes(hidden_state(seed, strength)) for seed in range(20))
        return sum(not markov_check(steps_of(log, None), log.problem, True).passed for log in logs)

    assert failures(1.0) >= stats.binom.ppf(0.005, 20, 0.9) and failures(0.0) <= 2


def test_a_failed_check_leads_the_report_and_withholds_its_claims():
    statistics = bp.read_episodes(log := hidden_state(0, 1.0))
    with pytest.warns(UserWarning, match="previous step's reward predicts the reward"):
        analysis = bp.analyze(statistics, draws=100)
    report, data = str(analysis), json.loads(json.dumps(analysis.to_dict(), allow_nan=False))
    assert report.startswith("A check failed") and "Chance that" not in report and "Next episodes" not in report
    assert np.isnan([analysis.error_probability, analysis.beats_behaviour, analysis.forecast(10).gain]).all()
    assert analysis.value_interval() == analysis.evaluate(0).interval() == (6 * log.reward.min(), 6 * log.reward.max())
    assert data["withheld"] and data["value_interval"] is data["error_probability"] is data["episodes_needed"] is None
    returns = log.groupby("episode")["reward"].sum()
    assert data["behaviour_interval"] == pytest.approx(
        stats.t.interval(0.9, 299, returns.mean(), returns.sem()), abs=1e-4
    )
    assert analysis.plot()[0].get_title() == "A check failed"
    plt.close("all")
    trusting = bp.analyze(statistics, draws=100, enforce_checks=False)
    assert str(trusting).startswith("A check failed") and np.ptp(trusting.value_interval()) < 3


def too_sure(problem):
    numpyro.deterministic("transitions", np.ones((1, 1, 2, 1)))
    numpyro.sample("rewards", dist.Normal(0.9, 0.01).expand((1, 1, 2)).to_event(3))


def test_your_own_prior_gives_its_closed_form_and_is_checked():
    rewards = np.array([0.55, 0.45]).repeat(40) + np.resize([0.3, -0.3], 80)
    statistics = bp.read_episodes({"s": [0] * 80, "a": [0] * 40 + [1] * 40, "r": rewards}, horizon=1)
    analysis = bp.analyze(statistics, prior=bp.priors.paper(), reward_std=0.3, epsilon=0.02)
    assert analysis.error_probability == pytest.approx(stats.norm.cdf(-0.12 / (0.3 / 20**0.5)), abs=0.015)
    assert (
        analysis.values["recommended"].std() == pytest.approx(0.3 / 40**0.5, rel=0.06) and "paper" in analysis.model[0]
    )
    with pytest.warns(UserWarning, match="does not describe this log"):
        wrong = bp.analyze(statistics, prior=too_sure, reward_std=0.3)
    assert wrong.withheld and wrong.behaviour_value == pytest.approx(0.5)
    with pytest.raises(ValueError, match="shared_stages"):
        bp.analyze(statistics, prior=bp.priors.paper(), shared_stages=True)


def test_neither_the_order_of_rows_nor_a_column_of_counts_changes_the_report():
    generator = np.random.default_rng(0)
    log = pd.DataFrame({"s": generator.integers(STATES, size=900), "a": generator.integers(ACTIONS, size=900)})
    log["r"] = 1 * (generator.random(900) < 0.3)
    counted = bp.read_episodes(log.value_counts().reset_index(name="n"), horizon=1, columns={"count": "n"})
    tables = [bp.read_episodes(table, horizon=1) for table in (log, log[::-1])]
    first, *others = (bp.analyze(statistics, draws=100) for statistics in (*tables, counted))
    for other in others:
        assert other.values.equals(first.values) and other.value_interval() == first.value_interval()
