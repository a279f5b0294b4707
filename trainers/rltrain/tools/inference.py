"""`--inference`: plays a run's models until it is stopped, without learning or writing anything."""

import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable

from rltrain.config.settings import Config
from rltrain.envs.base import Stopped
from rltrain.networks.policy import Policy
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.evaluation import Score
from rltrain.play.messages import NewBehavior, Task
from rltrain.play.playback import Playback, playing
from rltrain.play.sampler import LocalSampler
from rltrain.report.display import say
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.plan import RunPlan
from rltrain.run.trainers import Trainers
from rltrain.specs import BehaviorSpec
from rltrain.store.folder import RunFolder
from rltrain.tools.trained import TrainedRun


def watch(plan: RunPlan, stop: threading.Event) -> None:
    """Play, and print each behavior's reward every `summary_freq` steps."""
    config = plan.config_for_loading
    start = _as_stored(config) or _as_trainers(config)
    trackers: dict[str, EpisodeTracker] = defaultdict(EpisodeTracker)
    rewards: dict[str, list[float]] = defaultdict(list)
    steps: Counter[str] = Counter()

    opened = playing(config, plan.env, stop, side_channels=plan.side_channels)
    with contextlib.suppress(Stopped), opened as sampler:
        sampler.hold_fixed(plan.make_fixed)
        for rollout in start(sampler).ticks():
            for block in rollout.blocks:
                name = block.behavior
                if episodes := trackers[name].add_block(block):
                    rewards[name] += episodes.total.tolist()
                    steps[name] += int(episodes.length.sum())
                behavior = config.behaviors.get(name) or config.behavior_configs[-1]
                if steps[name] >= behavior.summary_freq:
                    say(f"{name}: reward {Score.of(rewards.pop(name))}. Not training.")
                    steps[name] = 0
    for name, rest in rewards.items():
        say(f"{name}: reward {Score.of(rest)}. Not training.")


def _as_trainers(config: Config) -> Callable[[LocalSampler], Playback]:
    """Play the policies that `--resume` or `--initialize-from` would load."""
    trainers = Trainers(config)
    task = Task(Curriculum(config, trainers.checkpoints.values()).values)

    def start(sampler: LocalSampler) -> Playback:
        def make_policy(name: str, spec: BehaviorSpec) -> Policy:
            trainers.factory.check_names([name], [each for each in sampler.envs.specs if each != name])
            return trainers.take(name, NewBehavior(spec))[0].policy

        return Playback(sampler, {}, task, False, make_policy)

    return start


def _as_stored(config: Config) -> Callable[[LocalSampler], Playback] | None:
    """Play a run of `mlagents-learn`, which cannot be resumed. Returns None for any other run."""
    settings = config.checkpoint_settings
    if not (settings.resume and RunFolder(settings.run_dir).behaviors()):
        return None
    run = TrainedRun.open(settings.run_dir, settings.checkpoint)
    if not run.is_from_mlagents:
        return None
    deterministic = all(behavior.network_settings.deterministic for behavior in config.behavior_configs)
    return lambda sampler: run.playback_on(sampler, config, run.task(config), deterministic)
