"""Sparse tables, blocked rows and listed records must give what their dense forms give."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import sparse, stats

import bayes_pips as bp
from bayes_pips.alternative.confidence import loss_bound
from bayes_pips.alternative.gaps import deviation_costs
from bayes_pips.alternative.probability import prepare
from bayes_pips.alternative.tilting import tilt_along
from bayes_pips.mdp.planning import Parameters
from bayes_pips.mdp.sparse import SparseTable
from bayes_pips.memory import require_memory
from bayes_pips.precision import compiled, in_float64
from tests.stored import log_of
from tests.uneven import ACTIONS, HORIZON, STATES, as_large, uneven, uneven_arrays


def both_ways(call):
    with pytest.MonkeyPatch.context() as patch:
        as_large(patch)
        large = call()
    return call(), large


def assert_close(first, second, **tolerances):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, **({"atol": 1e-12} | tolerances)), first, second)


@pytest.mark.parametrize("stages", [1, HORIZON])
def test_an_mdp_in_blocks_plans_as_brute_force_does(stages, monkeypatch):
    as_large(monkeypatch)
    mdp, (rows, payoffs, ends), values = uneven(stages, sparse.coo_array), uneven_arrays(stages), np.zeros(STATES)
    for stage in reversed(range(HORIZON)):
        at = stage % stages
        values = (rows[at] * (payoffs[at] + ~ends[at] * values)).sum(-1).max(-1)
    solution = bp.solve(mdp)
    assert mdp.outcomes.probability.size < 2 * np.count_nonzero(rows) and isinstance(mdp.continuation, SparseTable)
    assert_close((solution.values[0], bp.evaluate(mdp, solution.policy)), (values, values[0]))
    tables = mdp.transitions[:stages], np.asarray(mdp.transition_rewards), np.asarray(mdp.continuation)
    assert_close(tables, (rows, payoffs, 1.0 - ends))


@pytest.mark.parametrize("order", ["state-first", "action-first"])
def test_stacked_matrices_give_the_same_mdp(order, monkeypatch):
    expected = bp.solve(uneven()).q
    as_large(monkeypatch)
    arrays = (part[0].swapaxes(0, 1) if order == "action-first" else part[0] for part in uneven_arrays())
    rows, payoffs, ends = (sparse.csr_array(part.reshape(-1, STATES)) for part in arrays)
    assert_close(bp.solve(bp.MDP(rows, payoffs, terminated=ends, horizon=HORIZON, order=order)).q, expected)


def test_tables_from_outcomes_and_their_shuffles_fill_in_the_same_entries():
    def tables():
        listed, labels = uneven().outcomes.listed(), {"state_labels": range(STATES), "action_labels": range(ACTIONS)}
        mdp = bp.MDP.from_outcomes(*listed[1:6], terminated=listed.next_state == 3, horizon=HORIZON, **labels)
        mdps = mdp, bp.environments.shuffle_actions(mdp, 1)
        return [np.asarray(table) for each in mdps for table in (each.continuation, each.transition_rewards)]

    assert_close(*both_ways(tables))


def posterior_of(shared, likelihood="gaussian", known=False, **options):
    mdp, generator = uneven(), np.random.default_rng(1)
    counts = generator.poisson(30 * mdp.transitions)
    prior = bp.priors.sparse(support=mdp, shared_stages=shared, known_rewards=mdp if known else None)
    statistics = bp.Statistics.from_counts(counts, mdp.rewards, problem=mdp.problem)
    return bp.posterior(statistics, prior, likelihood=likelihood, reward_std=1.0, **options)


@in_float64
@pytest.mark.parametrize(
    ("shared", "options"), [(True, {}), (False, {"likelihood": "bernoulli"}), (True, {"known": True})], ids=str
)
def test_the_estimators_arithmetic_is_the_same_in_blocks(shared, options):
    policy = bp.solve(uneven()).policy

    @jax.jit
    def arithmetic(knowledge):
        belief, event, empty, _ = prepare.__wrapped__(knowledge, 1.0, policy, 0.1, False, None)
        margin, gradient = event.linearise(mean := belief.mean())
        tilted, height, slope = tilt_along(belief, gradient, 3.0, 1e-12)
        moved = belief.parameters(tilted.mean)
        divergence = knowledge.divergence(knowledge.empirical(), Parameters(*moved))
        bound, costs = (
            loss_bound.__wrapped__(knowledge, event, 1.0, 0.1),
            deviation_costs(jax.random.key(0), belief, event),
        )
        return margin, height, slope, divergence, bound, costs, mean.rewards, belief.log_mass(), 1.0 * empty

    def numbers():
        knowledge = posterior_of(shared, **options).knowledge
        return knowledge.layout.owners is None, arithmetic(knowledge)

    (small, dense), (padded, blocked) = both_ways(numbers)
    assert small and not padded
    assert_close(dense, blocked, rtol=1e-6, atol=1e-9)


def test_draws_in_blocks_are_dirichlet_and_can_stay_sparse(monkeypatch):
    as_large(monkeypatch)
    posterior = posterior_of(shared=True, eta=0.01)
    dense, listed = (posterior.sample(2000, sparse=form)["posterior"] for form in (False, True))
    wide = 1 / STATES + 0.01 * posterior.statistics.transition_counts[:, 0, 1].sum(0)
    for target in (0, STATES - 1):
        law = stats.beta(wide[target], wide.sum() - wide[target])
        assert stats.kstest(dense["transitions"][0, :, 0, 1, target], law.cdf).pvalue > 1e-3
    where = {dim: listed[f"transition_{dim}"] for dim in ("state", "action", "next_state")}
    np.testing.assert_array_equal(dense["transitions"].sel(where), listed["transitions"])
    assert listed.sizes["transition"] == np.count_nonzero(uneven_arrays()[0])


def runs_of(agents=("Uniform", "UCBVI"), **options):
    mdp = uneven()
    prior = bp.priors.paper(support=mdp, shared_stages=True, known_rewards=mdp)
    named = {name: getattr(bp.agents, name)(prior=prior) for name in agents}
    return bp.simulate(mdp, named, **({"episodes": 200, "seeds": 2, "checkpoints": [7], "progress": False} | options))


@pytest.fixture(scope="module")
def dense_and_listed():
    return both_ways(runs_of)


RECORDED = ["transition_counts", "reward_means", "reward_squares", "policy", "value", "regret"]


def test_a_seed_plays_the_same_episodes_in_blocks(dense_and_listed):
    dense, listed = (runs.sel(agent="Uniform") for runs in dense_and_listed)
    assert "visited_cells" in listed and "visited_cells" not in dense
    xr.testing.assert_allclose(dense[RECORDED], listed[RECORDED])
    early = [runs.sel(agent="UCBVI", episode=7)["optimistic_value"] for runs in dense_and_listed]
    xr.testing.assert_allclose(*early, rtol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda runs: runs,
        lambda runs: runs.isel(seed=[1], episode=-1),
        lambda runs: runs.isel(stage=1, state=[3, 0], next_state=slice(None, None, -2)),
        lambda runs: runs[RECORDED].mean("seed").assign_attrs(runs.attrs),
        lambda runs: xr.concat([runs.isel(seed=[1]), runs.isel(seed=[0])], "seed", data_vars="all"),
        lambda runs: runs.assign(reward_means=2 * runs["reward_means"]),
    ],
    ids=["whole", "runs", "cells", "mean", "joined", "changed"],
)
def test_listed_runs_read_and_save_as_dense_ones(change, dense_and_listed, tmp_path):
    dense, listed = (change(runs.sel(agent=["Uniform"])) for runs in dense_and_listed)
    bp.save(listed, tmp_path / "runs.nc")
    for found in (listed, bp.load(tmp_path / "runs.nc"), pickle.loads(pickle.dumps(listed))):
        xr.testing.assert_allclose(found[RECORDED], dense[RECORDED])


def test_listed_runs_hold_their_mdp_and_prior(dense_and_listed, tmp_path):
    dense, listed = (runs.sel(agent=["Uniform"], seed=[1], episode=[200]) for runs in dense_and_listed)
    bp.save(listed, tmp_path / "runs.nc")
    loaded = bp.load(tmp_path / "runs.nc")
    assert "transition_counts" not in xr.load_dataset(tmp_path / "runs.nc")
    np.testing.assert_array_equal(bp.statistics_of(loaded).transition_counts, dense["transition_counts"][0, 0, 0])
    np.testing.assert_array_equal(bp.mdp_of(loaded).continuation, uneven().continuation)
    with pytest.MonkeyPatch.context() as patch:
        as_large(patch)
        found = bp.contraction(loaded, epsilon=0.001, progress=False)
    expected = bp.contraction(dense, epsilon=0.001, progress=False)
    assert found["reliable"] and abs(found["log_prob"] - expected["log_prob"]) < 4 * 2**0.5 * expected["stderr"]


def test_a_folder_goes_on_when_its_records_outgrow_the_dense_form(dense_and_listed, tmp_path, monkeypatch):
    runs_of(["Uniform"], episodes=7, folder=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("bayes_pips.experiments.simulate.DENSE_BYTES", 0)
        listed = runs_of(["Uniform"], folder=tmp_path)
    for found in (listed, runs_of(["Uniform"], folder=tmp_path)):
        xr.testing.assert_equal(found[RECORDED], dense_and_listed[0].sel(agent=["Uniform"])[RECORDED])


def test_a_study_in_blocks_counts_saves_and_refuses(tmp_path, monkeypatch):
    mdp = bp.MDP(rows := uneven_arrays()[0], np.zeros((STATES, ACTIONS)), horizon=HORIZON)
    as_large(monkeypatch)
    agent, log = bp.agents.PSRL(prior=bp.priors.paper(support=sparse.coo_array(rows > 0))), log_of(mdp, 100)
    study = bp.Study.from_problem(mdp.problem, agent=agent)
    study.tell(log)
    study.save(tmp_path / "study")
    loaded, counts = bp.Study.load(tmp_path / "study"), np.zeros((HORIZON, *rows.shape[1:]))
    np.add.at(counts, tuple(log[name] for name in ("step", "state", "action", "next_state")), 1)
    knowledge = loaded._state.knowledge
    assert knowledge.layout.owners is not None and (knowledge.by_next_state(knowledge.tally.counts) == counts).all()
    np.testing.assert_array_equal(loaded.ask(), study.ask())
    with pytest.raises(ValueError, match="support rules out"):
        loaded.tell({"step": [0], "state": [0], "action": [0], "reward": [0.0], "next_state": [rows[0, 0, 0].argmin()]})


def test_a_users_prior_on_100_000_states_needs_no_dense_array():
    states = np.arange(100_000)
    stay, advance = (
        sparse.eye_array(len(states)),
        sparse.csr_array((np.ones(len(states)), (states, np.roll(states, -1)))),
    )
    matrices = [stay, (stay + advance) / 2]
    mdp = bp.MDP(matrices, np.outer(states == 2, [1.0, 0.0]), horizon=4, terminated=states == 50, reward_std=0.1)
    assert bp.solve(mdp).value == pytest.approx(2 * 0.25 + 0.25)

    def prior(problem):
        numpyro.sample("transitions", bp.priors.SparseDirichlet([2.0 * (each > 0) for each in matrices]))
        numpyro.sample("rewards", dist.Uniform(0, 1).expand([problem.states, problem.actions]))

    runs = bp.simulate(mdp, bp.agents.Uniform(prior=prior), episodes=100, seeds=1, checkpoints=1, progress=False)
    moved = runs["transition_counts"].sel(state=0, action=1, next_state=[0, 1]).sum("stage").to_numpy().ravel()
    assert runs["prior_method"] == "conjugate" and runs["correct"] and moved.all()
    draws = bp.posterior(bp.statistics_of(runs), prior).sample(8, sparse=True)["posterior"]["transitions"]
    assert draws.sizes["transition"] == 3 * len(states)
    for call in (lambda: runs["transition_counts"].to_numpy(), lambda: mdp.transitions):
        with pytest.raises(ValueError, match="GB of memory"):
            call()
    # With ε = 0, a covariance over the states would take 80 GB a stage.
    sharp = bp.simulate(mdp, bp.agents.SharpPIPS(prior=prior), episodes=1, seeds=1, progress=False)
    assert bp.statistics_of(sharp).visits[0].sum() == 1
    with pytest.raises(ValueError, match="Declare its support"):
        bp.simulate(mdp, bp.agents.PSRL(), episodes=1, seeds=1)


def test_a_loop_that_would_not_fit_is_refused_before_any_episode(monkeypatch):
    monkeypatch.setattr("bayes_pips.experiments.runs.Setup.settings_bytes", 1e15)
    with pytest.raises(ValueError, match="Uniform on MDP.* GB of memory"):
        runs_of(["Uniform"])


def test_a_step_is_refused_with_what_its_call_holds_and_not_with_what_the_user_held(monkeypatch):
    monkeypatch.setattr("bayes_pips.memory.memory_limit", lambda: 2e8)

    @in_float64
    def steps(count):
        held = []
        for _ in range(count):
            require_memory(1e8, "A table", "")
            held.append(np.ones(10**8, np.int8))
        return held

    own = [steps(1), steps(1)]
    with pytest.raises(ValueError, match="A table would need about 0.[23] GB"):
        steps(2)
    assert len(own) == 2


def test_compiled_code_is_refused_by_the_real_size_of_its_arrays(monkeypatch):
    sort_sums = compiled()(lambda values: jax.numpy.sort((values[:, None] + values).ravel())[0])
    monkeypatch.setattr("bayes_pips.memory.memory_limit", lambda: 1e6)
    assert sort_sums(np.ones(100, np.float32)) == 2
    for _ in range(2):
        with pytest.raises(ValueError, match="about 50.0 GB"):
            sort_sums(np.ones(100_000, np.float32))
