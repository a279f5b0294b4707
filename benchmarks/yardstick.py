"""Trains on one of the stand-in player's games until it is learned, and measures any trainer in one way."""

import bisect
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import yaml
from harness import STANDIN
from speed import free_port

from rltrain_mocks.player.crews import CREW_SCENES
from rltrain_mocks.player.games import GAMES
from rltrain_mocks.player.games.base import EPISODE
from rltrain_mocks.player.large import LARGE_SCENES

AGENTS = 8
STRETCH = 30  # episodes
CURVE_POINTS = 25

Episode = tuple[int, float]  # the steps of all agents when it ended, and its return


def stretches(episodes: list[Episode], first: int, span: int) -> list[Episode]:
    """The step at the middle, and the mean return, of each stretch that starts at the episode `first` or later.

    A stretch is `STRETCH` consecutive episodes, or as many more as cover `span` steps.
    """
    found = []
    for start in range(first, len(episodes)):
        covering = bisect.bisect_left(episodes, episodes[start][0] + span, key=lambda episode: episode[0]) + 1
        end = max(start + STRETCH, covering if span else 0)
        if end > len(episodes):
            break
        middle = episodes[start][0] + span // 2 if end > start + STRETCH else episodes[start + STRETCH // 2][0]
        found.append((middle, statistics.fmean(value for _, value in episodes[start:end])))
    return found


def play(program: list, game: str, behavior: dict, seed: int, cap: int, frame_ms: float = 0, stop: bool = True) -> dict:
    """Runs `program` with `behavior` for a config, up to `cap` steps or, if `stop`, to the goal.

    `steps` and `seconds` are those to the middle of the first stretch that averages the goal, and from the launch.
    If it was not `learned`, they are those to the middle of the last stretch.
    """
    scene = (GAMES | LARGE_SCENES | CREW_SCENES)[game]
    agents = getattr(scene, "areas", AGENTS)
    # In a large scene, wins end far sooner than time-outs. A stretch must be long enough to hold both.
    span = 0 if game in GAMES else agents * getattr(scene, "teams", [0]).count(0) * scene.max_decisions
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        folder = Path(name)
        (folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": {scene.behavior: behavior}}))
        flags = ["--results-dir", folder, "--run-id", "run", "--seed", seed, "--base-port", free_port()]
        flags += ["--env", STANDIN, "--env-args", "--scene", game, "--agents", agents, "--frame-ms", frame_ms]
        flags += ["--scripted-opponents"] * (game == "soccer")
        trainer = psutil.Popen(list(map(str, [*program, folder / "config.yaml", *flags])), stdout=output, stderr=output)
        try:
            return _watch(trainer, folder, scene.goal, span, cap, stop)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*trainer.children(recursive=True), trainer]:
                    process.kill()
            trainer.wait()


def _watch(trainer: psutil.Popen, folder: Path, goal: float, span: int, cap: int, stop: bool) -> dict:
    started = time.time()
    log = folder / "run" / "run_logs" / "Player-0.log"
    episodes: list[Episode] = []
    curve: list[Episode] = []
    seconds: dict[int, float] = {}  # by step
    read = peak = 0
    reached = None
    while not (stop and reached) and not (curve and curve[-1][0] >= cap):
        time.sleep(0.1)
        if trainer.poll() is not None:
            raise RuntimeError((folder / "output").read_text())
        peak = max(peak, trainer.memory_info().rss)
        lines = log.read_text().split("\n")[read:-1] if log.exists() else []
        read += len(lines)
        for _, step, value in (line.split() for line in lines if line.startswith(f"{EPISODE} ")):
            episodes.append((int(step), float(value)))
            seconds[int(step)] = time.time() - started
        fresh = stretches(episodes, len(curve), span)
        curve += fresh
        reached = reached or next((step for step, mean in fresh if mean >= goal), None)
    steps = reached or curve[-1][0]
    shown = [point for point in curve if not stop or point[0] <= steps]
    shown = shown[:: -max(1, len(shown) // CURVE_POINTS)][::-1]
    return {
        "learned": reached is not None,
        "steps": steps,
        "seconds": round(next(second for step, second in seconds.items() if step >= steps), 1),
        "seconds a step": (seconds[episodes[-1][0]] - seconds[episodes[0][0]]) / (episodes[-1][0] - episodes[0][0]),
        "peak MiB": round(peak / 2**20),
        "curve": [[step, float(f"{mean:.3g}")] for step, mean in shown],
    }
