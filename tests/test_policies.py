"""Policies in the user's terms, against arrays written by hand and against the raw rows of a log."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_pips as bp
from bayes_pips.io.policies import read_policy, spelled_out, state_index
from bayes_pips.io.text import export
from tests.test_log_layouts import CLINIC, READING, STATES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LOG = {"episode": [0, 0, 1, 1], "state": ["=a", "b", "b", "c"], "action": [-1, 1, -1, -1], "reward": [0] * 4}
SMALL = bp.read_episodes(LOG, available={"c": [-1]})
BINNED = bp.read_episodes(CLINIC, **READING)
TRIAL = {"dose": [1, 9, 9], "Stage": ["I & II", "III", "III"], "then": ["stay", "add", "stay"], "y": [0, 1, 0]}
WIDE = bp.read_episodes(
    TRIAL, columns={"state": [None, ("dose", "Stage")], "action": ["dose", "then"], "reward": "y"}, bins={"dose": [5]}
)
RULE = np.array([[0, 1], [1, 0], [1, 0]], float)


def table_of(statistics, policy):
    labels, (stage, state) = statistics.problem.labels, np.indices(policy.shape).reshape(2, -1)
    named = {"state": np.array(labels.states)[state], "action": np.array(labels.actions)[policy.ravel()]}
    return pd.DataFrame({"stage": stage, **named, "visits": 1})


@pytest.mark.parametrize(
    "policy",
    [
        [1, 0, 0],
        np.array([[1, 0, 0]] * 2),
        RULE,
        [RULE.tolist()] * 2,
        {"=a": 1, "b": "-1", "c": {-1: 1, 1: 0}},
        {(stage, state): action for stage in (0, 1) for state, action in (("=a", 1), ("b", -1), ("c", -1))},
        pd.Series({"=a": 1, "b": -1, "c": -1}),
        lambda stage, state: 1 if state == "=a" else {-1: 1.0},
        {"state": ["=a", "b", "c"], "action": [1, -1, -1]},
        pd.DataFrame([[1, 1], [-1, -1], [-1, -1]], ["=a", "b", "c"]).rename_axis(index="state", columns="stage"),
    ],
)
def test_every_form_gives_the_same_probabilities(policy):
    np.testing.assert_array_equal(read_policy(policy, SMALL), [RULE] * 2)


def test_a_policy_may_be_random_and_may_leave_states_open():
    assert read_policy(1, SMALL).tolist() == [[[0, 1], [0, 1], [0, 0]]] * 2
    table = pd.DataFrame({"Stage": 1, "State": "b", "Action": [-1, 1], "Probability": ["25%", "0.75"]})
    for policy in (table, table.rename(columns={"Stage": "t"}), {(1, "b"): {-1: 0.25, 1: 0.75}}):
        found = read_policy(policy, SMALL)
        assert found[1, 1].tolist() == [0.25, 0.75] and found.sum() == 1


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("wait", "neither a file nor one of -1, 1"),
        ({"d": 1}, "'d' is not among the states"),
        ({"b": 0}, "At state 'b', the policy's 0 is not among the actions"),
        ({(2, "b"): 1}, "no stage 2"),
        ({"c": 1}, "unavailable action at stage 0, state 'c'"),
        (lambda stage, state: 1, "unavailable action at stage 1, state 'c'"),
        ({"b": {1: 0.5, -1: 0.4}}, "sum to 0.9"),
        ({"b": {1: 1.5, -1: -0.5}}, "0 or more"),
        ({"b": {1: 0.5, "1": 0.5}}, "one number"),
        ({"b": 1, (0, "b"): 1}, "both with a stage and without"),
        ({"=a": 1, "'=a": 1}, "two entries"),
        ({"state": ["b", "b"], "action": [1, -1]}, "row 2.*needs a probability column"),
        ({"state": ["b", "d"], "action": [1, -1]}, "row 2.*not among the states"),
        ({}, "no action in any state"),
        ([0, 2, 0], "indices from 0 to 1"),
        (RULE.astype(int), "as floats"),
        (RULE * np.nan, "sum to nan"),
        (["b", "b", "b"], "labels in a mapping"),
    ],
)
def test_faulty_policies_are_refused(policy, message):
    with pytest.raises(ValueError, match=message):
        read_policy(policy, SMALL)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "parquet"])
def test_an_export_reads_back(suffix, tmp_path):
    cases = (SMALL, [[1, 0, 0], [0, 1, 0]]), (BINNED, np.arange(24).reshape(3, 8) % 3 % 2)
    for statistics, policy in (*cases, (WIDE, WIDE.problem.available.argmax(-1))):
        export(spelled_out(table_of(statistics, np.array(policy)), statistics), path := tmp_path / f"policy.{suffix}")
        np.testing.assert_array_equal(read_policy(str(path), statistics), np.eye(statistics.problem.actions)[policy])
    if suffix == "json":
        assert json.loads(path.read_text(), parse_constant=pytest.fail)[0]["dose_from"] is None


def test_a_spelled_out_table_applies_to_raw_rows():
    table = spelled_out(table_of(BINNED, np.zeros((3, 8), int)), BINNED)
    assert list(table)[4:] == ["month", "age", "age_from", "age_below", "severity", "dose_from", "dose_below"]
    low, high = table.age_from.fillna(-np.inf), table.age_below.fillna(np.inf)
    for row in CLINIC[:30].itertuples():
        applies = (table.month == row.month) & (table.severity == row.severity) & (low <= row.age) & (row.age < high)
        assert table[applies][["stage", "state"]].to_numpy().tolist() == [
            [row.month // 3, STATES[BINNED.steps.state[row.Index]]]
        ]
        for state in ((row.age, row.severity), CLINIC.loc[row.Index], {"Severity": row.severity, "age": str(row.age)}):
            assert state_index(BINNED, state) == BINNED.steps.state[row.Index]
    own = read_policy(pd.DataFrame({"month": [6], "age": [50], "severity": ["mild"], "dose": [7.5]}), BINNED)
    assert np.argwhere(own).tolist() == [[2, 4, 1]]
    for state, message in (((50, "well"), "read as '40 to <100 & well'"), (50, "made of .'age', 'severity'")):
        with pytest.raises(ValueError, match=message):
            state_index(BINNED, state)
    plain = table_of(SMALL, np.zeros((2, 3), int))
    assert spelled_out(plain, SMALL) is plain
    assert spelled_out(plain, bp.Statistics.from_counts(np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1)))) is plain


def test_a_wide_log_has_columns_and_rules_for_each_stage():
    table = pd.DataFrame({"stage": [0, 1], "state": ["(start)", "<5 & I & II"], "action": ["5+", "stay"]})
    assert spelled_out(table, WIDE).iloc[:, 3:].to_dict("records") == [
        {"dose": None, "dose_from": 5, "dose_below": None, "logged_Stage": None},
        {"dose": "<5", "dose_from": None, "dose_below": 5, "logged_Stage": "I & II"},
    ]
    labels, expected = WIDE.problem.labels, np.zeros(WIDE.visits.shape)
    expected[0, labels.states.index("(start)"), labels.actions.index("5+")] = 1
    expected[1, state_index(WIDE, {"dose": 2, "Stage": "I & II"}), labels.actions.index("stay")] = 1
    for policy in (
        table,
        table.drop(columns="stage"),
        {"(start)": 7, (0.5, "I & II"): "stay"},
        lambda stage, state: "5+" if stage == 0 else {"I & II": "stay"}.get(state.split(" & ", 1)[1]),
    ):
        np.testing.assert_array_equal(read_policy(policy, WIDE), expected)
