"""The `rltrain-standin` executable. Its own options follow a trainer's `--env-args`."""

import argparse
import os
import sys
import time
from pathlib import Path

from rltrain_mocks.player import ball, cues, flawed, games, irregular, teams
from rltrain_mocks.player.academy import Academy, Quit, Violation
from rltrain_mocks.player.crews import CREW_SCENES
from rltrain_mocks.player.game import Scene
from rltrain_mocks.player.large import LARGE_SCENES

SCENES: dict[str, type[Scene]] = {
    "ball": ball.BallScene,
    "irregular": irregular.IrregularScene,
    "cue": cues.CueScene,
    "group": teams.GroupScene,
    "duel": teams.DuelScene,
    "ledge": flawed.LedgeScene,
    "empty": Scene,
    **dict.fromkeys(games.GAMES, games.GameScene),
    **LARGE_SCENES,
    **CREW_SCENES,
}
CRASH_CODE = 7
VIOLATION_CODE = 3


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("rltrain-standin", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--mlagents-port", type=int)
    add("-logFile", "-logfile", dest="log", type=Path)
    add("-nographics", action="store_true", help="cameras see black")
    add("-batchmode", action="store_true")
    add("--scene", choices=SCENES, default="ball")
    add("--agents", type=int, help="or areas, in scenes with groups or teams (12, or the scene's own number)")
    add("--sensor", choices=cues.SENSORS, default="vector", help="that shows the cue scene's cue")
    add("--actions", choices=["discrete", "continuous", "hybrid"], default="discrete", help="of the cue scene")
    add("--delay", type=int, default=0, help="steps between the cue and the answer")
    add("--pixels", type=int, default=20, help="a camera's width and height")
    add("--flaw", choices=flawed.FLAWS, help="of the ledge scene")
    add("--asymmetric", action="store_true", help="the duel's teams have behaviors of their own")
    add("--scripted-opponents", action="store_true", help="a script plays the soccer scene's second team")
    add("--package-version", default="3.0.0")
    add("--api-version", default="1.5.0")
    add("--host", default="localhost")
    add("--frame-ms", type=float, default=0, help="sleep this long for each rendered frame")
    add("--uneven-frames", action="store_true", help="draw each frame's time at random, with a mean of --frame-ms")
    add("--ticks-per-frame", type=float, help="run this many ticks back to back (1), and log each frame's time")
    add("--fault", choices=["crash", "hang", "quit", "never-connect", "die-at-start"])
    add("--fault-step", type=int, default=50)
    add("--fault-once", type=Path, help="only the first player to create this file has the fault")
    options = parser.parse_args(words)
    if options.ticks_per_frame is not None and not options.ticks_per_frame > 0:
        parser.error("--ticks-per-frame must be above 0")
    if options.agents is None:
        options.agents = getattr(SCENES[options.scene], "areas", 12)
    return options


def main() -> int:
    options = parse(sys.argv[1:])
    file = options.log.open("w", buffering=1, encoding="utf-8") if options.log else sys.stdout

    def log(line: str) -> None:
        print(line, file=file)

    log(f"stand-in player {os.getpid()}: {' '.join(sys.argv[1:])}")
    fault = _claimed_fault(options)
    if fault == "die-at-start":
        log("Failed to open a display")
        return CRASH_CODE
    academy = Academy(options, log)
    if fault == "never-connect" or not options.mlagents_port or not academy.connect():
        log("no trainer; playing on")
        _idle()
    scene = SCENES[options.scene](academy, options)
    try:
        while not (fault and academy.steps == options.fault_step):
            academy.step(scene)
            if not academy.agents:
                time.sleep(0.01)
    except Quit as reason:
        log(f"quit after {academy.decisions} decisions: {reason}")
        return 0
    except Violation as violation:
        log(f"VIOLATION: {violation}")
        return VIOLATION_CODE
    log(f"fault: {fault}")
    if fault == "hang":
        _idle()
    if fault == "quit":
        academy.say_goodbye()
    return CRASH_CODE if fault == "crash" else 0


def _claimed_fault(options: argparse.Namespace) -> str | None:
    try:
        if options.fault_once:
            options.fault_once.touch(exist_ok=False)
    except FileExistsError:
        return None
    return options.fault


def _idle() -> None:
    """Unity would go on forever. This gives up after a while, in case a test fails to end it."""
    time.sleep(600)
    sys.exit(0)
