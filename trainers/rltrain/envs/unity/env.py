"""The adapter for a Unity build, with the messages for the ways in which it can fail."""

import logging
from typing import Any

from rltrain.envs.base import EnvContext, Tick
from rltrain.envs.unity.connection import DECISION_ADVICE, Connection
from rltrain.envs.unity.editor import Editor
from rltrain.envs.unity.player import Player, find_build
from rltrain.errors import EnvError

log = logging.getLogger(__name__)

FIRST_ATTACH_PORT = 5005


class UnityEnv(Connection):
    """Starts `build` or, with `attach`, waits for a player that the user starts. With neither, it is an `Editor`."""

    def __new__(cls, build: str | None, context: EnvContext) -> Any:
        return super().__new__(cls) if build or context.settings.attach else Editor(context)

    def __init__(self, build: str | None, context: EnvContext) -> None:
        settings = context.settings
        executable = find_build(build) if build and not settings.attach else None
        base_port = settings.base_port or (FIRST_ATTACH_PORT if settings.attach else None)
        super().__init__(f"Player {context.index}", base_port and base_port + context.index, context)
        self._has_failed = False
        try:  # Unity tries to connect only once, so the server must be up first
            self._player = Player(executable, self._server.port, context) if executable else None
        except BaseException:
            self._server.stop()
            raise
        if settings.attach:
            log.info("Waiting for a player started with --mlagents-port %d.", self._server.port)
        if settings.keep_alive and context.index == 0:
            log.warning("--keep-alive is for the Editor, and has no effect on a build.")

    def is_ready(self) -> bool:
        return super().is_ready() or self._problem() is not None

    def close(self) -> None:
        self._server.say_goodbye()
        if self._player:
            self._player.end(politely=self._has_stepped and not self._has_failed)
        super().close()

    def _on_silence(self) -> None:
        if problem := self._problem():
            raise self._failure(problem)

    def _on_goodbye(self) -> Tick:
        raise self._failure("quit. Its window was closed, or the game called Application.Quit.")

    def _problem(self) -> str | None:
        if self._player and (code := self._player.exit_code) is not None:
            if self._exchange is None:
                return (
                    f"died with exit code {code} before it connected. On a machine without a display, "
                    "pass --no-graphics; and keep the build's data folder beside it."
                )
            return f"died with exit code {code}. It crashed, or the system ran out of memory."
        if not self._is_late:
            return None
        if self._exchange is None:
            return (
                f"did not connect to port {self._server.port} {self._in_time}. The scene needs an Agent, "
                "and a build must not be a web or mobile one."
            )
        if not self._has_stepped:
            return f"connected, but no agent asked for a decision {self._in_time}. {DECISION_ADVICE}"
        return f"stopped answering: nothing came {self._in_time}. It hangs, is paused, or has no deciding agent left."

    def _failure(self, problem: str) -> EnvError:
        self._has_failed = True
        return super()._failure(f"{problem}{self._player.log_tail() if self._player else ''}")
