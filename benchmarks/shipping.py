"""Measures `rltrain shrink`, `rltrain export --levels` and `action_smoothing` on small vector games.

    python benchmarks/shipping.py shrink|levels|smooth [GAME ...]
    python benchmarks/shipping.py duel

Each model is scored by `rltrain eval` with another seed. Trained runs are kept in the results folder.
"""

import json
import sys
from pathlib import Path

from harness import RESULTS, STANDIN, evaluate, rltrain

STEPS = {"reach": 6000, "drive": 6000, "jump": 6000, "shoot": 12_000, "push": 20_000}
CONTINUOUS_STEPS = {"ball": 5000, "reach": 8000, "shoot": 5000, "walk": 20_000, "Pendulum": 8000}
LEVELS = "0.4,0.7"
EPISODES = 400


def trained(run: Path, game: str, steps: int, *flags: object, agents: int = 12) -> list[object]:
    """Trains `run` with --auto, unless it exists. Returns the flags that play its game quickly, with many agents."""
    is_gym = game == "Pendulum"
    env = ["--env", "gym:Pendulum-v1"] if is_gym else ["--env", STANDIN, "--env-args", "--scene", game, "--agents"]
    if not run.exists():
        flags += tuple(f"--set=behaviors.*.{x}" for x in (f"max_steps={steps}", "hyperparameters.steps_per_update=1"))
        place = ["--results-dir", run.parent, "--run-id", run.name]
        rltrain("--auto", "--seed", 1, *place, *flags, *env, *([] if is_gym else [agents]))
    return ["--num-envs", 32] if is_gym else [*env, 32]


def measure(part: str, game: str) -> None:
    run = RESULTS / "shipping" / game
    scene = trained(run, game, STEPS[game])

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


def measure_duel() -> None:
    """Levels of a self-play run. A tournament measures each file's win rate against the trained model."""
    run = RESULTS / "shipping" / "duel"
    scene = trained(run, "duel", 3000)
    for entry in json.loads(rltrain("export", run, "--levels", "0.15,0.3,0.4", "--json", *scene))["levels"]:
        table = json.loads(rltrain("tournament", entry["file"], run, "--games", 1000, "--seed", 2, "--json", *scene))
        ratings = {each["name"]: each["rating"] for each in table["ratings"]}
        rate = 1 / (1 + 10 ** ((ratings[str(run)] - ratings[entry["file"]]) / 400))
        print(f"duel: level {entry['level']}, win rate {rate:.2f}", flush=True)


def measure_smoothing(game: str, smoothing: float) -> None:
    run = RESULTS / "smoothing" / f"{game}-{smoothing:g}"
    setting = f"--set=behaviors.*.network_settings.action_smoothing={smoothing}"
    scene = trained(run, game, CONTINUOUS_STEPS[game], setting, "--set=evaluation.automatic=false", agents=8)
    (found,) = json.loads(rltrain("eval", run, "--json", "--episodes", EPISODES // 4, "--seed", 2, *scene)).values()
    for how, score in {"as in the game": found, "with Deterministic Inference": found.get("deterministic")}.items():
        if score:
            figures = f"score {score['mean']:.4g} +/- {score['ci95']:.2g}, jitter {score['jitter']:.3f}"
            print(f"{game}, action_smoothing {smoothing:g}, {how}: {figures}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["smooth"]:
        for name in sys.argv[2:] or CONTINUOUS_STEPS:
            measure_smoothing(name, 0)
            measure_smoothing(name, 1)
    elif sys.argv[1:2] in (["shrink"], ["levels"]):
        for name in sys.argv[2:] or STEPS:
            measure(sys.argv[1], name)
    elif sys.argv[1:] == ["duel"]:
        measure_duel()
    else:
        sys.exit(__doc__)
