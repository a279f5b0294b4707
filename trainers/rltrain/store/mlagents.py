"""Converts checkpoints of `mlagents-learn`. They hold only tensors, so sensors and settings are inferred."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from rltrain.algorithms.base.factory import build_policy
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import BehaviorConfig
from rltrain.errors import UserError
from rltrain.export.model_file import read_model, sensors_of
from rltrain.networks.critics import ValueNetwork
from rltrain.networks.normalizer import Normalizer
from rltrain.specs import ActionSpec, BehaviorSpec, ObservationSpec
from rltrain.store.checkpoint import Checkpoint
from rltrain.transfer.growing import Misfit
from rltrain.transfer.matching import match

_HIDDEN = "network_body._body_endoder."
_PROCESSOR = r"network_body\.observation_encoder\.processors\.\d+\."
# Identifies an image encoder by the output channels and the kernel size of its first layer.
_ENCODER_BY_KERNEL = {
    (16, 8): "simple",
    (32, 8): "nature_cnn",
    (35, 3): "match3",
    (16, 3): "resnet",
}
_BEFORE_0_26 = "network_body.linear_encoder."  # the hidden layers' prefix in older releases
_SENSES = "network_body.observation_encoder."
# Maps each part of an rltrain network to its prefix in ML-Agents. Within a part, both order the layers alike.
_PLACES = {
    r"body\.senses\.images\.(\d+)\.": _SENSES + r"processors.\1.",
    r"body\.senses\.entities\.own\.": _SENSES + "x_self_encoder.",
    r"body\.senses\.entities\.pooling\.(q|k|v|out)[a-z]*\.": _SENSES + r"rsa.fc_\1.",
    r"body\.hidden\.": "network_body._body_endoder.",
    r"body\.recurrent\.": "network_body.lstm.",
    r"mean\.": "action_model._continuous_distribution.mu.",
    r"(log_std|std_head\.)": "action_model._continuous_distribution.log_sigma",
}


def convert(data: dict[str, Any], path: Path, spec: BehaviorSpec, new: BehaviorConfig | None = None) -> Checkpoint:
    """Return the policy in `data` as a checkpoint of rltrain. `spec` is what the policy was trained on.

    Given the config of a `new` run, the critic is converted too, if it has an output for each of that run's signals.
    """
    config = config_of(data, path)
    config = attrs.evolve(config, reward_signals=(new or config).reward_signals)
    signals = sorted(config.reward_signals)
    policy = build_policy(spec, config)
    try:
        policy.load_state_dict(_translated(policy, data["Policy"], spec, signals), strict=False)
    except Misfit as error:
        raise refusal(path, error) from error
    parts = {"policy": policy.state_dict()}
    with contextlib.suppress(Misfit), torch.random.fork_rng(devices=[]):
        critic = _translated(ValueNetwork(policy, len(signals)), data.get("Optimizer:critic", {}), spec, signals)
        parts["critic"] = critic | {name: each for name, each in parts["policy"].items() if ".normalizer." in name}
    return Checkpoint(path.absolute().parent.name, step_of(data) or 0, spec, attrs.asdict(config), parts, {})


def refusal(path: Path, error: Misfit) -> UserError:
    return UserError(
        f"The ML-Agents checkpoint {path} does not fit this behavior: {error}. Use the trainer_type and "
        "network_settings of its configuration.yaml. If the sensors have changed, its .onnx file must be next to it."
    )


def step_of(data: dict[str, Any]) -> int | None:
    return next(map(int, data.get("global_step", {}).values()), None)


def config_of(data: dict[str, Any], path: Path) -> BehaviorConfig:
    """Infer the network settings from an ML-Agents policy's weights, as a killed run has no configuration.yaml."""
    theirs = data["Policy"]
    if any(key.startswith(_BEFORE_0_26) for key in theirs):
        raise UserError(
            f"The ML-Agents checkpoint {path} is too old: mlagents 0.25 or earlier wrote it, and rltrain reads 0.26 "
            "and later. Train from scratch, or record a demo of the old model in Unity and clone it with "
            "trainer_type: bc."
        )
    hidden = {key: each for key, each in theirs.items() if key.startswith(_HIDDEN) and ".hypernet." not in key}
    biases = [each for key, each in hidden.items() if key.endswith(".bias")]
    if not biases:
        raise UserError(f"The policy in {path} has no hidden layers, so it cannot be read. Play its .onnx file.")
    network: dict[str, Any] = {
        "hidden_units": len(biases[0]),
        "num_layers": len(biases),
        "normalize": any(key.endswith(".running_mean") for key in theirs),
        "goal_conditioning_type": "hyper" if _goal_size(theirs) else "none",
    }
    kernel = next((each for key, each in theirs.items() if re.match(_PROCESSOR, key) and each.ndim == 4), None)
    first_layer = () if kernel is None else (len(kernel), kernel.shape[2])
    network["vis_encode_type"] = _ENCODER_BY_KERNEL.get(first_layer, "fully_connected")  # type: ignore[arg-type]
    if (recurrent := theirs.get("network_body.lstm.lstm.weight_hh_l0")) is not None:
        network["memory"] = {"memory_size": 2 * recurrent.shape[1]}
    is_squashed = any(key.endswith("log_sigma.weight") for key in theirs)
    return behavior_from_dict({"trainer_type": "sac" if is_squashed else "ppo", "network_settings": network}, "")


def trained_spec(data: dict[str, Any], path: Path, live: BehaviorSpec, config: BehaviorConfig) -> BehaviorSpec:
    """Work out the sensors and actions that the policy was trained on. The game may have changed since, to `live`.

    The old sensors have no names. Each takes its scale and its goal flag from the matching sensor of `live`.
    """
    theirs = data["Policy"]
    branches = [len(each) for key, each in theirs.items() if re.fullmatch(r"action_model\..*branches\.\d+\.bias", key)]
    actions = ActionSpec(len(theirs.get("action_model._continuous_distribution.mu.bias", ())), tuple(branches))
    sensors = list(map(ObservationSpec, _exported_shapes(path) or _guessed_shapes(theirs, live)))
    for index, kept in match(BehaviorSpec(tuple(sensors), actions), live, config.init_map).sensors.items():
        now = live.observations[index]
        sensors[kept.old] = attrs.evolve(sensors[kept.old], is_goal=now.is_goal, scale=now.scale)
    return with_goals(data, path, BehaviorSpec(tuple(sensors), actions))


def with_goals(data: dict[str, Any], path: Path, spec: BehaviorSpec) -> BehaviorSpec:
    """Mark the goal sensors in `spec`, if it marks none.

    They are those whose sizes add up to the policy's goal input.
    """
    goal_size = _goal_size(data["Policy"])
    if not goal_size or any(each.is_goal for each in spec.observations):
        return spec
    width = config_of(data, path).network_settings.hidden_units
    sizes = [{"vector": each.shape[0], "image": width}.get(each.kind, 0) for each in spec.observations]
    choices = itertools.product(*([False, True] if size else [False] for size in sizes))
    fitting = [each for each in choices if sum(itertools.compress(sizes, each)) == goal_size]
    if len(fitting) != 1:
        raise UserError(
            f"{path} does not say which sensors are goals. Load it with --initialize-from, in a scene that has "
            "those goal sensors. With max_steps: 0, that only exports it."
        )
    pairs = zip(spec.observations, fitting[0], strict=True)
    return attrs.evolve(spec, observations=tuple(attrs.evolve(each, is_goal=is_goal) for each, is_goal in pairs))


def _exported_shapes(path: Path) -> list[tuple[int, ...]] | None:
    """Read the sensors' shapes from the ONNX file beside the checkpoint or beside its folder, if there is one."""
    for file in (path.with_suffix(".onnx"), Path(f"{path.parent.resolve()}.onnx")):
        with contextlib.suppress(UserError):
            if sensors := sensors_of(read_model(file)):
                return [each.shape for each in sensors]
    return None


def _guessed_shapes(theirs: dict[str, Tensor], live: BehaviorSpec) -> list[tuple[int, ...]]:
    """Infer the sensors' shapes from the normalizers' sizes, or from the first layer. Defaults to those of `live`."""
    sizes = [(len(each),) for key, each in theirs.items() if key.endswith(".running_mean")]
    has_only_vectors = not any(re.match(_PROCESSOR, key) and ".normalizer." not in key for key in theirs)
    shapes = [each.shape for each in live.observations]
    first_layer = next((each for key, each in theirs.items() if key.startswith(_HIDDEN) and each.ndim == 2), None)
    if has_only_vectors and sizes:
        return list(sizes)
    if has_only_vectors and len(shapes) == 1 and first_layer is not None and not _goal_size(theirs):
        return [(first_layer.shape[1],)]
    return shapes


def _goal_size(theirs: dict[str, Tensor]) -> int:
    return next((each.shape[1] for key, each in theirs.items() if key.endswith("hypernet.0.weight")), 0)


def _translated(module: Any, theirs: dict[str, Tensor], spec: BehaviorSpec, signals: list[str]) -> dict[str, Tensor]:
    """Return ML-Agents' tensors under the names that `module` has for them. Raises `Misfit`."""
    lists = [index for index, sensor in enumerate(spec.observations) if sensor.kind == "entities"]
    places = _PLACES | {
        rf"body\.senses\.entities\.entities\.{n}\.": f"{_SENSES}processors.{i}." for n, i in enumerate(lists)
    }
    ours_by_place: dict[str, list[str]] = {}
    for name, _ in module.named_parameters():
        for pattern, place in places.items():
            if match := re.match(pattern, name):
                ours_by_place.setdefault(match.expand(place), []).append(name)

    state = _normalizer_state(module.body.normalizer, theirs)
    for place, names in ours_by_place.items():
        found = [key for key in theirs if key.startswith(place)]
        if len(found) != len(names):
            raise Misfit(f"it has {len(found)} tensors in {place.strip('.')}, where {len(names)} are needed")
        state |= {name: theirs[key] for name, key in zip(names, _in_our_order(found), strict=True)}
    for kind in ("weight", "bias"):
        if branches := [theirs[key] for key in theirs if re.fullmatch(rf"action_model\..*branches\.\d+\.{kind}", key)]:
            state[f"logits.{kind}"] = torch.cat(branches)
        heads = [theirs.get(f"value_heads.value_heads.{name}.{kind}") for name in signals]
        if isinstance(module, ValueNetwork) and None not in heads:
            state[f"head.{kind}"] = torch.cat(heads)  # type: ignore[arg-type]
    _require_complete(module, state, theirs)
    return state


def _in_our_order(keys: list[str]) -> list[str]:
    """Sort ML-Agents' tensor names into rltrain's order: ResNet's dense layer last, and a hypernetwork's bias first."""
    conditioned = {key.partition("hypernet")[0] + "bias" for key in keys if "hypernet" in key}
    return sorted(keys, key=lambda key: -1 if key in conditioned else ".dense." in key)


def _normalizer_state(normalizer: Normalizer, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    pattern = re.escape(_SENSES) + r"processors\.(\d+)\.normalizer\.running_mean"
    indices = [int(match[1]) for key in theirs if (match := re.fullmatch(pattern, key))]
    if indices != list(map(int, normalizer.moments)):
        raise Misfit(f"it was trained with normalize: {str(bool(indices)).lower()}, or on other sensors")
    for index in indices:
        source = f"{_SENSES}processors.{index}.normalizer."
        target = f"body.senses.normalizer.moments.{index}."
        count = theirs[source + "normalization_steps"]
        variance = theirs[source + "running_variance"] / count  # ML-Agents keeps the sum of squares
        values = {
            "count": count,
            "mean": theirs[source + "running_mean"],
            "variance": variance,
            "std": variance.sqrt(),
        }
        state |= {target + name: value for name, value in values.items()}
    return state


def _require_complete(module: nn.Module, state: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if name not in state or state[name].shape != parameter.shape:
            found = list(state[name].shape) if name in state else "none"
            raise Misfit(f"{name} must be {list(parameter.shape)}, and it has {found}")
    own = module.state_dict()
    if misfit := next((name for name in state if name not in own or own[name].shape != state[name].shape), None):
        raise Misfit(f"its {misfit} has no place here")
    if any(key.startswith("network_body.lstm.") for key in theirs) and not module.get_submodule("body").memory_size:
        raise Misfit("it was trained with memory")
