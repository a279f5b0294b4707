"""Writes a run's folder: its lock, its configuration, its logs, and what `--force` may delete."""

import contextlib
import json
import logging
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs
import filelock

from rltrain.config import changes
from rltrain.config.loading import to_yaml
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.errors import RltrainError, UserError
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import UNFINISHED, cure_for, write_for_user, write_whole
from rltrain.store.folder import RunFolder, own_files
from rltrain.store.initializing import run_to_start_from
from rltrain.store.saver import Saver

log = logging.getLogger(__name__)

LOCK = ".lock"
_EARLIER = ".earlier"


class RunStore:
    """Until the first behavior's folder is opened, nothing of an earlier run is lost, however the start fails."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.checkpoint_settings
        self._folder = RunFolder(self._settings.run_dir)
        self.is_rollback = self._settings.checkpoint != "latest"
        self._lock: filelock.BaseFileLock | None = None
        self._has_begun = False
        self._savers: dict[str, Saver] = {}
        self._elos: dict[str, float] = {}
        self._check()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locked against other runs."""
        self._folder.check_not_nested()
        with self._naming_the_cure():
            self._take_lock()
        try:
            self._check()  # another run may have come and gone meanwhile
            yield
        finally:
            for earlier in () if self._has_begun else self._folder.logs.glob(f"*{_EARLIER}"):
                earlier.replace(earlier.with_suffix(""))
            assert self._lock
            self._lock.release()

    def set_logs_aside(self) -> None:
        """Players overwrite their logs as they start, which is before the start is known to work."""
        for file in self._folder.logs.glob("Player-*.log") if self._folder.holds_a_run() else ():
            file.replace(file.with_name(file.name + _EARLIER))

    def open_folder(self, behavior: str) -> Path:
        """Makes the behavior's folder. The first call begins the run."""
        if not self._has_begun:
            with self._naming_the_cure():
                self._begin()
        return self._make_folder(behavior)

    def record_choice(self, behavior: str, config: BehaviorConfig) -> None:
        """Under `--auto`, the saved configuration gets what was chosen, so that it repeats the run."""
        if config != self._config.behaviors.get(behavior, self._config.default_settings):
            self._config = attrs.evolve(self._config, behaviors=self._config.behaviors | {behavior: config})
            with self._naming_the_cure():
                self._write_configuration()

    def saver_for(self, behavior: str, config: BehaviorConfig) -> Saver:
        self._savers[behavior] = Saver(behavior, self._folder, config, prepare=self._make_folder)
        return self._savers[behavior]

    def write_gif(self, behavior: str, step: int, data: bytes) -> Path:
        folder = self._folder.of(behavior)
        write_for_user(path := folder / f"{folder.name}-{step}.gif", data)
        return path

    def write_status(self, newest: Checkpoint) -> None:
        """`training_status.json`, as ML-Agents writes it."""
        if newest.run["self_play"]:
            self._elos[newest.behavior] = newest.run["self_play"]["elo"]
        status = {name: saver.status() for name, saver in self._savers.items()}
        for key, values in (("elo", self._elos), ("lesson_num", newest.run["lessons"])):
            for name, value in values.items():
                status.setdefault(name, {})[key] = value
        about = {"stats_format_version": "0.3.0", "rltrain_version": metadata.version("rltrain")}
        self.write_log("training_status.json", status | {"metadata": about})

    def write_log(self, name: str, data: dict[str, Any]) -> None:
        try:
            self._folder.logs.mkdir(exist_ok=True)
            write_whole(self._folder.logs / name, json.dumps(data, indent=4))
        except OSError as error:
            log.warning("Cannot write %s: %s.", name, error.strerror)

    def _check(self) -> None:
        settings = self._settings
        path = self._folder.path
        if settings.resume and not self._folder.holds_a_run():
            raise UserError(f"There is no run to resume in {path}. Check --run-id and --results-dir.")
        if self._folder.holds_a_run() and not (settings.resume or settings.force or settings.inference):
            raise UserError(
                f"{path} already holds a run. Continue it with --resume, replace it with --force, "
                "or choose another --run-id."
            )
        source = settings.initialize_from and run_to_start_from(settings)
        if source and source.path.resolve() == path.resolve() and not settings.inference:
            raise UserError("--initialize-from names the run itself. Use --resume, or another --run-id.")

    def _take_lock(self) -> None:
        self._folder.logs.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._folder.path / LOCK)  # the system frees it with its process
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self._folder.path}. Stop it, or use another --run-id."
            ) from None
        self._lock = lock

    def _begin(self) -> None:
        """The start has worked. Only now is anything from an earlier run replaced."""
        folder = self._folder
        erase = self._settings.force and not self._settings.resume
        if self._settings.resume and (changed := changes.listed(changes.since(folder.configuration, self._config))):
            log.info("What has changed since the last start:%s", changed)
        doomed = [*folder.logs.glob(f"*{_EARLIER}")]
        erased = [each for each in folder.behavior_folders() if erase and own_files(each)]
        for each in folder.behavior_folders():
            doomed += [file for file in own_files(each) if erase or file.suffix == UNFINISHED]
        doomed += [folder.path / f"{each.name}.onnx" for each in erased]
        doomed += [folder.logs / "timers.json", folder.logs / "training_status.json"] * erase
        for file in doomed:
            file.unlink(missing_ok=True)
        for each in erased:
            if not any(each.iterdir()):
                each.rmdir()
        self._write_configuration()
        self._has_begun = True

    def _make_folder(self, behavior: str) -> Path:
        """With whatever else has been deleted during the run."""
        if not self._folder.configuration.exists():
            log.warning("%s has been deleted, with its earlier checkpoints. It is made again.", self._folder.path)
            if not (self._folder.path / LOCK).exists():
                self._take_lock()
            self._write_configuration()
        self._folder.of(behavior).mkdir(exist_ok=True)
        return self._folder.of(behavior)

    def _write_configuration(self) -> None:
        """A saved `force: true` would erase a run whenever the file is used as a config."""
        lasting = attrs.evolve(self._settings, force=False, resume=False, load_model=False, checkpoint="latest")
        self._folder.logs.mkdir(parents=True, exist_ok=True)
        write_whole(self._folder.configuration, to_yaml(attrs.evolve(self._config, checkpoint_settings=lasting)))

    @contextlib.contextmanager
    def _naming_the_cure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RltrainError(f"Cannot write to {self._folder.path}: {error.strerror}. {cure_for(error)}") from error
