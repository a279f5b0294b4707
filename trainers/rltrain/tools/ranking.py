"""`eval --checkpoint all`: scores each checkpoint of a run."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import attrs

from rltrain.config.settings import Config
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import can_start_envs
from rltrain.tools.progress import progress_bar
from rltrain.tools.trained import TrainedRun, playing

log = logging.getLogger(__name__)


@attrs.frozen
class Placing:
    """How one checkpoint did."""

    checkpoint: Path
    step: int | None
    score: Score


def rank(history: Sequence[TrainedRun], config: Config, episodes: int, deterministic: bool) -> dict[str, list[Placing]]:
    """By behavior, best first. All play the latest lesson, and where environments can be started, from one seed."""
    if any(behavior.self_play for behavior in config.behavior_configs):
        log.warning("In self-play the reward says little about strength. 'rltrain tournament' ranks by games.")
    placings: dict[str, dict[Path, Placing]] = defaultdict(dict)
    task = history[0].task(config)
    with contextlib.ExitStack() as stack:
        for number, run in enumerate(history):
            if number == 0 or can_start_envs(config.env_settings):
                stack.close()
                sampler = stack.enter_context(playing(config, None, threading.Event()))
            playback = run.playback_on(sampler, config, attrs.evolve(task, resets=number), deterministic)
            with progress_bar(f"Checkpoint {number + 1} of {len(history)}") as show:
                scores = evaluate(playback, episodes, show)
            for name, score in scores.items():
                if model := run.model_for(name, sampler.envs.specs):
                    placings[name].setdefault(model.file, Placing(model.file, model.step, score))
    return {name: sorted(own.values(), key=lambda each: -each.score.mean) for name, own in placings.items()}
