"""Writes the fixtures of the installed version, as CONTRIBUTING.md describes. It replaces nothing.

`CASES` holds only what is new in that version. This file's history has those of the earlier ones.
"""

import contextlib
import functools
import importlib
import json
import re
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import attrs
import numpy as np
import torch

import interface
import rltrain
import stored_runs
from rltrain.algorithms.base.state import parts_of
from rltrain.cli.main import COMMANDS
from rltrain.dashboard import board, server
from rltrain_mocks import MockEnv, mock_spec, mock_steps
from stored_runs import BEHAVIOR, FIXTURES, REPLAY

RELEASE = metadata.version("rltrain")
RUNS = FIXTURES / f"runs-{RELEASE}"
INTERFACE = FIXTURES / f"interface-{RELEASE}"
SEARCH = FIXTURES / f"search-{RELEASE}"
TICKS = 3
AGENTS = 4

GRID = rltrain.ObservationSpec((1, 20, 20), "GridSensor-OneHot", "uint8")
SMALL = {"hidden_units": 8, "num_layers": 1}
ON_POLICY = {"batch_size": 16, "buffer_size": 32}
OFF_POLICY = {"batch_size": 16, "buffer_size": 256, "buffer_init_steps": 16, "steps_per_update": 8}
SAVED_REPLAY = {"save_replay_buffer": True}
NSAC = OFF_POLICY | {"critic_units": 8, "steps_per_update": 2}
LESSONS = [
    {"value": 1, "completion_criteria": {"behavior": BEHAVIOR, "measure": "progress", "threshold": 0.1}},
    {"value": 2, "completion_criteria": {"behavior": BEHAVIOR, "threshold": 1000}},
    {"value": 3},
]


class GridEnv(MockEnv):
    """A grid with one tag, as Unity's PNG of it is decoded: 255 where the tag is."""

    def reset(self):
        return self._as_grid(super().reset())

    def step(self, actions):
        return self._as_grid(super().step(actions))

    def _as_grid(self, tick):
        for steps in tick.steps.values():
            steps.observations[0] = as_grid(steps.observations[0])
        return tick


def as_grid(noise):
    return (noise > 127).astype(np.uint8) * 255


def behavior(trainer, hyperparameters, network=None, **others):
    return {
        "trainer_type": trainer,
        "hyperparameters": {"learning_rate": 0.003} | hyperparameters,
        "network_settings": SMALL | {"normalize": True} | (network or {}),
        "max_steps": 120,
        "time_horizon": 8,
        **others,
    }


def memory(cell):
    return {"memory": {"sequence_length": 4, "memory_size": 8, "cell": cell}}


HYBRID = mock_spec("hybrid")
ONE_TAG = attrs.evolve(mock_spec("hybrid", [GRID]), unity_version="3.0.0")
LAYERS = {"layer_sizes": [8, 6], "activation": "tanh", "critic": {"layer_sizes": [5, 7, 4], "activation": "elu"}}
SENSORS = {
    "goal": {"kind": "vector"},
    "vector": {"kind": "goal"},
    "obs_2": {"kind": "ignore"},
    "obs_3": {"kind": "image", "shape": [3, 4, 2], "encoder": "fully_connected"},
    "obs_4": {"kind": "vector"},
}
CASES = {
    "auto-demos": (  # its ring has wrapped around
        HYBRID,
        {
            "trainer_type": "auto",
            "max_steps": 120,
            "hyperparameters": {
                "demo_path": "expert.demo",
                "pinned": {"hyperparameters": NSAC | SAVED_REPLAY | {"buffer_size": 100}, "network_settings": SMALL},
            },
        },
    ),
    "nsac-grid-lstm": (  # the grid goes through a camera's encoder
        attrs.evolve(ONE_TAG, observations=(GRID, *HYBRID.observations)),
        behavior("nsac", NSAC | SAVED_REPLAY | {"buffer_size": 48}, memory("lstm")),
    ),
    "nsac-layers": (mock_spec("discrete"), behavior("nsac", NSAC, LAYERS)),
    "nsac-averaged": (HYBRID, behavior("nsac", NSAC, max_steps=800)),  # long enough for the average to lag
    "ppo-ladder": (
        HYBRID,
        behavior(
            "ppo",
            ON_POLICY,
            memory("gru"),
            self_play={"save_steps": 30, "team_change": 70, "swap_steps": 20, "window": 3},
            score_episodes=4,
        ),
    ),
    "nsac-handover": (HYBRID, behavior("nsac", NSAC, init_path=f"results/ppo-ladder/{BEHAVIOR}/checkpoint.pt")),
    "ppo-sensors-layers": (
        mock_spec("hybrid", ["goal", "vector", (3,), (24,), (2, 3)]),
        behavior("ppo", ON_POLICY, LAYERS | {"sensors": SENSORS}),
    ),
    "sac-layers": (HYBRID, behavior("sac", OFF_POLICY, LAYERS)),
    "plugin-collections": (HYBRID, behavior("frozen_keeper", ON_POLICY)),
    "gym-measure": (
        None,
        behavior(
            "ppo",
            ON_POLICY,
            {"sensors": {"grid": {"kind": "vector"}, "goal": {"kind": "vector"}}},
            score_by="drift",
            lower_is_better=True,
            score_episodes=4,
            summary_freq=40,
        ),
    ),
}
MAZE = {"env_path": "gym:frozen_maze:Maze", "wrappers": [{"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 5}}]}

# The hooks and attributes of docs/plugins.md, and what its examples use.
MEMBERS = {
    "Trainer": """Settings action_kinds asynchronous needs_env make_policy build loss learn is_ready update on_episodes
        scheduled scheduled_learning_rate progress parameters observe""",
    "OnPolicyTrainer": """Settings Buffer learns_from make_policy make_critic values_and_baselines after_epochs
        run_critic estimate_targets""",
    "OffPolicyTrainer": "Settings target_of",
    "Batch": """mean observations mask action env_action reward terminated next log_prob advantage returns rewards
        discount bootstrap""",
    "Adam": "minimize",
    "Policy": "distribution explore forward exploration_size to_env_scale to_model_scale",
    "ActionDistribution": "sample mode log_prob entropy",
    "Deterministic": "mode",
    "Body": "forward",
    "RewardSignal": "Settings build reward update make_body",
    "StatsWriter": "write close",
    "Env": "reset step set_parameters render close restartable takes_config_name",
    "Steps": "join endings",
    "Status": "DECIDING TERMINATED TRUNCATED",
    "ActionSpec": "kind flat_size branch_slices",
    "ObservationSpec": "kind",
    "Callback": "on_episode on_summary on_checkpoint on_best",
    "ValueNetwork": "forward",
    "QNetwork": "forward",
    "GroupCritic": "forward",
}
# Fields that the manual leaves out. Each comes after all public ones.
INTERNAL = {
    "rltrain.BehaviorSpec": {"spaces"},
    "rltrain.ObservationSpec": {"scale", "declared_shape"},
    "rltrain.Steps": {"measures"},
    "rltrain.Tick": {"is_waiting"},
}
FLAG_VALUES = {
    "--checkpoint": "best",
    "--bind-address": "127.0.0.1",
    "--torch-device": "cpu",
    "--compile": "false",
    "--ray": "local",
    "--set": "behaviors.Agent.max_steps=7",
}


def train(name):
    spec, settings = CASES[name]
    is_auto = settings["trainer_type"] == "auto"  # as `--auto` with no config, which knows no behavior's name
    config = {
        **({"default_settings": settings} if is_auto else {"behaviors": {BEHAVIOR: settings}}),
        "env_settings": {"seed": 1} | ({} if spec else MAZE),
        "stats_writers": [],
        "environment_parameters": {"level": {"curriculum": LESSONS}} if "self_play" in settings else {},
    }
    kind = GridEnv if spec and GRID in spec.observations else MockEnv
    env = spec and functools.partial(kind, {BEHAVIOR: spec}, teams=1 + ("self_play" in settings))
    with stored_runs.trainers_built() as built:
        return rltrain.train(config, env, run_id=name), built[-1]


def carry_over_grid(name):
    """A run of format 1 that has been saved anew. Its networks go on seeing a third of a tag's value."""
    run = stored_runs.copy_of("sac-grid").rename(Path("results", name))
    env = functools.partial(GridEnv, {BEHAVIOR: ONE_TAG})
    longer = {f"behaviors.{BEHAVIOR}.max_steps": 160}
    with stored_runs.trainers_built() as built:
        rltrain.train(run / "configuration.yaml", env, run_id=name, resume=True, overrides=longer)
    return run, built[-1]


def store(name, run, trainer):
    (RUNS / name / BEHAVIOR).mkdir(parents=True)
    for file in ("configuration.yaml", *(f"{BEHAVIOR}/{each}" for each in ("checkpoint.pt", REPLAY))):
        if (run / file).exists():
            shutil.copy(run / file, RUNS / name / file)
    recording = inputs_for(trainer.spec)
    np.savez_compressed(RUNS / name / "recording.npz", **recording, **stored_runs.answers(run, recording))
    write_json(RUNS / name / "optimizers.json", parameters_by_optimizer(trainer))


def store_models(name):
    """Of a run on `MAZE`: its best checkpoint, both kinds of ONNX file, and what `predict` gives."""
    run = Path("results", name)
    interface.output_of("export", run, "--env-values")
    for file in (f"{BEHAVIOR}/best.pt", f"{BEHAVIOR}.onnx", f"{BEHAVIOR}.env.onnx"):
        shutil.copy(run / file, RUNS / name / file)
    env = importlib.import_module("frozen_maze").Maze()
    rows = [env.reset(seed=seed)[0] for seed in range(AGENTS)]
    observations = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    action, _ = rltrain.load(run).predict(observations, deterministic=True)
    np.savez_compressed(RUNS / name / "predictions.npz", **observations, action=action)


def store_search():
    shutil.copy(SEARCH / "search.yaml", ".")
    with mock.patch("socket.gethostname", return_value="elsewhere"):  # the ledger names who ran each trial
        result = json.loads(interface.output_of("tune", "search.yaml", "--json"))
    folder = Path(result.pop("config")).parent
    (SEARCH / folder).mkdir(parents=True)
    shutil.copy(folder / "study.db", SEARCH / folder)
    write_json(SEARCH / "result.json", result)


def inputs_for(spec):
    rng = np.random.default_rng(0)
    ticks = [mock_steps(spec, AGENTS, rng=rng) for _ in range(TICKS)]
    recording = {"mask": np.stack([steps.mask for steps in ticks])}
    for index, sensor in enumerate(spec.observations):
        values = np.stack([steps.observations[index] for steps in ticks])
        recording[f"obs_{index}"] = as_grid(values) if sensor == GRID else values
    return recording


def parameters_by_optimizer(trainer):
    """A checkpoint lists Adam's moments without names, so their order is part of the format."""
    names = {}
    for name, part in parts_of(trainer).items():
        if isinstance(part, torch.nn.Module):
            names = {each: f"{name}.{key}" for key, each in part.named_parameters()} | names
        elif isinstance(part, torch.Tensor):
            names.setdefault(part, name)
    optimizers = {name: part for name, part in parts_of(trainer).items() if isinstance(part, rltrain.Adam)}
    return {name: [names[each] for each in optimizer.parameters] for name, optimizer in optimizers.items()}


def store_interface():
    paths = [f"{module}.{name}" for module in interface.MODULES for name in interface.lookup(module).__all__]
    paths += [f"rltrain.{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split()]
    names = {path: interface.describe(interface.lookup(path)) for path in paths}
    for path, internal in INTERNAL.items():
        names[path] = [each for each in names[path] if each["name"] not in internal]
    write_json(INTERFACE / "names.json", names)
    write_json(INTERFACE / "flags.json", {command: interface.flags_of(command) for command in ("", *COMMANDS)})
    write_json(INTERFACE / "flag_effects.json", flag_effects())
    write_json(INTERFACE / "routes.json", routes())
    (INTERFACE / "defaults.yaml").write_text(interface.output_of("check", INTERFACE / "sections.yaml"))


def routes():
    """The method of each of the dashboard's routes, with 0 for a number."""
    rules = server._app(None, "").url_map.iter_rules()
    pages = [re.sub("<.*>", "0", each.rule) for each in rules if "GET" in each.methods and each.endpoint != "static"]
    return dict.fromkeys(pages, "GET") | {f"/api/{command}": "POST" for command in board.COMMANDS}


def flag_effects():
    """For each flag, with a value if it takes one, the settings that it changes."""
    config = INTERFACE / "plain.yaml"
    before = interface.checked(config)
    usage = interface.output_of("check", "--help")
    effects = {}
    for flag in sorted(set(interface.flags_of("check")) - {"--help", "--version"}):
        is_switch = f"[{flag}]" in usage
        words = [flag] if is_switch else [flag, FLAG_VALUES.get(flag, "7")]
        after = interface.checked(config, *words)
        effects[" ".join(words)] = {key: value for key, value in after.items() if before.get(key, ...) != value}
    return effects


def write_json(path, data):
    entries = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in data.items())
    path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def main():
    if RUNS.exists() or (INTERFACE / "names.json").exists() or (SEARCH / "result.json").exists():
        sys.exit(f"{RELEASE} has its fixtures. Raise the version in pyproject.toml, and install it.")
    sys.path += map(str, stored_runs.PLUGINS)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copy(stored_runs.DEMO, ".")
        store_interface()
        for name in CASES:
            store(name, *train(name))
        store("sac-grid-saved-anew", *carry_over_grid("sac-grid-saved-anew"))
        store_models("gym-measure")
        store_search()


if __name__ == "__main__":
    main()
