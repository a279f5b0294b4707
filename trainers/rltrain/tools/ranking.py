"""`rltrain eval`: scores a run's models, ranks several runs or checkpoints, or scores a run under several configs."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from rltrain.config.settings import Config
from rltrain.play.episodes import warn_of_absent
from rltrain.play.evaluation import Score, evaluate
from rltrain.play.playback import can_start_envs, has_deterministic_inference, playing
from rltrain.specs import BehaviorSpec
from rltrain.tools.terminal import progress_bar
from rltrain.tools.trained import TrainedRun

log = logging.getLogger(__name__)

PATIENCE = 10_000  # env steps to wait for an episode's end, as an agent can get stuck


@attrs.frozen
class Placing:
    """One checkpoint's entry in a ranking."""

    run: str  # the run's path, as the user gave it
    checkpoint: Path
    step: int | None
    score: Score
    within_noise: bool | None = None  # whether chance can explain its gap to the best; None if that is not known


def score_run(
    run: TrainedRun, config: Config, episodes: int, deterministic: bool | None
) -> tuple[dict[str, Score], dict[str, Score]]:
    """Return each behavior's score, and a second dict of scores with deterministic actions.

    The second dict has only the Unity behaviors whose actions were sampled because `deterministic` is None.
    """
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
    runs: Sequence[TrainedRun], config: Config, episodes: int, deterministic: bool | None
) -> dict[str, list[Placing]]:
    """Return each behavior's models, best first. All play the lesson that the first run has reached."""
    if any(behavior.self_play for behavior in config.behavior_configs):
        log.warning("In self-play the reward says little about strength. 'rltrain tournament' ranks by games.")
    placings: dict[str, dict[tuple[Path, bool], Placing]] = defaultdict(dict)
    turns = _play_in_turn([(run, config) for run in runs], episodes, deterministic)
    for run, (scores, specs) in zip(runs, turns, strict=True):
        for name, score in scores.items():
            if model := run.model_for(name, specs):
                placing = Placing(run.name, model.file, model.step, score)
                placings[name].setdefault((model.file, run.plays_onnx), placing)
    return {name: _best_first(name, list(own.values()), config) for name, own in placings.items()}


def sweep(
    run: TrainedRun, configs: Mapping[str, Config], episodes: int, deterministic: bool | None
) -> dict[str, dict[str, Score]]:
    """Return each behavior's score under each of `configs`, by the config's label."""
    found: dict[str, dict[str, Score]] = defaultdict(dict)
    turns = _play_in_turn([(run, config) for config in configs.values()], episodes, deterministic)
    for label, (scores, _) in zip(configs, turns, strict=True):
        for name, score in scores.items():
            found[name][label] = score
    return found


def _play_in_turn(
    turns: Sequence[tuple[TrainedRun, Config]], episodes: int, deterministic: bool | None
) -> Iterator[tuple[dict[str, Score], Mapping[str, BehaviorSpec]]]:
    """Evaluate each pair of a run and a config in `turns`, and yield its scores and the env's specs.

    If rltrain starts the environments, each turn gets new ones with the same seed. Otherwise they stay open, unless
    their settings change.
    """
    opened = None
    with contextlib.ExitStack() as stack:
        for number, (run, config) in enumerate(turns):
            if can_start_envs(config.env_settings) or opened != (config.env_settings, config.engine_settings):
                stack.close()
                sampler = stack.enter_context(playing(config))
                opened = config.env_settings, config.engine_settings
            task = attrs.evolve(turns[0][0].task(config), resets=number)
            playback = run.playback_on(sampler, config, task, deterministic)
            with progress_bar(f"Playing {number + 1} of {len(turns)}") as show:
                scores = evaluate(playback, episodes, show)
            yield scores, sampler.envs.specs


def _best_first(behavior: str, placings: list[Placing], config: Config) -> list[Placing]:
    """Sort by `score_by`, if that is set, and then by reward. Checkpoints without that measure come last."""
    placings = sorted(placings, key=lambda each: -each.score.mean)
    settings = config.behaviors.get(behavior) or config.default_settings
    measure = settings.score_by if settings else None
    if measure and measure not in (seen := {name for each in placings for name in each.score.measures}):
        warn_of_absent(behavior, measure, seen, "The ranking is by reward.")
        measure = None
    if settings and measure:
        sign = 1 if settings.lower_is_better else -1
        placings.sort(key=lambda each: sign * each.score.measures.get(measure, sign * math.inf))
    best, *rest = placings
    return [best, *(attrs.evolve(each, within_noise=_is_close(best.score, each.score, measure)) for each in rest)]


def _is_close(one: Score, other: Score, measure: str | None) -> bool | None:
    """Whether the 95% interval of the difference includes 0. None if a score has no interval, as for Unity's stats."""
    if min(one.episodes, other.episodes) < 2:
        return None
    if not measure:
        return abs(one.mean - other.mean) <= math.hypot(one.ci95, other.ci95)
    if measure not in one.measure_ci95 or measure not in other.measure_ci95:
        return None
    noise = math.hypot(one.measure_ci95[measure], other.measure_ci95[measure])
    return abs(one.measures[measure] - other.measures[measure]) <= noise
