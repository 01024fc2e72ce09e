import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy.stats import binom

import bayes_pips as bp
from bayes_pips.agents.stopping import Verdict
from bayes_pips.experiments.loop import EpisodicSetup, keys_of
from bayes_pips.experiments.studies import stepping, told
from bayes_pips.experiments.studies.margins import start_bounds
from bayes_pips.io.receipts import Content
from bayes_pips.io.steps import read_steps
from bayes_pips.mdp.rollout import Simulator, rollout
from bayes_pips.precision import in_float64
from tests.oracles import instance
from tests.systems import COLUMNS, play

DENSE = instance("dense")
PSRL = bp.agents.PSRL()


def new_study(agent=PSRL, **options):
    """All studies here have the sizes of DENSE, so that they share their compiled code."""
    return bp.Study(4, 3, 3, agent=agent, **options)


def system(rewards, **options):
    """An MDP of DENSE's sizes and transitions."""
    return bp.MDP(DENSE.transitions, np.broadcast_to(rewards, (3, 4, 3)), **options)


def random_log(mdp, episodes, seed=0, first=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame(play(mdp, generator.integers(3, size=(episodes, 3, 4)), generator, first))


@in_float64
def contents(study):
    study_state = study._state
    observations, receipts = study_state.observations, study._history.receipts
    told = (
        observations.digest(),
        observations.starts,
        observations.values,
        sorted(receipts.episodes.items()),
        sorted(receipts.tables),
    )
    held = (study_state.current, told, study._history.asked)
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(held)]


class Recording(bp.agents.StoppingRule):
    """Always stops, and keeps the question."""

    def check(self, question):
        QUESTIONS.append(question)
        return Verdict(True, "it always stops")


QUESTIONS = []


def question_after(log, **options):
    study = new_study(stopping=Recording(), **({"epsilon": 0.1, "reward_bounds": (-9, 9)} | options))
    study.tell(log)
    QUESTIONS.clear()
    return study.certificate(), QUESTIONS[0] if QUESTIONS else None


@in_float64
@pytest.mark.parametrize("agent", [bp.agents.SharpPIPS(), PSRL], ids=lambda agent: type(agent).__name__)
def test_a_study_and_the_compiled_loop_reach_the_same_state(agent):
    study = bp.Study.from_problem(DENSE.problem, agent=agent, seed=5)
    simulator, world_key = Simulator.of(DENSE), keys_of(5)[2]
    played = jax.jit(lambda episode, policy: rollout(jax.random.fold_in(world_key, episode), simulator, policy))
    for episode in range(1, 301):
        states, actions, rewards, next_states, _ = jax.device_get(played(episode, study.ask()))
        study.tell(
            {"step": [0, 1, 2], "state": states, "action": actions, "reward": rewards, "next_state": next_states}
        )
    run = EpisodicSetup(DENSE, study.certifier.agent, blocks=True, threads=1).new_run([5])
    list(run.play(300, [], lambda _: None))
    jax.tree.map(
        np.testing.assert_array_equal, *map(jax.tree.leaves, (study._state.current, (run._state, run.knowledge)))
    )
    np.testing.assert_array_equal(study.recommend(), run.policies[0])


def test_late_shuffled_and_batched_episodes_count_once_each_and_compile_nothing():
    study, generator = new_study(), np.random.default_rng(0)
    policies = study.ask(70)
    assert policies.shape == (70, 3, 4) and len(np.unique(policies, axis=0)) > 60
    log = pd.DataFrame(play(DENSE, policies, generator))
    study.tell(log[log["episode"] == 69])
    compiled = stepping._learn._cache_size(), stepping._propose._cache_size()
    for episodes in ([3], [9, 0], set(range(69)) - {0, 3, 9}):
        study.tell(log[log["episode"].isin(episodes)].sample(frac=1, random_state=0))
        study.ask()
    assert study.episodes == 70 and compiled == (stepping._learn._cache_size(), stepping._propose._cache_size())
    counts, sums = np.zeros((3, 4, 3, 4)), np.zeros((3, 4, 3))
    np.add.at(counts, tuple(log[["step", "state", "action", "next_state"]].to_numpy().T), 1)
    np.add.at(sums, tuple(log[["step", "state", "action"]].to_numpy().T), log["reward"])
    tally, statistics = study._state.knowledge.tally, study.statistics
    np.testing.assert_array_equal([tally.counts, statistics.transition_counts], [counts, counts])
    np.testing.assert_allclose([tally.reward_sums, statistics.reward_means * statistics.visits], [sums, sums])


def test_a_step_without_a_next_state_counts_its_reward_alone():
    study = new_study()
    study.tell(random_log(DENSE, 40).drop(columns="next_state"))
    counts, visits, *_ = jax.device_get(study._state.knowledge.tally)
    assert np.sum(counts, (1, 2, 3)).tolist() == [40, 40, 0] and np.sum(visits, (1, 2)).tolist() == [40] * 3


def test_the_quick_reader_agrees_with_the_full_one_or_leaves_the_table_to_it():
    declared, generator = new_study()._declared, np.random.default_rng(0)
    odd = [0, 1, 2, 3, 4, -1, 1.0, 0.5, np.nan, np.inf, True, False, "1", " 1", "", "x", None]
    taken = 0
    for episode in range(1000):
        table = play(DENSE, generator.integers(3, size=(3, 4)), generator, episode)
        table[generator.choice(COLUMNS)][generator.integers(3)] = odd[generator.integers(len(odd))]
        length, dropped = generator.choice([2, 3, 3]), generator.choice([*COLUMNS, *[""] * 20])
        table = {name: column[:length] for name, column in table.items() if name != dropped}
        table = pd.DataFrame(table) if episode % 2 else table
        if (quick := told._plain_episode(table, declared)) is not None:
            full = read_steps(table, horizon=3, states=4, actions=3, early_end="truncated")
            np.testing.assert_array_equal(quick[:9], full[:9])
            assert Content.of(quick).receipts() == Content.of(full).receipts()
            taken += 1
    assert taken > 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(reward=log["reward"].where(log.index != 100)), "row 101.*is empty"),
        (lambda log: log.replace({"action": {2: 7}}), "must be one of 0, 1, 2"),
        (lambda log: pd.concat([log, log.tail(1)]), "same episode"),
        (lambda log: pd.concat([log, log.tail(1).assign(step=3, state=log["next_state"].iloc[-1])]), "horizon is 3"),
        (lambda log: log.drop(columns=["episode", "step"]), "must show its episodes"),
        (lambda log: log.assign(reward=log["reward"] + 50), "outside the prior's range.*reward_range"),
        (lambda log: log[log["step"] < 2].assign(terminated=lambda log: log["step"] == 1), "Row 2 contradicts"),
        (lambda log: log.assign(state=log["state"].mask(log["step"] == 0, 3), action=2), "Row 1 .*unavailable"),
        (lambda log: pd.concat([random_log(DENSE, 5), log]), "Episode 0 has been told already"),
        (lambda log: random_log(DENSE, 5).tail(3), "Episode 4 has been told already"),
    ],
)
def test_a_rejected_tell_changes_nothing(change, message):
    available = np.arange(36).reshape(3, 4, 3) != 11
    study = new_study(terminal_states=[], available=available, reward_std=0.5)
    study.ask()
    study.tell(random_log(DENSE, 5))
    before = contents(study)
    with pytest.raises(ValueError, match=message):
        study.tell(change(random_log(DENSE, 50, seed=1, first=100)))
    assert contents(study) == before


def test_tables_that_are_each_numbered_from_0_are_told_apart():
    study = new_study()
    study.tell(random_log(DENSE, 5))
    with pytest.warns(UserWarning, match="called 0 was told before"):
        study.tell(random_log(DENSE, 5, seed=1))
    assert study.episodes == 10


def test_labels_stay_the_users(tmp_path):
    labels = {"state_labels": ["NA", "=1+1", (0, 1), 7], "action_labels": [-1, "<b>", 0.5]}
    mdp = system([0.1, 0.9, 0.1], reward_std=0.01, initial="NA", **labels)
    study = bp.Study(*labels.values(), 3, agent=PSRL, initial="NA")
    study.tell(random_log(mdp, 400))
    study.tell(random_log(mdp, 1, first=400))
    study.save(tmp_path / "study")
    table = bp.Study.load(tmp_path / "study").table()
    assert table.index.tolist() == labels["state_labels"] and (table[[1, 2]] == "<b>").all(axis=None)


def test_a_notebook_shows_labels_as_text():
    html = bp.Study(["$x$", "<i>"], ["a$", "\\(b\\)"], 1, agent=PSRL).table()._repr_html_()
    assert "<span>$</span>x<span>$</span>" in html and "&lt;i&gt;" in html and "mathjax_ignore" in html


def test_it_stops_on_the_best_policy_and_says_what_it_assumed():
    mdp, generator = system([0.1, 0.9, 0.1], reward_std=0.3), np.random.default_rng(0)
    study = new_study(reward_std=0.3, epsilon=0.1)
    assert study.should_stop() is False and "no data" in study.certificate().statement
    study.tell(random_log(mdp, 10))
    assert not study.should_stop()
    study.tell(play(mdp, generator.integers(3, size=(3000, 3, 4)), generator, 10))
    assert study.should_stop() is True and bp.evaluate(mdp, study.recommend()) == pytest.approx(2.7)
    for assumed in ("reward_range", "initial", "terminal_states"):
        assert f"No {assumed} w" in study.certificate().statement
    study.declare(reward_range=(0, 1), initial=0, terminal_states=[])
    assert study.should_stop() and "declared" not in study.certificate().statement


def test_rewards_beyond_an_undeclared_range_are_never_certified():
    log = random_log(system(0.5, reward_std=0), 300)
    beyond = (log["step"] == 0) & (log["action"] == 2)
    log.loc[beyond, "reward"] = 1 + 5.5 * 0.5 / beyond.sum() ** 0.5
    certificate, question = question_after(log, reward_std=0.5, reward_bounds=None)
    assert not certificate and question is None and "declare a reward_range" in certificate.reason
    assert question_after(log, reward_std=0.5, reward_bounds=None, reward_range=(0, 2))[0]


def test_an_undeclared_start_counts_the_states_not_yet_seen():
    _, question = question_after(random_log(DENSE, 500))
    initial = np.asarray(question.knowledge.structure.initial)
    assert initial[0] == 1 and (1 - initial[1:] < 0.005 ** (1 / 500)).all() and question.delta == pytest.approx(0.045)
    assert np.asarray(question_after(random_log(DENSE, 5), initial=1)[1].knowledge.structure.initial)[1] == 1


@pytest.mark.parametrize("starts", [[0, 1], [3, 97], [0, 10**6, 1], [500, 400, 100]])
def test_start_bounds_lie_beyond_the_binomial_tail(starts):
    bounds, episodes = start_bounds(np.array(starts, float), 0.01), sum(starts)
    tails = binom.cdf(starts, episodes, bounds)[bounds < 1]
    assert (tails < 0.01 / len(starts) / episodes**0.5).all() and (tails > 1e-14).all()


def test_terminal_states_are_learnt_and_unexplained_ends_block_a_certificate():
    log = random_log(system(0.5, terminated=np.arange(4) == 3), 200)
    certificate, question = question_after(log)
    assert "on entering one of [3]" in certificate.statement
    assert np.asarray(question.knowledge.structure.continuation).min((0, 1, 2)).tolist() == [1, 1, 1, 0]
    bare = log.drop(columns=["terminated", "truncated"])
    assert "no column said" in question_after(bare)[0].reason
    for declared in ({"terminal_states": [3]}, {"early_end": "terminated"}, {"early_end": "truncated"}):
        assert question_after(bare, **declared)[0]
    assert question_after(log.assign(terminated=False).drop(columns="truncated"))[0]
    timed_out = random_log(DENSE, 50).assign(terminated=lambda log: log["step"] == 2)
    assert question_after(timed_out)[1].knowledge.structure.continuation is None


def test_an_end_that_no_state_explains_is_learnt_like_a_transition(tmp_path):
    # Action 1 pays more, but half of the time it ends the episode, whatever the next state.
    cells = [(state, action, ends) for state in range(3) for action in range(3) for ends in (False, True)]
    state, action, ends = np.array(cells).T
    chance, labels = np.where(action == 1, 0.5, 1 - ends), {"state_labels": range(3), "action_labels": range(3)}
    mdp = bp.MDP.from_outcomes(
        state, action, (state + 1) % 3, chance, 0.6 + 0.2 * (action == 1), terminated=ends, horizon=3, **labels
    )
    study, generator = bp.Study(3, 3, 3, agent=PSRL), np.random.default_rng(0)
    for first, count in ((0, 2), (2, 30), (32, 1), (33, 600)):
        study.tell(play(mdp, generator.integers(3, size=(count, 3, 3)) * (first > 0), generator, first))
    assert bp.evaluate(mdp, study.recommend()) == pytest.approx(2.0) and study.ask().shape == (3, 3)
    ending = study.statistics.transition_counts[0, 0, 1]
    assert ending[-1] / ending.sum() == pytest.approx(0.5, abs=4 * 0.5 / ending.sum() ** 0.5)
    study.save(tmp_path / "study")
    assert contents(bp.Study.load(tmp_path / "study")) == contents(study)


def test_a_log_starts_a_study_with_its_own_model_until_that_is_contradicted(tmp_path):
    mdp = bp.MDP(DENSE.transitions, np.broadcast_to([0.0, 10, 0, 30], (3, 4, 3, 4)), reward_std=0)
    log = random_log(mdp, 500)
    study, chosen = bp.Study.from_log(log, agent=PSRL), bp.choose_model(read := bp.read_episodes(log))
    expected = chosen.posterior(read).knowledge
    jax.tree.map(np.testing.assert_allclose, study._state.knowledge.tally, expected.tally)
    np.testing.assert_allclose(study._state.knowledge.concentration, expected.concentration)
    assert study.episodes == 500 and study._state.assumptions.model.problem.reward_range == (0, 30)
    study.tell(random_log(mdp, 2, first=500))
    study.save(tmp_path / "study")
    assert contents(study) == contents(study := bp.Study.load(tmp_path / "study"))
    with pytest.warns(UserWarning, match="chosen anew"):
        study.tell(random_log(mdp, 2, first=502).assign(reward=7000.0))
    assert study.episodes == 504 and study._state.assumptions.model.problem.reward_range[1] >= 7000


def test_a_small_log_is_not_taken_to_show_every_reward():
    log = random_log(system(0.0, reward_std=0), 12)
    study = bp.Study.from_log(log, agent=PSRL, reward_std=0.5, stopping=Recording(), epsilon=0.1)
    assert "every reward so far is the same" in study.certificate().reason
    with pytest.warns(UserWarning, match="chosen anew"):
        study.tell(random_log(system(0.1, reward_std=0), 1, first=12))
    low, high = study._state.assumptions.model.problem.reward_range
    assert study.should_stop() and low < 0 and high > 1


def test_states_can_be_added_later():
    study = bp.Study(3, 3, 3, agent=PSRL)
    study.tell(random_log(DENSE, 9).replace({"state": {3: 2}, "next_state": {3: 2}}))
    study.declare(states=4)
    study.tell(random_log(DENSE, 9, first=9))
    assert study.statistics.visits.sum() == np.array(study._state.knowledge.tally.visits).sum() == 54
    with pytest.raises(ValueError, match="can only grow"):
        study.declare(states=[1, 0, 2, 3])


def test_a_loaded_study_goes_on_exactly(tmp_path):
    def go_on(study, first):
        generator = np.random.default_rng(first)
        for episode in range(first, first + 60):
            study.tell(play(DENSE, study.ask(), generator, episode))
        return study

    study = go_on(new_study(bp.agents.SharpPIPS(prior=bp.priors.paper(2, support=DENSE)), seed=3, delta=0.2), 0)
    study.ask(4)
    study.save(tmp_path / "study")
    loaded = bp.Study.load(tmp_path / "study")
    assert contents(go_on(loaded, 60)) == contents(go_on(study, 60)) and loaded.certifier.delta == 0.2
    with pytest.warns(UserWarning, match="agent was SharpPIPS and is now PSRL"):
        assert bp.Study.load(tmp_path / "study", agent=PSRL).episodes == 60
    with pytest.raises(ValueError, match="Study.load"):
        bp.load(tmp_path / "study")


def test_the_users_code_must_be_given_again(tmp_path):
    def mine(problem):
        bp.priors.paper(2)(problem)

    study = new_study(agent := replace(PSRL, prior=mine))
    study.tell(random_log(DENSE, 5))
    study.save(tmp_path / "study")
    with pytest.raises(ValueError, match="your own mine.*Pass agent="):
        bp.Study.load(tmp_path / "study")
    assert contents(bp.Study.load(tmp_path / "study", agent=agent)) == contents(study)


def test_a_study_of_format_1_still_loads():
    study = bp.Study.load(Path(__file__).parent / "reference" / "format_1_study.npz")
    assert study.states == ("a", "b", "c", 7) and study.episodes == 20 and study.certifier.epsilon == 0.25
    np.testing.assert_array_equal(study._state.knowledge.tally.counts, study.statistics.transition_counts)
    assert study.statistics.visits.sum() == 60 and study.ask().shape == (3, 4)


_KILLED = """
import os, sys, numpy as np, bayes_pips as bp
from tests.test_study import DENSE, new_study, play
study, generator = new_study(), np.random.default_rng(0)
while True:
    study.tell(play(DENSE, study.ask(), generator, study.episodes))
    study.save(sys.argv[1])
    os.write(1, b"%d\\n" % study.episodes)
"""


def test_a_killed_process_leaves_every_episode_that_it_saved(tmp_path):
    path, root = tmp_path / "study", Path(__file__).parent.parent
    with subprocess.Popen([sys.executable, "-c", _KILLED, path], stdout=subprocess.PIPE, cwd=root) as child:
        try:
            saved, process = int(child.stdout.readline()), psutil.Process(child.pid)
            # A suspended process leaves on the disk what a kill at that moment would.
            for pause in np.random.default_rng(0).uniform(0, 0.02, 25):
                time.sleep(pause)
                process.suspend()
                study = bp.Study.load(path)
                assert study.statistics.visits.sum() == 3 * study.episodes >= 3 * saved
                saved = study.episodes
                process.resume()
        finally:
            child.kill()
        reported = max([1, *map(int, child.stdout.read().split())])
    assert bp.Study.load(path).episodes in (reported, reported + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bp.Study(0, 2, 3), "states must be"),
        (lambda: bp.Study(["a", "a"], 2, 3), "distinct"),
        (lambda: bp.Study({"a", "b"}, 2, 3), "in order"),
        (lambda: bp.Study(10**6, 10, 100), "GB of memory"),
        (lambda: new_study(delta=1), "below 1"),
        (lambda: new_study(initial="home"), "not a state"),
        (lambda: new_study(reward_std=0), "reward_std must be"),
        (lambda: new_study(bp.agents.PSRL), "one agent"),
        (lambda: new_study().ask(0), "count must be"),
        (lambda: new_study().declare(horizon=4), "cannot be declared"),
        (lambda: bp.Study.load(__file__), "not a whole saved study"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_study_from_a_wide_log_keeps_each_stages_options():
    random = np.random.default_rng(0)
    trial = {"first": random.choice(["diet", "drug"], 60), "second": random.choice(["stay", "switch"], 60)}
    trial |= {"response": random.choice(["good", "poor"], 60), "outcome": random.normal(size=60)}
    columns = {"state": [None, "response"], "action": ["first", "second"], "reward": "outcome"}
    study = bp.Study.from_log(trial, columns=columns, agent=bp.agents.Uniform())
    asked = np.array(study.actions)[study.ask(30)]
    assert set(asked[:, 0].ravel()) == {"diet", "drug"} and set(asked[:, 1].ravel()) == {"stay", "switch"}
