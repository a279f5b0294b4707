"""`rltrain record` writes demos and GIFs."""

from PIL import Image
from pytest import approx

from helpers import REACH, RUN, saved, write_config
from rltrain.demos.sources import read_recordings
from rltrain.play.actor import Actor


def test_record_writes_whole_episodes_of_the_policy(cli, standin):
    cli(write_config("Cue"), "--env", standin, "--env-args", "--scene", "cue", "--delay", 2, "--actions", "hybrid")
    assert cli("record", RUN, "--out", "new/a.demo", "--episodes", 15).code == 0
    (read,) = read_recordings("new/a.demo")
    assert read.steps.status.tolist() == [0, 0, 0, 1] * 15
    policy = saved("Cue").policy()
    deciding = read.steps.status == 0
    replayed = Actor(policy).act(policy, read.steps[deciding], True, False)
    assert read.actions.continuous[deciding] == approx(replayed.env_continuous, abs=1e-6)


def test_a_gif_comes_from_the_rendering_or_a_camera(cli, standin):
    cli(write_config(max_steps=0), *REACH, "--run-id", "drawn")
    scene = ("--scene", "cue", "--sensor", "png", "--delay", 1)
    cli(write_config(None, max_steps=0), "--run-id", "camera", "--env", standin, "--env-args", *scene)
    cli(write_config(max_steps=0), "--run-id", "blind", "--env", "toy:discrete")
    for name, code in {"drawn": 0, "camera": 0, "blind": 2}.items():
        assert cli("record", f"results/{name}", "--out", f"{name}.gif", "--episodes", 2, "--sample").code == code
    assert Image.open("drawn.gif").n_frames > 30
    assert Image.open("camera.gif").n_frames == 4
    assert (255, 40, 40) in [color for _, color in Image.open("camera.gif").convert("RGB").getcolors()]
