"""The best allocation on a small MDP, to many digits, by cutting planes and a linear program over its flows."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from bayes_pips.alternative.allocation import Allocation, Bracket, Care, Cuts, Goal, Respond, even_visits
from bayes_pips.alternative.harmonic import harmonic_step
from bayes_pips.mdp.mdp import MDP
from bayes_pips.mdp.sparse import SparseTable, entries

# A cut leaves the linear program, which is the slow part, after this many rounds without binding.
_MEMORY = 2
_REPAIRS = 3
_HARMONIC_ROUNDS = 20
_ACCURACY = 1e-5
_ROUNDS_BETWEEN_SEARCHES = 16


def by_cutting_planes(mdp: MDP, respond: Respond, goal: Goal, harmonic: bool) -> Iterator[Bracket]:
    """The best bracket so far, after each round.

    `harmonic` says that each response lists every alternative, with a cost near that under a normal posterior.
    """
    even = even_visits(mdp)

    def flat(cuts: Cuts) -> np.ndarray:
        return np.broadcast_to(cuts, (len(cuts), *even.shape)).reshape(len(cuts), even.size)

    settled, cuts = Bracket.first(even, respond, _ACCURACY)
    yield settled
    if math.isinf(settled.lower):
        return
    cuts = flat(cuts)
    each_round = max(len(cuts), 32)
    cells = np.flatnonzero(even)
    flows, sources = _flow_constraints(mdp, cells)
    queries, radius, upper, latest = [even], 1.0, math.inf, cuts
    for _ in range(_HARMONIC_ROUNDS * harmonic):
        cost, query = (latest @ queries[-1].ravel()).min(), np.zeros_like(even)
        query.ravel()[cells] = harmonic_step(latest[:, cells], queries[-1].ravel()[cells], flows.toarray())
        latest = flat(respond(query, _ACCURACY, Care.QUICK).cuts)
        queries, cuts = [*queries, query], np.r_[cuts, latest]
        if not len(latest) or (cuts @ query.ravel()).min() < cost * (1 + 0.01 * goal(0)):
            break
    last_needed = np.full(len(cuts), -np.inf)

    def best_within(limits: np.ndarray | None) -> tuple[float, Allocation]:
        """Solve over the recently needed cuts, and add those that the solution breaks."""
        allocation, height = best, lower * 1.5
        for _ in range(_REPAIRS):
            heights = np.where(last_needed < round_number - _MEMORY, cuts @ allocation.ravel(), np.inf)
            lowest = np.argsort(heights)[:each_round]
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

    for round_number in count():
        width = goal(round_number)
        values = (cuts @ np.reshape(queries, (len(queries), -1)).T).min(0)
        best, lower = queries[values.argmax()], float(values.max())
        # A cut is accurate only near the allocation that gave it, so each visit moves by a limited factor.
        radius = min(radius * 1.3, 1.5) if best is queries[-1] else max(radius * 0.7, 0.1)
        nearby, proposal = best_within(np.outer(best.ravel()[cells], np.exp([-radius, radius])) + [0, 1e-5])
        due = round_number % _ROUNDS_BETWEEN_SEARCHES == _ROUNDS_BETWEEN_SEARCHES - 1
        if nearby <= lower * (1 + width) or due:
            upper = min(upper, best_within(None)[0])
        closing = upper <= lower * (1 + 0.8 * width) or due
        if not closing:
            queries.append(0.999999 * proposal + 0.000001 * even)
        response = respond(best if closing else queries[-1], _ACCURACY, Care.THOROUGH if closing else Care.QUICK)
        found = flat(response.cuts)
        cuts, last_needed = np.r_[cuts, found], np.r_[last_needed, np.full(len(found), -np.inf)]
        if closing:
            settled = Bracket(response.least, upper, best)
        yield settled._replace(lower=min(settled.lower, (cuts @ settled.allocation.ravel()).min(), upper), upper=upper)


def _flow_constraints(mdp: MDP, cells: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """A·w = b says that the visits w to `cells` leave each (stage, state) as often as they enter it."""
    stages, (layout, probability, _, terminated) = mdp.stages, mdp.outcomes
    onward = SparseTable.of(mdp.outcomes.shape, *layout.entries(probability * ~terminated))
    (stage, state, action, next_state), chances = entries(onward, stages)
    following, chances = (stage, mdp.discount * chances) if mdp.objective.infinite else (stage + 1, chances)
    every = np.arange(mdp.staged_available.size)
    rows = np.r_[every // mdp.actions, following * mdp.states + next_state]
    columns = np.r_[every, np.ravel_multi_index((stage, state, action), mdp.staged_available.shape)]
    shape = ((stages + 1) * mdp.states, len(every))
    flows = sparse.csr_array((np.r_[np.ones(len(every)), -chances], (rows, columns)), shape)[: -mdp.states][:, cells]
    return flows, np.r_[mdp.initial, np.zeros((stages - 1) * mdp.states)]


def _best_allocation(
    cuts: np.ndarray, flows: sparse.csr_array, sources: np.ndarray, limits: np.ndarray | None
) -> tuple[float, np.ndarray, np.ndarray]:
    """The greatest min(cuts·w) over the allocations w, that w, and which cuts bind."""
    program = partial(
        linprog,
        np.r_[np.zeros(cuts.shape[1]), -1],
        A_ub=sparse.csr_array(np.c_[-np.where(cuts > 1e-7, cuts, 0), np.ones(len(cuts))]),
        b_ub=np.zeros(len(cuts)),
        A_eq=sparse.hstack([flows, sparse.csr_array((len(sources), 1))]),
        b_eq=sources,
        bounds=(0, None) if limits is None else np.r_[limits, [[0, np.inf]]],
    )
    # The simplex method is the quicker, but the cuts can span more digits than it copes with.
    if (
        not (solved := program(options={"presolve": False})).success
        and not (solved := program(method="highs-ipm")).success
    ):
        raise RuntimeError(f"The linear program for Γ_M failed: {solved.message}")
    return -solved.fun, np.maximum(solved.x[:-1], 0), solved.ineqlin.marginals < 0
