"""`bayes-pips regret`."""

import sys
import warnings
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.cli.inputs import agent_names, load_mdp, load_prior, mdp_options, prior_options
from bayes_pips.cli.outputs import (
    OUTPUT_FILE,
    beside_if_partial,
    check_outputs,
    folder_option,
    json_option,
    running_command,
    save_figure,
    to_json,
)

_AGENTS = ("UCRL2", "PSRL", "Uniform")
# A Gymnasium environment is checked against its own table in episodes of this many steps.
_CHECKED_STEPS = 20


@click.command()
@click.argument("source")
@click.option(
    "--agent",
    "--agents",
    "agents",
    multiple=True,
    help=f"Any of {', '.join(_AGENTS)}. Repeat, or separate by commas.  [default: {','.join(_AGENTS[:2])}]",
)
@click.option("--steps", default=100_000, show_default=True)
@click.option("--seeds", default=16, show_default=True)
@click.option("--checkpoints", default=50, show_default=True)
@click.option("--delta", default=0.05, show_default=True, help="UCRL2's confidence parameter.")
@click.option(
    "--schedule",
    default="growing",
    show_default=True,
    type=click.Choice(["growing", "doubling"]),
    help="When PSRL draws again.",
)
@prior_options
@mdp_options
@click.option("--bounds/--no-bounds", default=True, help="Compute the diameter and UCRL2's bounds.  [default: yes]")
@click.option("--epsilon", type=float, help="The second bound's loss a step.  [default: a tenth of the rewards' scale]")
@click.option("--weakly-communicating", is_flag=True, help="Accept an MDP whose best gain is the same everywhere.")
@click.option("--plot", type=OUTPUT_FILE, help="[default: SOURCE-regret.png]")
@click.option("--save", type=OUTPUT_FILE, help="Write the runs to this NetCDF file.")
@folder_option
@json_option
def regret(source: str, **options: Any) -> None:
    """Measure each agent's regret on a continuing task, beside UCRL2's bounds.

    SOURCE is river_swim, a CSV or .npz file, or a Gymnasium id. It needs no horizon, and an episode that ends
    restarts. UCRL2 takes only --declared-support and --known-rewards from the prior.
    """
    plot = options["plot"] or Path(f"{Path(source).stem}-regret.png")
    with running_command():
        check_outputs(source, plot, options["save"])
        names = agent_names(options["agents"] or _AGENTS[:2], _AGENTS)
        if options["discount"] is not None or options["terminal_values"]:
            raise ValueError("Regret is measured by the average reward, so it takes no --discount or --terminal-value.")
        if options["horizon"] is not None:
            warnings.warn("A continuing task has no horizon, so --horizon does not end or restart it.", stacklevel=1)
        elif "-v" in source and not Path(source).is_file():
            options["horizon"] = _CHECKED_STEPS
        mdp = load_mdp(source, options)
        runs = _measure(mdp, names, options)
        if options["save"]:
            bp.save(runs, beside_if_partial(options["save"], runs))
        _write_plot(source, runs, plot := beside_if_partial(plot, runs))
        summary = _summary(source, mdp, runs) | {"plot": str(plot)}
    click.echo(to_json(summary) if options["as_json"] else _table(summary))
    if runs.attrs.get("interrupted"):
        sys.exit(130)


def _measure(mdp: "bp.MDP", names: list[str], options: dict[str, Any]) -> Any:
    from bayes_pips.mdp.continuing import continuing_form

    task = continuing_form(mdp)
    model = {"prior": load_prior(task, options), "likelihood": options["likelihood"]}
    offered = {
        "UCRL2": bp.agents.UCRL2(prior=load_prior(task, options | {"prior": "paper"}), delta=options["delta"]),
        "PSRL": bp.agents.ContinuingPSRL(**model, schedule=options["schedule"]),
        "Uniform": bp.agents.Uniform(),
    }
    keys = ("steps", "seeds", "checkpoints", "bounds", "epsilon", "weakly_communicating", "folder")
    agents, settings = {name: offered[name] for name in names}, {key: options[key] for key in keys}
    return bp.regret(task, agents, progress=sys.stderr.isatty(), **settings)


def _write_plot(source: str, runs: Any, path: Path) -> None:
    from matplotlib.figure import Figure

    count = 1 + ("sqrt_bound" in runs)
    figure = Figure(figsize=(5.5 * count, 4.2), layout="constrained")
    for index, ax in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        bp.plot_regret(runs, bounds=index > 0, ax=ax)
    figure.suptitle(f"{Path(source).name}: mean of {runs.sizes['seed']} seeds, 10–90% band", parse_math=False)
    save_figure(figure, path)


def _summary(source: str, mdp: "bp.MDP", runs: Any) -> dict[str, Any]:
    means = runs[["regret", "pseudo_regret", "episodes"]].mean("seed")
    seeds, last = runs.sizes["seed"], runs.isel(step=-1)
    means["regret_sd"] = runs["regret"].std("seed", ddof=1) if seeds > 1 else means["regret"] * float("nan")
    limits = ("diameter", "delta", "epsilon", "sqrt_bound", "log_bound")
    return {
        "source": source,
        "states": mdp.states,
        "actions": mdp.actions,
        "gain": float(runs["gain"]),
        **{name: float(last[name]) if name in last else None for name in limits},
        "steps": int(last["step"]),
        "seeds": seeds,
        "curves": means.to_dataframe().reset_index().to_dict("records"),
    }


def _table(summary: dict[str, Any]) -> str:
    bounded = summary["diameter"] is not None
    lines = [
        "{source}: {states} states, {actions} actions, gain ρ* = {gain:.6g}".format(**summary)
        + (f", diameter D = {summary['diameter']:.6g}" if bounded else ""),
        f"Means over {summary['seeds']} seeds:",
        "",
        f"{'agent':<10}{'steps':>14}{'regret':>16}{'SD':>14}{'episodes':>10}",
    ]
    steps = sorted({row["step"] for row in summary["curves"]})
    shown = {next(step for step in steps if step * divisor >= steps[-1]) for divisor in (10, 2, 1)}
    lines += [
        "{agent:<10}{step:>14,}{regret:>16,.6g}{regret_sd:>14,.5g}{episodes:>10,.0f}".format(**row)
        for row in summary["curves"]
        if row["step"] in shown
    ]
    lines.append("")
    if bounded:
        lines.append(
            "UCRL2's bounds at {steps:,} steps, δ = {delta:g}: {sqrt_bound:.3g}, and {log_bound:.3g} with "
            "ε = {epsilon:.3g}".format(**summary)
        )
    return "\n".join([*lines, f"Wrote {summary['plot']}"])
