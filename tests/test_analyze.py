"""`analyze` against true MDPs and closed forms, and its report."""

import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

import bayes_pips as bp
from bayes_pips.cli import main
from benchmarks.log_coverage import measure
from benchmarks.log_families import FAMILIES, gymnasium
from benchmarks.logs import behaviour_value, simulate_log, with_random_actions


def bandit(rewards, **options):
    """A log of one stage, from each arm's rewards."""
    log = pd.DataFrame(
        [("s", arm, value) for arm, own in rewards.items() for value in own], columns=["state", "a", "r"]
    )
    return bp.read_episodes(log, horizon=1, **options)


def sample(mean, size):
    """Rewards with this very mean, and a standard deviation of 1."""
    return mean + stats.zscore(stats.norm.ppf((np.arange(size) + 0.5) / size), ddof=1)


def test_frozen_lake():
    mdp = gymnasium("FrozenLake-v1")
    behaviour = with_random_actions(mdp, 0.3)
    log = simulate_log(mdp, behaviour, 20_000, 0)
    analysis = bp.analyze(bp.read_episodes(log))
    low, high = analysis.value_interval(0.9)
    assert bp.evaluate(mdp, analysis.policy) >= 0.19 and low < 0.199133 < high < low + 0.04
    assert analysis.shared_stages and analysis.beats_behaviour > 0.99 and analysis.epsilon == 0.01
    returns = log.groupby("episode")["reward"].sum()
    expected = stats.norm.interval(0.9, returns.mean(), returns.sem())
    np.testing.assert_allclose(analysis.behaviour_interval(), expected, atol=0.4 * returns.sem())
    assert set(analysis.table["state"]) == set(range(16)) - {5, 7, 11, 12, 15}


def test_cliff_walking():
    mdp = gymnasium("CliffWalking-v1")
    analysis = bp.analyze(bp.read_episodes(simulate_log(mdp, with_random_actions(mdp, 0.3), 2000, 0)), draws=200)
    low, high = analysis.value_interval()
    assert bp.evaluate(mdp, analysis.policy_for(mdp)) == -13 and low <= -13 <= high and analysis.action(0, 36) == 0


@pytest.mark.parametrize("name", ["staged_200", "ties", "trial_200"])
def test_intervals_cover(name):
    # At a true 90%, fewer than 10 of 15 has probability 0.002.
    logs = pd.DataFrame([measure(FAMILIES[name], seed, draws=100, epsilon=100.0) for seed in range(15)])
    assert (logs[["covered", "own_covered", "behaviour_covered"]].sum() >= 10).all()


def lead_given(observed, stderr):
    """The posterior of one arm's lead, on a grid, if it is normal around 0 with a flat prior on its spread."""
    leads, spreads = np.linspace(-1, 1, 2000), np.linspace(0.002, 3, 1500)[:, None]
    weights = stats.norm.pdf(leads, 0, spreads).sum(0) * stats.norm.pdf(observed, leads, stderr)
    return leads, weights / weights.sum()


def test_two_arms_match_quadrature_and_the_textbook_sample_size():
    analysis = bp.analyze(bandit({"a": sample(0.1, 200), "b": sample(0, 200)}), epsilon=0.0, draws=20_000)
    leads, weights = lead_given(0.1, 0.1)
    assert analysis.error_probability == pytest.approx(weights @ (leads < 0), abs=0.025)
    assert 0.5 < analysis.beats_behaviour <= 1 - analysis.error_probability
    doubt = analysis.doubts.iloc[0]
    assert (doubt["action"], doubt["rival"]) == ("a", "b")
    assert doubt["chance_better"] == pytest.approx(analysis.error_probability)
    assert doubt["expected_loss"] == pytest.approx(weights @ np.maximum(-leads, 0), rel=0.15)
    analysis = bp.analyze(analysis.statistics, epsilon=0.01, draws=20_000)
    # The lead, with ε, must be 1.645 standard errors. It is taken at its lower quartile, or as 0.
    lead = np.interp(0.25, weights.cumsum(), leads)
    assert 2 / 3 < analysis.episodes_needed / (4 * (1.645 / (lead + 0.01)) ** 2 - 400) < 3
    assert analysis.episodes_if_tied == pytest.approx(4 * (1.645 / 0.01) ** 2, rel=0.3)
    np.testing.assert_allclose(analysis.exploration[0, 0], 0.5, atol=1e-3)


def test_arms_that_look_equal_are_not_declared_equal():
    analysis = bp.analyze(bandit({"a": sample(0, 100), "b": sample(0, 100)}), epsilon=0.1)
    leads, weights = lead_given(0, 0.02**0.5)
    assert analysis.error_probability == pytest.approx(weights @ (leads < -0.1), abs=0.04)


def test_exploration_goes_to_the_close_contest():
    analysis = bp.analyze(bandit({"a": sample(1, 400), "b": sample(0.9, 20), "c": sample(-2, 20)}), epsilon=0.02)
    assert analysis.next_episodes["action"].tolist() == ["b", "a"] and analysis.exploration[0, 0, 2] < 0.05


@pytest.mark.parametrize("rewards", [sample(-5, 50), np.full(50, -1.0), np.zeros(50)], ids=["noisy", "costs", "zeros"])
def test_an_untried_action_is_never_recommended_and_leaves_doubt(rewards):
    statistics = bandit({"usual": rewards}, actions=["new", "usual"])
    analysis = bp.analyze(statistics)
    assert analysis.action(0, "s") == "usual" and analysis.error_probability > 0.2
    assert analysis.error_probability_among_tried == analysis.beats_behaviour == 0
    assert "1 were never tried" in str(analysis) and analysis.next_episodes["action"][0] == "new"
    assert bp.analyze(statistics, only_tried=True).error_probability == 0


def test_decisions_without_data_are_listed():
    log = {"episode": [0], "step": [0], "s": ["a"], "a": ["go"], "r": [1.0], "sp": ["b"], "done": [0], "truncated": [1]}
    analysis = bp.analyze(bp.read_episodes(log, horizon=2))
    assert analysis.prior_alone[["stage", "state"]].to_numpy().tolist() == [[1, "b"]]
    assert "go (prior alone) at 1" in str(analysis) and np.ptp(analysis.value_interval()) > 0.5


def test_an_action_is_recommended_only_at_stages_that_offer_it():
    generator = np.random.default_rng(0)
    first, second = generator.choice(["A", "B"], 100), generator.choice(["C", "D"], 100)
    trial = {"first": first, "second": second, "y": generator.normal(3.0 * (second == "D"))}
    statistics = bp.read_episodes(
        trial, columns={"state": [None, None], "action": ["first", "second"], "reward": "y"}, actions=list("ABCD")
    )
    for shared in (None, True):
        analysis = bp.analyze(statistics, shared_stages=shared, draws=100)
        assert analysis.action(0, "(start)") in "AB" and analysis.action(1, "(start)") == "D"


def test_rescaling_the_rewards_rescales_the_report():
    mdp = bp.environments.random(3, 2, 3)
    log = simulate_log(mdp, with_random_actions(mdp, 1.0), 300, 0)
    plain, scaled = (
        bp.analyze(
            bp.read_episodes(log.assign(reward=a * log.reward + b), reward_bounds=(b - 9 * a, b + 9 * a)), draws=200
        )
        for a, b in ((1, 0), (1e-6, 1))
    )
    np.testing.assert_array_equal(plain.policy, scaled.policy)
    np.testing.assert_allclose(plain.value_interval(), 1e6 * (np.array(scaled.value_interval()) - 3), atol=1e-3)


def test_other_statistics_and_layouts_agree():
    mdp = bp.environments.random(3, 2, 4, stationary=True, reward_std=0.3)
    behaviour = with_random_actions(mdp, 1.0)
    log = simulate_log(mdp, behaviour, 2000, 0)
    whole = bp.read_episodes(log)
    counts = (whole.transition_counts, whole.reward_means)
    expected = bp.analyze(whole, draws=400)
    assert expected.behaviour_value == pytest.approx(behaviour_value(mdp, behaviour), abs=0.06)
    for statistics in (
        bp.Statistics.from_counts(*counts, reward_squares=whole.reward_squares),
        bp.Statistics.from_counts(*counts, problem=mdp.problem),
        bp.read_episodes(log.drop(columns=["episode", "step"]).sample(frac=1, random_state=0), horizon=4),
        bp.read_episodes(log.drop(columns="next_state")),
    ):
        analysis = bp.analyze(statistics, draws=400)
        np.testing.assert_allclose(*(own.values.quantile([0.1, 0.9]) for own in (analysis, expected)), atol=0.015)
        # Other episodes are held out, which moves an end by about half a standard error.
        atol = 2 * expected.recommended.one_step.stderr
        np.testing.assert_allclose(analysis.value_interval(), expected.value_interval(), atol=atol)
        np.testing.assert_allclose(analysis.behaviour_interval(), expected.behaviour_interval(), atol=0.015)
    with pytest.raises(ValueError, match="reward_std"):
        bp.analyze(bp.Statistics.from_counts(*counts))


@pytest.mark.filterwarnings("ignore:No column marks termination")
@pytest.mark.parametrize("seed", range(0, 16, 3))
def test_any_small_log_gives_a_coherent_report(seed):
    generator = np.random.default_rng(seed)
    states, actions, horizon = generator.integers(1, 5, 3).tolist()
    base = bp.environments.random(states, actions, horizon, seed, concentration=0.3, stationary=seed % 2 == 0)
    ends = generator.random((horizon, states, actions, states)) < 0.2
    mdp = bp.MDP(base.transitions, base.rewards.round(seed % 3), terminated=ends, reward_std=seed % 4 // 3)
    log = simulate_log(mdp, with_random_actions(mdp, 0.5), int(generator.choice([1, 3, 30])), seed)
    log = log.drop(columns=[[], ["next_state"], ["terminated"], ["step"]][seed // 4])
    analysis = bp.analyze(bp.read_episodes(log, horizon=horizon + seed % 2), draws=100)
    values = analysis.values
    assert np.isfinite(values).all().all() and (values["optimal"] >= values.max(axis=1) - 1e-9).all()
    inner, outer = analysis.value_interval(0.5), analysis.value_interval(0.9)
    assert outer[0] <= inner[0] <= inner[1] <= outer[1] and outer[0] <= analysis.value <= outer[1]
    np.testing.assert_allclose(analysis.exploration.sum(-1), 1)
    assert "nan" not in str(analysis).split() and json.dumps(analysis.to_dict(), allow_nan=False)


def test_bad_arguments_are_refused():
    statistics = bandit({"a": sample(5, 50), "b": sample(0, 50)})
    for options in ({"epsilon": -1}, {"delta": 0}, {"draws": 5}, {"shared_stages": "yes"}, {"reward_std": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            bp.analyze(statistics, **options)
    with pytest.raises(ValueError, match="read_episodes"):
        bp.analyze("log.csv")
    with pytest.raises(ValueError, match="action 'a' is 5, outside the declared range"):
        bp.analyze(bandit({"a": sample(5, 50)}, reward_range=(0, 1)))
    with pytest.raises(ValueError, match="level"):
        bp.analyze(statistics, draws=100).value_interval(0.999)


HOSTILE = ["=1+1", "<b>", "$x$", "$\\oops{$", "_low", "a\x1b[2Jb"]


@pytest.fixture(scope="module")
def hostile_log():
    generator = np.random.default_rng(0)
    state, action = generator.integers(len(HOSTILE), size=(2, 200))
    labels = np.array(HOSTILE, object)
    return pd.DataFrame(
        {"state": labels[state], "action": labels[action], "reward": generator.normal(3.0 * (state == action))}
    )


def test_labels_stay_text(hostile_log, tmp_path):
    analysis = bp.analyze(bp.read_episodes(hostile_log, horizon=1), draws=100, epsilon=0.0)
    assert "\x1b" not in str(analysis) and "=1+1" in str(analysis)
    for page in (analysis._repr_html_(), analysis.table._repr_html_(), analysis.table.head(6)._repr_html_()):
        assert "&lt;b&gt;" in page and "<b>" not in page and not re.search(r"\$[^<]", page)
    for suffix, read in (("csv", pd.read_csv), ("json", pd.read_json), ("parquet", pd.read_parquet)):
        analysis.export(tmp_path / f"policy.{suffix}")
        expected = {f"'{label}" if suffix == "csv" and label[0] == "=" else label for label in HOSTILE}
        assert set(read(tmp_path / f"policy.{suffix}")["state"]) == expected
    axes = analysis.plot()
    axes[0].figure.canvas.draw()
    shown = [*axes[1].get_yticklabels(), *axes[1].get_legend().get_texts()]
    assert {"$x$", "_low"} <= {text.get_text() for text in shown} and not any(text.get_parse_math() for text in shown)
    plt.close("all")


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    first, second, response = generator.choice([-1, 1], (3, 300))
    trial = pd.DataFrame({"a1": first, "r1": response, "a2": second, "y": generator.normal(first + second * response)})
    trial.to_csv("trial.csv", index=False)
    wide = ["analyze", "trial.csv", "--wide", "state=,a1+r1", "--wide", "action=a1,a2", "--column", "reward=y"]
    result = CliRunner().invoke(main, [*wide, "--only-tried", "--json", "--export", "policy.csv", "--plot", "plot.png"])
    report = json.loads(result.stdout)
    policy = pd.read_csv("policy.csv").set_index(["stage", "state"])["action"]
    assert [policy[0, "(start)"], policy[1, "1 & -1"], policy[1, "1 & 1"]] == [1, -1, 1]
    assert report["value"] == pytest.approx(2, abs=0.35) and (tmp_path / "plot.png").stat().st_size
    assert "Markov" in CliRunner().invoke(main, [*wide, "--draws", "100"]).stdout
    for arguments, message in (
        (wide[:2], "no column for"),
        ([*wide, "--export", "trial.csv"], "of their own"),
        ([*wide, "--export", "p.xlsx"], "must end in"),
    ):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 1 and message in result.stderr
