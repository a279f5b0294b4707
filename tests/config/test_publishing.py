"""Only settings that cannot hold a secret leave the machine."""

import json
import socket
from pathlib import Path

import pytest
import torch
import yaml
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

import rltrain
from helpers import ROOT, small
from rltrain.config.loading import load_config, to_yaml
from rltrain.report.tensorboard import read_scalars
from rltrain.tools.hub import files_to_publish

SECRET = "h4nter2"


def public(*arguments):
    from rltrain.config import publishing

    return publishing.public(*arguments)


@pytest.mark.parametrize(
    "config",
    [
        {"env_settings": {"env_kwargs": {"pwd": SECRET, "pin": 424242, SECRET: True, "seed": 424242}}},
        {"env_settings": {"env_args": ["--key", SECRET, 424242]}},
        {"env_settings": {"env_path": f"remote://me:p@{SECRET}@host"}},
        {"env_settings": {"env_path": f"C:/Users/{SECRET}/Game.exe", "import_paths": [SECRET]}},
        {"env_settings": {"wrappers": [{"mine:Login": {"pin": 424242}}]}},
        {"env_settings": {"wrappers": [{"gymnasium.wrappers.RecordVideo": {"video_folder": SECRET}}]}},
        {"cluster_settings": {"ray": SECRET}, "checkpoint_settings": {"export_to": SECRET, "run_id": SECRET}},
        {"behaviors": {"A": {"hyperparameters": {"demo_path": SECRET, "pin": 424242, SECRET: None}}}},
        {"environment_parameters": {"size": {"curriculum": [{"name": SECRET, "value": 1}]}}},
        {SECRET: {"seed": 424242}},
    ],
    ids=lambda config: str(config)[:60],
)
def test_free_text_and_the_envs_arguments_are_withheld(config):
    kept, withheld = public(config)
    assert withheld
    assert SECRET not in f"{kept} {withheld}"
    assert "424242" not in str(kept)


def test_only_what_is_named_is_included():
    config = {"env_settings": {"env_kwargs": {"size": 5, "pwd": SECRET}, "env_args": [SECRET]}}
    assert public(config, ["env_settings.env_kwargs.size"])[0] == {"env_settings": {"env_kwargs": {"size": 5}}}
    assert public(config, ["env_settings.*"]) == (config, [])


@pytest.mark.parametrize("file", sorted(ROOT.glob("config/*/*.yaml"))[::3], ids=lambda file: file.stem)
def test_hyperparameters_are_published_and_still_load(file):
    kept, withheld = public(yaml.safe_load(to_yaml(load_config(file))))
    assert [
        key for key in withheld if not key.startswith("env_settings") and not key.endswith(("_path", ".name"))
    ] == []
    load_config(kept)


def test_no_file_of_a_push_repeats_what_is_withheld():
    first = rltrain.train({"behaviors": {"Toy": small(max_steps=20)}}, "toy:hybrid", run_id=f"first-{SECRET}")
    behavior = small(max_steps=200, summary_freq=20, score_episodes=2, init_path=str(first / "Toy/checkpoint.pt"))
    overrides = {"env_settings.env_args": [SECRET], "env_settings.env_kwargs.sensor": "vector"}
    run = rltrain.train({"behaviors": {"Toy": behavior}}, "toy:hybrid", run_id=SECRET, overrides=overrides)
    with SummaryWriter(run / "Toy") as writer:  # as mlagents-learn does
        writer.add_text("Hyperparameters", f"demo_path: {SECRET}")
        writer.file_writer.add_summary(hparams({"token": SECRET}, {})[1])  # as a plugin's stats writer may
    [theirs] = (run / "Toy").glob(f"events.*.{socket.gethostname()}.*")
    theirs.rename(theirs.with_name(f"events.out.tfevents.1700000000.{SECRET}.local.12.0"))
    (run / "run_logs/timers.json").write_text(json.dumps({"command_line_arguments": SECRET}))

    files = files_to_publish(run, "me/agent")
    assert [name for name, data in files.items() if SECRET.encode() in data or SECRET in name] == []
    for name, data in files.items():
        Path("pulled", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pulled", name).write_bytes(data)
    assert read_scalars(Path("pulled/Toy")) == read_scalars(run / "Toy") != {}
    ours, theirs = (torch.load(Path(each, "Toy/checkpoint.pt"))["trainer"]["policy"] for each in (run, "pulled"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert rltrain.evaluate("pulled", "toy:hybrid", episodes=2)["Toy"].episodes == 2
