"""Whether `--auto` stops in time on the stand-in's small games: its score then, and after five times the steps.

    python benchmarks/stopping.py [GAME ...]

Each game is trained until it stops by itself, and then resumed. Both models play the same fresh episodes.
"""

import json
import sys

import peers
from harness import RESULTS, STANDIN, rltrain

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


def until_it_stops(game: str) -> tuple[int, dict]:
    settings = peers.task(game) | {"hyperparameters.steps_per_update": 1}
    flags = [f"--set=behaviors.*.{key}={json.dumps(value)}" for key, value in settings.items()]
    flags += ["--set=torch_settings.threads=1", "--env", STANDIN, "--env-args", "--scene", game, "--agents", 8]
    return train(game, "--auto", "--force", "--seed", 1, *flags)


if __name__ == "__main__":
    for game in sys.argv[1:] or GAMES:
        steps, stopped = until_it_stops(game)
        _, longer = train(game, "--resume", f"--set=behaviors.*.max_steps={LONGER * steps}")
        print(f"{game}: {stopped['mean'] / longer['mean']:.1%} of the longer run. The goal is {GAMES[game].goal:g}.")
