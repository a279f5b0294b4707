"""Does it learn? Trains the configs in config/ on three seeds, and prints the median and range of each score.

python benchmarks/learning.py            # everything, one run at a time
python benchmarks/learning.py sac gail   # the cases whose names hold one of these words
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import RESULTS, ROOT, SEEDS, curve, evaluate, rltrain, samples, spread

Scores = dict[str, float]


def train(config: str, run_id: str, seed: int, *flags: object) -> tuple[Path, Scores]:
    started = time.perf_counter()
    run = RESULTS / f"{run_id}-{seed}"
    path = ROOT / (config if config.endswith(".yaml") else f"config/{config}.yaml")
    rltrain(path, "--results-dir", RESULTS, "--run-id", run.name, "--force", "--seed", seed, *flags)
    return run, {"seconds": time.perf_counter() - started}


def plain(config: str, *flags: object, judge: Callable[[Path], Scores] = evaluate) -> Callable[[str, int], Scores]:
    def case(name: str, seed: int) -> Scores:
        run, cost = train(config, name, seed, *flags)
        return judge(run) | cost

    return case


def setting(path: str, value: object) -> tuple[str, str]:
    return "--set", f"behaviors.*.{path}={value}"


def cue(sensor: str, *more: str) -> Callable[[str, int], Scores]:
    """Scored on the exported file, whose images are always channels first."""
    flags = ("--env-args", "--scene", "cue", "--sensor", sensor, *more)
    return plain("ppo/StandInCue", *flags, judge=lambda run: evaluate(run, "--onnx"))


@functools.cache
def expert(task: str, seed: int) -> tuple[Path, float]:
    run, _ = train(f"ppo/{task}", f"expert-{task}", seed)
    rltrain("record", run, "--out", run / "expert.demo", "--episodes", 50, "--seed", 100 + seed)
    return run / "expert.demo", evaluate(run)[task]


def imitation(config: str, task: str, demo_key: str) -> Callable[[str, int], Scores]:
    def case(name: str, seed: int) -> Scores:
        demo, best = expert(task, seed)
        run, cost = train(config, name, seed, *setting(demo_key, demo))
        return {"expert": best, "share of the expert": evaluate(run)[task] / best} | cost

    return case


def held_out(demo: str) -> Callable[[str, int], Scores]:
    def case(name: str, seed: int) -> Scores:
        flags = (*setting("hyperparameters.demo_path", samples() / "demos" / demo), *setting("max_steps", 60_000))
        run, cost = train("bc/Reach", name, seed, *flags, *setting("hyperparameters.learning_rate", 1e-3))
        tags = [f"{kind}{measure}" for measure in ("Squared Error", "Accuracy") for kind in ("", "Constant ")]
        return {tag: points[-1].value for tag in tags if (points := curve(run / "Reach", f"Held-out/{tag}"))} | cost

    return case


def door(run: Path) -> Scores:
    return {"group reward": evaluate(run)["Crew"], "door opened": curve(run / "Crew", "Scene/Door Opened")[-1].value}


def random_policy(config: str, *flags: object) -> Callable[[str, int], Scores]:
    """An untrained policy's choices are as good as uniform."""
    untrained = setting("max_steps", 0)
    return plain(config, *flags, *untrained, judge=lambda run: evaluate(run, "--sample", "--episodes", 600))


def against_random_player(run: Path, games: int = 1000) -> Scores:
    import onnxruntime
    from pettingzoo.classic import tictactoe_v3

    model = onnxruntime.InferenceSession(run / "Player.onnx")
    env = tictactoe_v3.env()
    rng = np.random.default_rng(0)
    scores = {}
    for seat in env.possible_agents:
        losses = 0
        for _ in range(games):
            env.reset()
            for agent in env.agent_iter():
                seen, reward, terminated, truncated, _ = env.last()
                if terminated or truncated:
                    losses += agent == seat and reward < 0
                    env.step(None)
                elif agent == seat:
                    board, mask = (seen[key].reshape(1, -1).astype("f") for key in ("observation", "action_mask"))
                    env.step(
                        model.run(["deterministic_discrete_actions"], {"obs_0": board, "action_masks": mask})[0].item()
                    )
                else:
                    env.step(rng.choice(np.flatnonzero(seen["action_mask"])))
        scores[f"% lost as {seat}"] = 100 * losses / games
    return scores


def many(run: Path) -> Scores:
    return evaluate(run, "--episodes", 600)


def spread_env() -> tuple[str, str]:
    """mpe2 1.2 renamed the task from v3 to v4."""
    is_old = importlib.util.find_spec("mpe2") and importlib.util.find_spec("mpe2.simple_spread_v3")
    return "--env", f"pettingzoo:mpe2.simple_spread_v{3 if is_old else 4}"


NO_MEMORY = setting("network_settings.memory", "null")
CASES = {
    "ppo-cartpole": plain("ppo/CartPole"),
    "ppo-irregular-1-env": plain("ppo/StandInIrregular", "--max-lifetime-restarts", 0),
    "ppo-irregular-2-envs": plain("ppo/StandInIrregular", "--max-lifetime-restarts", 0, "--num-envs", 2),
    "sac-pendulum": plain("sac/Pendulum"),
    "sac-cartpole": plain("sac/CartPole"),
    "bc-cartpole": imitation("bc/CartPole", "CartPole", "hyperparameters.demo_path"),
    "bc-reach": imitation("bc/Reach", "Reach", "hyperparameters.demo_path"),
    "bc-pyramid-demo": held_out("ExpertPyramid.demo"),
    "bc-food-demo": held_out("ExpertFood_hybrid.demo"),
    "gail-reach": imitation("ppo/Reach_gail", "Reach", "reward_signals.gail.demo_path"),
    "corridor-plain": plain("ppo/Corridor"),
    "corridor-curiosity": plain("ppo/Corridor_curiosity"),
    "corridor-rnd": plain("ppo/Corridor_rnd"),
    "corridor-curriculum": plain(
        "ppo/Corridor_curriculum", judge=lambda run: evaluate(run, "--set", "environment_parameters.start=0")
    ),
    "recall-ppo": plain("ppo/StandInRecall"),
    "recall-ppo-without-memory": plain("ppo/StandInRecall", *NO_MEMORY),
    "recall-sac": plain("sac/StandInRecall"),
    "recall-sac-without-memory": plain("sac/StandInRecall", *NO_MEMORY),
    **{f"camera-{version}": cue("floats", "--package-version", version) for version in ("2.0.1", "3.0.0", "4.0.1")},
    "camera-png": cue("png"),
    "entities": cue("entities"),
    "group-poca": plain("poca/StandInGroup", judge=door),
    "group-ppo": plain("poca/StandInGroup", *setting("trainer_type", "ppo"), judge=door),
    "spread-random": random_policy("poca/SimpleSpread", *spread_env()),
    "spread-poca": plain("poca/SimpleSpread", *spread_env(), judge=many),
    "spread-ppo": plain("poca/SimpleSpread", *spread_env(), *setting("trainer_type", "ppo"), judge=many),
    "speaker-listener-random": random_policy("ppo/SpeakerListener"),
    "speaker-listener": plain("ppo/SpeakerListener", judge=many),
    "tic-tac-toe": plain("ppo/TicTacToe", judge=against_random_player),
    "a2c-cartpole": plain("a2c/CartPole"),
    "a3c-cartpole": plain("a3c/CartPole"),
    "a3c-curiosity-cartpole": plain("a3c/CartPole_curiosity"),
    "random-cartpole": random_policy("ppo/CartPole"),
    "reinforce-cartpole": plain("reinforce/CartPole"),
    "ppo-kl-cartpole": plain("ppo/CartPole_kl"),
    "dqn-cartpole": plain("plugins/rltrain-dqn/CartPole.yaml"),
    "ddpg-pendulum": plain("ddpg/Pendulum"),
    "d4pg-pendulum": plain("d4pg/Pendulum"),
    "a2s-5-pendulum": plain("a2s/Pendulum"),
    "a2s-1-pendulum": plain("a2s/Pendulum", *setting("hyperparameters.number_of_suggestions", 1)),
    "ppo-lunar-lander": plain("ppo/LunarLander"),
    "ppo-hopper": plain("ppo/Hopper"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once; above 1, the seconds are upper bounds")
    arguments = parser.parse_args()
    names = [name for word in arguments.words or [""] for name in CASES if word in name]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            name: [pool.submit(CASES[name], name, seed) for seed in arguments.seeds] for name in dict.fromkeys(names)
        }
        for name, futures in runs.items():
            if failure := next(filter(None, (each.exception() for each in futures)), None):
                print(f"{name}: FAILED: {failure}", flush=True)
                continue
            results = [each.result() for each in futures]
            print(
                f"{name}:",
                "; ".join(f"{key} {spread([each[key] for each in results])}" for key in results[0]),
                flush=True,
            )


if __name__ == "__main__":
    main()
