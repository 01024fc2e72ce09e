"""Plots of contraction curves."""

from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from bayes_pips.alternative.rate import LowerBound
from bayes_pips.diagnostics.contraction import optimal_rates, with_run_dims
from bayes_pips.experiments.records import stored

_BAND = (0.1, 0.9)
_DASHES = ("--", "-.", ":")


def plot_contraction(
    curve: xr.Dataset,
    *,
    bound: LowerBound | bool | None = True,
    quantity: Literal["rate", "log_prob"] = "rate",
    ax: Axes | None = None,
) -> Axes:
    """Each agent's median over seeds, with a band from the 10th to the 90th percentile, beside Γ_M.

    Γ_M is computed for the curve's own MDP, prior, ε and policy, unless `bound` supplies it or is False.
    A cross marks a checkpoint at which some seed's estimate is not reliable.
    """
    if quantity not in ("rate", "log_prob"):
        raise ValueError(f"quantity must be 'rate' or 'log_prob', not {quantity!r}.")
    if "rate" not in curve:
        raise ValueError("plot_contraction takes the result of contraction(runs).")
    curve = with_run_dims(curve)
    if np.isneginf(curve["log_prob"]).all():
        raise ValueError("There is no curve to draw: the error probability is exactly 0, with or without data.")
    rates = optimal_rates(curve, bound if isinstance(bound, LowerBound) else None) if bound else []
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(6.5, 4.2), layout="constrained")[1]
    episodes, epsilon = curve["episode"].to_numpy(), float(stored(curve, "epsilon"))
    entries: list[tuple[Any, str]] = []
    for index, name in enumerate(curve["agent"].to_numpy()):
        one = curve.isel(agent=index)
        low, median, high = one[quantity].quantile([_BAND[0], 0.5, _BAND[1]], "seed").to_numpy()
        (line,) = ax.plot(episodes, median, marker=".", label=str(name))
        ax.fill_between(episodes, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
        doubtful = ~one["reliable"].all("seed").to_numpy()
        if doubtful.any():
            ax.scatter(episodes[doubtful], median[doubtful], marker="x", color=line.get_color())
        entries.append((line, str(name)))
    for index, (rate, names) in enumerate(rates):
        label = _rate_label(rate) + (f", for {', '.join(names)}" if len(rates) > 1 else "")
        entries.append((_draw_rate(ax, rate, episodes, quantity, _DASHES[index % len(_DASHES)], label), label))
    if not curve["reliable"].all():
        entries.append((Line2D([], [], marker="x", linestyle="", color="grey"), "some estimates not reliable"))

    event = f"loss > {epsilon:g}" if epsilon else "π⋆ ∉ Π⋆"
    ax.set_xlabel("episodes, t")
    ax.set_ylabel(f"−log Pr({event}) / t" if quantity == "rate" else f"log Pr({event})")
    if quantity == "rate":
        ax.set_xscale("log")
        ax.set_ylim(bottom=0)
    ax.spines[["top", "right"]].set_visible(False)
    for text in ax.legend(*zip(*entries, strict=True), frameon=False).get_texts():
        text.set_parse_math(False)
    return ax


def _rate_label(rate: LowerBound) -> str:
    low, high = rate.bracket
    value = f"{low:.3g} to {high:.3g}" if high > 1.01 * low else f"{rate.gamma:.3g}"
    return f"optimal rate{' for this policy' if rate.epsilon else ''}, Γ = {value}"


def _draw_rate(ax: Axes, rate: LowerBound, episodes: np.ndarray, quantity: str, dashes: Any, label: str) -> Line2D:
    style: Any = {"color": "black", "linestyle": dashes, "linewidth": 1, "label": label}
    if np.isinf(rate.gamma):
        return Line2D([], [], **style)
    if quantity == "log_prob":
        return ax.plot(np.r_[0, episodes], -rate.gamma * np.r_[0, episodes], **style)[0]
    return ax.axhline(rate.gamma, **style)
