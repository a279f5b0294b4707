"""The patch into Ray is optional."""

from rltrain.workers.on_ray import private_ray


def test_a_ray_without_the_patched_method_costs_only_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with private_ray():
        assert "cannot be left out" in caplog.text
