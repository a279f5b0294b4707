"""`--inference`: play a run's models until told to stop. Nothing is learned, and nothing written."""

import contextlib
import threading
from collections import defaultdict
from typing import Any

from rltrain.config.settings import Config
from rltrain.envs.base import Stopped
from rltrain.envs.opening import EnvSource
from rltrain.run.collector import Assignment, Orders
from rltrain.run.curriculum import Curriculum
from rltrain.run.display import say
from rltrain.run.episodes import Episodes
from rltrain.run.evaluation import Score
from rltrain.run.folder import RunFolder
from rltrain.run.roster import Roster
from rltrain.run.trained import collector_for


def watch(config: Config, env: EnvSource, stop: threading.Event, **context: Any) -> None:
    roster = Roster(config, RunFolder(config.checkpoint_settings.run_dir))
    orders = Orders(parameters=Curriculum(config.environment_parameters, roster.saved.values()).values)
    episodes: dict[str, Episodes] = defaultdict(Episodes)
    rewards: dict[str, list[float]] = defaultdict(list)
    steps: dict[str, int] = defaultdict(int)

    with contextlib.suppress(Stopped), collector_for(config, env, stop, **context) as collector:
        while not stop.is_set():
            report = collector.collect(orders)
            roster.check_names(list(report.newcomers), list(orders.assignments))
            for name, (spec, _) in report.newcomers.items():
                policy = roster.trainer_for(name, spec).policy
                orders.assignments[name] = Assignment(policy, policy.settings.deterministic)
            for block in report.blocks:
                name = block.behavior
                if block.dropped is not None:
                    episodes[name].forget(block.dropped)
                if block.steps and (finished := episodes[name].add(block.steps)):
                    rewards[name] += finished.total.tolist()
                    steps[name] += int(finished.length.sum())
                if steps[name] >= roster.config_of(name).summary_freq:
                    say(f"{name}: reward {Score.of(rewards.pop(name))}. Not training.")
                    steps[name] = 0
    for name, rest in rewards.items():
        say(f"{name}: reward {Score.of(rest)}. Not training.")
