"""Only an explicit request deletes or replaces a user's files."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import rltrain
from helpers import RUN, TOY, contents, write_config


@pytest.fixture
def run(cli):
    assert cli(write_config(max_steps=20, summary_freq=10), *TOY).code == 0
    return RUN


@pytest.mark.parametrize("name", ["configuration.yaml", "renamed.yaml"])
def test_force_in_a_file_erases_no_run(cli, run, name):
    config = yaml.safe_load(Path(write_config(max_steps=10)).read_text())
    Path(name).write_text(yaml.safe_dump(config | {"checkpoint_settings": {"force": True}}))
    before = contents(run)
    assert "already holds a run" in cli(name, *TOY).err
    with pytest.raises(rltrain.UserError, match="already holds a run"):
        rltrain.train(name, TOY[1])
    assert contents(run) == before
    assert cli(name, *TOY, "--force").code == 0
    assert contents(run) != before


def test_a_plot_replaces_only_files_that_it_wrote_or_that_were_named(cli, run):
    def plot(*words):
        return cli("plot", run, "--tag", "Environment/Episode Length", *words).out.split()

    own = {Path(name): b"level,score\r\n1,7\r\n" for name in ("scores.csv", "curves.png", "curves.rltrain.csv")}
    for path, data in own.items():
        path.write_bytes(data)
    for _ in range(2):
        assert plot("--out", "scores.png") == ["scores.png", "scores.rltrain.csv"]
        assert plot() == ["curves.rltrain.png", "curves.rltrain.rltrain.csv"]
    assert {path: path.read_bytes() for path in own} == own
    assert plot("--out", "scores.csv") == ["scores.csv"]
    assert Path("scores.csv").read_bytes() == Path("scores.rltrain.csv").read_bytes()


def test_a_model_that_is_all_that_is_left_of_a_run_is_not_replaced(cli):
    RUN.mkdir(parents=True)
    (model := RUN / "Toy.onnx").write_text("the only copy")
    assert "Training would replace" in cli(write_config(max_steps=10), *TOY).err
    assert model.read_text() == "the only copy"
    assert cli(write_config(max_steps=10), *TOY, "--force").code == 0


def test_the_export_of_a_lone_checkpoint_stays_in_its_folder(cli, run):
    Path("downloads").mkdir()
    shutil.copy(run / "Toy/checkpoint.pt", "downloads")
    Path("downloads.onnx").write_text("mine")
    assert cli("export", "downloads/checkpoint.pt").out.split() == [str(Path("downloads/checkpoint.onnx"))]
    assert Path("downloads.onnx").read_text() == "mine"


def test_a_checkpoint_whose_step_is_a_path_is_refused(cli, run):
    torch.save(torch.load(run / "Toy/checkpoint.pt") | {"step": "0/../../x"}, run / "Toy/checkpoint.pt")
    assert "is not a checkpoint" in cli("--resume").err


@pytest.mark.needs("symlinks")
def test_listing_runs_does_not_empty_the_target_of_a_linked_lock(cli, run):
    (notes := Path("notes.txt").absolute()).write_text("mine")
    (run / ".lock").unlink(missing_ok=True)
    (run / ".lock").symlink_to(notes)
    assert "finished" in cli("runs").out
    assert notes.read_text() == "mine"
