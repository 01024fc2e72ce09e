"""The analyst's own questions, against true MDPs, brute force and closed forms."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import bayes_pips as bp
from bayes_pips.cli import main
from bayes_pips.logs import one_rule
from benchmarks.logs import behaviour_value, simulate_log

STATES, ACTIONS = np.array(["low", "mid", "high", "top"]), np.array(["wait", "call", "mail"])
MDP = bp.environments.random(4, 3, 3, 1, reward_std=0.2)


@pytest.fixture(scope="module")
def log():
    table = simulate_log(MDP, np.full((4, 3), 1 / 3), 20_000, 0)
    return table.assign(state=STATES[table.state], next_state=STATES[table.next_state], action=ACTIONS[table.action])


@pytest.fixture(scope="module")
def analysis(log):
    return bp.analyze(bp.read_episodes(log, states=STATES, actions=ACTIONS), draws=400)


def test_with_a_uniform_behaviour_and_ample_data_the_optimum_is_found(analysis):
    assert bp.evaluate(MDP, analysis.policy) == pytest.approx(bp.solve(MDP).value, abs=0.002)


def test_a_policy_in_labels_gets_its_value(analysis):
    mixed = np.array([[0.5, 0.5, 0], [0, 0, 1], [1, 0, 0], [1 / 3] * 3])
    partly = {"low": {"wait": 0.5, "call": 0.5}, "mid": "mail", "high": "wait"}
    for found, weights in (
        (analysis.evaluate("call"), np.eye(3)[[1] * 4]),
        (analysis.evaluate(partly, otherwise="behaviour"), mixed),
    ):
        truth, (low, high) = behaviour_value(MDP, weights), found.interval(0.99)
        assert low < truth < high < low + 0.05 and low < found.value < high
        assert round(found.beats_behaviour) == (truth > behaviour_value(MDP, np.full((4, 3), 1 / 3)))
    with pytest.raises(ValueError, match="no action in the states 'top'"):
        analysis.evaluate(partly)


def test_the_recommendation_read_back_keeps_its_claims(analysis, tmp_path):
    analysis.export(tmp_path / "policy.csv")
    found = analysis.evaluate(tmp_path / "policy.csv")
    assert (found.value, *found.interval()) == pytest.approx((analysis.value, *analysis.policy_value_interval()))
    lead = analysis.compare({"log": np.full((4, 3), 1 / 3), "ours": analysis.policy}).loc["ours"]
    assert (lead["lead_low"], lead["lead_high"]) == pytest.approx(analysis.recommended.lead.interval(), abs=0.01)


def test_named_policies_are_compared_in_the_same_draws(analysis):
    table = analysis.compare({"wait": "wait", "again": [0] * 4, "call": "call", "mail": "mail"})
    truth = np.array([bp.evaluate(MDP, [action] * 4) for action in (0, 0, 1, 2)])
    np.testing.assert_allclose(table["lead"], truth - truth[0], atol=0.03)
    assert table.loc["again", "lead_high"] < 1e-4 and table["chance_best"].sum() == pytest.approx(1)
    assert table["chance_best"].to_numpy()[truth == truth.max()].sum() > 0.9


@pytest.mark.parametrize("candidates", [256, 4], ids=["all", "climbing"])
def test_one_rule_is_the_best_of_all_rules(analysis, candidates, monkeypatch):
    monkeypatch.setattr(one_rule, "_CANDIDATES", (candidates, candidates))
    found, policies = analysis.one_rule(), itertools.product(range(3), repeat=4)
    best = max(behaviour_value(MDP, np.eye(3)[list(rule)]) for rule in policies)
    assert bp.evaluate(MDP, found.policy) == pytest.approx(best, abs=0.005)
    low, high = found.cost.interval(0.99)
    assert 0.1 < low < bp.evaluate(MDP, analysis.policy) - best < high < low + 0.06
    assert found.table["action"].tolist() == ACTIONS[found.policy].tolist()


def test_the_forecast_for_two_arms_is_the_normal_preposterior():
    rewards = np.repeat([0.2, 0.0], 200) + np.resize([1.0, -1.0], 400)
    analysis = bp.analyze(
        bp.read_episodes({"s": [0] * 400, "a": [0] * 200 + [1] * 200, "r": rewards}, horizon=1), epsilon=0.01
    )
    lead = (analysis.values["recommended"] - analysis.evaluate(1).draws).to_numpy()
    forecast = analysis.forecast(1200)
    # Three quarters of the doubt is settled, and the rest remains.
    moved = np.random.default_rng(0).normal(lead.mean(), lead.std() * 0.75**0.5, 100_000)
    assert forecast.error_probability == pytest.approx(
        stats.norm.sf(abs(moved) + 0.01, 0, lead.std() / 2).mean(), abs=0.02
    )
    assert forecast.gain == pytest.approx(np.maximum(-moved, 0).mean(), abs=0.0015)
    assert forecast.table["probability"].tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_the_command_answers_them(log, analysis, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log.to_parquet("log.parquet")
    pd.DataFrame({"state": STATES, "action": "mail"}).to_csv("mine.csv", index=False)
    command = ["analyze", "log.parquet", "--draws", "400", "--policy", "call", "--policy", "Mine=mine.csv"]
    command += ["--export-rule", "rule.csv", "--more-episodes", "500", "--export-exploration", "next.csv"]
    report = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert [row["policy"] for row in report["policies"]] == ["call", "Mine"]
    assert report["policies"][1]["value"] == pytest.approx(bp.evaluate(MDP, [2] * 4), abs=0.02)
    assert report["one_rule"]["cost"]["value"] > 0.1
    assert len(pd.read_csv("rule.csv")) == 4 and report["more_episodes"]["episodes"] == 500
    np.testing.assert_allclose(pd.read_csv("next.csv").groupby(["stage", "state"])["probability"].sum(), 1)
    text = CliRunner().invoke(main, command).stdout
    assert all(title in text for title in ("Your policies", "A simpler policy", "After 500 more episodes"))
    result = CliRunner().invoke(main, ["analyze", "log.parquet", "--policy", "phone"])
    assert result.exit_code == 1 and "neither a file nor one of" in result.stderr


def test_a_log_of_measurements_keeps_its_bins_and_offers(tmp_path):
    generator, size = np.random.default_rng(0), 3000
    age, severe = generator.uniform(20, 90, size // 3).repeat(3), generator.random(size) < 0.5
    care = np.where(severe, generator.choice(ACTIONS, size), generator.choice(ACTIONS[:2], size))
    best = np.where(severe, "mail", np.where(age < 65, "wait", "call"))
    visits = {"id": np.arange(size) // 3, "month": np.resize([0, 3, 6], size), "age": age, "care": care}
    visits |= {"severity": np.where(severe, "severe", "mild"), "reward": generator.normal(1.0 * (care == best), 0.3)}
    columns = {"episode": "id", "step": "month", "state": ("age", "severity"), "action": "care"}
    statistics = bp.read_episodes(visits, columns=columns, bins={"age": [65]}, available="logged")
    analysis = bp.analyze(statistics, draws=200)
    assert [analysis.action(1, (age, "mild")) for age in (64.9, 65)] == ["wait", "call"]
    assert analysis.error_probability == 0 and analysis.value == pytest.approx(3, abs=0.1)
    analysis.export(tmp_path / "policy.csv")
    row = pd.read_csv(tmp_path / "policy.csv").query("month == 6 and severity == 'mild' and age_from == 65")
    assert row["action"].tolist() == ["call"]
    mild = ["mild" in label for label in statistics.problem.labels.states]
    assert not analysis.exploration[:, mild, statistics.problem.labels.actions.index("mail")].any()
