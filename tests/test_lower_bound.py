import numpy as np
import pytest

import bayes_pips as bp
from tests.oracles import instance, optimal_q, reference


def bandit(means, horizon=1, **options):
    return bp.MDP(np.ones((1, len(means), 1)), [means], horizon=horizon, **options)


@pytest.mark.parametrize("name", reference("instances"))
def test_benchmark_instances(name):
    bound, expected = bp.lower_bound(instance(name)), reference("instances")[name]
    assert bound.bracket[0] <= bound.gamma <= bound.bracket[1] < 1.002 * bound.bracket[0]
    assert 0.999 * expected["gamma_lower"] < bound.gamma < 1.001 * expected["gamma_upper"]


def test_the_allocation_is_a_flow_and_the_alternative_attains_the_rate():
    mdp = instance("dense")
    bound = bp.lower_bound(mdp)
    visits, (rows, means) = (
        bound.allocation,
        (bound.alternative[name].to_numpy() for name in ("transitions", "rewards")),
    )
    arrivals = np.einsum("hsa,hsat->ht", visits, mdp.transitions)
    np.testing.assert_allclose(visits.sum(-1), np.r_[[mdp.initial], arrivals[:-1]], atol=1e-6)
    divergence = (means - mdp.rewards) ** 2 / (2 * 0.5**2)
    divergence[:-1] += (mdp.transitions * np.log(mdp.transitions / rows))[:-1].sum(-1)
    assert (visits * divergence).sum() == pytest.approx(bound.gamma, rel=2e-3)
    top_two = np.sort(optimal_q(rows, means), -1)[..., -2:]
    assert np.diff(top_two)[bp.solve(mdp).reachable].min() < 1e-4
    assert bound.episodes(0.01) == pytest.approx(np.log(1 / 0.024) / bound.gamma)


@pytest.mark.parametrize(
    ("means", "inverse", "allocation"),
    [
        ([0.5, 0.45, 0.43, 0.4], 3972.81, [0.4168, 0.3896, 0.1364, 0.0573]),
        ([0.6, 0.4, 0.4, 0.4], 2 * (1 + 3**0.5) ** 2 / 0.2**2, np.array([3**0.5, 1, 1, 1]) / (3 + 3**0.5)),
    ],
)
def test_bandits(means, inverse, allocation):
    bound = bp.lower_bound(bandit(means), tolerance=1e-4)
    assert 1 / bound.gamma == pytest.approx(inverse, rel=2e-4)
    np.testing.assert_allclose(bound.allocation.ravel(), allocation, atol=0.005)


def test_moca_closed_form():
    assert 1 / bp.lower_bound(bp.environments.moca()).gamma == pytest.approx(4 * (1 + 8**0.5) ** 2 / 0.64, rel=1e-3)


def test_the_rate_scales_with_the_units_of_reward():
    small = bandit([6e-4, 4e-4, 4e-4, 4e-4], reward_std=1e-3)
    large = bandit([600, 400, 400, 400], reward_std=1e3, reward_range=(-1e3, 1e3))
    for mdp in (small, large):
        assert 1 / bp.lower_bound(mdp).gamma == pytest.approx(2 * (1 + 3**0.5) ** 2 / 0.2**2, rel=1e-3)


def test_shared_stages_multiply_the_rate_by_the_horizon():
    bound = bp.lower_bound(bandit([0.6, 0.4], horizon=3), prior=bp.priors.paper(shared_stages=True))
    assert bound.gamma == pytest.approx(3 * 0.2**2 / 8, rel=1e-3)
    with pytest.raises(ValueError, match="shares rewards between stages"):
        bp.lower_bound(
            bp.MDP(np.ones((2, 1, 2, 1)), [[[0.6, 0.4]], [[0.7, 0.4]]]), prior=bp.priors.paper(shared_stages=True)
        )


def test_known_rewards_and_support_leave_the_chernoff_information_of_two_coins():
    rows = np.zeros((2, 3, 2, 3))
    rows[..., 0], rows[0, 0] = 1, [[0, 0.7, 0.3], [0, 0.3, 0.7]]
    rewards = np.zeros((2, 3, 2))
    rewards[1, 1] = 1
    mdp = bp.MDP(rows, rewards)
    bound = bp.lower_bound(mdp, prior=bp.priors.paper(support=mdp, known_rewards=mdp))
    # The last stage's ties hold in every draw, so they are harmless. Both coins move to 1/2.
    assert bound.gamma == pytest.approx(0.7 * np.log(1.4) + 0.3 * np.log(0.6), rel=1e-3)


def test_epsilon_widens_the_gap_and_is_no_bound_on_episodes():
    bound = bp.lower_bound(bandit([0.5, 0.5]), epsilon=0.1)
    assert bound.gamma == pytest.approx(0.1**2 / 8, rel=1e-3)
    assert bp.lower_bound(bandit([0.5, 0.46]), epsilon=0.1, policy=[[1]]).gamma == pytest.approx(0.06**2 / 8, rel=1e-3)
    with pytest.warns(UserWarning, match="not a lower bound"):
        bound.episodes(0.1)


def test_tied_best_arms_have_the_rate_of_one():
    tied, alone = (bp.lower_bound(bandit(means)) for means in ([0.1, 0.5, 0.5, 0.2], [0.1, 0.5, 0.2]))
    assert (tied.ties, alone.ties) == (1, 0) and tied.bracket == pytest.approx((alone.gamma,) * 2, rel=0.01)


def test_questions_without_an_answer_are_refused():
    with pytest.raises(ValueError, match="not optimal at stage 0"):
        bp.lower_bound(bandit([0.5, 0.4, 0.3, 0.2]), policy=[[1]])
    with pytest.raises(ValueError, match="loses 0.3"):
        bp.lower_bound(bandit([0.5, 0.2]), policy=[[1]], epsilon=0.1)


def test_one_action_has_an_infinite_rate():
    bound = bp.lower_bound(bandit([0.5]))
    assert bound.gamma == np.inf and bound.episodes(0.1) == 0


def test_the_line_in_the_plot_follows_the_prior():
    mdp, agent = bandit([0.6, 0.4], horizon=3), bp.agents.Uniform(prior=bp.priors.paper(shared_stages=True))
    shared = bp.simulate(mdp, agent, episodes=20, seeds=2, checkpoints=2, progress=False)
    curve = bp.contraction(shared, progress=False)
    assert bp.plot_contraction(curve).lines[-1].get_ydata()[0] == pytest.approx(3 * 0.2**2 / 8, rel=1e-3)
    with pytest.raises(ValueError, match="another MDP, epsilon, policy or prior"):
        bp.plot_contraction(curve, bound=bp.lower_bound(mdp))
