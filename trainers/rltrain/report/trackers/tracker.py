"""The base class of the experiment trackers. Each sends on its own thread, so that it cannot delay training."""

import importlib
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from rltrain.config.loading import CONFIGURATION
from rltrain.config.publishing import public
from rltrain.errors import first_line, how_to_install
from rltrain.report.stats import StatsWriter, Summary

log = logging.getLogger(__name__)

CLOSE_SECONDS = 60  # how long the end of a run waits for a tracker
# One lock for each library, so that two behaviors do not both ask for a login or set up a database.
_STARTING: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Tracker(StatsWriter):
    """Logs each behavior as one run of the tracker, and continues that run after a resume. Failures only warn."""

    name: ClassVar[str]  # the library's module, which is also the name of its extra and its `stats_writers` entry

    def __init__(self, behavior: str, folder: Path, first_step: int) -> None:
        super().__init__(behavior, folder, first_step)
        self.run_id = folder.parent.name
        self._id_file = folder / f"{self.name}_id.txt"
        self._summaries: queue.SimpleQueue[Summary | None] = queue.SimpleQueue()  # None ends the thread
        self._has_warned = False
        self._thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
        try:
            self.library = importlib.import_module(self.name)
            self.prepare()
        except Exception as error:
            self._warn(f"cannot be loaded. {how_to_install(self.name)}", error)
        else:
            self._thread.start()

    def prepare(self) -> None:
        """Do any setup that needs the training thread. The methods below run on the tracker's thread."""

    def start(self, earlier_id: str | None) -> str:
        """Start a run in the tracker, or reopen the run `earlier_id`. Returns the run's id."""
        raise NotImplementedError

    def send_settings(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def send(self, summary: Summary) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def write(self, summary: Summary) -> None:
        if self._thread.is_alive():
            self._summaries.put(summary)

    def close(self) -> None:
        if self._thread.is_alive():
            self._summaries.put(None)
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            log.warning("%s has not taken all summaries of '%s' in %d s.", self.name, self.behavior, CLOSE_SECONDS)

    def _serve(self) -> None:
        try:
            is_resumed = self.first_step and self._id_file.exists()
            earlier_id = self._id_file.read_text().strip() if is_resumed else ""
            with _STARTING[self.name]:
                self._id_file.write_text(self.start(earlier_id or None))
        except Exception as error:
            self._warn("cannot start, and gets no summaries", error)
            return
        # Wait for the first summary before sending the settings, so that they include what --auto has chosen.
        summary = self._summaries.get()
        self._attempt(lambda: self.send_settings(self._settings()))
        while summary:
            self._attempt(self.send, summary)
            summary = self._summaries.get()
        self._attempt(self.finish)

    def _settings(self) -> dict[str, Any]:
        config, _ = public(yaml.safe_load((self.folder.parent / CONFIGURATION).read_bytes()))
        own = config["behaviors"].get(self.behavior) or config["default_settings"]
        return own | {key: config["env_settings"].get(key) for key in ("env_path", "num_envs", "seed")}

    def _attempt(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._warn("has failed, and may lack summaries", error)

    def _warn(self, problem: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s %s (%s). Training continues.", self.name, problem, first_line(error) or repr(error))
