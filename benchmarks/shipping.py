"""Measures `rltrain shrink` and `rltrain export --levels` on the stand-in's small vector games.

    python benchmarks/shipping.py [GAME ...]

Each written file is scored again by `rltrain eval` with another seed. Trained runs are kept in the results folder.
"""

import json
import sys

from harness import RESULTS, STANDIN, evaluate, rltrain

STEPS = {"reach": 6000, "drive": 6000, "jump": 6000, "shoot": 12_000, "push": 20_000}
LEVELS = "0.4,0.7"
EPISODES = 400


def measure(game: str) -> None:
    run = RESULTS / "shipping" / game
    scene = ["--env-args", "--scene", game]
    if not run.exists():
        settings = [f"max_steps={STEPS[game]}", "hyperparameters.steps_per_update=1"]
        flags = [f"--set=behaviors.*.{each}" for each in settings]
        rltrain("--auto", "--env", STANDIN, "--seed", 1, "--results-dir", run.parent, "--run-id", game, *flags, *scene)
    scene += ["--agents", 32]  # many agents play the episodes sooner

    def score(file: object) -> float:
        (mean,) = evaluate(file, "--sample", "--episodes", EPISODES, "--seed", 2, *scene).values()
        return mean

    shrunk = json.loads(rltrain("shrink", run, "--out", run / "small.onnx", "--json", *scene))
    random = shrunk["random_mean"]
    span = score(run) - random
    before, after = (shrunk[key]["multiplications"] for key in ("before", "after"))
    share = (score(shrunk["file"]) - random) / span
    print(f"{game}: {shrunk['layer_sizes']}, {before:,} to {after:,} multiplications, {share:.2f}", flush=True)
    for entry in json.loads(rltrain("export", run, "--levels", LEVELS, "--json", *scene))["levels"]:
        print(f"{game}: level {entry['level']}, {(score(entry['file']) - random) / span:.2f}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or STEPS:
        measure(name)
