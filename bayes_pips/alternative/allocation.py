"""The allocation of visits that maximises the least of a growing set of linear cuts."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.optimize import linprog

from bayes_pips.alternative.harmonic import harmonic_step
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.solution import visit_probabilities
from bayes_pips.mdp.sparse import SparseTable, entries

Allocation = Float[np.ndarray, "stage state action"]
Cuts = Float[np.ndarray, "cut cell"]

# A cut leaves the linear program, which is the slow part, after this many rounds without binding.
_MEMORY = 2
_REPAIRS = 3


class Schedule(NamedTuple):
    """`widths[i]` is the relative bracket that is good enough in round i. There are no rounds beyond them."""

    widths: np.ndarray
    cuts_per_round: int
    harmonic_rounds: int


def even_visits(mdp: MDP) -> Allocation:
    """Those of uniformly random actions."""
    return visit_probabilities(mdp, mdp.available / np.maximum(mdp.available.sum(-1, keepdims=True), 1))


def maximise(
    mdp: MDP, respond: Callable[[Allocation, bool], Cuts], schedule: Schedule
) -> tuple[float, float, Allocation]:
    """Bounds on the max–min, and the allocation that attains the lower one.

    `respond(allocation, thorough)` gives cuts that are low at an allocation. Its last call is a thorough one at
    the allocation returned.
    """
    even = even_visits(mdp)
    cuts = respond(even, True)
    if not len(cuts):
        return math.inf, math.inf, even
    cells = np.flatnonzero(even)
    flows, sources = _flow_constraints(mdp, cells)
    queries, radius, upper, latest = [even], 1.0, math.inf, cuts
    for _ in range(schedule.harmonic_rounds):
        cost, query = (latest @ queries[-1].ravel()).min(), np.zeros_like(even)
        query.ravel()[cells] = harmonic_step(latest[:, cells], queries[-1].ravel()[cells], flows.toarray())
        latest = respond(query, False)
        queries, cuts = [*queries, query], np.r_[cuts, latest]
        if not len(latest) or (cuts @ query.ravel()).min() < cost * (1 + 0.01 * schedule.widths[0]):
            break
    last_needed = np.full(len(cuts), -np.inf)

    def best_within(limits: np.ndarray | None) -> tuple[float, Allocation]:
        """Solve over the recently needed cuts, and add those that the solution breaks."""
        allocation, height = best, lower * 1.5
        for _ in range(_REPAIRS):
            heights = np.where(last_needed < round_number - _MEMORY, cuts @ allocation.ravel(), np.inf)
            lowest = np.argsort(heights)[: schedule.cuts_per_round]
            broken = lowest[heights[lowest] < height * (1 - 0.1 * width)]
            if allocation is not best and not len(broken):
                break
            last_needed[broken] = round_number
            held = np.flatnonzero(last_needed >= round_number - _MEMORY)
            height, visits, binding = _best_allocation(cuts[np.ix_(held, cells)] / lower, flows, sources, limits)
            last_needed[held[binding]] = round_number
            height, allocation = height * lower, np.zeros_like(even)
            allocation.ravel()[cells] = visits
        return height, allocation

    for round_number, width in enumerate(schedule.widths):
        values = (cuts @ np.reshape(queries, (len(queries), -1)).T).min(0)
        best, lower = queries[values.argmax()], float(values.max())
        # A cut is accurate only near the allocation that gave it, so each visit moves by a limited factor.
        radius = min(radius * 1.3, 1.5) if best is queries[-1] else max(radius * 0.7, 0.1)
        nearby, proposal = best_within(np.outer(best.ravel()[cells], np.exp([-radius, radius])) + [0, 1e-5])
        last = round_number == len(schedule.widths) - 1
        if nearby <= lower * (1 + width) or last:
            upper = min(upper, best_within(None)[0])
        closing = upper <= lower * (1 + 0.8 * width) or last
        if not closing:
            queries.append(0.999999 * proposal + 0.000001 * even)
        found = respond(best if closing else queries[-1], closing)
        cuts, last_needed = np.r_[cuts, found], np.r_[last_needed, np.full(len(found), -np.inf)]
        lower = min(float((cuts @ best.ravel()).min()), upper)
        if closing and upper <= lower * (1 + width):
            break
    return lower, upper, best


def _flow_constraints(mdp: MDP, cells: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """A·w = b says that the visits w to `cells` leave each (stage, state) as often as they enter it."""
    horizon, (layout, probability, _, terminated) = mdp.require_horizon(), mdp.outcomes
    onward = SparseTable.of(mdp.outcomes.shape, *layout.entries(probability * ~terminated))
    (stage, state, action, next_state), chances = entries(onward, horizon)
    every = np.arange(mdp.available.size)
    rows = np.r_[every // mdp.actions, (stage + 1) * mdp.states + next_state]
    columns = np.r_[every, np.ravel_multi_index((stage, state, action), mdp.available.shape)]
    shape = ((horizon + 1) * mdp.states, len(every))
    flows = sparse.csr_array((np.r_[np.ones(len(every)), -chances], (rows, columns)), shape)[: -mdp.states][:, cells]
    return flows, np.r_[mdp.initial, np.zeros((horizon - 1) * mdp.states)]


def _best_allocation(
    cuts: np.ndarray, flows: sparse.csr_array, sources: np.ndarray, limits: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """The greatest min(cuts·w) over the allocations w, that w, and which cuts bind."""
    solved = linprog(
        np.r_[np.zeros(cuts.shape[1]), -1],
        A_ub=sparse.csr_array(np.c_[-np.where(cuts > 1e-7, cuts, 0), np.ones(len(cuts))]),
        b_ub=np.zeros(len(cuts)),
        A_eq=sparse.hstack([flows, sparse.csr_array((len(sources), 1))]),
        b_eq=sources,
        bounds=(0, None) if limits is None else np.r_[limits, [[0, np.inf]]],
        options={"presolve": False},
    )
    if not solved.success:
        raise RuntimeError(f"The linear program for Γ_M failed: {solved.message}")
    return -solved.fun, np.maximum(solved.x[:-1], 0), solved.ineqlin.marginals < 0
