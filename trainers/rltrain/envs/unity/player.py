"""Finds, starts and ends a Unity build."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rltrain.envs import watchdog
from rltrain.envs.base import EnvContext
from rltrain.errors import UserError

QUIT_SECONDS = 10
LOG_TAIL_LINES = 15
BUILD_SUFFIXES = {"win32": [".exe"], "darwin": [".app"], "linux": [".x86_64", ".x86"]}


def find_build(path: str) -> Path:
    """Return a build's executable. `path` may have any system's suffix or none, or name the build's folder."""
    given = Path(path.strip().strip('"')).expanduser()  # Windows turns a final \" into a quote
    found = next((each for each in _executables_for(given) if each.is_file()), None) or shutil.which(path)
    if not found:
        raise UserError(
            f"No Unity build was found at '{path}'. Give --env the path of the executable, "
            "or a prefix as in gym:CartPole-v1. Leave it out to train in the Editor."
        )
    return Path(found).absolute()


def _executables_for(given: Path) -> list[Path]:
    """List the paths that `given` may mean, the likeliest first."""
    has_suffix = any(given.suffix.lower() in suffixes for suffixes in BUILD_SUFFIXES.values())
    stem = given.with_suffix("") if has_suffix else given
    suffixes = BUILD_SUFFIXES.get(sys.platform, BUILD_SUFFIXES["linux"])
    named = [Path(f"{stem}{suffix}") for suffix in suffixes]
    inside = [each for suffix in suffixes for each in sorted(given.glob(f"*{suffix}")) if _is_a_game(each)]
    builds = [*named, *inside]
    if sys.platform == "darwin":  # the file in a bundle is named after the product, not after the bundle
        folders = {build / "Contents/MacOS": build.stem for build in builds}
        builds = [file for folder, name in folders.items() for file in (folder / name, *sorted(folder.glob("[!.]*")))]
    return [given, *builds, stem]


def _is_a_game(file: Path) -> bool:
    return not file.name.startswith("UnityCrashHandler")


class Player:
    """The process of one build, and its log."""

    def __init__(self, build: Path, port: int, context: EnvContext) -> None:
        own_arguments = context.settings.env_args or []
        arguments = [str(build)]
        if context.engine.no_graphics or (context.engine.no_graphics_monitor and context.index > 0):
            arguments += ["-nographics", "-batchmode"]
        arguments += ["--mlagents-port", str(port)]
        self._log: Path | None = None
        if "-logfile" in (lowered := [argument.lower() for argument in own_arguments]):
            self._log = next(map(Path, own_arguments[lowered.index("-logfile") + 1 :]), None)
        elif context.log_dir:
            self._log = context.log_dir.absolute() / f"Player-{context.index}.log"
            if not context.log_dir.is_dir():  # this is a Ray worker, and the run's folder is on another machine
                self._log = Path(tempfile.mkdtemp(prefix="rltrain-")) / self._log.name
            arguments += ["-logFile", str(self._log)]

        output = None if context.debug else subprocess.DEVNULL
        arguments += own_arguments
        try:
            self._process = watchdog.popen(arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except OSError as error:
            mode = "" if sys.platform == "win32" else ", and be executable (chmod +x)"
            raise UserError(
                f"Cannot start {build}: {error.strerror}. It must be built for this system{mode}."
            ) from error

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def log_tail(self) -> str:
        """Return the end of the player's log, formatted to append to a message."""
        lines = []
        if self._log:
            with contextlib.suppress(OSError), self._log.open("rb") as file:  # it may be missing or locked
                file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
                lines = file.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return "\n  | ".join([f"\nThe end of {self._log}:", *lines]) if lines else ""

    def end(self, politely: bool) -> None:
        watchdog.end(self._process, QUIT_SECONDS if politely else 0)
