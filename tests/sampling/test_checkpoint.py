import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jmcmc
from jmcmc.sampling import checkpoint
from tests.sampling.targets import KEY, MEAN, START, assert_mean, assert_same, normal

ROOT = Path(__file__).parents[2]


def long_run(path=None):
    return jmcmc.sample(KEY, normal, START, thin=400, checkpoint=path, progress=False)


def saved_time(path):
    with np.load(path) as archive:
        return int(archive["run.time"])


def test_a_killed_run_continues_to_the_draws_of_an_unbroken_one(tmp_path):
    path = tmp_path / "runs" / "long"
    program = (
        "from jmcmc.sampling import checkpoint; checkpoint.Checkpoint.is_due = True\n"
        f"from tests.sampling.test_checkpoint import long_run; long_run({str(path)!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as child:
        while child.poll() is None and not (path.exists() and saved_time(path)):
            time.sleep(0.01)
        child.kill()
    killed_at = saved_time(path)
    continued, unbroken = long_run(path), long_run()
    assert 0 < killed_at < saved_time(path)
    assert_same((continued.draws, continued.info), (unbroken.draws, unbroken.info))


class CrashError(Exception):
    pass


@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": jmcmc.NUTS(), "num_chains": 64, "num_draws": 100, "store_draws": False}],
    ids=["default", "many streaming chains"],
)
def test_a_crash_after_every_save_changes_nothing(options, tmp_path, monkeypatch):
    save = checkpoint.Checkpoint.save
    saves = []

    def save_and_crash(self, snapshot):
        save(self, snapshot)
        saves.append(int(snapshot.time))
        raise CrashError

    monkeypatch.setattr(checkpoint.Checkpoint, "save", save_and_crash)
    while True:
        try:
            samples = jmcmc.sample(KEY, normal, START, checkpoint=tmp_path / "run", **options)
            break
        except CrashError:
            continue
    assert saves.count(0) > 1 and len(set(saves)) > 2
    assert_same(samples.guarded, jmcmc.sample(KEY, normal, START, **options).guarded)


@pytest.fixture
def finished(tmp_path):
    jmcmc.sample(KEY, normal, START, checkpoint=tmp_path / "run")
    return tmp_path / "run"


def assert_refused(path, message, **changes):
    before = path.read_bytes()
    call = {"key": KEY, "logdensity": normal, "initial_position": START} | changes
    with pytest.raises(ValueError, match=message):
        jmcmc.sample(**call, checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": jax.random.key(1)}, "has key ="),
        ({"num_draws": 2000}, "num_draws = 1000, but this call has 2000"),
        ({"num_chains": 8}, r"initial_position = shape \(4, 2\)"),
        ({"kernel": jmcmc.MAMS(target_acceptance=0.8)}, "target_acceptance = 0.9"),
        ({"args": (MEAN + 0.1,)}, "other data"),
        ({"logdensity": lambda x: 1.1 * normal(x)}, "another log density"),
        ({"record": abs}, "another record"),
        ({"record": lambda x: x[0]}, "another shape"),
    ],
)
def test_another_call_is_refused(finished, changes, message):
    assert_refused(finished, message, **changes)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b"my notes",
        lambda content: content[:20_000] + b"flipped" + content[20_007:],
    ],
)
def test_a_damaged_file_is_refused(finished, damage):
    finished.write_bytes(damage(finished.read_bytes()))
    assert_refused(finished, "truncated, damaged or not a checkpoint")


def test_a_later_format_is_refused(tmp_path):
    np.savez(tmp_path / "run.npz", header=json.dumps({"format": checkpoint.FORMAT + 1}))
    assert_refused(tmp_path / "run.npz", "newer jmcmc")


def test_a_compiled_run_cannot_save(tmp_path):
    with pytest.raises(ValueError, match="eager"):
        jax.jit(lambda key: jmcmc.sample(key, normal, START, checkpoint=tmp_path / "run"))(KEY)


def test_resumed_runs_are_saved_too(tmp_path):
    def run():
        return jmcmc.sample_until(KEY, normal, START, min_ess=6000, checkpoint=tmp_path / "run")

    first = run()
    assert (tmp_path / "run.1000").exists()
    assert_same(run().draws, first.draws)


def test_a_file_of_format_1_continues(tmp_path):
    path = shutil.copy(Path(__file__).with_name("checkpoint_format_1.npz"), tmp_path)
    done = saved_time(path)
    with np.load(path) as archive:
        stored = archive["run.storage.draws.values"]
        stride = int(archive["run.warmup.report.transitions_per_draw"])
    samples = jmcmc.sample(KEY, normal, START, num_draws=300, checkpoint=path)
    assert 0 < done // stride < 300
    assert_same(samples.draws[:, : done // stride], stored[:, : done // stride])
    assert_mean(samples.draws, MEAN)
