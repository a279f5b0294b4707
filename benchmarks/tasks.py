"""Public tasks that have no registered id."""

from minatar.gym import BaseEnv


def breakout() -> BaseEnv:
    return BaseEnv(game="breakout", use_minimal_action_set=True)
