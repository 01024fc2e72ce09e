"""`bayes-pips analyze`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import bayes_pips as bp
from bayes_pips.cli.inputs import discount_options, reading_keywords
from bayes_pips.cli.outputs import OUTPUT_FILE, check_outputs, json_option, running_command, save_figure, to_json

_ANALYSIS = ("epsilon", "delta", "shared_stages", "only_tried", "reward_std", "enforce_checks", "draws", "seed")
_EXPORTS = ("export", "export_rule", "export_exploration")


@click.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--epsilon", type=float, help="The loss in value that still counts as correct.  [default: from the log]")
@click.option("--delta", default=0.05, show_default=True, help="The error probability that more episodes should reach.")
@click.option("--shared-stages/--separate-stages", default=None, help="[default: the evidence decides]")
@click.option("--only-tried", is_flag=True, help="An action never tried in a state is unavailable there.")
@click.option("--prior", metavar="FILE.py[:NAME]", help="Your own NumPyro prior.  [default: the model for logs]")
@click.option(
    "--enforce-checks/--ignore-checks", default=True, help="Whether a failed check withholds intervals and chances."
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="[NAME=]POLICY",
    help="A policy to evaluate: an action to take always, or a file of [stage,] state, action[, probability].",
)
@click.option(
    "--otherwise", type=click.Choice(["behaviour", "recommended"]), help="What to do where a policy is silent."
)
@click.option("--one-rule", is_flag=True, help="Find the best policy with one rule for each state, and its cost.")
@click.option("--more-episodes", type=click.IntRange(1), metavar="N", help="Say what N more episodes would buy.")
@click.option(
    "--horizon", type=int, help="Steps in an episode.  [default: the longest episode's, or with --discount none]"
)
@discount_options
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
@click.option("--export-rule", type=OUTPUT_FILE, help="Write the policy of --one-rule to such a file.")
@click.option("--export-exploration", type=OUTPUT_FILE, help="Write the action probabilities of --more-episodes.")
@click.option("--plot", type=OUTPUT_FILE, help="Write the plots to a .png, .svg or .pdf file.")
@json_option
def analyze(file: Path, **options: Any) -> None:
    """Recommend a policy from logged episodes, say how sure it is, and what to try next.

    FILE is a CSV, TSV, Parquet or .npz table with the columns episode, step, state, action, reward, next_state,
    terminated and truncated. Only state, action and reward are needed. A cost in the reward's place is minimised.
    """
    from bayes_pips.io.text import require_exportable
    from bayes_pips.logs import report
    from bayes_pips.logs.rendering import as_text
    from bayes_pips.logs.report_data import as_data

    with running_command():
        check_outputs(str(file), options["plot"], *(options[name] for name in _EXPORTS))
        for path in filter(None, map(options.get, _EXPORTS)):
            require_exportable(path)
        if options["export_exploration"] and not options["more_episodes"]:
            raise ValueError("--export-exploration needs --more-episodes.")
        statistics = bp.read_episodes(file, **reading_keywords(options))
        policies = _named_policies(options["policies"], statistics)
        prior = options["prior"] and bp.read_prior(options["prior"])
        analysis = bp.analyze(statistics, prior=prior, **{name: options[name] for name in _ANALYSIS})
        answers = report.Answers(
            analysis.compare(policies, otherwise=options["otherwise"]) if policies else None,
            analysis.one_rule() if options["one_rule"] or options["export_rule"] else None,
            analysis.forecast(options["more_episodes"]) if options["more_episodes"] else None,
        )
        exported: Any = (analysis, answers.rule, answers.forecast)
        for name, result in zip(_EXPORTS, exported, strict=True):
            if options[name]:
                result.export(options[name])
        if options["plot"]:
            _write_plot(analysis, options["plot"])
        if options["as_json"]:
            click.echo(to_json(as_data(analysis, answers)))
        else:
            written = [f"Wrote {options[name]}" for name in (*_EXPORTS, "plot") if options[name]]
            click.echo("\n".join([as_text(report.sections(analysis, answers)), *[""] * bool(written), *written]))


def _named_policies(entries: Sequence[str], statistics: "bp.Statistics") -> dict[str, Any]:
    """They are read before the analysis, so that a fault in one shows at once."""
    from bayes_pips.io.policies import read_policy

    policies, actions = {}, set(map(str, statistics.problem.labels.actions))
    for entry in entries:
        whole = "=" not in entry or entry in actions or Path(entry).is_file()
        name, policy = (entry, entry) if whole else entry.split("=", 1)
        if name in policies:
            raise ValueError(f"Two policies are called {name!r}.")
        read_policy(policy, statistics)
        policies[name] = policy
    return policies


def _write_plot(analysis: "bp.Analysis", path: Path) -> None:
    from matplotlib.figure import Figure

    from bayes_pips.logs.analysis_plots import SIZE

    figure = Figure(figsize=SIZE, layout="constrained")
    analysis.plot(figure.subplots(1, 3))
    save_figure(figure, path)
