"""An MDP's dynamics as a short list of outcomes for each cell."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_pips.checks import require_memory
from bayes_pips.mdp.problem import SUM_TOLERANCE, Labels


class Outcomes(NamedTuple):
    """What can follow each (stage, state, action). Padding has probability 0.

    The stage axis has length 1 in a stationary MDP. A next state may be listed more than once.
    """

    next_state: Int[np.ndarray, "#stage state action outcome"]
    probability: Float[np.ndarray, "#stage state action outcome"]
    reward: Float[np.ndarray, "#stage state action outcome"]
    terminated: Bool[np.ndarray, "#stage state action outcome"]

    @property
    def available(self) -> Bool[np.ndarray, "#stage state action"]:
        return np.asarray(self.probability.any(-1))

    @property
    def reward_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest reward of each available cell, as flat arrays."""
        possible = self.probability > 0
        least = self.reward.min(-1, where=possible, initial=np.inf)
        greatest = self.reward.max(-1, where=possible, initial=-np.inf)
        return least[self.available], greatest[self.available]

    def total_by_next_state(self, values: np.ndarray) -> Float[np.ndarray, "#stage state action state"]:
        cells, states = self.next_state.shape[:3], self.next_state.shape[1]
        size = np.prod(cells, dtype=float) * states
        require_memory(
            24 * size, f"A dense table for {states:,} states and {cells[2]:,} actions", "Merge states or actions."
        )
        row_starts = states * np.arange(np.prod(cells)).reshape(*cells, 1)
        totals = np.bincount((row_starts + self.next_state).ravel(), values.ravel(), int(size))
        return totals.reshape(*cells, states)

    def mean_by_next_state(self, values: np.ndarray, otherwise: np.ndarray | float) -> np.ndarray:
        """E[values | cell, next state].

        A transition that never happens takes the value on which all the others into its next state
        agree, or `otherwise` if they do not.
        """
        mass = self.total_by_next_state(self.probability)
        possible = mass > 0
        means = self.total_by_next_state(self.probability * values) / np.where(possible, mass, 1)
        least = means.min((0, 1, 2), where=possible, initial=np.inf)
        greatest = means.max((0, 1, 2), where=possible, initial=-np.inf)
        return np.where(possible, means, np.where(np.isclose(least, greatest, atol=0), least, otherwise))


def group_outcomes(
    shape: tuple[int, int, int], cells: tuple[np.ndarray, np.ndarray, np.ndarray], listed: Outcomes, labels: Labels
) -> Outcomes:
    """Validate a flat list of outcomes, and group it by its (stage, state, action) indices."""
    index = np.ravel_multi_index(cells, shape)

    def refuse(faulty: np.ndarray, fault: str) -> None:
        if faulty.any():
            stage, state, action = (int(axis[faulty.argmax()]) for axis in cells)
            raise ValueError(f"At {labels.cell(stage if shape[0] > 1 else None, state, action)}, {fault}.")

    forbidden = np.isneginf(listed.reward)
    if forbidden.any():
        # A reward of −inf forbids its action if it can be paid. Such a row may also have been left as zeros.
        can_happen = listed.probability != 0
        left_out = forbidden | np.isin(index, index[forbidden & (can_happen | ~np.isin(index, index[can_happen]))])
        if left_out.all():
            raise ValueError("Every action has a reward of −inf, which forbids it.")
        index, cells = index[~left_out], tuple(axis[~left_out] for axis in cells)  # type: ignore[assignment]
        listed = Outcomes(*(column[~left_out] for column in listed))
    refuse(~np.isfinite(listed.probability), "a transition probability is NaN or infinite")
    refuse(listed.probability < 0, "a transition probability is negative")
    refuse(~np.isfinite(listed.reward), "a reward is NaN or infinite")
    _, row = np.unique(index, return_inverse=True)
    sums = np.bincount(row, listed.probability)[row]
    refuse(
        sums == 0,
        "the transition probabilities sum to 0, not 1. If that action cannot be taken there, mark it with available=, "
        "give it a reward of -inf, or leave its rows out of a table",
    )
    unbalanced = np.abs(sums - 1) > SUM_TOLERANCE
    refuse(unbalanced, f"the transition probabilities sum to {sums[unbalanced.argmax()]:.6g}, not 1")

    # Sorting on every column makes the MDP, and so a seed's run, independent of the order of the rows.
    order = np.lexsort((listed.probability, listed.terminated, listed.reward, listed.next_state, index))
    order = order[listed.probability[order] > 0]
    index = index[order]
    slot = np.arange(len(index)) - np.searchsorted(index, index)
    width = int(slot.max()) + 1
    require_memory(
        64 * np.prod(shape, dtype=float) * width,
        f"An MDP with {shape[1]:,} states, {shape[2]:,} actions and up to {width:,} outcomes for each",
        "Merge states or actions.",
    )

    def grouped(column: np.ndarray) -> np.ndarray:
        table = np.zeros((np.prod(shape), width), column.dtype)
        table[index, slot] = column[order]
        table.flags.writeable = False
        return table.reshape(*shape, width)

    return Outcomes(*map(grouped, listed._replace(probability=listed.probability / sums)))
