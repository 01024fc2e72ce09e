import numpy as np
import pytest
import xarray as xr

import bayes_pips as bp
from bayes_pips.experiments import batches
from tests.interruptions import before_each_stretch, press_ctrl_c
from tests.oracles import instance

DENSE, LOCK = instance("dense"), bp.environments.combination_lock()
SIZES = {"episodes": 300, "checkpoints": [7, 100], "progress": False}


def seeds_played_together(monkeypatch):
    sizes = set()
    before_each_stretch(monkeypatch, lambda run, _: sizes.add(len(run.seeds)))
    return sizes


@pytest.mark.parametrize(
    ("mdp", "agent"),
    [
        (DENSE, bp.agents.PSRL()),
        (bp.environments.random(12, 2, 2), bp.agents.SSR()),
        (bp.environments.random(26, 3, 18), bp.agents.UCBVI()),
        (LOCK, bp.agents.PSRL(prior=bp.priors.sparse(support=LOCK, shared_stages=True))),
    ],
    ids=["dense", "two stages", "large", "sparse and shared"],
)
def test_a_seed_gives_the_same_digits_alone_and_in_a_full_or_short_batch(mdp, agent, monkeypatch):
    sizes = seeds_played_together(monkeypatch)
    together = bp.simulate(mdp, agent, seeds=11, workers=1, **SIZES)
    assert sizes == {8, 3}
    xr.testing.assert_identical(together.sel(seed=[9, 0, 5]), bp.simulate(mdp, agent, seeds=[9, 0, 5], **SIZES))
    assert 1 in sizes and len(np.unique(together["regret"][0, :, -1])) == 11


def test_batches_take_up_seeds_that_have_come_unequally_far_and_keep_their_work(tmp_path, monkeypatch):
    def simulate(**options):
        return bp.simulate(DENSE, bp.agents.PSRL(), **(SIZES | {"seeds": 11, "workers": 1} | options))

    whole = simulate()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Interrupted"):
        press_ctrl_c(patch, after=30)
        kept = simulate(folder=tmp_path)
    assert kept.sizes["seed"] == 11 and 30 <= kept["episode"][-1] < 300
    xr.testing.assert_identical(simulate(seeds=[2, 4], folder=tmp_path), whole.sel(seed=[2, 4]))
    simulate(seeds=[3], episodes=299, folder=tmp_path)
    sizes = seeds_played_together(monkeypatch)
    xr.testing.assert_identical(simulate(folder=tmp_path), whole)
    assert sizes == {8, 1}


def test_an_accelerator_has_one_size_of_batch_for_any_number_of_seeds(monkeypatch):
    alone = bp.simulate(DENSE, bp.agents.PSRL(), seeds=3, **SIZES)
    monkeypatch.setattr(batches, "_on_cpu", lambda: False)
    monkeypatch.setattr(batches, "_ACCELERATOR_BATCH", 8)
    sizes = seeds_played_together(monkeypatch)
    xr.testing.assert_identical(bp.simulate(DENSE, bp.agents.PSRL(), seeds=3, **SIZES), alone)
    assert sizes == {3}
