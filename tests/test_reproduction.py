"""Identification rates, shuffled actions, and `bayes-pips reproduce` at a tiny size."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy import stats

import bayes_pips as bp
from bayes_pips.cli import main
from bayes_pips.diagnostics.reproduction import cost_of
from bayes_pips.diagnostics.resampling_cost import counted_over_expected, resampling_cost
from bayes_pips.environments import shuffle_actions
from bayes_pips.experiments.records import mdp_variables
from tests.oracles import Case
from tests.promises import KINDS, task

DOCS = Path(__file__).parent.parent / "docs"
RUN = ("agent", "seed", "episode")


def scores(values, names=("$a$", "_b")):
    """Runs on a bandit whose best arm pays 0.8."""
    mdp = bp.MDP(np.ones((1, 1, 2, 1)), [[[0.8, 0.1]]])
    variables = {"value": values, "correct": values == 0.8, "performance": values / 0.8}
    coords = {"agent": list(names), "episode": 1 + np.arange(values.shape[2]), **mdp.problem.coords}
    return xr.Dataset({name: (RUN, column) for name, column in variables.items()} | mdp_variables(mdp), coords)


@pytest.mark.parametrize("level", [0.95, 0.5])
def test_the_intervals_are_wilsons(level):
    right = np.arange(12)[:, None] < np.arange(13)
    rates = bp.identification_rate(scores(np.where([right, ~right], 0.8, 0.0)), level=level).isel(agent=0)
    expected = [stats.binomtest(count, 12).proportion_ci(level, "wilson") for count in range(13)]
    for name in ("rate", "performance"):
        np.testing.assert_allclose(rates[name], np.arange(13) / 12)
        np.testing.assert_allclose(np.c_[rates[f"{name}_low"], rates[f"{name}_high"]], expected, atol=1e-12)


def test_epsilon_and_negative_values_and_a_selection():
    runs = scores(np.broadcast_to(np.reshape([0.8, 0.7, 0.1, -1.6], (4, 1)), (2, 4, 3)))
    rates = bp.identification_rate(runs.isel(agent=0, episode=0), epsilon=0.1).squeeze()
    assert rates["rate"] == 0.5 and rates["performance"] == pytest.approx(0)
    assert -2 < rates["performance_low"] < 0 < rates["performance_high"] < 1


def test_the_plot_shows_the_rates_under_the_agents_own_names():
    runs = scores(np.random.default_rng(0).choice([0.8, 0.1], (2, 9, 5)))
    ax = bp.plot_identification(runs, ax=Figure().subplots())
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], runs["correct"].mean("seed"))
    assert [(text.get_text(), text.get_parse_math()) for text in ax.legend_.texts] == [("$a$", False), ("_b", False)]


def test_runs_with_gaps_and_bad_settings_are_refused():
    runs = scores(np.full((2, 3, 4), 0.8))
    for given, options, message in [
        (runs.where(runs["episode"] < 4), {}, "lack a checkpoint"),
        (runs[["value"]], {}, "takes the runs from simulate"),
        (runs, {"level": 95}, "below 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            bp.identification_rate(given, **options)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_shuffling_only_renumbers_each_states_actions(kind):
    mdp = task(kind, 1)[0]
    shuffled = shuffle_actions(mdp, 3)

    def cells(each):
        tables = [each.rewards[..., None], each.transitions, each.continuation, each.transition_rewards]
        rows = [np.broadcast_to(table, each.transitions.shape) for table in tables if table is not None]
        return [[action.tolist() for action in state] for state in np.stack(rows).transpose(2, 3, 0, 1, 4).round(12)]

    assert cells(shuffled) != cells(mdp) and [*map(sorted, cells(shuffled))] == [*map(sorted, cells(mdp))]
    assert (shuffled.reward_std, shuffled.reward_range) == (mdp.reward_std, mdp.reward_range)


def test_shuffling_takes_away_the_first_actions_advantage():
    best = [shuffle_actions(bp.environments.moca(), seed).rewards[1, 1:].argmax(-1) for seed in range(40)]
    assert stats.chisquare(np.bincount(np.ravel(best))).pvalue > 0.001


def test_the_draws_to_find_an_alternative_match_numpy_rejection():
    moca = bp.environments.moca()
    visits = np.zeros(moca.available.shape)
    visits[0, 0], visits[1, 1:] = 400, 60
    counts, policy = np.round(visits[..., None] * moca.transitions), np.zeros((2, 9), np.int32)
    tables = {"transition_counts": counts, "reward_means": moca.rewards * (visits > 0), "policy": policy}
    tables["reward_squares"] = visits * (moca.rewards**2 + moca.reward_std**2)
    runs = xr.Dataset({name: ([*moca.problem.coords][: table.ndim], table) for name, table in tables.items()})
    runs = runs.expand_dims(agent=["any"], seed=range(8), episode=[4095]).assign(mdp_variables(moca))
    cost = resampling_cost(runs.assign_coords(moca.problem.coords))
    case = Case(counts, tables["reward_means"], policy, eta=1 / 8)
    found = len(case.rejection(10_000, np.random.default_rng(0))[1])
    estimate = cost["log_draws"].sel(posterior="inflated").mean()
    assert 100 < found < 3000 and estimate == pytest.approx(np.log(10_000 / found), abs=4 * (1 / found + 0.005) ** 0.5)
    assert cost["log_draws"].sel(posterior="plain").min() > 30
    ratio, stderr = counted_over_expected(cost)
    assert abs(np.log(ratio)) < 3 * stderr / ratio


def run(*arguments):
    return CliRunner().invoke(main, ["reproduce", *map(str, arguments)])


def test_a_tiny_reproduction_is_saved_and_then_only_redrawn(tmp_path):
    arguments = (tmp_path / "out", "--quick", "--environment", "moca", "--seeds", 2)
    summary = json.loads(run(*arguments, "--json").stdout)
    saved, moca = bp.load(tmp_path / "out" / "moca.nc"), summary["environments"]["moca"]
    assert list(moca["agents"]) == ["PIPS", "UCBVI", "PSRL", "SSR", "SharpPIPS"] and moca["episodes"] == 1500
    assert not saved["correct"].isel(episode=0).any() and cost_of(saved).sizes["agent"] == 3
    alone = bp.simulate(shuffle_actions(bp.environments.moca(), 1), bp.agents.SSR(), episodes=1500, seeds=[1])
    assert saved["performance"].sel(agent="SSR", seed=1)[-1] == alone["performance"][0, 0, -1]
    assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in summary["figures"])

    before = (tmp_path / "out" / "moca.nc").read_bytes()
    assert "read from the folder" in run(*arguments).stdout
    assert "another experiment or size" in run(tmp_path / "out").stderr
    assert (tmp_path / "out" / "moca.nc").read_bytes() == before and len([*(tmp_path / "out").iterdir()]) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--seeds 0", "seeds must be"), ("--seeds 1000000000000", "memory"), ("missing/out", "No such file")],
)
def test_refusals_write_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(*arguments.split())
    assert result.exit_code == 1 and message in result.stderr and not [*tmp_path.iterdir()]


def test_the_page_shows_what_the_saved_results_give(tmp_path):
    tables = run(shutil.copytree(DOCS / "reproduction", tmp_path / "copy")).stdout.strip().split("\n\n")[:3]
    for title, _, *rows in map(str.splitlines, tables):
        line = " | ".join([f"`{title.split(':')[0]}`", *(row.split()[-2] for row in rows)])
        assert "64 runs" in title and len(rows) == 5 and line in (DOCS / "benchmarks.md").read_text("utf-8")
