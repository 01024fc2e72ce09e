"""Logs as people hold them, against the same logs prepared by hand."""

import warnings

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import bayes_pips as bp
from bayes_pips.cli import main
from tests.test_read_episodes import LOG, assert_is_the_log, assert_steps_add_up

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
AGES = ["<9.5", "9.5 to <40", "40 to <100", "100+"]
CUTS = [9.5, 40, 100]


def clinic(patients=80, seed=0):
    """Three visits each. Ages include the cut points themselves."""
    random = np.random.default_rng(seed)
    age = random.choice([3.25, 9.5, 21.0, 39.9, 40.0, 77.5, 100.0, 104.0], (patients, 4))
    severity = random.choice(["mild", "severe"], (patients, 4))
    columns = {
        "patient": np.arange(patients).repeat(3),
        "month": np.tile([0, 3, 6], patients),
        "age": age[:, :3].ravel(),
        "severity": severity[:, :3].ravel(),
        "dose": random.choice([0, 2.5, 5, 10], 3 * patients),
        "reward": random.random(3 * patients).round(2),
        "next_age": age[:, 1:].ravel(),
        "next_severity": severity[:, 1:].ravel(),
    }
    return pd.DataFrame(columns)


CLINIC = clinic()
COLUMNS = {"episode": "patient", "step": "month", "state": ("age", "severity"), "action": "dose"}
COLUMNS |= {"next_state": ("next_age", "next_severity")}
READING = {"columns": COLUMNS, "bins": {"age": CUTS, "dose": [5]}}
STATES = [f"{age} & {severity}" for age in AGES for severity in ("mild", "severe")]


def by_hand(log):
    def state(age, severity):
        return pd.cut(age, [-np.inf, *CUTS, np.inf], right=False, labels=AGES).astype(str) + " & " + severity

    columns = {"episode": log.patient, "step": log.month // 3, "state": state(log.age, log.severity)}
    columns |= {"action": np.where(log.dose < 5, "<5", "5+"), "reward": log.reward}
    return pd.DataFrame(columns | {"next_state": state(log.next_age, log.next_severity)})


def assert_same(found, expected):
    for part, same in zip(found.transitions, expected.transitions, strict=True):
        np.testing.assert_allclose(part, same, atol=1e-9)
    for name in ("initial", "available", "continuation"):
        np.testing.assert_equal(getattr(found.problem, name), getattr(expected.problem, name))
    assert vars(found.problem.labels) == vars(expected.problem.labels)
    for name in ("starts", "episodes", "stationary", "reward_extremes", "two_valued"):
        np.testing.assert_equal(getattr(found, name), getattr(expected, name))
    assert_steps_add_up(found)


@pytest.mark.parametrize("saving", [None, {}, {"sep": ";", "decimal": ","}])
def test_parts_bins_and_months_give_the_log_prepared_by_hand(saving, tmp_path):
    source = CLINIC.sample(frac=1, random_state=0)
    if saving is not None:
        source.to_csv(source := tmp_path / "log.csv", index=False, **saving)
    found = bp.read_episodes(source, **READING)
    assert_same(found, bp.read_episodes(by_hand(CLINIC), states=STATES, actions=["<5", "5+"]))
    assert any("'month', 0, 3, 6" in note for note in found.notes)


def test_parts_are_labels_in_their_own_right():
    parts = {"x": LOG.state // 2, "y": LOG.state % 2, "u": 1.0 * (LOG.next_state // 2), "v": LOG.next_state % 2}
    log, columns = (
        LOG.drop(columns=["state", "next_state"]).assign(**parts),
        {"state": ["x", "y"], "next_state": ["u", "v"]},
    )
    found = bp.read_episodes(log, columns=columns)
    assert found.problem.labels.states == ("0 & 0", "0 & 1", "1 & 0", "1 & 1")
    assert_is_the_log(found)
    assert_is_the_log(bp.read_episodes(log, columns=columns, states=[(0, 0), (0, 1), (1, 0), (1, 1)]))
    unknown = log.astype({"u": str, "v": str})
    unknown.loc[log.step == 2, ["u", "v"]] = "NA"
    with pytest.warns(UserWarning, match="'NA' is taken as missing"):
        assert not any("NA" in state for state in bp.read_episodes(unknown, columns=columns).problem.labels.states)


def test_quantile_bins_are_even_and_their_edges_are_short_and_exact():
    values = np.random.default_rng(0).normal(size=400)
    found = bp.read_episodes({"state": values, "action": [0] * 400, "reward": values}, horizon=1, bins={"state": 4})
    ((variable,),) = found.coding.states
    np.testing.assert_allclose(found.reward_means.ravel(), np.sort(values).reshape(4, 100).mean(1))
    assert found.problem.labels.states[0] == f"<{variable.edges[0]}" and max(map(len, map(str, variable.edges))) < 8
    doses = {"state": [0] * 10, "action": [0] * 7 + [1, 2, 3], "reward": [0] * 10}
    tied = bp.read_episodes(doses, horizon=1, bins={"action": 4})
    assert tied.problem.labels.actions == ("<1", "1+") and "leave 2 bins of the 4" in tied.notes[0]
    single = {"state": np.float32([0.6, 0.7]), "action": [0, 0], "reward": [0, 1]}
    assert bp.read_episodes(single, horizon=1, bins={"state": [0.7]}).reward_means.ravel().tolist() == [0, 1]
    with pytest.warns(UserWarning, match=r"If 40 is a cut point, pass \[40\]"):
        bp.read_episodes(CLINIC, columns=COLUMNS, bins={"age": 40})


def test_a_wide_log_is_binned_by_column_or_with_shared_edges():
    wide = pd.DataFrame({"w0": [1, 2, 3, 4], "d0": [1, 9, 1, 9], "w1": [5, 6, 7, "NA"], "d1": [9, 1, 1, None]})
    columns = {"state": ["w0", ("d0", "w1")], "action": ["d0", "d1"], "reward": "y"}
    found = bp.read_episodes(wide.assign(y=1), columns=columns, bins={("w0", "w1"): 2, "action": [5]})
    assert vars(found.problem.labels) == {
        "states": ("<4", "<5 & 4+", "4+", "5+ & 4+", "(end)"),
        "actions": ("<5", "5+"),
    }
    assert found.visits.sum(-1).tolist() == [[3, 0, 1, 0, 0], [0, 2, 0, 1, 0]]


def changed(log, row, **cells):
    log = log.astype(dict.fromkeys(cells, object))
    log.loc[row, list(cells)] = list(cells.values())
    return log


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (changed(CLINIC, 4, severity=None), {}, "row 5, column 'severity' is empty"),
        (changed(CLINIC, 4, age="old"), {}, "row 5, column 'age' holds 'old'.*number"),
        (changed(CLINIC, 4, next_severity="other"), {}, r"row 5, column 'next_age \+ next_severity'.*next step"),
        (CLINIC.drop(columns="severity"), {}, "no column for state, called 'severity'"),
        (CLINIC, {"columns": COLUMNS | {"next_state": "next_age"}}, "a column for each of the state's"),
        (CLINIC, {"columns": COLUMNS | {"reward": ["reward"]}}, "give action a list too"),
        (CLINIC, {"bins": {"reward": 2}}, "no column of the state or the action.*'age', 'severity', 'dose'"),
        (CLINIC, {"bins": {"age": [65, 40]}}, "increasing cut points"),
        (CLINIC, {"bins": {"age": 2.5}}, "increasing cut points"),
        (CLINIC, {"bins": {"age": 1}}, "pass a list"),
        (CLINIC, {"bins": {"age": [40], "next_age": [50]}}, "two sets of bins"),
        (CLINIC.assign(dose=1), {"bins": {"dose": 2}}, "no quantiles"),
        (CLINIC.assign(age=CLINIC.index / 7, next_age=None), {"bins": None}, "bins={'age': 4}"),
        (changed(CLINIC, 4, month=4), {}, "row 5, column 'month' holds '4'.*times that the episodes share"),
        (changed(CLINIC, 5, month=7), {}, "row 6, column 'month' holds '7'"),
        (CLINIC.assign(month=1_700_000_000 + 60 * CLINIC.index), {}, "times that the episodes share"),
        (CLINIC.assign(month=30 * CLINIC.month + CLINIC.patient % 5), {}, "times that the episodes share"),
        (CLINIC.assign(month=CLINIC.month + 3 * (CLINIC.patient % 3)), {}, "lack a first step"),
        (
            changed(changed(CLINIC, 0, age="a & b", severity="c"), 3, age="a", severity="b & c"),
            {"bins": None},
            "join to the one label 'a & b & c'",
        ),
    ],
)
def test_faults_in_parts_bins_and_times_are_refused(log, options, message):
    with pytest.raises(ValueError, match=message):
        bp.read_episodes(log, **(READING | options))


@pytest.mark.parametrize("times", [(0, 3, 6), (0.5, 1, 2), (2019, 2020, 2021), (-1, 0, 12)])
def test_times_become_stages(times):
    log = LOG.assign(step=np.array(times)[LOG.step])
    for table in (log, log.drop(columns="episode"), log.drop(columns="episode")[::-1]):
        assert_is_the_log(bp.read_episodes(table))
    with pytest.raises(ValueError, match="times that the episodes share"):
        bp.read_episodes(log.drop(columns="episode").assign(step=5 * LOG.index))


def test_a_missed_visit_is_not_bridged_and_a_late_start_is_named():
    log = LOG.drop(columns="next_state").drop(LOG.index[LOG.step == 2][:3] - 1)
    assert_same(bp.read_episodes(log.assign(step=3 * log.step)), bp.read_episodes(log))
    with pytest.warns(UserWarning, match="1 episodes begin after month 0"):
        bp.read_episodes(CLINIC[1:], **READING)


ROUNDED = LOG.assign(reward=LOG.reward.round())
WEIGHTS = np.random.default_rng(0).integers(0, 4, 60)


@pytest.mark.parametrize(
    ("dropped", "horizon"),
    [([], None), (["step"], 7), (["step", "truncated"], 2), (["step", "next_state"], 1), (["terminated"], None)],
)
def test_counted_transitions_are_the_expanded_log(dropped, horizon):
    rows = ROUNDED.drop(columns=["episode", *dropped]).sample(frac=1, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        found = bp.read_episodes(rows.value_counts().reset_index(), columns={"count": "count"}, horizon=horizon)
        expected = bp.read_episodes(rows, horizon=horizon)
    assert_same(found, expected)
    assert found.notes == expected.notes


@pytest.mark.parametrize("dropped", [[], ["episode"], ["next_state"], ["episode", "step", "next_state"]])
def test_counted_episodes_are_the_expanded_log(dropped):
    copies = [LOG[WEIGHTS[LOG.episode] > copy].assign(episode=LOG.episode + 60 * copy) for copy in range(3)]
    found = bp.read_episodes(LOG.assign(n=WEIGHTS[LOG.episode]).drop(columns=dropped), columns={"count": "n"})
    assert_same(found, bp.read_episodes(pd.concat(copies).drop(columns=dropped)))


def test_counted_subjects_are_the_expanded_log_with_its_quantiles():
    wide = pd.DataFrame(
        {"w": [1, 2, 3, 4, 5], "a": list("xyxyz"), "b": ["u", None, "v", "u", "v"], "y": [1, 0, 2, 3, 9]}
    )
    wide["n"], columns = [5, 1, 2, 2, 0], {"state": ["w", "a"], "action": ["a", "b"], "reward": "y"}
    expected = bp.read_episodes(wide.loc[wide.index.repeat(wide.n)], columns=columns, ignore="n", bins={"w": 2})
    assert_same(bp.read_episodes(wide, columns=columns | {"count": "n"}, bins={"w": 2}), expected)
    assert expected.problem.labels.states[:2] == ("<2", "2+")


ADS = pd.DataFrame({"state": "all", "action": ["a", "b"], "impressions": [4 * 10**9, 10**9], "clicks": [2000, 0]})
CLICKS = {"count": "impressions", "successes": "clicks"}


def test_impressions_and_clicks_are_never_expanded():
    wide = CLICKS | {"state": [None], "action": ["action"]}
    for found in (
        bp.read_episodes(ADS, columns=CLICKS, horizon=1),
        bp.read_episodes(ADS, columns=wide, ignore="state"),
    ):
        assert found.visits.ravel().tolist() == [4e9, 1e9] and found.two_valued
        np.testing.assert_allclose([found.reward_means.ravel(), found.reward_squares.ravel()], [[5e-7, 0], [2000, 0]])
    with pytest.warns(UserWarning, match="pass columns={'successes': 'clicks'}"):
        bp.read_episodes(ADS, columns={"count": "impressions", "reward": "clicks"}, horizon=1)
    with pytest.warns(UserWarning, match="Each row counts once.*columns={'count': 'Count'}"):
        assert_is_the_log(bp.read_episodes(LOG.assign(Count=5)))


@pytest.mark.parametrize(
    ("log", "columns", "message"),
    [
        (changed(ADS, 1, impressions=-1), CLICKS, "row 2.*negative"),
        (changed(ADS, 1, impressions=0.5), CLICKS, "row 2.*whole number"),
        (changed(ADS, 1, impressions=None), CLICKS, "row 2, column 'impressions' is empty"),
        (changed(ADS, 0, impressions=10), CLICKS, "row 1.*between 0 and the row's count"),
        (ADS.assign(impressions=0), CLICKS, "add up to 0"),
        (ADS, {"successes": "clicks"}, "needs a count"),
        (ADS.assign(episode=[0, 1]), CLICKS, "leave out the column 'episode'"),
        (LOG.assign(n=1 - (LOG.step == 1)), {"count": "n"}, "holds '0'.*another count"),
    ],
)
def test_faulty_counts_are_refused(log, columns, message):
    with pytest.raises(ValueError, match=message):
        bp.read_episodes(log, columns=columns, horizon=3)


def as_arrays(log):
    states, following = (np.stack([part // 2, part % 2], 1).astype("float32") for part in (log.state, log.next_state))
    arrays = {"observations": states, "actions": log[["action"]].to_numpy(), "rewards": log.reward.to_numpy()}
    return arrays | {"terminals": log.terminated, "timeouts": log.truncated, "next_observations": following}


def test_arrays_are_split_at_their_flags(tmp_path):
    arrays = as_arrays(LOG)
    np.savez(tmp_path / "log.npz", **arrays, **{"metadata/algorithm": "SAC"})
    assert_is_the_log(bp.read_episodes(arrays))
    assert_is_the_log(bp.read_episodes(arrays, horizon=3, bins={"observations": [0.5]}))
    with pytest.warns(UserWarning, match="not used: 'metadata/algorithm'"):
        assert_is_the_log(bp.read_episodes(tmp_path / "log.npz"))
    bare = LOG.drop(columns="next_state")
    assert_same(bp.read_episodes(bare.drop(columns=["episode", "step"])[:-1]), bp.read_episodes(bare[:-1]))
    with pytest.warns(UserWarning, match="No column marks truncated episodes"):
        bp.read_episodes(bare.drop(columns=["episode", "step", "truncated"]))
    with pytest.raises(ValueError, match="step 3 of its episode, and the horizon is 2"):
        bp.read_episodes(bare.drop(columns=["episode", "step"]), horizon=2)
    with pytest.raises(ValueError, match="'rewards' has 2 columns"):
        bp.read_episodes(arrays | {"rewards": arrays["observations"]})


def test_arrays_that_do_not_chain_or_fit_stay_stationary():
    assert bp.read_episodes(as_arrays(LOG), horizon=2).stationary
    assert bp.read_episodes(as_arrays(LOG[::-1]), horizon=30).stationary
    with pytest.raises(ValueError, match="next row does not go on from it.*Pass horizon="):
        bp.read_episodes(as_arrays(LOG[::-1]))
    noise = {"obs": np.random.default_rng(0).random((20_000, 17)), "a": np.zeros(20_000), "r": np.zeros(20_000)}
    with pytest.raises(ValueError, match=r"'obs\[0\]'.*bins={'obs': 4}"):
        bp.read_episodes(noise, horizon=1)


OFFERS = LOG.assign(action=LOG.action.where(LOG.state != 1, 0))
MASK = np.array([[1, 1], [1, 0], [1, 1], [1, 1]], bool)


def test_every_statement_of_the_offers_gives_the_same_mask(tmp_path):
    table = pd.DataFrame({"state": [0, 0, 1], "action": [0, 1, 0]})
    table.to_csv(tmp_path / "offers.csv", index=False)
    staged, flagged = (
        {"stage": [0, 1, 2], "state": [1] * 3, "action": [0] * 3},
        [{"state": 1, "action": 1, "available": "no"}],
    )
    grids = MASK, [MASK] * 3, pd.DataFrame(MASK), pd.DataFrame(MASK[::-1], index=[3, 2, 1, 0])
    for available in ({1: [0]}, {"1": 0}, table, tmp_path / "offers.csv", staged, flagged, *grids, "logged"):
        assert (bp.read_episodes(OFFERS, available=available).problem.available == MASK).all()
    assert (bp.read_episodes(OFFERS.drop(columns="next_state"), available=MASK[:3]).problem.available == MASK).all()
    assert bp.read_episodes(OFFERS, available={(2, 1): [0]}).problem.available[:, 1, 1].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("available", "message"),
    [
        ({0: [0]}, f"Row {((OFFERS.state == 0) & (OFFERS.action == 1)).argmax() + 1} has stage ., state 0, action 1"),
        ({7: [0]}, "7 is not among the states.*states="),
        ({1: [0, 2]}, "2 is not among the actions.*actions="),
        ({1: [0], "1": [0]}, "given twice"),
        ({1: [0], (0, 1): [0]}, "both with a stage and without"),
        ({1: [True, False]}, "not as true and false"),
        ({"stage": [3], "state": [1], "action": [0]}, "row 1.*no stage 3"),
        (MASK.T, "shape"),
    ],
)
def test_faulty_offers_are_refused(available, message):
    with pytest.raises(ValueError, match=message):
        bp.read_episodes(OFFERS, available=available)


def test_offers_in_a_wide_log_keep_each_stages_own_actions():
    wide = {"a": ["x", "y", "x"], "s": ["good", "poor", "poor"], "b": ["u", "u", "v"], "y": [0, 1, 0]}
    columns = {"state": [None, "s"], "action": ["a", "b"], "reward": "y"}
    for available in ({"good": ["u"]}, "logged"):
        mask = bp.read_episodes(wide, columns=columns, available=available).problem.available
        assert [mask[0, 0].tolist(), *mask[1, 1:].tolist()] == [[0, 0, 1, 1], [1, 0, 0, 0], [1, 1, 0, 0]]


def test_the_command_line_reads_the_same(tmp_path, monkeypatch):
    def analyze(statistics, **_):
        read.append(statistics)
        raise SystemExit(0)

    monkeypatch.setitem(vars(bp), "analyze", analyze)
    read, log = [], CLINIC.assign(dose=CLINIC.dose.where(CLINIC.age < 100, 0))
    log.to_csv(tmp_path / "log.csv", index=False)
    columns = "episode=patient step=month state=age+severity next_state=next_age+next_severity action=dose"
    command = ["analyze", str(tmp_path / "log.csv"), *(f"--column={pair}" for pair in columns.split())]
    command += ["--bins", "age=9.5,40,100", "--bins", "dose=5,", "--available", "100+ & mild=<5"]
    assert (result := CliRunner().invoke(main, command)).exit_code == 0, result.output
    assert_same(read[0], bp.read_episodes(log, available={(104, "mild"): [0]}, **READING))
    assert not read[0].problem.available.all()
    for option, message in (("--bins=age", "--bins takes"), ("--available=none.csv", "--available takes")):
        assert message in CliRunner().invoke(main, [*command, option]).output


def small_study(log, **options):
    return bp.Study.from_log(log, agent=bp.agents.Uniform(prior=bp.priors.paper()), reward_bounds=(0, 1), **options)


def test_a_study_goes_on_in_its_logs_layout_and_keeps_to_the_offers(tmp_path):
    first, later = (log.assign(dose=log.dose.where(log.age < 100, 0)) for log in (CLINIC, clinic(12, seed=1)))
    later = later.assign(patient=later.patient + 100, n=np.where(later.patient < 4, 3, 1))
    reading = {"columns": COLUMNS | {"count": "n"}, "bins": {"age": 4, "dose": [5]}}
    small_study(first.assign(n=2), available={(104, "mild"): "<5"}, **reading).save(tmp_path / "study")
    study = bp.Study.load(tmp_path / "study")
    study.tell(later[:12])
    study.tell(later[12:24].drop(columns="n").drop(13))
    edges = study.statistics.coding.states[0][0].edges
    rest = bp.read_episodes(later[24:], **(reading | {"bins": {"age": edges, "dose": [5]}}), states=study.states).steps
    labelled = {"state": np.array(study.states)[rest.state], "action": np.array(study.actions)[rest.action]}
    study.tell({"episode": rest.episode + 200, "step": rest.stage, "reward": rest.reward, **labelled})
    whole = pd.concat([first.assign(n=2), later.drop(13)])
    expected = bp.read_episodes(whole, **(reading | {"bins": {"age": edges, "dose": [5]}}))
    assert edges == bp.read_episodes(first, columns=COLUMNS, bins={"age": 4}).coding.states[0][0].edges
    assert study.episodes == expected.episodes == 180
    for told in (study.statistics.visits, study._state.current[1].tally.visits):
        np.testing.assert_array_equal(told, expected.visits)
    np.testing.assert_allclose(study.statistics.reward_squares, expected.reward_squares)
    np.testing.assert_array_equal(study.statistics.starts, expected.starts)
    restricted = ~study.statistics.problem.available[0, :, 1]
    assert restricted.sum() == 1 and not (asked := study.ask(20))[..., restricted].any() and asked.any()
    for table, message in (
        (later[:12], "told already"),
        (later.assign(month=later.month // 3), "one of the log's steps, 0, 3, 6"),
        (later.drop(columns="severity"), "called 'severity'"),
        (later.assign(patient=later.patient + 300, n=10**9), "fewer than 2,147,483,647 episodes"),
    ):
        with pytest.raises(ValueError, match=message):
            study.tell(table)


def test_a_study_takes_offers_in_labels_and_no_times_of_its_own():
    agent, offers = bp.agents.Uniform(prior=bp.priors.paper()), {"100+ & mild": ["<5"]}
    study = bp.Study(STATES, ["<5", "5+"], 3, agent=agent, available=offers)
    assert np.argwhere(~study.statistics.problem.available[0]).tolist() == [[6, 1]]
    log = by_hand(CLINIC.assign(dose=CLINIC.dose.where(CLINIC.age >= 9.5, 7)))
    with pytest.raises(ValueError, match="declared unavailable"):
        study.tell(log)
    with pytest.raises(ValueError, match="unless the study starts from a log"):
        study.tell(log.assign(step=3 * log.step))
    with pytest.raises(ValueError, match="needs a log"):
        study.declare(available="logged")
    study.declare(available=None)
    study.tell(log.assign(done=log.step == 2).drop(columns=["episode", "step"]))
    study.declare(available="logged")
    assert study.episodes == 80 and np.argwhere(~study.statistics.problem.available[0]).tolist() == [[0, 0], [1, 0]]
