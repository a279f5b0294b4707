"""How fast on Gymnasium? rltrain and Stable-Baselines3 or SBX take turns on the configs in sb3/.

    python benchmarks/gym_speed.py [--sbx-python PATH] [cartpole] [pendulum]

Stable-Baselines3 must be installed here. With PATH, the Python of an environment that has `sbx-rl`, SBX is the peer.
SBX gets its quickest mode, and a warm cache of compiled code. Run nothing else meanwhile.
"""

import argparse
import sys
from pathlib import Path

from harness import RESULTS, REWARD, SEEDS, spread
from speed import Figures, from_curve, measure

FOLDER = Path(__file__).with_name("sb3")
SB3_CASES = {"cartpole": (480_000, 475), "pendulum": (13_000, -200)}  # steps, and a return to time
SBX_MODES = ("default", "synchronous", "one-core")  # see sb3/train.py
WARM_UP_STEPS = {"cartpole": 4096, "pendulum": 300}  # enough to fill JAX's cache of compiled code


def compare(name: str, sbx_python: Path | None, seeds: list[int], steps: int | None) -> None:
    config = FOLDER / f"{name}.yaml"
    full_steps, target = SB3_CASES[name]
    steps = steps or full_steps
    modes = list(SBX_MODES)

    def ours(seed: int) -> Figures:
        run = RESULTS / f"sb3-{name}-rltrain-{seed}"
        flags = ["--results-dir", RESULTS, "--run-id", run.name, "--force", "--seed", seed]
        figures = measure([sys.executable, "-m", "rltrain", config, *flags, "--set", f"behaviors.*.max_steps={steps}"])
        return from_curve(figures, run, steps, REWARD, target)

    def theirs(seed: int, label: str, python: Path | str, *flags: str) -> Figures:
        run = RESULTS / f"sb3-{name}-{label}-{seed}"
        figures = measure([python, FOLDER / "train.py", config, run, seed, steps, *flags])
        return from_curve(figures, run, steps, REWARD, target)

    def sbx(seed: int) -> Figures:
        """Its first seed tries each mode, and the quickest stays."""
        tried = {mode: theirs(seed, "sbx", sbx_python, "--sbx", mode) for mode in modes}
        modes[:] = [min(tried, key=lambda mode: tried[mode]["seconds in all"])]
        if len(tried) > 1:
            print(f"{name}, SBX's seconds:", {mode: round(each["seconds in all"]) for mode, each in tried.items()})
        return tried[modes[0]]

    trainers = {"rltrain": ours}
    if sbx_python:
        trainers["SBX"] = sbx
        warm_up = [config, RESULTS / "sbx-warm-up", 0, WARM_UP_STEPS[name], "--sbx", "default"]
        measure([sbx_python, FOLDER / "train.py", *warm_up])
    else:
        trainers["Stable-Baselines3"] = lambda seed: theirs(seed, "peer", sys.executable)
    report(name, [{who: train(seed) for who, train in trainers.items()} for seed in seeds])


def report(name: str, rounds: list[dict[str, Figures]]) -> None:
    for who, first in rounds[0].items():
        figures = (f"{key} {spread([each[who][key] for each in rounds])}" for key in first)
        print(f"{name}, {who}:", "; ".join(figures), flush=True)
    _, peer = rounds[0]
    whole = spread([each[peer]["seconds in all"] / each["rltrain"]["seconds in all"] for each in rounds])
    rate = spread([each["rltrain"]["steps/s"] / each[peer]["steps/s"] for each in rounds])
    print(f"{name}, times as fast as {peer}: whole process {whole}; steps/s {rate}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(SB3_CASES))
    parser.add_argument("--sbx-python", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(SEEDS))
    parser.add_argument("--steps", type=int, help="for a trial: a multiple of the config's summary_freq")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(SB3_CASES):
        parser.error(f"there is no case '{min(unknown)}'. Choose from {', '.join(SB3_CASES)}.")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.cases:
        compare(name, arguments.sbx_python, arguments.seeds, arguments.steps)


if __name__ == "__main__":
    main()
