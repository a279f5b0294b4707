"""`--inference`: play a run's models until told to stop. Nothing is learned, and nothing written."""

import contextlib
import threading
from collections import Counter, defaultdict

from rltrain.envs.base import Stopped
from rltrain.networks.policy import Policy
from rltrain.play.episodes import EpisodeTracker
from rltrain.play.evaluation import Score
from rltrain.play.playback import Playback, separate_sampler
from rltrain.play.rollout import NewBehavior
from rltrain.play.task import Task
from rltrain.report.display import say
from rltrain.run.hooks.curriculum import Curriculum
from rltrain.run.plan import RunPlan
from rltrain.run.trainers import Trainers
from rltrain.specs import BehaviorSpec


def watch(plan: RunPlan, stop: threading.Event) -> None:
    trainers = Trainers(plan.config)
    task = Task(Curriculum(plan.config, trainers.checkpoints.values()).values)
    trackers: dict[str, EpisodeTracker] = defaultdict(EpisodeTracker)
    rewards: dict[str, list[float]] = defaultdict(list)
    steps: Counter[str] = Counter()

    def make_policy(name: str, spec: BehaviorSpec) -> Policy:
        trainers.factory.check_names([name], [each for each in sampler.envs.specs if each != name])
        return trainers.take(name, NewBehavior(spec))[0].policy

    opened = separate_sampler(plan.config, plan.env, stop, side_channels=plan.side_channels)
    with contextlib.suppress(Stopped), opened as sampler:
        for rollout in Playback(sampler, {}, task, False, make_policy).ticks():
            for block in rollout.blocks:
                name = block.behavior
                if episodes := trackers[name].add_block(block):
                    rewards[name] += episodes.total.tolist()
                    steps[name] += int(episodes.length.sum())
                if steps[name] >= trainers.factory.config_of(name).summary_freq:
                    say(f"{name}: reward {Score.of(rewards.pop(name))}. Not training.")
                    steps[name] = 0
    for name, rest in rewards.items():
        say(f"{name}: reward {Score.of(rest)}. Not training.")
