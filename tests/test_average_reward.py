"""The gain, the bias, the diameter and the agents' planners, against brute force and linear programs."""

from itertools import product

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import bayes_pips as bp
from bayes_pips.agents.continuing_psrl import best_policy
from bayes_pips.agents.ucrl2 import ConfidenceSet, extended_value_iteration, inner_maximum
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.planning import Parameters, Structure, optimal_policy
from bayes_pips.mdp.policy_iteration import AverageReward
from bayes_pips.precision import in_float64

STATES, ACTIONS = 4, 2
ALL = np.arange(STATES)
STRUCTURE = Structure(np.eye(STATES)[0], np.ones((1, STATES, ACTIONS), bool))
iterate = in_float64(jax.jit(extended_value_iteration))


def sparse_case(generator):
    """Often periodic, or split into closed classes by some policy, or not communicating."""
    rows = generator.random((STATES, ACTIONS, STATES)) * (generator.random((STATES, ACTIONS, STATES)) < 0.15)
    rows += np.eye(STATES)[generator.integers(STATES, size=(STATES, ACTIONS))]
    return rows / rows.sum(-1, keepdims=True), generator.random((STATES, ACTIONS))


def long_run(chain):
    limit = (chain + np.eye(len(chain))) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(-1, keepdims=True)
    return limit


def gains_of(rows, rewards, policy):
    return long_run(rows[ALL, policy]) @ rewards[ALL, policy]


def policies():
    return map(np.array, product(range(ACTIONS), repeat=STATES))


def best_gains(rows, rewards):
    return np.max([gains_of(rows, rewards, policy) for policy in policies()], 0)


def brute_diameter(rows):
    times = np.full((STATES, STATES), np.inf)
    for policy, target in product(policies(), ALL):
        chain = np.where(ALL[:, None] == target, np.eye(STATES), rows[ALL, policy])
        arrives = (long_run(chain)[:, target] > 1 - 1e-9) & (target != ALL)
        steps = np.linalg.solve(np.eye(arrives.sum()) - chain[arrives][:, arrives], np.ones(arrives.sum()))
        times[arrives, target] = np.minimum(times[arrives, target], steps)
    return times[~np.eye(STATES, dtype=bool)].max()


def test_gain_bias_and_diameter_match_brute_force():
    generator, kinds = np.random.default_rng(0), []
    for _ in range(40):
        rows, rewards = sparse_case(generator)
        rewards = 50 * rewards - 30
        mdp, gains, length = bp.MDP(rows, rewards), best_gains(rows, rewards), brute_diameter(rows)
        kinds.append("communicating" if np.isfinite(length) else "one gain" if np.ptp(gains) < 1e-9 else "several")
        if kinds[-1] == "communicating":
            assert bp.diameter(mdp) == pytest.approx(length, rel=1e-9)
        else:
            with pytest.raises(ValueError, match=r"not communicating: no policy leads from state \d to state \d"):
                bp.diameter(mdp)
        if kinds[-1] == "several":
            with pytest.raises(ValueError, match="not communicating.*depends on the start"):
                bp.solve_average_reward(mdp)
            continue
        solution = bp.solve_average_reward(mdp)
        np.testing.assert_allclose([gains, gains_of(rows, rewards, solution.policy)], solution.gain, atol=1e-9)
        q = rewards + rows @ solution.bias
        np.testing.assert_allclose(solution.gain + solution.bias[:, None] - q, solution.gaps, atol=1e-8)
        assert solution.gaps.min() == 0 and abs(long_run(rows[ALL, solution.policy])[0] @ solution.bias) < 1e-7
    assert len(set(kinds)) == 3


def test_long_chains_whose_poor_policies_barely_mix():
    # Under most policies these take about 7^150 and 100^9 steps to cross.
    river = bp.environments.river_swim(150, advance=0.35, last_fall_back=0.05)
    assert bp.solve_average_reward(river).gain == pytest.approx(6 / 7, rel=1e-10)
    assert bp.diameter(river) == pytest.approx(sum((1 - 7.0**-k) / 0.3 for k in range(1, 150)), rel=1e-9)
    lock = bp.environments.combination_lock()
    assert bp.solve_average_reward(lock).gain == pytest.approx(1)
    with pytest.raises(ValueError, match="from state 9 to state 0"):
        bp.diameter(lock)


def test_rare_moves_are_timed_or_refused():
    def sticky(chance):
        return bp.MDP([[[1 - chance, chance]], [[3 * chance, 1 - 3 * chance]]], [[0], [1]])

    assert bp.diameter(sticky(1e-9)) == pytest.approx(1e9, rel=1e-9)
    assert bp.solve_average_reward(sticky(1e-9)).gain == pytest.approx(0.25, rel=1e-9)
    for measure in (bp.diameter, bp.solve_average_reward):
        with pytest.raises(ValueError, match="nearly not communicating"):
            measure(sticky(1e-14))


def test_an_episode_that_ends_restarts():
    # Walking pays 2 and then 8 in two steps. Quitting pays 3 in one, and the ledge has no such action.
    columns = ([0, 0, 1], [0, 1, 0], [1, 2, 2], [1, 1, 1], [2, 3, 8])
    labels = {"state_labels": ["home", "ledge", "end"], "action_labels": ["walk", "quit"], "initial": "home"}
    mdp = bp.MDP.from_outcomes(*columns, terminated=[False, True, True], horizon=7, **labels)
    solution = bp.solve_average_reward(mdp)
    assert solution.gain == pytest.approx(5) and bp.diameter(mdp) == pytest.approx(1)
    np.testing.assert_allclose(solution.bias, [-1.5, 1.5, np.nan])
    np.testing.assert_allclose(solution.gaps[:2], [[0, 2], [0, np.inf]], atol=1e-12)
    with pytest.raises(ValueError, match="can reach state 'end', which has no action"):
        bp.solve_average_reward(bp.MDP.from_outcomes(*columns, horizon=1, **labels))


def test_stages_must_be_alike():
    river = bp.environments.river_swim(3)
    assert bp.diameter(bp.MDP(river.transitions, river.rewards)) == pytest.approx(bp.diameter(river))
    with pytest.raises(ValueError, match="stationary MDP.*stage 1, state 0"):
        bp.solve_average_reward(bp.environments.moca())


@pytest.mark.parametrize("values_shape", [(5,), (15, 2, 5)])
def test_the_inner_maximum_matches_a_linear_program(values_shape):
    generator = np.random.default_rng(1)
    possible = (generator.random((15, 2, 5)) < 0.7) | np.eye(5, dtype=bool)[generator.integers(5, size=(15, 2))]
    rows = generator.dirichlet(np.full(5, 0.4), (15, 2)) * possible
    rows /= rows.sum(-1, keepdims=True)
    radius, values = generator.choice([0, 0.01, 0.3, 1, 1.9, 5], (15, 2)), generator.normal(size=values_shape).round(1)
    found = np.asarray(in_float64(jax.jit(inner_maximum))(ConfidenceSet(None, rows, radius, possible), values))
    for cell in np.ndindex(radius.shape):
        # The unknowns are the mass added to each outcome, and the mass taken from it.
        worth = np.broadcast_to(values, rows.shape)[cell]
        limits = [(0, top) for top in np.r_[1.0 * possible[cell], rows[cell]]]
        program = linprog(np.r_[-worth, worth], [np.ones(10)], [radius[cell]], [np.repeat([1, -1], 5)], [0], limits)
        assert found[cell] == pytest.approx(rows[cell] @ worth - program.fun, abs=1e-6)


def exactly(rows, rewards, radius=0.0):
    return ConfidenceSet(rewards, rows, np.full(rewards.shape, radius), np.ones(rows.shape, bool))


@pytest.mark.parametrize("radius", [0.0, 1e-9])
@pytest.mark.parametrize("successors", [[1, 2, 3, 0], [1, 0, 3, 0]], ids=["period 4", "period 2"])
def test_extended_value_iteration_converges_on_periodic_mdps(successors, radius):
    rows, rewards = np.eye(STATES)[np.c_[successors, successors]], np.array([[0, 1.0], [0, 0], [0.3, 0.1], [0, 0]])
    gains, converged = iterate(STRUCTURE, exactly(rows, rewards, radius), 1e-10, 200)
    assert converged
    np.testing.assert_allclose(np.array(gains).max(-1), best_gains(rows, rewards), atol=1e-8)
    assert not iterate(STRUCTURE, exactly(rows, rewards, radius), 1e-10, 3)[1]


def test_the_optimistic_gain_is_that_of_a_linear_program_over_occupancies():
    generator = np.random.default_rng(2)
    for radius in (0.02, 0.2, 0.7, 1.5):
        rows, rewards = sparse_case(generator)
        # The unknowns are the flow through each transition, and its distance from that of the estimated row.
        size, cells = rows.size, np.kron(np.eye(rewards.size), np.ones(STATES))
        excess = np.eye(size) - rows.reshape(-1, 1) * np.repeat(cells, STATES, 0)
        within = np.block([[excess, -np.eye(size)], [-excess, -np.eye(size)], [-radius * cells, cells]])
        balance = np.kron(np.eye(STATES), np.ones(ACTIONS * STATES)) - np.tile(np.eye(STATES), rewards.size)
        fixed = np.pad(np.vstack([balance, np.ones(size)]), ((0, 0), (0, size)))
        cost = np.r_[-np.repeat(rewards, STATES), np.zeros(size)]
        program = linprog(cost, within, np.zeros(len(within)), fixed, np.eye(STATES + 1)[-1])
        gains, converged = iterate(STRUCTURE, exactly(rows, rewards, radius), 1e-9, 100_000)
        assert converged
        np.testing.assert_allclose(np.array(gains).max(-1), -program.fun, atol=1e-7)


def test_a_draw_is_planned_with_its_restarts_payoffs_and_available_actions():
    generator, plan = np.random.default_rng(4), in_float64(jax.jit(best_policy))
    for _ in range(20):
        shape, initial = (1, STATES, ACTIONS, 2), generator.dirichlet(np.ones(STATES))
        successors, chances = generator.integers(STATES, size=shape), generator.dirichlet([1, 1], shape[:-1])
        goes_on, payoffs = generator.choice([0, 0.5, 1], shape), generator.normal(size=shape)
        available = np.arange(ACTIONS) != generator.integers(2 * ACTIONS, size=(1, STATES, 1))
        structure, draw = Structure(initial, available, Layout(successors), goes_on, payoffs), np.zeros(shape[:-1])
        policy, _ = plan(structure, Parameters(chances, draw), available[0].argmax(-1).astype(np.int32))
        arrivals = goes_on[..., None] * np.eye(STATES)[successors] + (1 - goes_on[..., None]) * initial
        rows, rewards = (chances[..., None] * arrivals).sum(-2)[0], (chances * payoffs).sum(-1)[0]
        rewards = np.where(available[0], rewards, -1e6)
        assert available[0, ALL, policy].all()
        np.testing.assert_allclose(gains_of(rows, rewards, np.asarray(policy)), best_gains(rows, rewards), atol=1e-6)


def test_the_planner_follows_the_criterion():
    generator, plan, myopic = np.random.default_rng(5), in_float64(jax.jit(optimal_policy)), 0
    for _ in range(20):
        rows, rewards = sparse_case(generator)
        draw = Parameters(rows[None], rewards[None])
        policy = np.asarray(plan(STRUCTURE._replace(criterion=AverageReward()), draw)[0])
        np.testing.assert_allclose(gains_of(rows, rewards, policy), best_gains(rows, rewards), atol=1e-5)
        np.testing.assert_array_equal(plan(STRUCTURE, draw)[0], rewards.argmax(-1))
        myopic += (policy == rewards.argmax(-1)).all()
    assert myopic < 20


def test_a_draw_gets_the_best_policy_from_every_state_even_if_it_is_not_communicating():
    generator, plan, split = np.random.default_rng(3), in_float64(jax.jit(best_policy)), 0
    for _ in range(40):
        rows, rewards = sparse_case(generator)
        draw = Parameters(rows[None].astype(np.float32), rewards[None].astype(np.float32))
        policy, converged = plan(STRUCTURE, draw, np.zeros(STATES, np.int32))
        best = best_gains(rows, rewards)
        assert converged
        np.testing.assert_allclose(gains_of(rows, rewards, np.asarray(policy)), best, atol=1e-5)
        split += np.ptp(best) > 1e-3
    assert split
