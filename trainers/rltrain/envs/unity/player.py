"""Finds, starts and ends a Unity build."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from mlagents_envs.env_utils import validate_environment_path

from rltrain.envs import watchdog
from rltrain.envs.base import EnvContext
from rltrain.errors import UserError

QUIT_SECONDS = 10
LOG_TAIL_LINES = 15


def find_build(path: str) -> Path:
    expanded = Path(path).expanduser()
    found = expanded if expanded.is_file() else validate_environment_path(str(expanded)) or shutil.which(path)
    if not found:
        raise UserError(
            f"No Unity build was found at '{path}'. Give --env the path of the executable, "
            "or a prefix as in gym:CartPole-v1. Leave it out to train in the Editor."
        )
    return Path(found).absolute()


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
            if not context.log_dir.is_dir():  # the run's folder is on another machine
                self._log = Path(tempfile.mkdtemp(prefix="rltrain-")) / self._log.name
            arguments += ["-logFile", str(self._log)]

        output = None if context.debug else subprocess.DEVNULL
        watchdog.start()
        try:
            self._process = subprocess.Popen(
                arguments + own_arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **watchdog.OWN_GROUP,
            )
        except OSError as error:
            raise UserError(
                f"Cannot start {build}: {error.strerror}. It must be built for this system, "
                "and be executable (chmod +x)."
            ) from error
        watchdog.guard(self._process.pid)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def log_tail(self) -> str:
        """The end of the player's log, to append to a message."""
        if not (self._log and self._log.is_file()):
            return ""
        with self._log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            lines = file.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        return "\n  | ".join([f"\nThe end of {self._log}:", *lines]) if lines else ""

    def end(self, politely: bool) -> None:
        try:
            self._process.wait(QUIT_SECONDS if politely else 0)
        except subprocess.TimeoutExpired:
            watchdog.kill_tree(self._process.pid)
            self._process.wait()
