"""`--export-to` keeps the model to ship in the Unity project."""

import os
from pathlib import Path

import pytest

import lever
import rltrain
from helpers import RUN, SCRIPT, contents, write_config
from holding import Holder

MODELS = Path("Assets/Models")
MODEL = MODELS / "Toy.onnx"
BEST = RUN / "Toy/best.onnx"


@pytest.fixture(autouse=True)
def project(in_own_folder, monkeypatch):
    lever.script_weights(monkeypatch, lambda step: 0.999 if 40 < step <= 80 else 0.001)
    Path("Assets").mkdir()


def train(max_steps=120, callbacks=(), **saving):
    """Only its model of step 80 is good."""
    overrides = {f"checkpoint_settings.{key}": value for key, value in ({"export_to": str(MODELS)} | saving).items()}
    overrides["evaluation.every_steps"] = 40
    lever.train(lever.NAME, overrides, callbacks, max_steps=max_steps, checkpoint_interval=40, keep_checkpoints=0)


def test_the_project_gets_each_model_whole_and_nothing_else(monkeypatch, capsys):
    MODELS.mkdir()
    (meta := MODELS / "Toy.onnx.meta").write_text("guid: 1")
    seen = []
    replace = os.replace

    def watch(draft, path):
        if Path(path) == MODEL:
            seen.append(sorted(each.name for each in MODELS.iterdir() if each.suffix != ".tmp"))
        replace(draft, path)

    monkeypatch.setattr(os, "replace", watch)
    train()
    assert seen == [[meta.name]] + [[MODEL.name, meta.name]] * (len(seen) - 1)
    deliveries = len(seen)
    assert contents(MODELS) == {MODEL: BEST.read_bytes(), meta: b"guid: 1"}
    assert MODEL.read_bytes() == (RUN / "Toy.onnx").read_bytes()
    assert f"{MODEL} is the same model" in capsys.readouterr().out
    train(max_steps=160, resume=True)
    assert len(seen) == deliveries  # Unity has nothing to import again
    assert not any(RUN.rglob("replaced-*"))


def test_a_run_with_no_best_model_gives_its_latest(cli):
    result = cli(write_config(max_steps=3), *SCRIPT, "--export-to", MODELS)
    assert not BEST.exists()
    assert MODEL.read_bytes() == (RUN / "Toy.onnx").read_bytes()
    assert "from step 5 (not evaluated)" in result.out


def test_a_finished_run_delivers_on_a_resume_and_a_rollback_takes_it_back():
    train(export_to=None)
    train(resume=True)
    assert MODEL.read_bytes() == BEST.read_bytes()
    train(resume=True, checkpoint="40", max_steps=40)
    assert MODEL.read_bytes() == (RUN / "Toy/Toy-40.onnx").read_bytes()


def test_a_model_that_was_there_is_kept_in_the_runs_folder():
    MODELS.mkdir()
    MODEL.write_bytes(b"a week of training")
    train()
    assert [each.read_bytes() for each in RUN.glob("Toy/replaced-*.onnx")] == [b"a week of training"]


def test_a_model_that_unity_holds_is_replaced_at_the_next_save(monkeypatch, caplog):
    holder = Holder(monkeypatch)

    class Unity(rltrain.Callback):
        def on_episode(self, behavior, step, reward, length):
            if step == 50:
                holder.hold("Models/Toy.onnx")
            if step == 100:
                holder.release()

    train(callbacks=[Unity()])
    assert "Toy.onnx is open in another program" in caplog.text
    assert contents(MODELS) == {MODEL: BEST.read_bytes()}


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("Game/Assets/Models", "there is no"),
        ("config.yaml", "names a file"),
        ("config.yaml/Models", "there is no"),
        ("Assets/Toy.onnx", "names a file"),
        ("results/ppo", "the run's own folder"),
    ],
)
def test_a_bad_folder_is_refused_before_the_editor_is_waited_for(cli, folder, words):
    result = cli(write_config(), "--export-to", folder, "--timeout-wait", 1)
    assert result.code == 2
    assert words in result.err
    assert sorted(map(str, Path().rglob("*"))) == ["Assets", "config.yaml"]


def test_a_folder_that_cannot_be_written_to_is_refused(cli, mocker):
    mocker.patch.object(Path, "touch", side_effect=PermissionError(13, "Access is denied"))
    assert "cannot be written to: Access is denied" in cli(write_config(), "--export-to", MODELS).err
