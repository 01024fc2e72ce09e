"""Simulation-based calibration (Talts et al., 2018) of every built-in and gallery prior.

An MDP is drawn from the prior, data from the MDP, and a posterior from the data. If inference is right, the MDP's
rank among the posterior's draws is uniform.

python -m benchmarks.calibration [--replications 100] [--seed 0] [NAME ...]
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import special, stats

import bayes_pips as bp
from tests.oracles import optimal_q

SHAPE, VISITS, REWARD_STD, DRAWS = (2, 3, 2), 12, 0.5, 99
PRIORS = {
    "paper": bp.priors.paper(),
    "sparse": bp.priors.sparse(),
    "jeffreys": bp.priors.jeffreys(),
    "centred": bp.priors.centred(bp.environments.random(3, 2, 2, reward_std=REWARD_STD), 5),
    "hierarchical": bp.priors.hierarchical(),
    **{path.stem: bp.read_prior(path) for path in sorted((Path(__file__).parent.parent / "models").glob("*.py"))},
}


def quantities(sites, counts, means):
    """The log likelihood is among them, as a posterior that ignored the data would pass on the others."""
    rows, rewards = sites["transitions"].to_numpy(), sites["rewards"].to_numpy()
    fit = special.xlogy(counts, rows).sum((1, 2, 3, 4)) - VISITS * ((rewards - means) ** 2).sum((1, 2, 3)) / (
        2 * REWARD_STD**2
    )
    scalars = {name: values.to_numpy() for name, values in sites.items() if values.ndim == 1}
    value = optimal_q(rows, rewards)[:, 0, 0].max(-1)
    return {
        "V*": value,
        "a reward": rewards[:, 1, 1, 0],
        "a transition": rows[:, 0, 0, 1, 2],
        "likelihood": fit,
        **scalars,
    }


def calibrate(prior, replications, seed):
    generator = np.random.default_rng(seed)
    empty = bp.Statistics.from_counts(np.zeros((*SHAPE, SHAPE[1])), np.zeros(SHAPE), initial=0)
    before = bp.posterior(empty, prior, reward_std=REWARD_STD)
    truths = before.sample_prior(replications, seed).posterior.dataset.isel(chain=0)
    ranks, doubted = {}, 0
    for index in range(replications):
        truth = truths.isel(draw=[index])
        counts = generator.multinomial(VISITS, truth["transitions"].to_numpy()[0])
        means = generator.normal(truth["rewards"].to_numpy()[0], REWARD_STD / np.sqrt(VISITS))
        after = replace(before, data=bp.Statistics.from_counts(counts, means), seed=index + 1)
        with warnings.catch_warnings(action="ignore"):
            draws = quantities(after.sample(DRAWS, index + 1).posterior.dataset.isel(chain=0), counts, means)
        doubted += bool(after.doubt)
        for name, value in quantities(truth, counts, means).items():
            ranks.setdefault(name, []).append(((draws[name] < value).sum() + generator.random()) / (DRAWS + 1))
    return before.method, doubted, {name: stats.kstest(values, "uniform").pvalue for name, values in ranks.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PRIORS))
    parser.add_argument("--replications", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.names:
        method, doubted, pvalues = calibrate(PRIORS[name], options.replications, options.seed)
        least = min(pvalues, key=pvalues.get)
        # A calibrated prior fails this once in a hundred runs.
        verdict = "passes" if pvalues[least] > 0.01 / len(pvalues) else "FAILS"
        detail = f"least p = {pvalues[least]:.3f} of {len(pvalues)} ({least}); {doubted} in doubt"
        print(f"{name:17} {method:10} {verdict}: {detail}", flush=True)


if __name__ == "__main__":
    main()
