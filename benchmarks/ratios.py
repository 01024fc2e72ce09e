"""Speeds as ratios within one run, after compilation. Each function yields lines for `speed`."""

import os
import subprocess
import sys
import time

import jax
import numpy as np
import numpyro.distributions as dist

import bayes_pips as bp
from benchmarks.workloads import posterior_of


def cpu_seconds(call):
    started = time.process_time()
    call()
    return time.process_time() - started


def episode_cost(mdp, agent, episodes, seeds):
    bp.simulate(mdp, agent, episodes=2, seeds=seeds, progress=False)
    run = {"episodes": episodes, "seeds": seeds, "checkpoints": 1, "progress": False}
    return cpu_seconds(lambda: bp.simulate(mdp, agent, **run)) / episodes / seeds


def agents_against_psrl():
    for name, epsilon in (("moca", 0.0), ("river_swim", 0.0), ("river_swim", 0.05)):
        mdp, agents = getattr(bp.environments, name)(), (bp.agents.SharpPIPS, bp.agents.PIPS)
        psrl = episode_cost(mdp, bp.agents.PSRL(), 10_000, 8)
        sharp, paper = (episode_cost(mdp, agent(epsilon=epsilon), 10_000, 4) / psrl for agent in agents)
        yield f"{name}, ε = {epsilon:g}: PSRL {psrl * 1e6:.0f} µs; SharpPIPS {sharp:.1f}×; PIPS {paper:.1f}×"


def growth():
    for agent in (bp.agents.PSRL(), bp.agents.UCBVI(), bp.agents.SharpPIPS(hold=0.0)):
        costs = [episode_cost(bp.environments.random(states, 5, 10), agent, 200, 2) for states in (32, 64)]
        yield f"{type(agent).__name__}: from S = 32 to 64, the cost grows as S^{np.log2(costs[1] / costs[0]):.1f}"


def draws_against_numpyro():
    for name, mdp, draws in (
        ("RiverSwim", bp.environments.river_swim(), 2048),
        ("S = 30", bp.environments.random(30, 5, 20), 64),
    ):
        posterior = posterior_of(mdp, 100)
        counts, means = posterior.statistics.transition_counts, posterior.statistics.reward_means

        @jax.jit
        def theirs(key, counts=counts, means=means, draws=draws // 4, spread=mdp.reward_std / 10):
            rewards = dist.TruncatedNormal(means, spread, low=0.0, high=1.0).sample(key, (draws,))
            return dist.Dirichlet(1.0 + counts).sample(key, (draws,)), rewards

        calls = (lambda: jax.block_until_ready(theirs(jax.random.key(0))), lambda: posterior.sample(draws))  # noqa: B023
        peer, ours = (min(cpu_seconds(call) for _ in range(3)) for call in calls)
        yield f"{name}: posterior.sample gives {4 * peer / ours:.0f}× the draws of NumPyro's distributions"


_THROUGHPUT = """
import os, sys, time
os.sched_setaffinity(0, map(int, sys.argv[1:]))
import bayes_pips as bp
mdp, agent = bp.environments.river_swim(), bp.agents.PSRL()
bp.simulate(mdp, agent, episodes=2, seeds=64, progress=False)
for checkpoints in (1, 20):
    started = time.perf_counter()
    bp.simulate(mdp, agent, episodes=5000, seeds=64, checkpoints=checkpoints, progress=False)
    print(time.perf_counter() - started)
"""


def two_cores():
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    outputs = [subprocess.check_output([sys.executable, "-c", _THROUGHPUT, *cores[:count]]) for count in (1, 2)]
    one, two = (np.array(output.split(), float) for output in outputs)
    yield "Two cores give {:.2f}× the throughput of one, and {:.2f}× with 20 checkpoints".format(*(one / two))
