"""Measures `rltrain shrink` and `rltrain export --levels` on the stand-in's small vector games.

    python benchmarks/shipping.py shrink|levels [GAME ...]

Each written file is scored again by `rltrain eval` with another seed. Trained runs are kept in the results folder.
"""

import json
import sys

from harness import RESULTS, STANDIN, evaluate, rltrain

STEPS = {"reach": 6000, "drive": 6000, "jump": 6000, "shoot": 12_000, "push": 20_000}
LEVELS = "0.4,0.7"
EPISODES = 400


def measure(part: str, game: str) -> None:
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

    command = ["shrink", "--out", run / "small.onnx"] if part == "shrink" else ["export", "--levels", LEVELS]
    found = json.loads(rltrain(*command, run, "--json", *scene))
    random = found["random_mean"]
    best = score(run)
    print(f"{game}: from {random:.4g} at random to {best:.4g}")
    for entry in found.get("levels", [found]):
        if part == "shrink":
            what = f"{found['layer_sizes']}, {[found[key]['multiplications'] for key in ('before', 'after')]}"
        else:
            what = f"level {entry['level']}"
        print(f"{game}: {what}, share {(score(entry['file']) - random) / (best - random):.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["shrink"], ["levels"]):
        sys.exit(__doc__)
    for name in sys.argv[2:] or STEPS:
        measure(sys.argv[1], name)
