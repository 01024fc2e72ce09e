"""Runs on continuing tasks. Most share the notebook's RiverSwim, so that they compile once."""

import json

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy.stats import truncnorm

import bayes_pips as bp
from bayes_pips.agents.continuing import ContinuingAgent, Plan
from bayes_pips.cli import main
from bayes_pips.experiments import continuing_loop
from bayes_pips.experiments.continuing_loop import ContinuingRun

RIVER = bp.environments.river_swim(6, advance=0.35, last_fall_back=0.05, reward_std=0)
AGENTS = {"UCRL2": bp.agents.UCRL2(), "PSRL": bp.agents.PSRL()}


def regret(mdp=RIVER, agents=AGENTS, **options):
    return bp.regret(mdp, agents, **{"steps": 100, "seeds": 1, "progress": False} | options)


@pytest.fixture(scope="module")
def runs():
    return regret(steps=100_000, seeds=24)


@pytest.mark.parametrize(
    ("agent", "means", "deviations"),
    [("UCRL2", [8535, 30636, 44191], [10, 1861, 5785]), ("PSRL", [278, 348, 342], [125, 181, 245])],
)
def test_regret_agrees_with_ten_seeds_of_statisticalrl(runs, agent, means, deviations):
    ours = runs["regret"].sel(agent=agent, step=[10_000, 50_000, 100_000])
    error = np.sqrt(np.square(deviations) / 10 + ours.var("seed", ddof=1) / 24)
    assert (abs(ours.mean("seed") - means) < 3.5 * error).all()


def test_regret_episodes_and_bounds_follow_their_definitions(runs):
    steps, length = runs["step"], bp.diameter(RIVER)
    earned = (runs["visits"] * RIVER.rewards[0]).sum(["state", "action"])
    assert float(runs["gain"]) == pytest.approx(0.85715, abs=1e-6) and not runs["unconverged"].any()
    assert (runs["visits"].sum(["state", "action"]) == steps).all()
    np.testing.assert_allclose(runs["regret"], -earned + steps * runs["gain"], atol=1e-6)
    noise = (runs["regret"] - runs["pseudo_regret"]).isel(step=-1)
    assert abs(noise.mean()) < 4 * noise.std() / noise.size**0.5 + bp.solve_average_reward(RIVER).span
    assert (runs["episodes"].sel(agent="UCRL2") <= 12 * np.log2(8 * steps / 12)).all()
    # Episodes that grow by at most one step cover at most k(k + 1)/2 steps.
    assert ((runs["episodes"].sel(agent="PSRL") + 0.5) ** 2 >= 2 * steps).all()
    np.testing.assert_allclose(runs["sqrt_bound"], 34 * length * 6 * np.sqrt(2 * steps * np.log(steps / 0.05)))
    np.testing.assert_allclose(runs["log_bound"], (34 * length * 6) ** 2 * 2 * np.log(steps / 0.05) / 0.1 + steps / 10)


def test_a_run_depends_on_its_seed_alone_and_nothing_recompiles(runs):
    compilations = continuing_loop._play._cache_size()
    alone = regret(steps=4000, seeds=[17], checkpoints=[*range(1, 70), 255, 256, 257, 2000])
    for name in ("regret", "visits", "policy", "episodes"):
        xr.testing.assert_equal(alone[name].sel(step=[2000, 4000]), runs[name].sel(seed=[17], step=[2000, 4000]))
    regret(agents=bp.agents.UCRL2(delta=1e-3), epsilon=0.5)
    assert continuing_loop._play._cache_size() == compilations
    # No pair is played more often within an episode than before it.
    single = alone.sel(agent="UCRL2", seed=17, step=slice(1, 69))
    ends = single["visits"].to_numpy()[np.diff(single["episodes"], append=0) != 0]
    assert (np.diff(ends, axis=0) <= np.maximum(ends[:-1], 1)).all()


def test_the_rewards_unit_changes_only_the_regrets_unit(runs):
    shifted = bp.MDP(RIVER.transitions[0], 64 * RIVER.rewards[0] - 16, reward_std=0)
    found = regret(shifted, bp.agents.UCRL2(), steps=50_000, seeds=4, checkpoints=25)
    for name in ("regret", "sqrt_bound", "log_bound"):
        xr.testing.assert_allclose(found[name], 64 * runs.reindex_like(found[["regret"]])[name])


def test_ucrl2_stays_optimistic_under_heavy_reward_noise():
    # With the radius for rewards in [0, 1], an unlucky first reward hides the better action for good.
    rows = np.broadcast_to(RIVER.transitions[0, :, 1:], (6, 2, 6))
    noisy = bp.MDP(rows, np.tile([0.3, 0.9], (6, 1)), reward_std=100)
    found = regret(noisy, bp.agents.UCRL2(), steps=20_000, seeds=16, checkpoints=1)
    assert (found["visits"].sel(state=5) > 4000).all()
    assert 0.5 < found["regret"].std() / (100 * 20_000**0.5) < 1.6


class Swimmer(ContinuingAgent):
    def plan(self, knowledge, previous, step, key):
        return Plan(np.tile([1.0, 3.0], (6, 1)), converged=step > 1)


def test_an_agent_of_your_own_may_randomise_and_a_planner_that_gives_up_is_reported():
    with pytest.warns(UserWarning, match="Swimmer's planner did not finish.* in 30 episodes"):
        shares = regret(agents=Swimmer(), steps=20_000, seeds=30)["visits"].isel(agent=0, step=-1) / 20_000
    stationary = np.linalg.matrix_power(np.array([0.25, 0.75]) @ RIVER.transitions[0], 4096)[0]
    assert (abs(shares.mean("seed") - np.outer(stationary, [0.25, 0.75])) < 4 * shares.std("seed") / 30**0.5).all()


def test_restarts_unavailable_actions_support_and_transition_rewards():
    # Betting from state 0 earns 4 a step on average, and quitting 3. State 2 is entered only as an episode ends.
    columns = ([0, 0, 0, 1, 3], [0, 0, 1, 0, 1], [1, 2, 2, 2, 0], [0.5, 0.5, 1, 1, 1], [0, -2, 3, 14, 4])
    labels = {"state_labels": range(4), "action_labels": ["bet", "quit"], "initial": [0.8, 0, 0, 0.2]}
    mdp = bp.MDP.from_outcomes(*columns, terminated=[0, 1, 1, 1, 0], **labels)
    prior = bp.priors.paper(support=mdp, known_rewards=mdp)
    found = regret(mdp, bp.agents.UCRL2(prior=prior), steps=200_000, seeds=8, checkpoints=[100_000])
    late = found["regret"].diff("step")
    assert float(found["gain"]) == pytest.approx(4) and (abs(late.mean("seed")) < 4 * late.std() / 8**0.5).all()
    assert (found["policy"].sel(state=0) == 0).all() and not found["visits"].to_numpy()[..., ~mdp.available].any()


def test_a_sampled_prior_learns_as_its_closed_form_does():
    def flat_in_disguise(problem):
        numpyro.deterministic("transitions", np.ones((1, 3, 1)))
        numpyro.deterministic("rewards", numpyro.sample("means", dist.Uniform(0, 1).expand([1, 3])))

    means, steps = np.array([0.2, 0.5, 0.8]), 200
    bandit = bp.MDP(np.ones((1, 3, 1)), [means], reward_std=0.5)
    ours = regret(bandit, bp.agents.PSRL(prior=flat_in_disguise), steps=steps, seeds=40, checkpoints=1)["pseudo_regret"]
    generator, exact = np.random.default_rng(0), []
    for _ in range(60):
        visits, sums, length = np.zeros(3), np.zeros(3), 0
        while visits.sum() < steps:
            centre, spread = sums / np.maximum(visits, 1), 0.5 / np.sqrt(np.maximum(visits, 1e-8))
            arm = truncnorm.ppf(generator.random(3), -centre / spread, (1 - centre) / spread, centre, spread).argmax()
            length = min(length + 1, max(visits[arm], 1), steps - visits.sum())
            visits[arm] += length
            sums[arm] += generator.normal(length * means[arm], 0.5 * length**0.5)
        exact.append(visits @ (0.8 - means))
    assert abs(ours.mean() - np.mean(exact)) < 3.5 * np.sqrt(ours.var() / 40 + np.var(exact) / 60) < 8


def test_mistakes_are_named():
    trap = bp.environments.combination_lock(3, 2)
    for options, message in [
        ({"agents": bp.agents.PIPS()}, "no form for continuing tasks"),
        ({"mdp": bp.environments.moca()}, "stationary"),
        ({"mdp": trap}, "not communicating: no policy leads from state 2 to state 0.*weakly_communicating"),
        ({"mdp": bp.MDP(np.eye(2)[:, None], [[0], [1]]), "weakly_communicating": True}, "depends on the start"),
        ({"agents": bp.agents.UCRL2(prior=bp.priors.paper(reward_range=(0, 0.5)))}, "prior rules out"),
        ({"steps": 0}, "steps must be"),
        ({"steps": 2**40}, "steps must be at most"),
        ({"checkpoints": [101]}, "after the last step"),
        ({"epsilon": 0}, "epsilon"),
        ({"seeds": 10**10}, "GB of memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            regret(**options)
    with pytest.raises(ValueError, match="UCRL2 is for continuing tasks.*regret"):
        bp.simulate(RIVER, bp.agents.UCRL2(), episodes=1, seeds=1, progress=False)
    with pytest.raises(ValueError, match="schedule"):
        bp.agents.ContinuingPSRL(schedule="weekly")
    with pytest.raises(ValueError, match="delta"):
        bp.agents.UCRL2(delta=0)


def test_a_weakly_communicating_mdp_runs_on_request_without_bounds():
    rows = RIVER.transitions[0].copy()
    rows[1] = np.eye(6)[[1, 2]]
    found = regret(bp.MDP(rows, RIVER.rewards[0], reward_std=0), steps=20_000, seeds=4, weakly_communicating=True)
    assert "sqrt_bound" not in found and found["pseudo_regret"].sel(agent="PSRL").max() < 2000
    assert bp.plot_regret(found, ax=Figure().subplots()).get_yscale() == "linear"


def test_saved_runs_plot_with_their_bounds_and_plain_names(runs, tmp_path):
    bp.save(runs.assign_coords(agent=["$x^$", "_hidden"]), tmp_path / "runs.nc")
    loaded = bp.load(tmp_path / "runs.nc")
    ax = bp.plot_regret(loaded, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == ["$x^$", "_hidden"]
    expected = [*runs["regret"].mean("seed"), runs["sqrt_bound"], runs["log_bound"]]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    assert bp.solve_average_reward(bp.mdp_of(loaded)).gain == pytest.approx(float(runs["gain"]))
    assert len(bp.plot_regret(runs.sel(agent="PSRL", seed=0), bounds=False, ax=Figure().subplots()).lines) == 1


def test_the_command_gives_the_same_numbers(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("river.npz", transitions=RIVER.transitions[0], rewards=RIVER.rewards[0])
    result = CliRunner().invoke(main, "regret river.npz --reward-std 0 --steps 4000 --seeds 3 --checkpoints 2 --json")
    summary = json.loads(result.stdout)
    expected = runs["regret"].sel(seed=[0, 1, 2], step=[2000, 4000]).mean("seed").to_numpy().ravel()
    np.testing.assert_allclose([row["regret"] for row in summary["curves"]], expected)
    assert summary["diameter"] == pytest.approx(bp.diameter(RIVER)) and (tmp_path / "river-regret.png").exists()
    table = CliRunner().invoke(main, "regret river.npz --agent ucrl2 --steps 10 --seeds 1 --no-bounds --save r.nc")
    assert "gain ρ* = 0.85715\n" in table.stdout and bp.load("r.nc").sizes["step"] == 10
    refused = CliRunner().invoke(main, "regret combination_lock")
    assert refused.exit_code == 1 and "--weakly-communicating" in refused.stderr


def test_an_interrupted_command_keeps_the_whole_files_of_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["regret", "river_swim", "--agent", "ucrl2", "--seeds", "1", "--save", "runs.nc", "--folder", "kept"]
    assert CliRunner().invoke(main, [*arguments, "--steps", "100"]).exit_code == 0
    before, play_through = {path: path.read_bytes() for path in tmp_path.glob("*.*")}, ContinuingRun._play_through

    def interrupted(run, stops):
        if run.episodes > 1000 and stops[-1] > run.episodes:
            raise KeyboardInterrupt
        return play_through(run, stops.clip(max=run.episodes + 1000))

    monkeypatch.setattr(ContinuingRun, "_play_through", interrupted)
    assert CliRunner().invoke(main, [*arguments, "--steps", "5000"]).exit_code == 130
    assert len(before) == 2 and all(path.read_bytes() == content for path, content in before.items())
    assert 1000 < bp.load("runs-interrupted.nc")["step"][-1] < 5000
