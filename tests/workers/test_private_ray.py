"""A Ray that rltrain starts contacts no one."""

import pytest

from rltrain import UserError
from rltrain.workers.on_ray import private_ray


def test_a_ray_without_the_patched_method_starts_only_if_statistics_are_allowed(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with pytest.raises(UserError, match="RAY_USAGE_STATS_ENABLED=1"), private_ray():
        pass
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    with private_ray():
        pass
