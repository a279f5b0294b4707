"""`rltrain eval`: scores a run's models, or scores and ranks all of its checkpoints."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import attrs

from rltrain.config.settings import Config
from rltrain.play.episodes import warn_of_absent
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import can_start_envs, has_deterministic_inference, playing
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)

PATIENCE = 10_000  # ticks to wait for an episode to end, as deterministic actions can get an agent stuck


@attrs.frozen
class Placing:
    """The score of one checkpoint."""

    checkpoint: Path
    step: int | None
    score: Score


def score_run(
    run: TrainedRun, config: Config, episodes: int, deterministic: bool | None
) -> tuple[dict[str, Score], dict[str, Score]]:
    """Return each behavior's score. For Unity models that sampled by default, also return the deterministic scores."""
    task = run.task(config)
    with playing(config) as sampler:
        playback = run.playback_on(sampler, config, task, deterministic)
        with progress_bar("Playing") as show:
            scores = evaluate(playback, episodes, show)
        sampled = [name for name in scores if deterministic is None and not playback.policies[name].deterministic]
        if not (names := [name for name in sampled if has_deterministic_inference(sampler.envs.specs[name])]):
            return scores, {}
        playback = run.playback_on(sampler, config, attrs.evolve(task, resets=1), True)
        with progress_bar("Playing with Deterministic Inference") as show:
            return scores, evaluate(playback, episodes, show, names, patience=PATIENCE)


def rank(
    history: Sequence[TrainedRun], config: Config, episodes: int, deterministic: bool | None
) -> dict[str, list[Placing]]:
    """Return each behavior's checkpoints, best first.

    All play the latest lesson. If rltrain starts the environments, each gets new ones with the same seed.
    """
    if any(behavior.self_play for behavior in config.behavior_configs):
        log.warning("In self-play the reward says little about strength. 'rltrain tournament' ranks by games.")
    placings: dict[str, dict[Path, Placing]] = defaultdict(dict)
    task = history[0].task(config)
    with contextlib.ExitStack() as stack:
        for number, run in enumerate(history):
            if number == 0 or can_start_envs(config.env_settings):
                stack.close()
                sampler = stack.enter_context(playing(config))
            playback = run.playback_on(sampler, config, attrs.evolve(task, resets=number), deterministic)
            with progress_bar(f"Checkpoint {number + 1} of {len(history)}") as show:
                scores = evaluate(playback, episodes, show)
            for name, score in scores.items():
                if model := run.model_for(name, sampler.envs.specs):
                    placings[name].setdefault(model.file, Placing(model.file, model.step, score))
    return {name: _best_first(name, list(own.values()), config) for name, own in placings.items()}


def _best_first(behavior: str, placings: list[Placing], config: Config) -> list[Placing]:
    """Sort by `score_by`, if that is set, and then by reward. Checkpoints without that measure come last."""
    by_reward = sorted(placings, key=lambda each: -each.score.mean)
    settings = config.behaviors.get(behavior) or config.default_settings
    if not (settings and (measure := settings.score_by)):
        return by_reward
    if measure not in (seen := {name for each in placings for name in each.score.measures}):
        warn_of_absent(behavior, measure, seen, "The ranking is by reward.")
    sign = 1 if settings.lower_is_better else -1
    return sorted(by_reward, key=lambda each: sign * each.score.measures.get(measure, sign * math.inf))
