"""Accuracy and time of error_probability, sample_alternatives and lower_bound on the reference cases.

python -m benchmarks.diagnostics_speed
"""

import time

import arviz_stats
import numpy as np

import bayes_pips as bp
from tests.oracles import Case, instance, reference, scaled_to


def timed(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def optimal_rates():
    print("lower_bound: error, first call, second call")
    for name, expected in reference("instances").items():
        (bound, first), (_, second) = (timed(bp.lower_bound, instance(name)) for _ in range(2))
        error = 2 * bound.gamma / (expected["gamma_lower"] + expected["gamma_upper"]) - 1
        print(f"  {name:30} {error:+.3%} {first:5.1f} s {second:5.2f} s", flush=True)


def error_probabilities():
    print("error_probability: reference, estimate, reliable, first call, second call")
    for name, expected in reference("error_probabilities").items():
        case = Case.from_reference(name)
        (_, first), (found, second) = (
            timed(bp.error_probability, case.posterior(), case.policy, epsilon=case.epsilon, seed=seed)
            for seed in range(2)
        )
        estimate = f"{found.log_prob:8.2f} ± {found.stderr:.2f} {found.reliable}"
        print(f"  {name:30} {expected['log_prob']:8.2f} {estimate} {first:5.1f} s {second:5.2f} s", flush=True)


def alternatives():
    print("1,000 draws given Alt: log Pr, all in Alt, effective size, least ArviZ ESS, time")
    for name in ("dense_deep", "many_small_losses", "two_coins_unseen_outcome"):
        for depth in (-5, -500):
            case = scaled_to(Case.from_reference(name), depth)
            runs = [
                timed(bp.sample_alternatives, case.posterior(), case.policy, 1000, epsilon=case.epsilon, seed=seed)
                for seed in range(5)
            ]
            draws = runs[0][0]["posterior"]
            inside = case.in_alternative(draws["transitions"].to_numpy(), draws["rewards"].to_numpy()).all()
            least = arviz_stats.ess(runs[0][0], var_names="rewards")["rewards"].min().item()
            seconds = np.median([seconds for _, seconds in runs])
            print(f"  {name:30} {draws.log_prob:7.1f} {inside} {draws.ess:5.0f} {least:5.0f} {seconds:5.2f} s")


if __name__ == "__main__":
    optimal_rates()
    error_probabilities()
    alternatives()
