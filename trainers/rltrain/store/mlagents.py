"""The sensors, actions and settings that an ML-Agents policy had. Its checkpoint holds nothing but tensors."""

import contextlib
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from rltrain import registry
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import BehaviorConfig
from rltrain.errors import UserError
from rltrain.export.model_file import read_model, sensors_of
from rltrain.networks.critics import ValueNetwork
from rltrain.networks.normalizer import Normalizer
from rltrain.specs import ActionSpec, BehaviorSpec, ObservationSpec
from rltrain.transfer.growing import Misfit
from rltrain.transfer.matching import match
from rltrain.transfer.warm_start import Ancestor

_HIDDEN = "network_body._body_endoder."
_PROCESSOR = r"network_body\.observation_encoder\.processors\.\d+\."
_ENCODER_BY_FIRST_LAYER = {(16, 8): "simple", (32, 8): "nature_cnn", (35, 3): "match3", (16, 3): "resnet"}


def config_of(theirs: dict[str, Tensor]) -> BehaviorConfig:
    """One that builds the same policy."""
    hidden = {key: each for key, each in theirs.items() if key.startswith(_HIDDEN) and ".hypernet." not in key}
    biases = [each for key, each in hidden.items() if key.endswith(".bias")]
    if not biases:
        raise Misfit("it has no hidden layers")
    network: dict[str, Any] = {
        "hidden_units": len(biases[0]),
        "num_layers": len(biases),
        "normalize": any(key.endswith(".running_mean") for key in theirs),
        "goal_conditioning_type": "hyper" if _goal_size(theirs) else "none",
    }
    kernel = next((each for key, each in theirs.items() if re.match(_PROCESSOR, key) and each.ndim == 4), None)
    first_layer = () if kernel is None else (len(kernel), kernel.shape[2])
    network["vis_encode_type"] = _ENCODER_BY_FIRST_LAYER.get(first_layer, "fully_connected")  # type: ignore[arg-type]
    if (recurrent := theirs.get("network_body.lstm.lstm.weight_hh_l0")) is not None:
        network["memory"] = {"memory_size": 2 * recurrent.shape[1]}
    is_squashed = any(key.endswith("log_sigma.weight") for key in theirs)
    return behavior_from_dict({"trainer_type": "sac" if is_squashed else "ppo", "network_settings": network}, "")


def actions_of(theirs: dict[str, Tensor]) -> ActionSpec:
    branches = [len(each) for key, each in theirs.items() if re.fullmatch(r"action_model\..*branches\.\d+\.bias", key)]
    return ActionSpec(len(theirs.get("action_model._continuous_distribution.mu.bias", ())), tuple(branches))


def exported_shapes(path: Path) -> list[tuple[int, ...]] | None:
    """Each sensor's, from the model that ML-Agents wrote beside the checkpoint, or beside its folder."""
    for file in (path.with_suffix(".onnx"), Path(f"{path.parent.resolve()}.onnx")):
        with contextlib.suppress(UserError):
            if sensors := sensors_of(read_model(file)):
                return [each.shape for each in sensors]
    return None


def guessed_shapes(theirs: dict[str, Tensor], live: BehaviorSpec) -> list[tuple[int, ...]]:
    """With no model to read. Normalizers show each vector's size, and the first layer only their sum."""
    sizes = [(len(each),) for key, each in theirs.items() if key.endswith(".running_mean")]
    has_only_vectors = not any(re.match(_PROCESSOR, key) and ".normalizer." not in key for key in theirs)
    shapes = [each.shape for each in live.observations]
    first_layer = next((each for key, each in theirs.items() if key.startswith(_HIDDEN) and each.ndim == 2), None)
    if has_only_vectors and sizes:
        return list(sizes)
    if has_only_vectors and len(shapes) == 1 and first_layer is not None and not _goal_size(theirs):
        return [(first_layer.shape[1],)]
    return shapes


def spec_of(
    theirs: dict[str, Tensor], shapes: list[tuple[int, ...]], live: BehaviorSpec, config: BehaviorConfig
) -> BehaviorSpec:
    """Its sensors have no names. Each is a goal, and has a scale, as the one of `live` that it became."""
    spec = BehaviorSpec(tuple(map(ObservationSpec, shapes)), actions_of(theirs))
    sensors = list(spec.observations)
    for index, kept in match(spec, live, config.init_map).sensors.items():
        now = live.observations[index]
        sensors[kept.old] = attrs.evolve(sensors[kept.old], is_goal=now.is_goal, scale=now.scale)
    goal_size = _goal_size(theirs)
    if goal_size and not any(each.is_goal for each in sensors):
        if shapes.count((goal_size,)) != 1:
            raise UserError("It had a goal, and it is unclear which sensor that was. Keep the goal for this run.")
        sensors = [attrs.evolve(each, is_goal=each.shape == (goal_size,)) for each in sensors]
    return attrs.evolve(spec, observations=tuple(sensors))


def _goal_size(theirs: dict[str, Tensor]) -> int:
    return next((each.shape[1] for key, each in theirs.items() if key.endswith("hypernet.0.weight")), 0)


_BEFORE_0_26 = "network_body.linear_encoder."  # where the hidden layers were until then
_SENSES = "network_body.observation_encoder."
# The parts of our modules, each with where ML-Agents keeps it. Within a part, layers are in the same order.
_PLACES = {
    r"body\.senses\.images\.(\d+)\.": _SENSES + r"processors.\1.",
    r"body\.senses\.entities\.own\.": _SENSES + "x_self_encoder.",
    r"body\.senses\.entities\.pooling\.(q|k|v|out)[a-z]*\.": _SENSES + r"rsa.fc_\1.",
    r"body\.hidden\.": "network_body._body_endoder.",
    r"body\.recurrent\.": "network_body.lstm.",
    r"mean\.": "action_model._continuous_distribution.mu.",
    r"(log_std|std_head\.)": "action_model._continuous_distribution.log_sigma",
}


def load(trainer: Trainer, data: dict[str, Any], path: Path) -> None:
    """The policy, and a separate critic if the checkpoint has one that fits."""
    require_readable(data, path)
    try:
        load_unchanged(trainer, data)
    except Misfit as error:
        raise refusal(path, error) from error


def require_readable(data: dict[str, Any], path: Path) -> None:
    if any(key.startswith(_BEFORE_0_26) for key in data["Policy"]):
        raise UserError(
            f"The ML-Agents checkpoint {path} is too old: mlagents 0.25 or earlier wrote it, and those from 0.26 "
            "on can be read. No setting changes that. Train from scratch, or record a demo of the old "
            "model in Unity and clone it with trainer_type: bc."
        )


def refusal(path: Path, error: Misfit) -> UserError:
    return UserError(
        f"The ML-Agents checkpoint {path} does not fit this behavior: {error}. Use the trainer_type and "
        "network_settings of its configuration.yaml. If the sensors have changed, its .onnx file must lie beside it."
    )


def load_unchanged(trainer: Trainer, data: dict[str, Any]) -> None:
    """Raises `Misfit`, and has then changed nothing."""
    signals = trainer.signals.names
    state = _translated(trainer.policy, data["Policy"], trainer.spec, signals)
    critic = getattr(trainer, "critic", None)
    if isinstance(critic, ValueNetwork) and critic.body is not trainer.policy.body:
        with contextlib.suppress(Misfit):  # then it is learned anew
            theirs = data.get("Optimizer:critic", {})
            critic.load_state_dict(_translated(critic, theirs, trainer.spec, signals), strict=False)
    trainer.policy.load_state_dict(state, strict=False)


def ancestor(data: dict[str, Any], spec: BehaviorSpec, signals: list[str]) -> Ancestor:
    """Its networks as rltrain would have stored them, for the sensors and actions that it had. Raises `Misfit`."""
    config = config_of(data["Policy"])
    with torch.random.fork_rng(devices=[]):
        policy = registry.load("trainers", config.trainer_type).make_policy(spec, config)
        critic = ValueNetwork(policy, len(signals))
    policy.load_state_dict(_translated(policy, data["Policy"], spec, signals), strict=False)
    parts = {"policy": policy.state_dict()}
    with contextlib.suppress(Misfit):
        critic_state = _translated(critic, data.get("Optimizer:critic", {}), spec, signals)
        normalizer = {name: each for name, each in parts["policy"].items() if ".normalizer." in name}
        parts["critic"] = critic_state | normalizer  # ours share the policy's
    return Ancestor(lambda: config, spec, parts, signals)


def _translated(module: Any, theirs: dict[str, Tensor], spec: BehaviorSpec, signals: list[str]) -> dict[str, Tensor]:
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
    """ML-Agents lists ResNet's dense layer before its convolutions, and we list a hypernetwork's bias first."""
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
