"""Decides when a function of tensors is replayed from a tape, and keeps checking that it may be."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from rltrain.errors import first_line
from rltrain.networks.tape import Tape

log = logging.getLogger(__name__)

RECORD_AFTER = 32  # calls with the same shapes. Recording costs about as much as that many replays save.
FIRST_CHECKS, CHECK_EVERY = (1, 2, 3, 17, 257), 1021  # calls since the recording; primes, to meet every phase
MAX_TAPES, MAX_BYTES = 64, 256 << 20  # past either, further shapes are not recorded


class Compiler:
    """Whatever goes wrong, the function itself takes over, with one line at `notice_level`."""

    def __init__(self, subject: str, notice_level: int = logging.WARNING, record_after: int = RECORD_AFTER) -> None:
        self._subject, self._notice_level, self._record_after = subject, notice_level, record_after
        self._calls: Counter[Hashable] = Counter()
        self._tapes: dict[Hashable, Tape] = {}
        self._has_given_up = self._is_full = False

    def run(self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """`function(*inputs)`. Calls with one `key` have the same shapes, and each may overwrite the last result."""
        if self._has_given_up or (self._is_full and key not in self._tapes):
            return function(*inputs)
        self._calls[key] += 1
        age = self._calls[key] - self._record_after
        if age < 0:
            if len(self._calls) > 1000:  # batches of ever new sizes
                self._calls = Counter({each: self._calls[each] for each in self._tapes})
            return function(*inputs)
        try:
            return self._from_tape(key, age, function, inputs)
        except Exception as error:
            cause = first_line(error)
        self.give_up(cause)
        return function(*inputs)

    def give_up(self, cause: str) -> None:
        if not self._has_given_up:
            log.log(self._notice_level, "%s runs uncompiled, which is slower but as good: %s.", self._subject, cause)
        self._has_given_up, self._tapes = True, {}

    def _from_tape(self, key: Hashable, age: int, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        if key in self._tapes and age % CHECK_EVERY and age not in FIRST_CHECKS:
            return self._tapes[key].replay(inputs)
        fresh = Tape(function, inputs)
        if key in self._tapes:
            fresh.require_same_as(self._tapes[key])
        else:
            self._tapes[key] = fresh
            self._is_full = (
                len(self._tapes) >= MAX_TAPES or sum(each.nbytes for each in self._tapes.values()) > MAX_BYTES
            )
        return fresh.result
