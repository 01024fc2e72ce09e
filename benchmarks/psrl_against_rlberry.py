"""Episodes per CPU second of PSRL, here and in rlberry 0.5.0, after compilation.

rlberry needs an environment of its own:

    python3.10 -m venv .venv-rlberry
    .venv-rlberry/bin/pip install rlberry==0.5.0 gymnasium==0.29.1 numba
    python -m benchmarks.psrl_against_rlberry .venv-rlberry/bin/python
"""

import json
import subprocess
import sys
import time

import bayes_pips as bp

PEER = """
import json, sys, time
import numpy as np
from rlberry.agents.psrl import PSRLAgent
from rlberry.envs.finite import FiniteMDP

transitions, rewards, horizon, episodes = json.load(sys.stdin)
agent = PSRLAgent(FiniteMDP(np.array(rewards), np.array(transitions)), horizon=horizon, gamma=1.0, stage_dependent=True)
agent.fit(20)
started = time.process_time()
agent.fit(episodes)
print(episodes / (time.process_time() - started))
"""


def ours(mdp, episodes, seeds):
    bp.simulate(mdp, bp.agents.PSRL(), episodes=20, seeds=1, progress=False)
    started = time.process_time()
    bp.simulate(mdp, bp.agents.PSRL(), episodes=episodes, seeds=seeds, checkpoints=1, progress=False)
    return episodes * seeds / (time.process_time() - started)


def theirs(python, mdp, episodes):
    task = json.dumps([mdp.transitions[0].tolist(), mdp.rewards[0].tolist(), mdp.horizon, episodes])
    finished = subprocess.run([python, "-c", PEER], input=task, capture_output=True, text=True, check=True)
    return float(finished.stdout.split()[-1])


def main(python):
    cases = {
        "RiverSwim": (bp.environments.river_swim(), 10_000),
        "Random, S = 30, A = 5, H = 20": (bp.environments.random(30, 5, 20, stationary=True), 300),
    }
    for name, (mdp, episodes) in cases.items():
        peer = theirs(python, mdp, episodes)
        many, one = ours(mdp, episodes, 64), ours(mdp, episodes, 1)
        print(f"{name}: rlberry {peer:,.0f}; 64 seeds {many:,.0f} ({many / peer:.1f}×); one seed {one / peer:.1f}×")


if __name__ == "__main__":
    main(sys.argv[1])
