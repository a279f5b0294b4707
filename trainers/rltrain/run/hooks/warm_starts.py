"""The parts of `--initialize-from` that happen in training: imitating the old policy, and scaling new inputs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rltrain.networks.normalizer import RunningMoments
from rltrain.play.episodes import FinishedEpisodes
from rltrain.play.messages import Block
from rltrain.run.behavior import Behavior
from rltrain.run.hook import Hook
from rltrain.store.loader import WarmStart
from rltrain.transfer.handover import Handover, Stage

log = logging.getLogger(__name__)


MEASURED_STEPS = 10_000


class WarmStarts(Hook):
    """Distills old policies, and measures new inputs, for behaviors that started from another run's checkpoint."""

    def __init__(self, warm_starts: Mapping[str, WarmStart]) -> None:
        self._warm_starts = warm_starts
        self._behaviors: list[Behavior] = []
        # The mean and variance of the inputs that the old run did not have, by behavior and sensor.
        self._moments: dict[Behavior, dict[int, RunningMoments]] = {}

    def on_new_behaviors(self, behaviors: Sequence[Behavior]) -> None:
        self._behaviors += behaviors
        for behavior in behaviors:
            trainer = behavior.trainer
            start = self._warm_starts.get(behavior.name, WarmStart(trainer))
            if start.teacher:
                behavior.handover = Handover(behavior.name, trainer, start.teacher)
                log.info("%s: the old policy plays first, and the new one learns to act like it.", behavior.name)
            elif behavior.resumed and (state := behavior.resumed.run.get("handover")):
                behavior.handover = Handover.resumed(behavior.name, trainer, state)
            normalized = start.new_values.keys() & map(int, trainer.policy.body.normalizer.moments)
            self._moments[behavior] = {index: RunningMoments(len(start.new_values[index])) for index in normalized}

    def on_steps(self, behavior: Behavior, block: Block, episodes: FinishedEpisodes | None) -> None:
        if behavior.handover and episodes:
            behavior.handover.on_episodes(episodes.total)
        if self._moments[behavior] and block.steps and behavior.steps < MEASURED_STEPS and not behavior.is_finished:
            self._measure_new_values(behavior, block.steps.observations)

    def after_learning(self, behavior: Behavior) -> None:
        if behavior.handover:
            for tag, value in behavior.handover.teach().items():
                behavior.tally.add(tag, [float(value)])

    def finish(self) -> None:
        for behavior in self._behaviors:
            if behavior.handover and behavior.handover.stage == Stage.TEACHER_PLAYS:
                log.warning(
                    "The old policy of '%s' was still playing. The saved model is the new one, which may be far "
                    "behind it. --resume continues the handover.",
                    behavior.name,
                )

    def state_dict(self, behavior: Behavior) -> dict[str, Any]:
        is_under_way = behavior.handover and behavior.handover.stage != Stage.DONE
        return {"handover": behavior.handover.state_dict()} if behavior.handover and is_under_way else {}

    def _measure_new_values(self, behavior: Behavior, observations: Sequence[Any]) -> None:
        """Give a sensor's new inputs their own mean and variance.

        The normalizer has one sample count for a whole sensor. With the old run's large count, it would adapt to the
        new inputs far too slowly.
        """
        for index, measured in self._moments[behavior].items():
            columns = self._warm_starts[behavior.name].new_values[index]
            measured.update(torch.from_numpy(observations[index][:, columns]))
            moments = behavior.trainer.policy.body.normalizer.moments[str(index)]
            for name in ("mean", "variance", "std"):
                moments.get_buffer(name)[columns] = measured.get_buffer(name).to(behavior.trainer.device)
