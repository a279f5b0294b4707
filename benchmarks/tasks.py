"""Public tasks that have no registered id."""

from mpe2 import simple_tag_v4
from pettingzoo.utils import BaseParallelWrapper

PREY = "agent_0"


def breakout():
    from minatar.gym import BaseEnv

    return BaseEnv(game="breakout", use_minimal_action_set=True)


class Hunt(BaseParallelWrapper):
    """`simple_tag` for its three hunters. The prey moves at random, so it is the same for every trainer."""

    def __init__(self) -> None:
        super().__init__(simple_tag_v4.parallel_env())
        self.possible_agents = [name for name in self.env.possible_agents if name != PREY]

    @property
    def agents(self) -> list[str]:
        return [name for name in self.env.agents if name != PREY]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, ...]:
        if seed is not None:
            self.env.action_space(PREY).seed(seed)
        return _without_prey(self.env.reset(seed=seed))

    def step(self, actions: dict) -> tuple[dict, ...]:
        return _without_prey(self.env.step(actions | {PREY: self.env.action_space(PREY).sample()}))


def _without_prey(results: tuple[dict, ...]) -> tuple[dict, ...]:
    return tuple({name: value for name, value in each.items() if name != PREY} for each in results)
