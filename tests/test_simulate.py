import subprocess
import sys
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest
import xarray as xr

import bayes_pips as bp
from bayes_pips.experiments import loop
from tests.oracles import Case, instance, reference

matplotlib.use("Agg")
DENSE = instance("dense")
GAMMA = reference("instances")["dense"]["gamma_lower"]
AGENTS = {"PIPS": bp.agents.PIPS(), "PSRL": bp.agents.PSRL(), "_$x$ <b>": bp.agents.Uniform()}


def simulate(mdp, agents, **options):
    return bp.simulate(mdp, agents, progress=False, **options)


@pytest.fixture(scope="module")
def runs():
    return simulate(DENSE, AGENTS, episodes=round(50 / GAMMA), seeds=[0, 2, 5], checkpoints=[300, 3000])


@pytest.fixture(scope="module")
def curve(runs):
    return bp.contraction(runs, progress=False)


def test_pips_contracts_fastest_and_below_the_optimal_rate(runs, curve):
    pips, psrl, uniform = curve["rate"].isel(episode=-1).median("seed").to_numpy()
    assert curve["reliable"].all() and psrl < uniform < pips < GAMMA and pips > 0.45 * GAMMA
    assert not runs["challenger_misses"].sel(agent="PIPS").any()
    assert runs["correct"].sel(agent="PIPS").isel(episode=-1).all()


def test_a_prior_for_an_agent_that_is_not_in_the_runs_is_refused(runs):
    with pytest.raises(ValueError, match="prior names 'psrl', but the agents in these runs are 'PIPS', 'PSRL'"):
        bp.contraction(runs, prior={"psrl": bp.priors.paper(2)})
    one = runs.sel(agent="PSRL", seed=0, episode=300)
    curve = bp.contraction(one, prior=dict.fromkeys(AGENTS, bp.priors.paper(2)), progress=False)
    assert (curve["prior_concentration"] == 2).all()


def test_the_curve_matches_plain_sampling(runs, curve):
    point = {"agent": "PSRL", "seed": 2, "episode": 3000}
    case = Case(
        *(runs[name].sel(point).to_numpy() for name in ("transition_counts", "reward_means")), bp.solve(DENSE).policy
    )
    hits = len(case.rejection(50_000, np.random.default_rng(0))[0])
    found = curve.sel(point)
    assert abs(found["log_prob"] - np.log(hits / 50_000)) < 4 * np.hypot(found["stderr"], hits**-0.5)
    assert found["rate"] == -found["log_prob"] / 3000
    assert bp.contraction(runs.sel(point), progress=False)["log_prob"].item() == found["log_prob"]


def test_uniform_episodes_follow_the_mdp(runs):
    last = runs.isel(agent=2, episode=-1)
    counts = last["transition_counts"].sum("seed").to_numpy()
    visits = counts.sum(-1, keepdims=True)
    assert (visits.sum((1, 2)) == 3 * last["episode"].item()).all()
    assert (abs(counts - visits * DENSE.transitions) <= 5 * np.sqrt(visits * DENSE.transitions) + 1).all()
    statistics = bp.statistics_of(last.sel(seed=0))
    assert (abs(statistics.reward_means - DENSE.rewards) * np.sqrt(statistics.visits) < 5 * 0.5).all()
    assert statistics.pooled_reward_std() == pytest.approx(0.5, rel=0.01)
    values = np.zeros(DENSE.states)
    for rows, means in zip(DENSE.transitions[::-1], DENSE.rewards[::-1], strict=True):
        values = (means + rows @ values).mean(-1)
    regret = last["regret"].mean().item() / last["episode"].item()
    assert regret == pytest.approx(bp.solve(DENSE).value - values[0], rel=0.01)


def test_performance_is_the_recommendations_share_of_the_optimal_value(runs):
    early = runs.sel(agent="PSRL", episode=300)
    values = [bp.evaluate(DENSE, policy) for policy in early["policy"]]
    np.testing.assert_allclose(early["performance"], np.divide(values, bp.solve(DENSE).value))


def test_a_run_depends_on_its_seed_alone_and_compiles_once(runs):
    compilations = loop._play._cache_size()
    alone = simulate(DENSE, AGENTS, episodes=3000, seeds=[5], checkpoints=[7, 1234], workers=1)
    for name in ("transition_counts", "reward_means", "policy"):
        xr.testing.assert_equal(alone[name].sel(seed=5, episode=3000), runs[name].sel(seed=5, episode=3000))
    simulate(DENSE, bp.agents.PIPS(inflation=0.5), episodes=10, seeds=1)
    assert loop._play._cache_size() == compilations


def test_the_rejection_cap_is_reported():
    agent = bp.agents.PIPS(
        challenger=bp.agents.RejectionChallenger(max_draws=5), learner=bp.agents.Hedge(), inflation=0
    )
    with pytest.warns(UserWarning, match="reached its cap"):
        capped = simulate(DENSE, agent, episodes=20_000, seeds=1, checkpoints=1)
    assert 5 * capped["challenger_misses"].item() <= capped["challenger_draws"].item() <= 5 * 20_000


def test_results_load_whole_with_their_configuration(runs, curve, tmp_path):
    for results in (runs, curve):
        bp.save(results, tmp_path / "results.nc")
        xr.testing.assert_identical(loaded := bp.load(tmp_path / "results.nc"), results)
        np.testing.assert_allclose(bp.mdp_of(loaded).transitions, DENSE.transitions)
    assert "inflation=0.25" in loaded["agent_settings"].sel(agent="PIPS").item()
    assert bp.plot_contraction(loaded).lines[-1].get_ydata()[0] == pytest.approx(GAMMA, rel=2e-3)


def test_unreadable_files_are_refused_and_a_failed_save_keeps_the_old_one(curve, tmp_path):
    path = tmp_path / "curve.nc"
    bp.save(curve, path)
    with pytest.raises(TypeError):
        bp.save(curve.assign_attrs(note={"not": "storable"}), path)
    assert bp.load(path).identical(curve) and len(list(tmp_path.iterdir())) == 1
    curve.assign_attrs(format_version=99).to_netcdf(path)
    with pytest.raises(ValueError, match="format version 99"):
        bp.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(ValueError, match="not a whole NetCDF"):
        bp.load(path)


def test_joined_runs_keep_one_configuration(runs):
    parts = [runs.isel(agent=[1], seed=[seed], episode=[0]) for seed in (0, 1)]
    assert bp.contraction(xr.concat(parts, "seed", data_vars="all"), progress=False).sizes["seed"] == 2
    parts[1] = parts[1].assign(mdp_reward_std=0.7)
    with pytest.raises(ValueError, match="mix several settings"):
        bp.contraction(xr.concat(parts, "seed", data_vars="all"))


def test_the_plot_keeps_names_as_text_and_marks_doubt(curve):
    doubtful = curve.copy(deep=True)
    doubtful["reliable"][0, 0, 0] = False
    texts = bp.plot_contraction(doubtful, bound=bp.lower_bound(DENSE)).get_legend().get_texts()
    shown = [text.get_text().lstrip("\N{ZERO WIDTH SPACE}") for text in texts]
    assert shown[:3] == [name.replace("$", r"\$") for name in AGENTS] and "not reliable" in shown[-1]


def test_a_file_of_format_1_still_opens_whole():
    runs = bp.load(Path(__file__).parent / "reference" / "format_1_runs.nc")
    statistics = bp.statistics_of(runs.sel(agent="Uniform", seed=0, episode=20))
    assert statistics.visits.sum() == 60 and bp.solve(bp.mdp_of(runs)).value == pytest.approx(1.8)
    case = Case(statistics.transition_counts, statistics.reward_means, np.zeros((3, 1), int), reward_std=1, shared=True)
    found = bp.contraction(runs, progress=False).sel(agent="Uniform", seed=0, episode=20)
    hits = len(case.rejection(50_000, np.random.default_rng(0))[0])
    assert abs(found["log_prob"] - np.log(hits / 50_000)) < 4 * np.hypot(found["stderr"], hits**-0.5)


def test_a_users_own_agent_runs():
    class First(bp.agents.Agent):
        def propose(self, state, knowledge, episode, key):
            return jax.numpy.zeros(knowledge.structure.available.shape[:2], "int32"), state

    counts = simulate(DENSE, First(), episodes=9, seeds=1)["transition_counts"].isel(episode=-1)
    assert counts.sel(action=0).sum() == counts.sum() == 27


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes"),
        ({"episodes": 2.5}, "episodes"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": 10**9}, "GB of memory"),
        ({"checkpoints": [11]}, "after the last episode"),
        ({"agents": {"a": bp.agents.PSRL}}, "such as agents.PIPS"),
        ({"agents": [bp.agents.PSRL()] * 2}, "same name"),
        ({"agents": bp.agents.PSRL(prior=bp.priors.paper(reward_range=(0, 0.5)))}, "prior rules out"),
        ({"agents": bp.agents.PSRL(prior=bp.priors.paper(support=np.eye(4)[:, None].repeat(3, 1)))}, "MDP can make it"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        simulate(DENSE, **({"agents": bp.agents.Uniform(), "episodes": 10, "seeds": 1} | options))


def test_help_imports_no_numerical_library():
    script = "import sys, bayes_pips.cli; assert not {'jax', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(("action", "message"), [(1, "unavailable action"), (2, "indices from 0 to 1")])
def test_an_answer_that_cannot_be_played_is_refused(action, message):
    class Stubborn(bp.agents.Uniform):
        def recommend(self, state, knowledge):
            return np.full((1, 1), action)

    mdp = bp.MDP([[[1.0], [1.0]]], [[0.5, -np.inf]], horizon=1)
    with pytest.raises(ValueError, match=message):
        bp.simulate(mdp, Stubborn(), episodes=1, seeds=1, progress=False)
