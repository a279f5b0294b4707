"""The layout of a run's folder, which is that of ML-Agents."""

import re
from pathlib import Path
from urllib.parse import unquote

from rltrain.config import limits
from rltrain.config.loading import CONFIGURATION
from rltrain.config.settings import FORBIDDEN_IN_NAMES
from rltrain.errors import UserError
from rltrain.store import checkpoint
from rltrain.store.checkpoint import Checkpoint
from rltrain.store.files import UNFINISHED

LOGS = "run_logs"


def folder_name(behavior: str) -> str:
    """The behavior's name, with whatever is unsafe in a file name written as %XX."""

    def escape(match: re.Match[str]) -> str:
        return f"%{ord(match[0][0]):02X}{match[0][1:]}"

    name = FORBIDDEN_IN_NAMES.sub(escape, re.sub(r"%(?=[0-9A-Fa-f]{2})", escape, behavior))
    return re.sub(rf"^(\.|{LOGS}$|{re.escape(CONFIGURATION)}$)", escape, name, flags=re.I) or "%00"


class RunFolder:
    """Says where things are, and reads them. `RunStore` writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / LOGS
        self.configuration = path / CONFIGURATION

    def of(self, behavior: str) -> Path:
        return self.path / folder_name(behavior)

    def model_of(self, behavior: str) -> Path:
        return self.path / f"{folder_name(behavior)}.onnx"

    def replay_of(self, behavior: str) -> Path:
        return self.of(behavior) / "last_replay_buffer.npz"

    def behaviors(self) -> list[str]:
        """Those that have a checkpoint."""
        saved = [each for each in self.behavior_folders() if any(file.suffix == ".pt" for file in own_files(each))]
        return [unquote(each.name).strip("\0") for each in saved]

    def checkpoints(self, which: str = "latest") -> dict[str, Checkpoint]:
        return {name: checkpoint.load(self.of(name), which) for name in self.behaviors()}

    def holds_a_run(self) -> bool:
        return self.configuration.exists() or bool(self.behaviors())

    def behavior_folders(self) -> list[Path]:
        """A folder that holds only a configuration of its own is another run's, as with the ids `a` and `a/b`."""
        inside = sorted(self.path.iterdir()) if self.path.is_dir() else []
        folders = [each for each in inside if each.is_dir() and not each.is_symlink() and each.name != LOGS]
        return [each for each in folders if not (each / CONFIGURATION).exists() or own_files(each)]

    def check_room_for(self, behavior: str, last_step: int) -> None:
        folder = self.of(behavior)
        if len(f"{folder.name}-{last_step}.onnx{UNFINISHED}".encode()) > limits.MAX_FILE_NAME:
            raise UserError(f"The behavior name '{behavior[:40]}...' is too long to name a file. Shorten it.")
        if (folder / CONFIGURATION).exists() and not own_files(folder):
            raise UserError(f"'{behavior}' needs the folder {folder}, which holds another run. Use another --run-id.")

    def check_not_nested(self) -> None:
        """The id `a/b` is fine, unless `b` is one of the run `a`'s own folders."""
        path = self.path.resolve()
        for folder in () if self.configuration.exists() else (path, *path.parents):
            if (folder.parent / CONFIGURATION).exists() and (folder.name == LOGS or own_files(folder)):
                raise UserError(f"{self.path} is within the files of the run {folder.parent}. Use another --run-id.")


def own_files(folder: Path) -> list[Path]:
    """Those that rltrain or ML-Agents wrote in a behavior's folder."""
    models = rf"(checkpoint|best|{re.escape(folder.name)}-\d+)\.(pt|onnx|gif)"
    pattern = rf"({models}|last_replay_buffer\.(npz|hdf5)|events\.out\.tfevents\..*)({re.escape(UNFINISHED)})?"
    return [file for file in folder.glob("*") if re.fullmatch(pattern, file.name) and file.is_file()]
