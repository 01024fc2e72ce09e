"""The data under each labelled draw: every observation's log likelihood, and replicates of the statistics."""

from typing import Any

import numpy as np
import xarray as xr

from bayes_pips.inference.draws import SAMPLE, at_every_stage
from bayes_pips.inference.families.base import Replicates
from bayes_pips.inference.model import Model
from bayes_pips.io.visited import CELL, ROW
from bayes_pips.mdp.statistics import Statistics
from bayes_pips.memory import require_memory

_NEGLIGIBLE = 1e-9


def require_replicable(statistics: Statistics, draws: int) -> None:
    """To be called before drawing, which may take minutes."""
    size = statistics.visits.size * statistics.problem.states
    require_memory(48.0 * draws * size, f"{draws:,} replicates", "Ask for fewer draws.")
    counts = statistics.transition_counts
    if (fractional := counts != np.round(counts)).any():
        raise ValueError(
            f"Only whole counts can be replicated, and one at {statistics.problem.labels.first(fractional)} is not."
        )


class Observations:
    """Of `statistics`, under the dense draws in `group`. `reward_std` is σ unless that is drawn too."""

    def __init__(self, statistics: Statistics, model: Model, reward_std: float, group: xr.Dataset) -> None:
        self._statistics, self._model, self._cells = statistics, model, statistics.visits > 0
        self._sample = {dim: group[dim].to_numpy() for dim in SAMPLE}
        self._shape = tuple(map(len, self._sample.values()))
        self._rows, self._means = (
            at_every_stage(group[name], model.problem)[:, :, self._cells].reshape(np.prod(self._shape), -1, *tail)
            for name, tail in (("transitions", [model.problem.states]), ("rewards", []))
        )
        std: Any = (
            group["reward_std"].transpose(*SAMPLE).to_numpy().reshape(-1, 1) if "reward_std" in group else reward_std
        )
        self._std = np.broadcast_to(std, self._means.shape)

    def log_likelihood(self, eta: float) -> xr.Dataset:
        """Each transition is one observation, and so is each reward unless it comes with the transition."""
        statistics, model = self._statistics, self._model
        counts, visits = statistics.transition_counts[self._cells], statistics.visits[self._cells]
        size = np.ceil(counts).sum() + np.ceil(visits).sum()
        remedy = "Ask for fewer draws, or use an earlier checkpoint."
        require_memory(32.0 * len(self._rows) * size, f"The log likelihood of {size:,.0f} observations", remedy)
        entry, _, weights = _listed(counts.ravel())
        # A probability that has underflowed is not one of 0.
        parts = [weights * np.log(np.maximum(self._rows.reshape(len(self._rows), -1)[:, entry], 1e-300))]
        cells = [entry // counts.shape[-1]]
        if model.cells.payoffs is None:
            cell, rank, weights = _listed(visits)
            parts.append(
                weights * model.family.pointwise(statistics, cell, rank, self._means[:, cell], self._std[:, cell])
            )
            cells.append(cell)
        places = np.argwhere(self._cells)[np.concatenate(cells)].T
        coords = {
            f"observed_{dim}": ("observation", model.problem.coords[dim][at])
            for dim, at in zip(CELL, places, strict=True)
        }
        coords["observed_kind"] = (
            "observation",
            np.repeat(["transition", "reward"][: len(cells)], list(map(len, cells))),
        )
        values = eta * np.concatenate(parts, -1)
        # ArviZ refuses an observation whose likelihood is the same in every draw, as a known transition's is.
        values[:, np.ptp(values, axis=0) < _NEGLIGIBLE] += np.linspace(-_NEGLIGIBLE, _NEGLIGIBLE, len(values))[:, None]
        values = values.reshape(*self._shape, -1)
        return xr.Dataset(
            {"steps": ((*SAMPLE, "observation"), values)},
            self._sample | {"observation": np.arange(values.shape[-1])} | coords,
        )

    def replicated(self, generator: np.random.Generator) -> Replicates:
        """Each statistic of each visited cell, given its visits. The counts are their own scores."""
        statistics, counts = self._statistics, self._statistics.transition_counts
        observed, rows = counts[self._cells].astype(np.int64), self._rows.astype(float)
        drawn = np.concatenate(
            [observed[None], generator.multinomial(observed.sum(-1), rows / rows.sum(-1, keepdims=True))]
        )
        found: Replicates = {"transition_counts": (self._cells, drawn, drawn)}
        if self._model.cells.payoffs is not None or (self._means == self._means[0]).all():
            return found
        return found | self._model.family.replicate(statistics, self._means.astype(float), self._std, generator)

    def groups(self, replicates: Replicates, kind: str) -> dict[str, xr.Dataset]:
        """ArviZ's, for the "prior" or the "posterior". An unvisited cell's reward statistics are NaN."""
        observed, drawn, coords = {}, {}, self._model.problem.coords
        for name, (cells, values, _) in replicates.items():
            dims, empty = (ROW, 0) if name == "transition_counts" else (CELL, np.nan)
            table = np.full((len(values), *cells.shape, *values.shape[2:]), empty)
            table[:, cells] = values
            observed[name] = (dims, table[0])
            drawn[name] = ((*SAMPLE, *dims), table[1:].reshape(*self._shape, *table.shape[1:]))
        return {
            f"{kind}_predictive": xr.Dataset(drawn, self._sample | coords),
            "observed_data": xr.Dataset(observed, coords),
            "constant_data": xr.Dataset(
                {"visits": (CELL, self._statistics.visits)}, {dim: coords[dim] for dim in CELL}
            ),
        }


def _listed(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each observation, which count it is part of, its rank there, and its weight, which is 1 in a whole count."""
    sizes = np.ceil(counts).astype(int)
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) - (sizes.cumsum() - sizes)[owner], counts[owner] / sizes[owner]
