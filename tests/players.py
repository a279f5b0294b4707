"""Scripted players as ONNX files, and run folders as `mlagents-learn` leaves them."""

import json
import math
from pathlib import Path

import torch
import yaml

from helpers import small
from rltrain import ActionSpec, StochasticPolicy
from rltrain.config import trust
from rltrain.config.settings import NetworkSettings
from rltrain.export.onnx import to_onnx
from rltrain_mocks import mock_spec

DUEL = mock_spec(ActionSpec(0, (4,)), [(5,)])
GAIN = 20.0  # from where the hidden layer's activation is the identity


@torch.no_grad()
def make_guess(policy, accuracy):
    """Has a policy with one layer name the duel's cue with this chance."""
    hidden = next(each for each in policy.body.hidden.modules() if isinstance(each, torch.nn.Linear))
    for layer, gain in ((hidden, GAIN), (policy.logits, math.log(3 * accuracy / (1 - accuracy)) / GAIN)):
        layer.weight.copy_(gain * torch.eye(*layer.weight.shape))
        layer.bias.zero_()
    return policy


def guesser(accuracy):
    return make_guess(StochasticPolicy(DUEL, NetworkSettings(hidden_units=4, num_layers=1)), accuracy)


def write_model(path, policy):
    Path(path).write_bytes(to_onnx(policy))
    return path


def write_mlagents_run(run, accuracies, env_path, *env_args, behavior="Duelist"):
    """With a checkpoint of a guesser at each step in `accuracies`. Its curriculum has reached the second lesson."""
    folder = Path(run) / behavior
    folder.mkdir(parents=True)
    for step, accuracy in accuracies.items():
        policy = guesser(accuracy)
        weights = dict(policy.named_parameters())
        places = ["network_body._body_endoder.seq_layers.0", "action_model._discrete_distribution.branches.0"]
        names = [f"{place}.{kind}" for place in places for kind in ("weight", "bias")]
        state = dict(zip(names, map(torch.detach, weights.values()), strict=True))
        data = {"Policy": state, "global_step": {"_GlobalSteps__global_step": torch.tensor([step])}}
        for name in (f"{behavior}-{step}.pt", "checkpoint.pt"):
            torch.save(data, folder / name)
        for path in (folder / f"{behavior}-{step}.onnx", Path(run) / f"{behavior}.onnx"):
            write_model(path, policy)
    signals = {"extrinsic": {}, "gail": {"demo_path": "gone.demo"}}
    first = {"name": "a", "value": 1, "completion_criteria": {"behavior": behavior, "threshold": 1}}
    config = {
        "behaviors": {behavior: small(network_settings={"hidden_units": 4}, reward_signals=signals)},
        "env_settings": {"env_path": env_path, "env_args": list(env_args) or None, "seed": -1},
        "environment_parameters": {"size": {"curriculum": [first, {"name": "b", "value": 2}]}},
    }
    (Path(run) / "configuration.yaml").write_text(yaml.safe_dump(config))
    trust.agree(Path(run))  # as its user would, once
    (Path(run) / "run_logs").mkdir()
    (Path(run) / "run_logs/training_status.json").write_text(json.dumps({"size": {"lesson_num": 1}}))
