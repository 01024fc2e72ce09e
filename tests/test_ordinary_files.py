"""Files with wildcards, markers, resets and odd labels give the clean file's result, or a message with the remedy."""

import io
import zipfile

import gymnasium
import numpy as np
import pandas as pd
import pytest

import bayes_pips as bp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_same(found, clean):
    assert vars(found.problem.labels) == vars(clean.problem.labels)
    for name in ("transition_counts", "visits", "reward_means"):
        np.testing.assert_allclose(getattr(found, name), getattr(clean, name))
    for name in ("initial", "available", "continuation"):
        np.testing.assert_array_equal(getattr(found.problem, name), getattr(clean.problem, name))


@pytest.fixture
def saved(tmp_path):
    def saved(frame, suffix=".csv", **options):
        path = tmp_path / f"table{suffix}"
        frame.to_parquet(path) if suffix == ".parquet" else frame.to_csv(path, index=False, **options)
        return path

    return saved


def visits_to(states):
    return pd.DataFrame({"step": 0, "state": states, "action": 0, "reward": 1.0, "next_state": states})


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    "states",
    [
        [2**63 + 1, 2**63 + 2, 5],
        [2**53, 2**53 + 1],
        ["12E4", "120000", "AB12"],
        ["1E2", "10E1", "100"],
        ["1.1", "1.10", "2"],
        ["1.0", "1.00"],
        ["0.10000000000000001", "0.10000000000000002"],
    ],
)
def test_distinct_labels_stay_distinct(states, suffix, saved):
    path = saved(visits_to(states), suffix)
    problem = bp.read_episodes(path).problem
    assert problem.states == len(set(problem.coords["state"].tolist())) == len(states)
    rows = visits_to(states).drop(columns="step").assign(probability=1)
    assert bp.read_mdp(saved(rows), horizon=1, initial=np.full(len(states), 1 / len(states))).states == len(states)


def test_one_number_in_a_programs_two_spellings_is_one_label(saved):
    log = visits_to(["100000", "2"]).assign(next_state=["2.0", "1e+05"])
    assert bp.read_episodes(saved(log)).problem.labels.states == (2, 100_000)


def machine(*rows, **options):
    own = [("ok", "wait", "ok", 0.7, 1), ("ok", "wait", "bad", 0.3, 1), ("bad", "wait", "bad", 1, 0)]
    table = pd.DataFrame([*own, *rows], columns=["state", "action", "next_state", "probability", "reward"])
    return bp.read_mdp(table, horizon=4, initial="ok", **options)


RESETS = [("ok", "fix", "ok", 1, -1), ("bad", "fix", "ok", 1, -1)]


@pytest.mark.parametrize(
    ("short", "options", "full"),
    [
        ([("*", "fix", "ok", 1, -1)], {}, RESETS),
        ([("any", "fix", "ok", 1, -1)], {"wildcard": "any"}, RESETS),
        ([("*", "fix", "ok", 1, -1), ("ok", "fix", "bad", 1, 3)], {}, [("ok", "fix", "bad", 1, 3), RESETS[1]]),
        ([("*", "idle", "*", 1, 2)], {"wildcard": "*"}, [("ok", "idle", "ok", 1, 2), ("bad", "idle", "bad", 1, 2)]),
        ([RESETS[0], ("bad", "*", "ok", 1, -1)], {"wildcard": "*"}, RESETS),
    ],
)
def test_a_wildcard_stands_for_the_rows_written_out(short, options, full):
    found, clean = machine(*short, **options), machine(*full)
    assert vars(found.labels) == vars(clean.labels)
    for name in ("transitions", "rewards", "available"):
        np.testing.assert_array_equal(getattr(found, name), getattr(clean, name))


@pytest.mark.parametrize("row", [("All", "fix", "ok", 1, -1), ("*", "idle", "*", 1, 0), ("bad", "*", "ok", 1, -1)])
def test_what_may_be_a_wildcard_is_refused_with_the_keyword(row):
    with pytest.raises(ValueError, match="Pass wildcard=.*wildcard=''"):
        machine(row)
    labels = machine(row, wildcard="").labels
    assert row[0] in labels.states and row[1] in labels.actions


def test_a_star_that_rows_lead_to_is_a_state():
    assert machine(("*", "fix", "ok", 1, 0), ("ok", "fix", "*", 1, 0)).states == 3


def trial():
    generator = np.random.default_rng(0)
    responded = generator.integers(2, size=200)
    second = np.where(responded, None, generator.choice(["C", "D"], 200))
    return pd.DataFrame(
        {"first": generator.choice(["A", "B"], 200), "responded": responded, "second": second, "y": 1.0}
    )


WIDE = {"columns": {"state": [None, "responded"], "action": ["first", "second"], "reward": "y"}}


@pytest.mark.parametrize("marker", ["NA", "NaN", "#N/A", "NULL", "."])
def test_a_marker_for_no_second_treatment_reads_like_a_blank(marker, saved):
    clean, path = bp.read_episodes(trial(), **WIDE), saved(trial(), na_rep=marker)
    with pytest.warns(UserWarning, match="is taken as missing"):
        assert_same(bp.read_episodes(path, **WIDE), clean)
    assert_same(bp.read_episodes(path, missing=[marker], **WIDE), clean)
    assert marker in bp.read_episodes(path, missing=[], **WIDE).problem.labels.actions


def test_none_is_a_treatment_only_where_others_were_given_too(saved):
    path = saved(trial(), na_rep="none")
    with pytest.raises(ValueError, match=r"missing=\['none'\]"):
        bp.read_episodes(path, **WIDE)
    assert "none" in bp.read_episodes(saved(trial().assign(responded=0), na_rep="none"), **WIDE).problem.labels.actions


def test_markers_in_a_long_logs_closing_rows(saved):
    rows = [(0, "a", "go", 1.0), (1, "b", "go", 2.0), (2, "c", None, None)]
    log = pd.DataFrame([(episode, *row) for episode in range(9) for row in rows])
    log.columns = ["episode", "step", "state", "action", "reward"]
    assert_same(bp.read_episodes(saved(log, na_rep="NA")), bp.read_episodes(log))
    with pytest.raises(ValueError, match=r"last steps. Pass missing=\['NA'\]"):
        bp.read_episodes(saved(log.fillna({"reward": 0}), na_rep="NA"))


def vector_log(environments):
    """What a loop over a vector environment logs, with each row's episode and step, and whether it is a reset."""
    lake = {"is_slippery": False, "desc": ["SF", "HG"], "max_episode_steps": 4}
    env = gymnasium.make_vec("FrozenLake-v1", environments, "sync", **lake)
    generator, state, rows = np.random.default_rng(0), env.reset(seed=0)[0], []
    episode, step, reset = np.arange(environments), np.zeros(environments, int), np.zeros(environments, bool)
    for _ in range(300):
        following, reward, terminated, truncated, _ = env.step(action := generator.integers(4, size=environments))
        rows += zip(episode, step, state, action, reward, following, terminated, truncated, reset, strict=True)
        state, reset = following, terminated | truncated
        episode, step = episode + environments * reset, (step + 1) * ~reset
    names = ["episode", "step", "state", "action", "reward", "next_state", "terminated", "truncated", "reset"]
    log = pd.DataFrame(rows, columns=names)
    clean = log[~log["reset"]].assign(step=lambda log: log.groupby("episode").cumcount())
    return log.drop(columns="reset"), clean.drop(columns="reset")


@pytest.mark.parametrize("environments", [1, 3])
@pytest.mark.parametrize("without", [[], ["step"], ["episode"], ["episode", "step"]], ids=" ".join)
def test_a_vector_environments_resets_are_left_out(environments, without):
    log, clean = (each.drop(columns=without) for each in vector_log(environments))
    options = {"horizon": 4, "initial": 0}
    found = bp.read_episodes(log, **options)
    assert_same(found, bp.read_episodes(clean, **options))
    assert f"{len(log) - len(clean)} rows, in which a vector" in " ".join(found.notes)


def test_shuffled_resets_are_refused():
    log = vector_log(1)[0].drop(columns=["episode", "step"]).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="vector environment's reset.*autoreset=False"):
        bp.read_episodes(log, horizon=4)


def test_episodes_that_begin_where_the_last_ended_are_not_taken_for_resets():
    def read(states, **options):
        steps = np.arange(len(states) - 1)
        log = {"episode": steps // 3, "step": steps % 3, "state": states[:-1], "next_state": states[1:]}
        return bp.read_episodes(
            pd.DataFrame(log).assign(action=0, reward=steps % 3, truncated=steps % 3 == 2), **options
        )

    assert read([0, 1, 2] * 20 + [0]).visits.sum() == 60
    wandering = np.random.default_rng(0).integers(3, size=61)
    with pytest.raises(ValueError, match="autoreset=True.*autoreset=False"):
        read(wandering)
    assert read(wandering, autoreset=False).visits.sum() == 60


def test_measurements_are_not_taken_for_states(saved):
    weights = np.random.default_rng(0).normal(70, 10, 100)
    for log in (
        visits_to(weights),
        visits_to([0] * 100).assign(action=weights),
        saved(visits_to(weights.round(2)), sep=";", decimal=","),
    ):
        with pytest.raises(ValueError, match="If they are measurements, put them into bins"):
            bp.read_episodes(log)
    with pytest.warns(UserWarning, match="If they are measurements"):
        bp.read_episodes(visits_to((1000 * weights).astype(int)))
    assert bp.read_episodes(visits_to(weights), states=list(weights)).problem.states == 100
    assert bp.read_episodes(visits_to(np.tile(weights, 3))).problem.states == 100


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>" * 100)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.xlsx", workbook()),
        ("log.csv", workbook()),
        ("log.h5", b"\x89HDF\r\n\x1a\n\x00\x00\x00\x00\x00\x08\x08\x00\x04\x00\x10"),
        ("log.pkl", b"\x80\x05\x95\x02\x01\x00\x00\x8c\x11pandas.core.frame"),
        ("log.json", b'[{"state": 0, "action": 0, "reward": 1}]'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_not_blamed_on_the_encoding(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    for read in (bp.read_episodes, bp.read_mdp):
        with pytest.raises(ValueError, match="CSV or Parquet") as caught:
            read(tmp_path / name, horizon=2)
        assert "encoding" not in str(caught.value)
