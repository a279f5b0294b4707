"""Atomic file writes, and retries for files that another program has open ("held" files).

Windows refuses to delete, rename or replace such a file. A virus scanner closes it after a moment, so each change is
retried for a while. TensorBoard keeps files open for good, so callers must also handle a failure.
"""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import tenacity

from rltrain.errors import RltrainError

log = logging.getLogger(__name__)

UNFINISHED = ".unfinished"
EARLIER = ".earlier"  # the suffix of an earlier run's file that is kept until the new start has succeeded
SPARE = "checkpoint.spare.pt"  # written instead of checkpoint.pt while another program has that open
HELD = "Check that it can be read, and close any program that has it open."
# How long to retry a file that another program has open. It is short, as Windows gives a run only 5 seconds to save
# when its console closes.
HELD_SECONDS = 2.0
WINDOWS_MAX_PATH = 259
_FILE_SYSTEM_KEY = r"SYSTEM\CurrentControlSet\Control\FileSystem"

Result = TypeVar("Result")


class HeldError(PermissionError):
    """A file was still open in another program after all retries."""

    @staticmethod
    def of(path: Path) -> "HeldError":
        return HeldError(errno.EACCES, f"{path.name} is open in another program, or read-only", str(path))


def with_retries(action: Callable[[], Result]) -> Result:
    """Call `action`, and retry for a while if it raises `PermissionError`."""
    return _retrying(retry=tenacity.retry_if_exception_type(PermissionError), reraise=True)(action)


@contextlib.contextmanager
def replacing(path: Path, draft_suffix: str = UNFINISHED) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is complete, so that a crash leaves the old file."""
    draft = path.with_name(path.name + draft_suffix)
    try:
        if draft.is_symlink():  # in a downloaded run, the link could point to any file
            draft.unlink()
        with with_retries(lambda: draft.open("wb")) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if move({draft: path}):
            raise HeldError.of(path)
    finally:
        with contextlib.suppress(OSError):  # if this fails, the next run deletes the temporary file
            draft.unlink()


def write_whole(path: Path, data: bytes | str, draft_suffix: str = UNFINISHED) -> None:
    with replacing(path, draft_suffix) as file:
        file.write(data.encode() if isinstance(data, str) else data)


def write_for_user(path: Path, data: bytes | str) -> None:
    """Write a file at a path that the user chose. Makes its folder, and explains a failure."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, data)
    except OSError as error:
        raise RltrainError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from error


def remove(files: Iterable[Path]) -> list[Path]:
    """Delete the files. Returns those that could not be deleted because another program has them open."""
    return _change_each(files, lambda file: file.unlink(missing_ok=True))


def move(places: Mapping[Path, Path]) -> list[Path]:
    """Move each key of `places` to its value. Returns the files that stayed because they are open elsewhere."""
    return _change_each(places, lambda file: file.replace(places[file]))


@contextlib.contextmanager
def moved_together(places: Mapping[Path, Path]) -> Iterator[None]:
    """Move the files, and run the block. If a file cannot be moved or the block fails, move them all back."""
    try:
        if held := move(places):
            raise HeldError.of(held[0])
        yield
    except BaseException:
        way_back = {new: old for old, new in places.items() if not old.exists()}
        for file in move(way_back):
            log.warning("%s is intact, but could not be moved back. Rename it to %s.", file, way_back[file])
        raise


def longest_path() -> int:
    """Return the longest allowed path, in characters. Only Windows has a limit, unless long paths are enabled."""
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _FILE_SYSTEM_KEY) as key:
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return sys.maxsize
        return WINDOWS_MAX_PATH
    return sys.maxsize


def cure_for(error: OSError) -> str:
    if isinstance(error, HeldError):
        return "Close that program."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space."
    return "Check that the folder can be written to."


def _change_each(files: Iterable[Path], change: Callable[[Path], object]) -> list[Path]:
    """Apply `change` to each file, and retry after a `PermissionError`. Returns the files that still fail."""
    held = list(files)

    def is_refused(file: Path) -> bool:
        try:
            change(file)
        except PermissionError:
            return True
        return False

    def attempt() -> list[Path]:
        held[:] = [file for file in held if is_refused(file)]
        return held

    return _retrying(retry=tenacity.retry_if_result(bool), retry_error_callback=lambda _: held)(attempt)


def _retrying(**rules: Any) -> tenacity.Retrying:
    pauses = tenacity.wait_exponential(multiplier=0.01, max=0.2)
    return tenacity.Retrying(stop=tenacity.stop_after_delay(HELD_SECONDS), wait=pauses, **rules)
