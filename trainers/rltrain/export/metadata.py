"""Writes and reads the ONNX metadata that describes a Gymnasium or PettingZoo agent's inputs and outputs."""

import json
from typing import Any

from rltrain.specs import BehaviorSpec, EnvSpaces

OBSERVATION_SPACE = "observation_space"
ACTION_SPACE = "action_space"
AGENTS = "agents"
STATISTICS = "wrapper_statistics"
VALUES = "values"  # says whose inputs and outputs the model has: "sensors" for Unity's, or ENV_VALUES
ENV_VALUES = "env"


def metadata_of(spec: BehaviorSpec) -> dict[str, str]:
    """Return the metadata for a model. Models of Unity agents have none."""
    if spec.spaces is None:
        return {}
    inputs = {
        f"obs_{index}": {
            "name": sensor.name or "observation",
            "shape": sensor.shape,
            "holds": _preparation(sensor.kind, sensor.dtype, is_choice=sensor.declared_shape is None),
        }
        for index, sensor in enumerate(spec.observations)
    }
    return {
        VALUES: "sensors",
        **spaces_of(spec.spaces),
        "inputs": json.dumps(inputs),
        "outputs": (
            "continuous_actions go from -1 to 1, which stand for the low and high of each Box in action_space. "
            "discrete_actions count from 0, which stands for each choice's start."
        ),
    }


def spaces_of(own: EnvSpaces) -> dict[str, str]:
    agents = {name: [json.loads(observation), json.loads(action)] for name, observation, action in own.agents}
    optional = {AGENTS: agents and json.dumps(agents), STATISTICS: own.statistics}
    found = {OBSERVATION_SPACE: own.observation, ACTION_SPACE: own.action}
    return found | {key: text for key, text in optional.items() if isinstance(text, str)}


def read(model: Any) -> dict[str, str]:
    return {each.key: each.value for each in model.metadata_props}


def spaces_in(model: Any) -> EnvSpaces | None:
    found = read(model)
    if not {VALUES, OBSERVATION_SPACE, ACTION_SPACE} <= found.keys():
        return None
    listed = json.loads(found.get(AGENTS, "{}"))
    agents = tuple((name, json.dumps(own[0]), json.dumps(own[1])) for name, own in listed.items())
    return EnvSpaces(found[OBSERVATION_SPACE], found[ACTION_SPACE], agents=agents, statistics=found.get(STATISTICS))


def _preparation(kind: str, dtype: str, is_choice: bool) -> str:
    if is_choice:
        return "each choice one-hot"
    if kind == "image":
        return "channels first" + ", divided by 255" * (dtype == "uint8")
    return "the values, flat" if kind == "vector" else "the values"
