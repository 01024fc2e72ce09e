"""An analysis in words and tables, for a terminal, a notebook or JSON."""

import html
import math
import textwrap
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_pips.diagnostics.logs.decisions import PRIOR_ALONE, Experience
from bayes_pips.diagnostics.logs.findings import Findings
from bayes_pips.inference.pooled.worlds import PooledPosterior
from bayes_pips.io.text import printable, without_mathematics
from bayes_pips.mdp.statistics import Statistics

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


def notes(statistics: Statistics, posterior: PooledPosterior, experience: Experience, only_tried: bool) -> list[str]:
    """What a reader must know about this log in particular."""
    found, model, data = list(getattr(statistics, "notes", ())), posterior.model, posterior.data
    cells = data.problem.available & (experience.visits > 0).any(-1, keepdims=True)
    cells, visits = (cells.any(0), experience.visits[0]) if model.shared_stages else (cells, experience.visits)
    if untried := np.count_nonzero(cells & (visits == 0)):
        role = "taken as unavailable" if only_tried else "counted as possibly better, unless only_tried is set"
        found.append(
            f"Of the {cells.sum():,} actions in the states that the log acts in, {untried:,} were never tried there. "
            f"They are never recommended, and are {role}."
        )
    if data.constant:
        found.append("Every logged reward is the same, so rewards do not rank the actions. Any other has gone unseen.")
    if not statistics.stationary and (logged := data.steps.stage.max() + 1) < data.problem.horizon:
        source = "are taken to be like the earlier ones" if model.shared_stages else "have no data of their own"
        found.append(f"The log reaches {logged} of the {data.problem.horizon} stages. The later ones {source}.")
    if posterior.drawn_stages < data.problem.horizon:
        found.append(
            f"Under 1% of episodes reach stage {posterior.drawn_stages}. To save time, the intervals leave out what is "
            "uncertain from there on."
        )
    return found


def sections(analysis: Findings) -> list[Section]:
    statistics, epsilon = analysis.statistics, f"ε = {analysis.epsilon:g}"
    problem, episodes = statistics.problem, getattr(statistics, "episodes", None)
    size = f"{statistics.visits.sum():,.0f} steps" + (f" in {episodes:,} episodes" if episodes else "")
    chances = [f"Chance that it is more than {epsilon} from optimal: {_chance(analysis, analysis.error_probability)}"]
    if analysis.error_probability - analysis.error_probability_among_tried >= 0.01:
        chances[0] += f" ({_chance(analysis, analysis.error_probability_among_tried)} among the actions tried)"
    chances.append(f"Chance that it beats the logged behaviour: {_chance(analysis, analysis.beats_behaviour)}")
    target = f"the chance of losing more than {epsilon} to {analysis.delta:.0%}"
    forecast = {
        0: f"None are needed to bring {target}.",
        None: f"Even thousands of times this log would not bring {target}. Try a larger ε.",
    }.get(analysis.episodes_needed) or (
        f"About {analysis.episodes_needed:,} more, spread as below, would bring {target}, if the estimates hold."
    )
    if analysis.episodes_needed and analysis.episodes_if_tied != analysis.episodes_needed:
        most = f"about {analysis.episodes_if_tied:,}" if analysis.episodes_if_tied else "any number"
        forecast += f" If the close calls prove to be ties, it could take {most}."
    alone, doubts, policy = analysis.prior_alone, analysis.doubts, _policy_by_state(analysis)
    return [
        Section(
            "Log", [f"{size}: {problem.states:,} states, {problem.actions:,} actions, horizon {problem.horizon:,}."]
        ),
        Section(
            "Recommended policy", _shown(policy, _POLICY_ROWS, "states, those it visits most"), policy[:_POLICY_ROWS]
        ),
        Section("Value", [f"{sentence}." for sentence in chances], _value_table(analysis)),
        Section("Decisions in doubt", _shown(doubts, _ROWS, "decisions, by expected loss"), doubts[:_ROWS]),
        Section(
            "Decisions that rest on the prior alone",
            [f"An episode meets {alone['reach'].sum():.2g} of them on average."] * bool(len(alone))
            + _shown(alone, _ROWS, "decisions"),
            alone[:_ROWS],
        ),
        Section("Next episodes", [forecast], analysis.next_episodes[: _ROWS * (analysis.episodes_needed != 0)]),
        Section("Model, chosen from the log", analysis.model + analysis.notes),
        Section("Assumptions", list(ASSUMPTIONS)),
    ]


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


def _value_table(analysis: Findings) -> pd.DataFrame:
    rows = {
        "recommended": (analysis.value, *analysis.policy_value_interval()),
        "logged behaviour": (analysis.behaviour_value, *analysis.behaviour_interval()),
        "optimal": (math.nan, *analysis.value_interval()),
    }
    # Enough decimals to tell the ends of an interval apart, and ε from 0.
    widths = [high - low for _, low, high in rows.values()]
    finest = max(min(widths), max(widths) / 20, analysis.epsilon / 5, 1e3 * analysis.tolerance)
    decimals = max(1 - math.floor(math.log10(finest)), 0)
    spelled = [
        (name, "" if math.isnan(mean) else f"{mean:z,.{decimals}f}", f"{low:z,.{decimals}f} to {high:z,.{decimals}f}")
        for name, (mean, low, high) in rows.items()
    ]
    return pd.DataFrame(spelled, columns=["policy", "estimate", "90% interval"])


def _policy_by_state(analysis: Findings) -> pd.DataFrame:
    """One row for each state, with its actions by runs of stages. The states that the policy visits most are first."""
    table, rows = analysis.table, []
    for _, own in table.groupby("state", sort=False):
        likely = own[own["reach"] >= 1e-3 * own["reach"].max()]
        if not analysis.shared_stages and (likely["basis"] == "data").any():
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
        if name in ("state", "action", "rival") or isinstance(cell, str):
            return printable(cell)
        if name.startswith(("chance", "share")):
            return f"{cell:.1%}" if cell < 0.095 else f"{cell:.0%}"
        return f"{cell:,}" if isinstance(cell, int) else f"{cell:,.0f}" if cell >= 100 else f"{cell:.2g}"

    return pd.DataFrame({name.replace("_", " "): [spell(name, cell) for cell in table[name]] for name in table})


def as_text(analysis: Findings) -> str:
    blocks = []
    for title, sentences, table in sections(analysis):
        lines = [title]
        for sentence in sentences:
            lines += textwrap.wrap(printable(sentence), _WIDTH, initial_indent="  ", subsequent_indent="    ")
        if table is not None and len(table):
            columns = [[name, *cells] for name, cells in _spelled(table).items()]
            padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
            lines += ["    " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def as_html(analysis: Findings) -> str:
    parts = []
    for title, sentences, table in sections(analysis):
        parts += [f"<h4>{title}</h4>", *(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)]
        if table is not None and len(table):
            parts.append(_spelled(table).to_html(index=False, border=0))
    return without_mathematics("\n".join(parts))


def as_data(analysis: Findings) -> dict[str, Any]:
    problem = analysis.statistics.problem
    figures = (
        "epsilon",
        "delta",
        "value",
        "behaviour_value",
        "optimism",
        "error_probability",
        "error_probability_among_tried",
    )
    figures += ("beats_behaviour", "episodes_needed", "episodes_if_tied", "shared_stages", "model", "notes")  # type: ignore[assignment]
    intervals = ("value_interval", "policy_value_interval", "behaviour_interval")
    tables = {"policy": "table", **{name: name for name in ("doubts", "prior_alone", "next_episodes")}}
    return {
        "steps": round(analysis.statistics.visits.sum()),
        "episodes": getattr(analysis.statistics, "episodes", None),
        "horizon": problem.horizon,
        "states": list(problem.labels.states),
        "actions": list(problem.labels.actions),
        "draws": len(analysis.values),
        "level": 0.9,
        **{name: list(getattr(analysis, name)(0.9)) for name in intervals},
        **{name: getattr(analysis, name) for name in figures},
        "assumptions": list(ASSUMPTIONS),
        **{key: getattr(analysis, name).to_dict("records") for key, name in tables.items()},
    }
