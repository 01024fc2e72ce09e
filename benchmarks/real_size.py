"""Contraction on MDPs of real size: python -m benchmarks.real_size PART ... [--sepsis DYNAMICS.npz] [--seed 100]

Each part runs in a new process, so its CPU time includes compilation. `crowds` needs OpenTURNS.
"""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import bayes_pips as bp
from benchmarks.large_mdps import random_sparse, sepsis
from benchmarks.real_mdps import TASKS, Task
from tests.oracles import crowd, crowd_log_prob

QUIET = {"progress": False}


def timed(function, *arguments, **options):
    started = time.process_time()
    return function(*arguments, **options), time.process_time() - started


def say(line):
    print(line, flush=True)


def so_far():
    return f"{time.process_time():.0f} CPU s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB"


def shown(found):
    return f"{found.log_prob:.2f} ± {found.stderr:.2f} by {found.method}" + f" ({found.doubt})" * (not found.reliable)


def subset_sampling(states, epsilon, seed):
    """OpenTURNS's log Pr and its standard error, with 5,000 draws a level, on the gaps between the two actions."""
    import openturns as ot

    gaps, spread = np.linspace(0, 0.1, states), 0.5 * np.sqrt(2 / 400)

    def loss(noise):
        return np.maximum(spread * np.asarray(noise) - gaps, 0).mean(-1, keepdims=True)

    ot.RandomGenerator.SetSeed(seed)
    vector = ot.CompositeRandomVector(
        ot.PythonFunction(states, 1, func_sample=loss), ot.RandomVector(ot.Normal(states))
    )
    algorithm = ot.SubsetSampling(ot.ThresholdEvent(vector, ot.Greater(), epsilon))
    algorithm.setMaximumOuterSampling(1)
    algorithm.setBlockSize(5000)
    algorithm.run()
    result = algorithm.getResult()
    return np.log(result.getProbabilityEstimate()), result.getCoefficientOfVariation()


def crowds(options):
    for states, epsilon in ((200, 0.0055), (200, 0.011), (2000, 0.004), (2000, 0.0055)):
        question = {"posterior": crowd(states), "policy": np.zeros((1, states), int), "epsilon": epsilon} | QUIET
        found, seconds = timed(bp.error_probability, **question, seed=options.seed)
        say(f"{states}, ε = {epsilon}: exact {crowd_log_prob(states, epsilon):.2f}, {shown(found)}, {seconds:.0f} s")
        if states == 200:
            (log_prob, stderr), theirs = timed(subset_sampling, states, epsilon, options.seed)
            found, ours = timed(bp.error_probability, **question, seed=options.seed + 1, target_stderr=stderr)
            say(f"  OpenTURNS {log_prob:.2f} ± {stderr:.2f}, {theirs:.1f} s; {shown(found)}, {ours:.2f} s")


def bracketed(name):
    task = TASKS[name]()
    bound, seconds = timed(bp.lower_bound, task.mdp, prior=task.prior, epsilon=task.epsilon, **QUIET)
    low, high = bound.bracket
    say(f"{name}: Γ from {low:.4g} to {high:.4g}, {high / low - 1:.1%} wide, {seconds:.0f} s")
    return task, bound.gamma


def played(task, episodes, seeds, checkpoints, options):
    sizes = {"episodes": episodes, "seeds": range(options.seed, options.seed + seeds), "checkpoints": checkpoints}
    runs = bp.simulate(task.mdp, bp.agents.SharpPIPS(prior=task.prior), epsilon=task.epsilon, **sizes, **QUIET)
    return runs, bp.contraction(runs, **QUIET).isel(agent=0)


def rates(options):
    for name in list(TASKS)[:-1]:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            fresh.submit(rate, name, options).result()


def rate(name, options):
    task, gamma = bracketed(name)
    curve = played(task, round(50 / gamma), 5, 1, options)[1]
    shares = np.sort(curve["rate"].to_numpy().ravel() / gamma)
    say(
        f"  SharpPIPS: median {np.median(shares):.2f} Γ of {shares.round(2)}, {curve['reliable'].sum().item()} reliable"
    )


def taxi(options):
    task, gamma = bracketed("Taxi")
    runs, curve = played(task, 1800, 4, [round(50 / gamma), 800, 1100, 1450], options)
    say(curve["log_prob"].to_pandas().round(1).to_string())
    say(f"{curve['reliable'].sum().item()} of 20 reliable, errors up to {curve['stderr'].max().item():.2f}; {so_far()}")
    say(f"SharpPIPS: median {curve['rate'].isel(episode=0).median().item() / gamma:.2f} Γ at 50/Γ")


def taxi_checks(options):
    task = TASKS["Taxi"]()
    agent, policy = bp.agents.SharpPIPS(prior=task.prior), bp.solve(task.mdp).policy
    sizes = {"episodes": 900, "checkpoints": [450], "seeds": [options.seed]}
    runs = bp.simulate(task.mdp, agent, epsilon=task.epsilon, **sizes, **QUIET)
    for episode, method in ((450, "counting"), (900, "splitting")):
        posterior = bp.posterior(bp.statistics_of(runs.sel(episode=episode)), task.prior)
        question = {"epsilon": task.epsilon, "target_stderr": 0.1} | QUIET
        both = (bp.error_probability(posterior, policy, method=each, **question) for each in ("annealing", method))
        say(f"After {episode} episodes: {'; '.join(map(shown, both))}")


def certificates(options):
    """PSRL is stopped at four times SharpPIPS's episodes."""
    for name in ("Taxi", "FrozenLake 8×8"):
        task, limit = TASKS[name](), 10**5
        for agent in (bp.agents.SharpPIPS(prior=task.prior), bp.agents.PSRL(prior=task.prior)):
            question = {"delta": 0.05, "epsilon": task.epsilon, "seeds": [options.seed], "max_episodes": limit}
            result, seconds = timed(bp.identify, task.mdp, agent=agent, **question, **QUIET)
            episodes, stopped, correct = (result[key].item() for key in ("episodes", "stopped", "correct"))
            say(f"{name}, {type(agent).__name__}: {episodes} episodes, {stopped=}, {correct=}, {seconds:.0f} s")
            limit = 4 * episodes


def one_estimate(task, visits, options):
    posterior, policy = task.posterior(visits, options.seed), bp.solve(task.mdp).policy
    found = bp.error_probability(posterior, policy, epsilon=task.epsilon, seed=options.seed, **QUIET)
    say(f"{task.mdp}, {visits} visits a pair, ε = {task.epsilon}: {shown(found)}; {so_far()}")


def sparse(options):
    mdp = random_sparse(10_000)
    one_estimate(Task(mdp, 0.1, bp.priors.paper(support=mdp, shared_stages=True)), options.visits or 10_000, options)


def icu(options):
    one_estimate(Task.declared(sepsis(options.sepsis), 0.05), options.visits or 1000, options)


def main():
    parts = {part.__name__: part for part in (crowds, rates, taxi, taxi_checks, certificates, sparse, icu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--sepsis", help="The dynamics file of icu-sepsis/icu-sepsis.")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--visits", type=float, help="To each state and action, for `sparse` and `icu`.")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for name in options.parts:
            fresh_processes.submit(parts[name], options).result()


if __name__ == "__main__":
    main()
