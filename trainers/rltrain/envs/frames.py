"""Frames from a Python env. Drawing is never worth a run, so a failure only turns it off."""

import logging
from typing import Any

import numpy as np

log = logging.getLogger(__name__)


class Frames:
    """Draws one env, until that fails."""

    def __init__(self) -> None:
        self._has_failed = False

    def draw(self, env: Any) -> np.ndarray | None:
        if self._has_failed or getattr(env, "render_mode", None) != "rgb_array":
            return None
        try:
            return np.array(env.render(), np.uint8)
        except Exception as error:
            log.warning("The env cannot be drawn: %s", error)
            self._has_failed = True
            return None
