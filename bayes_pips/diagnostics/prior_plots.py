"""Plots of a comparison of priors, and of a predictive check."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bayes_pips.checks import whole_number
from bayes_pips.diagnostics.figures import event_name, label_rows, panels
from bayes_pips.diagnostics.predictive import PredictiveCheck
from bayes_pips.inference.draws import SAMPLE

_PREDICTED = {
    "transition_counts": "share of visits",
    "reward_means": "mean reward",
    "reward_variances": "variance of the rewards",
}


def plot_prior_comparison(table: pd.DataFrame, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """The evidence and the error probability under each prior, with bars of two standard errors.

    Priors of one colour recommend the same policy. A cross marks a number that is not reliable.
    """
    if not isinstance(table, pd.DataFrame) or "epsilon" not in table.attrs or "evidence_doubt" not in table:
        raise ValueError("plot_prior_comparison takes the whole table from compare_priors.")
    left, right = panels(2, (8.5, 1.7 + 0.4 * len(table)), axes)
    for place, (_, row) in enumerate(table.iterrows()):
        colour = f"C{row['recommendation'] - 1}"
        _estimate(left, place, row["difference"], row["difference_stderr"], not row["evidence_doubt"], colour)
        _estimate(right, place, row["log_prob"], row["stderr"], row["reliable"], colour)
    label_rows(left, list(table.index))
    label_rows(right, [""] * len(table))
    left.axvline(0, color="grey", linewidth=0.8, zorder=0)
    left.set_xlabel("log evidence, less the best")
    whose = "own recommendation" if table.attrs["own_policies"] else "given policy"
    right.set_xlabel(f"log Pr({event_name(table.attrs['epsilon'])}), {whose}")
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(axis="y", color="0.92")
        ax.locator_params(axis="x", nbins=5)
    handles = [
        Line2D([], [], marker="o", linestyle="", color=f"C{group - 1}", label=f"recommendation {group}")
        for group in sorted(set(table["recommendation"]))
    ]
    if not table["reliable"].all() or (table["evidence_doubt"] != "").any():
        handles.append(Line2D([], [], marker="x", linestyle="", color="grey", label="not reliable"))
    right.legend(handles=handles, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return [left, right]


def _estimate(ax: Axes, place: int, value: float, stderr: float, reliable: bool, colour: str) -> None:
    if np.isfinite(value):
        ax.errorbar(value, place, xerr=2 * np.nan_to_num(stderr, posinf=0), fmt="o" if reliable else "x", color=colour)
    else:
        text = "probability 0" if value == -np.inf else "no value"
        ax.text(0.02, place, text, color=colour, va="center", transform=ax.get_yaxis_transform())


def plot_predictive_check(check: PredictiveCheck, *, cells: int = 8, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """For each statistic, its worst `cells`: the observed value, over the replicates' 50% and 95% intervals.

    A transition row is shown by the next state whose count is furthest from its replicates.
    """
    if not isinstance(check, PredictiveCheck):
        raise ValueError("plot_predictive_check takes the result of predictive_check.")
    shown = min(whole_number("cells", cells), int(check.summary["cells"].max()))
    drawn = panels(len(check.summary), (4.6 * len(check.summary), 2 + 0.3 * shown), axes)
    for ax, name in zip(drawn, check.summary.index, strict=True):
        _worst_cells(ax, check, name, shown)
    handles = [
        Line2D([], [], marker="o", linestyle="", color="black", label="observed"),
        Line2D([], [], color="C0", linewidth=4, label=f"{check.kind} predictive, 50% and 95%"),
    ]
    drawn[0].legend(handles=handles, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), fontsize="small")
    return drawn


def _worst_cells(ax: Axes, check: PredictiveCheck, name: str, count: int) -> None:
    p_values, summary = check.p_values[name], check.summary.loc[name]
    replicated = check.data[f"{check.kind}_predictive"][name].transpose(*SAMPLE, ...).to_numpy()
    observed, visits = check.data["observed_data"][name].to_numpy(), check.data["constant_data"]["visits"].to_numpy()
    states, actions = p_values["state"].to_numpy(), p_values["action"].to_numpy()
    named = (p_values["stage"] == summary["stage"]) & (p_values["state"].astype(str) == str(summary["state"]))
    named = named & (p_values["action"].astype(str) == str(summary["action"]))
    order = np.lexsort((~named.to_numpy().ravel(), p_values.to_numpy().ravel()))[: min(count, summary["cells"])]
    labels = []
    for place, cell in enumerate(zip(*np.unravel_index(order, visits.shape), strict=True)):
        replicates, seen = np.concatenate(replicated[:, :, *cell]), observed[cell]
        label = f"{cell[0]}, {states[cell[1]]}, {actions[cell[2]]}"
        if name == "transition_counts":
            target = (np.abs(seen - replicates.mean(0)) / np.sqrt(replicates.var(0) + 0.25)).argmax()
            replicates, seen = replicates[:, target] / visits[cell], seen[target] / visits[cell]
            label += f" → {states[target]}"
        for width, ends in ((1.2, (0.025, 0.975)), (5, (0.25, 0.75))):
            ax.plot(np.quantile(replicates, ends), [place] * 2, color="C0", linewidth=width, solid_capstyle="butt")
        ax.plot(seen, place, "o", color="black", markersize=4)
        labels.append(label)
    label_rows(ax, labels)
    ax.set_ylabel("stage, state, action" + " → next state" * (name == "transition_counts"))
    verdict = f"all cells: p = {summary['p_value']:.2g}; worst: p = {summary['worst_p_value']:.2g}"
    ax.set_xlabel(f"{_PREDICTED[name]}\n{verdict}" + "\nnot reliable" * (not check.reliable))
    ax.spines[["top", "right"]].set_visible(False)
