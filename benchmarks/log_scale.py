"""Large logs: the time to read them, and an analysis of ICU-Sepsis.

python -m benchmarks.log_scale reading
python -m benchmarks.log_scale sepsis DYNAMICS.npz   # ICU-Sepsis's tx_mat, r_mat, d_0 and expert_policy
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import bayes_pips as bp
from benchmarks.logs import behaviour_value, simulate_log, with_random_actions

_SURVIVAL, _DEATH, _HORIZON = 714, 713, 100


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_reading(path: Path) -> float:
    read = bp.read_episodes
    start = time.process_time()
    read(path).transition_counts.sum()
    return time.process_time() - start


def reading(folder: Path) -> None:
    """Every reward is a distinct float, which is the slowest kind to parse."""
    import pyarrow as pa
    import pyarrow.csv

    mdp = bp.environments.random(30, 5, 20)
    for rows in (10**6, 10**7):
        log = simulate_log(mdp, with_random_actions(mdp, 1.0), rows // mdp.horizon, 0)
        pyarrow.csv.write_csv(pa.table(log), folder / "log.csv")
        pyarrow.csv.write_csv(pa.table(log.sample(frac=1, random_state=0, ignore_index=True)), folder / "shuffled.csv")
        log.to_parquet(folder / "log.parquet")
        for name in ("log.csv", "shuffled.csv", "log.parquet"):
            print(f"{rows:,} rows of {name}: {in_fresh_process(time_reading, folder / name):.2f} CPU s", flush=True)


def time_analysis(path: Path) -> tuple[bp.Analysis, float, float]:
    analysis = bp.analyze(bp.read_episodes(path, horizon=_HORIZON))
    # The forecast is made when the report first needs it.
    str(analysis)
    return analysis, time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def sepsis(folder: Path, dynamics: str, seed: int) -> None:
    ignored = ["expert_policy", "state_cluster_centers", "sofa_scores"]
    mdp = bp.read_mdp(dynamics, horizon=_HORIZON, terminal_states=[_SURVIVAL, _DEATH], ignore=ignored)
    expert = np.load(dynamics)["expert_policy"]
    simulate_log(mdp, expert, 100_000, seed).to_parquet(folder / "log.parquet")
    analysis, seconds, gigabytes = in_fresh_process(time_analysis, folder / "log.parquet")
    print(f"{analysis}\n\nReading, analysis and report, with imports: {seconds:.0f} CPU s and {gigabytes:.2f} GB")
    own = bp.evaluate(mdp, analysis.policy_for(mdp))
    print(
        f"True values: recommended {own:.4f}, expert {behaviour_value(mdp, expert):.4f}, V* {bp.solve(mdp).value:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["reading", "sepsis"])
    parser.add_argument("dynamics", nargs="?")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.study == "reading":
            reading(Path(folder))
        else:
            sepsis(Path(folder), options.dynamics, options.seed)


if __name__ == "__main__":
    main()
