"""The pytest plugin. It imports nothing heavy until a fixture is used."""

import shutil
import sysconfig
from collections.abc import Callable
from typing import Any

import pytest

pytest.register_assert_rewrite("rltrain_mocks.suite")


@pytest.fixture
def mock_spec() -> Callable[..., Any]:
    """`mock_spec("hybrid", ["vector", "image", (7,)])` is a `BehaviorSpec`."""
    from rltrain_mocks.brains import mock_spec

    return mock_spec


@pytest.fixture
def mock_steps() -> Callable[..., Any]:
    """`mock_steps(spec, agents=4)` is one tick of random `Steps`."""
    from rltrain_mocks.brains import mock_steps

    return mock_steps


@pytest.fixture
def mock_env() -> Callable[..., Any]:
    """`mock_env({"Name": spec})` is a factory for `rltrain.train(config, env=...)`."""
    from rltrain_mocks.brains import MockEnv

    return lambda *arguments, **options: lambda: MockEnv(*arguments, **options)


@pytest.fixture(scope="session")
def standin() -> str:
    """The stand-in player's executable, for `--env`."""
    found = shutil.which("rltrain-standin", path=sysconfig.get_path("scripts")) or shutil.which("rltrain-standin")
    assert found, "rltrain-standin is not installed"
    return found
