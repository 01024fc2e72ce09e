"""Logs as users save them, against counts made by a plain loop."""

import gzip
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bayes_pips as bp
from bayes_pips.io.steps import read_steps
from benchmarks.logs import simulate_log, with_random_actions

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HEADER = ["episode", "step", "state", "action", "reward", "next_state", "terminated", "truncated"]
_BASE = bp.environments.random(4, 2, 3)
MDP = bp.MDP(_BASE.transitions, _BASE.rewards, terminated=[False, False, False, True], initial=[0.7, 0.3, 0, 0])
LOG = simulate_log(MDP, with_random_actions(MDP, 1.0), 60, 0)


def table(*rows, header=HEADER):
    return pd.DataFrame(rows, columns=header[: len(rows[0])])


def assert_is_the_log(statistics):
    counts, sums, squares = np.zeros((3, 4, 2, 4)), *np.zeros((2, 3, 4, 2))
    for row in LOG.itertuples():
        counts[row.step, row.state, row.action, row.next_state] += 1
        sums[row.step, row.state, row.action] += row.reward
        squares[row.step, row.state, row.action] += row.reward**2
    np.testing.assert_array_equal(statistics.transition_counts, counts)
    np.testing.assert_allclose(statistics.reward_means * statistics.visits, sums, atol=1e-9)
    np.testing.assert_allclose(statistics.reward_squares, squares, atol=1e-9)
    np.testing.assert_allclose(statistics.problem.initial, counts[0].sum((1, 2)) / 60)
    assert (statistics.problem.continuation == [1, 1, 1, 0]).all() and statistics.episodes == 60
    assert_steps_add_up(statistics)


def assert_steps_add_up(statistics):
    keys = ["stage", "state", "action", "next_state", "terminated"][statistics.stationary :]
    steps, sums = (pd.DataFrame(part._asdict()) for part in (statistics.steps, statistics.transitions))
    one, other = (part.assign(reward=part.reward * part["count"]).groupby(keys).sum() for part in (steps, sums))
    assert one.index.tolist() == other.index.tolist()
    np.testing.assert_allclose(one[["count", "reward"]], other[["count", "reward"]], atol=1e-9)
    assert steps.episode[0] == 0 and steps.episode.diff()[1:].isin([0, 1]).all()


FRAMES = {
    "plain": LOG,
    "shuffled": LOG.sample(frac=1, random_state=0),
    "from_one": LOG.assign(step=LOG.step + 1, state=LOG.state + 1, next_state=LOG.next_state + 1),
    "indexed": LOG.set_index(["episode", "step"]),
    "short_names": LOG.set_axis(["ep", "t", "s", "a", "r", "sp", "terminal", "timeout"], axis=1),
    "other_case": LOG.rename(columns={"state": "State", "next_state": "NextState", "reward": " REWARD"}),
    "done": LOG.drop(columns=HEADER[6:]).assign(done=LOG.terminated | LOG.truncated).rename(columns={"state": "obs"}),
    "all_three_flags": LOG.assign(done=LOG.terminated | LOG.truncated),
    "no_step": LOG.drop(columns="step"),
    "no_step_interleaved": LOG.sort_values("step", kind="stable").drop(columns="step"),
    "no_episode": LOG.drop(columns="episode"),
    "no_episode_shuffled": LOG.sample(frac=1, random_state=0).drop(columns="episode"),
    "next_state_only_at_the_end": LOG.assign(next_state=LOG.next_state.where(LOG.terminated | LOG.truncated)),
    "nullable": LOG.convert_dtypes(),
    "arrow_backed": LOG.convert_dtypes(dtype_backend="pyarrow"),
    "objects": LOG.astype(object),
    "categories": LOG.astype({"state": "category", "episode": "category"}),
    "text": LOG.astype(str),
    "floats": LOG.astype(float),
    "dict": LOG.to_dict("list"),
    "records": LOG.to_dict("records"),
    "arrow": pa.table(LOG),
}


@pytest.mark.parametrize("name", FRAMES)
def test_every_layout_gives_the_same_statistics(name):
    assert_is_the_log(bp.read_episodes(FRAMES[name]))


GAPPED = FRAMES["next_state_only_at_the_end"]
FILES = {
    "log.csv": lambda path: LOG.to_csv(path),
    "log.parquet": lambda path: LOG.set_index("episode").to_parquet(path),
    "no_suffix": lambda path: LOG.to_parquet(path),
    "log.csv.gz": lambda path: path.write_bytes(gzip.compress(LOG.to_csv(index=False).encode())),
    "log.tsv": lambda path: LOG.to_csv(path, sep="\t", index=False, lineterminator="\r\n", quoting=1),
    "german.csv": lambda path: GAPPED.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig"),
    "titled.csv": lambda path: path.write_text("Trial, May\n\n" + LOG.to_csv(index=False).replace("\n", "\n\n,,,\n")),
    "spaced.csv": lambda path: path.write_text(LOG.to_csv(index=False, quoting=2).replace(",", ", ").upper()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_statistics(name, tmp_path):
    FILES[name](tmp_path / name)
    assert_is_the_log(bp.read_episodes(tmp_path / name))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_labels_are_kept(suffix, tmp_path):
    states = np.array(["007", "=1+1", "NA", "null"])
    log = LOG.assign(state=states[LOG.state], next_state=states[LOG.next_state], action=2 * LOG.action - 1)
    getattr(log, f"to_{suffix}")(tmp_path / f"log.{suffix}", index=False)
    statistics = bp.read_episodes(tmp_path / f"log.{suffix}")
    assert statistics.problem.labels.states == tuple(states) and statistics.problem.labels.actions == (-1, 1)
    assert_is_the_log(statistics)


def test_codes_that_are_equal_as_numbers_stay_apart():
    assert bp.read_episodes(table((0, 0, "250.1", 0, 1, "250.10"))).problem.labels.states == ("250.1", "250.10")


def test_labels_that_look_alike_are_named():
    with pytest.warns(UserWarning, match="states 'Mild' and 'mild' are kept apart"):
        bp.read_episodes(table((0, 0, "mild", 0, 1, "Mild")))


def test_a_placeholder_for_a_missing_next_state_is_no_state(tmp_path):
    LOG.assign(next_state=LOG.next_state.mask(LOG.step == 2)).to_csv(tmp_path / "log.csv", na_rep="NA")
    with pytest.warns(UserWarning, match="'NA' is taken as missing"):
        statistics = bp.read_episodes(tmp_path / "log.csv")
    assert "NA" not in statistics.problem.labels.states and statistics.visits.sum() == len(LOG)


def test_given_labels_set_the_order_and_refuse_strangers():
    statistics = bp.read_episodes(LOG, states=6, actions=[1, 0, "rest"], initial=5)
    assert statistics.visits.shape == (3, 6, 3) and statistics.problem.initial[5] == 1
    assert statistics.visits[..., 0].sum() == LOG.action.sum()
    with pytest.raises(ValueError, match=f"row {LOG.action.argmax() + 1}, column 'action' holds '1'.*one of 0"):
        bp.read_episodes(LOG, actions=1)


def test_next_state_comes_from_the_same_episode_only():
    log = table((0, 0, "a", 0, 1.0), (0, 1, "b", 0, 2.0), (1, 0, "c", 0, 3.0), (1, 1, "a", 0, 4.0))
    statistics = bp.read_episodes(log[::-1])
    assert np.argwhere(statistics.transition_counts).tolist() == [[0, 0, 0, 1], [0, 2, 0, 0]]
    assert statistics.reward_means[1, :, 0].tolist() == [4, 2, 0] and statistics.problem.continuation is None


def test_an_end_without_a_next_state_gets_a_state_of_its_own():
    statistics = bp.read_episodes(LOG.drop(columns="next_state"))
    assert statistics.problem.labels.states == (0, 1, 2, "(end)")
    np.testing.assert_array_equal(statistics.transition_counts[:2], bp.read_episodes(LOG).transition_counts[:2])
    assert statistics.visits.sum() == len(LOG)
    assert_steps_add_up(statistics)


def test_a_last_row_may_hold_only_the_final_state():
    ends = LOG[LOG.terminated | LOG.truncated]
    closing = ends.assign(step=ends.step + 1, state=ends.next_state, action=np.nan, reward=np.nan)
    log = pd.concat([closing, LOG.assign(terminated=False, truncated=False)]).drop(columns="next_state")
    assert_is_the_log(bp.read_episodes(log))


def test_a_missing_row_is_not_bridged():
    steps = read_steps(table((0, 0, "a", 0, 0), (0, 2, "c", 0, 0), (1, 0, "a", 0, 0), (1, 1, "b", 0, 0)))
    assert steps.next_state.tolist() == [-1, -1, 1, -1]


def test_truncation_ends_nothing():
    statistics = bp.read_episodes(table((0, 0, 0, 0, 1.0, 1, False, True)), horizon=3)
    assert statistics.transition_counts.sum() == statistics.transition_counts[0, 0, 0, 1] == 1
    assert statistics.problem.continuation is None


def test_termination_may_belong_to_the_transition():
    log = table((0, 0, 0, 0, 1, 1, True, True), (1, 0, 0, 1, 0, 1, False, False), (1, 1, 1, 0, 5, 1, False, False))
    assert bp.read_episodes(log).problem.continuation[0, 0, :, 1].tolist() == [0, 1]


def test_without_flags_the_guess_is_said_and_can_be_overruled():
    log = LOG.drop(columns=HEADER[6:])
    with pytest.warns(UserWarning, match="taken to have ended"):
        assert (bp.read_episodes(log).problem.continuation == [1, 1, 1, 0]).all()
    assert bp.read_episodes(log, early_end="truncated").problem.continuation is None
    cut = table((0, 0, 0, 0, 1, 1), (1, 0, 0, 0, 1, 1), (1, 1, 1, 0, 1, 1))
    with pytest.warns(UserWarning, match="cut short"):
        assert bp.read_episodes(cut).problem.continuation is None
    assert bp.read_episodes(cut, early_end="terminated").problem.continuation[0, 0, 0, 1] == 0.5


def test_rows_without_episodes_make_a_stationary_model():
    loose, whole = LOG.drop(columns=HEADER[:2]).sample(frac=1, random_state=1), bp.read_episodes(LOG)
    with pytest.raises(ValueError, match="Pass horizon="):
        bp.read_episodes(loose)
    statistics = bp.read_episodes(loose, horizon=7)
    assert statistics.stationary and statistics.problem.horizon == 7
    np.testing.assert_array_equal(statistics.transition_counts.sum(0), whole.transition_counts.sum(0))
    np.testing.assert_allclose(statistics.problem.initial, whole.problem.initial)
    with pytest.warns(UserWarning, match="does not show where episodes start"):
        bp.read_episodes(loose.drop(columns="truncated"), horizon=7)
    with pytest.raises(ValueError, match="shared_stages"):
        bp.posterior(statistics, bp.priors.paper())


def changed(row, **cells):
    log = table(*[(episode, step, step, 0, 0.5, step + 1, False, False) for episode in "xy" for step in range(3)])
    log = log.astype(object)
    log.loc[row, list(cells)] = list(cells.values())
    return log


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (changed(4, step=0), "row 6, column 'step' holds '0'. Row 5 has the same episode, 'y'"),
        (changed(1, reward=None), "row 3, column 'reward' is empty"),
        (changed(1, reward="n/a"), "row 3, column 'reward' holds 'n/a'"),
        (changed(1, reward=np.inf), "row 3, column 'reward' holds 'inf'"),
        (changed(3, next_state=2), "row 5, column 'next_state' holds '2'.*in row 6, is in state '1'"),
        (changed(3, next_state=2)[::-1], "row 4, column 'next_state' holds '2'.*in row 3"),
        (changed(0, terminated=True), "row 2, column 'terminated'.*goes on in row 3"),
        (changed(2, truncated="maybe"), "row 4, column 'truncated'.*true or false"),
        (changed(2, action=None), "row 4, column 'action' is empty"),
        (changed(2, episode=None), "row 4, column 'episode' is empty"),
        (changed(2, step=9), "row 4, column 'step' holds '9'.*without gaps"),
        (changed(2, step=1.5), "row 4, column 'step'.*whole number"),
        (changed(0).assign(step=range(6)), "row 5, column 'step' holds '3'.*lack a first step"),
        (changed(0).drop(columns="step")[::-1], "must be in order"),
        (changed(0).drop(columns="reward"), "no column for reward"),
        (changed(0).assign(obs=0), "could each be state"),
        (changed(0).drop(columns=["episode", "next_state"])[::-1], "no next_state column"),
        (changed(0)[:0], "no rows"),
    ],
)
def test_faults_are_refused_by_row(log, message, tmp_path):
    log.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=message):
        bp.read_episodes(tmp_path / "log.csv")


def test_a_short_horizon_drops_nothing_and_other_columns_are_named():
    with pytest.raises(ValueError, match="row 3, column 'step' holds '2'.*horizon is 2"):
        bp.read_episodes(changed(0), horizon=2)
    with pytest.warns(UserWarning, match="not used: 'discount'"):
        bp.read_episodes(LOG.assign(discount=0.9))
    assert_is_the_log(
        bp.read_episodes(LOG.rename(columns={"reward": "y"}).assign(x=1), columns={"reward": "y"}, ignore="x")
    )


def test_a_large_problem_is_read_without_dense_counts():
    states = np.arange(40_000)
    log = {"state": states, "action": states % 5, "reward": 0 * states, "step": 0 * states}
    with pytest.warns(UserWarning, match="in one episode alone"):
        statistics = bp.read_episodes(log, horizon=1)
    assert statistics.visits.sum() == 40_000 and "transition_counts" not in vars(statistics)


TRIAL = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "first": ["A", "B", "A"],
        "response": ["poor", "poor", "good"],
        "second": ["add", "switch", None],
        "outcome": [1.5, 2.5, 4.0],
    }
)
WIDE = {"episode": "id", "state": [None, ("first", "response")], "action": ["first", "second"], "reward": "outcome"}


def test_a_wide_log_is_the_long_one(tmp_path):
    TRIAL.to_csv(tmp_path / "trial.csv", index=False, sep=";", decimal=",")
    long = table(
        (1, 0, "(start)", "A", 0, "A & poor"),
        (1, 1, "A & poor", "add", 1.5, None),
        (2, 0, "(start)", "B", 0, "B & poor"),
        (2, 1, "B & poor", "switch", 2.5, None),
        (3, 0, "(start)", "A", 4.0, "A & good"),
    )
    expected = bp.read_episodes(long, early_end="terminated")
    for source in (TRIAL, tmp_path / "trial.csv"):
        statistics = bp.read_episodes(source, columns=WIDE)
        assert statistics.problem.labels.states == expected.problem.labels.states
        np.testing.assert_equal(statistics.transitions, expected.transitions)
        assert statistics.problem.available[:, 0].tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("trial", "mapping", "message"),
    [
        (TRIAL, {"reward": [None, "outcome"]}, "row 3, column 'outcome'.*no action"),
        (TRIAL.assign(outcome=[1, None, 1]), {}, "row 2, column 'outcome' is empty"),
        (TRIAL.assign(response=[None, "poor", None]), {}, "row 1, column 'response' is empty"),
        (TRIAL.assign(id=[1, 2, 1]), {}, "row 3, column 'id'.*earlier row"),
        (TRIAL, {"state": ["response"]}, "state must list 2 columns"),
        (TRIAL, {"action": ["first", "third"]}, "third"),
    ],
)
def test_faults_in_a_wide_log_are_refused(trial, mapping, message):
    with pytest.raises(ValueError, match=message):
        bp.read_episodes(trial, columns=WIDE | mapping)


@pytest.mark.parametrize("seed", range(8))
def test_random_logs_survive_shuffling_and_saving(seed, tmp_path):
    generator = np.random.default_rng(seed)
    mdp = bp.environments.random(*generator.integers(1, 6, 3).tolist(), seed)
    log = simulate_log(mdp, with_random_actions(mdp, 0.5), int(generator.integers(1, 40)), seed)
    log.sample(frac=1, random_state=seed).to_csv(tmp_path / "log.csv", sep=";", decimal=",")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        one, other = (
            bp.read_episodes(source, states=mdp.states, actions=mdp.actions) for source in (log, tmp_path / "log.csv")
        )
    for part, same in zip(one.transitions, other.transitions, strict=True):
        np.testing.assert_allclose(part, same, atol=1e-12)
    assert one.visits.sum() == len(log) and (one.visits * one.reward_means).sum() == pytest.approx(log.reward.sum())
