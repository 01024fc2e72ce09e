"""`bayes-pips reproduce`."""

import sys
from pathlib import Path
from typing import Any

import click

from bayes_pips.cli.outputs import json_option, running_command, save_figure, to_json

_ENVIRONMENTS = ("moca", "river_swim", "combination_lock")
# The table gives the episodes after which the identification rate stays at this or more.
_SETTLED = 0.9


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--quick", is_flag=True, help="A tenth of the episodes, and 4 seeds.")
@click.option(
    "--environment", "environments", multiple=True, type=click.Choice(_ENVIRONMENTS), help="Repeat.  [default: all]"
)
@click.option("--seeds", type=int, help="Runs of each agent.  [default: 64]")
@json_option
def reproduce(
    folder: Path | None, quick: bool, environments: tuple[str, ...], seeds: int | None, as_json: bool
) -> None:
    """Run the experiments of Kone and Jamieson (2026), and draw their Figures 1 and 4 to 7.

    Results and figures go to FOLDER, by default `reproduction` or `reproduction-quick`. Results that are there
    already are read, so a second run only finishes what is missing and redraws.
    """
    from bayes_pips.diagnostics import reproduction
    from bayes_pips.diagnostics.reproduction_plots import plot_reproduction

    folder, names = folder or Path("reproduction-quick" if quick else "reproduction"), environments or _ENVIRONMENTS
    with running_command():
        reused = {name: reproduction.result_path(folder, name).exists() for name in names}
        results = reproduction.reproduce(
            folder, quick=quick, environments=names, seeds=seeds, progress=sys.stderr.isatty()
        )
        summary: dict[str, Any] = {
            "environments": {name: _scores(result) | {"reused": reused[name]} for name, result in results.items()},
            "draws": _draws(reproduction.cost_of(results["moca"])) if "moca" in results else None,
            "figures": [],
        }
        for name, figure in plot_reproduction(results).items():
            save_figure(figure, folder / f"{name}.png", dpi=100)
            summary["figures"].append(str(folder / f"{name}.png"))
    click.echo(to_json(summary) if as_json else _table(summary))


def _scores(result: Any) -> dict[str, Any]:
    from bayes_pips.diagnostics.identification import identification_rate

    rates, agents = identification_rate(result), {}
    for name in rates["agent"].to_numpy().tolist():
        own = rates.sel(agent=name, drop=True).to_dataframe()
        settled = own.index[own["rate"][::-1].cummin()[::-1] >= _SETTLED]
        agents[name] = own.iloc[-1].to_dict() | {"settled": int(settled[0]) if len(settled) else None}
    times = {name: float(result.attrs[name]) for name in ("cpu_seconds", "wall_seconds")}
    return {"episodes": int(result["episode"][-1]), "seeds": result.sizes["seed"], **times, "agents": agents}


def _draws(cost: Any) -> dict[str, Any]:
    from bayes_pips.diagnostics.resampling_cost import counted_over_expected

    last = int(cost["episode"][-1])
    doublings = cost["log_draws"].sel(episode=[last / 8, last / 4, last / 2, last], method="nearest").median("seed")
    ratio, stderr = counted_over_expected(cost)
    return {
        "episodes": doublings["episode"].to_numpy().tolist(),
        "median_log_draws": {
            posterior: doublings.sel(posterior=posterior).to_pandas().T.to_dict("list")
            for posterior in cost["posterior"].to_numpy().tolist()
        },
        "estimates": cost["reliable"].size,
        "unreliable": int((~cost["reliable"]).sum()),
        "counted_over_expected": ratio,
        "counted_over_expected_stderr": stderr,
    }


def _table(summary: dict[str, Any]) -> str:
    lines = []
    for name, scores in summary["environments"].items():
        origin = "read from the folder" if scores["reused"] else f"{scores['wall_seconds']:.0f} s"
        lines += [
            f"{name}: {scores['seeds']} runs of {scores['episodes']:,} episodes ({origin})",
            f"{'agent':<10}{'rate':>6}{'95% interval':>14}{f'≥ {_SETTLED} from':>12}{'performance':>13}",
        ]
        for agent, row in scores["agents"].items():
            interval, settled = "{rate_low:.2f} to {rate_high:.2f}".format(**row), f"{row['settled'] or 0:,}"
            lines.append(
                f"{agent:<10}{row['rate']:>6.2f}{interval:>14}{settled if row['settled'] else '-':>12}"
                f"{row['performance']:>13.4f}"
            )
        lines.append("")
    if draws := summary["draws"]:
        lines += [
            "moca: the median log of the draws to find an alternative, by episodes",
            f"{'posterior':<10}{'agent':<10}" + "".join(f"{episode:>8,}" for episode in draws["episodes"]),
        ]
        for posterior, agents in draws["median_log_draws"].items():
            lines += [
                f"{posterior:<10}{name:<10}" + "".join(f"{log:>8.1f}" for log in row) for name, row in agents.items()
            ]
        lines += [
            "Counted draws were {counted_over_expected:.2f} ± {counted_over_expected_stderr:.2f} times the estimates. "
            "{unreliable} of {estimates:,} estimates are not reliable.".format(**draws),
            "",
        ]
    return "\n".join([*lines, f"Wrote {', '.join(summary['figures'])}"])
