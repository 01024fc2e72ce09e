"""Compiled code that is kept between processes."""

import os
import subprocess
import sys

import pytest

import bayes_pips as bp

PROGRAM = """
import sys, jax, bayes_pips as bp
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
bp.cache_compilations(megabytes=float(sys.argv[1]))
print(bp.solve(bp.environments.moca()).value, sum(hits))
"""


def hits(folder, megabytes=10):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, "-c", PROGRAM, str(megabytes)]
    done = subprocess.run(command, env=environment | {"BAYES_PIPS_CACHE": str(folder)}, capture_output=True, text=True)
    value, count = done.stdout.split()
    assert float(value) == pytest.approx(1.8) and not done.stderr
    return int(count)


def test_a_second_process_finds_the_code_and_damage_only_costs_time(tmp_path):
    folder = tmp_path / "cache"
    assert hits(folder) == 0 and folder.stat().st_mode & 0o077 == 0
    first, second, *others = sorted(folder.glob("*-cache"))
    first.write_bytes(bytes(byte ^ (index == 900) for index, byte in enumerate(first.read_bytes())))
    # A write that was cut short.
    second.write_bytes(second.read_bytes()[:100])
    second.with_name(second.name.replace("-cache", "-atime")).unlink()
    assert hits(folder) == len(others) > 0 and second.stat().st_size > 100
    assert hits(small := tmp_path / "small", 0.02) == 0
    assert 0 < sum(entry.stat().st_size for entry in small.glob("*-cache")) <= 20_000


def test_a_folder_that_is_shared_or_cannot_be_made_is_not_used(tmp_path):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o777)
    for folder in (tmp_path, tmp_path / "file" / "cache"):
        with pytest.warns(UserWarning, match="will not be kept"):
            assert bp.cache_compilations(folder) is None
    assert [entry.name for entry in tmp_path.iterdir()] == ["file"]
