"""A run's folder, in ML-Agents' layout: its lock, its names, and what `--force` may delete."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import attrs
import filelock

from rltrain.config import limits, reader, scalars
from rltrain.config.loading import CONFIGURATION, to_yaml
from rltrain.config.settings import FORBIDDEN_IN_NAMES, Config
from rltrain.errors import RltrainError, UserError
from rltrain.run import resuming
from rltrain.run.files import UNFINISHED, cure_for, write_whole

log = logging.getLogger(__name__)

LOGS = "run_logs"
LOCK = ".lock"
_EARLIER = ".earlier"


def folder_name(behavior: str) -> str:
    """The behavior's name, with whatever is unsafe in a file name written as %XX."""

    def escape(match: re.Match[str]) -> str:
        return f"%{ord(match[0][0]):02X}{match[0][1:]}"

    name = FORBIDDEN_IN_NAMES.sub(escape, re.sub(r"%(?=[0-9A-Fa-f]{2})", escape, behavior))
    return re.sub(rf"^(\.|{LOGS}$|{re.escape(CONFIGURATION)}$)", escape, name, flags=re.I) or "%00"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / LOGS
        self.has_begun = False
        self._configuration = ""
        self._lock: filelock.BaseFileLock | None = None

    def of(self, behavior: str) -> Path:
        return self.path / folder_name(behavior)

    def model_of(self, behavior: str) -> Path:
        return self.path / f"{folder_name(behavior)}.onnx"

    def behaviors(self) -> list[str]:
        """Those that have a checkpoint."""
        saved = [each for each in self._behavior_folders() if any(file.suffix == ".pt" for file in _own_files(each))]
        return [unquote(each.name).strip("\0") for each in saved]

    def holds_a_run(self) -> bool:
        return (self.path / CONFIGURATION).exists() or bool(self.behaviors())

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Locked against other runs. Until `begin`, nothing in it is lost, however the start fails."""
        self._refuse_nesting()
        try:
            self._take_lock()
        except OSError as error:
            raise RltrainError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another --results-dir."
            ) from error
        try:
            yield
        finally:
            if not self.has_begun:
                for earlier in self.logs.glob(f"*{_EARLIER}"):
                    earlier.replace(earlier.with_suffix(""))
            assert self._lock
            self._lock.release()

    def check_room_for(self, behavior: str, last_step: int) -> None:
        folder = self.of(behavior)
        if len(f"{folder.name}-{last_step}.onnx{UNFINISHED}".encode()) > limits.MAX_FILE_NAME:
            raise UserError(f"The behavior name '{behavior[:40]}...' is too long to name a file. Shorten it.")
        if (folder / CONFIGURATION).exists() and not _own_files(folder):
            raise UserError(f"'{behavior}' needs the folder {folder}, which holds another run. Use another --run-id.")

    def make_again(self, behavior: str) -> None:
        """Whatever has been deleted during the run."""
        if not (self.path / CONFIGURATION).exists():
            log.warning("%s has been deleted, with its earlier checkpoints. It is made again.", self.path)
            if self._lock and not (self.path / LOCK).exists():
                self._take_lock()
            write_whole(self.path / CONFIGURATION, self._configuration)
        self.logs.mkdir(exist_ok=True)
        self.of(behavior).mkdir(exist_ok=True)

    def changes_since_last_start(self, config: Config) -> str:
        """Outside the behaviors' own settings, which their checkpoints hold."""
        try:
            old = scalars.untyped(reader.read_file(self.path / CONFIGURATION))
        except UserError:
            return ""
        found = resuming.changes(old, scalars.untyped(reader.read_text(to_yaml(config), "")))
        ignored = ("behaviors", "default_settings", "checkpoint_settings")
        return resuming.listed([each for each in found if each[0][0] not in ignored and each[0][-1] != "seed"])

    def set_logs_aside(self) -> None:
        """Players overwrite their logs as they start, which is before the start is known to work."""
        if self.holds_a_run():
            for log in self.logs.glob("Player-*.log"):
                log.replace(log.with_name(log.name + _EARLIER))

    def begin(self, config: Config, erase: bool) -> None:
        """The start has worked. Only now is anything from an earlier run replaced."""
        doomed = [*self.logs.glob(f"*{_EARLIER}")]
        for folder in self._behavior_folders():
            own = _own_files(folder)
            doomed += [file for file in own if erase or file.suffix == UNFINISHED]
            if erase and own:
                doomed.append(self.path / f"{folder.name}.onnx")
        if erase:
            doomed += [self.logs / "timers.json", self.logs / "training_status.json"]
        try:
            for file in doomed:
                file.unlink(missing_ok=True)
            self._configuration = to_yaml(_without_one_off_flags(config))
            self.logs.mkdir(parents=True, exist_ok=True)
            write_whole(self.path / CONFIGURATION, self._configuration)
        except OSError as error:
            raise RltrainError(f"Cannot write to {self.path}: {error.strerror}. {cure_for(error)}") from error
        for folder in self._behavior_folders() if erase else ():
            if any(file.parent == folder for file in doomed) and not any(folder.iterdir()):
                folder.rmdir()
        self.has_begun = True

    def _take_lock(self) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK)  # the system frees it with its process
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"Another process is training in {self.path}. Stop it, or use another --run-id.") from None
        self._lock = lock

    def _refuse_nesting(self) -> None:
        """The id `a/b` is fine, unless `b` is one of the run `a`'s own folders."""
        path = self.path.resolve()
        for folder in () if (path / CONFIGURATION).exists() else (path, *path.parents):
            is_in_use = folder.name == LOGS or (folder.is_dir() and _own_files(folder))
            if (folder.parent / CONFIGURATION).exists() and is_in_use:
                raise UserError(f"{self.path} is within the files of the run {folder.parent}. Use another --run-id.")

    def _behavior_folders(self) -> list[Path]:
        """A folder with a configuration of its own is another run's, as with the ids `a` and `a/b`."""
        inside = sorted(self.path.iterdir()) if self.path.is_dir() else []
        folders = [each for each in inside if each.is_dir() and not each.is_symlink() and each.name != LOGS]
        return [each for each in folders if not (each / CONFIGURATION).exists() or _own_files(each)]


def _without_one_off_flags(config: Config) -> Config:
    """A saved `force: true` would erase a run whenever the file is used as a config."""
    saving = attrs.evolve(config.checkpoint_settings, force=False, resume=False, load_model=False, checkpoint="latest")
    return attrs.evolve(config, checkpoint_settings=saving)


def _own_files(folder: Path) -> list[Path]:
    """Those that rltrain or ML-Agents wrote in a behavior's folder."""
    models = rf"(checkpoint|best|{re.escape(folder.name)}-\d+)\.(pt|onnx|gif)"
    pattern = rf"({models}|last_replay_buffer\.(npz|hdf5)|events\.out\.tfevents\..*)({re.escape(UNFINISHED)})?"
    return [file for file in folder.iterdir() if re.fullmatch(pattern, file.name) and file.is_file()]
