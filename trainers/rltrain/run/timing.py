"""Times the updates of `--auto`, to choose the device, the number of threads and `steps_per_update`."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from rltrain.algorithms.base import hardware
from rltrain.algorithms.base.trainer import Trainer
from rltrain.algorithms.choosing import steps_per_update
from rltrain.config.settings import BehaviorConfig, Config
from rltrain.envs.opening import split_prefix
from rltrain.errors import first_line
from rltrain.play.actor import Actor
from rltrain.play.messages import NewBehavior
from rltrain.specs import BehaviorSpec, Steps

log = logging.getLogger(__name__)

CLEARLY_QUICKER = 0.85  # a GPU or more threads are used only if they cut an update's time to this fraction
TRIAL_AGENTS = 16
TRIAL_PAIRS = 4  # the most pairs of updates that are timed before training starts
COMPARED_PAIRS = 50  # replaces TRIAL_PAIRS if a GPU is timed too, so that the CPU's updates have time to compile
TRIAL_SECONDS = 1.0
FIRST_ROUND = 100  # the update at which `UpdateTimer` starts. Later rounds come each time the updates have doubled
LONGEST_PAUSE = 10_000  # the most updates between two rounds
SAMPLES_PER_ROUND = 9  # how often a round times each number of threads


def timed_config(
    config: BehaviorConfig, new: NewBehavior, build: Callable[[BehaviorConfig], Trainer], run: Config
) -> tuple[BehaviorConfig, list[str]]:
    """Times a temporary trainer. Returns the config with `use_gpu` and `steps_per_update` set, and lines to log."""
    own, settings = config.hyperparameters, run.torch_settings
    rows = 4 * max(own.batch_size, TRIAL_AGENTS * config.network_settings.sequence_length)
    small = attrs.evolve(own, buffer_size=rows, buffer_init_steps=rows // 4, max_updates_per_step=1)
    is_contest = hardware.default_gpu() is not None and not settings.device and config.use_gpu is None

    def seconds_of(trainer: Trainer) -> float:
        if not is_contest:
            return seconds_per_update(
                trainer, new.group_size, [hardware.update_threads(trainer, settings)], TRIAL_PAIRS
            )
        hardware.compile_updates(trainer, settings)
        return seconds_per_update(trainer, new.group_size, thread_counts(trainer, run)[::-1], COMPARED_PAIRS)

    config = attrs.evolve(config, use_gpu=False) if is_contest else config
    seconds = seconds_of(build(attrs.evolve(config, hyperparameters=small)))
    lines = []
    # If the networks do not fit on the GPU, `build` warns, and returns a trainer on the CPU.
    if is_contest and (rival := build(attrs.evolve(config, hyperparameters=small, use_gpu=True))).device.type != "cpu":
        try:
            on_gpu = seconds_of(rival)
        except RuntimeError as error:
            log.warning("Training on the CPU instead of the GPU: %s", first_line(error))
        else:
            config = attrs.evolve(config, use_gpu=on_gpu < CLEARLY_QUICKER * seconds)
            times = f"{seconds * 1000:.1f} ms on the CPU, and {on_gpu * 1000:.1f} ms on the GPU"
            lines.append(f"The {'GPU' if config.use_gpu else 'CPU'}, as an update takes {times}.")
            seconds = on_gpu if config.use_gpu else seconds
    ratio = steps_per_update(seconds, new.agents)
    line = f"An update takes {seconds * 1000:.0f} ms here, so steps_per_update is {ratio:g}. Spare time adds updates."
    return _with_ratio(config, ratio), [*lines, line]


def seconds_per_update(trainer: Any, group_size: int, threads: Sequence[int], most_pairs: int) -> float:
    """Returns the least time of an update, with each of `threads` in turn. It trains on noise, so discard the trainer.

    Updates are timed in pairs, because the policy learns only in every second one.
    """
    with torch.random.fork_rng(devices=[] if trainer.device.type != "cuda" else [trainer.device]):
        actor = Actor(trainer.policy)
        while not trainer.is_ready():
            steps = _random_steps(trainer.spec, trainer.rng)
            steps.group = (steps.agent // group_size + 1) * (group_size > 1)
            trainer.observe(steps, actor.act(trainer.policy, steps, deterministic=False, learning=True))
        trainer.pace(has_spare_time=True)
        pairs: list[float] = []
        # The first pair is not counted toward the time limit, as a GPU can take seconds to load its kernels.
        while len(pairs) < most_pairs and (len(pairs) <= len(threads) or sum(pairs[1:]) < TRIAL_SECONDS):
            with hardware.torch_threads(threads[len(pairs) % len(threads)]):
                started = time.perf_counter()
                trainer.update()
                trainer.update()
                pairs.append(time.perf_counter() - started)
    return min(pairs) / 2


def thread_counts(trainer: Trainer, run: Config) -> list[int]:
    """Returns the numbers of threads to compare: the estimate, and 1, 2, 4... up to the cores that the game leaves."""
    estimate = hardware.update_threads(trainer, run.torch_settings)
    if run.torch_settings.threads or trainer.config.update_threads or trainer.device.type != "cpu":
        return [estimate]
    env, workers = run.env_settings, run.cluster_settings.worker_count
    is_in_process = split_prefix(env.env_path)[0] != "unity" and not env.subprocesses and not workers
    most = hardware.most_threads(busy_cores=0 if is_in_process else env.num_envs * (workers or 1))
    return sorted({estimate, most, *(2**power for power in range(most.bit_length()))})


class UpdateTimer:
    """Times updates again during training, and adjusts `update_threads` and `steps_per_update` in the config.

    So a machine that was busy at the start does not slow the whole run. `steps_per_update` is never raised: when the
    machine gets busy, `WaitBudget` skips updates.
    """

    def __init__(self, name: str, trainer: Trainer, agents: int, counts: list[int]) -> None:
        self._name = name
        self._trainer = trainer
        self._agents = agents
        self._counts = counts
        self._next_round = FIRST_ROUND
        self._is_in_round = False
        self._seconds: list[float] = []  # the duration of each update since the last policy update
        self._samples: list[float] = []  # the means of `_seconds` in this round, with each of `counts` in turn

    def add(self, seconds: float, stats: dict[str, float], threads: int) -> int:
        """Notes an update that used `threads`, and returns the threads for the next one."""
        # A sample ends with a policy update. Updates without one are cheaper, and before the first reward do nothing.
        ends_sample = "Losses/Policy Loss" in stats
        if not self._is_in_round:
            self._is_in_round = ends_sample and self._trainer.updates >= self._next_round
            return self._counts[0] if self._is_in_round else threads
        self._seconds.append(seconds)
        if ends_sample:
            self._samples.append(statistics.fmean(self._seconds))
            self._seconds.clear()
        if len(self._samples) < SAMPLES_PER_ROUND * len(self._counts):
            return self._counts[len(self._samples) % len(self._counts)]
        return self._end_round()

    def _end_round(self) -> int:
        trainer = self._trainer
        medians = np.median(np.reshape(self._samples, (SAMPLES_PER_ROUND, -1)), axis=0)  # [counts]
        chosen = int(np.argmax(CLEARLY_QUICKER * medians <= medians.min()))
        ratio = min(steps_per_update(medians[chosen], self._agents), trainer.settings.steps_per_update)
        if ratio < trainer.settings.steps_per_update:
            log.info(
                "An update of '%s' now takes %.0f ms, so steps_per_update is %g.",
                *(self._name, 1000 * medians[chosen], ratio),
            )
        trainer.config = attrs.evolve(_with_ratio(trainer.config, ratio), update_threads=self._counts[chosen])
        trainer.settings = trainer.config.hyperparameters
        self._samples.clear()
        self._is_in_round = False
        self._next_round = trainer.updates + min(trainer.updates, LONGEST_PAUSE)
        return self._counts[chosen]


def _with_ratio(config: BehaviorConfig, ratio: float) -> BehaviorConfig:
    settings = attrs.evolve(config.hyperparameters, steps_per_update=ratio, reward_signal_steps_per_update=ratio)
    return attrs.evolve(config, hyperparameters=settings)


def _random_steps(spec: BehaviorSpec, rng: np.random.Generator) -> Steps:
    observations = [rng.integers(1, 9, (TRIAL_AGENTS, *each.shape)).astype(each.dtype) for each in spec.observations]
    mask = np.ones((TRIAL_AGENTS, sum(spec.actions.branches)), bool)
    return Steps(
        np.arange(TRIAL_AGENTS),
        observations,
        mask,
        rng.random(TRIAL_AGENTS, np.float32),
        np.zeros(TRIAL_AGENTS, np.int8),
    )
