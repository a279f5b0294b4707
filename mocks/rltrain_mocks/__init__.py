"""Test doubles for rltrain and its plugins: mock brains, toy tasks, and a stand-in Unity player.

Importing this registers the Gymnasium tasks, as in `--env gym:rltrain_mocks:Corridor-v0`.
"""

import importlib
from typing import Any

import gymnasium

for _task in ("Corridor", "Reach"):
    gymnasium.register(f"{_task}-v0", f"rltrain_mocks.tasks:{_task}")

_MODULES = {
    "mock_spec": "brains",
    "mock_steps": "brains",
    "MockEnv": "brains",
    "ToyTask": "toy",
    "conformance": "suite",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rltrain_mocks' has no attribute '{name}'")
    return getattr(importlib.import_module(f"rltrain_mocks.{_MODULES[name]}"), name)
