"""Checks an environment's steps for NaN, inf, masks that forbid everything, and frozen images."""

import logging

import numpy as np

from rltrain.errors import RltrainError
from rltrain.specs import BehaviorSpec, Steps

log = logging.getLogger(__name__)

MAX_BAD_TICKS = 100  # the run fails after this many consecutive ticks with NaN or inf
MAX_WARNINGS = 5
STILL_TICKS = 200  # an image that has not changed in this many ticks gets a warning


class Screen:
    """Checks the steps of one behavior in one instance."""

    def __init__(self, behavior: str, spec: BehaviorSpec, instance: int) -> None:
        self._name = behavior
        self._spec = spec
        self._instance = instance
        self._bad_ticks = self._warnings = self._ticks = 0
        self._watches_masks = bool(spec.actions.branches)
        self._branch_starts = [branch.start for branch in spec.actions.branch_slices]
        self._still_images: dict[int, np.ndarray | None] = {
            index: None for index, sensor in enumerate(spec.observations) if sensor.kind == "image"
        }

    def usable_rows(self, steps: Steps) -> np.ndarray | None:
        """Return [n] bool, false for the rows that hold NaN or inf, or None if all rows are fine."""
        if self._still_images:
            self._watch_images(steps)
        if self._watches_masks and np.count_nonzero(steps.mask) < steps.mask.size:
            self._watch_masks(steps)
        columns = [*steps.observations, steps.reward, steps.group_reward]
        if all(map(_is_finite, columns)):
            self._bad_ticks = 0
            return None

        finite = np.stack([np.isfinite(column).reshape(len(steps), -1).all(axis=1) for column in columns])
        labels = [f"sensor {index} ({sensor})" for index, sensor in enumerate(self._spec.observations)]
        column, row = np.argwhere(~finite)[0]
        problem = (
            f"Behavior '{self._name}', agent {steps.agent[row]} of env {self._instance}: "
            f"NaN or inf in {[*labels, 'the reward', 'the group reward'][column]}."
        )
        self._bad_ticks += 1
        if self._bad_ticks >= MAX_BAD_TICKS:
            raise RltrainError(
                f"{problem} It has lasted {MAX_BAD_TICKS} steps in a row. Look for a division by zero "
                "or runaway physics in the environment, then continue with --resume."
            )
        if self._warnings < MAX_WARNINGS:
            self._warnings += 1
            last = " Further ones are skipped without a message." * (self._warnings == MAX_WARNINGS)
            log.warning("%s That step is skipped.%s", problem, last)
        return np.logical_and.reduce(finite)

    def _watch_masks(self, steps: Steps) -> None:
        endings = steps.endings  # the first rows end an episode, so their masks do not matter
        has_choice = np.logical_or.reduceat(steps.mask[endings:], self._branch_starts, axis=1)  # [n, branches]
        if not has_choice.all():
            row, branch = np.argwhere(~has_choice)[0]
            self._watches_masks = False
            log.warning(
                "Behavior '%s', agent %d of env %d: the mask forbids every action of branch %d, so a forbidden one "
                "is taken. Always allow one, such as doing nothing. This is not reported again.",
                *(self._name, steps.agent[endings + row], self._instance, branch),
            )

    def _watch_images(self, steps: Steps) -> None:
        self._ticks += 1
        for index, first in list(self._still_images.items()):
            images = steps.observations[index]
            if first is None:
                self._still_images[index] = images[0].copy()
            elif (images != first).any():
                del self._still_images[index]
            elif self._ticks >= STILL_TICKS:
                del self._still_images[index]
                advice = self._spec.advice(
                    "Cameras cannot render under --no-graphics; run without it, or under Xvfb.",
                    "Check that the env draws it again at each step.",
                )
                log.warning(
                    "Behavior '%s', sensor %d (%s): the image has not changed in %d steps. %s",
                    *(self._name, index, self._spec.observations[index], STILL_TICKS, advice),
                )


def _is_finite(column: np.ndarray) -> bool:
    # `np.count_nonzero` is quicker than `all` on small arrays.
    return column.dtype == np.uint8 or np.count_nonzero(np.isfinite(column)) == column.size
