"""Whether `rltrain explain` finds the useless inputs of the stand-in's small games, and how long it takes.

python benchmarks/explain.py [GAME ...]
"""

import json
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


def measure(game: str) -> None:
    steps, planted = GAMES[game]
    run = RESULTS / "explain" / game
    if not run.exists():
        settings = peers.task(game) | {"max_steps": steps}
        flags = [f"--set=behaviors.*.{key}={json.dumps(value)}" for key, value in settings.items()]
        flags += [f"--results-dir={run.parent}", f"--run-id={game}"]
        rltrain("--auto", "--seed", 1, *flags, "--env", STANDIN, "--env-args", "--scene", game)
    started = time.perf_counter()
    (found,) = json.loads(rltrain("explain", run, "--json", "--out", run / "plots")).values()
    seconds = time.perf_counter() - started
    verdicts = [each["verdict"] for each in found["inputs"]]
    print(f"{game}: {seconds:.0f} s, score {found['score']['mean']:.3g}, blind {found['blind_score']['mean']:.3g}")
    print("  parts:", {each: verdicts.count(each) for each in sorted(set(verdicts))})
    for each in found["inputs"]:
        if each["part"] in planted:
            print(f"  planted {each['part']}: {each['verdict']}, {each['score_lost']:.3g} +/- {each['ci95']:.3g}")


if __name__ == "__main__":
    for name in sys.argv[1:] or GAMES:
        measure(name)
