"""Modes that rest on cells without data.

Such a mode has twins: any other untried action, or unvisited state, would serve as well. A path through several has too
many twins to list. So those cells are left untilted, and annealing finds out which of them a draw will use.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from bayes_pips.alternative.descent import Modes
from bayes_pips.inference.belief import UNIFORM_PRECISION, Belief
from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.planning import pool_stages

# In nats: a cell that is tilted less than this singles out no twin, and a mixture can cope with this many twins.
_MILD, _FEW_TWINS = 1.0, 2.5


class Untilted(NamedTuple):
    """A tilt without its part in unvisited cells, that part's KL divergence, and about the log of its twins' number."""

    tilt: Float[np.ndarray, "coordinate"]
    removed: float = 0.0
    log_twins: float = 0.0


class Unvisited(NamedTuple):
    """The `cells` without data, the belief's `rows` and bounded `rewards` there, and the `outcomes` that lead there."""

    belief: Any
    cells: Bool[np.ndarray, "#stage state action"]
    rows: Bool[np.ndarray, "#stage state action"]
    rewards: Bool[np.ndarray, "#stage state action"]
    outcomes: Bool[np.ndarray, "#stage state action outcome"]

    @classmethod
    def of(cls, knowledge: Knowledge, belief: Belief, prior: Belief) -> "Unvisited":
        knowledge, belief, prior = jax.device_get((knowledge, belief, prior))
        layout, concentration, curvature = belief.layout, belief.concentration, belief.rewards.curvature
        rows = (layout.total(concentration - prior.concentration) == 0) & (layout.total(concentration > 0) > 1)
        rewards = (belief.width > 0) & (curvature == prior.rewards.curvature) & (curvature < UNIFORM_PRECISION)
        shape = knowledge.concentration.shape
        cells = pool_stages(knowledge.tally.visits, shape[0]) == 0
        ahead = np.roll(cells.all(-1), -1, 0)
        stage, *_, following = knowledge.layout.transitions(shape)
        outcomes, stages = np.zeros(concentration.shape, bool), knowledge.row_stages
        outcomes[:stages, ..., : shape[-1]] = ahead[stage, following][:stages]
        return cls(belief, *map(np.asarray, (cells, rows, rewards, outcomes & (concentration > 0))))

    def untilted(self, tilt: np.ndarray) -> Untilted:
        belief, layout = self.belief, self.belief.layout
        if not (self.rows.any() or self.rewards.any()):
            return Untilted(tilt)
        (rows, rewards), shapes = belief.split(tilt), belief.concentration
        of_rows = self.rows * layout.total(shapes * (rows / (1 - rows) + np.log1p(-rows)))
        of_rewards = self.rewards * np.log1p(rewards**2 / UNIFORM_PRECISION) / 2
        of_rows, of_rewards = (np.where(costs > _MILD, costs, 0) for costs in (of_rows, of_rewards))
        # The twins cannot be more than the cells to choose from, nor together likelier than 1.
        log_twins = sum(
            np.minimum(costs, np.log(np.maximum(cells.sum((1, 2), keepdims=True), 1))).sum()
            for costs, cells in ((of_rows, self.rows), (of_rewards, self.rewards))
        )
        if log_twins < _FEW_TWINS:
            return Untilted(tilt)
        # A row that favours one unvisited state favours them all alike.
        weights = self.outcomes * shapes
        rates = layout.spread(layout.total(weights) / np.maximum(layout.total(weights / (1 - rows)), 1e-300))
        rows = np.where(layout.spread(of_rows > 0), 0, np.where(self.outcomes, 1 - rates, rows))
        kept = np.r_[rows.ravel(), np.where(of_rewards > 0, 0, rewards).ravel()]
        return Untilted(kept, of_rows.sum() + of_rewards.sum(), log_twins)

    def matter(self, modes: Modes) -> bool:
        """Whether twins of these modes may hold a twentieth of the probability or more."""
        costs, tilts = np.asarray(modes.cost), np.asarray(modes.tilt)
        # Twins can make up for no more than the cells to choose from, at each stage.
        reach = 2 * len(self.rows) * np.log1p(self.rows.sum() + self.rewards.sum())
        costs, tilts = (column[costs < costs.min() + reach] for column in (costs, tilts))
        log_twins = np.array([self.untilted(tilt).log_twins for tilt in tilts])
        return bool(log_twins.any() and logsumexp((log_twins - costs)[log_twins > 0]) > logsumexp(-costs) - 3)
