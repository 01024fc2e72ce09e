"""MDPs from tables and .npz files."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import bayes_pips as bp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADER = "state,action,next_state,probability,reward"
ROWS = ["0,0,0,1,5", "0,1,0,0.75,0", "0,1,1,0.25,-0.5", "1,0,0,1,0", "1,1,1,0.5,1000", "1,1,0,0.5,0"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
# At H = 2, action 1 earns −0.125, and then 5 or 500.
VALUE = -0.125 + 0.75 * 5 + 0.25 * 500


@pytest.fixture
def read(tmp_path):
    def read(*lines, **keywords):
        path = tmp_path / "mdp.csv"
        path.write_bytes("\n".join(lines).encode(keywords.get("encoding", "utf-8")))
        return bp.read_mdp(path, **{"horizon": 2, **keywords})

    return read


def value(mdp):
    return bp.solve(mdp).value


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
        CLEAN.replace("1000", '"1,000"').replace("-", "−"),
        CLEAN.replace("0.75", "75%").replace("0.25", "1/4"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        'Rewards by state, action and day\n"A title\nof two lines"\n\n' + CLEAN,
        CLEAN.replace(HEADER, '"idstatefrom","idaction","idstateto","probability","reward"'),
        CLEAN.replace(HEADER, "State,ACTION,Next State,Prob.,Reward"),
        CLEAN.replace(HEADER, "# s,a,s',p,r"),
        CLEAN.replace("1,0,0,1,0", "1.0,+0,0.000e+00,1,0"),
        "\n".join([HEADER, *ROWS[::-1]]),
        "\n".join([f",{HEADER}", *(f"{index},{row}" for index, row in enumerate(ROWS))]),
        "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    ],
)
def test_other_ways_to_save_a_table_give_the_same_mdp(read, text):
    mdp, clean = read(text), read(CLEAN)
    assert value(mdp) == VALUE
    assert (mdp.labels.states, mdp.labels.actions) == ((0, 1), (0, 1))
    np.testing.assert_equal(tuple(mdp.outcomes.listed()), tuple(clean.outcomes.listed()))


def test_a_data_frame_is_a_table():
    frame = pd.DataFrame([map(float, row.split(",")) for row in ROWS], columns=HEADER.split(","))
    assert value(bp.read_mdp(frame, horizon=2)) == VALUE
    frame.loc[2, "next_state"] = np.nan
    with pytest.raises(ValueError, match="row 3, column 'next_state' is empty"):
        bp.read_mdp(frame, horizon=2)


def test_another_encoding_must_be_named(read, tmp_path):
    assert read(HEADER, "0,réparer,0,1,1", encoding="cp1252").labels.actions == ("réparer",)
    with pytest.raises(ValueError, match="encoding="):
        bp.read_mdp(tmp_path / "mdp.csv", horizon=2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        ("\n".join(ROWS), "no column for state"),
        (CLEAN.replace("reward", "profit"), "columns={'reward'"),
        (CLEAN.replace("reward", "reward,r"), "'reward', 'r' could each be reward"),
        ("\n".join([ROWS[0], HEADER, *ROWS[1:]]), "Row 1 looks like data"),
        (CLEAN + CLEAN, "row 8, column 'probability'"),
        ("Title\n\n" + CLEAN.replace(",1000", ","), "row 8, column 'reward' is empty"),
        (CLEAN.replace(",1000", ""), "row 6, column 'reward' is empty"),
        (CLEAN.replace("1000", "lots"), "row 6, column 'reward' holds 'lots'"),
        (CLEAN.replace("1000", "1,000"), "row 6, a column without a name"),
        (CLEAN.replace("1000", "1,000,000"), "line 6"),
        (CLEAN.replace(",5", ",5,000,000"), "line 2"),
        (CLEAN.replace("1000", '"2,5"'), "row 6.*decimal mark"),
        (CLEAN.replace("1,0,0,1,0", "1,,0,1,0"), "row 5, column 'action' is empty"),
        (CLEAN.replace("0.75", "1.55"), "state 0, action 1.*sum to 1.8"),
        (CLEAN.replace("0.75", "1.25").replace("0.25", "-0.25"), "state 0, action 1.*negative"),
        (CLEAN.replace("0.75", "NaN"), "state 0, action 1.*NaN"),
        (CLEAN.replace("1000", "inf"), "state 1, action 1.*infinite"),
    ],
)
def test_faults_are_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


@pytest.mark.parametrize(("mark", "expected"), [(".", 1.25), (",", 1250)])
def test_a_number_that_reads_two_ways_needs_the_decimal_mark(read, mark, expected):
    lines = (HEADER.replace(",", ";"), "0;0;0;1;1.250")
    with pytest.raises(ValueError, match="row 2.*decimal="):
        read(*lines)
    assert value(read(*lines, horizon=1, decimal=mark)) == expected


def test_columns_maps_other_names_and_overrides_known_ones(read):
    assert value(read(CLEAN.replace("reward", "Pay off"), columns={"reward": "pay off"})) == VALUE
    assert value(read("s,a,sp,t,r", *ROWS, columns={"probability": "t"})) == VALUE
    with pytest.raises(ValueError, match="keys of columns"):
        read(CLEAN, columns={"payoff": "reward"})
    with pytest.raises(ValueError, match="no column for stage"):
        read(CLEAN, columns={"stage": "day"})


def test_an_unused_column_is_announced(read):
    lines = (HEADER + ",discount", "0,0,0,1,1,0.9")
    with pytest.warns(UserWarning, match="'discount'"):
        read(*lines)
    assert value(read(*lines, ignore=["discount"])) == 2


def test_a_transition_listed_with_two_rewards_counts_both(read):
    mdp = read(HEADER, "0,0,0,0.25,8", "0,0,0,0.75,-2", horizon=1)
    assert (value(mdp), mdp.reward_std, mdp.likelihood_std, mdp.reward_range) == (0.5, 0, 5, (-2, 8))


def test_noise_and_range_pass_through(read):
    mdp = read(CLEAN, reward_std=2, reward_range=(-1, 600))
    assert (mdp.reward_std, mdp.reward_range) == (2, (-1, 600))


def test_an_action_without_rows_is_unavailable(read):
    assert value(read(HEADER, "0,pay,0,1,-1", "1,rest,1,1,0", horizon=1)) == -1


def test_three_rounded_thirds_are_accepted(read):
    assert value(read(HEADER, *(f"0,0,0,0.333333,{r}" for r in (0, 3, 6)), horizon=1)) == pytest.approx(3)


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("TRUE", "False"), ("yes", "no"), ("1.0", "0.0")])
def test_termination_belongs_to_the_transition(read, yes, no):
    rows = (f"0,0,1,1,1,{yes}", f"1,0,1,1,5,{no}")
    assert value(read(HEADER + ",done", *rows, horizon=3)) == 1
    with pytest.raises(ValueError, match="columns={'terminated': 'over'}"):
        read(HEADER + ",over", *rows, horizon=3)
    assert value(read(HEADER + ",over", *rows, horizon=3, ignore=["over"])) == 11


def test_a_termination_flag_is_true_or_false(read):
    with pytest.raises(ValueError, match="row 2, column 'done' holds '2'"):
        read(HEADER + ",done", "0,0,0,1,1,2")


def test_end_states_without_rows_must_be_declared(read):
    lines = (HEADER, "0,0,0,0.5,0", "0,0,goal,0.5,1")
    with pytest.raises(ValueError, match="state 'goal'.*terminal_states="):
        read(*lines)
    assert value(read(*lines, terminal_states=["goal"])) == value(read(*lines, terminal_states="goal")) == 0.75
    with pytest.raises(ValueError, match="'gaol', which is not a state"):
        read(*lines, terminal_states=["gaol"])


def test_a_column_that_numbers_models_is_named(read):
    rows = [f"{row},{model}" for model in range(100) for row in ROWS]
    with pytest.raises(ValueError, match="100, but to 1 for each value of 'idoutcome'"):
        read(HEADER + ",idoutcome", *rows)


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        (["10", "2", "1"], (1, 2, 10)),
        (["+1", "-1"], (-1, 1)),
        (["null", "NA", "None", "nan"], ("NA", "None", "nan", "null")),
        (["\u00e9", "e\u0301t\u00e9"], ("\u00e9", "\u00e9t\u00e9")),
        (["end", "0.5", "3"], (0.5, 3, "end")),
        (["01", "001", "10"], ("001", "01", "10")),
        (["9007199254740993", "9007199254740992"], (2**53, 2**53 + 1)),
    ],
)
def test_labels_are_kept(read, written, labels):
    mdp = read(HEADER, *(f"{text},{text},{text},1,0" for text in written), initial=written[0])
    assert mdp.labels.states == mdp.labels.actions == labels


@pytest.mark.parametrize(
    ("initial", "expected"),
    [(3, 30), ("3", 30), (1, 10), ([0.75, 0.25], 15), ({"3": 0.75, 1: 0.25}, 25), (pd.Series([1, 0], [3, 1]), 30)],
)
def test_initial_is_a_label_or_a_distribution(read, initial, expected):
    assert value(read(HEADER, "3,0,3,1,30", "1,0,1,1,10", horizon=1, initial=initial)) == expected


def test_the_start_is_state_0_and_never_a_guess(read):
    assert value(read(HEADER, "-1,0,-1,1,5", "0,0,0,1,7", horizon=1)) == 7
    with pytest.raises(ValueError, match="set initial to one of 1"):
        read(HEADER, "1,0,1,1,5")
    with pytest.raises(ValueError, match="0, which is not a state"):
        read(HEADER, "1,0,1,1,5", initial=0)


@pytest.mark.parametrize("first", [0, 1])
def test_stages_count_from_0_or_1(read, first):
    lines = ("stage," + HEADER, f"{first + 1},1,0,2,1,10", f"{first},0,0,1,1,1")
    assert value(read(*lines, horizon=None)) == 11
    with pytest.raises(ValueError, match="horizon is 3.*2 stages"):
        read(*lines, horizon=3)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3,0,0,0,1,0", "row 3.*without gaps"),
        ("1.5,0,0,0,1,0", "row 3.*whole number"),
        ("2,0,0,0,0.5,0", "stage 1, .*stage 0 is the table's stage 1"),
    ],
)
def test_faulty_stages_are_named(read, row, cause):
    with pytest.raises(ValueError, match=cause):
        read("stage," + HEADER, "1,0,0,0,1,0", row)


def test_an_oversized_table_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setattr("bayes_pips.memory.memory_limit", lambda: 500)
    with pytest.raises(ValueError, match="Reading mdp.csv would need"):
        read(CLEAN)


# One action moves from state 0 to 1 for a reward of 1. State 1 loops and pays 5.
CHAIN = {"transitions": np.array([[[0, 1]], [[0, 1]]]), "rewards": np.array([[1], [5]])}


@pytest.fixture
def saved(tmp_path):
    def saved(*unnamed, **arrays):
        np.savez_compressed(tmp_path / "mdp.npz", *unnamed, **arrays)
        return tmp_path / "mdp.npz"

    return saved


def test_arrays_bring_their_start_distribution(saved):
    path = saved(tx_mat=CHAIN["transitions"], r_mat=[[[9, 1]], [[9, 5]]], d_0=[0.5, 0.5])
    assert value(bp.read_mdp(path, horizon=3)) == 13
    assert value(bp.read_mdp(path, horizon=3, initial="1")) == 15
    assert value(bp.read_mdp(path, horizon=3, initial=0, terminal_states=[1])) == 1


def test_arrays_bring_their_horizon_labels_and_termination(saved):
    path = saved(**CHAIN, horizon=3, state_labels=["new", "old"], initial="new", terminated=[False, True])
    mdp = bp.read_mdp(path)
    assert (mdp.horizon, mdp.labels.states, mdp.reward_std, value(mdp)) == (3, ("new", "old"), 0, 1)


def test_action_first_arrays_need_their_order(saved):
    path = saved(P=CHAIN["transitions"].swapaxes(0, 1), R=CHAIN["rewards"])
    with pytest.raises(ValueError, match="action-first"):
        bp.read_mdp(path, horizon=3)
    assert value(bp.read_mdp(path, horizon=3, order="action-first")) == 11


def test_pickled_arrays_are_never_loaded(saved):
    objects = np.array([{}], dtype=object)
    with pytest.raises(ValueError, match="'rewards' holds pickled"):
        bp.read_mdp(saved(**{**CHAIN, "rewards": objects}), horizon=3)
    with pytest.warns(UserWarning, match="'notes'"):
        assert value(bp.read_mdp(saved(**CHAIN, notes=objects), horizon=3)) == 11


def test_array_sizes_are_checked_from_their_headers(saved):
    path = saved(rewards=CHAIN["rewards"])
    with zipfile.ZipFile(path, "a") as archive, archive.open("transitions.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="GB of memory"):
        bp.read_mdp(path, horizon=3)


def test_unusable_archives_name_the_cause(saved):
    path = saved(*CHAIN.values())
    with pytest.raises(ValueError, match="no array for transitions, rewards among 'arr_0', 'arr_1'"):
        bp.read_mdp(path, horizon=3)
    assert value(bp.read_mdp(path, horizon=3, columns={"transitions": "arr_0", "rewards": "arr_1"})) == 11
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="not an intact"):
        bp.read_mdp(path, horizon=3)
