"""Priors that tie cells together: python -m benchmarks.structured_priors [SECTION ...] [--seed 0]

The sections are references, quadrature, bounds, agents, untuned, stopping, errors and curves.
"""

import argparse
import runpy
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import bayes_pips as bp
from tests.oracles import Case, reference
from tests.structured import Curved, Structured, linear, ring, river

QUIET = {"progress": False}
WITH_A_RATE = ("river", "river_epsilon", "near_copy", "linear_ring")


def timed(call):
    started = time.process_time()
    return call(), time.process_time() - started


def _reference(name, index):
    if index is None:
        case, expected = Case.from_reference(name), reference("error_probabilities")[name]["log_prob"]
        arguments, options = (), {"method": "nuts"}
    else:
        case, arguments, options = Structured(name), (index,), {}
        expected = case.log_prob(index)

    def estimate():
        return bp.error_probability(case.posterior(*arguments, **options), case.policy, epsilon=case.epsilon, **QUIET)

    (found, cold), (_, warm) = timed(estimate), timed(estimate)
    error = f"{found.log_prob - expected:+.2f} ± {found.stderr:.2f}"
    return f"| {name} | {expected:.2f} | {error} | {found.doubt or 'reliable'} | {cold:.1f} | {warm:.1f} |"


def references(_):
    yield "| Case | log Pr | Error | Verdict | CPU s in a new process | CPU s again |"
    cases = [
        (name, index) for name, case in reference("structured").items() for index in range(len(case["posteriors"]))
    ]
    cases += [(name, None) for name in reference("error_probabilities")]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        yield from pool.map(_reference, *zip(*cases, strict=True))


def quadrature(seed):
    """The policy is the arm with the best sample mean. A model in which it can never be wrong is drawn again."""
    errors, reliable, index = [], [], 0
    while len(errors) < 100:
        generator, count, index = np.random.default_rng([seed, index]), len(errors), index + 1
        model = Curved.random(generator, 1 + count // 3 % 3, several_modes=count % 3 == 0)
        arm, epsilon = int(model.means.argmax()), float(generator.choice([0, 0, 0.05]))
        if not np.isfinite(expected := model.log_prob(arm, epsilon)):
            continue
        found = bp.error_probability(model.posterior(), [[arm]], epsilon=epsilon, **QUIET)
        errors.append(abs(found.log_prob - expected))
        reliable.append(found.reliable)
        if not found.reliable or errors[-1] > 0.3:
            yield f"Model {index - 1}: {found.log_prob:.2f} for {expected:.2f}, {found.doubt or 'reliable'}"
    yield f"{sum(reliable)} of 100 are reliable, and the worst of those is off by {max(np.array(errors)[reliable]):.2f}"


def bounds(_):
    for name in WITH_A_RATE:
        case = Structured(name)
        bound, seconds = timed(lambda: bp.lower_bound(case.mdp, prior=case.prior, epsilon=case.epsilon))  # noqa: B023
        yield f"{name}: Γ is {bound.gamma / case.gamma - 1:+.2%} from the reference, in {seconds:.0f} CPU s"


def _rates(name, mdp, prior, epsilon, gamma, seed):
    players = {
        "SharpPIPS": bp.agents.SharpPIPS(prior=prior, epsilon=epsilon),
        "Uniform": bp.agents.Uniform(prior=prior),
    }
    sizes = {"episodes": round(50 / gamma), "seeds": range(seed, seed + 16), "checkpoints": 1}
    runs, seconds = timed(lambda: bp.simulate(mdp, players, **sizes, **QUIET))
    curve = bp.contraction(runs, epsilon=epsilon, **QUIET)
    sharp, uniform = curve["rate"].median("seed").to_numpy().ravel() / gamma
    details = f"{sizes['episodes']:,} episodes, {seconds:.0f} CPU s, {int((~curve['reliable']).sum())} unreliable"
    return f"{name}: median rate over Γ is {sharp:.2f} for SharpPIPS and {uniform:.2f} for Uniform ({details})"


def agents(seed):
    for name in WITH_A_RATE:
        case = Structured(name)
        yield _rates(name, case.mdp, case.prior, case.epsilon, case.gamma, seed)


def untuned(seed):
    """Random linear models and the gallery's queue. Those that would take over 30,000 episodes are drawn again."""
    generator, models = np.random.default_rng(seed), []
    for states, actions, horizon, size, epsilon in (
        (1, 12, 1, 4, 0),
        (6, 3, 4, 5, 0),
        (8, 2, 6, 8, 0),
        (6, 3, 4, 5, 0.1),
    ):
        while True:
            rows, features = ring(states, actions), generator.normal(size=(states, actions, size)) / size**0.5
            rows /= rows.sum(-1, keepdims=True)
            mdp = bp.MDP(rows, features @ generator.normal(0, 0.5, size), horizon=horizon, reward_std=0.5)
            gamma = bp.lower_bound(mdp, prior=(prior := linear(rows, features)), epsilon=epsilon, **QUIET).gamma
            if 50 / 30_000 < gamma < 50 / 300:
                break
        models.append((f"linear, S = {states}, A = {actions}, ε = {epsilon}", mdp, prior, epsilon, gamma))
    gallery = runpy.run_path(Path(__file__).parent.parent / "models" / "parametric_queue.py")
    mdp, queue = bp.MDP(*gallery["queue"](0.5, np.array([0.3, 0.8]), 6), horizon=6, reward_std=0.1), gallery["prior"]
    for epsilon in (0.0, 0.02):
        models.append(
            (f"queue, ε = {epsilon}", mdp, queue, epsilon, bp.lower_bound(mdp, prior=queue, epsilon=epsilon).gamma)
        )
    return (_rates(*model, seed) for model in models)


def stopping(seed):
    case, delta = Structured("near_copy"), 1e-6
    agent = bp.agents.SharpPIPS(prior=case.prior)
    found, seconds = timed(
        lambda: bp.identify(case.mdp, delta=delta, agent=agent, seeds=range(seed, seed + 16), **QUIET)
    )
    ratios = found["episodes"].to_numpy() * case.gamma / -np.log(delta)
    yield f"near_copy, in {seconds:.0f} CPU s: {np.median(ratios):.2f} log(1/δ)/Γ, and at most {ratios.max():.2f}"
    flat = bp.identify(case.mdp, delta=delta, seeds=range(seed, seed + 4), max_episodes=10**7, **QUIET)["episodes"]
    yield f"Median episodes: {found['episodes'].median():,.0f}, and {flat.median():,.0f} under the paper's prior"


def errors(seed):
    """Arm 3's features are between those of arms 0 and 1, so the model says that it is never the best."""
    features, rows = np.array([[[1, 0], [0, 1], [-0.5, 0.5], [0.6, 0.3]]]), np.ones((1, 4, 1))
    agent = bp.agents.SharpPIPS(prior=linear(rows, features))
    truths = {
        "true": features @ [0.6, 0.45],
        "wrong by 0.4": [[0.6, 0.3, -0.15, 0.85]],
        "wrong by 0.25": [[0.6, 0.45, -0.075, 0.745]],
    }
    for name, means in truths.items():
        mdp = bp.MDP(rows, means, horizon=1, reward_std=0.5)
        found = bp.identify(mdp, delta=0.05, agent=agent, seeds=range(seed, seed + 400), max_episodes=2000, **QUIET)
        wrong, named = found["stopped"] & ~found["correct"], found["reason"].str.contains("contradict")
        counts = (int(each.sum()) for each in (found["stopped"], wrong, named))
        yield "The model is {}: {} of 400 stopped, {} wrongly, and {} say that it misfits".format(name, *counts)


def curves(seed):
    for name, mdp, prior in (
        ("river", Structured("river").mdp, river),
        ("hierarchical", bp.environments.moca(), bp.priors.hierarchical()),
    ):
        sizes = {"episodes": 3000, "seeds": range(seed, seed + 8), "checkpoints": 10}
        runs, playing = timed(lambda: bp.simulate(mdp, bp.agents.SharpPIPS(prior=prior), **sizes, **QUIET))  # noqa: B023
        curve, measuring = timed(lambda: bp.contraction(runs, **QUIET))  # noqa: B023
        yield f"{name}: {playing:.0f} + {measuring:.0f} CPU s, and {int(curve['reliable'].sum())} of 80 are reliable"


def main():
    sections = {
        each.__name__: each for each in (references, quadrature, bounds, agents, untuned, stopping, errors, curves)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*not reliable")
    for name in options.sections:
        for line in sections[name](options.seed):
            print(line, flush=True)


if __name__ == "__main__":
    main()
