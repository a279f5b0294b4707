"""What `--auto` needs to learn with groups and opponents, against rltrain's POCA with the best of three configs.

    python benchmarks/teams.py cooperate [TASK ...] [--seeds 1 2 3] [--sides auto poca]
    python benchmarks/teams.py soccer [--seeds 1 2 3] [--sides auto poca]
    python benchmarks/teams.py groups | report

POCA's three configs run on the first seed, and the best of them on the others. POCA gets at most five times our median
steps. The public tasks need mpe2. Runs are kept with those of auto.py.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import yaml
from auto import (
    AUTO,
    FRAME_MS,
    LARGE_PACE_STEPS,
    MOST_LARGE_STEPS,
    PLAIN,
    TASKS,
    kept,
    once,
    our_median,
    runs_of,
    seconds_at,
)
from harness import RESULTS, ROOT, SEEDS, STANDIN, evaluate, rltrain, spread
from yardstick import play

from rltrain import ActionSpec, registry
from rltrain.algorithms.base import hardware
from rltrain.config.loading import behavior_from_dict
from rltrain.config.settings import TorchSettings
from rltrain.play.actor import Actor
from rltrain.store import checkpoint
from rltrain_mocks import mock_spec, mock_steps
from rltrain_mocks.player.games.base import EPISODE

TIMES_THE_STEPS = 5
SCENES = ("escape", "haul")
# The env, its arguments and its goal. Each goal is halfway from random play to a script that heads for its target.
PUBLIC = {
    "spread": ("mpe2.simple_spread_v4", {}, -17),
    "spread-continuous": ("mpe2.simple_spread_v4", {"continuous_actions": True}, -17),
    "tag": (f"{TASKS}:Hunt", {}, 27),
}
COPIES = 8
AGENTS = 3
EPISODE_STEPS = 25
SCORE_EPISODES = 300
# What POCA's configs change in the task's own. "unity" has the sizes of Unity's config for PushBlockCollab.
POCA = {
    "own": {},
    "small": {"batch_size": 128, "buffer_size": 1024, "learning_rate": 1e-3},
    "unity": {"batch_size": 1024, "buffer_size": 10_240, "learning_rate": 3e-4},
}
SOCCER_STEPS = 2_000_000
SOCCER_CHECKPOINTS = 4
SOCCER = ["--env", STANDIN, "--env-args", "--scene", "soccer"]
SELF_PLAY = {"save_steps": 20_000, "swap_steps": 4000, "team_change": 100_000}
GAMES = 200


def poca_config(task: str, variant: str) -> dict:
    name = "SimpleSpread" if task in PUBLIC else f"StandIn{task.title()}"
    (own,) = yaml.safe_load((ROOT / "config" / "poca" / f"{name}.yaml").read_text())["behaviors"].values()
    own["hyperparameters"] |= POCA[variant] | {"learning_rate_schedule": "constant"}
    return own


def train(name: str, config: dict, seed: int, *flags: object) -> tuple[Path, dict]:
    """Trains one behavior. Returns its folder, and its steps and seconds."""
    run = RESULTS / "teams" / f"{name}-{seed}"
    run.parent.mkdir(exist_ok=True)
    (file := run.with_suffix(".yaml")).write_text(yaml.safe_dump(config))
    started = time.monotonic()
    rltrain(file, "--results-dir", run.parent, "--run-id", run.name, "--force", "--seed", seed, *flags)
    (latest,) = run.glob(f"*/{checkpoint.LATEST}")
    return run, {"steps": checkpoint.step_of(latest), "seconds": round(time.monotonic() - started, 1)}


def to_the_goal(task: str, variant: str, seed: int, cap: int) -> dict:
    """Trains `--auto` or one of POCA's configs until its training episodes average the goal, or up to `cap` steps."""
    is_auto = variant == "auto"
    behavior = {"max_steps": cap} if is_auto else poca_config(task, variant)
    if task in SCENES:
        behavior["max_steps"] = 2 * cap  # `play` ends the run
        run = play(AUTO if is_auto else PLAIN, task, behavior, seed, cap, FRAME_MS * is_auto)
        return run | {"score": run["curve"][-1][1]}
    env, arguments, goal = PUBLIC[task]
    behavior |= {"max_steps": cap, "stop": {"reward": goal}, "score_episodes": SCORE_EPISODES}
    settings = {"env_path": f"pettingzoo:{env}", "env_kwargs": arguments, "num_envs": COPIES}
    settings["agents"] = {"*": {"group": 1, "reward": "group"}}
    config = {"behaviors": {"Agent": behavior}, "env_settings": settings, "evaluation": {"automatic": False}}
    folder, run = train(f"{task}-{variant}", config, seed, *["--auto"] * is_auto)
    (score,) = evaluate(folder, "--episodes", SCORE_EPISODES).values()
    learned = run["steps"] < cap
    steps = run["steps"] - learned * SCORE_EPISODES * EPISODE_STEPS // 2  # to the middle of the episodes that count
    seconds = run["seconds"] * steps / run["steps"] + steps / (COPIES * AGENTS) * FRAME_MS / 1000
    return {"learned": learned, "steps": steps, "seconds": round(seconds, 1), "score": score}


def best_poca(task: str) -> str:
    """The config that reached the goal first on the first seed, or else the one with the highest score."""

    def rank(variant: str) -> tuple[float, float]:
        run = runs_of(f"team-{variant}", task)[0]
        return run["steps"] if run.get("learned") else np.inf, -run["score"]

    return min((variant for variant in POCA if runs_of(f"team-{variant}", task)), key=rank)


def cooperate(task: str, options: argparse.Namespace) -> None:
    for seed in options.seeds if "auto" in options.sides else ():
        once(f"team-auto {task} {seed}", to_the_goal, task, "auto", seed, MOST_LARGE_STEPS)
    if "poca" not in options.sides:
        return
    cap = tried_cap = round(TIMES_THE_STEPS * our_median("team-auto", task, "steps"))
    for variant in options.configs:
        once(key := f"team-{variant} {task} {SEEDS[0]}", to_the_goal, task, variant, SEEDS[0], tried_cap)
        tried_cap = min(tried_cap, kept()[key]["steps"] + SCORE_EPISODES * EPISODE_STEPS)  # a later config is no better
    best = best_poca(task)
    for seed in options.seeds:
        once(f"team-{best} {task} {seed}", to_the_goal, task, best, seed, cap)
    if task in SCENES:
        once(f"team-pace {task}", play, PLAIN, task, poca_config(task, best), 1, LARGE_PACE_STEPS, FRAME_MS)


def against_the_script(model: Path) -> dict:
    """Plays the scripted team. The player's log has each game's result."""
    log = RESULTS / "teams" / "scripted.log"
    (score,) = evaluate(model, "--episodes", 2 * GAMES, *SOCCER, "--scripted-opponents", "-logFile", log).values()
    results = [float(line.split()[2]) for line in log.read_text().splitlines() if line.startswith(f"{EPISODE} ")]
    return {"score": score, "wins": sum(each > 0 for each in results), "losses": sum(each < 0 for each in results)}


def self_play(variant: str, seed: int) -> dict:
    """`--auto` gets no `self_play` section. Each checkpoint is scored too, to show whether it falls back."""
    is_auto = variant == "auto"
    steps = SOCCER_STEPS * (1 if is_auto else TIMES_THE_STEPS)
    behavior = {} if is_auto else poca_config("soccer", variant) | {"self_play": SELF_PLAY}
    behavior |= {"max_steps": steps, "checkpoint_interval": steps // SOCCER_CHECKPOINTS}
    config = {"behaviors": {"Soccer": behavior}, "evaluation": {"automatic": False}}
    folder, run = train(f"soccer-{variant}", config, seed, *["--auto"] * is_auto, *SOCCER)
    files = sorted((checkpoint.step_of(file), file) for file in folder.glob("Soccer/Soccer-*.pt"))
    return run | against_the_script(folder) | {"checkpoints": {step: against_the_script(file) for step, file in files}}


def match(variant: str, seed: int) -> dict:
    players = [RESULTS / "teams" / f"soccer-{each}-{seed}" for each in ("auto", variant)]
    table = json.loads(rltrain("tournament", *players, "--games", GAMES, "--json", *SOCCER))
    ratings = {each["name"]: each["rating"] for each in table["ratings"]}
    return {"share of the points": 1 / (1 + 10 ** ((ratings[str(players[1])] - ratings[str(players[0])]) / 400))}


def soccer(options: argparse.Namespace) -> None:
    for seed in options.seeds if "auto" in options.sides else ():
        once(f"team-auto soccer {seed}", self_play, "auto", seed)
    if "poca" not in options.sides:
        return
    for variant in options.configs:
        once(f"team-{variant} soccer {SEEDS[0]}", self_play, variant, SEEDS[0])
    for seed in options.seeds:
        once(f"team-{best_poca('soccer')} soccer {seed}", self_play, best_poca("soccer"), seed)
        if f"team-auto soccer {seed}" in kept():
            once(f"team-match soccer {seed}", match, best_poca("soccer"), seed)


def groups() -> None:
    """Times an update as the groups grow, at a fixed batch size. `--auto` gives larger groups smaller batches."""
    spec = mock_spec(ActionSpec(0, (7,)), [(72,)])
    config = behavior_from_dict({"trainer_type": "nsac", "hyperparameters": {"max_updates_per_step": 1}}, "Agent")
    rng = np.random.default_rng(0)
    for members in (2, 5, 10, 20):
        trainer = registry.load("trainers", "nsac")(spec, config)
        actor = Actor(trainer.policy)
        for _ in range(40):
            steps = mock_steps(spec, 40, None, rng)
            steps.group = steps.agent // members + 1
            trainer.observe(steps, actor.act(trainer.policy, steps, False, True))
        trainer.pace(has_spare_time=True)
        hardware.compile_updates(trainer, TorchSettings())
        seconds = []
        for _ in range(80):  # the policy learns in every second update
            started = time.perf_counter()
            trainer.update()
            trainer.update()
            seconds.append((time.perf_counter() - started) / 2)
        print(f"{members} members: {1000 * statistics.median(seconds[40:]):.1f} ms an update", flush=True)


def report() -> None:
    ratios: dict[str, list[float]] = {"steps": [], "seconds": []}
    for task in (*PUBLIC, *SCENES):
        best = best_poca(task)
        ours, theirs = runs_of("team-auto", task), runs_of(f"team-{best}", task)
        if task in SCENES:
            theirs = [run | {"seconds": seconds_at(kept()[f"team-pace {task}"], run["steps"])} for run in theirs]
        for name, runs in (("--auto", ours), (f"POCA, {best}", theirs)):
            figures = ", ".join(f"{spread([run[each] for run in runs])} {each}" for each in ratios)
            print(f"{task}, {name}: {figures}; {sum(run['learned'] for run in runs)} of {len(runs)} learned")
        for each, found in ratios.items():
            found.append(statistics.median(run[each] for run in theirs) / statistics.median(run[each] for run in ours))
    for each, found in ratios.items():
        print(f"POCA takes {statistics.geometric_mean(found):.2g} times the {each}, and at least {min(found):.2g}")
    for key, run in kept().items():
        if key.startswith("team-") and " soccer " in key:
            print(key, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["cooperate", "soccer", "groups", "report"])
    parser.add_argument("tasks", nargs="*", default=[*PUBLIC, *SCENES])
    parser.add_argument("--sides", nargs="+", choices=["auto", "poca"], default=["auto", "poca"])
    parser.add_argument("--configs", nargs="+", choices=POCA, default=list(POCA), help="those to try on the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    if options.part == "cooperate":
        for task in options.tasks:
            cooperate(task, options)
    elif options.part == "soccer":
        soccer(options)
    elif options.part == "groups":
        with hardware.tuned_for_small_networks():
            groups()
    else:
        report()


if __name__ == "__main__":
    main()
