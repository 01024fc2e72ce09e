"""The MDP constructor, exact planning and the built-in environments."""

import itertools

import numpy as np
import pytest
from scipy import sparse

import bayes_pips as bp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def random_arrays(states, actions, stages=()):
    generator = np.random.default_rng(0)
    cells = (*stages, states, actions)
    return generator.dirichlet(np.ones(states), cells), generator.normal(size=cells)


def with_row(row):
    transitions = np.full((3, 2, 3), 1 / 3)
    transitions[2, 1] = row
    labels = {"state_labels": ["low", "mid", "high"], "action_labels": ["wait", "go"]}
    return bp.MDP(transitions, np.zeros((3, 2)), horizon=2, initial="low", **labels)


@pytest.mark.parametrize("seed", range(3))
def test_planning_agrees_with_summing_over_every_path_of_every_policy(seed):
    generator = np.random.default_rng(seed)
    horizon, states, actions = 2, 3, 2
    transitions = generator.dirichlet(np.ones(states), (horizon, states, actions))
    rewards = generator.normal(size=transitions.shape)
    ends = generator.random(transitions.shape) < 0.3
    initial = generator.dirichlet(np.ones(states))
    mdp = bp.MDP(transitions, rewards, terminated=ends, initial=initial)

    def expected_return(policy):
        total = 0.0
        for path in itertools.product(range(states), repeat=horizon + 1):
            chance, earned, running = initial[path[0]], 0.0, True
            for stage in range(horizon):
                step = (stage, path[stage], policy[stage, path[stage]], path[stage + 1])
                chance *= transitions[step]
                earned += running * rewards[step]
                running = running and not ends[step]
            total += chance * earned
        return total

    policies = np.reshape(list(np.ndindex((actions,) * (horizon * states))), (-1, horizon, states))
    values = [expected_return(policy) for policy in policies]
    solution = bp.solve(mdp)
    assert [bp.evaluate(mdp, policy) for policy in policies] == pytest.approx(values, abs=1e-12)
    assert solution.value == pytest.approx(max(values), abs=1e-12)
    assert expected_return(solution.policy) == pytest.approx(max(values), abs=1e-12)


@pytest.mark.parametrize(
    ("make", "sizes", "value", "variance"),
    [
        (bp.environments.moca, (9, 9, 2), 1.8, 1 / 4),
        (bp.environments.river_swim, (8, 2, 10), 0.288526, 1 / 1000),
        (bp.environments.combination_lock, (10, 3, 10), 0.99**9, 1 / 20),
    ],
)
def test_built_in_environments(make, sizes, value, variance):
    mdp = make()
    assert (mdp.states, mdp.actions, mdp.horizon) == sizes
    assert bp.solve(mdp).value == pytest.approx(value, abs=5e-7)
    assert mdp.likelihood_std**2 == pytest.approx(variance)


def test_constant_policies_do_not_solve_the_chains():
    river, lock = bp.environments.river_swim(), bp.environments.combination_lock()
    assert bp.evaluate(river, np.ones(8, int)) < bp.solve(river).value - 1e-4
    assert [bp.evaluate(lock, np.full(10, action)) for action in range(3)] == [0, 0, 0]


def test_random_environment_depends_on_its_seed_alone():
    first, again, other = (bp.environments.random(4, 2, 3, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.transitions, again.transitions)
    assert not np.allclose(first.transitions, other.transitions)


def test_identical_actions_are_both_optimal_and_tie():
    transitions, _ = random_arrays(2, 3)
    transitions[:, 2] = transitions[:, 0]
    solution = bp.solve(bp.MDP(transitions, [[1, 0, 1], [1, 0, 1]], horizon=2))
    assert solution.optimal_actions[0, 0].tolist() == [True, False, True]
    assert solution.ties.tolist() == [[0, 0], [1, 0], [1, 1]]


def test_ties_out_of_reach_are_not_reported():
    solution = bp.solve(bp.environments.moca())
    assert solution.optimal_actions[0, 1].all()
    assert len(solution.ties) == 0


@pytest.mark.parametrize(
    ("transitions", "rewards", "horizon", "value"),
    [
        ([[[0, 1]], [[0, 1]]], [[1], [5]], 3, 11),
        ([[[1], [1]]], [[0.2, 0.7]], 4, 2.8),
        ([[[1]]], [[0.5]], 1, 0.5),
        (np.full((3, 2, 3), 1 / 3), [[1, 2], [9, 9], [9, 9]], 1, 2),
    ],
)
def test_one_action_one_state_or_one_stage(transitions, rewards, horizon, value):
    assert bp.solve(bp.MDP(transitions, rewards, horizon=horizon)).value == pytest.approx(value)


@pytest.mark.parametrize("row", [[0.7, 0.2, 0.1], [0.333333] * 3, np.float32([0.7, 0.2, 0.1])])
def test_rounded_rows_are_accepted_and_renormalised(row):
    kept = with_row(row).transitions[0, 2, 1]
    assert kept == pytest.approx(row, abs=1e-6)
    assert kept.sum() == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize(
    ("row", "fault"),
    [([0.45, 0.9, 0.45], "1.8"), ([0, 0, 0], "sum to 0"), ([1.1, -0.1, 0], "negative"), ([1, np.nan, 0], "NaN")],
)
def test_bad_rows_are_refused_by_label(row, fault):
    with pytest.raises(ValueError, match=f"state 'high', action 'go'.*{fault}"):
        with_row(row)


@pytest.mark.parametrize("row", [[0, 1], [0, 0]])
def test_a_terminal_state_ends_the_episode_and_needs_no_row(row):
    mdp = bp.MDP([[[0, 1]], [row]], [[1], [5]], terminated=[False, True], horizon=3)
    assert bp.solve(mdp).value == 1


def test_an_unavailable_action_is_never_taken():
    mdp = bp.MDP([[[1], [0]]], [[-1, 0]], available=[[True, False]], horizon=1)
    assert bp.solve(mdp).value == -1
    with pytest.raises(ValueError, match="unavailable"):
        bp.evaluate(mdp, [1])


def test_sparse_matrices_give_the_dense_result():
    transitions, _ = random_arrays(4, 2)
    rewards = np.random.default_rng(1).random(transitions.shape)
    layouts = [
        (lambda array: [sparse.csr_matrix(array[:, action]) for action in range(2)], None),
        (lambda array: [sparse.csr_array(matrix) for matrix in array], None),
        (lambda array: sparse.csr_array(array.reshape(8, 4)), "state-first"),
        (lambda array: sparse.csr_array(array.swapaxes(0, 1).reshape(8, 4)), "action-first"),
        (sparse.coo_array, None),
    ]
    expected = bp.solve(bp.MDP(transitions, rewards, horizon=3)).q
    for layout, order in layouts:
        mdp = bp.MDP(layout(transitions), layout(rewards), horizon=3, order=order)
        np.testing.assert_array_equal(bp.solve(mdp).q, expected)


def test_action_first_order_is_refused_until_declared():
    transitions, rewards = random_arrays(3, 2)
    with pytest.raises(ValueError, match="order='action-first'"):
        bp.MDP(transitions.swapaxes(0, 1), rewards, horizon=2)
    mdp = bp.MDP(transitions.swapaxes(0, 1), rewards, horizon=2, order="action-first")
    np.testing.assert_allclose(mdp.transitions[0], transitions)


def test_an_order_that_the_shape_hides_is_announced():
    cube, rewards = random_arrays(3, 3)
    for transitions in (cube, list(map(sparse.csr_array, cube)), sparse.csr_array(cube.reshape(9, 3))):
        with pytest.warns(UserWarning, match="action-first"):
            bp.MDP(transitions, rewards, horizon=2)


def test_rewards_that_fit_two_layouts_are_refused():
    transitions, _ = random_arrays(2, 2)
    with pytest.raises(ValueError, match="could be"):
        bp.MDP(transitions, np.ones((2, 2, 2)), horizon=2, order="state-first")


def test_rewards_outside_the_unit_interval_widen_the_range():
    mdp = bp.MDP([[[1], [1]]], [[-3, 40]], horizon=2)
    assert mdp.reward_range == (-3, 40)
    assert bp.solve(mdp).value == 80
    with pytest.raises(ValueError, match="action 0 is -3, outside reward_range"):
        bp.MDP([[[1], [1]]], [[-3, 40]], horizon=2, reward_range=(0, 50))


@pytest.mark.parametrize(
    ("rewards", "noise", "expected"), [([0, 6], 0, 3), ([0, 6], 4, 5), ([6, 6], 2, 2), ([8, 8], 0, 4)]
)
def test_likelihood_std_covers_noise_and_the_spread_of_outcomes(rewards, noise, expected):
    same = [0, 0]
    mdp = bp.MDP.from_outcomes(
        same, same, same, [0.9, 0.1], rewards, state_labels=[0], action_labels=[0], reward_std=noise
    )
    assert mdp.likelihood_std == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: bp.environments.random(10**6, 10, 100),
        lambda: bp.MDP([[[1]]], [[0]], horizon=10**13),
        lambda: bp.MDP(np.broadcast_to(1e-6, (10**6, 2, 10**6)), 0, horizon=1),
        lambda: bp.MDP([sparse.eye_array(10**6)] * 2, np.zeros((10**6, 2)), horizon=1).transitions,
        lambda: bp.MDP(np.full((1000, 1, 1000), 1e-3), np.broadcast_to(0.0, (10**4, 1000, 1)), horizon=10**4),
    ],
)
def test_oversized_input_is_refused_with_an_estimate(make):
    with pytest.raises(ValueError, match=r"about [\d,.]+ GB"):
        make()


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("horizon", 0), ("horizon", "3"), ("horizon", [3]), ("reward_std", -1), ("initial", 7), ("initial", [1, 1])],
)
def test_bad_keywords_are_named(keyword, value):
    with pytest.raises(ValueError, match=keyword):
        bp.MDP(*random_arrays(2, 3), **{"horizon": 2, keyword: value})


def test_a_horizon_is_required_to_plan_and_must_match_the_stages():
    with pytest.raises(ValueError, match="Pass horizon="):
        bp.solve(bp.MDP(*random_arrays(2, 3)))
    with pytest.raises(ValueError, match="horizon is 5, but transitions has 4 stages"):
        bp.MDP(*random_arrays(2, 3, (4,)), horizon=5)
