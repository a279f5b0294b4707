"""Test doubles for rltrain and its plugins: mock brains, toy tasks, and a stand-in Unity player.

Importing this registers the Gymnasium tasks, as in `--env gym:rltrain_mocks:Corridor-v0`.
"""

import sys
from pathlib import Path

import lazy_loader

if Path(sys.argv[0]).stem != "rltrain-standin":  # Gymnasium's import would be a fifth of the player's start
    import gymnasium

    for _task in ("Corridor", "Reach"):
        gymnasium.register(f"{_task}-v0", f"rltrain_mocks.tasks:{_task}")

_NAMES = {"brains": ["mock_spec", "mock_steps", "MockEnv"], "toy": ["ToyTask"], "suite": ["conformance"]}
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES)
