"""`eval --checkpoint all`: scores each checkpoint of a run."""

import contextlib
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import attrs

from rltrain.config.settings import Config
from rltrain.play.episodes import warn_of_absent
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import can_start_envs
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import TrainedRun, playing

log = logging.getLogger(__name__)


@attrs.frozen
class Placing:
    """How one checkpoint did."""

    checkpoint: Path
    step: int | None
    score: Score


def rank(
    history: Sequence[TrainedRun], config: Config, episodes: int, deterministic: bool | None
) -> dict[str, list[Placing]]:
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
    return {name: _best_first(name, list(own.values()), config) for name, own in placings.items()}


def _best_first(behavior: str, placings: list[Placing], config: Config) -> list[Placing]:
    """By `score_by`, if that is set, and then by the reward. Those that lack the measure come last."""
    by_reward = sorted(placings, key=lambda each: -each.score.mean)
    settings = config.behaviors.get(behavior) or config.default_settings
    if not (settings and (measure := settings.score_by)):
        return by_reward
    if measure not in (seen := {name for each in placings for name in each.score.measures}):
        warn_of_absent(behavior, measure, seen, "The ranking is by reward.")
    sign = 1 if settings.lower_is_better else -1
    return sorted(by_reward, key=lambda each: sign * each.score.measures.get(measure, sign * math.inf))
