"""Trains on one of the stand-in player's games until it is learned, and measures any trainer in one way."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import yaml
from harness import STANDIN
from speed import free_port

from rltrain_mocks.player.games import GAMES
from rltrain_mocks.player.games.base import EPISODE

AGENTS = 8
STRETCH = 30  # episodes
CURVE_POINTS = 25

Episode = tuple[int, float]  # the steps of all agents when it ended, and its return


def stretches(episodes: list[Episode]) -> list[Episode]:
    """For each run of consecutive episodes, the step at its middle and its mean return."""
    returns = [value for _, value in episodes]
    starts = range(len(episodes) - STRETCH + 1)
    return [(episodes[start + STRETCH // 2][0], statistics.fmean(returns[start : start + STRETCH])) for start in starts]


def play(program: list, game: str, behavior: dict, seed: int, cap: int, frame_ms: float = 0, stop: bool = True) -> dict:
    """Runs `program` with `behavior` for a config, up to `cap` steps or, if `stop`, to the goal.

    `steps` and `seconds` are those to the middle of the first stretch that averages the goal, and from the launch.
    If it was not `learned`, they are those to the middle of the last stretch.
    """
    with tempfile.TemporaryDirectory() as name, (Path(name) / "output").open("w") as output:
        folder = Path(name)
        (folder / "config.yaml").write_text(yaml.safe_dump({"behaviors": {GAMES[game].behavior: behavior}}))
        flags = ["--results-dir", folder, "--run-id", "run", "--seed", seed, "--base-port", free_port()]
        flags += ["--env", STANDIN, "--env-args", "--scene", game, "--agents", AGENTS, "--frame-ms", frame_ms]
        trainer = psutil.Popen(list(map(str, [*program, folder / "config.yaml", *flags])), stdout=output, stderr=output)
        try:
            return _watch(trainer, folder, GAMES[game].goal, cap, stop)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*trainer.children(recursive=True), trainer]:
                    process.kill()
            trainer.wait()


def _watch(trainer: psutil.Popen, folder: Path, goal: float, cap: int, stop: bool) -> dict:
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
        fresh = stretches(episodes[len(curve) :])
        curve += fresh
        reached = reached or next((step for step, mean in fresh if mean >= goal), None)
    steps = reached or curve[-1][0]
    shown = [point for point in curve if not stop or point[0] <= steps]
    shown = shown[:: -max(1, len(shown) // CURVE_POINTS)][::-1]
    return {
        "learned": reached is not None,
        "steps": steps,
        "seconds": round(seconds[steps], 1),
        "seconds a step": (seconds[episodes[-1][0]] - seconds[episodes[0][0]]) / (episodes[-1][0] - episodes[0][0]),
        "peak MiB": round(peak / 2**20),
        "curve": [[step, float(f"{mean:.3g}")] for step, mean in shown],
    }
