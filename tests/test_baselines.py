"""UCBVI, SSR and BPI-UCBVI against NumPy written cell by cell, and their promises against the true MDP."""

from functools import cache
from itertools import product

import jax
import numpy as np
import pytest

import bayes_pips as bp
from bayes_pips.agents import BPIUCBVI, SSR, UCBVI
from bayes_pips.agents.bpi_ucbvi import BPIUCBVIStopping, value_bounds
from bayes_pips.agents.frequencies import Frequencies
from bayes_pips.agents.stopping import Question
from bayes_pips.mdp.rollout import Episode
from tests.promises import always_optimistic, task

EPISODE, DELTA = 500.0, 0.1
kinds = pytest.mark.parametrize("kind", ["awkward", "structured"])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@jax.jit
def values_of(agent, knowledge, *arguments):
    return agent.values(agent.init(knowledge), knowledge, *arguments)


class Data:
    """Counts from 0 to `most` in each cell of a true MDP, with what the agents should make of them."""

    def __init__(self, kind, most, seed=0):
        (mdp, options), generator = task(kind, seed), np.random.default_rng(seed)
        self.mdp, self.known = mdp, kind == "structured"
        visits = generator.choice([0, 1, most // 9, most], mdp.available.shape, p=[0.1, 0.1, 0.3, 0.5])
        visits = np.where(mdp.available, visits if seed == 0 else most, 0)
        counts = generator.multinomial(visits, np.where(mdp.available[..., None], mdp.transitions, 0.25))
        seen = np.maximum(visits, 1)
        means = mdp.rewards + mdp.reward_std * generator.normal(size=visits.shape) / np.sqrt(seen)
        self.possible, self.payoffs = np.ones(counts.shape, bool), np.zeros(4)
        self.goes_on, (self.low, self.high) = np.arange(4) < 3, mdp.reward_range
        if self.known:
            self.possible, self.payoffs, self.goes_on = mdp.transitions > 0, mdp.transition_rewards[0, 0, 0], 1
            means = counts @ self.payoffs / seen
            self.low, self.high = self.payoffs.min(), self.payoffs.max()
        statistics = bp.Statistics.from_counts(counts, means, problem=mdp.problem)
        self.posterior = bp.posterior(statistics, options.get("prior"))
        self.knowledge, self.means = self.posterior.knowledge, means
        self.counts = np.broadcast_to(counts.sum(0), counts.shape) if self.known else counts

    def row(self, cell):
        weights = self.counts[cell] if self.counts[cell].any() else self.possible[cell]
        return weights / weights.sum(), max(self.counts[cell].sum(), 1)

    def ahead(self, cell, values):
        row, outcomes = self.row(cell)[0], self.goes_on * values + self.payoffs
        return row @ outcomes, row @ (outcomes - row @ outcomes) ** 2

    def reward(self, cell, side=0, parts=2):
        """The mean reward, or an end of its interval at δ/(parts·SAH)."""
        visits, chance = self.counts[cell].sum(), DELTA / (parts * self.means.size)
        if self.known or not visits:
            return 0 if self.known else self.high if side > 0 else self.low
        radius = self.mdp.reward_std * np.sqrt(2 * (1 + 1 / visits) * np.log(np.sqrt(visits + 1) / chance) / visits)
        return np.clip(self.means[cell] + side * radius, self.low, self.high)

    def outcome_span(self, left):
        return (left - 1) * (self.high - self.low) + np.ptp(self.payoffs)

    def q(self, side, bonus, clip):
        q, values = np.zeros(self.means.shape), np.zeros(4)
        for stage in (2, 1, 0):
            for cell in product([stage], range(4), range(2)):
                mean, variance = self.ahead(cell, values)
                q[cell] = self.reward(cell, side) + mean + bonus(3 - stage, variance, self.row(cell)[1])
            values = clip(3 - stage, q[stage].max(-1, where=self.mdp.available[stage], initial=-np.inf))
        return q

    def capped(self, left, values):
        return np.minimum(values, left * self.high)

    def idealised(self, left, variance, visits):
        span, log = left * (self.high - self.low), np.log(EPISODE + 1)
        return min(np.sqrt(variance * log / visits) + span * log / visits, span)


data = cache(Data)


@kinds
def test_ucbvi_adds_the_papers_bonus(kind):
    case = data(kind, 400)
    expected = case.q(0, case.idealised, case.capped)
    np.testing.assert_allclose(values_of(UCBVI(), case.knowledge, EPISODE).q, expected, atol=1e-4)


@kinds
@pytest.mark.parametrize("noise", [-25.0, -0.7, 1.3, 25.0])
def test_ssr_scales_every_bonus_by_one_draw_and_clips_both_ways(kind, noise):
    case = data(kind, 400)

    def clip(left, values):
        return left * case.low + np.clip(values - left * case.low, *2 * left * (case.high - case.low) * np.r_[-1, 1])

    expected = case.q(0, lambda *cell: noise * case.idealised(*cell), clip)
    np.testing.assert_allclose(values_of(SSR(), case.knowledge, EPISODE, noise).q, expected, atol=1e-3)


@kinds
def test_with_delta_ucbvi_adds_time_uniform_hoeffding_bonuses(kind):
    case = data(kind, 40_000)

    def bonus(left, variance, visits):
        log = np.log(np.sqrt(visits + 1) * 2 * case.means.size / DELTA)
        return case.outcome_span(left) / 2 * np.sqrt(2 * (1 + 1 / visits) * log / visits)

    found = values_of(UCBVI(delta=DELTA), case.knowledge, EPISODE).q
    np.testing.assert_allclose(found, case.q(1, bonus, case.capped), atol=1e-9)


@jax.jit
def bounds_of(knowledge, policy):
    return value_bounds(Frequencies.of(knowledge), knowledge, knowledge.reward_std, DELTA, policy)


@kinds
@pytest.mark.parametrize("seed", [0, 1])
def test_bpi_ucbvi_follows_its_papers_recursions(kind, seed):
    case = data(kind, 10**7, seed)
    policy = bp.solve(case.mdp).policy
    upper, lower, gap = np.zeros((3, 4))
    for stage, left in ((2, 1), (1, 2), (0, 3)):
        above, below, width = np.zeros((3, 4, 2))
        for cell in product([stage], range(4), range(2)):
            visits, (mean, variance) = case.row(cell)[1], case.ahead(cell, upper)
            least, carried = case.ahead(cell, lower)[0], mean - case.ahead(cell, upper - gap)[0]
            star, beta = np.log(3 * 24 / DELTA) + np.r_[1, case.possible[cell].sum()] * np.log(8 * np.e * (visits + 1))
            root, linear = np.sqrt(variance * star / visits), 3 * case.outcome_span(left) * beta / visits
            high, low = case.reward(cell, 1, 3), case.reward(cell, -1, 3)
            bonus = 3 * root + 14 * linear + (mean - least) / 3
            above[cell[1:]], below[cell[1:]] = high + mean + bonus, low + least - bonus
            width[cell[1:]] = high - low + 6 * root + 36 * linear + (1 + 3 / 3) * carried
        above, allowed = case.capped(left, above), {"where": case.mdp.available[stage], "initial": left * case.low}
        upper, lower = above.max(-1, **allowed), below.max(-1, **allowed)
        gap = np.minimum(upper - (above - width)[range(4), policy[stage]], upper - left * case.low)
    bounds = bounds_of(case.knowledge, policy)[1]
    np.testing.assert_allclose([part[0] for part in bounds], [upper, lower, upper - gap], atol=1e-8)


@kinds
def test_the_bounds_enclose_the_truth_for_any_policy_and_close_in(kind):
    for seed, most in product(range(1, 5), (30, 10**5, 10**10)):
        case, generator = Data(kind, most, seed), np.random.default_rng(seed)
        solution = bp.solve(case.mdp)
        for policy in (solution.policy, (generator.random((3, 4, 2)) * case.mdp.available).argmax(-1)):
            upper, lower, assured = (case.mdp.initial @ part[0] for part in bounds_of(case.knowledge, policy)[1])
            value = bp.evaluate(case.mdp, policy)
            assert lower <= solution.value <= upper and assured <= value
            if most == 10**10:
                assert upper - assured == pytest.approx(solution.value - value, abs=0.2, rel=3)


def test_the_rule_stops_only_a_policy_that_the_data_vouch_for():
    case = data("awkward", 10**10, 1)
    best = bp.solve(case.mdp)
    worst = np.where(case.mdp.available, best.q, np.inf).argmin(-1)
    loss = best.value - bp.evaluate(case.mdp, worst)

    def stops(policy, knowledge):
        return BPIUCBVIStopping().check(Question(knowledge, case.posterior.read, policy, 1, DELTA, 0.99 * loss)).stop

    assert stops(best.policy, case.knowledge) and not stops(worst, case.knowledge)
    assert not stops(best.policy, case.posterior.read.knowledge(20.0))


@kinds
def test_the_rows_kept_between_episodes_are_those_of_the_counts(kind):
    knowledge, generator = data(kind, 400).knowledge, np.random.default_rng(0)
    step = jax.jit(lambda kept, known, played: (kept.after(known.observe(played), played), known.observe(played)))
    kept = Frequencies.of(knowledge)
    for _ in range(40):
        states, actions = generator.integers(2, size=3) * 2, generator.integers(2, size=3)
        next_states = data(kind, 400).mdp.transitions[range(3), states, actions].argmax(-1)
        played = Episode(states, actions, np.zeros(3), next_states, np.arange(3) <= generator.integers(3))
        kept, knowledge = step(kept, knowledge, played)
    np.testing.assert_allclose(kept.rows, Frequencies.of(knowledge).rows, atol=1e-15)


def test_the_rewards_units_change_no_decision():
    mdp = task("plain", 0)[0]
    moved = bp.MDP(mdp.transitions, 1e9 + 64 * mdp.rewards, reward_std=32, reward_range=(1e9, 1e9 + 64))
    runs = [
        bp.simulate(each, UCBVI(), episodes=3000, seeds=1, checkpoints=[300], progress=False) for each in (mdp, moved)
    ]
    np.testing.assert_array_equal(*(each["transition_counts"].sel(episode=300) for each in runs))
    early, late = runs[0]["regret"].to_numpy().ravel() / [300, 3000]
    assert late < early / 2
    np.testing.assert_allclose(
        runs[1]["optimistic_value"][..., 0], 3e9 + 64 * runs[0]["optimistic_value"][..., 0], 1e-11
    )


def test_only_delta_keeps_the_values_optimistic_under_noise():
    mdp = task("bandit", 0)[0]
    assert always_optimistic(UCBVI, mdp, {}, 1000, 30).mean() < 0.5
    assert always_optimistic(UCBVI, mdp, {"delta": DELTA}, 1000, 30).mean() >= 1 - DELTA


def test_identify_stops_bpi_ucbvi_by_its_own_rule():
    mdp = bp.MDP(np.ones((1, 1, 4, 1)), [[[0.19, 0.19, 0.5, 0.19]]], reward_std=1)
    found = bp.identify(mdp, delta=DELTA, epsilon=0.3, agent=BPIUCBVI(), seeds=4, progress=False)
    assert found["stopped"].all() and found["correct"].all()
    assert "BPI-UCBVI's bound" in found["reason"][0].item() and "delta=0.1" in found.attrs["agent"]
    with pytest.raises(ValueError, match="Set epsilon above 0"):
        bp.identify(mdp, delta=DELTA, agent=BPIUCBVI(), progress=False)


@pytest.mark.parametrize(
    ("agent_class", "options", "message"),
    [
        (UCBVI, {"delta": 0}, "above 0"),
        (UCBVI, {"delta": 1}, "below 1"),
        (UCBVI, {"delta": 0.1, "likelihood": "unknown_variance"}, "needs the rewards' σ"),
        (BPIUCBVI, {"delta": None}, "delta must be"),
    ],
)
def test_bad_settings_are_refused(agent_class, options, message):
    with pytest.raises(ValueError, match=message):
        agent_class(**options)


def test_termination_unavailable_actions_and_transition_rewards_are_simulated():
    columns = ([0, 0, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1], [0.25, 0.75, 1, 1], [8, 0, 1, -3])
    mdp = bp.MDP.from_outcomes(
        *columns, terminated=[1, 1, 0, 0], state_labels=["=1+1", "b"], action_labels=[-1, 1], horizon=2, initial="=1+1"
    )
    prior = bp.priors.paper(support=mdp)
    agents = [bp.agents.Uniform(prior=prior), bp.agents.PSRL(prior=prior)]
    runs = bp.simulate(mdp, agents, episodes=4000, seeds=1, checkpoints=1, progress=False)
    assert not runs["transition_counts"].sel(state="b", action=-1).any() and runs["correct"].all()
    statistics = bp.statistics_of(runs.sel(agent="Uniform"))
    gambles, mean = statistics.visits[0, 0, 0], statistics.reward_means[0, 0, 0]
    assert statistics.visits[1].sum() == 4000 - gambles and abs(mean - 2) < 4 * np.sqrt(12 / gambles)
    assert statistics.reward_squares[0, 0, 0] == pytest.approx(8 * gambles * mean)
    assert bp.posterior(statistics).reward_std == 4
