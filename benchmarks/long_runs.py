"""Peak memory of simulate, and what its rounds and checkpoints cost: python -m benchmarks.long_runs [AGENT ...]"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import bayes_pips as bp
from bayes_pips.experiments.loop import EpisodicSetup
from bayes_pips.precision import in_float64


def peak(sizes: tuple[int, int, int], agent: str, episodes: int, seeds: int) -> str:
    twenty = [episodes * step // 20 for step in range(1, 21)]
    with tempfile.TemporaryDirectory() as folder:
        mdp, options = bp.environments.random(*sizes), {"episodes": episodes, "seeds": seeds, "progress": False}
        runs = bp.simulate(mdp, getattr(bp.agents, agent)(), folder=folder, checkpoints=twenty, **options)
    # Linux counts in KiB, and macOS in bytes.
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{agent}, (S, A, H) = {sizes}, {seeds} seeds × {episodes:,} episodes, {runs.sizes['episode']} checkpoints: "
        f"{size / 1e9:.2f} GB, {time.process_time():.0f} CPU s"
    )


@in_float64
def overhead(episodes: int = 5000, seeds: int = 32) -> None:
    mdp, agent = bp.environments.river_swim(), bp.agents.PSRL()
    setup = EpisodicSetup(mdp, agent, blocks=True, threads=1)
    options = {"episodes": episodes, "seeds": seeds, "progress": False}
    list(setup.new_run([0]).play(1, [], int))
    with tempfile.TemporaryDirectory() as folder:
        ways = {
            "the bare loop": lambda: [list(setup.new_run([seed]).play(episodes, [], int)) for seed in range(seeds)],
            "simulate": lambda: bp.simulate(mdp, agent, **options),
            "simulate with a folder": lambda: bp.simulate(mdp, agent, folder=folder, **options),
            "sweep with a folder": lambda: bp.sweep(mdp, agent, folder=folder, **options),
        }
        for name, way in ways.items():
            started = time.process_time()
            way()
            each = (time.process_time() - started) / episodes / seeds
            print(f"PSRL on RiverSwim, {name}: {1e6 * each:.1f} µs an episode")


def main(agents: list[str]) -> None:
    cases = [((100, 10, 20), agent, 100, 8) for agent in agents]
    cases += [((4, 3, 3), "Uniform", episodes, 2) for episodes in (1000, 1_000_000)]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh_processes:
        for case in cases:
            print(fresh_processes.submit(peak, *case).result(), flush=True)
    overhead()


if __name__ == "__main__":
    main(sys.argv[1:] or ["PSRL", "SharpPIPS"])
