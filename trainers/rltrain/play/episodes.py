"""Adds up each agent's episode."""

import attrs
import numpy as np

from rltrain.envs.measures import OWN_RETURN, Measures
from rltrain.play.rollout import Block
from rltrain.specs import Status, Steps, with_room_for

_REWARD, _GROUP_REWARD, _LENGTH, _NUMBER, _GROUP = range(5)


@attrs.frozen(eq=False)
class FinishedEpisodes:
    """The episodes that ended in one tick. Each field is [n]."""

    reward: np.ndarray
    group_reward: np.ndarray
    length: np.ndarray  # in decisions
    number: np.ndarray  # in the order in which episodes began, from 0
    in_group: np.ndarray
    last_reward: np.ndarray  # with the group's
    is_terminated: np.ndarray
    outcome: np.ndarray  # 1, 0.5 or 0 by the last reward's sign; NaN after a time-out, or if mates play on
    measures: list[Measures | None] = attrs.Factory(lambda self: [None] * len(self.reward), takes_self=True)

    @property
    def total(self) -> np.ndarray:
        return self.reward + self.group_reward


class EpisodeTracker:
    """Follows the agents of one behavior, by slot."""

    def __init__(self) -> None:
        self.begun = 0
        self._totals = np.zeros((0, 5))  # by slot; a length of 0 marks one that is free

    def add_block(self, block: Block) -> FinishedEpisodes | None:
        if block.dropped is not None:
            self.forget(block.dropped)
        return self.add(block.steps) if block.steps else None

    def add(self, steps: Steps) -> FinishedEpisodes | None:
        slots = steps.agent
        endings = steps.endings
        self._totals = totals = with_room_for(slots, self._totals)
        ended = None
        if endings:
            ended = totals[slots[:endings]]
            totals[slots[:endings]] = 0
            groups_still_playing = totals[totals[:, _LENGTH] > 0, _GROUP]

        deciding = totals[slots[endings:]]
        is_under_way = deciding[:, _LENGTH] > 0  # a reward before the first action belongs to none
        deciding[:, _REWARD] += steps.reward[endings:] * is_under_way
        deciding[:, _GROUP_REWARD] += steps.group_reward[endings:] * is_under_way
        deciding[:, _LENGTH] += 1
        deciding[:, _GROUP] = steps.group[endings:]
        if new := len(deciding) - int(np.count_nonzero(is_under_way)):
            deciding[~is_under_way, _NUMBER] = np.arange(self.begun, self.begun + new)
            self.begun += new
        totals[slots[endings:]] = deciding

        if ended is None or not (real := ended[:, _LENGTH] > 0).any():
            return None
        ended = ended[real]
        last = steps[np.flatnonzero(real)]
        is_decided = last.status == Status.TERMINATED
        if last.group.any():
            is_decided &= (last.group == 0) | ~np.isin(last.group, groups_still_playing)
        returns = ended[:, _REWARD] + last.reward
        measures = [None] * len(last) if last.measures is None else last.measures.tolist()
        for row, own in enumerate(measures):
            if own and OWN_RETURN in own:
                returns[row] = own[OWN_RETURN]
                measures[row] = {name: value for name, value in own.items() if name != OWN_RETURN}
        return FinishedEpisodes(
            returns,
            ended[:, _GROUP_REWARD] + last.group_reward,
            ended[:, _LENGTH],
            ended[:, _NUMBER].astype(np.int64),
            last.group > 0,
            last.reward + last.group_reward,
            last.status == Status.TERMINATED,
            np.where(is_decided, (np.sign(last.reward + last.group_reward) + 1) / 2, np.nan),
            measures,
        )

    def unfinished(self) -> dict[int, float]:
        """The reward so far, with the group's, of each episode under way, by its number."""
        rows = self._totals[self._totals[:, _LENGTH] > 0]
        return {int(row[_NUMBER]): float(row[_REWARD] + row[_GROUP_REWARD]) for row in rows}

    def forget(self, slots: np.ndarray) -> np.ndarray:
        """Abandon these agents' episodes, and return the episodes' numbers."""
        slots = slots[slots < len(self._totals)]
        abandoned = self._totals[slots]
        self._totals[slots] = 0
        return abandoned[abandoned[:, _LENGTH] > 0, _NUMBER].astype(np.int64)
