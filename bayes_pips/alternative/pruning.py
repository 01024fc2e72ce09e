"""A conjugate posterior without the parts that cannot affect a return, so that an estimate spends nothing on them."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bayes_pips.inference.knowledge import Knowledge
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.solution import reachable_states
from bayes_pips.mdp.statistics import Tally

# New shapes are compiled anew, which pays only from this size on, and if at most this share of the states is left.
_LEAST_ENTRIES, _MOST_KEPT = 2**12, 0.6


class Pruned(NamedTuple):
    """`knowledge` has only these `states`. The entries of its rows at `places` were at `sources`, both counted flat."""

    knowledge: Knowledge
    states: Any = slice(None)
    sources: Any = None
    places: Any = None

    @classmethod
    def of(cls, knowledge: Knowledge) -> "Pruned":
        """Drops the states that no policy can reach, and the rows of a single stage if nothing follows from them."""
        structure, concentration = knowledge.structure, np.asarray(knowledge.concentration)
        if concentration.size < _LEAST_ENTRIES or structure.terminal_values is not None:
            return cls(knowledge)
        idle = len(structure.available) == 1 and not structure.last_rows_matter
        kept: Any
        if idle:
            kept, sources = np.asarray(structure.initial) > 0, np.zeros(0, int)
            listed: Any = np.nonzero(np.ones((1, kept.sum(), structure.available.shape[-1], 1)))
        else:
            kept = np.asarray(reachable_states(structure, concentration > 0, structure.available)).any(0)
            if kept.mean() > _MOST_KEPT:
                return cls(knowledge)
            (stage, state, action, following), _ = structure.layout.entries(concentration)
            # A state that is dropped comes only after an episode's last step, where any other will do.
            renamed, own = np.where(kept, kept.cumsum() - 1, 0), kept[state]
            sources = np.flatnonzero(concentration)[own]
            listed = stage[own], renamed[state[own]], action[own], renamed[following[own]]
        states = np.flatnonzero(kept)
        layout, places = Layout.of((len(concentration), len(states), structure.available.shape[-1]), listed)
        shape = np.asarray(layout.successors).shape

        def rows(table: Any, blank: float = 0.0) -> Any:
            if table is None or idle:
                return None if table is None else np.full(shape, blank)
            stages = max(len(table), len(concentration))
            old = np.broadcast_to(table, (stages, *concentration.shape[1:])).reshape(-1, concentration.size)
            new = np.zeros((len(old), np.prod(shape)))
            new[:, places] = old[:, sources]
            return new.reshape(stages, *shape[1:])

        def cells(tree: Any) -> Any:
            return jax.tree.map(lambda table: np.asarray(table)[:, states], tree)

        continuation, payoffs = rows(structure.continuation), rows(structure.payoffs)
        initial, available = structure.initial[states], cells(structure.available)
        smaller = replace(
            knowledge,
            structure=structure._replace(
                initial=initial, available=available, layout=layout, continuation=continuation, payoffs=payoffs
            ),
            concentration=rows(concentration, 1.0),
            tally=Tally(rows(knowledge.row_counts), *cells(knowledge.tally[1:])),
            **{name: cells(getattr(knowledge, name)) for name in ("reward_low", "reward_width", "reward_prior")},
        )
        return cls(smaller, states, sources, sources if idle else places)

    def restore(self, part: Parameters, whole: Parameters) -> None:
        """Write draws of the smaller posterior over those of the whole. The rows that affect no return stay."""
        rows, all_rows = (np.reshape(draws.transitions, (len(draws.transitions), -1)) for draws in (part, whole))
        if self.places is None:
            all_rows[:, : rows.shape[1]] = rows
        else:
            drawn = self.places < rows.shape[1]
            all_rows[:, self.sources[drawn]] = rows[:, self.places[drawn]]
        np.asarray(whole.rewards)[:, :, self.states] = part.rewards
