"""Whether `rltrain explain` finds the useless inputs of the stand-in's small games, and how long it takes.

python benchmarks/explain.py [GAME ...]
"""

import json
import os
import subprocess
import sys
import time

import peers
from harness import RESULTS, STANDIN, rltrain

# For each game: the steps to train, and the parts of its first sensor that the game's docstring calls useless.
GAMES = {
    "reach": (10_000, [f"value {index}" for index in (1, 4, 8, 9, 10, 11)]),
    "drive": (6_000, ["tag 1"]),
    "jump": (12_000, ["value 5", "value 6"]),
    "shoot": (10_000, ["value 3", "value 5"]),
    "push": (6_000, ["value 6", "value 7"]),
    "walk": (12_000, ["value 32"]),
    "steer": (3_000, []),
    "remember": (4_000, ["value 4"]),
}
CAMERA = {"hyperparameters.steps_per_update": 3}  # on a CPU, --auto would update too seldom to learn in so few steps


def cpu_seconds() -> float:
    """Return the CPU time of all child processes so far, including the players. On Windows it is 0."""
    return os.times().children_user + os.times().children_system


def measure(game: str) -> None:
    steps, planted = GAMES[game]
    run = RESULTS / "explain" / game
    if not run.exists():
        settings = peers.task(game) | {"max_steps": steps} | (CAMERA if game == "steer" else {})
        flags = [f"--set=behaviors.*.{key}={json.dumps(value)}" for key, value in settings.items()]
        flags += [f"--results-dir={run.parent}", f"--run-id={game}"]
        rltrain("--auto", "--seed", 1, *flags, "--env", STANDIN, "--env-args", "--scene", game)
    command = [sys.executable, "-m", "rltrain", "explain", run, "--json", "--out", run / "plots"]
    started, cpu_before = time.perf_counter(), cpu_seconds()
    (found,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout).values()
    print(f"{game}: {time.perf_counter() - started:.0f} s, with {cpu_seconds() - cpu_before:.0f} s of CPU time")
    verdicts = [each["verdict"] for each in found["inputs"]]
    print(f"  score {found['score']['mean']:.3g}, blind {found['blind_score']['mean']:.3g}")
    print("  parts:", {each: verdicts.count(each) for each in sorted(set(verdicts))})
    for each in found["inputs"]:
        if each["part"] in planted:
            print(f"  planted {each['part']}: {each['verdict']}, {each['score_lost']:.3g} +/- {each['ci95']:.3g}")


if __name__ == "__main__":
    for name in sys.argv[1:] or GAMES:
        measure(name)
