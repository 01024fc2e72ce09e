"""An analysis in words and tables."""

import math
from collections.abc import Callable, Sized
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.logs.decisions import PRIOR_ALONE
from bayes_pips.logs.findings import Findings
from bayes_pips.logs.questions import Forecast, OneRule
from bayes_pips.logs.rendering import Section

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
_POLICY_ROWS, _ROWS, _RUNS = 12, 5, 4


class Answers(NamedTuple):
    """To the analyst's own questions, as far as they were asked."""

    comparison: pd.DataFrame | None = None
    rule: OneRule | None = None
    forecast: Forecast | None = None


NO_ANSWERS = Answers()


def sections(analysis: Findings, answers: Answers = NO_ANSWERS) -> list[Section]:
    """A failed check leads the report."""
    statistics, problem = analysis.statistics, analysis.statistics.problem
    episodes = getattr(statistics, "episodes", None)
    size = f"{statistics.visits.sum():,.0f} steps" + (f" in {episodes:,} episodes" if episodes else "")
    failed = [check.statement for check in analysis.checks if check.passed is False]
    consequence = WITHHELD if analysis.withheld else "The figures below ignore this, and may be wrong."
    objective = problem.objective
    task, title = objective.in_words(problem.horizon), f"Expected {objective.total}" if objective.costs else "Value"
    alone, doubts = analysis.prior_alone, analysis.doubts
    return [
        *[Section("A check failed", [*failed, consequence])] * bool(failed),
        Section("Log", [f"{size}: {problem.states:,} states, {problem.actions:,} actions, {task}."]),
        _policy(analysis),
        _departures(analysis),
        Section(title, [] if analysis.withheld else _chances(analysis), _value_table(analysis)),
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
    return Section(
        title, sentences + _shown(table, _ROWS, "decisions, those it meets most"), shown.filter(columns)[:_ROWS]
    )


def _chances(analysis: Findings) -> list[str]:
    event = f"it is more than ε = {analysis.epsilon:g} from" if analysis.epsilon else "one of its decisions is not"
    error = f"Chance that {event} optimal: {_chance(analysis, analysis.error_probability)}"
    if analysis.error_probability - analysis.error_probability_among_tried >= 0.01:
        error += f" ({_chance(analysis, analysis.error_probability_among_tried)} among the actions tried)"
    return [f"{error}.", f"Chance that it beats the logged behaviour: {_chance(analysis, analysis.beats_behaviour)}."]


def _next_episodes(analysis: Findings) -> Section:
    target = f"the chance of losing more than ε = {analysis.epsilon:g} to {analysis.delta:.0%}"
    if (needed := analysis.episodes_needed) == 0:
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
    shown = table.filter(["stage", "state", "action", "probability"])[:_POLICY_ROWS]
    return Section(
        "More episodes",
        [repr(forecast), *_shown(forecast.table, _POLICY_ROWS, "action probabilities, where episodes go most")],
        shown,
    )


def _shown(table: Sized, rows: int, what: str) -> list[str]:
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


def _policy(analysis: Findings) -> Section:
    """A row for each of the states that the policy visits most, with its actions by runs of stages."""
    if "stage" not in analysis.table:
        table = analysis.table.rename(columns={"reach": "visits_per_episode"})
        shown = table.nlargest(_POLICY_ROWS, "visits_per_episode").sort_index()
        columns = ["state", "action", "basis", "visits_per_episode", *["chance_best"] * (not analysis.withheld)]
        return Section(
            "Recommended policy", _shown(table, _POLICY_ROWS, "states, those it visits most"), shown[columns]
        )
    groups, rows = analysis.table.groupby("state", sort=False), []
    visits = groups["reach"].sum().to_numpy()
    for group in np.argsort(-visits, kind="stable")[:_POLICY_ROWS]:
        own = analysis.table[groups.ngroup() == group]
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
    return Section("Recommended policy", _shown(visits, _POLICY_ROWS, "states, those it visits most"), frame)
