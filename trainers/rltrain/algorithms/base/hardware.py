"""Chooses a device, a number of threads, a precision and a compiler for each trainer."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch

from rltrain.algorithms.base.state import optimizers_of, parts_of
from rltrain.algorithms.base.trainer import Trainer
from rltrain.config.settings import TorchSettings
from rltrain.errors import UserError, first_line
from rltrain.networks.compilable import is_compilable
from rltrain.networks.sensors import as_read
from rltrain.optim.compiler import Compiler
from rltrain.optim.optimizer import Adam
from rltrain.specs import ObservationSpec

log = logging.getLogger(__name__)

# The multiplications in one layer that justify one CPU thread. With less work, a thread costs more than it saves.
WORK_PER_THREAD = 20_000_000
MAX_THREADS = 8
MAX_COMPILED_WORK = 100_000_000
# The estimated multiplications per batch from which a GPU is faster, despite its kernel launches and transfers.
MIN_GPU_WORK = 100_000_000


def requested_device(settings: TorchSettings) -> torch.device | None:
    device = torch.device(settings.device.lower()) if settings.device else None
    if device and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"The device is {settings.device}, but torch {torch.__version__} sees {torch.cuda.device_count()} "
            "CUDA devices. Install a CUDA build of torch, or pass --torch-device cpu."
        )
    if device and device.type == "mps" and not torch.mps.is_available():
        raise UserError(
            f"The device is mps, but torch {torch.__version__} sees no Apple GPU. That takes a Mac with Apple silicon "
            "and an arm64 Python. Pass --torch-device cpu."
        )
    if device:
        require_kernels(device)
    return device


def require_kernels(device: torch.device) -> None:
    """Run a little arithmetic on a CUDA device. Torch calls a card available even if the build has no code for it."""
    if device.type != "cuda":
        return
    try:
        square = torch.ones(2, 2, device=device)
        (square @ square).sum().item()
    except (RuntimeError, AssertionError) as error:  # a torch build without CUDA raises `AssertionError`
        raise UserError(
            f"torch {torch.__version__} cannot run on this GPU ({first_line(error)}). Close programs that fill its "
            "memory, or install a build of torch for the card. For a GTX 9xx or 10xx, that is: "
            "uv pip install --reinstall-package torch --torch-backend cu126 torch. --torch-device cpu needs neither."
        ) from error


def built_on_best_device(
    build: Callable[[torch.device], Trainer], settings: TorchSettings, is_shared: bool = False
) -> Trainer:
    """Builds a trainer on the requested device. With no request, its config's `use_gpu` or else its size decides.

    The size of the networks is known only after building, so a trainer that goes to a GPU is built twice.
    """
    if is_shared and (settings.device or "cpu").lower() != "cpu":
        raise UserError("An asynchronous trainer shares its weights in main memory. Pass --torch-device cpu.")
    if device := requested_device(settings):
        return build(device)
    trainer = build(torch.device("cpu"))
    wants_gpu = _is_worth_a_gpu(trainer) if trainer.config.use_gpu is None else trainer.config.use_gpu
    if is_shared or not wants_gpu or not (gpu := default_gpu()):
        return trainer
    try:
        return build(gpu)
    except (UserError, RuntimeError) as error:  # the same build has just worked on the CPU
        log.warning("Training on the CPU instead of the GPU: %s", error)
        return trainer


def default_gpu() -> torch.device | None:
    """Returns the GPU that may be used without being asked for."""
    return torch.device("cuda") if torch.cuda.is_available() else None


def update_threads(trainer: Trainer, settings: TorchSettings) -> int:
    """Returns the threads that the settings ask for, or else an estimate from the size of the networks."""
    if settings.threads:
        return settings.threads
    most = most_threads()
    largest = max(_work(trainer, part) for part in parts_of(trainer).values() if isinstance(part, torch.nn.Module))
    estimate = most if _has_heavy_encoder(trainer) else largest // WORK_PER_THREAD
    return max(1, min(most, trainer.config.update_threads or estimate))


def most_threads(busy_cores: int = 0) -> int:
    """Returns the most threads for an update, if other processes keep `busy_cores` busy."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_THREADS
    cores = min(usable, psutil.cpu_count(logical=False) or 1) - busy_cores
    return max(1, min(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MAX_THREADS))  # ranks share the cores


def image_precision(trainer: Trainer, settings: TorchSettings) -> str:
    """Returns the requested precision, or float32 if the device would emulate bfloat16, which is ten times slower."""
    if settings.image_precision == "float32" or not _reads_images(trainer):
        return "float32"
    if not _has_bfloat16(trainer.device):
        log.warning("This %s device has no quick bfloat16, so image_precision stays float32.", trainer.device.type)
        return "float32"
    return settings.image_precision


def compile_updates(trainer: Trainer, settings: TorchSettings, threaded: bool = False) -> None:
    compiler = update_compiler(trainer, settings, threaded)
    for optimizer in optimizers_of(trainer):
        optimizer.compiler = compiler


def update_compiler(trainer: Trainer, settings: TorchSettings, threaded: bool = False) -> Compiler | None:
    """Returns the compiler for the trainer's updates, or None to run them uncompiled.

    By default only small networks on a CPU are compiled, as a recording keeps every intermediate result in memory.
    """
    if settings.compile == "false" or trainer.device.type == "mps":  # MPS has no equivalent of CUDA graphs
        return None
    # While a CUDA graph is captured, no other thread may draw random numbers on the GPU.
    if trainer.device.type == "cuda" and threaded:
        return None
    if settings.compile == "true":
        return Compiler("The update", record_after=1)
    if trainer.device.type != "cpu" or not _is_light(trainer):
        return None
    return Compiler("The update", eager=_undeclared_optimizers(trainer))


def compiles_acting(trainer: Trainer, settings: TorchSettings) -> bool:
    """Whether to compile the policy for acting. With `compile: auto`, the trainer must declare `compilable`."""
    wanted = settings.compile == "true" or (settings.compile == "auto" and declares_compilable(trainer))
    return wanted and trainer.device.type == "cpu" and not _has_heavy_encoder(trainer)


def declares_compilable(trainer: Trainer) -> bool:
    """Whether the trainer and all its networks are compilable. Reward signals are checked separately."""
    return is_compilable(trainer, apart_from=trainer.signals)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    if count != previous:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != previous:
            torch.set_num_threads(previous)


@contextlib.contextmanager
def tuned_for_small_networks() -> Iterator[None]:
    """Runs torch on one thread, and treats denormal floats as zero.

    Adam's averages decay to such tiny values, on which a CPU is slow.
    """
    _flush_denormals()
    try:
        with torch_threads(1):
            yield
    finally:
        torch.set_flush_denormal(False)


def tune_this_thread() -> None:
    """Applies `tuned_for_small_networks` permanently to the calling thread."""
    _flush_denormals()
    torch.set_num_threads(1)


def _flush_denormals() -> None:
    for dtype in (np.float32, np.float64):
        # Older NumPy versions measure the float limits at first use, and warn if denormals are flushed by then.
        np.finfo(dtype)
    torch.set_flush_denormal(True)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _undeclared_optimizers(trainer: Trainer) -> list[Adam]:
    """Returns the optimizers that belong to a trainer or reward signal that is not compilable."""
    verdicts = dict.fromkeys(optimizers_of(trainer), declares_compilable(trainer))
    for signal in trainer.signals.members:
        verdicts |= {part: is_compilable(signal) for part in vars(signal).values() if isinstance(part, Adam)}
    return [optimizer for optimizer, is_declared in verdicts.items() if not is_declared]


def _sensors(trainer: Trainer) -> tuple[ObservationSpec, ...]:
    """Returns the sensors after `network_settings.sensors` has been applied."""
    return as_read(trainer.spec, trainer.config.network_settings).observations


def _reads_images(trainer: Trainer) -> bool:
    return any(sensor.kind == "image" for sensor in _sensors(trainer))


def _has_heavy_encoder(trainer: Trainer) -> bool:
    """Whether the policy has a full-size image encoder, whose convolutions do much work with few weights."""
    senses = trainer.policy.body.senses
    return any(senses.encoder_names[int(index)] not in ("grid", "fully_connected") for index in senses.images)


def _is_light(trainer: Trainer) -> bool:
    return not _has_heavy_encoder(trainer) and _work(trainer, trainer.policy) * _passes(trainer) < MAX_COMPILED_WORK


def _is_worth_a_gpu(trainer: Trainer) -> bool:
    """Whether an update has enough work to be faster on a GPU. Critics count too, as they can be far larger."""
    trained = {parameter for optimizer in optimizers_of(trainer) for parameter in optimizer.parameters}
    work = sum(each.numel() for each in trained) * trainer.settings.batch_size
    return _has_heavy_encoder(trainer) or work * _passes(trainer) >= MIN_GPU_WORK


def _passes(trainer: Trainer) -> int:
    """Returns how often the layers run for one row. With attention, that is once for each entity."""
    return max(1, sum(sensor.shape[0] for sensor in _sensors(trainer) if sensor.kind == "entities"))


def _work(trainer: Trainer, network: torch.nn.Module) -> int:
    return sum(each.numel() for each in network.parameters()) * trainer.settings.batch_size
