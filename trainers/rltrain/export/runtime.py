"""Runs an exported model in onnxruntime, with its inputs prepared as Unity prepares them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rltrain.errors import UserError, how_to_install
from rltrain.export import metadata
from rltrain.export.model_file import read_unity_graph
from rltrain.export.onnx import has_channel_last_entities
from rltrain.networks.distributions import ActionDistribution
from rltrain.networks.policy import Policy
from rltrain.specs import Actions

log = logging.getLogger(__name__)


def one_thread_session(model: bytes, log_severity: int = 3) -> Any:
    """Load a model into onnxruntime, on one CPU thread. Severity 3 logs only errors, and 4 only fatal ones."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = log_severity
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class _ModelActions(ActionDistribution):
    """Presents a model's sampled and deterministic outputs as an action distribution."""

    def __init__(self, sampled: Actions[Tensor], likeliest: Actions[Tensor]) -> None:
        super().__init__(None, [])
        self._sampled = sampled
        self._likeliest = likeliest

    def sample(self) -> Actions[Tensor]:
        return self._sampled

    def mode(self) -> Actions[Tensor]:
        return self._likeliest


class OnnxPolicy(Policy):
    """A policy that runs an ONNX file, with the spec and settings of `original`. Its actions are on the env's scale."""

    def __init__(self, path: Path, original: Policy) -> None:
        super().__init__(original.spec, original.settings)
        try:
            import onnxruntime
        except ImportError as error:
            raise UserError(f"Playing an ONNX file needs onnxruntime. {how_to_install('onnxruntime')}") from error
        # By default all sessions share one seed, so two opponents would sample the same random numbers.
        onnxruntime.set_seed(int(torch.randint(2**31, ())))
        model = read_unity_graph(path)
        self.spec = attrs.evolve(self.spec, spaces=metadata.spaces_in(model) or self.spec.spaces)
        try:
            self._session = one_thread_session(model.SerializeToString())
        except Exception as error:
            raise UserError(f"Cannot load {path}: {error}. 'rltrain export' writes it again.") from error
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]
        self._likeliest = "deterministic_" * any(name.startswith("deterministic_") for name in self._outputs)
        if not self._likeliest:
            log.warning("%s has no deterministic outputs, so its actions are always sampled.", path)
        known = {"action_masks", "recurrent_in", *(f"obs_{index}" for index in range(len(self.spec.observations)))}
        if unknown := sorted(set(self._inputs) - known):
            raise UserError(f"{path} has the inputs {unknown}, which the agent does not give. Use the agent's model.")

    def step(
        self, observations: Sequence[Tensor], mask: Tensor, memory: Tensor | None
    ) -> tuple[ActionDistribution, Tensor | None]:
        feed = {"action_masks": mask, "recurrent_in": memory}
        for index, values in enumerate(observations):
            if values.ndim == 3 and has_channel_last_entities(self.spec):
                values = values.reshape(len(values), values.shape[2], values.shape[1]).transpose(1, 2)
            feed[f"obs_{index}"] = values / 255 if values.dtype == torch.uint8 else values
        arrays = self._session.run(None, {name: np.ascontiguousarray(feed[name]) for name in self._inputs})
        outputs = dict(zip(self._outputs, map(torch.from_numpy, arrays), strict=True))
        no_floats = torch.zeros(len(mask), 0)
        no_choices = torch.zeros(len(mask), 0, dtype=torch.int64)
        sampled, likeliest = (
            Actions(
                outputs.get(f"{kind}continuous_actions", no_floats), outputs.get(f"{kind}discrete_actions", no_choices)
            )
            for kind in ("", self._likeliest)
        )
        return _ModelActions(sampled, likeliest), outputs.get("recurrent_out")
