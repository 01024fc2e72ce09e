"""Plots of contraction curves."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from bayes_pips.alternative.rate import LowerBound
from bayes_pips.diagnostics.figures import literal, panels
from bayes_pips.diagnostics.rates import optimal_rates
from bayes_pips.diagnostics.scoring import with_run_dims
from bayes_pips.experiments.records import stored

Quantity = Literal["rate", "log_prob", "log_prob_right", "log_odds"]

_BAND = (0.1, 0.9)
_STYLES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))
_UNRELIABLE = "some estimates not reliable"


def plot_contraction(
    curve: xr.Dataset,
    *,
    bound: LowerBound | Sequence[LowerBound] | bool | None = True,
    quantity: Quantity = "rate",
    log: bool | None = None,
    label: str = "",
    ax: Axes | None = None,
) -> Axes:
    """The median over seeds, with a band from the 10th to the 90th percentile, beside the optimal rate Γ_M.

    Each agent has a colour, and each prior a line style. A cross marks an estimate that is not reliable.

    Args:
        bound: Each distinct Γ_M in the curve is computed, unless this supplies it or is False.
        quantity: "log_odds" is `log_prob` less `log_prob_right`. It falls through 0 as the data overcome a prior.
            A checkpoint is left out if some seed lacks the quantity.
        log: Whether the vertical axis is logarithmic. By default it is if there are several priors.
        label: Added to the agents' names, to tell them from those of another curve on the same axes.
    """
    if quantity not in get_args(Quantity):
        raise ValueError(f"quantity must be one of {get_args(Quantity)}, not {quantity!r}.")
    if not isinstance(curve, xr.Dataset) or "log_prob" not in curve:
        raise ValueError("plot_contraction takes the result of contraction(runs).")
    curve = with_run_dims(curve)
    if np.isneginf(curve["log_prob"]).all():
        raise ValueError("There is no curve to draw: the error probability is exactly 0, with or without data.")
    values, reliable = _quantity(curve, quantity)
    priors = list(map(str, values["prior"].to_numpy())) if curve.sizes.get("prior", 0) > 1 else []
    given = [bound] if isinstance(bound, LowerBound) else bound if isinstance(bound, Sequence) else []
    rates = optimal_rates(curve, given) if bound and quantity != "log_prob_right" else []
    beside = ax is None and bool(priors)
    ax = ax or panels(1, (8.2 if beside else 6.5, 4.2), None)[0]
    styles, episodes = dict(zip(priors or [""], cycle(_STYLES), strict=False)), curve["episode"].to_numpy()
    bands = (
        values.quantile([_BAND[0], 0.5, _BAND[1]], "seed", skipna=False)
        .transpose("agent", "prior", "quantile", "episode")
        .to_numpy()
    )
    doubtful = ~reliable.all("seed").transpose("agent", "prior", "episode").to_numpy()
    for name, own_bands, own_doubts in zip(curve["agent"].to_numpy(), bands, doubtful, strict=True):
        look: dict[str, Any] = {"label": literal(f"{name}, {label}" if label else name)}
        for (low, median, high), doubts, style in zip(own_bands, own_doubts, styles.values(), strict=True):
            colour = ax.plot(episodes, median, linestyle=style, marker="" if priors else ".", **look)[0].get_color()
            ax.fill_between(episodes, low, high, color=colour, alpha=0.1 if priors else 0.18, linewidth=0)
            if doubts.any():
                ax.scatter(episodes[doubts], median[doubts], marker="x", color=colour)
            look = {"color": colour}
    for name in priors:
        _add_once(ax, [], [], literal(name), color="0.4", linestyle=styles[name])
    for (rate, names), dashes in zip(rates, cycle(_STYLES[1:]), strict=False):
        text = literal(_rate_label(rate, names if len(rates) > 1 else []))
        _draw_rate(ax, rate, episodes, quantity, text, styles.get(names[0], dashes))
    if doubtful.any():
        _add_once(ax, [], [], _UNRELIABLE, marker="x", linestyle="", color="grey")
    _scale_axes(ax, quantity, bool(priors) if log is None else log, bands[:, :, 1], [rate.gamma for rate, _ in rates])
    ax.set(xlabel="episodes, t", ylabel=_axis_label(curve, quantity))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, **({"loc": "center left", "bbox_to_anchor": (1, 0.5)} if beside else {}))
    return ax


def _quantity(curve: xr.Dataset, quantity: Quantity) -> tuple[xr.DataArray, xr.DataArray]:
    """Its values, and whether they are reliable, with a dimension for the priors."""
    if quantity in ("rate", "log_prob"):
        values, reliable = curve[quantity], curve["reliable"]
    elif "log_prob_right" not in curve or curve["log_prob_right"].isnull().all():
        raise ValueError("This curve lacks the probability of being right. Make it with contraction(runs, right=True).")
    else:
        values, reliable = curve["log_prob_right"], curve["reliable"] & (curve["doubt_right"] == "")
        values = curve["log_prob"] - values if quantity == "log_odds" else values
    return (
        (values, reliable) if "prior" in values.dims else (values.expand_dims("prior"), reliable.expand_dims("prior"))
    )


def _add_once(ax: Axes, x: Any, y: Any, label: str, **style: Any) -> None:
    """Every entry of the legend is a line on the axes, so that a later `ax.legend()` keeps it."""
    if all(line.get_label() != label for line in ax.lines):
        ax.plot(x, y, label=label, **style)


def _rate_label(rate: LowerBound, names: list[str]) -> str:
    low, high = rate.bracket
    value = f"{low:.3g} to {high:.3g}" if high > 1.01 * low else f"{rate.gamma:.3g}"
    return (
        f"optimal rate{' for this policy' if rate.epsilon else ''}, Γ = {value}"
        + f"\nfor {', '.join(names)}" * bool(names)
    )


def _draw_rate(ax: Axes, rate: LowerBound, episodes: np.ndarray, quantity: Quantity, label: str, dashes: Any) -> None:
    style: Any = {"color": "black", "linestyle": dashes, "linewidth": 0.9}
    if np.isinf(rate.gamma):
        _add_once(ax, [], [], label, **style)
    elif quantity != "rate":
        times = np.geomspace(episodes[0], episodes[-1], 200)
        _add_once(ax, times, -rate.gamma * times, label, **style)
    elif all(line.get_label() != label for line in ax.lines):
        ax.axhline(rate.gamma, label=label, **style)


def _scale_axes(ax: Axes, quantity: Quantity, log: bool, medians: np.ndarray, gammas: list[float]) -> None:
    ax.set_xscale("log" if log or quantity != "log_prob" else "linear")
    if quantity == "log_odds":
        ax.axhline(0, color="0.7", linewidth=0.6, zorder=0)
    if quantity != "rate":
        ax.set_yscale("symlog" if log else "linear")
        return
    ax.set_yscale("log" if log else "linear")
    ax.autoscale(axis="y")
    last, every = (
        rates[np.isfinite(rates) & (rates > 0)] for rates in (np.r_[gammas, medians[..., -1].ravel()], medians)
    )
    if not log:
        ax.set_ylim(bottom=0)
    elif last.size:
        # Where the error probability is near 1, the rate is nearly 0 and would take up the whole axis.
        ax.set_ylim(max(last.min() / 10, last.max() * 1e-6), 2.5 * every.max(initial=last.max()))


def _axis_label(curve: xr.Dataset, quantity: Quantity) -> str:
    epsilon, ties = float(stored(curve, "epsilon")), "ties" in curve and curve["ties"].any()
    wrong, right = ("best action not optimal", "best actions optimal") if ties else ("π⋆ ∉ Π⋆", "π⋆ ∈ Π⋆")
    wrong, right = (f"loss > {epsilon:g}", f"loss ≤ {epsilon:g}") if epsilon else (wrong, right)
    labels = f"−log Pr({wrong}) / t", f"log Pr({wrong})", f"log Pr({right})", f"log odds of {wrong}"
    return dict(zip(get_args(Quantity), labels, strict=True))[quantity]
