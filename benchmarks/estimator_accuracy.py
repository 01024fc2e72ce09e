"""error_probability on random small problems: against plain sampling, and near e^-100 against tempering.

python -m benchmarks.estimator_accuracy [--seed 0] [--each 10] [--no-tempering]
"""

import argparse
import time

import numpy as np
import pandas as pd

import bayes_pips as bp
from tests.oracles import random_case, scaled_to

FAMILIES = [
    {"shape": (3, 3, 2)},
    {"shape": (3, 3, 2), "epsilon": 0.05},
    {"shape": (2, 4, 3), "unvisited": True},
    {"shape": (3, 3, 2), "unvisited": True, "epsilon": 0.1},
    {"shape": (4, 3, 2), "shared": True},
    {"shape": (4, 3, 3), "shared": True, "epsilon": 0.1},
    {"shape": (3, 4, 2), "successors": 2},
    {"shape": (3, 4, 2), "successors": 2, "unvisited": True},
    {"shape": (3, 4, 2), "successors": 2, "unvisited": True, "epsilon": 0.05},
    {"shape": (3, 4, 2), "successors": 2, "unvisited": True, "shared": True},
]
PLAIN_DRAWS = 200_000


def measure(case, generator, tempering):
    def estimate(case, **options):
        seed = int(generator.integers(2**31))
        return bp.error_probability(case.posterior(), case.policy, epsilon=case.epsilon, seed=seed, **options)

    shallow, deep = scaled_to(case, -generator.uniform(3.5, 6.5)), scaled_to(case, -100)
    hits = len(shallow.rejection(PLAIN_DRAWS, generator)[0])
    near, far = estimate(shallow), estimate(deep)
    check = estimate(deep, method="tempering") if tempering else estimate(deep)
    plain = np.log(hits / PLAIN_DRAWS) if hits else np.nan
    plain_stderr = np.sqrt((1 - hits / PLAIN_DRAWS) / max(hits, 1))
    return {
        "plain": plain,
        "shallow": near.log_prob,
        "z": (near.log_prob - plain) / np.hypot(near.stderr, plain_stderr),
        "shallow_reliable": near.reliable,
        "deep": far.log_prob,
        "deep_stderr": far.stderr,
        "deep_reliable": far.reliable,
        "check": check.log_prob,
        "check_stderr": check.stderr,
        "check_reliable": check.reliable,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--each", type=int, default=10, help="problems from each family")
    parser.add_argument("--no-tempering", action="store_true", help="check against another seed, which is quick")
    options = parser.parse_args()
    rows = []
    for number, family in enumerate(FAMILIES):
        for index in range(options.each):
            generator, started = np.random.default_rng([options.seed, number, index]), time.perf_counter()
            rows.append(measure(random_case(generator, **family), generator, not options.no_tempering))
            shown = " ".join(f"{name}={value:.2f}" for name, value in rows[-1].items())
            print(number, index, shown, f"({time.perf_counter() - started:.0f} s)", flush=True)
    table = pd.DataFrame(rows)
    # An unvisited state can keep the probability from falling, however the counts are multiplied.
    deep = table[table.deep < -50]
    gaps = (deep.deep / deep.check - 1).abs()
    print(f"Against plain sampling: {(table.z.abs() < 2).sum()} of {table.z.notna().sum()} within 2 standard errors")
    print(f"  largest |z| {table.z.abs().max():.1f}; {table.shallow_reliable.sum()} of {len(table)} reliable")
    print(f"Below log Pr = -50: {(gaps < 0.02).sum()} of {len(deep)} within 2% of the check")
    print(f"  largest gap {gaps.max():.2%}; {table.deep_reliable.sum()} of {len(table)} reliable")


if __name__ == "__main__":
    main()
