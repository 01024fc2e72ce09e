import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

import bayes_pips as bp
from bayes_pips.diagnostics import contraction as curves
from bayes_pips.experiments import runner, runs
from bayes_pips.experiments.recipes import differences, rebuilt, recipe
from bayes_pips.io.archives import read_archive, write_archive
from tests.interruptions import before_each_stretch, in_short_stretches, press_ctrl_c, watch_episodes
from tests.oracles import instance

DENSE = instance("dense")
AGENTS = {"PIPS": bp.agents.PIPS(), "../$x$": bp.agents.Uniform()}
SIZES = {"episodes": 400, "seeds": 2, "checkpoints": [30, 200]}


def simulate(agents=AGENTS, mdp=DENSE, **options):
    return bp.simulate(mdp, agents, progress=False, **(SIZES | options))


@pytest.fixture(scope="module")
def whole():
    return simulate()


def test_a_finished_run_extends_to_more_episodes_seeds_and_agents(whole, tmp_path, monkeypatch):
    simulate({"PIPS": AGENTS["PIPS"]}, episodes=123, seeds=[1], checkpoints=[30], folder=tmp_path / "new")
    played = watch_episodes(monkeypatch)
    for _ in range(2):
        xr.testing.assert_identical(simulate(folder=tmp_path / "new"), whole)
        assert sum(played) == 4 * 400 - 123
    xr.testing.assert_identical(simulate(mdp=bp.mdp_of(whole), folder=tmp_path / "new"), whole)
    assert [path.name for path in tmp_path.iterdir()] == ["new"]


def test_checkpoints_that_were_passed_are_replaced_or_refused(whole, tmp_path):
    first = simulate(episodes=200, checkpoints=2, folder=tmp_path)
    longer = simulate(checkpoints=2, folder=tmp_path)
    assert longer["episode"].to_numpy().tolist() == [2, 200, 400]
    xr.testing.assert_identical(longer.sel(episode=[200, 400]), whole.sel(episode=[200, 400]))
    xr.testing.assert_identical(simulate(episodes=200, checkpoints=2, folder=tmp_path), first)
    for options in ({}, {"episodes": 300, "checkpoints": 1}):
        with pytest.raises(ValueError, match=r"passed episode 30+ without recording it. They can give \[2, 200, 400\]"):
            simulate(folder=tmp_path, **options)


@pytest.mark.parametrize("with_folder", [False, True])
def test_ctrl_c_keeps_every_episode_played(with_folder, whole, tmp_path, monkeypatch):
    folder = tmp_path if with_folder else None
    played = watch_episodes(monkeypatch)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Interrupted. The result holds only 2 seeds"):
        press_ctrl_c(patch, after=60)
        kept = simulate(folder=folder)
    reached = kept["episode"][-1].item()
    assert kept.attrs.pop("interrupted") and 60 <= reached < 200 and sum(played) == 4 * reached
    if with_folder:
        xr.testing.assert_identical(simulate(folder=folder), whole)
        assert sum(played) == 4 * 400
    xr.testing.assert_identical(kept, simulate(episodes=reached, checkpoints=[30]))


def test_ctrl_c_keeps_the_estimates_made(whole, monkeypatch):
    runs, calls, estimate = whole.isel(agent=[1], seed=[0]), [], curves.estimate
    expected = bp.contraction(runs, progress=False)

    def second_is_interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return estimate(*arguments, **options)

    monkeypatch.setattr(curves, "estimate", second_is_interrupted)
    with pytest.warns(UserWarning, match="Interrupted after 1 of 3 estimates"):
        kept = bp.contraction(runs, progress=False, workers=1)
    xr.testing.assert_equal(kept.isel(episode=2), expected.isel(episode=2))
    assert kept.attrs["interrupted"] and kept["log_prob"][..., :2].isnull().all() and kept["reliable"].sum() == 1


def test_runs_too_large_to_advance_together_keep_their_finished_seeds(whole, monkeypatch):
    monkeypatch.setattr(runner, "_COHORT_BYTES", 1)
    xr.testing.assert_identical(simulate(workers=1), whole)
    played = watch_episodes(monkeypatch)
    press_ctrl_c(monkeypatch, after=50, when=lambda run: sum(played) > 800)
    with pytest.warns(UserWarning, match="only 1 seeds, up to episode 400"):
        xr.testing.assert_equal(simulate(workers=1), whole.isel(seed=[0]))


def test_a_run_that_dies_goes_on_from_its_last_save(whole, tmp_path, monkeypatch):
    folder = tmp_path / "runs"

    def copy_midway(run, _):
        if run.episodes >= 200 and not (tmp_path / "copy").exists():
            shutil.copytree(folder, tmp_path / "copy")
            before.append(sum(played))

    played, before = watch_episodes(monkeypatch), []
    in_short_stretches(monkeypatch)
    before_each_stretch(monkeypatch, copy_midway)
    simulate(folder=folder, save_every=0, workers=1)
    played.clear()
    xr.testing.assert_identical(simulate(folder=tmp_path / "copy"), whole)
    assert sum(played) == 4 * 400 - before[0] and before[0] >= 200 + 3 * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agents": {"PIPS": bp.agents.PIPS(inflation=0.5)}}, "agent.inflation was 0.25 and is now 0.5"),
        ({"agents": bp.agents.PIPS(learner=bp.agents.Hedge())}, "agent.learner was AdaHedge and is now Hedge"),
        ({"agents": bp.agents.PIPS(prior=bp.priors.paper(2)), "seeds": [9]}, "prior.concentration has other values"),
        ({"agents": bp.agents.PSRL(), "mdp": bp.MDP(DENSE.transitions, DENSE.rewards / 2)}, "mdp.reward has other"),
    ],
)
def test_other_settings_are_refused_by_name(options, message, tmp_path):
    simulate(folder=tmp_path, seeds=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        simulate(folder=tmp_path, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def wanderer(bias):
    class Wanderer(bp.agents.Agent):
        def init(self, knowledge):
            return {"key": jax.random.key(1), "none": None}

        def propose(self, state, knowledge, episode, key):
            kept, used = jax.random.split(state["key"])
            return jax.random.bernoulli(used, bias, (3, 4)).astype(jnp.int32), state | {"key": kept}

    return Wanderer()


def test_a_users_agent_resumes_until_its_code_changes(tmp_path):
    agent = wanderer(0.5)
    simulate(agent, episodes=200, folder=tmp_path)
    xr.testing.assert_identical(simulate(agent, folder=tmp_path), simulate(agent))
    with pytest.raises(ValueError, match="code of the agent or of its prior has changed"):
        simulate(wanderer(0.6), folder=tmp_path)


def test_a_sampled_prior_resumes_with_its_chain(tmp_path):
    def prior(problem):
        low = numpyro.sample("low", dist.Uniform(-1, 0))
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 1, 2, 1))).to_event(3))
        numpyro.sample("rewards", dist.Uniform(low, 1).expand((1, 1, 2)).to_event(3))

    options = {"agents": bp.agents.PSRL(prior=prior), "mdp": bp.MDP(np.ones((1, 2, 1)), [[0.6, 0.4]], horizon=1)}
    simulate(episodes=200, folder=tmp_path, **options)
    resumed, direct = (simulate(folder=folder, **options).drop_vars("prior_token") for folder in (tmp_path, None))
    xr.testing.assert_identical(resumed, direct)


def test_damaged_newer_and_foreign_checkpoints_are_named(tmp_path, monkeypatch):
    options = {"agents": bp.agents.Uniform(), "seeds": 1, "folder": tmp_path}
    simulate(**options)
    (file,) = tmp_path.iterdir()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="and by version 9"):
        patch.setattr(runs, "current_release", lambda: "version 9")
        simulate(episodes=410, **options)
    header, arrays = read_archive(file, "checkpoint")
    write_archive(file, "checkpoint", header, arrays | {"state/agent.extra": np.zeros(1)})
    with pytest.raises(ValueError, match=r"does not fit the agent.*agent.extra"):
        simulate(episodes=420, **options)
    write_archive(file, "checkpoint", header | {"format_version": 99}, arrays)
    with pytest.raises(ValueError, match="format version 99"):
        simulate(**options)
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(ValueError, match=f"{file.name} is not a whole saved checkpoint"):
        simulate(**options)
    with pytest.raises(ValueError, match="is a file"):
        simulate(folder=file)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "reference" / "format_1_checkpoint", tmp_path, dirs_exist_ok=True)
    played = watch_episodes(monkeypatch)
    counts = simulate(bp.agents.Uniform(), episodes=40, seeds=1, folder=tmp_path, checkpoints=[30])["transition_counts"]
    assert sum(played) == 10 and counts.sum() == 3 * (30 + 40) and (counts.diff("episode") >= 0).all()


def test_recipes_make_the_same_settings_again():
    lake = bp.from_gymnasium("FrozenLake-v1", horizon=3, check=False)
    agent = bp.agents.PIPS(prior=bp.priors.centred(lake, 2, support=lake), learner=bp.agents.Hedge(rate=3))
    made = recipe(agent, arrays := {})
    again = rebuilt(made, arrays)
    assert again.learner.rate == 3 and not differences(made, recipe(again), "agent")
    assert differences(recipe({"a": 1.0}), recipe({"a": 2.0}), "own") == ["own.['a'] was 1.0 and is now 2.0"]
    np.testing.assert_array_equal(again.prior.guess.transitions, lake.transitions)
