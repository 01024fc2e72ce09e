"""`bayes-pips contraction`."""

import math
import os
import shlex
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.cli.inputs import (
    EPISODIC_AGENTS,
    agent_names,
    flat_prior_excess,
    load_mdp,
    load_prior,
    mdp_options,
    prior_flags,
    prior_options,
)
from bayes_pips.cli.outputs import (
    OUTPUT_FILE,
    check_outputs,
    folder_option,
    json_option,
    plain_messages,
    save_figure,
    to_json,
)

# The defaults for a small MDP, and for one with more than `_MANY_CELLS`, where an estimate takes seconds.
_SMALL = {"agents": ("PIPS", "PSRL", "Uniform"), "seeds": 8, "checkpoints": 10}
_LARGE = {"agents": ("SharpPIPS", "PSRL", "Uniform"), "seeds": 4, "checkpoints": 5, "bound_seconds": 90}
_MANY_CELLS = 2000
# A default run is long enough for the optimal rate to reach this log probability, within these limits.
_DEFAULT_DEPTH, _DEFAULT_EPISODES = 50, (1_000, 50_000)
_USUAL_STEPS = 100


@click.command()
@click.argument("source")
@click.option("--epsilon", default=0.0, show_default=True, help="The loss in value that still counts as correct.")
@click.option(
    "--agent",
    "--agents",
    "agents",
    multiple=True,
    help="Repeat, or separate by commas.  [default: PIPS,PSRL,Uniform; if large or endless, SharpPIPS for PIPS]",
)
@click.option("--episodes", type=int, help="[default: 50/Γ, from 1,000 to 50,000]")
@click.option("--seeds", type=int, help="[default: 8; on a large MDP, 4]")
@click.option("--checkpoints", type=int, help="[default: 10; on a large MDP, 5]")
@prior_options
@mdp_options
@click.option("--bound/--no-bound", default=True, help="Compute the optimal rate Γ.  [default: yes]")
@click.option("--bound-seconds", type=float, help="Settle for Γ's bracket by then.  [default: on a large MDP, 90]")
@click.option("--plot", type=OUTPUT_FILE, help="[default: SOURCE-contraction.png]")
@click.option("--save", type=OUTPUT_FILE, help="Write the curves to this NetCDF file.")
@click.option("--save-runs", type=OUTPUT_FILE, help="Write the runs to this NetCDF file.")
@folder_option
@json_option
def contraction(source: str, **options: Any) -> None:
    """Measure how fast each agent's posterior rules out an error, beside the optimal rate.

    SOURCE is moca, river_swim or combination_lock, a CSV or .npz file, or a Gymnasium id.
    Ctrl-C keeps the episodes played, and says how to go on.
    """
    plot = options["plot"] or Path(f"{Path(source).stem}-contraction.png")
    with plain_messages():
        check_outputs(source, plot, options["save"], options["save_runs"])
        options["agents"] = tuple(agent_names(options["agents"], EPISODIC_AGENTS))
        mdp = load_mdp(source, options)
        options = _with_defaults(mdp, options)
        curve, bound = _measure(source, mdp, options)
        summary = _summary(source, mdp, curve, bound) | {"prior": _prior_in_words(options)}
        summary["plot"] = str(plot) if _write_plot(source, curve, bound, plot) else None
    click.echo(to_json(summary) if options["as_json"] else _table(summary, mdp))


def _with_defaults(mdp: "bp.MDP", options: dict[str, Any]) -> dict[str, Any]:
    """Those that suit the MDP's size, and a prior under which the curve can fall."""
    defaults: dict[str, Any] = _LARGE if mdp.problem.available.size > _MANY_CELLS else _SMALL
    defaults = defaults | ({"agents": _LARGE["agents"]} if mdp.objective.infinite else {})
    options = options | {name: value for name, value in defaults.items() if options[name] in (None, ())}
    if not (excess := flat_prior_excess(mdp, options)):
        return options
    warnings.warn(
        f"{excess} This run takes {prior_flags(excess)}. For the flat prior, add --prior paper.", stacklevel=1
    )
    return options | {"declared_support": True, "shared_stages": excess.stationary}


def _prior_in_words(options: dict[str, Any]) -> str:
    declared = [key.replace("_", " ") for key in ("declared_support", "shared_stages", "known_rewards") if options[key]]
    return ", ".join([options["prior"] or "paper", *declared])


def _measure(source: str, mdp: "bp.MDP", options: dict[str, Any]) -> tuple[Any, "bp.LowerBound | None"]:
    from bayes_pips.alternative.ties import require_answerable
    from bayes_pips.experiments.simulate import Simulation

    prior = load_prior(mdp, options)
    model = {"prior": prior, "likelihood": options["likelihood"]}
    agents = {name: getattr(bp.agents, name)(**model) for name in options["agents"]}
    epsilon, episodes, (fewest, most) = options["epsilon"], options["episodes"], _DEFAULT_EPISODES
    if mdp.objective.infinite:
        # With γ near 1, an episode has so many steps that far fewer will do.
        fewest, most = (max(round(limit * min(_USUAL_STEPS * (1 - mdp.discount), 1)), 20) for limit in (fewest, most))
    sizes = {"seeds": options["seeds"], "checkpoints": options["checkpoints"], "epsilon": epsilon}
    Simulation.of(mdp, agents, most if episodes is None else episodes, **sizes)
    require_answerable(mdp, prior, options["likelihood"], epsilon)
    progress = sys.stderr.isatty()
    if progress and options["bound"]:
        click.echo("Computing the optimal rate...", err=True)
    limits = {"epsilon": epsilon, "seconds": options["bound_seconds"], "progress": progress}
    bound = bp.lower_bound(mdp, **model, **limits) if options["bound"] else None
    # An MDP outside the prior's class has no optimal rate, as the warning has said.
    bound = bound if bound and bound.closest is None else None
    if episodes is None:
        episodes = int(float(f"{min(max(_DEFAULT_DEPTH / bound.gamma, fewest), most):.2g}")) if bound else most
    with _kept_on_interrupt(source, options["folder"]) as (folder, finished):
        runs = finished("runs", bp.simulate(mdp, agents, episodes=episodes, folder=folder, progress=progress, **sizes))
        if options["save_runs"]:
            bp.save(runs, options["save_runs"])
        curve = finished("curve", bp.contraction(runs, progress=progress))
    if options["save"]:
        bp.save(curve, options["save"])
    return curve, bound


@contextmanager
def _kept_on_interrupt(source: str, given: Path | None) -> Iterator[tuple[Path, Callable[[str, Any], Any]]]:
    """A folder for checkpoints, and a function that notes a result and stops if it was cut short.

    After Ctrl-C the folder stays, with those results. They never take the place of a file that the user named.
    """
    results = {}

    def finished(name: str, result: Any) -> Any:
        results[name] = result
        if result.attrs.get("interrupted"):
            raise KeyboardInterrupt
        return result

    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Interrupted")
        folder = given or Path(scratch)
        try:
            yield folder, finished
        except KeyboardInterrupt:
            if not any(folder.glob("*.npz")):
                raise
            if given is None:
                kept = tempfile.mkdtemp(prefix=f"{Path(source).stem}-interrupted-", dir=".")
                folder = Path(os.path.relpath(shutil.copytree(scratch, kept, dirs_exist_ok=True)))
            for name, result in results.items():
                bp.save(result, path := folder / f"interrupted-{name}.nc")
                click.echo(f"Wrote {path}, up to episode {result['episode'][-1].item():,}.", err=True)
            click.echo(f"Interrupted. To go on, repeat the command with --folder {shlex.quote(str(folder))}", err=True)
            sys.exit(130)


def _write_plot(source: str, curve: Any, bound: "bp.LowerBound | None", path: Path) -> bool:
    from matplotlib.figure import Figure

    if (curve["log_prob"] == -math.inf).all():
        return False
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for ax, quantity in zip(figure.subplots(1, 2), ("log_prob", "rate"), strict=True):
        bp.plot_contraction(curve, bound=bound, quantity=quantity, ax=ax)  # type: ignore[arg-type]
    figure.axes[1].legend_.remove()  # type: ignore[union-attr]
    figure.suptitle(f"{Path(source).name}: median of {curve.sizes['seed']} seeds, 10–90% band", parse_math=False)
    save_figure(figure, path)
    return True


def _summary(source: str, mdp: "bp.MDP", curve: Any, bound: "bp.LowerBound | None") -> dict[str, Any]:
    medians = curve[["log_prob", "stderr", "rate"]].median("seed").assign(reliable=curve["reliable"].sum("seed"))
    return {
        "source": source,
        "states": mdp.states,
        "actions": mdp.actions,
        "horizon": mdp.horizon,
        "discount": mdp.discount,
        "costs": mdp.objective.costs,
        "optimal_value": bp.solve(mdp).value,
        "reward_range": list(mdp.objective.signed_range(mdp.reward_range)),
        "likelihood_std": mdp.likelihood_std,
        "epsilon": float(curve["epsilon"]),
        "seeds": curve.sizes["seed"],
        "gamma": bound and bound.gamma,
        "gamma_bracket": bound and list(bound.bracket),
        "curves": medians.to_dataframe().reset_index().to_dict("records"),
    }


def _table(summary: dict[str, Any], mdp: "bp.MDP") -> str:
    gamma, seeds = summary["gamma"], summary["seeds"]
    task, best = mdp.objective.in_words(mdp.horizon), "least cost" if mdp.objective.costs else "V*"
    lines = [
        "{source}: {states} states, {actions} actions, {task}, {best} = {optimal_value:.6g}, "
        "σ = {likelihood_std:.3g}, ε = {epsilon:g}".format(**summary, task=task, best=best),
        f"Prior: {summary['prior']}",
    ]
    if gamma:
        lines.append("Optimal rate Γ = {:.4g} (between {:.4g} and {:.4g})".format(gamma, *summary["gamma_bracket"]))
    lines += [
        f"Medians over {seeds} seeds:",
        "",
        f"{'agent':<10}{'episodes':>10}{'log Pr':>10}{'s.e.':>7}{'rate':>11}{'rate/Γ':>8}{'reliable':>10}",
    ]
    shown = sorted({row["episode"] for row in summary["curves"]})[::-2][:3]
    for row in summary["curves"]:
        if row["episode"] in shown:
            share = f"{row['rate'] / gamma:.2f}" if gamma and math.isfinite(gamma) else "-"
            lines.append(
                "{agent:<10}{episode:>10,}{log_prob:>10.2f}{stderr:>7.2f}{rate:>11.3g}".format(**row)
                + f"{share:>8}{row['reliable']:>{9 - len(str(seeds))}}/{seeds}"
            )
    written = f"Wrote {summary['plot']}" if summary["plot"] else "No plot: the error probability is exactly 0."
    return "\n".join([*lines, "", written])
