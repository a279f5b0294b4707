"""Does `rltrain tune` turn a config that fails LunarLander into one that solves it (200)? Needs gymnasium[box2d].

python benchmarks/tuning.py               # goes on with its search, if there is one in the results folder
python benchmarks/tuning.py --trials 40   # flags go to `rltrain tune`
"""

import json
import sys
import time
from pathlib import Path

from harness import RESULTS, ROOT, evaluate, rltrain

from rltrain.config.loading import load_config

CONFIG = ROOT / "config" / "ppo" / "LunarLander_untuned.yaml"
SEARCH_SEED = 1


def is_whole(run: Path) -> bool:
    """An interrupted run keeps its folder."""
    max_steps = load_config(CONFIG).behaviors["LunarLander"].max_steps
    return any(int(file.stem.rpartition("-")[2]) >= max_steps for file in run.glob("*/LunarLander-*.pt"))


def main() -> None:
    started = time.perf_counter()
    place = ("--results-dir", RESULTS, "--run-id", "lander")
    result = json.loads(rltrain("tune", CONFIG, *place, "--seed", SEARCH_SEED, "--json", *sys.argv[1:]))
    outcomes = [trial["outcome"] for trial in result["trials"]]
    print(f"{time.perf_counter() - started:.0f} s:", {each: outcomes.count(each) for each in sorted(set(outcomes))})
    for finalist in result["finalists"]:
        runs = sorted(RESULTS.glob(f"lander-tuning/confirm-*-of-trial-{finalist['trial']}/"))
        print(finalist, "evaluated:", [evaluate(run)["LunarLander"] for run in runs if is_whole(run)], flush=True)


if __name__ == "__main__":
    main()
