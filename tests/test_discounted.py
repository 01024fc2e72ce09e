"""Discounts, terminal values and costs. Tolerances are four standard errors."""

import json
from dataclasses import replace

import gymnasium
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from click.testing import CliRunner
from scipy import sparse, stats
from scipy.sparse.linalg import spsolve

import bayes_pips as bp
from bayes_pips.alternative.probability import prepare
from bayes_pips.cli import main
from bayes_pips.mdp.layout import Layout
from bayes_pips.mdp.objective import Objective
from bayes_pips.mdp.planning import NestedRows, Parameters, occupancy, plan, start_sources
from bayes_pips.precision import in_float64
from tests.discounted import (
    DiscountedCase,
    cut_log,
    machine,
    optimal_q,
    policy_values,
    random_arrays,
    sparse_arrays,
    staying_alive,
)
from tests.oracles import random_case, scaled_to
from tests.stored import log_of

QUIET = {"progress": False}


def table_of(mdp, name, sign=1):
    listed = mdp.outcomes.listed()
    columns = dict(zip(("state", "action", "next_state", "probability"), listed[1:5], strict=True))
    return pd.DataFrame(columns | {name: sign * listed.reward})


def test_frozen_lake_has_its_known_value():
    solution = bp.solve(bp.from_gymnasium("FrozenLake-v1", discount=0.99))
    assert solution.value == pytest.approx(0.542025932, abs=1e-9) and solution.policy.shape == (16,)


@pytest.mark.parametrize("discount", [0.01, 0.9, 0.9999])
def test_planning_agrees_with_plain_policy_iteration(discount):
    generator = np.random.default_rng(0)
    for concentration in (0.02, 0.2, 2):
        rows, rewards = random_arrays(generator, 7, 3, concentration)
        mdp, q = bp.MDP(rows, rewards - 0.5, discount=discount), optimal_q(rows, rewards - 0.5, discount)
        solution, policy = bp.solve(mdp), generator.integers(3, size=7)
        np.testing.assert_allclose(solution.q, q, rtol=1e-9)
        np.testing.assert_array_equal(solution.policy, q.argmax(-1))
        assert bp.evaluate(mdp, policy) == pytest.approx(policy_values(rows, rewards - 0.5, discount, policy)[0])


@pytest.mark.parametrize("near", [None, 2])
def test_a_large_sparse_mdp_is_solved_whether_it_mixes_quickly_or_not(near):
    rows, rewards = sparse_arrays(600, near)
    solution = bp.solve(bp.MDP(rows, rewards, discount=0.9999, order="state-first"))
    own = 4 * np.arange(600) + solution.policy
    values = spsolve(sparse.eye_array(600, format="csr") - 0.9999 * rows[own], rewards.ravel()[own])
    np.testing.assert_allclose(solution.values, values, rtol=1e-10)
    np.testing.assert_allclose((rewards + 0.9999 * (rows @ values).reshape(600, 4)).max(-1), values, rtol=1e-12)


def test_a_state_full_of_penalties_rounds_no_other_value():
    rows, rewards = random_arrays(np.random.default_rng(1), 6, 3)
    trap = np.pad(rows, [(1, 0), (0, 0), (1, 0)])
    trap[0] = 1 / 7
    solution = bp.solve(bp.MDP(trap, np.vstack([np.full(3, -1e13), rewards]), discount=0.99))
    np.testing.assert_allclose(solution.q[1:], optimal_q(rows, rewards, 0.99), rtol=1e-11)


@in_float64
@pytest.mark.parametrize("states", [5, 300])
def test_rows_with_a_common_part_plan_as_their_sum_does(states):
    generator, shape = np.random.default_rng(0), (1, states, 2)
    successors, inherited = generator.integers(states, size=(*shape, 1)), generator.random(shape)
    root, rewards = generator.dirichlet(np.ones(states)), generator.random(shape)
    nested = NestedRows(Layout(successors), 1 - inherited[..., None], inherited, root[None, None, None])
    rows = (inherited[..., None] * root + (1 - inherited[..., None]) * (successors == np.arange(states)))[0]
    structure = Objective(0.95, True).structure(np.eye(states)[0], np.ones(shape, bool))

    @jax.jit
    def passes(nested):
        visits = occupancy(structure, nested, np.full(shape, 0.5), start_sources(structure))
        return plan(structure, Parameters(nested, rewards)).q, visits.sum(-1)

    q, visits = passes(nested)
    np.testing.assert_allclose(q[0], optimal_q(rows, rewards[0], 0.95))
    np.testing.assert_allclose(visits[0], np.linalg.inv(np.eye(states) - 0.95 * rows.mean(1))[0])


def test_with_a_horizon_the_discount_weights_the_stages_and_the_last_state_pays():
    (rows, costs), scrap = random_arrays(np.random.default_rng(0), 4, 2), np.array([0, 3, -2, 0.0])
    mdp = bp.MDP(rows, costs=costs, horizon=5, discount=0.8, terminal_values={1: 3, 2: -2}, terminated=[0, 0, 0, 1])
    values = scrap
    for _ in range(5):
        q = costs + 0.8 * rows @ (values * [1, 1, 1, 0])
        values = q.min(-1)
    solution = bp.solve(mdp)
    np.testing.assert_allclose(solution.q[0], q)
    assert solution.policy.shape == (5, 4) and bp.evaluate(mdp, solution.policy) == pytest.approx(values[0])


@in_float64
@pytest.mark.parametrize("epsilon", [0.0, 0.05])
@pytest.mark.parametrize("objective", [Objective(0.9, True), Objective(0.7, False, np.arange(4.0))], ids=["no", "3"])
def test_the_margins_gradient_is_its_derivative(objective, epsilon):
    case = random_case(np.random.default_rng(5), (1 if objective.infinite else 3, 4, 2))
    statistics = bp.Statistics.from_counts(case.counts + 1, case.means)
    statistics.problem = replace(statistics.problem, objective=objective)

    @jax.jit
    def both(knowledge):
        belief, event, *_ = prepare.__wrapped__(knowledge, 1.0, 1 - case.policy, epsilon, epsilon == 0, None)
        return event.linearise(belief.mean()), jax.value_and_grad(event.margin)(belief.mean())

    ours, automatic = both(bp.posterior(statistics, reward_std=1).knowledge)
    assert len(ours[1].transitions) == len(case.policy) and ours[1].transitions.any()
    jax.tree.map(lambda *sides: np.testing.assert_allclose(*sides, atol=1e-11), ours, automatic)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 0}, "discount must be .* above 0 and at most 1"),
        ({"discount": 1.01, "horizon": 3}, "discount must be"),
        ({"discount": np.nan}, "discount must be"),
        ({"discount": 1}, "discount of 1 needs a horizon"),
        ({"discount": 0.9, "terminal_values": [1.0]}, "need a horizon"),
        ({"horizon": 2, "terminal_values": [1, 2]}, "1 finite numbers"),
        ({"horizon": 2, "terminal_values": {"new": 1}}, "'new', which is not a state"),
        ({"horizon": 2, "costs": [[0, 0]]}, "either rewards"),
    ],
)
def test_bad_objectives_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bp.MDP(np.ones((1, 2, 1)), [[0, 0]], **options)


def test_costs_are_minimised_in_tables_and_arrays(tmp_path):
    mdp = machine()
    gains = bp.solve(bp.read_mdp(table_of(mdp, "reward"), discount=0.9))
    np.savez(tmp_path / "machine.npz", P=mdp.transitions, cost=mdp.costs)
    for source, columns in (
        (table_of(mdp, "Cost", -1), None),
        (table_of(mdp, "euros", -1), {"cost": "euros"}),
        (tmp_path / "machine.npz", None),
    ):
        solution = bp.solve(read := bp.read_mdp(source, discount=0.9, columns=columns))
        assert solution.policy.tolist() == gains.policy.tolist() == [0, 0, 1, 1]
        assert solution.value == pytest.approx(-gains.value) == bp.evaluate(read, solution.policy) and gains.value < 0
    assert bp.solve_average_reward(mdp).gain > 0
    with pytest.warns(UserWarning, match="'cost' is maximised"):
        bp.read_mdp(table_of(mdp, "cost"), discount=0.9, columns={"reward": "cost"})
    with pytest.raises(ValueError, match="mean cost at state 3, action 0 is 0.9, outside reward_range .0, 0.8"):
        bp.read_mdp(table_of(mdp, "cost", -1), discount=0.9, reward_range=(0, 0.8))


@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_the_error_probability_agrees_with_plain_sampling_and_with_quadrature(epsilon):
    for seed, discount in enumerate([0.6, 0.95]):
        case = scaled_to(DiscountedCase.random(np.random.default_rng(seed), 2, 2, discount, epsilon), -4.5)
        found = bp.error_probability(case.posterior(), case.policy, epsilon=epsilon, **QUIET)
        hits = len(case.rejection(100_000, np.random.default_rng(0))[0])
        assert found.reliable and abs(found.log_prob - np.log(hits / 1e5)) < 4 * np.hypot(found.stderr, hits**-0.5)
    if epsilon:
        posterior, exact = staying_alive(20_000, 0.95, epsilon)
        found = bp.error_probability(posterior, [0, 0], epsilon=epsilon, **QUIET)
        assert exact < -100 and found.reliable and abs(found.log_prob - exact) < 4 * found.stderr
    else:
        draws = bp.sample_alternatives(case.posterior(), case.policy, 200, **QUIET)["posterior"]
        assert case.in_alternative(*(draws[name].to_numpy()[0] for name in ("transitions", "rewards"))).all()


def test_one_state_is_a_bandit_under_any_prior():
    def one_lead(problem):
        numpyro.deterministic("transitions", np.ones((1, 2, 1)))
        numpyro.deterministic("rewards", 0.5 + numpyro.sample("lead", dist.Normal()) * np.array([[1, -1]]))

    statistics = bp.Statistics.from_counts([[[500], [500]]], [[0.7, 0.3]], discount=0.75)
    found = bp.error_probability(bp.posterior(statistics, one_lead, reward_std=1), [0], epsilon=0.4, **QUIET)
    assert abs(found.log_prob - stats.norm.logcdf(-0.05, 200 / 1001, 1001**-0.5)) < 4 * found.stderr < 1
    bound = bp.lower_bound(bp.MDP(np.ones((1, 4, 1)), [[0.5, 0.45, 0.43, 0.4]], discount=0.75), **QUIET)
    assert bound.gamma == pytest.approx(4 / 3972.81, rel=2e-3) and bound.policy.shape == (1,)
    np.testing.assert_allclose(bound.allocation / 4, [[0.4168, 0.3896, 0.1364, 0.0573]], atol=0.02)


def test_a_loss_that_the_prior_rules_out_has_probability_zero():
    case = DiscountedCase.random(np.random.default_rng(0), 2, 2, 0.9)
    assert bp.error_probability(case.posterior(), case.policy, epsilon=10.001, **QUIET).log_prob == -np.inf


@pytest.fixture(scope="module")
def runs():
    agents = [bp.agents.SharpPIPS(), bp.agents.Uniform()]
    return bp.simulate(machine(), agents, episodes=3000, seeds=3, checkpoints=1, **QUIET)


def test_episodes_end_by_chance_and_results_are_in_costs(runs, tmp_path):
    steps = runs["transition_counts"].sum(["stage", "state", "action", "next_state"])
    assert abs(steps.mean() / 3000 - 10) < 4 * (90 / 18_000) ** 0.5
    assert runs["policy"].dims[-2:] == ("episode", "state") and runs["correct"].all()
    np.testing.assert_allclose(runs["value"], bp.solve(machine()).value)
    bp.save(runs, tmp_path / "runs.nc")
    xr.testing.assert_equal(loaded := bp.load(tmp_path / "runs.nc"), runs)
    assert repr(bp.mdp_of(loaded)) == "MDP(states=4, actions=2, discount=0.9, costs=True)"
    posterior = bp.posterior(bp.statistics_of(loaded.isel(agent=1, seed=0)))
    values = bp.value_posterior(posterior, draws=200)["posterior"]["optimal_value"]
    assert posterior.recommend().shape == (4,) and abs(values.mean() - runs["value"].mean()) < 4 * values.std()


def test_sharp_pips_nears_the_optimal_rate(runs):
    curve, bound = bp.contraction(runs, **QUIET), bp.lower_bound(machine(), **QUIET)
    rates = curve["rate"].median("seed").squeeze() / bound.gamma
    assert bp.plot_contraction(curve, bound=bound).lines[-1].get_ydata()[0] == bound.gamma
    assert max(0.8, rates.sel(agent="Uniform")) < rates.sel(agent="SharpPIPS") < 1.25


def test_a_folder_refuses_another_discount(tmp_path):
    sizes = {"episodes": 3000, "seeds": 1, "checkpoints": 1, "folder": tmp_path} | QUIET
    bp.simulate(machine(), bp.agents.Uniform(), **sizes)
    with pytest.raises(ValueError, match="discount was 0.9 and is now 0.8"):
        bp.simulate(machine(0.8), bp.agents.Uniform(), **sizes)


def test_what_needs_a_horizon_is_refused_by_name():
    for name in ("PIPS", "UCBVI", "SSR", "BPIUCBVI"):
        with pytest.raises(ValueError, match=f"^{name} .*only for a finite horizon"):
            bp.simulate(machine(), getattr(bp.agents, name)(), episodes=1, seeds=1)
    with pytest.raises(ValueError, match="^ProvedStopping is defined only for a finite horizon"):
        bp.Study(2, 2, discount=0.9, stopping=bp.agents.ProvedStopping())
    with pytest.raises(ValueError, match="^UCBVI is not defined for a discount"):
        bp.simulate(machine(horizon=3), bp.agents.UCBVI(), episodes=1, seeds=1)


def test_a_study_takes_episodes_of_any_length_and_certifies(tmp_path):
    mdp, generator = machine(), np.random.default_rng(0)
    study = bp.Study(4, mdp.labels.actions, discount=0.9, costs=True, reward_std=0.2, reward_range=(0, 1), initial=0)
    logs = []
    while not study.should_stop() and len(logs) < 20:
        logs.append(cut_log(mdp, 30, 50, generator, study.ask(30), study.episodes))
        study.tell(logs[-1])
    study.save(tmp_path / "study")
    loaded, told = bp.Study.load(tmp_path / "study"), pd.concat(logs)
    assert study.certificate() and study.certificate().policy.tolist() == [0, 0, 1, 1]
    assert loaded.horizon is None and loaded.table()["action"].tolist() == ["keep", "keep", "replace", "replace"]
    np.testing.assert_array_equal(loaded._state.current[1].tally.visits[0], pd.crosstab(told["state"], told["action"]))
    with pytest.raises(ValueError, match="This study is in costs"):
        loaded.tell(cut_log(mdp, 1, 5, generator, first=10**6).rename(columns={"cost": "reward"}))


def test_a_live_environment_is_cut_by_chance():
    study = bp.Study.from_gymnasium(env := gymnasium.make("FrozenLake-v1"), discount=0.5, agent=bp.agents.Uniform())
    study.declare(reward_bounds=(0, 1))
    assert study.explore(env, max_episodes=200, **QUIET).policy.shape == (16,)
    assert 1.4 < study.statistics.visits.sum() / 200 < 2.4


@pytest.mark.parametrize(("episodes", "longest"), [(1000, 8), (1, 10_000)])
def test_a_log_that_is_cut_anywhere_gives_the_discounted_cost(episodes, longest):
    mdp = machine()
    table = cut_log(mdp, episodes, longest, np.random.default_rng(0))
    analysis, best = bp.analyze(bp.read_episodes(table, discount=0.9), **QUIET), bp.solve(mdp)
    behaviour = np.linalg.solve(np.eye(4) - 0.9 * mdp.transitions.mean(1), mdp.costs.mean(1))[0]
    kept = analysis.evaluate("keep")
    for (low, high), truth in (
        (analysis.value_interval(0.999), best.value),
        (analysis.behaviour_interval(0.999), behaviour),
        (kept.interval(0.999), bp.evaluate(mdp, [0] * 4)),
    ):
        assert 0.5 * truth < low < truth < high < 1.5 * truth
    assert analysis.policy.tolist() == best.policy.tolist() and analysis.action(2) == "replace"
    assert analysis.recommended.lead.value > 0 and "stage" not in analysis.table and not analysis.withheld
    assert "Expected discounted cost" in repr(analysis) and json.dumps(analysis.to_dict()) and analysis.plot()
    assert analysis.forecast(100).loss >= 0 and analysis.one_rule().policy.tolist() == best.policy.tolist()


def test_a_log_with_a_horizon_weights_its_stages_and_pays_for_its_last_state():
    objective = {"horizon": 4, "discount": 0.7, "terminal_values": [0, 5, -3]}
    mdp = bp.MDP(*random_arrays(np.random.default_rng(0), 3, 2, 2), reward_std=0.3, **objective)
    analysis = bp.analyze(bp.read_episodes(log_of(mdp, 2000), **objective), **QUIET)
    low, high = analysis.value_interval(0.999)
    assert analysis.checks[0].passed and low < bp.solve(mdp).value < high < low + 0.6


def test_the_commands_take_a_discount(tmp_path):
    table_of(machine(), "cost", -1).to_csv(path := tmp_path / "machine.csv", index=False)
    options = [str(path), "--discount", "0.9", "--reward-std", "0.2"]
    result = CliRunner().invoke(main, ["identify", *options, "--json"])
    (run,) = json.loads(result.stdout)["runs"]
    assert run["policy"] == [0, 0, 1, 1] and run["stopped"] and run["value"] == pytest.approx(bp.solve(machine()).value)
    assert "needs a horizon" in CliRunner().invoke(main, ["contraction", str(path), "--discount", "1"]).output
    assert "takes no --discount" in CliRunner().invoke(main, ["regret", *options]).output
