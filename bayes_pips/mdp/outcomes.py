"""An MDP's dynamics as a short list of outcomes for each cell."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.problem import SUM_TOLERANCE, Labels
from bayes_pips.mdp.sparse import SparseTable, Table, dense_if_small


class Listing(NamedTuple):
    """Outcomes as columns, with one entry for each. A transition may be listed more than once."""

    stage: np.ndarray
    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    def select(self, rows: np.ndarray) -> "Listing":
        return Listing(*(column[rows] for column in self))


class Outcomes(NamedTuple):
    """What can follow each (stage, state, action), as rows. The stage axis has length 1 in a stationary MDP."""

    layout: Layout
    probability: Float[np.ndarray, "#stage state action outcome"]
    reward: Float[np.ndarray, "#stage state action outcome"]
    terminated: Bool[np.ndarray, "#stage state action outcome"]

    @classmethod
    def of(cls, shape: tuple[int, ...], listed: Listing, *, blocks: bool = True) -> "Outcomes":
        """Of valid outcomes in order."""
        layout, positions = Layout.of(shape, listed[:4], blocks=blocks)

        def as_rows(column: np.ndarray) -> np.ndarray:
            table = np.zeros(np.shape(layout.successors), column.dtype)  # type: ignore[arg-type]
            table.flat[positions] = column
            table.flags.writeable = False
            return table

        return cls(layout, *map(as_rows, listed[4:]))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of a dense table of its transitions."""
        stages, *cells = self.probability.shape[:3]
        states, actions = cells if self.layout.first is None else self.layout.first.shape
        return stages, states, actions, states

    def listed(self) -> Listing:
        indices, probability = self.layout.entries(self.probability)
        possible = self.probability > 0
        return Listing(*indices, probability, self.reward[possible], self.terminated[possible])  # type: ignore[call-arg]

    @property
    def available(self) -> Bool[np.ndarray, "#stage state action"]:
        return self.layout.first_entries(self.probability) > 0  # type: ignore[arg-type, return-value]

    @property
    def reward_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest reward of each available cell, as flat arrays."""
        least, greatest = (
            sign * self.layout.maximum(np.where(self.probability > 0, sign * self.reward, -np.inf)) for sign in (-1, 1)
        )
        return least[self.available], greatest[self.available]

    def expect(self, values: Any) -> Float[np.ndarray, "#stage state action"]:
        return self.layout.total(self.probability * values)

    def by_next_state(self) -> SparseTable:
        """The transition probabilities."""
        return SparseTable.of(self.shape, *self.layout.entries(self.probability))

    def mean_by_next_state(self, values: np.ndarray, otherwise: np.ndarray | float) -> Table:
        """E[values | cell, next state].

        A transition that never happens takes the value on which all the others into its next state
        agree, or its cell's in `otherwise` if they do not.
        """
        indices, chances = self.layout.entries(self.probability)
        mass, totals = (
            SparseTable.of(self.shape, indices, chances * part) for part in (1, values[self.probability > 0])
        )
        means, states = totals.values / mass.values, self.shape[1]
        least, greatest = np.full(states, np.inf), np.full(states, -np.inf)
        np.minimum.at(least, mass.keys % states, means)
        np.maximum.at(greatest, mass.keys % states, means)
        agreed = np.where(np.isclose(least, greatest, atol=0), least, np.nan)
        return dense_if_small(SparseTable(self.shape, mass.keys, means, agreed, otherwise))


def group_outcomes(shape: tuple[int, int, int], listed: Listing, labels: Labels) -> Outcomes:
    """Validate outcomes, and group them by their cells."""
    index = np.ravel_multi_index(listed[:3], shape)

    def refuse(faulty: np.ndarray, fault: str) -> None:
        if faulty.any():
            raise ValueError(f"At {labels.first_of(listed, faulty, shape[0])}, {fault}.")

    forbidden = np.isneginf(listed.reward)
    if forbidden.any():
        # A reward of −inf forbids its action if it can be paid. Such a row may also have been left as zeros.
        can_happen = listed.probability != 0
        left_out = forbidden | np.isin(index, index[forbidden & (can_happen | ~np.isin(index, index[can_happen]))])
        if left_out.all():
            raise ValueError("Every action has a reward of −inf, which forbids it.")
        index, listed = index[~left_out], listed.select(~left_out)
    refuse(~np.isfinite(listed.probability), "a transition probability is NaN or infinite")
    refuse(listed.probability < 0, "a transition probability is negative")
    refuse(~np.isfinite(listed.reward), "a reward is NaN or infinite")
    sums = np.bincount(index, listed.probability)[index]
    refuse(
        sums == 0,
        "the transition probabilities sum to 0, not 1. If that action cannot be taken there, mark it with available=, "
        "give it a reward of -inf, or leave its rows out of a table",
    )
    unbalanced = np.abs(sums - 1) > SUM_TOLERANCE
    refuse(unbalanced, f"the transition probabilities sum to {sums[unbalanced.argmax()]:.6g}, not 1")

    # Sorting on every column makes the MDP, and so a seed's run, independent of the order of the rows.
    order = np.lexsort((listed.probability, listed.terminated, listed.reward, listed.next_state, index))
    ordered = listed._replace(probability=listed.probability / sums).select(order[listed.probability[order] > 0])
    return Outcomes.of(shape, ordered)
