"""Are the memory limits true? python -m benchmarks.memory_limits [WORD ...]. It needs Linux.

A call is refused when the largest size that it announces is above the limit. So, whatever the limit, nothing that is
accepted passes it if the call's peak is at most that size, and nothing is refused needlessly if it is at least half.
Each row runs in a new process. Its peak counts from what that held before the call, inputs included.
"""

import re
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

import bayes_pips as bp
from bayes_pips import memory
from benchmarks.large_mdps import random_sparse
from benchmarks.workloads import QUIET, posterior_of, with_clear_gaps


def dense_arrays(states):
    rows = np.random.default_rng(0).dirichlet(np.ones(states), (states, 4))
    return rows, rows[..., 0]


def chain(states, horizon):
    return bp.MDP(*(part[:, :2] for part in dense_arrays(states)), horizon=horizon, order="state-first")


def declared(mdp):
    return bp.priors.paper(support=mdp, shared_stages=True)


def table(rows, states=20, horizon=10):
    generator, index = np.random.default_rng(0), np.arange(rows)
    columns = {"episode": index // horizon, "step": index % horizon, "state": generator.integers(states, size=rows)}
    return pd.DataFrame(columns | {"action": generator.integers(4, size=rows), "reward": generator.random(rows)})


def saved(name, write):
    path = Path(tempfile.mkdtemp(), name)
    write(path)
    return path


def removed_after(read, path):
    try:
        read(path)
    finally:
        path.unlink()


def simulated(mdp, agent, **options):
    return bp.simulate(mdp, agent, **({"episodes": 3, "seeds": 2} | QUIET | options))


def new_study(states):
    return bp.Study(states, 4, 20, epsilon=0.1, reward_std=1)


def estimated(posterior, **options):
    bp.error_probability(posterior, posterior.recommend(), target_stderr=0.3, **options)


# From a size to an input, the call on it, and the sizes.
GRID = {
    "MDP, dense": (dense_arrays, lambda arrays: bp.MDP(*arrays, horizon=5), (1000, 1600)),
    "environments.random": (int, lambda states: bp.environments.random(states, 4, 10), (300, 500)),
    "mdp.transitions": (random_sparse, lambda mdp: mdp.transitions, (5000, 8000)),
    "solve, by horizon": (int, lambda horizon: bp.solve(chain(10, horizon)), (10**6, 2 * 10**6)),
    "simulate, by horizon": (
        int,
        lambda horizon: simulated(chain(5, horizon), bp.agents.PSRL()),
        (10**5, 2 * 10**5),
    ),
    "simulate, flat prior": (random_sparse, lambda mdp: simulated(mdp, bp.agents.PSRL()), (300, 450)),
    "simulate, UCBVI": (random_sparse, lambda mdp: simulated(mdp, bp.agents.UCBVI()), (300, 450)),
    "simulate, SharpPIPS": (random_sparse, lambda mdp: simulated(mdp, bp.agents.SharpPIPS()), (200, 300)),
    "simulate, sparse": (
        random_sparse,
        lambda mdp: simulated(mdp, bp.agents.PSRL(prior=declared(mdp))),
        (20_000, 40_000),
    ),
    "simulate, by seeds": (
        int,
        lambda seeds: simulated(bp.environments.random(20, 4, 20), bp.agents.Uniform(), episodes=200, seeds=seeds),
        (500, 1000),
    ),
    "regret, by checkpoints": (
        int,
        lambda count: bp.regret(
            bp.environments.river_swim(), bp.agents.UCRL2(), steps=count, seeds=20, checkpoints=count, **QUIET
        ),
        (50_000,),
    ),
    "identify": (
        lambda states: with_clear_gaps(states, 4, 5),
        lambda mdp: bp.identify(mdp, delta=0.1, epsilon=0.1, max_episodes=10, **QUIET),
        (300, 500),
    ),
    "Study": (int, new_study, (900,)),
    "Study.ask": (new_study, bp.Study.ask, (400, 600)),
    "error_probability": (lambda states: posterior_of(with_clear_gaps(states, 4, 5), 2000), estimated, (60,)),
    "sample": (
        lambda draws: (posterior_of(with_clear_gaps(30, 5, 20), 100), draws),
        lambda given: given[0].sample(given[1]),
        (1000, 2000),
    ),
    "predictive_check": (
        lambda draws: (posterior_of(with_clear_gaps(30, 5, 20), 100), draws),
        lambda given: bp.predictive_check(given[0], draws=given[1]),
        (300, 600),
    ),
    "read_episodes, CSV": (
        lambda rows: saved("log.csv", lambda path: table(rows).to_csv(path, index=False)),
        lambda path: removed_after(bp.read_episodes, path),
        (5 * 10**6,),
    ),
    "read_episodes, Parquet": (
        lambda rows: saved("log.parquet", table(rows).to_parquet),
        lambda path: removed_after(bp.read_episodes, path),
        (5 * 10**6, 10**7),
    ),
    "read_mdp, npz": (
        lambda states: saved(
            "mdp.npz",
            lambda path: np.savez(path, **dict(zip(("transitions", "rewards"), dense_arrays(states), strict=True))),
        ),
        lambda path: removed_after(lambda path: bp.read_mdp(path, horizon=5), path),
        (1400,),
    ),
}


class Largest(float):
    """A limit that refuses nothing, and notes the largest size that it is compared with."""

    size = 0.0

    def __lt__(self, size):
        self.size = max(self.size, size)
        return False


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, size):
    warnings.simplefilter("ignore")
    make, call, _ = GRID[name]
    # A small call first loads the libraries.
    bp.solve(bp.environments.moca())
    given, limit = make(size), Largest(memory.memory_limit())
    memory.memory_limit = lambda: limit
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    call(given)
    peak = resident("VmHWM") - before
    verdict = "too low" if peak > limit.size else "too high" if 2 * peak < limit.size else "true"
    return f"| {name} | {size:,} | {limit.size / 1e9:.2f} | {peak / 1e9:.2f} | {verdict} |"


def main():
    print("| Call | Size | Announced, GB | Peak, GB | The limit is |")
    rows = [(name, size) for name, (*_, sizes) in GRID.items() for size in sizes]
    rows = [row for row in rows if len(sys.argv) == 1 or any(word in row[0] for word in sys.argv[1:])]
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in pool.map(measure, *zip(*rows, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
