"""Times every public feature, through Python and the command line, beside the peers. It needs Linux.

python -m benchmarks.speed [--only WORD ...] [--rlberry PYTHON] [--statisticalrl PYTHON]

Each feature runs twice in a new process: the first call includes compilation. Memory is that process's peak.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import against_rlberry, ratios, workloads

_FIRST_RESULT = (
    "import bayes_pips as bp; "
    "bp.simulate(bp.environments.moca(), bp.agents.PSRL(), episodes=1000, seeds=1, progress=False)"
)


def measured(arguments, folder=None, cache=""):
    """A process's output, its seconds and its peak memory."""
    started = time.perf_counter()
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, text=True, cwd=folder, env=os.environ | {"BAYES_PIPS_CACHE": cache}
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed")
    return output.strip(), f"{time.perf_counter() - started:.1f}", f"{usage.ru_maxrss / 2**20:.1f}"


def time_twice(index):
    workload, *settings = workloads.CALLS[index]
    call, times = workload(*settings), []
    for _ in range(2):
        started = time.perf_counter()
        call()
        times.append(f"{time.perf_counter() - started:.2f}")
    print(" | ".join(times))


def features(wanted):
    yield "| Call | Cold, s | Warm, s | GB |"
    for index, (workload, *settings) in enumerate(workloads.CALLS):
        if wanted(name := " ".join(map(str, [workload.__name__, *settings]))):
            times, _, memory = measured([sys.executable, "-m", __spec__.name, "--call", str(index)])
            yield f"| {name} | {times} | {memory} |"


def commands(wanted):
    lines = {
        f"bayes-pips {line}": [Path(sys.executable).with_name("bayes-pips"), *line.split()]
        for line in workloads.COMMANDS
    }
    lines["first result from Python"] = [sys.executable, "-c", _FIRST_RESULT]
    yield "| Command | First run, s | Second run, s | GB |"
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_inputs(folder)
        for name, arguments in lines.items():
            if wanted(name):
                cache = tempfile.mkdtemp(dir=folder)
                (_, first, memory), (_, second, _) = (measured(arguments, folder, cache) for _ in range(2))
                yield f"| {name} | {first} | {second} | {memory} |"


def report(options):
    def wanted(name):
        return not options.only or any(word in name for word in options.only)

    yield f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {len(os.sched_getaffinity(0))} cores"
    yield from features(wanted)
    yield from commands(wanted)
    for section in (ratios.two_cores, ratios.draws_against_numpyro, ratios.agents_against_psrl, ratios.growth):
        if wanted(section.__name__):
            yield from section()
    if options.rlberry:
        for row in against_rlberry.compare(options.rlberry):
            yield "{agent}, {mdp}: rlberry {rlberry:,.0f}; 64 seeds {many_ratio:.1f}×; one {one_ratio:.1f}×".format(
                **row
            )
    if options.statisticalrl:
        yield measured([sys.executable, "-m", "benchmarks.ucrl2_against_statisticalrl", options.statisticalrl])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", help="Run the rows whose names contain one of these words.")
    parser.add_argument("--rlberry", help="An interpreter that has rlberry 0.5.0.")
    parser.add_argument("--statisticalrl", help="An interpreter that has statisticalRL 2.2507.")
    parser.add_argument("--call", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call is not None:
        time_twice(options.call)
        return
    for line in report(options):
        print(line, flush=True)


if __name__ == "__main__":
    main()
