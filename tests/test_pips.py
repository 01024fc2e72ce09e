"""Each step of PIPS against NumPy written from the paper, on fixed statistics."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayes_pips as bp
from bayes_pips.alternative.event import Event
from bayes_pips.inference.samplers import random_key, seeded
from bayes_pips.mdp.planning import Parameters
from tests.oracles import optimal_q, random_case, scaled_to

SHAPE = HORIZON, STATES, ACTIONS = 3, 4, 3
EPISODE = 700.0
AVAILABLE = np.ones(SHAPE, bool)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def case():
    drawn = random_case(np.random.default_rng(1), SHAPE, unvisited=True)
    drawn.means[1, 0, 0] = 1.04
    return drawn


def empirical(case):
    visits = case.counts.sum(-1, keepdims=True)
    rows = np.where(visits > 0, case.counts / np.maximum(visits, 1), 1 / STATES)
    return rows, np.clip(case.means, 0, 1) * (visits[..., 0] > 0)


def optimistic_q(case, reward, combine, clip=np.inf, value_range=None, capped=False):
    rows, visits, beta = empirical(case)[0], np.maximum(case.counts.sum(-1), 1), np.log(EPISODE + 1)
    q, values = np.zeros(SHAPE), np.zeros(STATES)
    for stage in reversed(range(HORIZON)):
        for cell in ((stage, state, action) for state in range(STATES) for action in range(ACTIONS)):
            mean = rows[cell] @ values
            variance = rows[cell] @ (values - mean) ** 2
            bonus = np.sqrt(2 * variance * beta / visits[cell]) + 2 * (value_range or values.max()) * beta / (
                3 * visits[cell]
            )
            earned = min(reward[cell], EPISODE**0.1) if capped else reward[cell]
            if capped:
                left = HORIZON - stage
                bonus = min(np.sqrt(variance * beta / visits[cell]) + left * beta / visits[cell], left)
            q[cell] = min(earned + mean + bonus, clip)
        values = combine(stage, q[stage])
    return q


def exploration_reward(knowledge, challenger):
    class Fixed(bp.agents.Challenger):
        def draw(self, *_):
            return challenger, (), None

    now = bp.agents.challengers.Round(knowledge, 1.0, None, EPISODE, np.exp(-(EPISODE**0.1)))
    return Fixed().reward((), now, None)[0]


def test_the_answer_is_optimal_in_the_empirical_mdp(case):
    answer = bp.agents.PIPS().recommend((), case.posterior().knowledge)
    np.testing.assert_array_equal(answer, optimal_q(*empirical(case)).argmax(-1))


def test_exploration_reward_is_equation_3(case):
    (rows, means), generator = empirical(case), np.random.default_rng(2)
    phi, theta = generator.dirichlet(np.full(STATES, 0.3), SHAPE), generator.random(SHAPE)
    clipped = np.maximum(phi, np.exp(-(EPISODE**0.1)))
    transition_term = np.where(rows > 0, rows * np.log(np.maximum(rows, 1e-300) / clipped), 0).sum(-1)
    transition_term[-1] = 0
    expected = np.maximum((means - theta) ** 2 / (2 * case.reward_std**2) + transition_term, 0)
    ours = exploration_reward(case.posterior().knowledge, Parameters(phi[:-1], theta))
    np.testing.assert_allclose(ours, expected, atol=1e-12)


@pytest.mark.parametrize("bonus", ["capped", "literal"])
def test_gains_are_equation_4_with_either_bonus(case, bonus):
    generator = np.random.default_rng(3)
    reward, weights = 3 * generator.random(SHAPE), generator.dirichlet(np.ones(ACTIONS), SHAPE[:2])
    expected = optimistic_q(case, reward, lambda stage, q: (weights[stage] * q).sum(-1), capped=bonus == "capped")
    np.testing.assert_allclose(
        bp.agents.AdaHedge(bonus=bonus).gains(case.posterior().knowledge, reward, weights, EPISODE), expected
    )


def test_forced_exploration_is_algorithm_4_and_runs_at_its_rate(case):
    knowledge, forced = case.posterior().knowledge, bp.agents.ForcedExploration()
    reward = np.zeros(SHAPE)
    reward[2, 1, 2] = 1
    expected = optimistic_q(case, reward, lambda stage, q: q.max(-1), clip=1, value_range=1)
    np.testing.assert_allclose(forced.q(knowledge, reward.argmax(), EPISODE), expected)
    always_first = np.broadcast_to(np.eye(ACTIONS)[0], SHAPE)
    keys = jax.random.split(random_key(seeded(0)), 4000)
    policies = jax.jit(jax.vmap(lambda key: forced.play(key, knowledge, 25.0, always_first)))(keys)
    assert abs(np.asarray(policies).any((1, 2)).mean() - 0.2) < 4 * np.sqrt(0.16 / 4000)


def learner_weights(learner, rounds):
    state, played = learner.init(AVAILABLE), []
    update = jax.jit(learner.update)
    for gains in rounds:
        played.append(learner.weights(state, AVAILABLE)[1, 2])
        state = update(state, gains, AVAILABLE)
    return np.array(played)


def test_adahedge_follows_de_rooij():
    rounds = np.random.default_rng(4).exponential(size=(40, *SHAPE))
    total, gap, expected = np.zeros(ACTIONS), 0.0, []
    for gains in rounds[:, 1, 2]:
        if gap == 0:
            weights = (total == total.max()) / (total == total.max()).sum()
            mix = (total + gains).max() - total.max()
        else:
            rate = np.log(ACTIONS) / gap
            weights = np.exp(rate * total) / np.exp(rate * total).sum()
            mix = np.log(weights @ np.exp(rate * gains)) / rate
        expected.append(weights)
        total, gap = total + gains, gap + mix - weights @ gains
    np.testing.assert_allclose(learner_weights(bp.agents.AdaHedge(), rounds), expected, atol=1e-10)


def test_hedge_is_exponential_weights():
    rounds = np.random.default_rng(5).exponential(size=(20, *SHAPE))
    past = rounds[:-1, 1, 2]
    scores = np.exp(2 * np.sqrt(8 * np.log(ACTIONS) / (np.ptp(past, axis=1) ** 2).sum()) * past.sum(0))
    np.testing.assert_allclose(learner_weights(bp.agents.Hedge(rate=2), rounds)[-1], scores / scores.sum())


def test_one_episode_joins_the_steps_with_the_inflated_posterior(case):
    class Mean(bp.agents.RejectionChallenger):
        def draw(self, state, knowledge, eta, event, episode, key):
            return knowledge.belief(eta).mean(), state, bp.agents.challengers.Tries(1.0, 0.0)

    agent, knowledge = bp.agents.PIPS(challenger=Mean()), case.posterior().knowledge
    _, state = jax.jit(agent.propose)(agent.init(knowledge), knowledge, EPISODE, random_key(seeded(0)))
    inflated = replace(case, eta=(EPISODE + 1) ** -0.25).draw(200_000, np.random.default_rng(0))
    challenger = Parameters(inflated[0].mean(0)[:-1], inflated[1].mean(0))
    reward = np.asarray(exploration_reward(knowledge, challenger))
    gains = optimistic_q(case, reward, lambda _, q: q.mean(-1), capped=True)
    np.testing.assert_allclose(state.learner.lags, gains - gains.max(-1, keepdims=True), atol=0.01)


def challengers(challenger, case, count, episodes):
    knowledge = jax.device_put(case.posterior().knowledge)
    event = Event.of(knowledge, jnp.asarray(case.policy, jnp.int32), 0.0, True, knowledge.visited)

    def step(state, inputs):
        drawn, state, tries = challenger.draw(state, knowledge, 1.0, event, *inputs)
        return state, (drawn, tries)

    inputs = (np.linspace(*episodes, count), jax.random.split(random_key(seeded(0)), count))
    (rows, means), tries = jax.device_get(
        jax.jit(lambda: jax.lax.scan(step, challenger.init(knowledge, event), inputs)[1])()
    )
    return np.concatenate([rows, rows[:, :1]], 1), means, tries


@pytest.mark.parametrize(
    ("challenger", "thinning"), [(bp.agents.ConditionalChallenger(), 16), (bp.agents.RejectionChallenger(), 1)]
)
def test_the_challenger_matches_rejection_sampling(case, challenger, thinning):
    case = scaled_to(case, -4)
    rows, means, tries = (
        jax.tree.map(lambda part: part[20::thinning], part)
        for part in challengers(challenger, case, 2000 * thinning, (1000, 2000))
    )
    assert not tries.misses.any() and case.in_alternative(rows, means).all()
    expected = case.rejection(200_000, np.random.default_rng(0))
    for ours, theirs in ((rows[:, :-1], expected[0][:, :-1]), (means, expected[1])):
        pvalues = stats.ks_2samp(ours, theirs, method="asymp").pvalue
        assert pvalues.min() > 1e-4 / pvalues.size
