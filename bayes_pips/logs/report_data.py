"""A report as plain data, for JSON."""

import math
from typing import Any

import pandas as pd

from bayes_pips.logs.claims import Quantity
from bayes_pips.logs.findings import Findings
from bayes_pips.logs.report import ASSUMPTIONS, NO_ANSWERS, Answers


def as_data(analysis: Findings, answers: Answers = NO_ANSWERS) -> dict[str, Any]:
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
        "horizon": None if problem.objective.infinite else problem.horizon,
        "discount": problem.objective.discount,
        "costs": problem.objective.costs,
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
