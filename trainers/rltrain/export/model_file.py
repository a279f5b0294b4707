"""Reads an ONNX model for Unity, as exported by rltrain or by ML-Agents."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rltrain.errors import UserError
from rltrain.export import metadata
from rltrain.export.onnx import MODEL_VERSION
from rltrain.specs import ActionSpec, BehaviorSpec, ObservationSpec


class ModelFile:
    """An ONNX file's `memory_size`, and its sensors and actions as `spec`. The sensors have no names."""

    def __init__(self, path: Path) -> None:
        model = read_unity_graph(path)
        self._graph = model.graph
        self._tensors = {each.name: each for each in self._graph.initializer}
        for node in self._graph.node:
            if node.op_type == "Constant":
                self._tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in self._tensors:
                self._tensors[node.output[0]] = self._tensors[node.input[0]]
        version = self._constant("version_number")
        if version and version[0] < MODEL_VERSION:
            raise UserError(
                f"{path} has the model format of Unity package 1.x, and those from 2.0 on can be played. "
                "Record a demo of it in Unity, and clone that with trainer_type: bc."
            )
        actions = ActionSpec(
            sum(self._constant("continuous_action_output_shape")), self._constant("discrete_action_output_shape")
        )
        self.spec = BehaviorSpec(sensors_of(model), actions, spaces=metadata.spaces_in(model))
        self.memory_size = sum(self._constant("memory_size"))
        if not (self.spec.observations and actions.flat_size):
            raise UserError(
                f"{path} is not an ML-Agents model: it needs inputs from obs_0 on, and the constant "
                "continuous_action_output_shape or discrete_action_output_shape. Give one that a trainer exported."
            )

    def differs_from(self, state: Mapping[str, Tensor]) -> bool:
        """Whether the model's weights differ from `state`. Only tensors that kept their names are compared."""
        for tensor in self._graph.initializer:
            own = state.get(tensor.name.removeprefix("policy."))
            if own is not None and not np.array_equal(_array(tensor), own.numpy(force=True)):
                return True
        return False

    def _constant(self, name: str) -> tuple[int, ...]:
        values = _array(self._tensors[name]).flat if name in self._tensors else ()
        return tuple(int(value) for value in values)


def sensors_of(model: Any) -> tuple[ObservationSpec, ...]:
    """Return a sensor for each of the inputs `obs_0`, `obs_1` and so on."""
    axes = {each.name: each.type.tensor_type.shape.dim[1:] for each in model.graph.input}
    sensors = list[ObservationSpec]()
    while 1 <= len(shape := axes.get(f"obs_{len(sensors)}", ())) <= 3:
        sensors.append(ObservationSpec(tuple(axis.dim_value for axis in shape)))
    return tuple(sensors)


def read_model(path: Path) -> Any:
    import onnx  # imported late, as it is slow to load
    from google.protobuf.message import DecodeError

    problem = f"{path} is not an ONNX model, or is cut short. 'rltrain export' writes a run's models again."
    try:
        model = onnx.load_from_string(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. 'rltrain export' writes a run's models.") from error
    except DecodeError as error:
        raise UserError(problem) from error
    if not model.opset_import:
        raise UserError(problem)
    return model


def read_unity_graph(path: Path) -> Any:
    """Read a model, and remove any nodes that `--env-values` added."""
    model = read_model(path)
    if metadata.read(model).get(metadata.VALUES) == metadata.ENV_VALUES:
        from rltrain.export.env_values import without_env_values

        without_env_values(model)
    return model


def _array(tensor: Any) -> np.ndarray:
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)
