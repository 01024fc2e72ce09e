"""Whether the paper's flat prior has so much more to learn than an MDP holds that a user should know before waiting."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bayes_pips.agents.base import Agent
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import staged_solution

_TOO_MANY = 100


class Excess(NamedTuple):
    """The flat prior's parameters in the cells that can be reached, and those that the MDP has there.

    Every parameter has a pseudo-count that the data must outweigh, so the episodes grow about as their number does.
    `stationary` says that the stages could be shared.
    """

    flat: int
    needed: int
    stationary: bool

    @classmethod
    def of(cls, mdp: MDP) -> "Excess | None":
        """None unless there are a hundred times too many."""
        outcomes, horizon = mdp.outcomes, mdp.stages
        stationary = len(outcomes.probability) == 1 < horizon
        if mdp.states * (horizon if stationary else 1) < _TOO_MANY:
            return None
        cells = staged_solution(mdp).reachable[..., None] & mdp.staged_available
        # A row has one parameter fewer than it has outcomes, and the mean reward makes that up.
        widths = np.broadcast_to(outcomes.layout.total(1 * (outcomes.probability > 0)), cells.shape)
        needed = widths[0][cells.any(0)].sum() if stationary else widths[cells].sum()
        excess = cls(int(cells.sum()) * mdp.states, int(needed), stationary)
        return excess if excess.flat >= _TOO_MANY * excess.needed else None

    def __str__(self) -> str:
        return (
            f"The paper's flat prior has {self.flat:,} parameters to learn in this MDP. One with its support"
            f"{' and shared stages' * self.stationary} has {self.needed:,}, so expect the flat one to need "
            f"roughly {float(f'{self.flat / self.needed:.1g}'):,.0f} times the episodes."
        )


def warn_of_flat_prior(mdp: MDP, agents: Iterable[Agent], stacklevel: int) -> None:
    if any(agent.prior is None for agent in agents) and (excess := Excess.of(mdp)):
        warnings.warn(
            f"{excess} Give the agents prior=priors.paper(support=mdp{', shared_stages=True' * excess.stationary}), "
            "or prior=priors.paper() to keep the flat one.",
            stacklevel=stacklevel + 1,
        )
