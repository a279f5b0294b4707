"""Sends summaries to MLflow. Its environment variables choose the server and the experiment."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from rltrain import Summary
from rltrain.report.trackers.tracker import Tracker


class MlflowWriter(Tracker):
    """Logs to MLflow. If the program has an active MLflow run, each behavior becomes a child run of it."""

    name = "mlflow"

    def prepare(self) -> None:
        self._parent = self.library.active_run()  # read here, as MLflow's active run is per thread

    def start(self, earlier_id: str | None) -> str:
        self._client = self.library.MlflowClient()
        if earlier_id:
            self._client.update_run(earlier_id, status="RUNNING")
        self._id = earlier_id or self._create_run()
        return self._id

    def send_settings(self, settings: dict[str, Any]) -> None:
        known = self._client.get_run(self._id).data.params  # MLflow does not let a parameter change
        fresh = [self.library.entities.Param(key, value) for key, value in _flat(settings) if key not in known]
        self._client.log_batch(self._id, params=fresh)

    def send(self, summary: Summary) -> None:
        now = int(1000 * time.time())
        metric = self.library.entities.Metric
        metrics = [metric(_allowed(tag), value, now, summary.step) for tag, value in summary.scalars.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def finish(self) -> None:
        self._client.set_terminated(self._id)

    def _create_run(self) -> str:
        experiment = self._parent.info.experiment_id if self._parent else self._experiment()
        tags = {"mlflow.parentRunId": self._parent.info.run_id} if self._parent else {}
        return self._client.create_run(experiment, tags=tags, run_name=f"{self.run_id}/{self.behavior}").info.run_id

    def _experiment(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # `mlflow.set_experiment` also sets this variable
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "rltrain")
        with contextlib.suppress(self.library.MlflowException):  # the experiment already exists
            return self._client.create_experiment(name)
        return self._client.get_experiment_by_name(name).experiment_id


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _allowed(prefix + key), str(value)


def _allowed(name: str) -> str:
    """Make a name valid for MLflow, which rejects a whole batch if one name has special characters or `..`."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:250]
