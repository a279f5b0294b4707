"""Speeds up a function by recording its torch calls once (a tape) and replaying them, with regular checks."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rltrain.errors import first_line

if TYPE_CHECKING:
    from rltrain.optim.tape import Tape

log = logging.getLogger(__name__)

# A function is recorded after this many calls with the same shapes. Recording costs about as much time as that many
# replays save.
RECORD_AFTER = 32
# After these numbers of calls, the function is recorded again, to check that it still makes the same calls.
FIRST_CHECKS = (1, 2, 3, 17, 257)
# After `FIRST_CHECKS`, the recording is checked every this many calls. A prime number also catches a function that
# behaves differently on every k-th call.
CHECK_EVERY = 1021
MAX_TAPES = 64
MAX_BYTES = 256 << 20  # the memory for all recordings; past this or `MAX_TAPES`, new shapes run uncompiled

Slot = tuple[Hashable, Hashable]  # identifies a recording: the caller, and its key for the input shapes
Inputs = Sequence[Tensor | np.ndarray]  # the function receives each array as a CPU tensor


class Compiler:
    """Records and replays functions for several callers, such as a trainer's optimizers, within one memory budget.

    Callers in `eager` run uncompiled. So does a caller whose recording fails, which is logged at `notice_level`.
    """

    def __init__(
        self,
        subject: str,
        notice_level: int = logging.WARNING,
        record_after: int = RECORD_AFTER,
        eager: Iterable[Hashable] = (),
    ) -> None:
        self._subject = subject
        self._notice_level = notice_level
        self._record_after = record_after
        self._eager = set(eager)
        self._calls: Counter[Slot] = Counter()
        self._tapes: dict[Slot, Tape] = {}
        self._causes: set[str] = set()
        self._is_full = False

    def serves(self, caller: Hashable) -> bool:
        return caller not in self._eager

    def run(self, key: Hashable, function: Callable[..., Any], inputs: Inputs, caller: Hashable = None) -> Any:
        """Returns `function(*inputs)`, by replay if possible.

        Calls with the same `key` must have the same input shapes. A replay overwrites the tensors that the previous
        call returned.
        """
        slot = (caller, key)
        if caller in self._eager or (self._is_full and slot not in self._tapes):
            return _eagerly(function, inputs)
        self._calls[slot] += 1
        age = self._calls[slot] - self._record_after
        if age < 0:
            if len(self._calls) > 1000:  # the batch size keeps changing, so drop the old counts
                self._calls = Counter({each: self._calls[each] for each in self._tapes})
            return _eagerly(function, inputs)
        fresh = None
        try:
            if slot in self._tapes and age % CHECK_EVERY and age not in FIRST_CHECKS:
                return self._tapes[slot].replay(inputs)
            # The import is inside the `try`, because a torch release may drop the private names that the module uses.
            from rltrain.optim.tape import Tape

            fresh = Tape(function, inputs)
            self._check_and_keep(slot, fresh)
        except Exception as error:
            self.give_up(first_line(error), caller)
        # If a recording was made, use its result. Running the function again would draw other random numbers.
        return fresh.result if fresh else _eagerly(function, inputs)

    def give_up(self, cause: str, caller: Hashable = None) -> None:
        if cause not in self._causes:
            log.log(self._notice_level, "%s runs uncompiled, which is slower but as good: %s.", self._subject, cause)
        self._causes.add(cause)
        self._eager.add(caller)
        self._tapes = {slot: tape for slot, tape in self._tapes.items() if slot[0] != caller}

    def _check_and_keep(self, slot: Slot, fresh: Tape) -> None:
        if slot in self._tapes:
            fresh.require_same_as(self._tapes[slot])
            fresh.require_known_operators()
        elif fresh.nbytes + sum(each.nbytes for each in self._tapes.values()) > MAX_BYTES:
            log.debug("%s is not recorded for further shapes, which would pass %d MiB.", self._subject, MAX_BYTES >> 20)
            self._is_full = True
        else:
            self._tapes[slot] = fresh
            self._is_full = len(self._tapes) >= MAX_TAPES


def _eagerly(function: Callable[..., Any], inputs: Inputs) -> Any:
    return function(*map(torch.as_tensor, inputs))
