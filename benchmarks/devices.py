"""The same calls on JAX's default device and on the CPU: python -m benchmarks.devices

Each device has a new process. Times are wall-clock seconds, with compilation and without.
"""

import os
import subprocess
import sys
import time

import jax

import bayes_pips as bp
from tests.discounted import sparse_arrays
from tests.oracles import Case

QUIET = {"progress": False}


def calls():
    large, moca = bp.environments.random(30, 5, 20), bp.environments.moca()
    discounted, case = (
        bp.MDP(*sparse_arrays(10_000), discount=0.99, order="state-first"),
        Case.from_reference("dense_deep"),
    )

    def regret(mdp, agent, episodes, seeds):
        return bp.simulate(mdp, agent, episodes=episodes, seeds=seeds, checkpoints=1, **QUIET)["regret"].mean().item()

    return {
        "PSRL, S = 30, 256 seeds of 200 episodes": lambda: regret(large, bp.agents.PSRL(), 200, 256),
        "UCBVI, likewise": lambda: regret(large, bp.agents.UCBVI(), 200, 256),
        "SharpPIPS on MOCA, one seed of 2,000": lambda: regret(moca, bp.agents.SharpPIPS(), 2000, 1),
        "error_probability, 108 parameters": lambda: (
            bp.error_probability(case.posterior(), case.policy, **QUIET).log_prob
        ),
        "solve, discounted, 10,000 states": lambda: bp.solve(discounted).value,
    }


def main():
    if "--here" not in sys.argv:
        for platform in ({}, {"JAX_PLATFORMS": "cpu"}):
            subprocess.run([sys.executable, "-m", "benchmarks.devices", "--here"], env=os.environ | platform)
        return
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}", flush=True)
    for name, call in calls().items():
        seconds = []
        for _ in range(2):
            started, result = time.perf_counter(), call()
            seconds.append(time.perf_counter() - started)
        print(f"{name}: {seconds[0]:.1f} and {seconds[1]:.2f} s, giving {result:.8g}", flush=True)


if __name__ == "__main__":
    main()
