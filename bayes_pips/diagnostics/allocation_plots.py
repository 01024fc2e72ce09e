"""An agent's allocation against the optimal one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from bayes_pips.diagnostics.figures import literal, panels


def plot_allocation(rates: xr.Dataset, *, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Each agent's visits to each cell against the optimal ones, from `allocation_rates`, as medians over the seeds.

    A point below the diagonal is a cell that the agent visits too seldom. A ring marks the cell where more visits would
    raise the rate most. The optimal visits to a cell that decides nothing are not unique.
    """
    if not isinstance(rates, xr.Dataset) or "optimal_allocation" not in rates:
        raise ValueError("plot_allocation takes the result of allocation_rates(runs).")
    for dim in ("agent", "seed"):
        rates = rates if dim in rates.dims else rates.expand_dims(dim)
    agents = [rates.isel(agent=index) for index in range(rates.sizes["agent"])]
    tables = [_by_cell(one) for one in agents]
    top = 1.5 * max(table[name].max().item() for table in tables for name in ("own", "best"))
    # Below one visit in the whole run, the axes are linear.
    scale: Any = {"linthresh": 10 ** np.floor(-np.log10(rates["episode"].item())), "linscale": 0.5}
    axes = panels(len(agents), (3.6 * len(agents), 4), axes, sharey=True)
    for index, (ax, one, table) in enumerate(zip(axes, agents, tables, strict=True)):
        best, own = (table[name].to_numpy() for name in ("best", "own"))
        ax.plot([0, top], [0, top], color="0.6", linewidth=0.8)
        ax.scatter(best[best + own > 0], own[best + own > 0], 14, f"C{index}", alpha=0.6, linewidths=0, clip_on=False)
        weakest = table.isel(table["gain"].argmax(...))  # type: ignore[arg-type]
        label = literal("bottleneck:\n" + ", ".join(f"{dim} {weakest[dim].item()}" for dim in table["gain"].dims))
        ax.scatter(weakest["best"], weakest["own"], 110, "none", edgecolors="black", label=label, clip_on=False)
        ax.set_xscale("symlog", **scale)
        ax.set_yscale("symlog", **scale)
        share = (one["rate"] / one["gamma"]).median().item()
        ax.set_title(f"{one['agent'].item()}: can reach {share:.2g} Γ", parse_math=False, fontsize="medium")
        ax.set(xlim=(0, top), ylim=(0, top), xlabel="optimal visits per episode")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.18), fontsize="small")
    axes[0].set_ylabel("the agent's visits per episode")
    return axes


def _by_cell(one_agent: xr.Dataset) -> xr.Dataset:
    """Stages that share their parameters count as one."""
    table = one_agent[["allocation", "optimal_allocation", "gain"]]
    table = table.sum("stage") if one_agent["shared_stages"].all() else table
    return (
        table.median("seed").assign(gain=table["gain"].mean("seed")).rename(allocation="own", optimal_allocation="best")
    )
