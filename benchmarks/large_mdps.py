"""Time and peak memory on large sparse MDPs: python -m benchmarks.large_mdps [--sepsis DYNAMICS.npz] [WORD ...]

Each row runs in a new process, so its time includes compilation. Words pick rows.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import sparse

import bayes_pips as bp

HORIZON, EPISODES, SEEDS = 50, 200, 2


def random_sparse(states, actions=4, successors=4, resets=0):
    """Each action has a few random successors. In `resets` states, the first action can lead to any state."""
    generator, pairs = np.random.default_rng(0), states * actions
    rows = np.r_[np.repeat(range(pairs), successors), np.repeat(actions * np.arange(resets), states)]
    columns = np.r_[generator.integers(states, size=pairs * successors), np.tile(np.arange(states), resets)]
    weights = sparse.csr_array((generator.exponential(size=len(rows)), (rows, columns)), (pairs, states))
    transitions = sparse.diags_array(1 / weights.sum(1)) @ weights
    return bp.MDP(transitions, generator.random((states, actions)), horizon=HORIZON, order="state-first")


def sepsis(path):
    ignored = ["expert_policy", "state_cluster_centers", "sofa_scores"]
    return bp.read_mdp(path, horizon=HORIZON, terminal_states=[713, 714], ignore=ignored)


def simulated(mdp, agent, folder):
    runs = bp.simulate(mdp, agent, episodes=EPISODES, seeds=SEEDS, progress=False)
    bp.save(runs, folder / "runs.nc")
    last = bp.statistics_of(bp.load(folder / "runs.nc").isel(agent=0, seed=0, episode=-1))
    assert last.visits[0].sum() == EPISODES


def played(mdp, policy, generator):
    outcomes, state = mdp.outcomes.listed(), generator.choice(mdp.states, p=mdp.initial)
    for step, actions in enumerate(policy):
        own = outcomes.select(np.flatnonzero((outcomes.state == state) & (outcomes.action == actions[state])))
        _, _, action, following, _, reward, ended = own.select(generator.choice(len(own.state), p=own.probability))
        yield {"step": step, "state": state, "action": action, "reward": reward, "next_state": following, "done": ended}
        if ended:
            return
        state = following


def studied(mdp, agent, folder):
    study = bp.Study.from_problem(mdp.problem, agent=agent, epsilon=0.1)
    for episode in range(20):
        study.tell(list(played(mdp, study.ask(), np.random.default_rng(episode))))
    assert not study.should_stop()
    study.save(folder / "study")
    assert bp.Study.load(folder / "study").episodes == 20


def measure(make, arguments, name, call):
    started, mdp = time.process_time(), make(*arguments)
    prior = bp.priors.paper(support=mdp, shared_stages=True)
    agent = getattr(bp.agents, name)(prior=prior, **({"epsilon": 0.1} if name == "SharpPIPS" else {}))
    with tempfile.TemporaryDirectory() as folder:
        call(mdp, agent, Path(folder))
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sepsis", help="The dynamics file of icu-sepsis/icu-sepsis.")
    options = parser.parse_args()
    mdps = {f"{states:,} states": (random_sparse, [states]) for states in (1000, 10_000)}
    mdps["10,000 states, two rows dense"] = (random_sparse, [10_000, 4, 4, 2])
    if options.sepsis:
        mdps["ICU-Sepsis"] = (sepsis, [options.sepsis])
    print("| MDP | Agent | Call | CPU s | GB |")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for title, source in mdps.items():
            for name, call in (("PSRL", simulated), ("SharpPIPS", simulated), ("SharpPIPS", studied)):
                label = f"| {title} | {name} | {call.__name__} |"
                if all(word in label for word in options.words):
                    seconds, gigabytes = fresh_processes.submit(measure, *source, name, call).result()
                    print(f"{label} {seconds:.0f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
