"""What one agent saw and did, whichever kind of file it came from."""

import operator
from collections.abc import Sequence

import attrs
import numpy as np

from rltrain.specs import Actions, BehaviorSpec, Steps


@attrs.frozen(eq=False)
class Recording:
    """One agent's records in order. As in a live tick, a record's reward is for the action before it."""

    behavior: str
    spec: BehaviorSpec
    steps: Steps
    actions: Actions[np.ndarray]  # taken on each record's observation, on the environment's scale

    def suits(self, spec: BehaviorSpec) -> bool:
        """A branch may be smaller in a demo, as Unity does not store the sizes of an actuator's."""
        own = self.spec.actions.branches
        other = spec.actions.branches
        is_within = len(own) == len(other) and all(map(operator.le, own, other))
        actions = attrs.evolve(self.spec.actions, branches=other if is_within else own)
        return attrs.evolve(self.spec, actions=actions).fits(spec)


def widest_spec(recordings: Sequence[Recording]) -> BehaviorSpec:
    """The first recording's spec, with each branch as large as any recording has it."""
    first = recordings[0].spec
    sizes = [each.spec.actions.branches for each in recordings]
    alike = [each for each in sizes if len(each) == len(sizes[0])]
    return attrs.evolve(first, actions=attrs.evolve(first.actions, branches=tuple(map(max, zip(*alike, strict=True)))))
