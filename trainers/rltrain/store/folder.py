"""The layout of a run's folder, which is the same as in ML-Agents."""

import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

from rltrain.config import fields
from rltrain.config.loading import CONFIGURATION
from rltrain.config.settings import FORBIDDEN_IN_NAMES
from rltrain.errors import UserError
from rltrain.store import checkpoint
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import EARLIER, SPARE, UNFINISHED, longest_path

LOGS = "run_logs"
EVENT_FILE_LENGTH = 45  # the length of a TensorBoard event file's name, with its time and process id


def folder_name(behavior: str) -> str:
    """Return the behavior's name, with characters that are unsafe in a file name written as %XX."""

    def escape(match: re.Match[str]) -> str:
        return f"%{ord(match[0][0]):02X}{match[0][1:]}"

    name = FORBIDDEN_IN_NAMES.sub(escape, re.sub(r"%(?=[0-9A-Fa-f]{2})", escape, behavior))
    return re.sub(rf"^(\.|{LOGS}$|{re.escape(CONFIGURATION)}$)", escape, name, flags=re.I) or "%00"


class RunFolder:
    """The paths in a run's folder, and read-only checks of it. `RunStore` does the writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / LOGS
        self.configuration = path / CONFIGURATION
        self.report = path / "report.html"

    def of(self, behavior: str) -> Path:
        return self.path / folder_name(behavior)

    def model_of(self, behavior: str) -> Path:
        return self.path / f"{folder_name(behavior)}.onnx"

    def replay_of(self, behavior: str) -> Path:
        return self.of(behavior) / "last_replay_buffer.npz"

    def behaviors(self) -> list[str]:
        """Return the names of the behaviors that have a checkpoint."""
        saved = [each for each in self.behavior_folders() if has_checkpoint(each)]
        return [unquote(each.name).strip("\0") for each in saved]

    def checkpoints(self, which: str = "latest") -> dict[str, Checkpoint]:
        return {name: checkpoint.load(self.of(name), which) for name in self.behaviors()}

    def holds_a_run(self) -> bool:
        return self.configuration.exists() or bool(self.behaviors())

    def behavior_folders(self) -> list[Path]:
        """Return the behaviors' subfolders.

        The logs are left out, and so is a nested run, as `a/b` is in the run `a`.
        """
        inside = sorted(self.path.iterdir()) if self.path.is_dir() else []
        folders = [each for each in inside if each.is_dir() and not each.is_symlink() and each.name != LOGS]
        return [each for each in folders if not (each / CONFIGURATION).exists() or own_files(each)]

    def check_room_for(self, behavior: str, last_step: int) -> None:
        folder = self.of(behavior)
        longest = f"{folder.name}-{last_step}.onnx{UNFINISHED}"
        if len(longest.encode()) > fields.MAX_FILE_NAME:
            raise UserError(f"The behavior name '{behavior[:40]}...' is too long to name a file. Shorten it.")
        check_path_length(folder / longest.ljust(EVENT_FILE_LENGTH, "_"))
        if (folder / CONFIGURATION).exists() and not own_files(folder):
            raise UserError(f"'{behavior}' needs the folder {folder}, which holds another run. Use another --run-id.")

    def twin_of(self, behavior: str) -> Path | None:
        """Return a folder that differs from this behavior's only in case, if the disk treats both as one."""
        own = self.of(behavior)
        others = [each for each in self.behavior_folders() if own.exists() and each.name != own.name]
        return next((each for each in others if _folded(each.name) == _folded(own.name) and each.samefile(own)), None)

    def check_not_nested(self) -> None:
        """Refuse an id such as `a/b` if `b` is a behavior's folder, or the logs, of the run `a`."""
        path = self.path.resolve()
        for folder in () if self.configuration.exists() else (path, *path.parents):
            if (folder.parent / CONFIGURATION).exists() and (folder.name == LOGS or own_files(folder)):
                raise UserError(f"{self.path} is within the files of the run {folder.parent}. Use another --run-id.")


def own_files(folder: Path) -> list[Path]:
    """Return the files in a behavior's folder that rltrain or ML-Agents wrote."""
    models = rf"(checkpoint|best|{re.escape(folder.name)}-\d+)\.(pt|onnx|gif)|{re.escape(SPARE)}"
    names = rf"{models}|last_replay_buffer\.(npz|hdf5)|events\.out\.tfevents\..*"
    pattern = rf"({names})({re.escape(UNFINISHED)}|{re.escape(EARLIER)})?"
    return [file for file in folder.glob("*") if re.fullmatch(pattern, file.name) and file.is_file()]


def has_checkpoint(folder: Path) -> bool:
    return any(file.suffix == ".pt" for file in own_files(folder))


def check_path_length(file: Path) -> None:
    """Refuse a path that is too long for Windows, which would report it as missing at the first checkpoint."""
    if (length := len(str(file.absolute()))) > longest_path():
        raise UserError(
            f"The paths in {file.parent.absolute()} need {length} characters, and Windows allows {longest_path()}. "
            "Use a shorter --results-dir or --run-id, or turn on Windows' LongPathsEnabled."
        )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
