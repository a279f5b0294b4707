"""Weights & Biases and MLflow, by their real libraries: one offline, the other on local files."""

import importlib
import json
import sys
import threading
from pathlib import Path

import pytest

import rltrain
from helpers import RUN, free_port, saved, scalars, small
from rltrain.report.stats import REWARD
from rltrain.report.trackers import tracker as base
from rltrain_mocks import MockEnv, mock_spec
from services import offline_variables, without_a_network

pytestmark = [without_a_network, pytest.mark.slow]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in offline_variables(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def wandb():
    yield (library := importlib.import_module("wandb"))
    library.teardown()


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    """The manual's example has the default store, SQLite, which takes seconds to set up."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return importlib.import_module("mlflow")


class Oddly(MockEnv):
    """Names a stat as MLflow does not allow."""

    def step(self, actions):
        tick = super().step(actions)
        tick.stats.append(("/Hits (%)//..", 2.0, "mean"))
        return tick


def train(tracker, steps=200, behaviors=("Toy",), **arguments):
    config = {"default_settings": small(max_steps=steps), "stats_writers": [tracker, "tensorboard"]}
    rltrain.train(config, lambda: Oddly(dict.fromkeys(behaviors, mock_spec())), seed=1, **arguments)


def curve(behavior="Toy"):
    return [(step, pytest.approx(value)) for step, value in scalars(RUN / behavior)[REWARD]]


def wandb_records(file):
    """The file is LevelDB's log: blocks of 32 KiB, of pieces with a header of 7 bytes each."""
    record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    data = file.read_bytes()
    at = 7
    pieces = b""
    while at < len(data):
        if (room := -at % 32768) < 7:
            at += room
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        pieces += data[at + 7 : end]
        if data[at + 6] in (1, 4):  # a whole record, or its last piece
            yield record.FromString(pieces)
            pieces = b""
        at = end


def wandb_history(run_id):
    files = sorted(Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb"))
    rows = [each.history.item for file in files for each in wandb_records(file) if each.HasField("history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def test_wandb_gets_a_run_for_each_behavior(wandb, caplog, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "not-for-the-tracker"])
    train("wandb", behaviors=("A", "B"))
    assert not [record for record in caplog.records if record.name == base.__name__]
    for behavior in "AB":
        run_id = (RUN / behavior / "wandb_id.txt").read_text()
        assert [(row["step"], row[REWARD]) for row in wandb_history(run_id) if REWARD in row] == curve(behavior)
    [file] = Path("wandb").glob(f"offline-run-*/run-{run_id}.wandb")
    assert b"ppo/B" in file.read_bytes()
    assert b"not-for-the-tracker" not in file.read_bytes()
    assert any(item.key == "max_steps" for each in wandb_records(file) for item in each.config.update)
    train("wandb", 300, ("B",), resume=True)
    assert (RUN / "B/wandb_id.txt").read_text() == run_id


def test_wandb_uses_the_programs_own_run_and_leaves_it_open(wandb):
    with wandb.init() as own:
        train("wandb")
        own.log({"afterwards": 1})
    *rows, last = wandb_history(own.id)
    assert [(row["Toy/step"], row[f"Toy/{REWARD}"]) for row in rows] == curve()
    assert last["afterwards"] == 1


def test_mlflow_goes_on_with_its_run_after_a_resume_and_not_after_force(mlflow):
    train("mlflow")
    train("mlflow", 400, resume=True)
    client = mlflow.MlflowClient()
    experiment = [client.get_experiment_by_name("rltrain").experiment_id]
    [run] = client.search_runs(experiment)
    assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, REWARD)] == curve()
    assert run.info.run_name == "ppo/Toy"
    assert run.info.status == "FINISHED"
    assert run.data.params["hyperparameters.batch_size"] == "32"
    assert run.data.metrics["_/Hits ___/_/_"] == 2
    train("mlflow", force=True)
    assert len(client.search_runs(experiment)) == 2


def test_mlflow_nests_in_the_programs_own_run(mlflow):
    with mlflow.start_run() as own:
        train("mlflow")
    assert mlflow.get_parent_run((RUN / "Toy/mlflow_id.txt").read_text()).info.run_id == own.info.run_id


def test_a_server_that_is_down_ends_no_run(mlflow, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    train("mlflow")
    assert caplog.text.count("mlflow cannot start") == 1
    assert saved().step >= 200


def test_a_tracker_that_fails_for_a_while_gets_the_later_summaries(mlflow, mocker, caplog):
    send = mocker.patch.object(mlflow.MlflowClient, "log_batch", side_effect=[OSError(), ValueError(), None])
    train("mlflow")
    assert caplog.text.count("mlflow has failed") == 1
    assert {each.step for each in send.call_args.kwargs["metrics"]} == {200}


def test_a_tracker_that_hangs_holds_up_no_run(mlflow, mocker, caplog):
    mocker.patch.object(base, "CLOSE_SECONDS", 0)
    release = threading.Event()
    mocker.patch.object(mlflow.MlflowClient, "log_batch", lambda *_, **__: release.wait())
    train("mlflow")
    [thread] = [each for each in threading.enumerate() if each.name == "mlflow"]
    release.set()
    thread.join()
    assert "has not taken all summaries" in caplog.text
    assert saved().step >= 200


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_missing_library_names_its_extra(tracker, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, tracker, None)
    train(tracker)
    assert f"Install rltrain's '{tracker}' extra" in caplog.text
    assert len(curve()) == 2
