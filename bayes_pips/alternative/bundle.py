"""The best allocation on an MDP of any size, by a proximal bundle method whose only solver is planning."""

import math
from collections.abc import Iterator
from itertools import count

import jax
import numpy as np

from bayes_pips.alternative.allocation import Allocation, Bracket, Care, Cuts, Goal, Respond, passes, policy_of
from bayes_pips.alternative.game import Game, Prices, most_earned, play
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.planning import pool_stages
from bayes_pips.mdp.solution import true_model, visit_probabilities

# A cut is accurate only near the allocation that gave it, so each round keeps this share of every cell's visits.
_KEPT = 0.7
# In units of what one step earns, this is the curvature of a normal posterior's cost. It falls as the bracket closes.
_TEMPERATURE, _COOLEST = 2.0, 0.1
# The shares of the bracket's width that go to keeping every cell visited, every action tried and every cut weighted.
_CELL_BARRIER, _ACTION_FLOOR, _CUT_BARRIER = 0.3, 0.05, 0.05
_MAX_CUTS, _CUT_ENTRIES = 1024, 2**24
# A round's planning goes through about this many transitions.
_PLANNED_ENTRIES = 3e7
_ROUNDS_BETWEEN_SEARCHES = 24


class _Bundle:
    """The cuts that have mattered most, with their weights."""

    def __init__(self, mdp: MDP, cuts: Cuts) -> None:
        structure, parameters = true_model(mdp)
        self._structure, self._rows = jax.device_put((structure.of_visits, parameters.transitions))
        self._even = policy_of(1.0 * mdp.staged_available)
        self._shape, cells = cuts.shape[1:], cuts[0].size
        self._room = max(min(8 * cells, _MAX_CUTS, _CUT_ENTRIES // cells), 64)
        entries = passes(mdp) * mdp.outcomes.probability[0].size + self._room * cells / 8
        self._steps = int(np.clip(_PLANNED_ENTRIES / entries, 40, 500))
        self._cuts, self._weights, self._step = np.zeros((0, cells)), np.zeros(0), 0.1
        self.add(cuts)

    def add(self, cuts: Cuts) -> None:
        self._cuts = np.r_[self._cuts, cuts.reshape(-1, self._cuts.shape[1])]
        self._weights = np.pad(self._weights, (0, len(cuts)))

    def _pooled(self, allocation: Allocation) -> np.ndarray:
        return np.ravel(pool_stages(allocation, self._shape[0]))  # type: ignore[arg-type]

    def least(self, allocation: Allocation) -> float:
        return float((self._cuts @ self._pooled(allocation)).min())

    def upper(self, allocation: Allocation) -> float:
        """No allocation does better against the cuts' weighted mean. Before they have weights, against the lowest."""
        if self._weights.any():
            reward = self._weights @ self._cuts
        else:
            reward = self._cuts[(self._cuts @ self._pooled(allocation)).argmin()]
        return float(most_earned(self._structure, self._rows, reward.reshape(self._shape)))

    def _fair_weights(self, visits: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """The weight that each cut would need by itself, and its share if the low cuts on the same cells split that."""
        parts = self._cuts * visits
        heights = np.maximum(parts.sum(-1), 1e-300)
        alone = heights * np.maximum(heights, level) / np.maximum(np.einsum("kx,kx->k", parts, self._cuts), 1e-300)
        low = np.minimum(level / heights, 1) ** 3
        shares = alone * low / (parts @ (low / heights @ parts) / heights + 0.01)
        return alone, np.maximum(shares / shares.sum(), 1e-30)

    def best_near(self, allocation: Allocation, upper: float, width: float) -> Allocation:
        """The max–min is within this relative `width` below `upper`. The narrower that is, the finer the answer."""
        visits = self._pooled(allocation)
        heights = self._cuts @ visits
        alone, shares = self._fair_weights(visits, max(heights.min(), upper / (1 + width)))
        weights = self._weights + min(width, 0.1) / 2 * shares
        ranks = np.minimum(heights.argsort().argsort(), (-weights / alone).argsort().argsort())
        kept = ranks.argsort()[: self._room]
        self._cuts, spare = self._cuts[kept], (0, self._room - len(kept))
        cuts = np.pad((self._cuts / upper).clip(max=1e30).astype(np.float32), (spare, (0, 0)))
        reached = (visits > 0).reshape(self._shape)
        barrier = Prices(
            np.pad(_CUT_BARRIER * min(width, 0.1) * shares[kept], spare),
            _CELL_BARRIER * width * reached / reached.sum(),
        )
        game = Game(self._structure, self._rows, jax.device_put(cuts.reshape(-1, *self._shape)), barrier)
        prices = Prices(np.pad(weights[kept], spare), barrier.bonus / np.maximum(visits, 1e-300).reshape(self._shape))
        reference = policy_of(policy_of(allocation) + _ACTION_FLOOR * width * self._even)
        temperature = _TEMPERATURE * np.clip(3 * width, _COOLEST, 1) / allocation.sum()
        found = jax.device_get(play(game, prices, self._step, reference, temperature, self._steps))
        self._weights, self._step = found.prices.weights[: len(kept)], float(found.step)
        return found.visits


def _accuracy(width: float) -> float:
    return min(width / 20, 8e-3)


def _starting_allocation(mdp: MDP, policy: np.ndarray) -> Allocation:
    """Random actions alone would hardly reach the end of a long path, so some episodes mostly follow the policy."""
    even, own = policy_of(1.0 * mdp.staged_available), np.eye(mdp.actions)[policy] * mdp.staged_available
    return np.mean([visit_probabilities(mdp, own + share * (even - own)) for share in (1, 0.5, 0.2)], 0)


def by_planning(mdp: MDP, policy: np.ndarray, respond: Respond, goal: Goal) -> Iterator[Bracket]:
    """The best bracket so far, after each round."""
    allocation = smoothed = _starting_allocation(mdp, policy)
    best, cuts = Bracket.first(allocation, respond, _accuracy(1))
    if math.isinf(best.lower):
        yield best
        return
    bundle, searched, width = _Bundle(mdp, cuts), 0, 1.0
    upper = bundle.upper(allocation)

    def height_after(allocation: Allocation, care: Care) -> float:
        found = respond(allocation, _accuracy(width), care)
        bundle.add(found.cuts)
        return min(found.least, bundle.least(allocation))

    for number in count(1):
        yield best._replace(upper=upper)
        allocation = _KEPT * allocation + (1 - _KEPT) * bundle.best_near(allocation, upper, width)
        upper = min(upper, bundle.upper(allocation))
        bundle.add(respond(allocation, _accuracy(width), Care.QUICK).cuts)
        # An average leaves more room for the alternatives that have not been seen.
        smoothed = 0.75 * smoothed + 0.25 * allocation
        candidate = max(allocation, smoothed, key=bundle.least)
        hoped, lower = bundle.least(candidate), min(best.lower, bundle.least(best.allocation))
        # One new cut can widen the bracket for a while, without undoing what is known of the rest.
        width = max(min(upper / max(hoped, lower, 1e-300) - 1, 1.2 * width, 1), 0.2 * goal(number))
        due = upper <= hoped * (1 + 0.8 * goal(number)) or number >= searched + _ROUNDS_BETWEEN_SEARCHES
        if due and hoped > lower:
            searched, height = number, height_after(candidate, Care.THOROUGH)
            if height > (lower := min(lower, bundle.least(best.allocation))):
                best, lower = best._replace(allocation=candidate), height
        # A good allocation leaves thousands of cells nearly as weak as each other, so no ranking finds the weakest.
        if upper <= lower * (1 + goal(number)):
            lower = min(lower, height_after(best.allocation, Care.EXHAUSTIVE))
        best = best._replace(lower=min(lower, upper))
