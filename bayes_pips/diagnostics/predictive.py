"""Prior and posterior predictive checks: could the model have produced these statistics?"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy.special import rel_entr
from scipy.stats import rankdata

from bayes_pips.checks import whole_number
from bayes_pips.diagnostics.draws import CELL, cell_coords, doubt_about, require_posterior, verdict
from bayes_pips.inference.base_posterior import Posterior
from bayes_pips.inference.observations import require_replicable
from bayes_pips.io.results import stamp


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
    discrepancy: Float[np.ndarray, "data cell"]
    two_sided: bool = True
    least_spread: float = 0.0


def predictive_check(
    posterior: Posterior, kind: Literal["posterior", "prior"] = "posterior", *, draws: int = 1000, seed: int = 0
) -> PredictiveCheck:
    """Replicate each cell's statistics, given its observed visits, from the posterior or from the prior.

    The statistics are `transition_counts`, `reward_means` unless the prior knows the rewards, and
    `reward_variances` if the likelihood is Gaussian and the data have `reward_squares`.

    The replicates ignore η, and are not whole episodes. Rows are judged by their deviance, on both sides in a prior
    check. The p-values in `summary` allow for the number of cells, and are at least 1/(`draws` + 1). Prior p-values are
    uniform if the visits are fixed. Posterior ones use the data twice, so they test only what a prior shares or holds
    tightly.
    """
    require_posterior(posterior, "predictive_check")
    if kind not in ("posterior", "prior"):
        raise ValueError(f"kind must be 'posterior' or 'prior', not {kind!r}.")
    visits, labels, draws = posterior.statistics.visits, posterior.problem.labels, whole_number("draws", draws, 20)
    if not visits.any():
        raise ValueError("There is nothing to check: the statistics hold no visits.")
    require_replicable(posterior.statistics, draws)
    tree = posterior.sample(draws, seed) if kind == "posterior" else posterior.sample_prior(draws, seed)
    observations, doubt = posterior.observations(tree), doubt_about(tree)
    # The replicates' noise must be independent of the stream that made the draws from the same seed.
    replicates, p_values, rows = observations.replicated(np.random.default_rng([seed, 1])), {}, {}
    for name, (cells, _, scores) in replicates.items():
        statistic = _of_counts(cells, scores, kind) if name == "transition_counts" else _Statistic(cells, scores)
        by_cell = np.full(visits.shape, np.nan)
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
    return PredictiveCheck(
        kind,
        xr.DataTree.from_dict(
            {"/": xr.Dataset(attrs=stamp("predictive_check"))} | observations.groups(replicates, kind)
        ),
        pd.DataFrame.from_dict(rows, orient="index").rename_axis("statistic"),
        xr.Dataset(p_values, cell_coords(posterior)),
        bool(verdict(doubt)["reliable"]),
        doubt,
    )


def _of_counts(cells: np.ndarray, counts: np.ndarray, kind: str) -> _Statistic:
    root_deviance = np.sqrt(2 * np.maximum(rel_entr(counts, counts.mean(0)).sum(-1), 0))
    # Rows can be too even for a sparse prior. A posterior is fitted to them, so nearness to its mean is no fault.
    return _Statistic(cells, root_deviance, two_sided=kind == "prior", least_spread=0.7)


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
