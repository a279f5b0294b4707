"""Manages a run's folder during training: its lock, configuration and logs, and what `--force` deletes."""

import contextlib
import json
import logging
import math
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import filelock

from rltrain.config import changes, trust
from rltrain.config.loading import to_yaml
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.errors import RltrainError, UserError
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import (
    EARLIER,
    UNFINISHED,
    HeldError,
    cure_for,
    move,
    moved_together,
    remove,
    with_retries,
    write_for_user,
    write_whole,
)
from rltrain.store.folder import RunFolder, check_path_length, has_checkpoint, own_files
from rltrain.store.loader import run_to_start_from
from rltrain.store.saver import Saver, check_project_folder

log = logging.getLogger(__name__)

LOCK = ".lock"
LOCK_SECONDS = 0.3  # how long to wait for the lock, which `rltrain runs` may hold for a moment


class RunStore:
    """Writes a run's folder.

    An earlier run's files are replaced only at the first `open_folder`, once the start has succeeded.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._settings = config.checkpoint_settings
        self.folder = RunFolder(self._settings.run_dir)
        self.run_id = self._settings.run_id
        self.is_rollback = self._settings.checkpoint != "latest"
        self._erases = self._settings.force and not self._settings.resume
        self._project = Path(self._settings.export_to).expanduser() if self._settings.export_to else None
        self.has_new_game = False  # whether this resume has other env arguments or parameters than before
        self._lock: filelock.BaseFileLock | None = None
        self._has_begun = False
        self._is_configuration_behind = False
        self._opened: set[str] = set()  # the names of the behavior folders that `open_folder` has prepared
        self._savers: dict[str, Saver] = {}
        self._elos: dict[str, float] = {}
        self._check()

    @property
    def seconds_between_saves(self) -> float:
        return 60 * self._settings.save_every_minutes or math.inf

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder's lock, so that no other run can write to it."""
        self.folder.check_not_nested()
        check_path_length(self.folder.logs / f"training_status.json{UNFINISHED}")
        with self._explaining_errors():
            self._take_lock()
        try:
            self._check()  # another run may have used the folder before the lock was taken
            yield
        finally:
            if not self._has_begun:
                move({earlier: earlier.with_suffix("") for earlier in self.folder.logs.glob(f"*{EARLIER}")})
            assert self._lock
            self._lock.release()

    def set_logs_aside(self) -> None:
        """Rename the Unity players' old logs, so that they can be restored if this start fails."""
        if self.folder.holds_a_run():
            move({file: _as_earlier(file) for file in self.folder.logs.glob("Player-*.log")})

    def open_folder(self, behavior: str) -> Path:
        """Make and return the behavior's folder. The first call deletes an earlier run if `--force` is given."""
        folder = self.folder.of(behavior)
        if folder.name not in self._opened:
            self._check_spelling(behavior)
            if (model := self.folder.model_of(behavior)).exists() and not (self._settings.resume or self._erases):
                raise UserError(f"Training would replace {model}. Move it, pass --force, or choose another --run-id.")
            with self._explaining_errors():
                if not self._has_begun:
                    self._begin()
                # `_check_spelling` has checked that a folder which differs only in case is safe to rename.
                if twin := self.folder.twin_of(behavior):
                    _respell(twin, folder)
            self._opened.add(folder.name)
        return self._make_folder(behavior)

    def record_choice(self, behavior: str, config: BehaviorConfig) -> None:
        """Save the config that `--auto` chose for a behavior, so that configuration.yaml repeats the run."""
        if config != self._config.behaviors.get(behavior, self._config.default_settings):
            self._config = attrs.evolve(self._config, behaviors=self._config.behaviors | {behavior: config})
            with self._explaining_errors():
                self._update_configuration()

    def saver_for(self, behavior: str, config: BehaviorConfig) -> Saver:
        self._savers[behavior] = Saver(behavior, self.folder, config, self._project, self._make_folder)
        return self._savers[behavior]

    def write_gif(self, behavior: str, step: int, data: bytes) -> Path:
        folder = self.folder.of(behavior)
        write_for_user(path := folder / f"{folder.name}-{step}.gif", data)
        return path

    def write_status(self, newest: Checkpoint) -> None:
        """Write `training_status.json` in the format of ML-Agents."""
        if newest.run["self_play"]:
            self._elos[newest.behavior] = newest.run["self_play"]["elo"]
        status = {name: saver.status() for name, saver in self._savers.items()}
        for key, values in (("elo", self._elos), ("lesson_num", newest.run["lessons"])):
            for name, value in values.items():
                status.setdefault(name, {})[key] = value
        about = {"stats_format_version": "0.3.0", "rltrain_version": metadata.version("rltrain")}
        self.write_log("training_status.json", status | {"metadata": about})
        if self._is_configuration_behind:
            with contextlib.suppress(OSError):
                self._update_configuration()

    def write_log(self, name: str, data: dict[str, Any]) -> None:
        try:
            self.folder.logs.mkdir(exist_ok=True)
            write_whole(self.folder.logs / name, json.dumps(data, indent=4))
        except OSError as error:
            log.warning("Cannot write %s: %s.", name, error.strerror)

    def write_report(self, page: str) -> bool:
        """Write `report.html`, and return whether that worked."""
        try:
            write_whole(self.folder.report, page)
        except OSError as error:
            log.warning("Cannot write %s: %s.", self.folder.report, error.strerror)
            return False
        return True

    def _check(self) -> None:
        settings = self._settings
        path = self.folder.path
        if settings.resume and not self.folder.holds_a_run():
            raise UserError(f"There is no run to resume in {path}. Check --run-id and --results-dir.")
        if self.folder.holds_a_run() and not (settings.resume or settings.force or settings.inference):
            raise UserError(
                f"{path} already holds a run. Continue it with --resume, replace it with --force, "
                "or choose another --run-id."
            )
        if self.folder.holds_a_run() and not settings.inference:
            trust.refuse_outward_links(path)
        source = settings.initialize_from and run_to_start_from(settings)
        if source and _is_same_folder(source.path, path) and not settings.inference:
            raise UserError("--initialize-from names the run itself. Use --resume, or another --run-id.")
        if self._project and not settings.inference:
            check_project_folder(self._project, self.folder)

    def _check_spelling(self, behavior: str) -> None:
        """Refuse a name that differs from another behavior's only in case, if the disk ignores case."""
        if not (twin := self.folder.twin_of(behavior)):
            return
        problem = f"'{behavior}' differs from '{unquote(twin.name)}' only in case, so this disk gives both one folder."
        if twin.name in self._opened:
            raise UserError(f"{problem} Rename one of the two behaviors.")
        if has_checkpoint(twin) and not self._erases:
            raise UserError(
                f"{problem} Change the name back, or keep the agent under a new --run-id, with init_path: {twin}"
            )

    def _take_lock(self) -> None:
        self.folder.logs.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder.path / LOCK)  # the system releases it when the process ends
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training in {self.folder.path}. Stop it, or use another --run-id."
            ) from None
        self._lock = lock

    def _begin(self) -> None:
        """Replace the earlier run's files, now that the start has succeeded."""
        folder = self.folder
        if self._settings.resume and (changed := changes.since(folder.configuration, self._config)):
            log.info("What has changed since the last start:%s", changes.listed(changed))
            has_new_parameters = any(path[0] == "environment_parameters" for path, _, _ in changed)
            self.has_new_game = has_new_parameters or changes.alter_the_game(changed)
            if changes.alter_the_game(changed):  # the saved replay buffers hold the old game's rewards
                remove(map(folder.replay_of, folder.behaviors()))
        if self._erases:
            self._erase()
        else:
            self._update_configuration()
        drafts = [file for each in folder.behavior_folders() for file in own_files(each) if file.suffix == UNFINISHED]
        remove([*drafts, *folder.logs.glob(f"*{EARLIER}")])
        self._has_begun = True

    def _erase(self) -> None:
        """Delete the earlier run. If any checkpoint is locked, none is deleted; other locked files are left behind."""
        folder = self.folder
        erased = [each for each in folder.behavior_folders() if own_files(each)]
        files = [file for each in erased for file in own_files(each)]
        with moved_together({file: _as_earlier(file) for file in files if file.suffix in (".pt", ".npz")}):
            self._write_configuration()
        doomed = [file for each in erased for file in (*own_files(each), folder.path / f"{each.name}.onnx")]
        for file in remove([*doomed, folder.report, folder.logs / "timers.json", folder.logs / "training_status.json"]):
            log.warning("%s is open in another program, such as TensorBoard, so it stays. Training goes on.", file)
        for each in erased:
            with contextlib.suppress(OSError):  # the folder is not empty, or is open in another program
                each.rmdir()

    def _make_folder(self, behavior: str) -> Path:
        """Make the behavior's folder. If the run's folder was deleted during training, make that again too."""
        if not self.folder.configuration.exists():
            log.warning("%s has been deleted, with its earlier checkpoints. It is created again.", self.folder.path)
            if not (self.folder.path / LOCK).exists():
                self._take_lock()
            self._write_configuration()
        self.folder.of(behavior).mkdir(exist_ok=True)
        return self.folder.of(behavior)

    def _update_configuration(self) -> None:
        """Write configuration.yaml. If it is open in another program, try again at the next checkpoint."""
        try:
            self._write_configuration()
            self._is_configuration_behind = False
        except HeldError as error:
            if not self.folder.configuration.exists():
                raise
            self._is_configuration_behind = True
            log.warning("%s, so it has the earlier settings for now. Training goes on.", error.strerror)

    def _write_configuration(self) -> None:
        """Write configuration.yaml, without the flags that apply only to this start, such as `force`."""
        lasting = attrs.evolve(self._settings, force=False, resume=False, load_model=False, checkpoint="latest")
        self.folder.logs.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder.configuration, to_yaml(attrs.evolve(self._config, checkpoint_settings=lasting)))
        trust.agree(self.folder.path)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RltrainError(f"Cannot write to {self.folder.path}: {error.strerror}. {cure_for(error)}") from error


def _as_earlier(file: Path) -> Path:
    return file.with_name(file.name + EARLIER)


def _respell(twin: Path, folder: Path) -> None:
    """Rename a folder in two steps, as some disks ignore a rename that changes only the case."""
    with moved_together({twin: _as_earlier(twin)}):
        with_retries(lambda: _as_earlier(twin).rename(folder))


def _is_same_folder(one: Path, other: Path) -> bool:
    """Compare folders with `samefile` where possible, because `resolve` keeps the typed case on macOS."""
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()
