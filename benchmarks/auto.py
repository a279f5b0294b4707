"""What `--auto` needs to learn: against ML-Agents 1.1.0 on small games, against PPO on large ones, and on public tasks.

    python benchmarks/auto.py PART [GAME ...] [--seeds 1 2 3] [--mlagents-learn PATH] [--cap 20]

`steps`, `lasting` and `memory` fix the update ratio, so a busy machine does not change them. Run nothing
beside `clock`, `large` and `public`, which leave it to the clock. `public` needs mujoco, box2d, minigrid and minatar.
`peers` adds to the stored runs of ML-Agents. It and `large` stop the other trainer at `--cap` times our steps.
`report` prints the tables, and draws docs/auto.png.
Runs are kept in the results folder; delete auto.json there to make them anew.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import peers
import yaml
from harness import RESULTS, ROOT, SEEDS, curve, rltrain, spread
from matplotlib.figure import Figure
from yardstick import play

from rltrain.algorithms.choosing import MOST_REPLAY_STEPS
from rltrain_mocks.player.games import GAMES
from rltrain_mocks.player.large import LARGE_SCENES

KEPT = RESULTS / "auto.json"
AUTO = [sys.executable, "-m", "rltrain", "--auto"]
# For a config. One evaluation of a large scene takes half a minute, which would distort the pace of a short run.
PLAIN = [*AUTO[:-1], "--set", "evaluation.automatic=false"]
ONE_UPDATE_A_STEP = ["--set", "behaviors.*.hyperparameters.steps_per_update=1", "--set", "torch_settings.threads=1"]
MOST_STEPS = 40_000
FRAME_MS = 9
PEERS = ("ppo", "sac", "default")
PACE_STEPS = 2048  # over which the peer's pace is timed. Its first update, at 10,240, is left out, in its favor.
SMALL_VECTOR_GAMES = ("reach", "drive", "jump", "shoot", "push")
MOST_LARGE_STEPS = 400_000
LARGE_PACE_STEPS = 30_000
SIDES = ("auto", "config", "pace")
TASKS = ROOT / "benchmarks" / "tasks.py"
PUBLIC = {  # the env, its copies, and the steps
    "Humanoid": ("Humanoid-v4", 10, 200_000),
    "Ant": ("Ant-v4", 1, 100_000),
    "HalfCheetah": ("HalfCheetah-v4", 1, 100_000),
    "LunarLander": ("LunarLander-v3", 1, 40_000),
    "DoorKey-6x6": ("minigrid:MiniGrid-DoorKey-6x6-v0", 1, 40_000),
    "DoorKey-8x8": ("minigrid:MiniGrid-DoorKey-8x8-v0", 1, 200_000),
    "MountainCar": ("MountainCar-v0", 1, 40_000),
    "Breakout": (f"{TASKS}:breakout", 1, 60_000),
}
LONGER = 5


def kept() -> dict[str, dict]:
    return json.loads(KEPT.read_text()) if KEPT.exists() else {}


def once(key: str, measure: Callable[..., dict], *arguments: object) -> None:
    if key not in kept():
        run = measure(*arguments)
        KEPT.write_text(json.dumps(kept() | {key: run}))
        print(key, {name: value for name, value in run.items() if name != "curve"}, flush=True)


def runs_of(part: str, game: str) -> list[dict]:
    return [run for key, run in kept().items() if key.split()[:2] == [part, game]]


def our_median(part: str, game: str, figure: str) -> float:
    return statistics.median(run[figure] for run in runs_of(part, game))


def steps(game: str, options: argparse.Namespace) -> None:
    for seed in options.seeds:
        once(f"steps {game} {seed}", play, AUTO + ONE_UPDATE_A_STEP, game, peers.task(game), seed, MOST_STEPS)


def lasting(game: str, options: argparse.Namespace) -> None:
    """Goes on for ten times the steps that were needed."""
    for seed in options.seeds:
        end = 10 * kept()[f"steps {game} {seed}"]["steps"]
        task = peers.task(game) | {"max_steps": 2 * end}  # so that it does not stop by itself
        once(f"lasting {game} {seed}", play, AUTO + ONE_UPDATE_A_STEP, game, task, seed, end, 0, False)


def memory(game: str, options: argparse.Namespace) -> None:
    """Goes on until replay is full, with few updates, which saves time and no memory."""
    flags = ["--set", "behaviors.*.hyperparameters.steps_per_update=100", "--set", "behaviors.*.max_steps=1e9"]
    once(f"memory {game}", play, AUTO + flags, game, peers.task(game), 1, MOST_REPLAY_STEPS, 0, False)


def clock(game: str, options: argparse.Namespace) -> None:
    for seed in options.seeds:
        once(f"clock {game} {seed}", play, AUTO, game, peers.task(game), seed, MOST_STEPS, FRAME_MS)
    program = peers.program(options.mlagents_learn)
    once(f"pace {game}", play, program, game, peers.behavior(game, "default"), 1, PACE_STEPS, FRAME_MS)


def settle_peers(game: str, options: argparse.Namespace) -> None:
    cap = round(options.cap * our_median("steps", game, "steps"))
    for config in options.peers:
        if config == "ppo":
            peers.settle_ppo(options.mlagents_learn, game, cap)
        else:
            peers.settle(options.mlagents_learn, game, config, cap)


def public(task: str, options: argparse.Namespace) -> None:
    """Scores the model that the run ships. A single env gets one update a step, as `--auto` chooses on an idle core."""
    env, copies, steps = PUBLIC[task]
    ours = ["--auto", *(ONE_UPDATE_A_STEP if copies == 1 else [])]
    for seed in options.seeds:
        flags = ["--env", f"gym:{env}", "--num-envs", copies, "--force", "--seed", seed]
        if "auto" in options.sides:
            once(f"public {task} {seed}", train_and_score, f"auto-{task}-{seed}", steps, *ours, *flags)
        if "config" in options.sides and task == "Humanoid":  # PPO, with the settings of another MuJoCo task
            config = ROOT / "config" / "ppo" / "Hopper.yaml"
            once(f"public-ppo {task} {seed}", train_and_score, f"ppo-{task}-{seed}", steps, config, *flags)


def longer(task: str, options: argparse.Namespace) -> None:
    """Resumes a run of `public` to `LONGER` times its steps."""
    for seed in options.seeds:
        once(f"longer {task} {seed}", train_and_score, f"auto-{task}-{seed}", LONGER * PUBLIC[task][2], "--resume")


def train_and_score(run_id: str, steps: int, *flags: object) -> dict:
    started = time.monotonic()
    rltrain(*flags, "--results-dir", RESULTS, "--run-id", run_id, "--set", f"behaviors.*.max_steps={steps}")
    seconds = round(time.monotonic() - started)
    ((behavior, score),) = json.loads(rltrain("eval", RESULTS / run_id, "--json", "--episodes", 20)).items()
    points = [[each.step, each.value] for each in curve(RESULTS / run_id / behavior)]
    return {"return": score["mean"], "seconds": seconds, "curve": points}


def large(scene: str, options: argparse.Namespace) -> None:
    """`--auto` with slow frames, against the scene's own config for rltrain's PPO.

    A config's steps do not depend on the clock. So it trains with no frame time, and one short run times its pace.
    """
    (file,) = ROOT.glob(f"config/*/StandIn{scene.title()}.yaml")
    (own,) = yaml.safe_load(file.read_text())["behaviors"].values()
    task = {"max_steps": own["max_steps"], "network_settings": {"memory": own["network_settings"].get("memory")}}
    for seed in options.seeds if "auto" in options.sides else ():
        once(f"large-auto {scene} {seed}", play, AUTO, scene, task, seed, MOST_LARGE_STEPS, FRAME_MS)
    for seed in options.seeds if "config" in options.sides else ():
        cap = round(options.cap * our_median("large-auto", scene, "steps"))
        once(f"large-config {scene} {seed}", play, PLAIN, scene, own, seed, cap)
    if "pace" in options.sides:
        once(f"large-pace {scene}", play, PLAIN, scene, own, 1, LARGE_PACE_STEPS, FRAME_MS)


def seconds_at(pace: dict, steps: float) -> float:
    """Derived: the time to start, and then `steps` at the pace of a short run with slow frames."""
    return pace["seconds"] + (steps - pace["steps"]) * pace["seconds a step"]


def peer_seconds(game: str) -> tuple[float, bool]:
    needed, is_exact = peers.median(game, "default")
    return seconds_at(kept()[f"pace {game}"], needed), is_exact


def comparisons(game: str) -> dict[str, tuple[float, bool, float]]:
    """The peer's figure, whether that is exact, and ours. What has not been run is left out."""
    ours = our_median("steps", game, "steps")
    found = {"PPO": (*peers.best_ppo(game)[1:], ours), "SAC": (*peers.median(game, "sac"), ours)}
    found["default"] = (*peers.median(game, "default"), ours)
    if runs_of("pace", game) and found["default"][0]:
        found["default, in seconds"] = (*peer_seconds(game), our_median("clock", game, "seconds"))
    return {name: figures for name, figures in found.items() if figures[0]}


def last_tenth(points: list[list[float]]) -> float:
    """The mean return over that part of a curve's steps."""
    return statistics.fmean(value for step, value in points if step > 0.9 * points[-1][0])


def report() -> None:
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for game in GAMES:
        print(f"{game}: {spread([run['steps'] for run in runs_of('steps', game)])} steps")
        for name, (theirs, is_exact, ours) in comparisons(game).items():
            ratios[name][game] = theirs / ours
            print(f"  {name}: {'' if is_exact else 'more than '}{theirs:,.0f} for our {ours:,}, {theirs / ours:.1f}x")
        for run in runs_of("lasting", game):
            late, best = last_tenth(run["curve"]), max(value for _, value in run["curve"])
            print(f"  at ten times the steps: {late:.3g}, and {best:.3g} at best, for a goal of {GAMES[game].goal:g}")
    for name, by_game in ratios.items():
        print(f"{name}: {statistics.geometric_mean(by_game.values()):.1f}x over {len(by_game)} games")
    small = statistics.geometric_mean(ratios["PPO"][game] for game in SMALL_VECTOR_GAMES)
    print(f"PPO: {small:.1f}x over the small vector games")
    to_the_goal = {key: run for key, run in kept().items() if key.startswith(("steps", "clock"))}
    print("Not learned:", [key for key, run in to_the_goal.items() if not run["learned"]])
    vector_runs = [run for key, run in kept().items() if "peak MiB" in run and not {"steer", "pace"} & {*key.split()}]
    print("Peak MiB on vector games:", max(run["peak MiB"] for run in vector_runs))
    for scene, name in itertools.product(LARGE_SCENES, ("auto", "config")):
        if runs := runs_of(f"large-{name}", scene):
            if name == "config":
                runs = [run | {"seconds": seconds_at(kept()[f"large-pace {scene}"], run["steps"])} for run in runs]
            figures = ", ".join(f"{spread([run[each] for run in runs])} {each}" for each in ("steps", "seconds"))
            print(f"{scene}, {name}: {figures}; {sum(run['learned'] for run in runs)} of {len(runs)} learned")
    for task, part in itertools.product(PUBLIC, ("public", "public-ppo", "longer")):
        if runs := runs_of(part, task):
            figures = ", ".join(f"{each} {spread([run[each] for run in runs])}" for each in ("return", "seconds"))
            print(f"{task}, {part}: {figures}, over {len(runs)} seeds")
    draw(ROOT / "docs" / "auto.png")


def draw(path: Path) -> None:
    figure = Figure(figsize=(13, 8.5), layout="constrained")
    panels = list(figure.subplots(3, 4).flat)
    for axes, game in zip(panels, GAMES, strict=False):
        theirs = {"mlagents-learn PPO": (peers.best_ppo(game)[0], "#d1731f"), "mlagents-learn SAC": ("sac", "#8a8a8a")}
        for label, (config, color) in theirs.items():
            _plot(
                axes, [run for key, run in peers.stored().items() if key.startswith(f"{game} {config} ")], label, color
            )
        _plot(axes, runs_of("steps", game), "rltrain --auto", "#1f6feb")
        axes.axhline(GAMES[game].goal, color="black", linewidth=0.6, linestyle="--")
        axes.set(title=game, xscale="log", xlabel="steps", ylabel="return")
    tasks = [task for task in PUBLIC if runs_of("public", task)][: len(panels) - len(GAMES) - 1]
    for axes, task in zip(panels[len(GAMES) :], tasks, strict=False):
        _plot(axes, runs_of("public", task), None, "#1f6feb")
        axes.set(title=task, xlabel="steps", ylabel="return")
    for axes in panels[len(GAMES) + len(tasks) :]:
        axes.axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="center")
    figure.savefig(path, dpi=100)


def _plot(axes, runs: list[dict], label: str | None, color: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(which="minor", labelbottom=False)
    for index, run in enumerate(runs):
        axes.plot(*zip(*run["curve"], strict=True), color=color, linewidth=1.2, label=None if index else label)


def main() -> None:
    parts = {
        "steps": steps,
        "lasting": lasting,
        "memory": memory,
        "clock": clock,
        "peers": settle_peers,
        "public": public,
        "longer": longer,
        "large": large,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=[*parts, "report"])
    parser.add_argument("games", nargs="*")
    parser.add_argument("--mlagents-learn", type=Path, default=os.environ.get("RLTRAIN_MLAGENTS_LEARN"))
    parser.add_argument("--cap", type=float, default=20)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    options = parser.parse_args()
    if options.part in ("clock", "peers") and not options.mlagents_learn:
        parser.error(f"{options.part} needs --mlagents-learn.")
    RESULTS.mkdir(parents=True, exist_ok=True)
    if options.part == "report":
        return report()
    subjects = {"public": PUBLIC, "longer": ("LunarLander",), "large": LARGE_SCENES, "memory": ("walk",)}
    for game in options.games or subjects.get(options.part, GAMES):
        parts[options.part](game, options)
    return None


if __name__ == "__main__":
    main()
