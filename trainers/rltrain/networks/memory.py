"""Recurrent layers. Both map [n, inputs] features, in sequences of `length`, to [n, output_size]."""

import torch
from torch import Tensor, nn

from rltrain.config.settings import MemorySettings


class LSTM(nn.Module):
    """An LSTM whose memory vector is the hidden state, followed by the cell state."""

    def __init__(self, inputs: int, memory_size: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.output_size = memory_size // 2
        self.cell = nn.LSTM(inputs, self.output_size, batch_first=True)
        for name, parameter in self.cell.named_parameters():
            for gate, block in enumerate(parameter.data.chunk(4)):
                if name.startswith("weight"):
                    nn.init.xavier_uniform_(block)
                else:
                    block.fill_(1 if gate == 1 else 0)  # a forget gate bias of 1

    def forward(self, features: Tensor, memory: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Returns the outputs and the new memory. `memory` is [sequences, 1, size], as in Unity.

        Barracuda, Unity's older inference engine, needs the memory transposed before it is sliced.
        """
        state = memory.transpose(0, 1)
        size = self.output_size
        halves = state[:, :, :size].contiguous(), state[:, :, size:].contiguous()
        outputs, halves = self.cell(features.reshape(-1, length, self.inputs), halves)
        return outputs.reshape(-1, size), torch.cat(halves, dim=2).transpose(0, 1)


class GRU(nn.Module):
    """A GRU whose memory vector is the hidden state."""

    def __init__(self, inputs: int, memory_size: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.output_size = memory_size
        self.cell = nn.GRU(inputs, memory_size, batch_first=True)

    def forward(self, features: Tensor, memory: Tensor, length: int) -> tuple[Tensor, Tensor]:
        if length == 1:
            output = self._one_step(features, memory.reshape(-1, self.output_size))
            return output, output.reshape(-1, 1, self.output_size)
        outputs, state = self.cell(features.reshape(-1, length, self.inputs), memory.transpose(0, 1).contiguous())
        return outputs.reshape(-1, self.output_size), state.transpose(0, 1)

    def _one_step(self, features: Tensor, state: Tensor) -> Tensor:
        """One GRU step from basic operators, because no Unity engine has a GRU operator."""
        size = self.output_size
        weights = dict(self.cell.named_parameters())
        new = nn.functional.linear(features, weights["weight_ih_l0"], weights["bias_ih_l0"])
        old = nn.functional.linear(state, weights["weight_hh_l0"], weights["bias_hh_l0"])
        gates = torch.sigmoid(new[:, : 2 * size] + old[:, : 2 * size])
        candidate = torch.tanh(new[:, 2 * size :] + gates[:, :size] * old[:, 2 * size :])
        return candidate + gates[:, size:] * (state - candidate)


def recurrent_layer(inputs: int, settings: MemorySettings | None) -> LSTM | GRU | None:
    if settings is None:
        return None
    return (LSTM if settings.cell == "lstm" else GRU)(inputs, settings.memory_size)
