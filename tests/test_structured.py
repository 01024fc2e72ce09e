"""Priors that tie cells together, against closed forms, quadrature and the reference cases."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import cond, scan
from scipy import special, stats

import bayes_pips as bp
from bayes_pips import progress
from bayes_pips.inference.constants import constant_entries
from bayes_pips.inference.optimisation import climb
from bayes_pips.parallel import run_jobs
from bayes_pips.precision import compiled, in_float64
from tests.structured import Curved, Structured, linear

ONE_STATE = np.ones((1, 4, 1))
# The last arm's features lie between those of the first two, so the model says that it is never the best.
FEATURES = np.array([[[1, 0], [0, 1], [-0.5, 0.5], [0.6, 0.3]]])
LINEAR = linear(ONE_STATE, FEATURES)


def bandit(visits, means, **options):
    return bp.Statistics.from_counts(np.reshape(visits, (1, 1, -1, 1)), [[means]], **options)


def assert_close(found, expected):
    assert found.reliable and abs(found.log_prob - expected) < 5 * found.stderr < 0.6


@pytest.mark.parametrize(("name", "index"), [("river", 0), ("river", 2), ("river_epsilon", 2), ("near_copy", 1)])
def test_the_reference_probabilities(name, index):
    case = Structured(name)
    assert_close(bp.error_probability(case.posterior(index), case.policy, epsilon=case.epsilon), case.log_prob(index))


@pytest.mark.parametrize("name", ["river", "near_copy"])
def test_the_rate_is_that_of_the_priors_own_class(name):
    case = Structured(name)
    bound = bp.lower_bound(case.mdp, prior=case.prior)
    assert bound.gamma == pytest.approx(case.gamma, rel=3e-3) and bound.closest is None
    rival = bp.MDP(*(bound.alternative[site].to_numpy() for site in ("transitions", "rewards")))
    solution, own = bp.solve(rival), np.eye(rival.actions, dtype=bool)[case.policy]
    uncertain = bp.solve(case.mdp).reachable[..., None] & ~bp.solve(case.mdp).optimal_actions & ~own
    assert (solution.values[..., None] - solution.q)[uncertain].min() < 1e-4


def test_a_truth_outside_the_class_gets_its_closest_member_and_no_rate():
    means = np.array([0.6, 0.3, -0.15, 0.85])
    with pytest.warns(UserWarning, match="outside the prior's class.*action 3"):
        bound = bp.lower_bound(bp.MDP(ONE_STATE, [means], horizon=1, reward_std=0.5), prior=LINEAR)
    fitted = FEATURES[0] @ np.linalg.lstsq(FEATURES[0], means)[0]
    assert np.isnan(bound.gamma)
    np.testing.assert_allclose(bound.closest["rewards"].squeeze(), fitted, atol=1e-4)
    np.testing.assert_allclose(bound.closest["divergence"].squeeze(), 2 * (fitted - means) ** 2, atol=1e-4)


def test_far_apart_modes_get_their_weights_in_estimates_and_in_draws():
    """The data see θ² and hardly θ, and the second arm is the better one at the lighter mode."""
    slopes, bends, visits = np.array([[0], [0.01], [0]]), np.array([[0], [0], [-1]]), np.array([2000, 2000, 2000])
    model = Curved(slopes, bends, np.zeros((3, 1)), np.zeros(3), visits, np.array([0, -0.004, -4]))
    posterior, expected = model.posterior(), model.log_prob(0)
    assert -2 < expected < -0.8
    assert_close(bp.error_probability(posterior, [[0]]), expected)
    draws = posterior.sample(2000).posterior
    assert not draws.attrs["doubt"] and abs((draws["theta"] > 0).mean() - np.exp(expected)) < 0.05
    for means in ([0, -0.3, -4], [0, -0.3, -0.01]):
        model.means = np.array(means)
        assert_close(bp.error_probability(model.posterior(), [[0]]), model.log_prob(0))


def test_the_tail_that_the_data_favour_wins_over_the_one_that_the_prior_does():
    def two_tails(problem):
        theta = numpyro.sample("theta", dist.Normal())
        numpyro.deterministic("transitions", np.ones((1, 3, 1)))
        numpyro.deterministic("rewards", jnp.array([[0, theta - 0.5, -5 - theta]]))

    posterior = bp.posterior(bandit([200] * 3, [0, -4, -1.5], reward_range=(-9, 9)), two_tails, reward_std=1)
    theta = stats.norm(-3.5 * 400 / 401, 401**-0.5)
    assert_close(bp.error_probability(posterior, [[0]]), np.logaddexp(theta.logsf(0.5), theta.logcdf(-5)))
    wrong = bp.sample_alternatives(posterior, [[0]], 1000).posterior["theta"]
    tail = stats.truncnorm(-np.inf, (-5 - theta.mean()) / theta.std(), theta.mean(), theta.std())
    assert (wrong < -5).all() and abs(wrong.mean() - tail.mean()) < 5 * tail.std() / np.sqrt(500)


def test_a_funnel_is_integrated_where_its_mass_is_and_not_at_its_peak():
    arms, visits = 24, 30

    def centred(problem):
        numpyro.deterministic("transitions", np.ones((1, arms, 1)))
        numpyro.sample("rewards", dist.Normal(0.5, numpyro.sample("scale", dist.LogNormal(-1.5))).expand((1, arms)))

    means, noise = np.r_[1.1, np.linspace(0.2, 0.8, arms - 1)], 0.25 / visits
    log_scales = np.linspace(-8, 2, 200)[:, None]
    spread = np.exp(2 * log_scales)
    weights = stats.norm.logpdf(log_scales[:, 0], -1.5) + stats.norm.logpdf(means, 0.5, np.sqrt(spread + noise)).sum(1)
    centres, std = (means - 0.5) * spread / (spread + noise), np.sqrt(spread * noise / (spread + noise))
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(40)
    ahead = special.ndtr(nodes[:, None, None] + (centres[:, :1] - centres[:, 1:]) / std).prod(-1)
    expected = np.log(1 - node_weights @ ahead @ special.softmax(weights) / node_weights.sum())
    posterior = bp.posterior(bandit([visits] * arms, means), centred, reward_std=0.5)
    assert_close(bp.error_probability(posterior, [[0]], target_stderr=0.1), expected)


def test_climbs_find_the_nearest_point_of_a_ball():
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(20, 5)) * 3

    def margin(points, rows):
        return 1 - ((points - centres[rows]) ** 2).sum(-1), -2 * (points - centres[rows])

    starts = generator.normal(size=centres.shape)
    peaks = climb(lambda points: (-50 * (points**2).sum(-1), -100 * points), starts, np.eye(5) / 7, 60, margin)
    assert peaks.arrived.all()
    np.testing.assert_allclose(peaks.log_densities, -50 * (np.linalg.norm(centres, axis=-1) - 1) ** 2, atol=0.01)


def test_sharp_pips_learns_from_an_arm_that_is_poor_but_informative():
    case, episodes = Structured("near_copy"), 6000
    agent = bp.agents.SharpPIPS(prior=case.prior)
    runs = bp.simulate(case.mdp, agent, episodes=episodes, seeds=9, checkpoints=[3000], progress=False)
    best = bp.lower_bound(case.mdp, prior=case.prior).allocation.argmax()
    shares = runs["transition_counts"].isel(episode=-1, action=best) / episodes
    assert (
        case.mdp.rewards[0, 0, best] < 0.5 * case.mdp.rewards.max() and shares.median() > 0.8 and runs["correct"].all()
    )
    curve = bp.contraction(runs, progress=False)
    assert curve["reliable"].all() and 0.7 < curve["rate"].isel(episode=-1).median() / case.gamma < 1.6
    assert "0.00365" in bp.plot_contraction(curve).get_legend().get_texts()[-1].get_text()


def test_a_true_model_certifies_and_a_wrong_one_says_where_it_misfits(tmp_path):
    def identify(means):
        mdp, agent = bp.MDP(ONE_STATE, means, horizon=1, reward_std=0.5), bp.agents.SharpPIPS(prior=LINEAR)
        return bp.identify(mdp, delta=0.01, agent=agent, seeds=3, max_episodes=1500, progress=False)

    right, wrong = identify(FEATURES @ [0.9, 0.3]), identify([[0.6, 0.3, -0.15, 1.0]])
    assert right["stopped"].all() and right["correct"].all() and right["statement"].str.contains("true MDP").all()
    assert not wrong["stopped"].any() and wrong["reason"].str.contains("contradict.*action 3").all()


def test_a_study_answers_from_the_posterior_for_an_arm_that_was_never_tried(tmp_path):
    prior = linear(np.ones((1, 3, 1)), [[[1, 0], [0, 1], [1, 1]]])
    study = bp.Study(1, 3, 1, agent=bp.agents.PSRL(prior=prior), reward_std=0.1)
    rewards = np.random.default_rng(0).normal([0.3, 0.4] * 50, 0.1)
    study.tell({"episode": range(100), "step": [0] * 100, "state": [0] * 100, "action": [0, 1] * 50, "reward": rewards})
    assert study.recommend() == 2 and (study.ask(20) == 2).all()
    study.save(tmp_path / "study.npz")
    assert bp.Study.load(tmp_path / "study.npz", agent=bp.agents.PSRL(prior=prior)).recommend() == 2


def test_each_key_gives_a_fresh_draw_from_the_posterior():
    class Probe(bp.agents.Uniform):
        def init(self, knowledge):
            return jnp.zeros(3)

        def propose(self, state, knowledge, episode, key):
            draws = jax.lax.cond(
                episode == 200,
                lambda: jax.vmap(knowledge.draw)(jax.random.split(key, 400)).rewards[:, 0, 0, 0],
                lambda: jnp.zeros(400),
            )
            summary = jnp.array([draws.mean(), draws.std(), (draws[1:] == draws[:-1]).mean()])
            return super().propose(state, knowledge, episode, key)[0], summary

        def report(self, state):
            return dict(zip(("mean", "spread", "repeats"), state, strict=True))

    mdp = bp.MDP(ONE_STATE, FEATURES @ [0.9, 0.3], horizon=1, reward_std=0.5)
    runs = bp.simulate(mdp, Probe(prior=LINEAR), episodes=200, seeds=1, checkpoints=[199], progress=False).squeeze()
    visits, means = runs["transition_counts"][0].to_numpy(), runs["reward_means"][0].to_numpy()
    covariance = np.linalg.inv(np.eye(2) + 4 * FEATURES[0].T * visits @ FEATURES[0])
    mean, spread = (covariance @ FEATURES[0].T @ (4 * visits * means))[0], covariance[0, 0] ** 0.5
    assert runs["repeats"][1] < 0.05 and abs(runs["mean"][1] - mean) < spread / 2
    assert runs["spread"][1] == pytest.approx(spread, rel=0.25)


def test_a_random_walk_written_with_scan_has_its_normal_posterior():
    def walk(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((3, 1, 2, 1))))

        def step(level, drift):
            level = numpyro.sample("level", dist.Normal(level + drift, 0.2).to_event(2))
            return level, level

        numpyro.deterministic("rewards", scan(step, jnp.full((1, 2), 0.5), np.array([0, 0.1, 0]))[1])

    means = np.array([[[0.6, 0.4]], [[0.9, 0.1]], [[0.7, 0.3]]])
    posterior = bp.posterior(bp.Statistics.from_counts(np.full((3, 1, 2, 1), 25), means), walk, reward_std=0.5)
    precision = np.linalg.inv(0.04 * np.minimum.outer([1, 2, 3], [1, 2, 3]))
    covariance = np.linalg.inv(precision + 100 * np.eye(3))
    expected = covariance @ (precision @ [[0.5], [0.6], [0.6]] + 100 * means[:, 0])
    draws = posterior.sample(800).posterior
    assert posterior.chains.positions.shape[-1] == 6, "The rows are drawn exactly."
    assert set(draws) == {"transitions", "rewards", "level"} and draws["level"].shape == (4, 200, 3, 1, 2)
    errors = draws["rewards"].mean(("chain", "draw"))[:, 0] - expected
    assert (abs(errors) < 5 * np.sqrt(np.diag(covariance) / 400)[:, None]).all()


def test_an_improper_ordered_prior_keeps_its_order():
    def ordered(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.sample("rewards", dist.ImproperUniform(dist.constraints.ordered_vector, (1,), (2,)))

    rises = (
        bp.posterior(bandit([50, 50], [0.5, 0.5]), ordered, reward_std=0.5)
        .sample(800)
        .posterior["rewards"]
        .diff("action")
    )
    assert stats.kstest(rises.to_numpy().ravel()[::2], stats.halfnorm(scale=0.1).cdf).pvalue > 1e-4


@pytest.mark.parametrize("means", [(0.8, 0.7), (3000.0, 2999.9)])
def test_a_confident_normal_prior_rules_nothing_out(means):
    def confident(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.sample("rewards", dist.Normal(0.2, 0.005).expand((1, 2)))

    posterior, precision = bp.posterior(bandit([30_000] * 2, means), confident, reward_std=0.5), 4 * 30_000 + 0.005**-2
    expected = special.log_ndtr(-0.1 * 4 * 30_000 / np.sqrt(2 * precision))
    assert_close(bp.error_probability(posterior, [[0]]), expected)


def test_a_transition_that_few_draws_of_the_prior_allow_is_possible():
    def leaky(problem):
        leak = jnp.clip(numpyro.sample("theta", dist.Normal()) - 4, 0, 1)
        numpyro.deterministic("transitions", jnp.array([[[1 - leak, leak]], [[0, 1]]]))
        numpyro.deterministic("rewards", np.zeros((2, 1)))

    def posterior(counts):
        return bp.posterior(bp.Statistics.from_counts([counts], np.zeros((1, 2, 1))), leaky)

    assert posterior([[[600, 400]], [[0, 0]]]).sample(400).posterior["theta"].mean() == pytest.approx(4.4, abs=0.01)
    with pytest.raises(ValueError, match="rules out the transition from .*state 1"):
        posterior([[[0, 0]], [[1, 0]]])


MASK = np.array([[True, False, True], [False, False, True], [True, True, False]])


@in_float64
@pytest.mark.parametrize(
    ("function", "zeros"),
    [
        (lambda x: jax.nn.softmax(jnp.where(MASK, x, -jnp.inf)), ~MASK),
        (lambda x: jax.nn.softmax(x, where=MASK), ~MASK),
        (lambda x: (weights := jnp.exp(x) * MASK) / weights.sum(-1, keepdims=True), ~MASK),
        (lambda x: (x * MASK) @ jnp.diag(x[0]), ~MASK),
        (lambda x: jnp.zeros((3, 3)).at[np.nonzero(MASK)].add(x[0, 0]), ~MASK),
        (lambda x: jax.nn.relu(x - 9), False),
        (lambda x: jnp.where(x > 9, 1.0, 0.0), False),
        (lambda x: jnp.sort(x * MASK), False),
        (lambda x: jnp.eye(3)[x.argmax(-1)], False),
        (lambda x: jnp.zeros((3, 3)).at[x.argmax() % 3].set(1), False),
    ],
)
def test_only_entries_that_no_input_can_change_count_as_zero(function, zeros):
    found = jax.jit(lambda x: constant_entries(function, x))(np.ones((3, 3)))
    np.testing.assert_array_equal(found == 0, np.broadcast_to(zeros, (3, 3)))


@pytest.mark.parametrize(
    ("means_of", "cause"),
    [
        (lambda theta: jnp.ones(2) if theta > 0 else jnp.zeros(2), "After the site 'theta'.*jnp.where"),
        (lambda theta: np.exp(theta) * np.ones(2), "After the site 'theta'.*NumPy"),
        (lambda theta: cond(theta > 0, lambda _: jnp.ones(2), lambda _: jnp.zeros(2), None), "NumPyro's cond"),
        (lambda theta: numpyro.sample("turn", dist.ProjectedNormal(np.ones(2))), "site 'turn'"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_in_words(means_of, cause):
    def model(problem):
        numpyro.sample("transitions", dist.Dirichlet(np.ones((1, 2, 1))))
        numpyro.deterministic("rewards", means_of(numpyro.sample("theta", dist.Normal()))[None])

    with pytest.raises(ValueError, match=cause):
        bp.posterior(bandit([5, 5], [0.5, 0.5]), model, reward_std=0.5)


def test_a_posterior_that_is_too_large_to_integrate_is_refused():
    def many(problem):
        numpyro.deterministic("transitions", np.ones((1, 2, 1)))
        numpyro.deterministic("rewards", numpyro.sample("terms", dist.Normal(np.zeros((1, 2, 2500)))).mean(-1))

    with pytest.raises(ValueError, match="5,000 free parameters"):
        bp.error_probability(bp.posterior(bandit([5, 5], [0.5, 0.5]), many, reward_std=0.5), [[0]])


def test_long_work_shows_progress_and_stops_at_its_next_step(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    step, begun, steps = compiled()(jnp.negative), threading.Event(), []
    with progress.counting_steps("Working"):
        time.sleep(0.2)
        step(1.0)
    assert "Working: 1 steps" in capsys.readouterr().err

    def work(job, advance):
        if job == "interrupted":
            begun.wait()
            raise KeyboardInterrupt
        for _ in range(2000):
            steps.append(step(1.0))
            begun.set()
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        run_jobs(work, ["long", "interrupted"], total=None, unit="", progress=False, workers=2)
    assert len(steps) < 2000
