"""Prior and posterior predictive checks: could the model have produced these statistics?"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.special import rel_entr
from scipy.stats import rankdata

from bayes_pips.checks import whole_number
from bayes_pips.diagnostics.draws import CELL, ROW, SAMPLE, cell_coords, doubt_about, require_posterior, verdict
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.memory import require_memory


@dataclass(frozen=True, eq=False)
class PredictiveCheck:
    """Replicated statistics, and how the observed ones compare.

    `data` has ArviZ's groups. `summary` has a row for each statistic, and `p_values` has each visited cell's
    own p-value, which does not allow for the number of cells.
    """

    kind: str
    data: xr.DataTree
    summary: pd.DataFrame
    p_values: xr.Dataset
    reliable: bool
    doubt: str

    def __repr__(self) -> str:
        doubt = f"\nNot reliable: {self.doubt}." if self.doubt else ""
        return f"{self.kind.capitalize()} predictive check\n{self.summary.to_string(float_format='%.3g')}{doubt}"


class _Statistic(NamedTuple):
    """One statistic of the marked cells. Along the first axis come the observed values, then the replicates."""

    cells: np.ndarray
    values: np.ndarray
    discrepancy: Float[np.ndarray, "data cell"]
    two_sided: bool = True
    least_spread: float = 0.0


def predictive_check(
    posterior: Posterior, kind: Literal["posterior", "prior"] = "posterior", *, draws: int = 1000, seed: int = 0
) -> PredictiveCheck:
    """Replicate each cell's statistics, given its observed visits, from the posterior or from the prior.

    The statistics are `transition_counts`, `reward_means` unless the prior knows the rewards, and
    `reward_variances` if the likelihood is Gaussian and the data have `reward_squares`.
    """
    require_posterior(posterior, "predictive_check")
    if kind not in ("posterior", "prior"):
        raise ValueError(f"kind must be 'posterior' or 'prior', not {kind!r}.")
    statistics, labels = posterior.statistics, posterior.problem.labels
    counts, draws = statistics.transition_counts, whole_number("draws", draws, 20)
    if not counts.any():
        raise ValueError("There is nothing to check: the statistics hold no visits.")
    if (fractional := counts != np.round(counts)).any():
        raise ValueError(f"Only whole counts can be replicated, and one at {labels.first(fractional)} is not.")
    require_memory(48.0 * draws * counts.size, f"{draws:,} replicates", "Ask for fewer draws.")
    tree = posterior.sample(draws, seed) if kind == "posterior" else posterior.sample_prior(draws, seed)
    sampled, doubt = tree["posterior"].to_dataset(), doubt_about(tree)
    # The replicates' noise must be independent of the stream that made the draws from the same seed.
    generator = np.random.default_rng([seed, 1])
    checked = {"transition_counts": _transition_counts(posterior, sampled, kind, generator)}
    checked |= _reward_statistics(posterior, sampled, generator)

    coords, sample_shape = posterior.problem.coords, tuple(sampled.sizes[dim] for dim in SAMPLE)
    observed, replicated, p_values, rows = {}, {}, {}, {}
    for name, statistic in checked.items():
        dims, empty = (ROW, 0) if name == "transition_counts" else (CELL, np.nan)
        table = np.full((len(statistic.values), *counts.shape[: len(dims)]), empty)
        table[:, statistic.cells] = statistic.values
        observed[name] = (dims, table[0])
        replicated[name] = ((*SAMPLE, *dims), table[1:].reshape(*sample_shape, *table.shape[1:]))
        by_cell = np.full(counts.shape[:3], np.nan)
        by_cell[statistic.cells], worst, overall, worst_p_value = _p_values(statistic)
        p_values[name] = (CELL, by_cell)
        stage, state, action = np.argwhere(statistic.cells)[worst].tolist()
        rows[name] = {
            "p_value": overall,
            "worst_p_value": worst_p_value,
            "stage": stage,
            "state": labels.states[state],
            "action": labels.actions[action],
            "cells": int(statistic.cells.sum()),
        }
    groups = {
        f"{kind}_predictive": xr.Dataset(replicated, {dim: sampled[dim].to_numpy() for dim in SAMPLE} | coords),
        "observed_data": xr.Dataset(observed, coords),
        "constant_data": xr.Dataset({"visits": (CELL, statistics.visits)}, cell_coords(posterior)),
    }
    return PredictiveCheck(
        kind,
        xr.DataTree.from_dict(groups),
        pd.DataFrame.from_dict(rows, orient="index").rename_axis("statistic"),
        xr.Dataset(p_values, cell_coords(posterior)),
        bool(verdict(doubt)["reliable"]),
        doubt,
    )


def _at_cells(draws: xr.DataArray, cells: np.ndarray) -> np.ndarray:
    """Draws as (draw, cell, ...), with the chains end to end."""
    chosen = draws.transpose(*SAMPLE, *CELL, ...).to_numpy()[:, :, cells]
    return chosen.reshape(-1, *chosen.shape[2:]).astype(float)


def _transition_counts(
    posterior: Posterior, sampled: xr.Dataset, kind: str, generator: np.random.Generator
) -> _Statistic:
    cells = posterior.statistics.visits > 0
    observed = posterior.statistics.transition_counts[cells].astype(np.int64)
    rows = _at_cells(sampled["transitions"], cells)
    replicates = generator.multinomial(observed.sum(-1), rows / rows.sum(-1, keepdims=True))
    counts = np.concatenate([observed[None], replicates])
    root_deviance = np.sqrt(2 * np.maximum(rel_entr(counts, counts.mean(0)).sum(-1), 0))
    # Rows can be too even for a sparse prior. A posterior is fitted to them, so nearness to its mean is no fault.
    return _Statistic(cells, counts, root_deviance, two_sided=kind == "prior", least_spread=0.7)


def _reward_statistics(
    posterior: Posterior, sampled: xr.Dataset, generator: np.random.Generator
) -> dict[str, _Statistic]:
    statistics = posterior.statistics
    cells = statistics.visits > 0
    means = _at_cells(sampled["rewards"], cells)
    if posterior.knowledge.structure.payoffs is not None or (means == means[0]).all():
        return {}
    std: Any = posterior.reward_std
    if "reward_std" in sampled:
        # The site's own axes are unnamed, and broadcast against the cells from the right.
        drawn = sampled["reward_std"].transpose(*SAMPLE, ...).to_numpy()
        drawn = drawn.reshape(len(means), *[1] * (5 - drawn.ndim), *drawn.shape[2:])
        std = np.broadcast_to(drawn, (len(means), *cells.shape))[:, cells]
    replicated = posterior.read.family.replicate(statistics, means, np.broadcast_to(std, means.shape), generator)
    return {name: _Statistic(*columns) for name, columns in replicated.items()}


def _p_values(statistic: _Statistic) -> tuple[np.ndarray, int, float, float]:
    """Each cell's p-value, the worst cell, and p-values for all the cells together and for the worst.

    The data are ranked as one more replicate. The last two compare the data's summary of its cells with each
    replicate's, which allows for the number of cells and for their dependence.
    """
    discrepancy = statistic.discrepancy
    spread = np.maximum(discrepancy.std(0), statistic.least_spread)
    scores = (discrepancy - discrepancy.mean(0)) / np.where(spread > 0, spread, 1)
    tails = rankdata(-discrepancy, "max", axis=0) / len(discrepancy)
    if statistic.two_sided:
        lower = rankdata(discrepancy, "max", axis=0) / len(discrepancy)
        tails, scores = np.minimum(2 * np.minimum(tails, lower), 1), np.abs(scores)
    surprise = -np.log(tails).sum(1)
    # With many cells, most replicates are the most extreme in one of them. The scores break those ties.
    least = tails.min(1)
    scores = np.where(tails == least[:, None], scores, -np.inf)
    as_bad = (least < least[0]) | ((least == least[0]) & (scores.max(1) >= scores[0].max()))
    return tails[0], int(scores[0].argmax()), float((surprise >= surprise[0] - 1e-9).mean()), float(as_bad.mean())
