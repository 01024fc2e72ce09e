"""The plot of the decisions that carry the error probability."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bayes_pips.checks import whole_number
from bayes_pips.diagnostics.draws import CELL
from bayes_pips.diagnostics.figures import event_name, label_rows, panels

# Up to this many stages, a square has room for text. Smaller shares are left without it.
_ANNOTATED_STAGES, _ANNOTATED_SHARE = 12, 0.01


def plot_doubt_map(doubt: xr.Dataset, *, states: int = 20, ax: Axes | None = None) -> Axes:
    """Each decision's share of the error probability, with the action likeliest to be better.

    Only the `states` that carry most are drawn. Grey marks the decisions that the error event does not test.
    """
    if not isinstance(doubt, xr.Dataset) or "rival_share" not in doubt or not set(CELL) <= set(doubt.dims):
        raise ValueError("plot_doubt_map takes the result of doubt_map, with its stage, state and action dimensions.")
    kept = np.sort(np.argsort(-doubt["share"].sum("stage").to_numpy(), kind="stable")[: whole_number("states", states)])
    shown = doubt.isel(state=kept).transpose("state", "stage", "action")
    share, stages = shown["share"].to_numpy(), shown["stage"].to_numpy()
    size = (np.clip(3.2 + 0.8 * len(stages), 5.6, 12), max(1.5 + 0.45 * len(kept), 3))
    (ax,) = panels(1, size, None if ax is None else [ax])
    largest = float(shown["share"].fillna(0).max()) or 1.0
    colours = colormaps["Oranges"].with_extremes(bad="0.85")
    image = ax.imshow(share, cmap=colours, vmin=0, vmax=largest, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="share of the error probability")
    if len(stages) <= _ANNOTATED_STAGES:
        for row, column in np.argwhere(share >= _ANNOTATED_SHARE):
            rival = shown["action"].to_numpy()[shown["rival_share"].to_numpy()[row, column].argmax()]
            colour = "white" if share[row, column] > 0.6 * largest else "black"
            text = f"{share[row, column]:.0%}\n→ {rival}"
            ax.text(column, row, text, color=colour, ha="center", va="center", fontsize="small", parse_math=False)
    ticks = MaxNLocator(_ANNOTATED_STAGES, integer=True).tick_values(0, len(stages))
    columns = [int(tick) for tick in ticks if 0 <= tick < len(stages)]
    ax.set_xticks(columns, stages[columns])
    label_rows(ax, list(shown["state"].to_numpy()))
    ax.set(xlabel="stage") if "stage" in doubt["policy"].dims else ax.set_xticks([])
    hidden = doubt.sizes["state"] > len(kept)
    ax.set_ylabel(f"state ({len(kept)} of {doubt.sizes['state']}, with {np.nansum(share):.0%})" if hidden else "state")
    found = doubt.attrs
    title = f"log Pr({event_name(found['epsilon'])}) = {found['log_prob']:.2f} ± {found['stderr']:.2f}"
    ax.set_title(title + ", not reliable" * (not found["reliable"]), fontsize="medium")
    return ax
