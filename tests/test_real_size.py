"""The estimator, the optimal rate and the defaults for large MDPs, on the smallest cases that need them.

Tolerances are four standard errors.
"""

import jax
import numpy as np
import pytest
from scipy import optimize

import bayes_pips as bp
from bayes_pips.alternative import gaps, rate
from bayes_pips.alternative.allocation import Bracket, Response
from bayes_pips.alternative.modes import find_modes
from bayes_pips.alternative.probability import prepare
from bayes_pips.alternative.pruning import Pruned
from bayes_pips.experiments.flat_prior import Excess
from bayes_pips.mdp.planning import Parameters
from bayes_pips.precision import in_float64
from tests.oracles import Case, crowd, crowd_log_prob, hidden_chains, optimal_q, random_case

QUIET = {"progress": False}


@pytest.mark.parametrize("epsilon", [0.007, 0.012])
def test_a_crowd_is_annealed_and_agrees_with_its_convolution(epsilon):
    found = bp.error_probability(crowd(150), np.zeros((1, 150), int), epsilon=epsilon, target_stderr=0.2, **QUIET)
    assert found.method == "annealing" and found.reliable and found.stderr <= 0.2
    assert abs(found.log_prob - crowd_log_prob(150, epsilon)) < 4 * found.stderr


def test_draws_from_a_crowd_lie_just_inside_alt():
    draws = bp.sample_alternatives(crowd(150), np.zeros((1, 150), int), 4, epsilon=0.007, **QUIET)["posterior"]
    rewards = draws["rewards"].to_numpy()[0, :, 0]
    losses = np.maximum(rewards[..., 1] - rewards[..., 0], 0).mean(-1)
    assert (losses > 0.007).all() and (losses < 0.009).all()
    np.testing.assert_allclose(draws["transitions"].sum("next_state"), 1)


@pytest.mark.parametrize("epsilon", [0.0, 0.2])
def test_every_path_through_unvisited_states_is_counted(epsilon):
    case, exact = hidden_chains(2, 3, 3, 600, epsilon)
    # One estimate's budget can end short of the error that it takes to see a bias of 1.3.
    options = {"epsilon": epsilon, "target_stderr": 0.3} | QUIET
    found = [bp.error_probability(case.posterior(), case.policy, seed=seed, **options) for seed in range(2)]
    assert all(each.method == "annealing" and each.reliable for each in found)
    stderr = np.hypot(*(each.stderr for each in found)) / 2
    assert abs(np.mean([each.log_prob for each in found]) - exact) < 4 * stderr < 1.3
    assert not bp.error_probability(case.posterior(), case.policy, epsilon=epsilon, method="tilting", **QUIET).reliable


@in_float64
@pytest.mark.parametrize("epsilon", [0.0, 0.05])
@pytest.mark.parametrize("options", [{}, {"shared": True, "successors": 2}], ids=str)
def test_the_margins_gradient_is_its_derivative(epsilon, options):
    case = random_case(np.random.default_rng(5), (3, 4, 2), **options)

    @jax.jit
    def both(knowledge):
        belief, event, *_ = prepare.__wrapped__(knowledge, 1.0, 1 - case.policy, epsilon, epsilon == 0, None)
        return event.linearise(belief.mean()), jax.value_and_grad(event.margin)(belief.mean())

    jax.tree.map(lambda *sides: np.testing.assert_allclose(*sides, atol=1e-12), *both(case.posterior().knowledge))


@in_float64
@pytest.mark.parametrize("shared", [False, True])
def test_states_out_of_reach_are_pruned_and_change_no_margin(shared):
    generator, shape = np.random.default_rng(0), (3, 800, 2)
    support = np.zeros((*shape, 800), bool)
    np.put_along_axis(support, np.broadcast_to(generator.integers(800, size=(800, 2, 3)), (*shape, 3)), True, -1)
    case = Case(20 * support, generator.random(shape), np.zeros(shape[:2], int), 0.1, support=support, shared=shared)
    knowledge = case.posterior().knowledge
    pruned = Pruned.of(knowledge)
    assert len(pruned.states) <= 1 + 6 + 36
    belief, event, *_ = prepare(pruned.knowledge, 1.0, case.policy[:, pruned.states], 0.1, False, None)
    part, margin = jax.jit(lambda: (draw := belief.sample(jax.random.key(0)), event.margin(draw)))()
    whole = Parameters(np.array(knowledge.layout.normalised(knowledge.concentration))[None], np.zeros((1, *shape)))
    pruned.restore(jax.tree.map(lambda table: table[None], part), whole)
    rows = np.broadcast_to(knowledge.by_next_state(whole.transitions[0]), support.shape)
    best, own = (optimal_q(rows, whole.rewards[0], policy)[0, 0] for policy in (None, case.policy))
    assert margin == pytest.approx(best.max() - own[0] - 0.1, abs=1e-9)


@in_float64
def test_one_starved_cell_is_found_though_its_gain_needs_unvisited_states():
    # The cell can lead to a state that no episode has seen, where every later step may pay 1.
    mdp, visits = bp.environments.combination_lock(states=6, horizon=6), 1e7
    solution = bp.solve(mdp)
    cell = (2, 2, (solution.policy[2, 2] + 1) % 3)
    counts = visits * mdp.transitions * solution.reachable[..., None, None]
    counts[cell] /= 100
    posterior = bp.posterior(bp.Statistics.from_counts(counts, mdp.rewards, problem=mdp.problem))
    belief, event, *_ = prepare(posterior.knowledge, 1.0, solution.policy.astype(np.int32), 0.2, False, None)
    needed = solution.values[2, 2] + 0.2 / 0.99**2

    def cost(chance):
        return -np.log1p(-chance) + (needed - 3 * chance) ** 2 / (2 * mdp.reward_std**2)

    alone = optimize.minimize_scalar(cost, bounds=(0, needed / 3)).fun
    assert np.min(find_modes(belief, event, np.random.default_rng(0)).modes.cost) < 1.01 * alone * visits / 100


@in_float64
@pytest.mark.parametrize("shared", [False, True])
def test_probes_give_sharp_pips_the_reward_that_the_covariance_does(shared, monkeypatch):
    case = random_case(np.random.default_rng(3), (3, 4, 3), shared=shared).scaled(10)
    knowledge = case.posterior().knowledge
    event = prepare(knowledge, 1.0, case.policy.astype(np.int32), 0.0, True, None)[1]

    def information():
        known = lambda: knowledge.belief(every_row=True).information(0.5)  # noqa: E731
        return jax.jit(lambda: gaps.gap_information(jax.random.key(0), known(), event, 0.0))()

    exact, depth = information()
    monkeypatch.setattr(gaps, "_FEW_STATES", 0)
    probed, probed_depth = information()
    # With shared rows, the covariance takes a row's noise at two stages as perfectly correlated.
    tolerance = 0.05 if shared else 1e-6
    assert probed_depth == pytest.approx(float(depth), rel=tolerance)
    np.testing.assert_allclose(probed, exact, atol=tolerance * exact.max())


def tied_bandits(states):
    """Episodes start anywhere, and the two arms tie. A loss of ε is cheapest if it is spread over all the states."""
    return bp.MDP(
        np.ones((1, states, 2, states)) / states, np.full((1, states, 2), 0.5), initial=np.ones(states) / states
    )


def test_planning_brackets_the_closed_form_of_many_tied_bandits():
    bound = bp.lower_bound(tied_bandits(24), epsilon=0.01, tolerance=0.01, **QUIET)
    low, high = bound.bracket
    assert low <= 1.001 * 0.01**2 / 8 and 0.01**2 / 8 <= high <= 1.01 * low
    np.testing.assert_allclose(bound.allocation.sum(-1), 1 / 24)


def test_a_first_search_that_stops_short_of_alt_goes_on():
    responses = iter([Response(np.empty((0, 1, 1, 2)), 0.4), Response(np.ones((1, 1, 1, 2)), 0.5)])
    assert Bracket.first(np.ones((1, 1, 2)), lambda *_: next(responses), 0.01)[0].lower == 0.5


def test_ctrl_c_and_a_time_limit_give_the_bracket_so_far(monkeypatch):
    shown = []

    def interrupt(text):
        shown.append(text)
        if len(shown) == 3:
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="Out of time.*between"):
        early = bp.lower_bound(tied_bandits(24), epsilon=0.01, seconds=1e-9, **QUIET)
    monkeypatch.setattr(rate, "report_status", interrupt)
    with pytest.warns(UserWarning, match="Interrupted.*between"):
        later = bp.lower_bound(tied_bandits(24), epsilon=0.01, tolerance=1e-9, **QUIET)
    assert shown[-1] == "between {:.4g} and {:.4g}".format(*later.bracket)
    for bound in (early, later):
        assert bound.bracket[0] <= 1.01 * 0.01**2 / 8 and 0.01**2 / 8 <= bound.bracket[1] < np.inf


def test_the_flat_priors_cost_is_told_before_any_episode(monkeypatch):
    ring = np.roll(np.eye(50), 1, 1)[:, None].repeat(2, 1)
    mdp = bp.MDP(ring, np.zeros((50, 2)), horizon=3, initial=np.ones(50) / 50)
    assert Excess.of(mdp) == (3 * 50 * 2 * 50, 50 * 2, True)
    assert Excess.of(bp.environments.random(40, 2, 5)) is Excess.of(bp.environments.river_swim()) is None
    monkeypatch.setattr("bayes_pips.experiments.runner.Runner.play", lambda *_: 1 / 0)
    with (
        pytest.warns(UserWarning, match="200 times the episodes.*shared_stages=True"),
        pytest.raises(ZeroDivisionError),
    ):
        bp.simulate(mdp, bp.agents.Uniform(), episodes=10, seeds=1)
