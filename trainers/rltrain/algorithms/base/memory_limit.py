"""Turns settings that need more memory than the machine has into an error that names them."""

import contextlib
from collections.abc import Iterator

import psutil
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from rltrain.errors import UserError
from rltrain.experience.replay import machine_memory

# Training holds this many copies of each weight: the weight, its gradient, Adam's two averages, and three more while a
# checkpoint is written.
COPIES = 7
NETWORK_SIZES = "hidden_units, num_layers, layer_sizes or memory_size"
# Parts of the error messages that torch and NumPy give when they cannot allocate an array.
_TOO_LARGE = (
    "DefaultCPUAllocator",
    "out of memory",
    "calculation overflowed",
    "Overflow when unpack",
    "array is too big",
    "Maximum allowed dimension",
)


@contextlib.contextmanager
def limiting_weights() -> Iterator[None]:
    """Refuses the first layer that makes the networks too large to train.

    The operating system lets a process allocate more memory than exists, and kills it once it writes there. So each
    layer's weights are counted when they are registered, before they are initialized.
    """
    free = min(psutil.virtual_memory().available, machine_memory())
    needed = 0

    def count(_: torch.nn.Module, name: str, weights: torch.Tensor | None) -> None:
        nonlocal needed
        needed += 0 if weights is None or torch.nn.parameter.is_lazy(weights) else COPIES * weights.nbytes
        if needed > free:
            raise UserError(
                f"The networks do not fit in memory: training them needs over {needed / 2**30:,.1f} GiB, and "
                f"{free / 2**30:,.1f} GiB are free. Lower {NETWORK_SIZES}, or make the sensors smaller."
            )

    with register_module_parameter_registration_hook(count):
        yield


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns a failed allocation into an error that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError, TypeError) as error:
        if not (isinstance(error, MemoryError) or any(sign in str(error) for sign in _TOO_LARGE)):
            raise
        raise UserError(
            f"The networks or their batches do not fit in memory. Lower {NETWORK_SIZES}, or else batch_size or "
            "buffer_size."
        ) from error
