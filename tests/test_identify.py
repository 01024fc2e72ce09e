"""Stopping rules against closed forms and SciPy, and `identify` from end to end."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from click.testing import CliRunner
from scipy import optimize, special, stats

import bayes_pips as bp
from bayes_pips.agents.guards import likelihood_objection
from bayes_pips.agents.stopping import Question
from bayes_pips.alternative import modes, probability
from bayes_pips.alternative.confidence import greatest_mean, loss_bound
from bayes_pips.cli import main
from bayes_pips.experiments import loop
from bayes_pips.experiments.certificate import check_times
from tests.oracles import jackpot, optimal_q, random_case

BANDIT = bp.MDP(np.ones((1, 1, 2, 1)), [[[0.4, 0.6]]], reward_std=0.5)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def question(posterior, policy, delta, epsilon=0.0):
    episodes = int(posterior.statistics.visits[0].sum())
    return Question(posterior.knowledge, posterior.read, np.int32(policy), episodes, delta, epsilon)


def bandit_question(visits, delta, prior=None):
    statistics = bp.Statistics.from_counts([[[[visits], [visits]]]], [[[0.4, 0.6]]])
    return question(bp.posterior(statistics, prior, reward_std=0.5), [[1]], delta)


@pytest.mark.parametrize("delta", [0.01, 1e-6, 1e-30])
def test_the_default_rule_stops_where_the_normal_tail_crosses_one_over_b(delta):
    def excess(visits):
        return stats.norm.logsf(0.2 / np.sqrt(0.5 / visits)) + np.log(2 / delta * np.log(4 * visits / delta))

    crossing = optimize.brentq(excess, 10, 1e5)
    rule = bp.agents.PosteriorStopping()
    assert not rule.check(bandit_question(int(crossing) - 1, delta))
    assert rule.check(bandit_question(int(crossing) + 20, delta))


def test_resampling_stops_as_often_as_b_draws_miss():
    asked, rule = bandit_question(85, 0.1), bp.agents.ResamplingStopping()
    draws = np.ceil(20 * np.log(170 * 20))
    chance = (1 - stats.norm.sf(0.2 / np.sqrt(0.5 / 85))) ** draws
    stops = [bool(rule.check(Question(**vars(asked) | {"seed": seed}))) for seed in range(400)]
    assert abs(np.mean(stops) - chance) < 4 * np.sqrt(chance * (1 - chance) / 400)


def test_lemma_5_inflates_the_posterior_and_draws_fewer():
    rule, eta = bp.agents.ResamplingStopping(threshold="lemma"), 10_000**-0.25
    assert rule.eta(9999) == pytest.approx(eta)
    assert np.exp(rule.log_draws(2, 9999, 0.01)) == pytest.approx(1e6**eta * np.log(999_900))


def test_an_unreliable_estimate_never_stops(monkeypatch):
    def doubtful(*arguments, **options):
        found, left_out = probability.estimate(*arguments, **options)
        return replace(found, doubt="the test says so"), left_out

    monkeypatch.setattr("bayes_pips.agents.posterior_stopping.estimate", doubtful)
    verdict = bp.agents.PosteriorStopping().check(bandit_question(5000, 0.1))
    assert not verdict and "not reliable" in verdict.reason


def test_the_guard_keeps_a_prior_from_certifying_what_the_data_do_not_show():
    # Each pull of the risky action has missed the jackpot, as 200 in a row do one time in 27.
    mdp = jackpot(20)
    counts = np.zeros((20, 3, 2, 3))
    counts[0, 0, :, 1], counts[1:, 1, 0, 1] = 200, 400
    posterior = bp.posterior(bp.Statistics.from_counts(counts, mdp.rewards, problem=mdp.problem), bp.priors.sparse())
    asked = question(posterior, np.zeros((20, 3)), 0.01, 0.2)
    assert bp.solve(mdp).value - bp.evaluate(mdp, asked.policy) > 0.2
    doubt = likelihood_objection(asked, asked.generator())
    # The likeliest alternative leaks 0.2/19 of the safe action to an unvisited state, where the policy can lose 19.
    assert f"log likelihood ratio is {-200 * np.log1p(-0.2 / 19):.1f}" in doubt


def test_the_greatest_mean_in_a_kl_ball_matches_a_general_solver():
    generator = np.random.default_rng(0)
    rows, values = generator.dirichlet(np.ones(4), 12) * [1, 1, 1, 0], generator.normal(size=(12, 4))
    rows, radii = rows / rows.sum(-1, keepdims=True), np.geomspace(1e-3, 1, 12)
    ours = jax.jit(greatest_mean)(rows, values, np.ones((12, 4), bool), radii)
    for row, value, radius, found in zip(rows, values, radii, ours, strict=True):
        constraints = [
            {"type": "eq", "fun": lambda p: p.sum() - 1},
            {"type": "ineq", "fun": lambda p, row=row, radius=radius: radius - special.rel_entr(row, p).sum()},
        ]
        best = optimize.minimize(np.dot, row, (-value,), bounds=[(1e-12, 1)] * 4, constraints=constraints, tol=1e-10)
        assert found == pytest.approx(-best.fun, abs=1e-4)


def test_the_proved_bound_covers_the_loss_and_closes_on_it():
    generator = np.random.default_rng(1)
    for _ in range(10):
        case = random_case(generator, (3, 4, 3), epsilon=0.1)
        policy = generator.integers(3, size=(3, 4))
        rows = case.counts / np.maximum(case.counts.sum(-1, keepdims=True), 1)
        loss = optimal_q(rows, case.means)[0, 0].max() - optimal_q(rows, case.means, policy)[0, 0, policy[0, 0]]
        asked = [question(case.scaled(factor).posterior(), policy, 0.05, 0.1) for factor in (1, 1e7)]
        loose, tight = (loss_bound(each.knowledge, each.prepared()[1], 0.5, 0.05) for each in asked)
        assert loss <= tight < loss + 0.005 and tight < loose


def test_checks_overshoot_by_at_most_five_percent():
    times = np.array([0, *check_times(10**6)])
    assert times[-1] == 10**6 and (times[1:] <= 1.05 * (times[:-1] + 1)).all() and len(times) < 300


def test_identify_certifies_and_a_seed_gives_the_same_run_alone(tmp_path):
    result = bp.identify(BANDIT, delta=0.01, seeds=20, progress=False)
    assert result["stopped"].all() and (result["policy"] == 1).all() and result["correct"].all()
    assert 8 * 0.25 / 0.2**2 * np.log(1 / 0.024) < result["episodes"].mean() < 700
    assert "the policy is optimal." in result["statement"][0].item()
    assert bp.identify(BANDIT, delta=0.01, seeds=[7], progress=False).identical(result.sel(seed=[7]))
    bp.save(result, tmp_path / "result.nc")
    assert bp.load(tmp_path / "result.nc").equals(result)


def test_the_proved_rule_stops_later():
    default, proved = (
        bp.identify(BANDIT, delta=0.01, seeds=5, stopping=rule, progress=False)
        for rule in (None, bp.agents.ProvedStopping())
    )
    assert proved["correct"].all() and proved["stopped"].all() and (proved["episodes"] > default["episodes"]).all()


def test_the_limit_gives_the_best_policy_so_far_with_the_reason():
    result = bp.identify(BANDIT, delta=1e-30, max_episodes=300, progress=False).squeeze("seed")
    assert not result["stopped"] and result["episodes"] == 300 and result["correct"]
    assert result["statement"].item().startswith("Not certified after 300 episodes: the log of the error probability")


def test_a_tie_is_named_and_epsilon_settles_it():
    tied = bp.MDP(np.ones((1, 1, 2, 1)), [[[0.5, 0.5]]], reward_std=0.5)
    with pytest.raises(bp.TieError, match="Actions 0 and 1 are tied"):
        bp.identify(tied, delta=0.1)
    result = bp.identify(tied, delta=0.1, epsilon=0.2, seeds=3, progress=False)
    assert result["stopped"].all() and "within 0.2 of the best" in result["statement"][0].item()


def test_other_numbers_do_not_recompile():
    bp.identify(BANDIT, delta=0.1, epsilon=0.05, progress=False)
    compiled = (loop._play, modes.compiled_search, probability.prepare)
    before = [function._cache_size() for function in compiled]
    bp.identify(BANDIT, delta=1e-4, epsilon=0.15, seeds=[9], max_episodes=5000, progress=False)
    assert [function._cache_size() for function in compiled] == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": 1}, "must be below 1"),
        ({"delta": 0}, "above 0"),
        ({"stopping": "proved"}, "stopping must be a rule"),
        ({"delta": 1e-9, "stopping": bp.agents.ResamplingStopping()}, "would take about 10"),
        ({"agent": bp.agents.PIPS(epsilon=0.1)}, "Give epsilon once"),
    ],
)
def test_bad_tasks_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        bp.identify(BANDIT, **{"delta": 0.1} | options)


def test_the_command_certifies_an_optimal_policy():
    run = json.loads(CliRunner().invoke(main, ["identify", "moca", "--json"]).stdout)["runs"][0]
    assert run["stopped"] and run["correct"] and run["left_out"] == run["loss_bound"] == 0
    assert (
        "The policy's actions"
        in CliRunner().invoke(main, ["identify", "moca", "--seeds", "2", "--delta", "0.5"]).stdout
    )


def test_simulate_gives_its_epsilon_to_the_agents_and_to_contraction():
    bandit = bp.MDP(np.ones((1, 1, 2, 1)), [[[0.5, 0.5]]], reward_std=0.5)
    sharp = bp.agents.SharpPIPS()
    agents = {"given": sharp, "own": replace(sharp, epsilon=0.05)}
    runs = bp.simulate(bandit, agents, episodes=4000, seeds=1, epsilon=0.1, checkpoints=1, progress=False)
    assert ["epsilon=0.1," in text for text in runs["agent_settings"].to_numpy()] == [True, False]
    run, curve = runs.isel(agent=0).squeeze(), bp.contraction(runs, progress=False).isel(agent=0).squeeze()
    visits, means = run["transition_counts"].to_numpy(), run["reward_means"].to_numpy()
    exact = stats.norm.logsf(0.1, means[1] - means[0], 0.5 * np.sqrt((1 / visits).sum()))
    assert curve["epsilon"] == 0.1 and abs(curve["log_prob"] - exact) < 4 * curve["stderr"]
    np.testing.assert_allclose(visits, 2000, rtol=0.05)
