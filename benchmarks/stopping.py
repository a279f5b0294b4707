"""Whether `--auto` stops in time.

    python benchmarks/stopping.py games [GAME ...]
    python benchmarks/stopping.py replay FOLDER ...

`games` trains each of the stand-in's small games until it stops by itself, and then resumes it to five times the steps.
Both models play fresh episodes. `replay` applies the rule to the runs below each folder, without training.
"""

import json
import sys
from pathlib import Path

import numpy as np
import peers
from harness import RESULTS, STANDIN, rltrain
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rltrain.report.stats import GROUP_REWARD, REWARD
from rltrain.run.plateau import Plateau
from rltrain.store import checkpoint
from rltrain_mocks.player.games import GAMES

LONGER = 5
EPISODES = 400


def train(game: str, *flags: object) -> tuple[int, dict]:
    """Return the step at which training has ended, and the score of the model to ship."""
    run = RESULTS / "stopping" / game
    rltrain("--results-dir", run.parent, "--run-id", game, *flags)
    scoring = ["--episodes", EPISODES, "--seed", 2, "--env-args", "--scene", game, "--agents", 40]
    ((name, score),) = json.loads(rltrain("eval", run, "--json", *scoring)).items()
    steps = checkpoint.step_of(run / name / checkpoint.LATEST)
    print(f"{game}: {score['mean']:.4g} +/- {score['ci95']:.2g} at step {steps:,}", flush=True)
    return steps, score


def measure(game: str) -> None:
    settings = peers.task(game) | {"hyperparameters.steps_per_update": 1}
    flags = [f"--set=behaviors.*.{key}={json.dumps(value)}" for key, value in settings.items()]
    flags += ["--set=torch_settings.threads=1", "--env", STANDIN, "--env-args", "--scene", game, "--agents", 8]
    steps, stopped = train(game, "--auto", "--force", "--seed", 1, *flags)
    _, longer = train(game, "--resume", f"--set=behaviors.*.max_steps={LONGER * steps}")
    print(f"{game}: {stopped['mean'] / longer['mean']:.1%} of the longer run. The goal is {GAMES[game].goal:g}.")


def replay(folder: Path) -> str:
    """Say where the rule stops on a behavior's recorded returns, or on its group's if it has any.

    TensorBoard has only a histogram for each summary. Its episodes are shuffled, and spread evenly over its steps.
    """
    events = EventAccumulator(str(folder), {"histograms": 0}).Reload()
    tags = [f"{tag}_hist" for tag in (GROUP_REWARD, REWARD) if f"{tag}_hist" in events.Tags()["histograms"]]
    summaries = events.Histograms(tags[0]) if tags else []
    plateau = Plateau()
    rng = np.random.default_rng(0)
    last = 0
    for summary in summaries:
        end, histogram = summary.step, summary.histogram_value
        returns = rng.permutation(np.repeat(histogram.bucket_limit, np.int64(histogram.bucket)))
        for step, value in zip(np.linspace(last, end, len(returns) + 1)[1:], returns, strict=True):
            plateau.add([value], int(step))
            if plateau.reason:
                return f"stops at step {step:,.0f} of {summaries[-1].step:,}, at {plateau.periods[-1].mean:.4g}"
        last = end
    return f"goes on after step {last:,}"


if __name__ == "__main__":
    part, *subjects = sys.argv[1:] or [""]
    if part == "games":
        for game in subjects or GAMES:
            measure(game)
    elif part == "replay":
        for folder in sorted({file.parent for each in subjects for file in Path(each).rglob("events.out.*")}):
            print(f"{folder}: {replay(folder)}")
    else:
        sys.exit(__doc__)
