"""The `bayes-pips` command. It imports the numerical code only once a command runs, so help is instant."""

import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp

_BUILT_INS = ("moca", "river_swim", "combination_lock")
_AGENTS = ("PIPS", "PSRL", "Uniform")
_PRIORS = ("paper", "sparse", "jeffreys", "hierarchical")
_FILE_OPTIONS = ("columns", "ignore", "terminal_states", "decimal", "encoding", "order")
# A default run is long enough for the optimal rate to reach this log probability, within these limits.
_DEFAULT_DEPTH, _DEFAULT_EPISODES = 50, (1_000, 50_000)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.group()
@click.version_option(package_name="bayes-pips")
def main() -> None:
    """Bayesian best-policy identification in tabular MDPs."""


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Show warnings and refusals as sentences, without tracebacks."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            raise click.ClickException(str(error).replace("Set epsilon", "Set --epsilon")) from error


def _load_mdp(source: str, options: dict[str, Any]) -> "bp.MDP":
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if "columns" in given:
        if not all("=" in pair for pair in given["columns"]):
            raise ValueError("--column takes ROLE=NAME, such as next_state=target.")
        given["columns"] = dict(pair.split("=", 1) for pair in given["columns"])
    built_in = {name.replace("_", ""): name for name in _BUILT_INS}.get(re.sub("[-_]", "", source.lower()))
    if built_in:
        _refuse_options(given, source, *_FILE_OPTIONS, "initial", "reward_range", *["horizon"] * (built_in == "moca"))
        return getattr(bp.environments, built_in)(**given)
    if Path(source).is_file():
        return bp.read_mdp(source, **given)
    if not re.search(r"-v\d+$", source):
        raise ValueError(
            f"{source!r} is not a file, a Gymnasium id such as FrozenLake-v1, or one of {', '.join(_BUILT_INS)}."
        )
    _refuse_options(given, source, *_FILE_OPTIONS)
    if "horizon" not in given:
        raise ValueError(f"{source} needs --horizon, the number of steps in an episode.")
    return bp.from_gymnasium(source, **given)


def _refuse_options(given: dict[str, Any], source: str, *names: str) -> None:
    for option in click.get_current_context().command.params:
        if option.name in names and option.name in given:
            raise ValueError(f"{option.opts[0]} does not apply to {source}.")


def _check_outputs(source: str, plot: Path, *others: Path | None) -> None:
    """Fail before the run, not after it."""
    from matplotlib.backend_bases import FigureCanvasBase

    paths = [path for path in (plot, *others) if path is not None]
    if len({path.resolve() for path in (Path(source), *paths)}) <= len(paths):
        raise ValueError("The input and each output need a file of their own.")
    for path in paths:
        if not path.parent.is_dir():
            raise ValueError(f"The folder {path.parent} does not exist.")
    if plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot needs a name ending in .png, .svg or .pdf, not {plot.name}.")


@main.command()
@click.argument("source")
@click.option("--horizon", type=int, help="Steps in an episode.")
@click.option("--epsilon", default=0.0, show_default=True, help="The loss in value that still counts as correct.")
@click.option(
    "--agent",
    "--agents",
    "agents",
    multiple=True,
    help=f"Repeat, or separate by commas.  [default: {','.join(_AGENTS)}]",
)
@click.option("--episodes", type=int, help="[default: 50/Γ, from 1,000 to 50,000]")
@click.option("--seeds", default=8, show_default=True)
@click.option("--checkpoints", default=10, show_default=True)
@click.option("--prior", default="paper", show_default=True, help=f"{', '.join(_PRIORS)}, or a .py file to run.")
@click.option("--likelihood", default="gaussian", type=click.Choice(["gaussian", "unknown_variance", "bernoulli"]))
@click.option("--concentration", type=float, help="The paper's prior's Dirichlet parameter.  [default: 1]")
@click.option("--declared-support", is_flag=True, help="The prior knows which transitions are impossible.")
@click.option("--shared-stages", is_flag=True, help="The prior has one set of parameters for all stages.")
@click.option("--known-rewards", is_flag=True, help="The prior knows the rewards.")
@click.option("--reward-std", type=float, help="Gaussian noise added to the rewards.")
@click.option("--reward-range", type=(float, float), metavar="LOW HIGH", help="The prior's range of mean rewards.")
@click.option("--initial", metavar="STATE", help="The start state.")
@click.option("--column", "columns", multiple=True, metavar="ROLE=NAME", help="A file's name for a column.")
@click.option("--ignore", multiple=True, metavar="NAME", help="A column of a file to leave out.")
@click.option("--terminal-state", "terminal_states", multiple=True, metavar="STATE", help="Episodes end here.")
@click.option("--decimal", type=click.Choice([".", ","]), help="A file's decimal mark.")
@click.option("--encoding", help="A file's text encoding.  [default: UTF-8]")
@click.option("--order", type=click.Choice(["state-first", "action-first"]), help="The axes of an .npz file.")
@click.option("--bound/--no-bound", default=True, help="Compute the optimal rate Γ.  [default: yes]")
@click.option("--plot", type=_OUTPUT, help="[default: SOURCE-contraction.png]")
@click.option("--save", type=_OUTPUT, help="Write the curves to this NetCDF file.")
@click.option("--save-runs", type=_OUTPUT, help="Write the runs to this NetCDF file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def contraction(source: str, **options: Any) -> None:
    """Measure how fast each agent's posterior rules out an error, beside the optimal rate.

    SOURCE is moca, river_swim or combination_lock, a CSV or .npz file, or a Gymnasium id.
    """
    plot = options["plot"] or Path(f"{Path(source).stem}-contraction.png")
    with _plain_messages():
        _check_outputs(source, plot, options["save"], options["save_runs"])
        names = _agent_names(options["agents"])
        mdp = _load_mdp(
            source,
            {name: options[name] for name in ("horizon", "reward_std", "reward_range", "initial", *_FILE_OPTIONS)},
        )
        curve, bound = _measure(mdp, names, options)
        summary = _summary(source, mdp, curve, bound)
        summary["plot"] = str(plot) if _write_plot(source, curve, bound, plot) else None
    click.echo(json.dumps(_finite(summary), indent=2) if options["as_json"] else _table(summary))


def _agent_names(given: tuple[str, ...]) -> list[str]:
    known = {name.lower(): name for name in _AGENTS}
    names = [name.strip().lower() for group in given for name in group.split(",")] or list(known)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no agent {unknown[0]!r}. Choose from {', '.join(_AGENTS)}.")
    return [known[name] for name in dict.fromkeys(names)]


def _prior(mdp: "bp.MDP", options: dict[str, Any]) -> Any:
    name, keys = options["prior"], ("concentration", "declared_support", "known_rewards", "shared_stages")
    given = {key: options[key] for key in keys if options[key] is not None and options[key] is not False}
    inapplicable = {"paper": [], "hierarchical": ["concentration", "shared_stages"]}.get(name, ["concentration"])
    _refuse_options(given, f"--prior {name}", *(inapplicable if name in _PRIORS else keys))
    for flag, keyword in (("declared_support", "support"), ("known_rewards", "known_rewards")):
        if given.pop(flag, False):
            given[keyword] = mdp
    return getattr(bp.priors, name)(**given) if name in _PRIORS else bp.read_prior(name)


def _measure(mdp: "bp.MDP", names: list[str], options: dict[str, Any]) -> tuple[Any, "bp.LowerBound | None"]:
    from bayes_pips.alternative.ties import require_answerable
    from bayes_pips.experiments.simulate import plan_runs

    prior = _prior(mdp, options)
    model = {"prior": prior, "likelihood": options["likelihood"]}
    agents = {name: getattr(bp.agents, name)(**model) for name in names}
    epsilon, episodes, (fewest, most) = options["epsilon"], options["episodes"], _DEFAULT_EPISODES
    sizes = {"seeds": options["seeds"], "checkpoints": options["checkpoints"]}
    plan_runs(mdp, agents, most if episodes is None else episodes, **sizes)
    require_answerable(mdp, prior, options["likelihood"], epsilon)
    progress = sys.stderr.isatty()
    if progress and options["bound"]:
        click.echo("Computing the optimal rate...", err=True)
    bound = bp.lower_bound(mdp, **model, epsilon=epsilon) if options["bound"] else None
    if episodes is None:
        episodes = int(float(f"{min(max(_DEFAULT_DEPTH / bound.gamma, fewest), most):.2g}")) if bound else most
    runs = bp.simulate(mdp, agents, episodes=episodes, progress=progress, **sizes)
    if options["save_runs"]:
        bp.save(runs, options["save_runs"])
    curve = bp.contraction(runs, epsilon=epsilon, progress=progress)
    if options["save"]:
        bp.save(curve, options["save"])
    return curve, bound


def _write_plot(source: str, curve: Any, bound: "bp.LowerBound | None", path: Path) -> bool:
    from matplotlib.figure import Figure

    if (curve["log_prob"] == -math.inf).all():
        return False
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for ax, quantity in zip(figure.subplots(1, 2), ("log_prob", "rate"), strict=True):
        bp.plot_contraction(curve, bound=bound, quantity=quantity, ax=ax)  # type: ignore[arg-type]
    figure.axes[1].legend_.remove()  # type: ignore[union-attr]
    figure.suptitle(f"{Path(source).name}: median of {curve.sizes['seed']} seeds, 10–90% band", parse_math=False)
    figure.savefig(path, dpi=150)
    return True


def _summary(source: str, mdp: "bp.MDP", curve: Any, bound: "bp.LowerBound | None") -> dict[str, Any]:
    medians = curve[["log_prob", "stderr", "rate"]].median("seed").assign(reliable=curve["reliable"].sum("seed"))
    return {
        "source": source,
        "states": mdp.states,
        "actions": mdp.actions,
        "horizon": mdp.horizon,
        "optimal_value": bp.solve(mdp).value,
        "reward_range": list(mdp.reward_range),
        "likelihood_std": mdp.likelihood_std,
        "epsilon": float(curve["epsilon"]),
        "seeds": curve.sizes["seed"],
        "gamma": bound and bound.gamma,
        "gamma_bracket": bound and list(bound.bracket),
        "curves": medians.to_dataframe().reset_index().to_dict("records"),
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become text."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _table(summary: dict[str, Any]) -> str:
    gamma, seeds = summary["gamma"], summary["seeds"]
    lines = [
        "{source}: {states} states, {actions} actions, horizon {horizon}, V* = {optimal_value:.6g}, "
        "σ = {likelihood_std:.3g}, ε = {epsilon:g}".format(**summary)
    ]
    if gamma:
        lines.append("Optimal rate Γ = {:.4g} (between {:.4g} and {:.4g})".format(gamma, *summary["gamma_bracket"]))
    lines += [
        f"Medians over {seeds} seeds:",
        "",
        f"{'agent':<8}{'episodes':>10}{'log Pr':>10}{'s.e.':>7}{'rate':>11}{'rate/Γ':>8}{'reliable':>10}",
    ]
    shown = sorted({row["episode"] for row in summary["curves"]})[::-2][:3]
    for row in summary["curves"]:
        if row["episode"] in shown:
            share = f"{row['rate'] / gamma:.2f}" if gamma and math.isfinite(gamma) else "-"
            lines.append(
                "{agent:<8}{episode:>10,}{log_prob:>10.2f}{stderr:>7.2f}{rate:>11.3g}".format(**row)
                + f"{share:>8}{row['reliable']:>{9 - len(str(seeds))}}/{seeds}"
            )
    written = f"Wrote {summary['plot']}" if summary["plot"] else "No plot: the error probability is exactly 0."
    return "\n".join([*lines, "", written])
