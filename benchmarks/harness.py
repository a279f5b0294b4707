"""What the benchmark scripts share: running the trainers as a user would, and reading their curves."""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path(os.environ.get("RLTRAIN_BENCHMARK_RESULTS", ROOT / "results" / "benchmarks"))
SCRIPTS = Path(sysconfig.get_path("scripts"))
STANDIN = str(SCRIPTS / "rltrain-standin")
REWARD = "Environment/Cumulative Reward"
SEEDS = (1, 2, 3)


def samples() -> Path:
    return Path(os.environ.get("RLTRAIN_SAMPLES") or sys.exit("Set RLTRAIN_SAMPLES to the folder of sample files."))


def rltrain(*words: object) -> str:
    path = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-m", "rltrain", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout


def evaluate(run: Path, *flags: object) -> dict[str, float]:
    return {name: score["mean"] for name, score in json.loads(rltrain("eval", run, "--json", *flags)).items()}


def curve(folder: Path, tag: str = REWARD) -> list:
    """The events of one tag in a behavior's folder, each with `step`, `value` and `wall_time`."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    return events.Scalars(tag) if tag in events.Tags()["scalars"] else []


def spread(values: list[float]) -> str:
    """The median, and the range."""

    def shown(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    return f"{shown(statistics.median(values))} ({shown(min(values))} to {shown(max(values))})"
