"""The plots of an analysis."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayes_pips.diagnostics.figures import label_rows, panels
from bayes_pips.io.text import printable
from bayes_pips.logs.decisions import PRIOR_ALONE
from bayes_pips.logs.findings import Findings

SIZE = (14, 4.6)
_STATES, _CELLS, _ACTIONS, _LETTERS = 15, 10, 9, 24


def plot_analysis(analysis: Findings, axes: Sequence[Axes] | None) -> list[Axes]:
    axes = panels(3, SIZE, axes, width_ratios=[3, 4, 3])
    for draw, ax in zip((_values, _policy, _next_episodes), axes, strict=True):
        draw(analysis, ax)
    return axes


def _short(label: object) -> str:
    text = printable(label)
    return text if len(text) <= _LETTERS else f"{text[: _LETTERS // 2]}…{text[1 - _LETTERS // 2 :]}"


def _values(analysis: Findings, ax: Axes) -> None:
    intervals = (analysis.behaviour_interval, analysis.policy_value_interval, analysis.value_interval)
    for row, interval in enumerate(intervals):
        if analysis.withheld if row else analysis.behaviour.withheld:
            ax.text(0.97, row + 0.2, "interval withheld", ha="right", transform=ax.get_yaxis_transform())
            continue
        ax.plot(interval(0.9), [row, row], "|-", color="C0", markersize=12)
        ax.plot(interval(0.5), [row, row], color="C0", linewidth=6, solid_capstyle="butt")
    ax.plot([analysis.behaviour_value, analysis.value], [0, 1], "o", color="black", markerfacecolor="white")
    label_rows(ax, ["logged behaviour", "recommended", "optimal"])
    ax.xaxis.set_major_locator(MaxNLocator(5))
    total = analysis.statistics.problem.objective.total
    ax.set(xlabel=f"expected {total}", title="A check failed" if analysis.withheld else "Value: 50% and 90% intervals")


def _policy(analysis: Findings, ax: Axes) -> None:
    """The states that the policy visits most, in the log's order. A decision fades with its doubt."""
    table, problem = analysis.table, analysis.statistics.problem
    state = np.array(list(map({label: at for at, label in enumerate(problem.labels.states)}.get, table["state"])))
    reach = np.bincount(state, table["reach"], problem.states)
    present = np.unique(state)
    shown = np.sort(present[np.argsort(-reach[present], kind="stable")[:_STATES]])
    kept = np.isin(state, shown) & (table["reach"] > 0)
    table, state = table[kept], state[kept]
    stage, row = table["stage"].to_numpy() if "stage" in table else 0 * state, np.searchsorted(shown, state)
    actions, which, counts = np.unique(
        problem.policy(analysis.policy)[stage, state], return_inverse=True, return_counts=True
    )
    named = np.sort(np.argsort(-counts, kind="stable")[:_ACTIONS])
    colours = np.tile([0.3, 0.3, 0.3, 1.0], (len(actions), 1))
    colours[named] = colormaps["tab10"]([0, 1, 2, 3, 4, 5, 6, 8, 9][: len(named)])
    image = np.zeros((len(shown), problem.horizon, 4))
    image[row, stage] = colours[which]
    image[row, stage, 3] = 0.1 + 0.9 * table["chance_best"].fillna(0.5).clip(0, 1)
    ax.imshow(image, aspect="auto", interpolation="nearest")
    alone = (table["basis"] == PRIOR_ALONE).to_numpy()
    crosses = ax.plot(stage[alone], row[alone], "x", color="black", markersize=4)
    keys: list[tuple[Artist, str]] = [
        (Patch(color=colours[at]), _short(problem.labels.actions[actions[at]])) for at in named
    ]
    if len(actions) > _ACTIONS:
        keys.append((Patch(color="0.3"), "others"))
    if alone.any():
        keys.append((crosses[0], PRIOR_ALONE))
    # Labels are set afterwards, as a legend leaves out those that begin with an underscore.
    legend = ax.legend(
        [key for key, _ in keys], ["-"] * len(keys), title="action", loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, (_, label) in zip(legend.get_texts(), keys, strict=True):
        text.set(text=label, parse_math=False)
    label_rows(ax, [_short(problem.labels.states[at]) for at in shown])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    states = f"state ({len(shown)} of {len(present):,})" if len(shown) < len(present) else "state"
    ax.set(xlabel="stage", ylabel=states, title="Policy: paler where less sure")
    if problem.objective.infinite:
        ax.set(xlabel="", xticks=[])


def _next_episodes(analysis: Findings, ax: Axes) -> None:
    cells = analysis.next_episodes[:_CELLS]
    ax.set_title("Where to spend the next episodes")
    if analysis.withheld or not len(cells):
        ax.text(
            0.5,
            0.5,
            "Withheld." if analysis.withheld else "No decision is in doubt.",
            ha="center",
            transform=ax.transAxes,
        )
        ax.set_axis_off()
        return
    names = [name for name in ("stage", "state", "action") if name in cells]
    bars = ax.barh(range(len(cells)), cells["share_of_doubt"], color="C1")
    ax.bar_label(bars, [f"{visits:,} so far" for visits in cells["visits"]], padding=3, fontsize="small")
    label_rows(ax, [", ".join(map(_short, cell)) for cell in zip(*(cells[name] for name in names), strict=True)])
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%" if share <= 1 else "")
    ax.set(xlabel="share of the doubt", ylabel=", ".join(names), xlim=(0, 1.45 * cells["share_of_doubt"].max()))
