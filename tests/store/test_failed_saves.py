"""A save that fails costs no earlier checkpoint."""

import errno
import os

import pytest

from helpers import RUN, SCRIPT, contents, longer, saved, scalars, write_config
from rltrain.export.onnx import ExportError


def test_kill_9_in_the_middle_of_a_save(spawn, cli):
    dies_in_the_second_save = """
import os, psutil
def fsync(number):
    if all(os.path.exists("results/ppo/" + name) for name in ("Toy.onnx", "Toy/checkpoint.pt.unfinished")):
        os.ftruncate(number, 100)
        psutil.Process().kill()
os.fsync = fsync"""
    config = write_config(checkpoint_interval=100)
    spawn(config, *SCRIPT, prelude=dies_in_the_second_save).finish()
    assert (RUN / "Toy/checkpoint.pt.unfinished").stat().st_size == 100
    code, _, err = cli(config, *SCRIPT, "--resume")
    assert code == 0
    assert "from step 100" in err
    assert "cut short" not in err
    assert list(RUN.rglob("*.unfinished")) == []
    assert [step for step, _ in scalars(RUN / "Toy")["Environment/Episode Length"]] == [100, 200, 300]


@pytest.mark.needs("rlimit")
def test_a_full_disk_keeps_earlier_checkpoints_whole(cli, spawn):
    cli(config := write_config(checkpoint_interval=100), *SCRIPT)
    before = contents(RUN / "Toy")
    no_room_for_checkpoints = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))"
    run = spawn(config, *SCRIPT, *longer(500), prelude=no_room_for_checkpoints)
    assert run.finish() == 1
    assert "Traceback" not in run.output
    assert "step 500, reward" in run.output
    assert f"{os.strerror(errno.EFBIG)}. Earlier checkpoints are intact" in run.output
    assert before.items() <= contents(RUN / "Toy").items()


def test_a_failing_export_is_reported_at_the_start_and_never_ends_training(cli, mocker):
    mocker.patch("rltrain.store.saver.to_onnx", side_effect=ExportError("No such operator."))
    code, out, err = cli(write_config(max_steps=100), *SCRIPT)
    assert code == 0
    assert err.count("cannot be exported: No such operator.") == 4  # at the start, the save, and twice with its score
    assert saved().step == 100
    assert "model to ship" not in out
