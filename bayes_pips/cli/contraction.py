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
from bayes_pips.cli.contraction_table import Bounds, summary_of, table
from bayes_pips.cli.inputs import (
    EPISODIC_AGENTS,
    agent_names,
    flat_prior_excess,
    load_mdp,
    load_priors,
    mdp_options,
    prior_flags,
    priors_options,
)
from bayes_pips.cli.outputs import (
    OUTPUT_FILE,
    check_outputs,
    folder_option,
    json_option,
    running_command,
    save_figure,
    to_json,
)

# The defaults for a small MDP, and for one with ties or more than `_MANY_CELLS`, where an estimate takes seconds.
_SMALL = {"agents": ("SharpPIPS", "PIPS", "PSRL", "Uniform"), "seeds": 8, "checkpoints": 10}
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
    help="Repeat, or separate by commas.  [default: SharpPIPS,PIPS,PSRL,Uniform; no PIPS if large, tied or endless]",
)
@click.option("--episodes", type=int, help="[default: 50/Γ, from 1,000 to 50,000]")
@click.option("--seeds", type=int, help="[default: 8; if large or tied, 4]")
@click.option("--checkpoints", type=int, help="[default: 10; if large or tied, 5]")
@priors_options
@mdp_options
@click.option("--bound/--no-bound", default=True, help="Compute the optimal rate Γ.  [default: yes]")
@click.option("--bound-seconds", type=float, help="Settle for Γ's bracket by then.  [default: if large or tied, 90]")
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
    with running_command():
        check_outputs(source, plot, options["save"], options["save_runs"])
        options["agents"] = tuple(agent_names(options["agents"], EPISODIC_AGENTS))
        mdp = load_mdp(source, options)
        options = _with_defaults(mdp, options)
        curve, bounds = _measure(source, mdp, options)
        summary = summary_of(source, mdp, curve, _with_rates(bounds)) | {"prior": _prior_in_words(options)}
        summary["plot"] = str(plot) if _write_plot(source, curve, bounds, plot) else None
    click.echo(to_json(summary) if options["as_json"] else table(summary, mdp))


def _with_defaults(mdp: "bp.MDP", options: dict[str, Any]) -> dict[str, Any]:
    """Those that suit the MDP's size, and a prior under which the curve can fall."""
    is_slow = mdp.problem.available.size > _MANY_CELLS or (not options["epsilon"] and len(bp.solve(mdp).ties))
    defaults: dict[str, Any] = _LARGE if is_slow else _SMALL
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
    return ", ".join([*(options["prior"] or ["paper"]), *declared])


def _measure(source: str, mdp: "bp.MDP", options: dict[str, Any]) -> tuple[Any, Bounds]:
    from bayes_pips.experiments.simulate import Simulation
    from bayes_pips.inference.model import read_model

    priors = load_priors(mdp, options["prior"] or ["paper"], options)
    model = {"prior": next(iter(priors.values())), "likelihood": options["likelihood"]}
    agents = {name: getattr(bp.agents, name)(**model) for name in options["agents"]}
    epsilon, episodes, (fewest, most) = options["epsilon"], options["episodes"], _DEFAULT_EPISODES
    if mdp.objective.infinite:
        # With γ near 1, an episode has so many steps that far fewer will do.
        fewest, most = (max(round(limit * min(_USUAL_STEPS * (1 - mdp.discount), 1)), 20) for limit in (fewest, most))
    sizes = {"seeds": options["seeds"], "checkpoints": options["checkpoints"], "epsilon": epsilon}
    Simulation.of(mdp, agents, most if episodes is None else episodes, **sizes)
    for prior in priors.values():
        read_model(prior, mdp.problem, options["likelihood"]).require_covering(mdp)
    progress = sys.stderr.isatty()
    if progress and options["bound"]:
        click.echo("Computing the optimal rate...", err=True)
    limits = {"epsilon": epsilon, "seconds": options["bound_seconds"], "progress": progress}
    bounds: Bounds = dict.fromkeys(priors)
    for name in priors if options["bound"] else ():
        bounds[name] = bp.lower_bound(mdp, **model | {"prior": priors[name]}, **limits)
    bound = next(iter(_with_rates(bounds).values()))
    if episodes is None:
        episodes = int(float(f"{min(max(_DEFAULT_DEPTH / bound.gamma, fewest), most):.2g}")) if bound else most
    with _kept_on_interrupt(source, options["folder"]) as (folder, finished):
        runs = finished("runs", bp.simulate(mdp, agents, episodes=episodes, folder=folder, progress=progress, **sizes))
        if options["save_runs"]:
            bp.save(runs, options["save_runs"])
        curve = finished("curve", bp.contraction(runs, priors=priors if len(priors) > 1 else None, progress=progress))
    if options["save"]:
        bp.save(curve, options["save"])
    return curve, bounds


def _with_rates(bounds: Bounds) -> Bounds:
    """An MDP outside a prior's class has no optimal rate there, as a warning has said."""
    return {name: bound if bound and bound.closest is None else None for name, bound in bounds.items()}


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


def _write_plot(source: str, curve: Any, bounds: Bounds, path: Path) -> bool:
    from matplotlib.figure import Figure

    if (curve["log_prob"] == -math.inf).all():
        return False
    figure, given = Figure(figsize=(12.5, 4.2), layout="constrained"), list(filter(None, bounds.values()))
    falling = "log_odds" if len(bounds) > 1 else "log_prob"
    for ax, quantity in zip(figure.subplots(1, 2), (falling, "rate"), strict=True):
        bp.plot_contraction(curve, bound=given, quantity=quantity, ax=ax)  # type: ignore[arg-type]
        ax.legend_.remove()  # type: ignore[union-attr]
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{Path(source).name}: median of {curve.sizes['seed']} seeds, 10–90% band", parse_math=False)
    save_figure(figure, path)
    return True
