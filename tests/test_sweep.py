import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax.numpy as jnp
import psutil
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import bayes_pips as bp
from bayes_pips.experiments.continuing_loop import ContinuingRun
from bayes_pips.experiments.folders import RunFolder
from tests.interruptions import before_each_stretch, press_ctrl_c, watch_episodes
from tests.oracles import instance

DENSE = instance("dense")
MDPS = {"dense": DENSE, "../Dense": bp.MDP(DENSE.transitions, DENSE.rewards[::-1], reward_std=0.5)}
AGENTS = {"PSRL": bp.agents.PSRL(), "Uniform": bp.agents.Uniform()}
PRIORS = {"paper": None, "firm": {"dense": bp.priors.paper(2), "../Dense": bp.priors.paper(3)}}
SIZES = {"episodes": 300, "seeds": 3, "checkpoints": [100], "progress": False}


def sweep(mdps=MDPS, agents=AGENTS, **options):
    return bp.sweep(mdps, agents, **({"priors": PRIORS} | SIZES | options))


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        xr.testing.assert_identical(found[name], expected[name])


def after_saves(monkeypatch, count, action):
    write, saves = RunFolder.write, []

    def counted(*arguments):
        write(*arguments)
        saves.append(1)
        if len(saves) == count:
            action()

    monkeypatch.setattr(RunFolder, "write", counted)


@pytest.fixture(scope="module")
def whole():
    return sweep()


def test_each_run_is_the_one_that_its_seed_gives_alone(whole):
    for name, mdp in MDPS.items():
        agent = {"PSRL, firm": bp.agents.PSRL(prior=PRIORS["firm"][name])}
        alone = bp.simulate(mdp, agent, **(SIZES | {"seeds": [2]}))
        found = whole[name].sel(agent=["PSRL, firm"], seed=[2])
        assert (found["algorithm"].item(), found["prior"].item()) == ("PSRL", "firm")
        xr.testing.assert_identical(found.drop_vars(["algorithm", "prior"]), alone)


def test_the_results_are_saved_and_feed_contraction(whole, tmp_path):
    bp.save(whole["dense"].sel(seed=[0], episode=[100]), tmp_path / "runs.nc")
    curve = bp.contraction(bp.load(tmp_path / "runs.nc"), progress=False)
    assert (
        curve["prior_concentration"].max(["stage", "state", "action", "next_state"]).to_numpy().tolist() == [1, 2] * 2
    )
    assert (curve["log_prob"] <= 0).all()


def test_a_failed_sweep_has_saved_every_episode_and_does_only_the_rest(whole, tmp_path, monkeypatch):
    played = watch_episodes(monkeypatch)

    def fail_after_five(*_):
        if len(list(tmp_path.glob("*/*.npz"))) == 5:
            raise MemoryError

    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as pool, pytest.raises(MemoryError):
        before_each_stretch(patch, fail_after_five)
        sweep(folder=tmp_path, executor=pool)
    for _ in range(2):
        assert_same(sweep(folder=tmp_path), whole)
        assert sum(played) == 24 * 300
    with pytest.raises(ValueError, match=r"On the MDP 'dense'.*'PSRL, firm'.*prior.concentration has other values"):
        sweep(folder=tmp_path, priors={"firm": bp.priors.paper(3)})


def test_ctrl_c_keeps_every_run_level_and_saves_it(whole, tmp_path, monkeypatch):
    played = watch_episodes(monkeypatch)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=r"3 seeds, up to episode \d+ of 'dense'"):
        press_ctrl_c(patch, after=110)
        with ThreadPoolExecutor(1) as pool:
            kept = sweep(folder=tmp_path, executor=pool)
    reached = kept["dense"]["episode"][-1].item()
    assert kept["dense"].attrs["interrupted"] and 110 <= reached < 300 and sum(played) == 24 * reached
    xr.testing.assert_equal(kept["dense"], sweep(episodes=reached)["dense"])
    played.clear()
    assert_same(sweep(folder=tmp_path), whole)
    assert sum(played) == 24 * (300 - reached)


@pytest.fixture
def dask():
    """A scheduler and two worker processes on the loopback address. Nothing restarts a worker that dies."""
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=quiet)
    options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0 --no-nanny --nthreads 1 --memory-limit 0"
    command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options.split()]
    with cluster, Client(cluster) as client:
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=120)
            yield client, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_dask_workers_give_the_same_runs_even_if_one_is_lost(whole, dask, tmp_path, monkeypatch):
    client, (victim, _) = dask
    sockets = [each for pid in (os.getpid(), victim.pid) for each in psutil.Process(pid).net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    after_saves(monkeypatch, 3, victim.kill)
    # With no time between saves, each run is handed from worker to worker as it goes.
    found = sweep(agents=AGENTS["PSRL"], folder=tmp_path, executor=client, save_every=0)
    assert_same(found, {name: runs.isel(agent=[0, 1]) for name, runs in whole.items()})
    assert len(client.nthreads()) == 1
    xr.testing.assert_identical(regret(executor=client), regret())
    xr.testing.assert_identical(identify(executor=client), identify())


CONTINUING = bp.agents.UCRL2(), bp.agents.PSRL()


def regret(agents=CONTINUING, **options):
    sizes = {"steps": 6000, "seeds": 2, "checkpoints": [500, 3000], "progress": False}
    return bp.regret(bp.environments.river_swim(), agents, **(sizes | options))


def identify(**options):
    mdp = bp.MDP([[[1.0], [1.0]]], [[0.3, 0.7]], horizon=1, reward_std=0.5)
    settings = {"delta": 0.01, "agent": AGENTS["Uniform"], "stopping": bp.agents.ProvedStopping(), "seeds": 2}
    return bp.identify(mdp, progress=False, **(settings | options))


def test_an_identification_goes_on_from_its_folder(tmp_path, monkeypatch):
    direct, early = identify(), identify(max_episodes=37, folder=tmp_path)
    assert direct["stopped"].all() and not early["stopped"].any()
    played = watch_episodes(monkeypatch)
    for _ in range(2):
        xr.testing.assert_identical(identify(folder=tmp_path), direct)
        assert sum(played) == (direct["episodes"] - 37).sum()
    with pytest.raises(ValueError, match="delta was 0.01 and is now 0.1"):
        identify(folder=tmp_path, delta=0.1)
    with pytest.raises(ValueError, match="passed episode 37"):
        identify(folder=tmp_path, max_episodes=37)
    with pytest.raises(ValueError, match="holds a checkpoint of identify"):
        regret(folder=tmp_path)


def test_regret_goes_on_from_its_folder_and_survives_ctrl_c(tmp_path, monkeypatch):
    direct, play_through, once = regret(), ContinuingRun._play_through, threading.Lock()

    def interrupted(run, stops):
        if run.episodes and once.acquire(blocking=False):
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
        return play_through(run, stops.clip(max=max(run.episodes + 700, 500)))

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="only 2 seeds, up to step"):
        patch.setattr(ContinuingRun, "_play_through", interrupted)
        kept = regret(folder=tmp_path, workers=1)
    assert kept.attrs.pop("interrupted") and 500 < (reached := kept["step"][-1].item()) < 3000
    xr.testing.assert_identical(kept, regret(steps=reached, checkpoints=[500]))
    xr.testing.assert_identical(regret(folder=tmp_path), direct)
    with pytest.raises(ValueError, match="agent.delta was 0.05 and is now 0.5"):
        regret([bp.agents.UCRL2(delta=0.5)], folder=tmp_path)


def test_a_process_pool_runs_a_local_class_and_its_loss_does_not_stop_the_sweep(tmp_path, monkeypatch):
    class Fixed(bp.agents.Agent):
        action: int = 0

        def propose(self, state, knowledge, episode, key):
            return jnp.full((3, 4), self.action, jnp.int32), state

    options = {"agents": Fixed(action=2), "priors": {"closure": lambda problem: bp.priors.paper(2)(problem)}}
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        worker = pool.submit(os.getpid).result()
        after_saves(monkeypatch, 2, lambda: os.kill(worker, signal.SIGKILL))
        with pytest.warns(UserWarning, match="executor broke"):
            found = sweep(folder=tmp_path, executor=pool, **options)
    assert not found["dense"]["transition_counts"].sel(action=[0, 1]).any()
    assert_same(found, sweep(**options))


def test_a_pool_that_forks_is_not_allowed_to_hang(whole):
    pool = ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("fork"))
    with pool, pytest.warns(UserWarning, match="This pool forks"):
        assert_same(sweep(executor=pool), whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mdps": [DENSE]}, "dict from names to MDPs"),
        ({"mdps": {"dense": "moca"}}, "must be an MDP"),
        ({"priors": [bp.priors.paper()]}, "dict from names to priors"),
        ({"priors": {"own": {"dense": None}}}, "no entry for the MDP '../Dense'"),
        ({"agents": bp.agents.PSRL(prior=bp.priors.sparse())}, "prior of its own"),
        ({"priors": {"low": bp.priors.paper(reward_range=(0, 0.1))}}, "On the MDP 'dense'.*rules out"),
        ({"executor": 4}, "executor must be"),
        ({"seeds": 10**9}, "GB of memory"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sweep(**options)
