"""Whether the claims of `analyze` hold, on fresh logs from every family.

python -m benchmarks.log_coverage [--logs 200] [--seed 0] [--forecasts 20] [--save rows.csv] [FAMILY ...]

The names `markov` and `hidden_state` run the Markov check on logs without and with a hidden state.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import bayes_pips as bp
from benchmarks.log_families import FAMILIES, GARNETS, Family, hidden_state
from benchmarks.logs import behaviour_value
from benchmarks.spibb import spibb

_STRENGTHS = {"markov": 0.0, "hidden_state": 1.0}
# A forecast of more steps than this is not played.
_MOST_STEPS = 3e6


def measure(family: Family, seed: int, **options: object) -> dict[str, float]:
    mdp = family.mdp(seed)
    behaviour = family.behaviour(mdp, seed)
    log = family.log(mdp, behaviour, family.episodes, seed + 10**6)
    declared = {"states": mdp.states, "actions": mdp.actions} if family.listed else {}
    start = time.process_time()
    analysis = bp.analyze(bp.read_episodes(log, horizon=mdp.horizon, **declared), enforce_checks=False, **options)
    seconds = time.process_time() - start
    best, own, logged = bp.solve(mdp).value, bp.evaluate(mdp, analysis.policy_for(mdp)), behaviour_value(mdp, behaviour)
    low, high = analysis.value_interval(0.9)

    def covers(interval: tuple[float, float], value: float) -> bool:
        return interval[0] <= value <= interval[1]

    found = {
        "covered": low <= best <= high,
        "own_covered": covers(analysis.policy_value_interval(), own),
        "behaviour_covered": covers(analysis.behaviour_interval(), logged),
        "claims": analysis.beats_behaviour >= 0.95,
        "worse": own < logged - analysis.epsilon,
        "sure": (sure := analysis.error_probability < 0.05),
        "sure_and_wrong": sure and best - own > analysis.epsilon,
        **{f"{check.name}_failed": check.passed is False for check in analysis.checks},
        "shared": analysis.shared_stages,
        "too_low": high < best,
        "width": high - low,
        "bias": analysis.value - own,
        "value": own,
        "best": best,
        "logged": logged,
        "seconds": seconds,
    }
    if family in GARNETS.values():
        found["spibb"], found["spibb_told"] = (
            behaviour_value(mdp, spibb(log, mdp, told)) for told in (None, behaviour)
        )
    return found


def follow_up(family: Family, seed: int) -> dict[str, float]:
    """The episodes that a log is said to need, and whether playing them as advised reaches the goal."""
    mdp = family.mdp(seed)
    labels = {"states": mdp.states, "actions": mdp.actions, "horizon": mdp.horizon}
    log = family.log(mdp, family.behaviour(mdp, seed), family.episodes, seed + 10**6)
    first = bp.analyze(bp.read_episodes(log, **labels), enforce_checks=False, progress=False)
    episodes = first.episodes_needed
    if not episodes or episodes * mdp.horizon > _MOST_STEPS:
        return {"unplayed": episodes != 0}
    more = family.log(mdp, first.exploration[:, : mdp.states], episodes, seed + 2 * 10**6)
    both = bp.read_episodes(pd.concat([log, more.assign(episode=more["episode"] + family.episodes)]), **labels)
    after = bp.analyze(both, epsilon=first.epsilon, enforce_checks=False, progress=False)
    return {
        "needed": episodes,
        "if_tied": first.episodes_if_tied,
        "reached": after.error_probability <= first.delta,
        "after": after.error_probability,
    }


def summary(rows: pd.DataFrame) -> str:
    parts = []
    for name, column in rows.dropna(axis=1, how="all").drop(columns=["family", "seed"]).items():
        values = column.dropna().astype(float)
        if name in ("width", "seconds", "needed", "if_tied", "after"):
            parts.append(f"median {name} {values.median():.3g}")
        elif name in ("value", "spibb", "spibb_told", "logged"):
            parts.append(f"{name} {values.mean():.4g} (worst 5%: {values.nsmallest(-(-len(values) // 20)).mean():.4g})")
        elif name in ("bias", "best"):
            parts.append(f"{name} {values.mean():.3g}")
        else:
            parts.append(f"{name} {values.sum():.0f}" + f" of {len(values)}" * (name == "reached"))
    return f"{rows['family'].iloc[0]}: of {len(rows)}, " + ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=[*FAMILIES, *_STRENGTHS])
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--forecasts", type=int, default=20, help="How many logs of a family play episodes_needed.")
    parser.add_argument("--save", help="A CSV file for each log's figures.")
    options, tables = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name in options.families:
        rows = []
        for index, seed in enumerate(options.seed + np.arange(options.logs)):
            if name in _STRENGTHS:
                analysis = bp.analyze(
                    bp.read_episodes(hidden_state(int(seed), _STRENGTHS[name])), draws=100, progress=False
                )
                found = {f"{check.name}_failed": check.passed is False for check in analysis.checks}
            else:
                found = measure(FAMILIES[name], int(seed), progress=False)
                found |= follow_up(FAMILIES[name], int(seed)) if index < options.forecasts else {}
            rows.append({"family": name, "seed": seed, **found})
        tables.append(pd.DataFrame(rows))
        print(summary(tables[-1]), flush=True)
        if options.save:
            pd.concat(tables).to_csv(options.save, index=False)


if __name__ == "__main__":
    main()
