"""The posterior of the model for logs: its draws, its means given part of the log, and what it found."""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import jax
import numpy as np

from bayes_pips.inference.estimate import Estimate, Moments
from bayes_pips.inference.pooled.hierarchy import AXES, SHARED
from bayes_pips.inference.pooled.model import LOG_ODDS, REWARDS, LogModel
from bayes_pips.inference.pooled.rows import MeanRows, RowPosterior, dirichlet
from bayes_pips.inference.samplers import batch_size
from bayes_pips.mdp.planning import NestedRows, Parameters


class PooledPosterior:
    """A `LogPosterior`. `block` deals the model's steps into blocks."""

    def __init__(self, model: LogModel, block: np.ndarray, generator: np.random.Generator) -> None:
        self.model, self.shared_stages, problem = model, model.shared_stages, model.problem
        self._counts = {name: part.counts(block).cumsum(1) for name, part in model.parts.items()}
        self.parts = {
            name: RowPosterior(part.hierarchy, self._counts[name][:, -1], generator)
            for name, part in model.parts.items()
        }
        self.structure = problem.objective.structure(problem.initial, np.array(problem.available))
        self.stages_differ = any(
            part.hierarchy.tree != SHARED and (part.log_odds is None or part.log_odds > LOG_ODDS)
            for part in model.parts.values()
        )
        # One shape for all tables of cells lets more logs share their compiled code.
        stages = 1 if self.shared_stages and not model.cut_at_horizon else problem.horizon
        self._cells, moves = (stages, problem.states, problem.actions), self.parts["transitions"]
        self.size = sum(part.size for part in self.parts.values()) + 3 * math.prod(self._cells)
        self.stage_size = moves.size // moves.levels[-1].shape[0] + 4 * problem.states * problem.actions

    def estimates(self) -> list[Estimate]:
        """Surprises are left out: they would only favour the actions that were tried least."""
        means = {name: part.means(self._counts[name]) for name, part in self.parts.items()}
        return [self.estimate(dict(zip(means, own, strict=True))) for own in zip(*means.values(), strict=True)]

    def estimate(self, means: dict[str, MeanRows]) -> Estimate:
        model, rows = self.model, {name: own.rows for name, own in means.items()}

        def moments(name: str) -> Moments:
            mean, variance, noise = model.mean_of(name, rows), np.zeros(()), np.zeros(())
            if name in means:
                values = model.parts[name].values
                spread = (rows[name] * (values - (rows[name] @ values)[..., None]) ** 2).sum(-1)
                variance, noise = spread * means[name].variance, spread * model.parts[name].noise
            return Moments(*(np.broadcast_to(part, self._cells) for part in (mean, variance, noise)))

        moves = means["transitions"]
        variance = np.broadcast_to(moves.variance, self._cells)
        return Estimate(moves.rows, variance, model.payoffs, *map(moments, ("ending", *REWARDS)))

    def batches(self, generator: np.random.Generator) -> Iterator[Parameters]:
        model, dense = self.model, self.parts["transitions"].dense
        # The planner's tables have every stage, whether or not the draw's do.
        batch = batch_size(self.size + model.problem.available.size) if dense and self.size < 2**20 else 1
        surprise = np.concatenate([model.surprise_prior, model.visits[..., None]], -1)
        for first in count(0, batch):
            parts: dict[str, Any] = {
                name: part.draw(first + np.arange(batch), generator) for name, part in self.parts.items()
            }
            surprises = dirichlet(np.broadcast_to(surprise, (batch, *surprise.shape)), generator)
            goes_on, rewards = (
                np.broadcast_to(part, (batch, *self._cells)) for part in model.combine(parts, surprises)
            )
            moves = parts["transitions"] if dense else jax.tree.map(lambda part: part[None], parts["transitions"])
            yield Parameters(NestedRows(None, None, goes_on, moves), rewards)  # type: ignore[arg-type]

    @property
    def description(self) -> list[str]:
        lines = [self.model.description[0]]
        for name, part in self.parts.items():
            if name != "transitions" or self.model.problem.has_moves:
                steps = (np.median(state.concentration) * self.model.parts[name].noise for state in part.states[1:])
                pulls = (
                    f"{float(f'{own:.2g}'):,g} among {AXES[axis]}s"
                    for axis, own in zip(part.hierarchy.tree, steps, strict=True)
                )
                lines.append(f"In steps' worth, the {self.model.words(name)} are pooled by {', '.join(pulls)}.")
        return lines + self.model.description[1:]
