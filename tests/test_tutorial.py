"""Runs every command of the tutorial and the recipes, shortened, with the stand-in as the Editor and as the builds."""

import logging
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from helpers import ROOT, free_port, saved

pytestmark = pytest.mark.needs("sh")

BUILDS = {"Game": "--scene cue --actions continuous", "Duel": "--scene duel", "Camera": "--scene cue --sensor png"}
SHORTER = {"doctor": ["--steps", 200], "eval": ["--episodes", 2], "tournament": ["--games", 2], "runs": [], "plot": []}
SHORTER |= {"shrink": ["--episodes", 48, "--keep", 0.5], "export": ["--episodes", 48], "inspect": []}
SHORTER["explain"] = ["--episodes", 2]
SHORT_TRAINING = {"checkpoint_interval": 150, "summary_freq": 150, "hyperparameters.steps_per_update": 20}
STEPS = 300  # enough for a first update
TO_BEAT_CHANCE = {"max_steps": 800, "checkpoint_interval": 800, "hyperparameters.steps_per_update": 4}


class Editor(logging.Handler):
    """Presses Play each time rltrain asks for it."""

    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.plays = []

    def emit(self, record):
        if "Listening on port" in record.getMessage():
            self.plays.append(subprocess.Popen(["Builds/Game", "--mlagents-port", str(self.port)]))


@pytest.fixture
def editor(standin, caplog):
    Path("Builds").mkdir()
    for name, options in BUILDS.items():
        build = Path("Builds", name)
        build.write_text(f'#!/bin/sh\nexec {shlex.quote(standin)} "$@" {options}\n')
        build.chmod(0o755)
    caplog.set_level(logging.INFO, "rltrain")
    editor = Editor()
    logging.getLogger("rltrain").addHandler(editor)
    yield editor
    logging.getLogger("rltrain").removeHandler(editor)
    for play in editor.plays:
        play.kill()
        play.wait()


def follow(page, cli, editor, first_training=None):
    """Saves each YAML block under the file name in the text before it, and runs each line of each `sh` block."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    for name, config in re.findall(r"`(\w+\.yaml)`:\n\n```yaml\n(.*?)```", text, re.S):
        Path(name).write_text(config)
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.S)).splitlines():
        program, *words = shlex.split(line.removeprefix("xvfb-run --auto-servernum "))  # the stand-in needs no screen
        assert program == "rltrain"
        if words[0] in SHORTER:
            words += SHORTER[words[0]]
        else:
            settings = SHORT_TRAINING | {"max_steps": 2 * STEPS if "--resume" in words else STEPS}
            settings |= first_training or {}
            first_training = None
            words += [f"--set=behaviors.*.{key}={value}" for key, value in settings.items()]
        if words[0] not in ("runs", "plot", "inspect"):
            words += [f"--set=env_settings.editor_port={editor.port}"]
        result = cli(*words)
        assert result.code == 0, f"{line}\n{result.err}"


def test_the_tutorial_trains_resumes_and_scores_in_the_editor(cli, editor):
    follow("tutorial.md", cli, editor)
    assert len(editor.plays) == 5
    assert saved("Cue", Path("results/first")).step >= 2 * STEPS
    assert Path("results/first/Cue.onnx").exists()


def test_the_recipes_run(cli, editor, mocker):
    mocker.patch.multiple("rltrain.tools.shrinking", STEPS_PER_ROUND=100, UPDATES_PER_ROUND=30)
    mocker.patch("rltrain.tools.levels.SPREAD_STEPS", 100)
    follow("recipes.md", cli, editor, TO_BEAT_CHANCE)
    assert len(list(Path("Assets/Levels").glob("Cue-level-*.onnx"))) == 3
    assert "time scale: 1\n" in Path("results/slow/run_logs/Player-0.log").read_text()
    assert "time_cost" in Path("results/hurry/run_logs/Player-0.log").read_text()
    assert saved("Cue", Path("results/quick")).settings["reward_signals"]["extrinsic"]["gamma"] == 0.995
    assert Path("night.png").exists()
    assert Path("sweep.png").exists()
    assert list(Path("explain-first").glob("Cue-episode-*.png"))
    assert Path("results/duel/Duelist.onnx").exists()
    assert Path("results/camera/Cue.onnx").exists()
