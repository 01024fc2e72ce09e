"""Files that earlier releases wrote open whole and go on, and the schema names all that a file can hold."""

import dataclasses
import json
import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import bayes_pips as bp
from bayes_pips.agents.parts import Part
from bayes_pips.experiments import schema
from bayes_pips.experiments.recipes import rebuilt, recipe
from bayes_pips.inference.priors import _BuiltIn
from tests.interruptions import watch_episodes
from tests.stored import CASES, DENSE, SIZES, TOLD, log_of
from tests.uneven import as_large, uneven

STORED = Path(__file__).parent / "reference" / "format_1"
OWN_CODE = ("collapsed_prior", "nuts_prior", "normal_prior", "tied_prior", "bernoulli", "own_agent")


def members(path, *groups):
    with np.load(path) as archive:
        # Format 1 had no normal approximation, which is made anew from the data.
        names = (name for name in archive.files if ".approximation." not in name)
        return {name: archive[name] for name in names if name.startswith(groups)}


def assert_same_members(new, old, *groups):
    new, old = members(new, *groups), members(old, *groups)
    old = {name.replace(".coins", ".reward_prior"): array for name, array in old.items()}
    assert old and new.keys() == old.keys()
    for name, array in old.items():
        np.testing.assert_array_equal(new[name], array, name)


@pytest.mark.parametrize("name", [*(f"{case}/runs.nc" for case in CASES), "curve.nc"])
def test_a_result_opens_whole_and_can_be_saved_again(name, tmp_path):
    results = bp.load(STORED / name)
    xr.testing.assert_identical(results, xr.load_dataset(STORED / name))
    np.testing.assert_array_equal(bp.mdp_of(results).rewards, CASES.get(Path(name).parent.name, [DENSE])[0].rewards)
    bp.save(results, tmp_path / "again.nc")
    xr.testing.assert_equal(bp.load(tmp_path / "again.nc"), results)


def test_stored_runs_give_the_stored_curve():
    old = bp.load(STORED / "curve.nc")
    new = bp.contraction(bp.load(STORED / "sharp_pips" / "runs.nc"), progress=False)
    assert (abs(new["log_prob"] - old["log_prob"]) <= 4 * np.hypot(new["stderr"], old["stderr"])).all()
    assert bp.plot_contraction(old, bound=False).lines


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_goes_on_from_its_state(name, tmp_path, monkeypatch):
    (mdp, agent), old = CASES[name], bp.load(STORED / name / "runs.nc")
    (stored,) = (STORED / name).glob("*-seed0.npz")
    shutil.copy(stored, tmp_path)
    played = watch_episodes(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for episodes in (70, 80):
            sizes = SIZES | {"episodes": episodes, "checkpoints": [20, 60]}
            runs = bp.simulate(mdp, {name: agent}, folder=tmp_path, **sizes)
    assert sum(played) == 20 and runs["transition_counts"].sel(episode=80).sum() == 80 * mdp.horizon
    for variable in (variable for variable in old if "episode" in old[variable].dims):
        xr.testing.assert_equal(runs[variable].sel(episode=[20, 60]), old[variable])
    assert len(members(tmp_path / stored.name, "state")) == len(members(stored, "state"))
    assert any("literal bonus" in str(warning.message) for warning in caught) == (name == "pips")
    if name == "own_agent":
        assert runs["counted"].sel(episode=80) == 80
    # Other releases of JAX draw other numbers from a seed.
    if name == "pips" and jax.__version__ == "0.10.2":
        literal = bp.agents.PIPS(learner=bp.agents.AdaHedge(bonus="literal"))
        direct = bp.simulate(mdp, {name: literal}, **sizes)
        xr.testing.assert_equal(runs["transition_counts"], direct["transition_counts"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [*CASES, "from_log", "from_log_with_std"])
def test_a_study_opens_whole_and_goes_on(name, tmp_path):
    mdp, agent = CASES.get(name, (DENSE, None))
    stored = STORED / (f"{name}/study.npz" if name in CASES else f"{name}.npz")
    options = {"agent": agent} if name in OWN_CODE else {}
    study = bp.Study.load(stored, **options)
    study.save(path := shutil.copy(stored, tmp_path))
    assert_same_members(path, stored, "data", "state", "receipts")
    header = json.loads(np.load(path)["header.json"])
    assert (
        study.episodes == TOLD and header["asked"] == TOLD + 2 * (name not in CASES) and header["format_version"] == 2
    )
    assert study.ask().shape == (mdp.horizon, mdp.states)
    study.tell(log_of(mdp, 5, first=TOLD))
    study.save(path)
    assert bp.Study.load(path, **options).statistics.visits.sum() == (TOLD + 5) * mdp.horizon
    if name == "pips":
        assert study.certifier.agent.learner.bonus == "literal"
    if name == "from_log":
        with pytest.raises(ValueError, match="reward_bounds"):
            study.should_stop()


@pytest.mark.filterwarnings("error:The agent is not the one", "ignore:These runs were played by")
def test_files_of_an_mdp_that_is_now_held_sparsely_go_on_as_they_began(tmp_path, monkeypatch):
    sizes, old = SIZES | {"episodes": 80, "checkpoints": [20, 60]}, bp.load(STORED / "uneven" / "runs.nc")
    dense = shutil.copytree(STORED / "uneven", tmp_path / "dense")
    direct = bp.simulate(CASES["uneven"][0], {"uneven": CASES["uneven"][1]}, folder=dense, **sizes)
    as_large(monkeypatch)
    mdp = uneven(ends=False)
    agent = bp.agents.UCBVI(prior=bp.priors.paper(support=mdp, known_rewards=mdp, shared_stages=True))
    folder = shutil.copytree(STORED / "uneven", tmp_path / "copy")
    for episodes in (70, 80):
        runs = bp.simulate(mdp, {"uneven": agent}, folder=folder, **(sizes | {"episodes": episodes}))
    assert mdp.outcomes.layout.owners is not None and "visited_cells" in runs
    xr.testing.assert_equal(runs["transition_counts"], direct["transition_counts"])
    np.testing.assert_array_equal(bp.mdp_of(old).transitions, mdp.transitions)
    for _ in range(2):
        bp.Study.load(folder / "study.npz").save(folder / "study.npz")
    assert_same_members(folder / "study.npz", STORED / "uneven" / "study.npz", "data", "state")


def _descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *_descendants(child))]


def test_the_schema_has_every_setting_and_every_field():
    exported = [getattr(bp.agents, name) for name in bp.agents.__all__]
    bases = (bp.agents.Agent, bp.agents.Challenger, bp.agents.Learner, bp.agents.StoppingRule)
    parts = [kind for kind in exported if issubclass(kind, Part) and kind not in bases]
    kinds = {setting.kind for setting in schema.SETTINGS.values()}
    for kind in (*parts, *_descendants(_BuiltIn)):
        assert kind in kinds or kind is bp.agents.ContinuingAgent, kind
    for kind, names in (*schema.SETTINGS.values(), *schema.STATES.items()):
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        own = {field.name for field in fields if kind in kinds or not field.metadata.get("static")}
        assert set(names) == set(getattr(kind, "_fields", own)) - {"merged", "waiting"}, kind


def test_a_renamed_class_and_field_keep_their_stored_names(monkeypatch):
    @dataclasses.dataclass
    class Renamed:
        exponent: float

    made = recipe(bp.agents.ForcedExploration(decay=0.7))
    monkeypatch.setitem(schema.SETTINGS, "ForcedExploration", schema.Setting(Renamed, schema._fields(decay="exponent")))
    assert rebuilt(made, {}) == Renamed(0.7)
