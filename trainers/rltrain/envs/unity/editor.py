"""The adapter for the Unity Editor, which a person can pause, stop and change during a run."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

from rltrain.envs.base import Env, EnvContext, Stopped, Tick
from rltrain.envs.unity.connection import DECISION_ADVICE, Connection
from rltrain.envs.unity.decoding import split_name
from rltrain.errors import EnvError, UserError
from rltrain.specs import BehaviorSpec

log = logging.getLogger(__name__)

_TITLES = ("before", "now")
LOOK_SECONDS = 1  # how often to check that a silent Editor is still connected
PLAY_AGAIN = "Press Play to continue, or Ctrl-C to end the run."


class _KnownBehaviors:
    """Remembers a run's behaviors, and reports how the scene has changed each time the user presses Play."""

    def __init__(self) -> None:
        self._specs: dict[str, BehaviorSpec] = {}
        self._opening: set[str] = set()  # the behaviors in the first step after Play was last pressed

    def check(self, specs: Mapping[str, BehaviorSpec]) -> None:
        """Raise UserError for a behavior that no longer fits the run's buffers and networks."""
        for name, now in specs.items():
            before = self._specs.get(name, now)
            if not before.fits(now):
                raise UserError(
                    f"The sensors or actions of '{name}' have changed:\n{before.beside(now, _TITLES)}\n"
                    "Undo that to continue this run. To keep it, start a new run with --initialize-from this one."
                )
            if before.unity_version != now.unity_version:  # the exported model depends on the package's version
                raise UserError(
                    f"The ML-Agents package has changed from {before.unity_version} to {now.unity_version}. "
                    "Start rltrain again with --resume."
                )
            for old, new in zip(before.observations, now.observations, strict=True):
                if old.dtype != new.dtype:
                    raise UserError(
                        f"The compression of the sensor {new} of '{name}' has changed. "
                        "Undo that, or start rltrain again with --resume."
                    )

    def check_names(self, wire_names: Iterable[str]) -> None:
        """Refuse a new behavior name in the first step after Play. It would start untrained, or lack a config."""
        names = {split_name(each)[0] for each in wire_names}
        new = sorted(names - self._opening - self._specs.keys()) if self._opening else []
        missing = sorted(self._opening - names)
        if new and missing:
            raise UserError(
                f"The scene had the behaviors {missing}, and has {new} in their place. Undo that to continue this "
                "run. To keep a new name, start a new run with the old name's checkpoint.pt as its init_path."
            )
        if new:
            raise UserError(
                f"The scene has the new behaviors {new}. Remove them to continue, or start rltrain again with "
                "--resume and a config that covers them."
            )
        if missing:
            log.warning("This Play began without %s. Until they have finished too, only Ctrl-C ends the run.", missing)
        self._opening = names

    def admit(self, specs: Mapping[str, BehaviorSpec]) -> None:
        """Store the behaviors' sensors and actions for the next check, and warn if a sensor was renamed."""
        for name, now in specs.items():
            before = self._specs.get(name, now)
            if before.observations != now.observations:
                log.warning(
                    "The sensors of '%s' have kept their sizes, but not their names or types. Training continues, "
                    "though their values may now mean something else:\n%s",
                    *(name, before.beside(now, _TITLES)),
                )
            self._specs[name] = now


class Editor(Connection):
    """The Unity Editor as an env. While it is stopped or paused, `receive` returns empty ticks with `is_waiting`.

    A paused Editor keeps its connection open, and a crashed one does not. Nothing else tells them apart.
    """

    restartable = False
    # A reconnection does not count toward the restart limits, as the user causes it, for example by editing a script.
    _rejoining_counts_as_restart = False

    def __init__(self, context: EnvContext) -> None:
        settings = context.settings
        if settings.num_envs > 1 or context.index:
            raise UserError("The Editor is one environment. For more than one, give --env a build's path.")
        self._keeps_alive = settings.keep_alive
        self._known = _KnownBehaviors()
        self._is_waiting = settings.keep_alive  # true while the Editor is stopped or paused
        self._next_look = 0.0
        super().__init__("The Editor", settings.editor_port, context)
        log.info("Listening on port %d. Press Play in the Unity Editor.", settings.editor_port)

    def reset(self) -> Tick:
        # After a script reload, the Editor reconnects without having quit. Report a wait, so that the run saves.
        if self._keeps_alive and self._hello is not None:
            self._is_waiting = True
            return Tick(is_waiting=True)
        return super().reset()

    def is_ready(self) -> bool:
        return super().is_ready() or self._is_waiting or self._silent_seconds > LOOK_SECONDS

    def _start_over(self, context: EnvContext, hello: Any) -> None:
        super()._start_over(context, hello)
        self._is_lost = False
        self._is_paused = False

    def _accept(self, hello: Any, context: EnvContext) -> Env:
        # After a script reload, agents may stop asking for decisions. Unity does not call Awake again, and a Decision
        # Requester subscribes to steps there.
        if self._is_playing:
            log.info("The Editor is back. If it has reloaded scripts and its agents stand still, press Stop and Play.")
        return super()._accept(hello, context)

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
            advice = "" if self._is_lost else " Press Play once rltrain is listening. The scene needs an Agent."
            raise self._failure(f"{problem} {self._in_time}.{advice} --keep-alive waits without a limit.")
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
            problem = f"connected, but no agent asked for a decision {self._in_time}. {DECISION_ADVICE}"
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
            self._tell_to_quit()
            self._is_waiting = True
            return Tick(is_waiting=True)

    def _read(self, output: Any) -> Tick:
        known = len(self.specs)
        tick = super()._read(output)
        if len(self.specs) > known:
            self._known.check(self.specs)
            if self._keeps_alive and not self._has_stepped:
                self._known.check_names(output.rl_output.agentInfos)
            self._known.admit(self.specs)
        return tick
