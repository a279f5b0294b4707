"""Inspects a plugin's networks: whether they can be compiled, and which of their layers have a training mode.

Compiled code replays recorded torch calls and skips the Python code, which may do more. So only classes with
`compilable = True`, and layers that are known to be safe, are compiled by default.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_TORCH_LAYERS = frozenset(
    {nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, nn.Identity, nn.Flatten}
    | {nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.LayerNorm, nn.LSTM, nn.GRU}
    | {nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.ELU, nn.GELU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus}
)
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_compilable(owner: object, apart_from: object = None) -> bool:
    """Whether a trainer or module is compilable, and so is every module that it holds, except `apart_from`."""
    held = [module for module in _modules_in(vars(owner)) if module is not apart_from]
    return _is_declared(owner) and not _has_torch_hooks(owner) and all(map(is_compilable, held))


def is_known_layer(kind: type) -> bool:
    """Whether the class is one of rltrain's networks, or a plain torch layer."""
    return kind in _TORCH_LAYERS or kind.__module__.startswith("rltrain.networks.")


def _is_declared(instance: object) -> bool:
    """Whether a class of the instance sets `compilable = True`, and no subclass overrides its methods."""
    classes = type(instance).__mro__
    declarer = next((each for each in classes if "compilable" in vars(each) or is_known_layer(each)), None)
    if declarer is None or not vars(declarer).get("compilable", True):
        return False
    later = [instance, *(each for each in classes if each not in declarer.__mro__)]
    return not any(_is_method(declarer, name) for each in later for name in vars(each))


def _is_method(kind: type, name: str) -> bool:
    member = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
    return inspect.isroutine(member) or isinstance(member, property)


def _has_torch_hooks(owner: object) -> bool:
    """Whether the module has hooks. This reads private attributes; if torch renames one, the answer is yes."""
    return isinstance(owner, nn.Module) and any(getattr(owner, table, True) for table in _HOOK_TABLES)


def _modules_in(value: Any) -> Iterator[nn.Module]:
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(each)


def modules_with_modes(network: nn.Module) -> list[nn.Module]:
    """Returns the modules that may behave differently in training mode. Built-in networks have none."""
    return [each for each in network.modules() if not is_known_layer(type(each)) or getattr(each, "dropout", False)]


@contextlib.contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Puts the modules in evaluation mode, and afterward restores each one's own mode."""
    switched = [each for each in modules if each.training]
    for module in switched:
        module.training = False
    try:
        yield
    finally:
        for module in switched:
            module.training = True
