"""`bayes-pips analyze`."""

from pathlib import Path
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.cli.inputs import reading_keywords
from bayes_pips.cli.outputs import OUTPUT_FILE, check_outputs, json_option, plain_messages, save_figure, to_json

_ANALYSIS = ("epsilon", "delta", "shared_stages", "only_tried", "reward_std", "draws", "seed")


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--epsilon", type=float, help="The loss in value that still counts as correct.  [default: from the log]")
@click.option("--delta", default=0.05, show_default=True, help="The error probability that more episodes should reach.")
@click.option("--shared-stages/--separate-stages", default=None, help="[default: the evidence decides]")
@click.option("--only-tried", is_flag=True, help="An action never tried in a state is unavailable there.")
@click.option("--horizon", type=int, help="Steps in an episode.  [default: the longest episode's]")
@click.option("--initial", metavar="STATE", help="The start state.  [default: as logged]")
@click.option("--reward-bounds", type=(float, float), metavar="LOW HIGH", help="Bounds on every single reward.")
@click.option("--reward-range", type=(float, float), metavar="LOW HIGH", help="Bounds on the mean rewards.")
@click.option("--reward-std", type=float, help="The rewards' standard deviation.  [default: from the log]")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="ROLE=NAME",
    help="The file's name for a column. Join a state's names with +.",
)
@click.option(
    "--wide",
    multiple=True,
    metavar="ROLE=NAME,NAME",
    help="For one row a subject: a role's column at each stage. Leave a name out for none, and join names with +.",
)
@click.option(
    "--bins",
    multiple=True,
    metavar="NAME=CUTS",
    help="Bins for measurements: cut points, as in 'age=40,65' or 'age=40,', or a number of quantile bins.",
)
@click.option(
    "--available",
    multiple=True,
    metavar="STATE=ACTION,ACTION",
    help="The actions on offer in a state. Or a file with the columns state and action, or 'logged'.",
)
@click.option("--ignore", multiple=True, metavar="NAME", help="A column to leave out.")
@click.option("--early-end", type=click.Choice(["terminated", "truncated"]), help="Why unmarked episodes are short.")
@click.option("--missing", multiple=True, metavar="TEXT", help="A text that stands for an empty cell, or '' for none.")
@click.option("--autoreset/--no-autoreset", default=None, help="Whether the row after an episode's end is a reset.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The file's decimal mark.")
@click.option("--encoding", help="The file's text encoding.  [default: UTF-8]")
@click.option("--draws", type=int, help="Posterior draws.  [default: 200 to 2,000]")
@click.option("--seed", default=0, show_default=True)
@click.option("--export", type=OUTPUT_FILE, help="Write the policy to a .csv, .tsv, .json or .parquet file.")
@click.option("--plot", type=OUTPUT_FILE, help="Write the plots to a .png, .svg or .pdf file.")
@json_option
def analyze(file: Path, **options: Any) -> None:
    """Recommend a policy from logged episodes, say how sure it is, and what to try next.

    FILE is a CSV, TSV, Parquet or .npz table with the columns episode, step, state, action, reward, next_state,
    terminated and truncated. Only state, action and reward are needed.
    """
    from bayes_pips.io.text import require_exportable

    with plain_messages():
        check_outputs(str(file), options["plot"], options["export"])
        if options["export"]:
            require_exportable(options["export"])
        statistics = bp.read_episodes(file, **reading_keywords(options))
        analysis = bp.analyze(statistics, **{name: options[name] for name in _ANALYSIS})
        if options["export"]:
            analysis.export(options["export"])
        if options["plot"]:
            _write_plot(analysis, options["plot"])
    if options["as_json"]:
        click.echo(to_json(analysis.to_dict()))
    else:
        written = [f"Wrote {options[name]}" for name in ("export", "plot") if options[name]]
        click.echo("\n".join([str(analysis), *[""] * bool(written), *written]))


def _write_plot(analysis: "bp.Analysis", path: Path) -> None:
    from matplotlib.figure import Figure

    from bayes_pips.diagnostics.logs.analysis_plots import SIZE

    figure = Figure(figsize=SIZE, layout="constrained")
    analysis.plot(figure.subplots(1, 3))
    save_figure(figure, path)
