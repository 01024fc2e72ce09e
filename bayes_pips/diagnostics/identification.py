"""How often each agent's answer is right, and how good it is, as the episodes go by."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import ndtri

from bayes_pips.checks import number
from bayes_pips.diagnostics.figures import panels
from bayes_pips.diagnostics.scoring import with_run_dims
from bayes_pips.experiments.records import mdp_of
from bayes_pips.mdp.solution import solve


def wilson(share: xr.DataArray, trials: int, level: float) -> tuple[xr.DataArray, xr.DataArray]:
    """Wilson's score interval for a proportion."""
    pull = ndtri((1 + level) / 2) ** 2 / trials
    reach = (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = ((share + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return low.clip(0, share), high.clip(share, 1)


def identification_rate(runs: xr.Dataset, *, epsilon: float = 0.0, level: float = 0.95) -> xr.Dataset:
    """Over (agent, episode): the share of seeds whose answer loses at most `epsilon`, and their mean performance.

    `rate` and `performance` each have a Wilson interval, as `rate_low`, `rate_high` and so on. For `performance` it
    is on the scale from 0, or from the least value if that is lower, to 1. It is then wider than it need be.
    """
    if not isinstance(runs, xr.Dataset) or not {"correct", "performance"} <= set(runs):
        raise ValueError("identification_rate takes the runs from simulate, with their 'correct' and 'performance'.")
    if number("level", level, positive=True) >= 1:
        raise ValueError(f"level is the interval's coverage, and must be below 1, not {level!r}.")
    correct, epsilon = runs["correct"], number("epsilon", epsilon)
    if epsilon:
        solution = solve(mdp := mdp_of(runs))
        correct = mdp.objective.signed(solution.value - runs["value"]) <= epsilon + solution.tolerance
    scores = with_run_dims(xr.Dataset({"rate": correct, "performance": runs["performance"]}))
    if scores["rate"].isnull().any() or ("value" in runs and runs["value"].isnull().any()):
        raise ValueError("Some of these runs lack a checkpoint. Select the agents, seeds and episodes that all have.")
    seeds = scores.sizes["seed"]
    found: dict[Hashable, xr.DataArray] = {}
    for name, score in scores.astype(float).transpose("agent", "episode", ...).items():
        mean, least = score.mean("seed", skipna=False), score.min("seed").clip(max=0)
        low, high = (least + (1 - least) * end for end in wilson((mean - least) / (1 - least), seeds, level))
        found |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return xr.Dataset(found, attrs={"seeds": seeds, "level": float(level), "epsilon": epsilon})


def plot_identification(
    runs: xr.Dataset, *, quantity: Literal["rate", "performance"] = "rate", ax: Axes | None = None
) -> Axes:
    """Each agent's identification rate or performance factor, with its interval.

    Takes the runs from `simulate`, or the result of `identification_rate` for another ε or level.
    """
    if quantity not in ("rate", "performance"):
        raise ValueError(f"quantity must be 'rate' or 'performance', not {quantity!r}.")
    rates = runs if isinstance(runs, xr.Dataset) and "rate_low" in runs else identification_rate(runs)
    rates = rates.expand_dims([dim for dim in ("agent", "episode") if dim not in rates.dims])
    if quantity == "performance" and rates[quantity].isnull().any():
        raise ValueError("The performance factor is a share of the optimal value, which is 0 in this MDP.")
    (ax,) = panels(1, (6.5, 4.2), None if ax is None else [ax])
    episodes, names, lines = rates["episode"].to_numpy(), [str(name) for name in rates["agent"].to_numpy()], []
    for index, name in enumerate(names):
        mean, low, high = (rates[quantity + end].isel(agent=index).to_numpy() for end in ("", "_low", "_high"))
        lines += ax.plot(episodes, mean, label=name, marker="o" * (len(episodes) == 1))
        ax.fill_between(episodes, low, high, color=lines[-1].get_color(), alpha=0.18, linewidth=0)
    within = f" within {rates.attrs['epsilon']:g}" if rates.attrs.get("epsilon") else ""
    ax.set_xlabel("episodes")
    ax.set_ylabel(f"identification rate{within}" if quantity == "rate" else "performance factor")
    least = min(float(np.min(rates[f"{quantity}_low"])), 0)
    ax.set_ylim(least - 0.02 * (1 - least), 1 + 0.02 * (1 - least))
    ax.spines[["top", "right"]].set_visible(False)
    for text in ax.legend(lines, names, frameon=False).get_texts():
        text.set_parse_math(False)
    return ax
