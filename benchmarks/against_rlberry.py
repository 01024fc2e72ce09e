"""Episodes per CPU second of PSRL and UCBVI, here and in rlberry 0.5.0.

Ours are timed after compilation, with the default checkpoints.
rlberry needs an environment of its own:

    python3.10 -m venv .venv-rlberry
    .venv-rlberry/bin/pip install rlberry==0.5.0 gymnasium==0.29.1 numba
    python -m benchmarks.against_rlberry .venv-rlberry/bin/python [PSRL] [UCBVI]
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
from rlberry.agents.ucbvi import UCBVIAgent
from rlberry.envs.finite import FiniteMDP

name, transitions, rewards, horizon, episodes = json.load(sys.stdin)
world = FiniteMDP(np.array(rewards), np.array(transitions))
agent = {"PSRL": PSRLAgent, "UCBVI": UCBVIAgent}[name](world, horizon=horizon, gamma=1.0, stage_dependent=True)
agent.fit(20)
started = time.process_time()
agent.fit(episodes)
print(episodes / (time.process_time() - started))
"""
# The states, actions and horizon of a random MDP, and the episodes of each run on it.
EPISODES = {"PSRL": {(7, 2, 12): 2_000, (26, 6, 18): 200}, "UCBVI": {(7, 2, 12): 2_000, (26, 6, 18): 500}}


def ours(name, mdp, episodes, seeds):
    agent = getattr(bp.agents, name)()
    bp.simulate(mdp, agent, episodes=20, seeds=seeds, progress=False)
    started = time.process_time()
    bp.simulate(mdp, agent, episodes=episodes, seeds=seeds, progress=False)
    return episodes * seeds / (time.process_time() - started)


def theirs(python, name, mdp, episodes):
    task = json.dumps([name, mdp.transitions[0].tolist(), mdp.rewards[0].tolist(), mdp.horizon, episodes])
    finished = subprocess.run([python, "-c", PEER], input=task, capture_output=True, text=True, check=True)
    return float(finished.stdout.split()[-1])


def compare(python, agents=tuple(EPISODES)):
    """Yields a dict for each agent and MDP. `python` is the interpreter that has rlberry."""
    for name in agents:
        for sizes, episodes in EPISODES[name].items():
            mdp, title = bp.environments.random(*sizes, stationary=True), "S = {}, A = {}, H = {}".format(*sizes)
            peer = theirs(python, name, mdp, episodes)
            many, one = (ours(name, mdp, episodes, seeds) for seeds in (64, 1))
            speeds = {"rlberry": peer, "many_seeds": many, "one_seed": one}
            yield {"agent": name, "mdp": title, **speeds, "many_ratio": many / peer, "one_ratio": one / peer}


if __name__ == "__main__":
    for row in compare(sys.argv[1], sys.argv[2:] or EPISODES):
        line = "{agent}, {mdp}: rlberry {rlberry:,.0f}; 64 seeds {many_seeds:,.0f} ({many_ratio:.1f}×)"
        print(f"{line}; one seed {{one_ratio:.1f}}×".format(**row), flush=True)
