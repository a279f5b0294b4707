"""The Unity Editor as an `Env`. A person pauses it, stops it and changes the scene."""

import logging
import time
from typing import Any

from rltrain.envs.base import Env, EnvContext, Stopped, Tick
from rltrain.envs.restarts import PlayedAgain
from rltrain.envs.unity.connection import DECISION_CURE, Connection
from rltrain.envs.unity.roster import Roster
from rltrain.errors import EnvError, UserError

log = logging.getLogger(__name__)

LOOK_SECONDS = 1  # between two looks at a silent Editor's connection
PLAY_AGAIN = "Press Play to go on, or Ctrl-C to end the run."


class Editor(Connection):
    """While it is stopped or paused, `receive` gives empty ticks that say so.

    A paused Editor keeps its connection open, and one that has crashed does not. Only that tells them apart.
    """

    restartable = False
    _rejoined = PlayedAgain

    def __init__(self, context: EnvContext) -> None:
        settings = context.settings
        if settings.num_envs > 1 or context.index:
            raise UserError("The Editor is one environment. For more than one, give --env a build's path.")
        self._keeps_alive = settings.keep_alive
        self._roster = Roster()
        self._is_waiting = settings.keep_alive  # until the next step
        self._next_look = 0.0
        super().__init__("The Editor", settings.editor_port, context)
        log.info("Listening on port %d. Press Play in the Unity Editor.", settings.editor_port)

    def reset(self) -> Tick:
        if self._keeps_alive and self._hello is not None:  # a script reload comes without a goodbye, so save now
            self._is_waiting = True
            return Tick(is_waiting=True)
        return super().reset()

    def is_ready(self) -> bool:
        return super().is_ready() or self._is_waiting or self._silent_seconds > LOOK_SECONDS

    def _start_over(self, context: EnvContext, hello: Any) -> None:
        super()._start_over(context, hello)
        self._is_lost = False
        self._is_paused = False

    def _welcome(self, hello: Any, context: EnvContext) -> Env:
        if self._is_playing:  # a Decision Requester subscribes in Awake, which a reload does not call
            log.info("The Editor is back. If it has reloaded scripts and its agents stand still, press Stop and Play.")
        return super()._welcome(hello, context)

    def _on_goodbye(self) -> Tick:
        if not self._keeps_alive:
            log.info("The Editor left Play mode.")
            self._server.say_goodbye()
            raise Stopped
        log.info("The Editor left Play mode. %s", PLAY_AGAIN)
        self._is_waiting = True
        return Tick(is_waiting=True)

    def _on_silence(self) -> Tick | None:
        if self._is_playing and not self._is_lost:
            if self._has_hung_up():
                self._note_loss()
            elif self._is_late and not self._is_paused:
                self._note_pause()
        elif self._is_late and not self._keeps_alive:
            problem = "did not come back" if self._is_lost else f"did not connect to port {self._server.port}"
            cure = "" if self._is_lost else " Press Play once rltrain is listening. The scene needs an Agent."
            raise self._failure(f"{problem} {self._in_time}.{cure} --keep-alive waits without a limit.")
        return Tick(is_waiting=True) if self._is_waiting else None

    def _has_hung_up(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + LOOK_SECONDS
        return not self._server.is_caller_connected()

    def _note_loss(self) -> None:
        self._is_lost = True
        self._is_waiting = True
        self._start_clock()
        outlook = PLAY_AGAIN if self._keeps_alive else f"The run ends unless it is back {self._in_time}."
        log.warning("The Editor has closed its connection. It has crashed, or is reloading scripts. %s", outlook)

    def _note_pause(self) -> None:
        self._is_paused = True
        self._is_waiting = True
        if self._has_stepped:
            problem = f"has sent nothing {self._in_time}. It is paused, at a breakpoint, or has no deciding agent left."
        else:
            problem = f"connected, but no agent asked for a decision {self._in_time}. {DECISION_CURE}"
        log.warning("The Editor %s The run waits for it, until Ctrl-C.", problem)

    def _on_step(self, output: Any) -> Tick | None:
        self._is_lost = False
        self._is_paused = False
        self._is_waiting = False
        try:
            return super()._on_step(output)
        except (EnvError, UserError) as error:
            if not self._keeps_alive:
                raise
            log.warning("%s\nThis Play is ended, and the run has lost nothing. %s", error, PLAY_AGAIN)
            self._send_away()
            self._is_waiting = True
            return Tick(is_waiting=True)

    def _read(self, output: Any) -> Tick:
        known = len(self.specs)
        tick = super()._read(output)
        if len(self.specs) > known:
            self._roster.check(self.specs)
            if self._keeps_alive and not self._has_stepped:
                self._roster.check_names(output.rl_output.agentInfos)
            self._roster.admit(self.specs)
        return tick
