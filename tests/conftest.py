import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from helpers import Process, Result
from rltrain.cli.main import main

torch.set_num_threads(1)

STARTS_PROCESSES = {"spawn", "standin"}  # fixtures
SLOW_FILES = {"test_auto_runs.py", "test_games.py", "test_nsac.py", "test_stored_runs.py"}
# What `pytest.mark.needs` can name, and why a test that needs it is skipped on Windows.
NOT_ON_WINDOWS = {
    "signals": "Windows cannot send SIGTERM, SIGKILL or SIGSTOP to a process",
    "sh": "Windows has no POSIX shell",
    "rlimit": "Windows has no file size limit to stand in for a full disk",
    "pty": "Windows has no pseudo-terminals of the POSIX kind",
    "symlinks": "Windows makes symbolic links only with a privilege",
    "deleting open files": "Windows cannot delete the files that a run has open",
    "locales": "Windows takes no encoding from LC_ALL",
    "long paths": "Windows limits a path to 259 characters by default",
    "ENAMETOOLONG": "Windows reports a name that is too long as missing",
}


def pytest_configure(config):
    config.addinivalue_line("markers", f"needs(feature): skipped on Windows, which lacks one of {[*NOT_ON_WINDOWS]}")


def pytest_collection_modifyitems(items):
    for item in items:
        for needs in list(item.iter_markers("needs")):
            item.add_marker(pytest.mark.skipif(sys.platform == "win32", reason=NOT_ON_WINDOWS[needs.args[0]]))
        if item.path.name in SLOW_FILES or STARTS_PROCESSES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or each full collection of garbage would walk all of torch
    gc.set_threshold(50_000)  # at the default of 700, collections take 3% of the time


@pytest.fixture(autouse=True, scope="session")
def own_home(tmp_path_factory):
    """Keeps the records of trusted runs out of the developer's home folder."""
    os.environ["RLTRAIN_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """A run syncs dozens of files, which only a power cut could show. Processes that tests start still do."""
    with mock.patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.default_generator.manual_seed(0)  # torch.manual_seed is slow: it records a traceback for each kind of GPU


@pytest.fixture
def samples():
    folder = os.environ.get("RLTRAIN_SAMPLES")
    if not folder:
        pytest.skip("RLTRAIN_SAMPLES does not name the folder of real ML-Agents files")
    return Path(folder)


@pytest.fixture
def cli(capsys, caplog):
    """Runs the command line in this process."""

    def run(*words):
        caplog.clear()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return Result(code, out, "".join(f"{record.getMessage()}\n" for record in caplog.records) + err)

    return run


@pytest.fixture
def spawn(tmp_path):
    """Starts the command line as a real process, and ends it after the test."""
    started = []

    def start(*words, **options):
        started.append(Process(words, tmp_path / f"output-{len(started)}.txt", **options))
        return started[-1]

    yield start
    for process in started:
        process.end()
