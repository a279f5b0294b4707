"""Does `rltrain tune` turn a config that fails LunarLander into one that solves it (200)? Needs gymnasium[box2d].

python benchmarks/tuning.py    # goes on with its search, if there is one in the results folder
"""

import json
import time

from harness import RESULTS, ROOT, evaluate, rltrain

CONFIG = ROOT / "config" / "ppo" / "LunarLander_untuned.yaml"
SEARCH_SEED = 1
FINAL_SEED = 7  # which no run of the search has


def main() -> None:
    started = time.perf_counter()
    place = ("--results-dir", RESULTS, "--run-id", "lander")
    result = json.loads(rltrain("tune", CONFIG, *place, "--seed", SEARCH_SEED, "--json"))
    outcomes = [trial["outcome"] for trial in result["trials"]]
    print(f"{time.perf_counter() - started:.0f} s:", {each: outcomes.count(each) for each in sorted(set(outcomes))})
    for finalist in result["finalists"]:
        runs = sorted(RESULTS.glob(f"lander-tuning/confirm-*-of-trial-{finalist['trial']}/"))
        print(finalist, "evaluated:", [evaluate(run)["LunarLander"] for run in runs], flush=True)
    rltrain(result["config"], "--seed", FINAL_SEED, "--force")
    print("The ready config, evaluated:", evaluate(RESULTS / "lander")["LunarLander"])


if __name__ == "__main__":
    main()
