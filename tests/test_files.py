"""Nothing that was saved is lost: not to a full disk, a second writer or a flipped bit."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import bayes_pips as bp
from bayes_pips.cli.outputs import save_figure
from bayes_pips.experiments.folders import file_name
from bayes_pips.io.archives import read_archive
from bayes_pips.io.files import holding
from bayes_pips.io.results import stamp
from tests.stored import DENSE, log_of

RESULT = xr.Dataset({"value": ("seed", np.random.default_rng(0).random(2000))}, attrs=stamp("runs"))


def study_of(*logs):
    study = bp.Study(4, 3, 3, agent=bp.agents.PSRL())
    for log in logs:
        study.tell(log)
    return study


@pytest.fixture(scope="module")
def writers():
    study, analysis = study_of(log_of(DENSE)), bp.analyze(bp.read_episodes(log_of(DENSE)), draws=100)
    (figure := Figure()).subplots()
    return {
        ".nc": lambda path: bp.save(RESULT, path),
        ".study": lambda path: study.save(path, overwrite=True),
        ".png": lambda path: save_figure(figure, path),
        **dict.fromkeys([".csv", ".tsv", ".json", ".parquet"], analysis.export),
    }


@pytest.fixture(params=[".nc", ".study", ".png", ".csv", ".tsv", ".json", ".parquet"])
def old_file(request, tmp_path):
    path = tmp_path / f"old{request.param}"
    path.write_bytes(b"old")
    return path


@contextmanager
def full_disk():
    """A limit on a file's size fails a write as a full disk does."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_raises_and_leaves_the_old_file(writers, old_file):
    with pytest.raises(OSError, match=old_file.name) as caught, full_disk():
        writers[old_file.suffix](old_file)
    assert caught.value.errno == errno.EFBIG
    assert list(old_file.parent.iterdir()) == [old_file] and old_file.read_bytes() == b"old"


def test_permissions_and_links_are_kept(writers, old_file):
    old_file.chmod(0o640)
    (link := old_file.with_stem("link")).symlink_to(old_file)
    writers[old_file.suffix](link)
    assert link.is_symlink() and old_file.stat().st_size > 100 and stat.S_IMODE(old_file.stat().st_mode) == 0o640


def test_a_read_only_file_is_left_alone(writers, old_file):
    old_file.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        writers[old_file.suffix](old_file)
    assert old_file.read_bytes() == b"old"


def test_a_new_file_follows_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        bp.save(RESULT, tmp_path / "new.nc")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "new.nc").stat().st_mode) == 0o640


def damaged(content, count=300):
    generator = np.random.default_rng(0)
    for at in (*generator.integers(len(content), size=count), *range(len(content) - 60, len(content), 5)):
        yield content[:at] + bytes([content[at] ^ 1 << generator.integers(8)]) + content[at + 1 :]
    for length in (0, 10, len(content) // 2, len(content) - 49, len(content) - 1):
        yield content[:length]


def test_any_damage_to_a_result_is_refused(tmp_path):
    bp.save(RESULT, path := tmp_path / "result.nc")
    xr.testing.assert_identical(xr.load_dataset(path), RESULT)
    for content in damaged(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged|not a whole"):
            bp.load(path)


def test_damage_to_an_archive_is_refused_or_changes_nothing(tmp_path):
    study_of(log_of(DENSE)).save(path := tmp_path / "study")
    whole, refused = read_archive(path, "study"), 0
    for content in damaged(path.read_bytes(), 1000):
        path.write_bytes(content)
        try:
            np.testing.assert_equal(read_archive(path, "study"), whole)
        except ValueError as error:
            refused += "not a whole saved study" in str(error)
    assert refused > 500


def test_a_study_replaces_only_episodes_that_it_holds(tmp_path):
    first, second, third = (log_of(DENSE, 10, start) for start in (0, 10, 20))
    study_of(first).save(path := tmp_path / "study")
    one, other = bp.Study.load(path), bp.Study.load(path)
    one.tell(second)
    one.save(path)
    other.tell(third)
    for loser in (other, study_of(), study_of(first), study_of(first, second.assign(reward=0.0), third)):
        with pytest.raises(FileExistsError, match="holds 20 episodes.*overwrite=True"):
            loser.save(path)
    other.tell(second)
    other.save(path)
    assert bp.Study.load(path).episodes == 30
    study_of().save(path, overwrite=True)
    assert bp.Study.load(path).episodes == 0 and list(tmp_path.iterdir()) == [path]


def test_a_study_with_unnamed_episodes_can_replace_each_of_its_earlier_saves(tmp_path):
    study = study_of()
    for start, name in enumerate("abcabca"):
        study.tell(log_of(DENSE, 3, start).drop(columns="episode"))
        study.save(tmp_path / name)
        study = bp.Study.load(tmp_path / name)
    assert study.episodes == 21


def test_a_study_does_not_replace_a_file_of_another_kind(tmp_path):
    log_of(DENSE).to_csv(path := tmp_path / "log.csv")
    with pytest.raises(FileExistsError, match="left as it is"):
        study_of().save(path)
    assert path.read_text().startswith(",episode")


_HOLDER = """
import sys
from bayes_pips.io.files import holding
with holding(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_one_job_holds_a_folder_until_it_ends_or_dies(tmp_path):
    options = {"episodes": 5, "seeds": 1, "folder": tmp_path, "progress": False}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parent.parent}
    with subprocess.Popen([sys.executable, "-c", _HOLDER, tmp_path], **pipes) as holder:
        try:
            holder.stdout.readline()
            with pytest.raises(BlockingIOError, match="in use by another job"):
                bp.simulate(DENSE, bp.agents.Uniform(), **options)
        finally:
            holder.kill()
    assert bp.simulate(DENSE, bp.agents.Uniform(), **options)["episode"][-1] == 5
    with holding(tmp_path / file_name("dense")), pytest.raises(BlockingIOError):
        bp.sweep({"dense": DENSE}, bp.agents.Uniform(), **options)
