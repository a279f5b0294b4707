"""Chooses a device and a number of threads for each behavior."""

import contextlib
import os
from collections.abc import Iterator

import psutil
import torch

from rltrain.algorithms.off_policy import OffPolicyTrainer
from rltrain.algorithms.trainer import Trainer
from rltrain.config.settings import TorchSettings
from rltrain.errors import UserError
from rltrain.networks.compiler import Compiler, has_cpp_compiler
from rltrain.specs import BehaviorSpec

# Below about this many multiplications in a layer's product, a second thread costs more than it saves.
WORK_PER_THREAD = 20_000_000
MAX_THREADS = 8
# Compiling takes about as long as it saves over this many gradient steps: on-policy, then off-policy.
CALLS_TO_REPAY = (15_000, 6000)


def requested_device(settings: TorchSettings) -> torch.device | None:
    device = torch.device(settings.device.lower()) if settings.device else None
    if device and device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"The device is {settings.device}, but torch {torch.__version__} sees {torch.cuda.device_count()} "
            "CUDA devices. Install a CUDA build of torch, or pass --torch-device cpu."
        )
    return device


def device_for(spec: BehaviorSpec, settings: TorchSettings, is_shared: bool = False) -> torch.device:
    """Unless one is named, a GPU is used only for images. Small networks are quicker without the transfers."""
    if is_shared and (settings.device or "cpu").lower() != "cpu":
        raise UserError("An asynchronous trainer shares its weights in main memory. Pass --torch-device cpu.")
    use_gpu = not is_shared and _has_images(spec) and torch.cuda.is_available()
    return requested_device(settings) or torch.device("cuda" if use_gpu else "cpu")


def update_threads(trainer: Trainer, settings: TorchSettings) -> int:
    if settings.threads:
        return settings.threads
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else MAX_THREADS
    most = min(usable, psutil.cpu_count(logical=False) or 1, MAX_THREADS)
    return most if _has_images(trainer.spec) else max(1, min(most, _work(trainer) // WORK_PER_THREAD))


def choose_compiler(trainer: Trainer, settings: TorchSettings, threaded: bool = False) -> None:
    """Unasked, only where it is known to pay: on networks whose time goes to calls, not arithmetic."""
    if threaded and trainer.device.type == "cuda":  # a capture must have the GPU's random stream to itself
        return
    is_light = (
        not (_has_images(trainer.spec) or trainer.policy.body.memory_size) and _work(trainer) < 2 * WORK_PER_THREAD
    )
    would_help = trainer.device.type == "cuda" or (is_light and has_cpp_compiler())
    if trainer.asynchronous or settings.compile == "false" or (settings.compile == "auto" and not would_help):
        return
    first, last = trainer.steps, trainer.config.max_steps
    calls = 0 if settings.compile == "true" else CALLS_TO_REPAY[isinstance(trainer, OffPolicyTrainer)]
    compiler = Compiler(lambda: (last - trainer.steps) / max(trainer.steps - first, 1), calls)
    for optimizer in trainer.optimizers():
        optimizer.compiler = compiler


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
    """One thread, and no denormal floats, which Adam's averages decay into and CPUs are slow at."""
    torch.set_flush_denormal(True)
    try:
        with torch_threads(1):
            yield
    finally:
        torch.set_flush_denormal(False)


def tune_this_thread() -> None:
    """The same, for good. Both settings belong to a thread."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)


def _has_images(spec: BehaviorSpec) -> bool:
    return any(sensor.kind == "image" for sensor in spec.observations)


def _work(trainer: Trainer) -> int:
    return sum(each.numel() for each in trainer.policy.parameters()) * trainer.settings.batch_size
