"""Writes a policy as the ONNX file that Unity runs."""

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.envs.unity.decoding import version_numbers
from rltrain.errors import ExportError
from rltrain.export.metadata import metadata_of
from rltrain.networks.policy import Policy
from rltrain.specs import BehaviorSpec

MODEL_VERSION = 3
UNITY_OPERATORS = frozenset(
    """Abs Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape
    Conv Div Elu Equal Exp Expand Flatten Floor Gather Gemm GlobalAveragePool Greater Identity LeakyRelu Less
    LessOrEqual Log LogSoftmax LSTM MatMul Max MaxPool Min Mul Multinomial Neg Not OneHot Or Pad Pow
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Reciprocal ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum Relu Reshape Selu Shape Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Sum
    Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


def has_channel_last_entities(spec: BehaviorSpec) -> bool:
    """Whether Unity passes buffer sensors transposed, as package 2.x does. The model then transposes them back."""
    return version_numbers(spec.unity_version)[:1] == (2,)


class _UnityGraph(nn.Module):
    """Gives a policy Unity's inputs and outputs. It includes normalization, masking, sampling and scaling."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        spec = policy.spec
        self.inputs = {f"obs_{index}": sensor.shape for index, sensor in enumerate(spec.observations)}
        self.outputs: list[str] = []  # the names of all outputs except the constants
        self.constants = {"version_number": [MODEL_VERSION], "memory_size": [policy.body.memory_size]}
        if size := spec.actions.continuous:
            self.outputs += ["continuous_actions", "deterministic_continuous_actions"]
            self.constants["continuous_action_output_shape"] = [size]
        if branches := spec.actions.branches:
            self.inputs["action_masks"] = (sum(branches),)
            self.outputs += ["discrete_actions", "deterministic_discrete_actions"]
            self.constants["discrete_action_output_shape"] = [list(branches)]  # type: ignore[list-item]
        if policy.body.memory_size:
            self.inputs["recurrent_in"] = (1, policy.body.memory_size)
            self.outputs.append("recurrent_out")

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        policy = self.policy
        given = dict(zip(self.inputs, tensors, strict=True))
        observations = list(tensors[: len(policy.spec.observations)])
        if has_channel_last_entities(policy.spec):
            for index, sensor in enumerate(policy.spec.observations):
                if sensor.kind == "entities":
                    observations[index] = observations[index].transpose(1, 2).reshape(-1, *sensor.shape)
        mask = given.get("action_masks", torch.ones(1, 0))
        actions, memory = policy.step(observations, mask, given.get("recurrent_in"))
        sampled = policy.sampled_action(actions)
        best = actions.mode()
        results = {
            "continuous_actions": policy.to_env_scale(sampled.continuous),
            "deterministic_continuous_actions": policy.to_env_scale(best.continuous),
            "discrete_actions": sampled.discrete,
            "deterministic_discrete_actions": best.discrete,
            "recurrent_out": memory,
        }
        return tuple(results[name] for name in self.outputs)  # type: ignore[misc]


def to_onnx(policy: Policy) -> bytes:
    """Return the contents of a self-contained ONNX file. Neither the policy nor the random state changes."""
    from onnx import TensorProto, helper, numpy_helper

    from rltrain.export.tracing import to_model

    graph = _UnityGraph(policy)
    model = to_model(graph, graph.inputs, graph.outputs)
    if unknown := sorted({node.op_type for node in model.graph.node} - UNITY_OPERATORS):
        raise ExportError(f"The policy uses {', '.join(unknown)}, which not every Unity engine can import.")
    for name, values in graph.constants.items():
        constant = np.array(values, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(constant, f"{name}.value"))
        model.graph.node.append(helper.make_node("Identity", [f"{name}.value"], [name], name=name))
        model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, constant.shape))
    helper.set_model_props(model, metadata_of(policy.spec))
    return model.SerializeToString()
