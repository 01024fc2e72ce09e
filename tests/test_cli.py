import json

import pytest
from click.testing import CliRunner

import bayes_pips as bp
from bayes_pips.cli import main
from tests.interruptions import press_ctrl_c

TABLE = """state,action,next_state,probability,reward,terminated
home,safe,end,1,4,true
home,bold,end,0.7,10,true
home,bold,end,0.3,0,true
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "$x$.csv").write_text(TABLE)
    return tmp_path


def run(arguments):
    return CliRunner().invoke(main, ["contraction", *arguments.split()])


def test_a_file_gives_a_table_a_plot_and_saved_results(folder):
    arguments = "$x$.csv --horizon 1 --initial home --agent uniform,psrl --seeds 3 --checkpoints 3"
    result = run(f"{arguments} --json --save curve.nc --save-runs runs.nc")
    summary = json.loads(result.stdout)
    assert summary["optimal_value"] == 7 and summary["gamma"] == pytest.approx(3**2 / (8 * 5**2), rel=1e-3)
    uniform = [row["log_prob"] for row in summary["curves"] if row["agent"] == "Uniform"]
    assert uniform == sorted(uniform, reverse=True) and -70 < uniform[-1] < -35
    assert (folder / "$x$-contraction.png").read_bytes().startswith(b"\x89PNG")
    assert bp.load("curve.nc")["log_prob"].sel(agent="Uniform").median("seed").to_numpy().tolist() == uniform
    assert bp.load("runs.nc").sizes["seed"] == 3
    assert f"{uniform[-1]:.2f}" in run(arguments).stdout


def test_ctrl_c_keeps_the_episodes_and_says_how_to_go_on(folder, monkeypatch):
    arguments = "$x$.csv --horizon 1 --initial home --agent uniform --seeds 2 --checkpoints 2 --episodes 900 --json"
    whole = run(f"{arguments} --save-runs runs.nc").stdout
    with monkeypatch.context() as patch:
        press_ctrl_c(patch, after=20)
        result = run(f"{arguments} --save-runs runs.nc")
    (kept,) = folder.glob("*-interrupted-*")
    assert result.exit_code == 130 and f"--folder '{kept.name}'" in result.stderr
    assert 20 <= bp.load(kept / "interrupted-runs.nc")["episode"][-1] < 900 == bp.load("runs.nc")["episode"][-1]
    assert run(f"{arguments} --folder {kept.name}").stdout == whole
    assert "mdp.reward_std was 0.0 and is now 2.0" in run(f"{arguments} --folder {kept.name} --reward-std 2").stderr


def test_a_prior_comes_from_a_file(folder):
    (folder / "mine.py").write_text("import bayes_pips as bp\nprior = bp.priors.paper(reward_range=(0, 20))")
    run("$x$.csv --horizon 1 --initial home --agent uniform --seeds 1 --checkpoints 1 --prior mine.py --save curve.nc")
    curve = bp.load("curve.nc")
    assert curve["prior_reward_high"].max() == 20 and "prior=mine" in curve["agent_settings"].item()


def test_several_priors_score_the_same_runs_and_ties_are_named(folder):
    (folder / "tie.csv").write_text(TABLE + "home,twin,end,1,7,true\n")
    (folder / "wide.py").write_text("import bayes_pips as bp\nprior = bp.priors.paper(reward_range=(0, 20))")
    arguments = (
        "tie.csv --horizon 1 --initial home --agent uniform --seeds 2 --checkpoints 2 --prior paper --prior wide.py"
    )
    result = run(f"{arguments} --save curve.nc")
    assert "Under wide:" in result.stdout and "tied optimal actions counts as right" in result.stdout
    curve = bp.load("curve.nc")
    assert curve["prior_reward_high"].max(["stage", "state", "action"]).to_series().to_dict() == {
        "paper": 10,
        "wide": 20,
    }
    assert (curve["log_prob"].isel(episode=-1) < -20).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("FrozenLake-v1", "needs --horizon"),
        ("nowhere.csv", "is not a file"),
        ("moca --env-option a=1", "--env-option does not apply"),
        ("FrozenLake-v1 --horizon 5 --env-option slippy=no", "slippy"),
        (
            "FrozenLake-v1 --horizon 20 --env-option map_name=8x8 --seeds 0",
            "takes --declared-support --shared-stages. For the flat",
        ),
        ("moca --horizon 5", "--horizon does not apply"),
        ("moca --agent greedy", "no agent 'greedy'"),
        ("moca --prior missing.py", "not a .py file"),
        ("moca --prior sparse --concentration 2", "--concentration does not apply"),
        ("moca --likelihood bernoulli", "every reward to be an end"),
        ("moca --seeds 0", "seeds must be"),
        ("moca --epsilon -1", "epsilon must be"),
        ("moca --plot missing/plot.png", "does not exist"),
        ("moca --plot plot.txt", ".png"),
        ("$x$.csv --horizon 1 --save $x$.csv", "a file of their own"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(arguments, message, folder):
    result = run(arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert [path.read_text() for path in folder.iterdir()] == [TABLE]
