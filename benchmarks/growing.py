"""The steps that --initialize-from saves against starting over: in a changed game, and from PPO to --auto.

Usage: python benchmarks/growing.py [CASE...]
"""

import contextlib
import functools
import io
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from harness import SEEDS

import rltrain
from rltrain_mocks.tasks import Reach

OLD_STEPS = 40_000


class WindyReach(Reach):
    """Reach with a wind, which two appended values show, and a third action that scales the other two."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.Box(-2, 2, (6,))
        self.action_space = spaces.Box(-1, 1, (3,))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(**options)
        self._wind = self.np_random.uniform(-0.5, 0.5, 2)
        return np.float32([*observation, *self._wind]), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, *rest = super().step(action[:2] * (1 + action[2] / 2) + self._wind)
        return np.float32([*observation, *self._wind]), *rest


def cart_pole() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1", max_episode_steps=200)


def ppo(hidden_units: int) -> dict[str, Any]:
    sizes = {"batch_size": 128, "buffer_size": 1024, "learning_rate": 1e-3, "learning_rate_schedule": "constant"}
    return {"hyperparameters": sizes, "network_settings": {"normalize": True, "hidden_units": hidden_units}}


class Case(NamedTuple):
    """PPO trains on the old game. Then `settings` train on the new one, from that agent and from nothing."""

    old_game: Callable[[], gymnasium.Env]
    game: Callable[[], gymnasium.Env]
    settings: dict[str, Any]
    copies: int
    window: int  # episodes in a score
    goal: float
    kept_steps: int  # the run from the old agent goes on this long, to show any later fall
    most_steps: int  # the other one stops at the goal


AUTO = {"trainer_type": "auto"}
CASES = {
    "grow": Case(Reach, WindyReach, ppo(96), 8, 40, 20, 16_000, 60_000),
    "auto-cartpole": Case(cart_pole, cart_pole, AUTO, 1, 5, 170, 2500, 4000),
    "auto-reach": Case(Reach, Reach, AUTO, 1, 10, 22, 2000, 3000),
}


class Run(NamedTuple):
    """Each episode's last step and return, and the step from which the run's own policy played."""

    episodes: list[tuple[int, float]]
    takeover: int

    def means(self, size: int, since: int = 0) -> list[tuple[int, float]]:
        played = [each for each in self.episodes if each[0] > since]
        windows = (played[end - size : end] for end in range(size, len(played) + 1))
        return [(window[-1][0], statistics.fmean(total for _, total in window)) for window in windows]

    def steps_to_goal(self, case: Case) -> int | None:
        """All steps count, but the episodes of a teacher do not."""
        return next((step for step, mean in self.means(case.window, self.takeover) if mean >= case.goal), None)


def train(
    game: Callable[[], gymnasium.Env], behavior: dict[str, Any], copies: int, seed: int, **checkpoints: str
) -> Run:
    episodes = []
    steps = 0

    class Recorded(gymnasium.wrappers.RecordEpisodeStatistics):
        """Counts the steps of all copies."""

        def step(self, action: Any) -> Any:
            nonlocal steps
            steps += 1
            *outcome, info = super().step(action)
            if "episode" in info:
                episodes.append((steps, float(info["episode"]["r"])))
            return *outcome, info

    config = {
        "behaviors": {"Agent": behavior},
        "env_settings": {"seed": seed, "num_envs": copies},
        "checkpoint_settings": checkpoints,
        "torch_settings": {"threads": 1},
    }
    # A fixed ratio of updates, so that the steps do not depend on the machine's speed.
    pinned = {"behaviors.Agent.hyperparameters.steps_per_update": 2} if behavior.get("trainer_type") == "auto" else {}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        rltrain.train(config, lambda: Recorded(game()), overrides=pinned)
    takeover = re.search(r"new policy plays from step ([\d,]+)", messages.getvalue())
    return Run(episodes, int(takeover[1].replace(",", "")) if takeover else 0)


def compare(name: str, folder: str) -> None:
    """Prints a row for each seed. All of them start from one old agent."""
    case = CASES[name]
    old = train(case.old_game, ppo(64) | {"max_steps": OLD_STEPS}, 8, 0, results_dir=folder, run_id="old")
    until_goal = {
        "max_steps": case.most_steps,
        "summary_freq": 250,
        "score_episodes": case.window,
        "stop": {"reward": case.goal},
    }
    for seed in SEEDS:
        run = functools.partial(train, case.game, copies=case.copies, seed=seed, results_dir=folder)
        kept = run(case.settings | {"max_steps": case.kept_steps}, run_id=f"kept-{seed}", initialize_from="old")
        anew = run(case.settings | until_goal, run_id=f"anew-{seed}")
        steps = [each.steps_to_goal(case) or f"over {each.episodes[-1][0]}" for each in (anew, kept)]
        means = [mean for _, mean in kept.means(case.window)]
        scores = [f"{each:.1f}" for each in (old.means(case.window)[-1][1], min(means), means[-1])]
        print("|", " | ".join(map(str, [name, seed, *steps, *scores])), "|", flush=True)


def main(names: list[str]) -> None:
    print("| Case | Seed | Steps anew | Steps kept | Old score | Worst score kept | Last score kept |")
    print("|---|---|---|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, folder)
    print(f"{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
