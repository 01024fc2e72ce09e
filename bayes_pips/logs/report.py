"""An analysis in words and tables, for a terminal, a notebook or JSON."""

import html
import math
import textwrap
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.io.text import printable, without_mathematics
from bayes_pips.logs.claims import Quantity
from bayes_pips.logs.decisions import PRIOR_ALONE
from bayes_pips.logs.findings import Findings
from bayes_pips.logs.questions import Forecast, OneRule

WITHHELD = (
    "The recommendation and its estimate may be wrong, and intervals and chances are withheld. "
    "To see them all the same, pass enforce_checks=False, or --ignore-checks."
)
ASSUMPTIONS = (
    "States are Markov: given the stage, state and action, the past says nothing more of what follows.",
    "Nothing hidden influenced the logged actions. If whoever chose them knew more than the state shows, "
    "these figures can be wrong however long the log is.",
    "Future episodes start and behave as the logged ones did, and whether an episode was cut short or logged at all "
    "did not depend on how it would have gone on.",
)
_WIDTH, _POLICY_ROWS, _ROWS, _RUNS = 100, 12, 5, 4


class Section(NamedTuple):
    title: str
    sentences: list[str]
    table: pd.DataFrame | None = None


class Answers(NamedTuple):
    """To the analyst's own questions, as far as they were asked."""

    comparison: pd.DataFrame | None = None
    rule: OneRule | None = None
    forecast: Forecast | None = None


_NO_ANSWERS = Answers()


def sections(analysis: Findings, answers: Answers = _NO_ANSWERS) -> list[Section]:
    """A failed check leads the report."""
    statistics, problem = analysis.statistics, analysis.statistics.problem
    episodes, policy = getattr(statistics, "episodes", None), _policy_by_state(analysis)
    size = f"{statistics.visits.sum():,.0f} steps" + (f" in {episodes:,} episodes" if episodes else "")
    failed = [check.statement for check in analysis.checks if check.passed is False]
    consequence = WITHHELD if analysis.withheld else "The figures below ignore this, and may be wrong."
    alone, doubts = analysis.prior_alone, analysis.doubts
    return [
        *[Section("A check failed", [*failed, consequence])] * bool(failed),
        Section(
            "Log", [f"{size}: {problem.states:,} states, {problem.actions:,} actions, horizon {problem.horizon:,}."]
        ),
        Section(
            "Recommended policy", _shown(policy, _POLICY_ROWS, "states, those it visits most"), policy[:_POLICY_ROWS]
        ),
        _departures(analysis),
        Section("Value", [] if analysis.withheld else _chances(analysis), _value_table(analysis)),
        *([] if answers.comparison is None else [_comparison(analysis, answers.comparison)]),
        *([] if answers.rule is None else [_one_rule(answers.rule)]),
        *([] if answers.forecast is None else [_forecast(answers.forecast)]),
        *[Section("Decisions in doubt", _shown(doubts, _ROWS, "decisions, by expected loss"), doubts[:_ROWS])]
        * (not analysis.withheld),
        Section(
            "Decisions that rest on the prior alone",
            [f"An episode meets {alone['reach'].sum():.2g} of them on average."] * bool(len(alone))
            + _shown(alone, _ROWS, "decisions"),
            alone[:_ROWS].dropna(axis=1),
        ),
        *([] if analysis.withheld else [_next_episodes(analysis)]),
        Section("Checks", [("Failed: " * (check.passed is False)) + check.statement for check in analysis.checks]),
        Section("Model", analysis.model + analysis.notes),
        Section("Assumptions", list(ASSUMPTIONS)),
    ]


def _departures(analysis: Findings) -> Section:
    table = analysis.table[analysis.table["departs"] & (analysis.table["reach"] > 0)]
    shown = table.sort_values("reach", ascending=False, kind="stable")
    columns = ["stage", "state", "action", "usual_action", "logged_share", "visits", "reach"]
    sentences = [f"An episode meets {table['reach'].sum():.2g} such decisions on average."] * bool(len(table))
    title = "Where it leaves the log's usual action"
    return Section(title, sentences + _shown(table, _ROWS, "decisions, those it meets most"), shown[columns][:_ROWS])


def _chances(analysis: Findings) -> list[str]:
    event = f"it is more than ε = {analysis.epsilon:g} from" if analysis.epsilon else "one of its decisions is not"
    error = f"Chance that {event} optimal: {_chance(analysis, analysis.error_probability)}"
    if analysis.error_probability - analysis.error_probability_among_tried >= 0.01:
        error += f" ({_chance(analysis, analysis.error_probability_among_tried)} among the actions tried)"
    return [f"{error}.", f"Chance that it beats the logged behaviour: {_chance(analysis, analysis.beats_behaviour)}."]


def _next_episodes(analysis: Findings) -> Section:
    target, needed = (
        f"the chance of losing more than ε = {analysis.epsilon:g} to {analysis.delta:.0%}",
        analysis.episodes_needed,
    )
    if needed == 0:
        return Section("Next episodes", [f"None are needed to bring {target}."])
    forecast = f"Even thousands of times this log would not bring {target}. Try a larger ε."
    if needed:
        forecast = f"Plan for about {needed:,} more, spread as below, to bring {target}. Clear leads would take fewer."
    if needed and analysis.episodes_if_tied != needed:
        forecast += f" Ties could take {f'about {tied:,}' if (tied := analysis.episodes_if_tied) else 'any number'}."
    return Section("Next episodes", [forecast], analysis.next_episodes[:_ROWS])


def _comparison(analysis: Findings, table: pd.DataFrame) -> Section:
    spell = _speller(analysis)
    shown = {"policy": table.index, "estimate": table["value"].map(spell)}
    if not analysis.withheld:
        shown["90% interval"] = table["low"].map(spell) + " to " + table["high"].map(spell)
        shown["beats the log"] = [_chance(analysis, chance) for chance in table["beats_behaviour"]]
    if not analysis.withheld and len(table) > 1:
        leads = table["lead_low"].map(spell) + " to " + table["lead_high"].map(spell)
        shown |= {"lead over the first": ["", *leads.iloc[1:]], "chance_best": table["chance_best"]}
    return Section("Your policies", [], pd.DataFrame(shown))


def _one_rule(rule: OneRule) -> Section:
    table = rule.table.sort_values("visits_per_episode", ascending=False, kind="stable")
    shown = table[["state", "action", "visits", "visits_per_episode", "departs"]][:_POLICY_ROWS]
    return Section("A simpler policy", [repr(rule), *_shown(table, _POLICY_ROWS, "states")], shown)


def _forecast(forecast: Forecast) -> Section:
    table = forecast.table.sort_values("reach", ascending=False, kind="stable")
    shown = table[["stage", "state", "action", "probability"]][:_POLICY_ROWS]
    return Section(
        "More episodes",
        [repr(forecast), *_shown(forecast.table, _POLICY_ROWS, "action probabilities, where episodes go most")],
        shown,
    )


def _shown(table: pd.DataFrame, rows: int, what: str) -> list[str]:
    if not len(table):
        return ["None."]
    return [f"{rows} of {len(table):,} {what}."] * (len(table) > rows)


def _chance(analysis: Findings, share: float) -> str:
    """No draw in n shows only that a chance is below about 3/n."""
    least = math.ceil(3000 / len(analysis.values)) / 1000
    if share < least or share > 1 - least:
        return (
            f"below {2 * least if share else least:.1%}"
            if share < least
            else f"above {1 - least * (1 + (share < 1)):.1%}"
        )
    return f"{share:.0%}" if 0.02 < share < 0.98 else f"{share:.1%}"


def _speller(analysis: Findings) -> Callable[[float], str]:
    """With enough decimals to tell the ends of an interval apart, and ε from 0."""
    widths = [
        np.ptp(analysis.behaviour_interval()),
        *[np.ptp(analysis.policy_value_interval())] * (not analysis.withheld),
    ]
    finest = max(min(widths), max(widths) / 20, analysis.epsilon / 5, 1e3 * analysis.tolerance)
    return f"{{:z,.{max(1 - math.floor(math.log10(finest)), 0)}f}}".format


def _value_table(analysis: Findings) -> pd.DataFrame:
    spell = _speller(analysis)

    def span(ends: tuple[float, float], withheld: bool) -> str:
        return "withheld" if withheld else " to ".join(map(spell, ends))

    named = {"recommended": analysis.recommended, "logged behaviour": analysis.behaviour}
    rows = [(name, spell(own.value), span(own.interval(), own.withheld)) for name, own in named.items()]
    rows.append(("optimal", "", span(analysis.value_interval(), analysis.withheld)))
    return pd.DataFrame(rows, columns=["policy", "estimate", "90% interval"])


def _policy_by_state(analysis: Findings) -> pd.DataFrame:
    """One row for each state, with its actions by runs of stages. The states that the policy visits most are first."""
    table, rows = analysis.table, []
    for _, own in table.groupby("state", sort=False):
        likely = own[own["reach"] >= 1e-3 * own["reach"].max()]
        if (likely["basis"] == "data").any():
            likely = likely[likely["basis"] == "data"]
        steps = zip(likely["stage"], likely["action"], likely["basis"] == PRIOR_ALONE, strict=True)
        runs = [(key, [step[0] for step in run]) for key, run in groupby(steps, lambda step: step[1:])]
        parts = [
            f"{action}{' (prior alone)' * alone} at {stages[0]}" + f"–{stages[-1]}" * (len(stages) > 1)
            for (action, alone), stages in runs
        ]
        rows.append(
            (own["state"].iloc[0], ", ".join(parts[:_RUNS]) + ", ..." * (len(parts) > _RUNS), own["reach"].sum())
        )
    frame = pd.DataFrame(
        rows, columns=["state", "action, at the stages where it is met", "visits_per_episode"], dtype=object
    )
    return frame.astype({"visits_per_episode": float}).sort_values("visits_per_episode", ascending=False, kind="stable")


def _spelled(table: pd.DataFrame) -> pd.DataFrame:
    def spell(name: str, cell: Any) -> str:
        if name in ("state", "action", "rival", "usual_action", "policy") or isinstance(cell, str):
            return printable(cell)
        if isinstance(cell, bool):
            return "yes" if cell else "no"
        if name.startswith(("chance", "share", "logged_share", "probability")):
            return f"{cell:.1%}" if cell < 0.095 else f"{cell:.0%}"
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.0f}" if cell >= 100 else f"{cell:.2g}"

    return pd.DataFrame({name.replace("_", " "): [spell(name, cell) for cell in table[name]] for name in table})


def as_text(parts: list[Section]) -> str:
    blocks = []
    for title, sentences, table in parts:
        lines = [title]
        for sentence in sentences:
            lines += textwrap.wrap(printable(sentence), _WIDTH, initial_indent="  ", subsequent_indent="    ")
        if table is not None and len(table):
            columns = [[name, *cells] for name, cells in _spelled(table).items()]
            padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
            lines += ["    " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def as_html(sections: list[Section]) -> str:
    parts = []
    for title, sentences, table in sections:
        parts += [f"<h4>{title}</h4>", *(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)]
        if table is not None and len(table):
            parts.append(_spelled(table).to_html(index=False, border=0))
    return without_mathematics("\n".join(parts))


def as_data(analysis: Findings, answers: Answers = _NO_ANSWERS) -> dict[str, Any]:
    """What is withheld is None."""
    problem, withheld = analysis.statistics.problem, analysis.withheld
    figures = (
        "epsilon delta value behaviour_value optimism error_probability error_probability_among_tried beats_behaviour "
        "episodes_needed episodes_if_tied shared_stages model notes"
    )
    tables = {"policy": "table", **{name: name for name in ("doubts", "prior_alone", "next_episodes")}}
    return {
        "checks": [check._asdict() for check in analysis.checks],
        "withheld": withheld,
        "steps": round(analysis.statistics.visits.sum()),
        "episodes": getattr(analysis.statistics, "episodes", None),
        "horizon": problem.horizon,
        "states": list(problem.labels.states),
        "actions": list(problem.labels.actions),
        "draws": len(analysis.values),
        "level": 0.9,
        "value_interval": None if withheld else list(analysis.value_interval()),
        "policy_value_interval": _quantity_data(analysis.recommended)["interval"],
        "behaviour_interval": _quantity_data(analysis.behaviour)["interval"],
        **{name: _without_nan(getattr(analysis, name)) for name in figures.split()},
        "assumptions": list(ASSUMPTIONS),
        **{key: _records(getattr(analysis, name)) for key, name in tables.items()},
        **_answer_data(answers),
    }


def _answer_data(answers: Answers) -> dict[str, Any]:
    comparison, rule, forecast = answers
    found: dict[str, Any] = {} if comparison is None else {"policies": _records(comparison.reset_index())}
    if rule is not None:
        found["one_rule"] = _quantity_data(rule.value) | {
            "cost": _quantity_data(rule.cost),
            "policy": _records(rule.table),
        }
    if forecast is not None:
        figures = {name: _without_nan(figure) for name, figure in vars(forecast).items()}
        found["more_episodes"] = figures | {"table": _records(forecast.table)}
    return found


def _quantity_data(quantity: Quantity) -> dict[str, Any]:
    return {"value": quantity.value, "interval": None if quantity.withheld else list(quantity.interval())}


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return [{name: _without_nan(cell) for name, cell in row.items()} for row in table.to_dict("records")]


def _without_nan(figure: Any) -> Any:
    return None if figure is pd.NA or (isinstance(figure, float) and math.isnan(figure)) else figure
