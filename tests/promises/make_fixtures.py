"""Made tests/fixtures/runs-0.1.0, and the recorded files of tests/fixtures/interface-0.1.0.

Run it only with the code of commit 0e91379 installed. With any later code, the fixtures would prove nothing.
"""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import attrs
import numpy as np
import torch

import interface
import rltrain
import stored_runs
from rltrain_mocks import MockEnv, mock_spec, mock_steps
from stored_runs import BEHAVIOR, REPLAY, RUNS

RELEASE = "0e91379"
TICKS = 3
AGENTS = 4

GRID = rltrain.ObservationSpec((1, 20, 20), "GridSensor-OneHot", "uint8")
SMALL = {"hidden_units": 8, "num_layers": 1}
ON_POLICY = {"batch_size": 16, "buffer_size": 32}
OFF_POLICY = {"batch_size": 16, "buffer_size": 256, "buffer_init_steps": 16, "steps_per_update": 8}
SAVED_REPLAY = {"save_replay_buffer": True}
DEMO = {"demo_path": "expert.demo"}
LESSONS = [
    {"value": 1, "completion_criteria": {"behavior": BEHAVIOR, "measure": "progress", "threshold": 0.1}},
    {"value": 2, "completion_criteria": {"behavior": BEHAVIOR, "threshold": 1000}},
    {"value": 3},
]


class GridEnv(MockEnv):
    """A grid with one tag, as the release decoded Unity's PNG of it: 85 where the tag is."""

    def reset(self):
        return self._as_grid(super().reset())

    def step(self, actions):
        return self._as_grid(super().step(actions))

    def _as_grid(self, tick):
        for steps in tick.steps.values():
            steps.observations[0] = as_grid(steps.observations[0])
        return tick


def as_grid(noise):
    return (noise > 127).astype(np.uint8) * 85


def behavior(trainer, hyperparameters, network=None, **others):
    return {
        "trainer_type": trainer,
        "hyperparameters": {"learning_rate": 0.003} | hyperparameters,
        "network_settings": SMALL | {"normalize": True} | (network or {}),
        "max_steps": 120,
        "time_horizon": 8,
        **others,
    }


def signals(**settings):
    return {"extrinsic": {}} | {name: {"network_settings": SMALL} | each for name, each in settings.items()}


def memory(cell):
    return {"memory": {"sequence_length": 4, "memory_size": 8, "cell": cell}}


HYBRID = mock_spec("hybrid")
CONTINUOUS = mock_spec("continuous")
CASES = {
    "ppo": (HYBRID, behavior("ppo", ON_POLICY | {"learning_rate_schedule": "adaptive", "objective": "kl_penalty"})),
    "a2c": (HYBRID, behavior("a2c", ON_POLICY | {"action_std": "network"})),
    "a2s": (HYBRID, behavior("a2s", ON_POLICY | {"restore_episodes": 2})),
    "a3c": (HYBRID, behavior("a3c", {"batch_size": 16}, {"normalize": False})),
    "reinforce": (HYBRID, behavior("reinforce", {"batch_size": 16})),
    "bc": (HYBRID, behavior("bc", DEMO | {"batch_size": 16})),
    "poca": (HYBRID, behavior("poca", ON_POLICY)),
    "ddpg": (CONTINUOUS, behavior("ddpg", OFF_POLICY | {"twin_critics": True, "policy_delay": 2})),
    "d4pg": (CONTINUOUS, behavior("d4pg", OFF_POLICY | {"num_atoms": 11})),
    "sac-goal": (mock_spec("hybrid", ["vector", "goal"]), behavior("sac", OFF_POLICY)),
    "sac-replay": (  # its ring has wrapped around
        mock_spec("discrete"),
        behavior("sac", OFF_POLICY | SAVED_REPLAY | {"prioritized_replay": True, "buffer_size": 100}),
    ),
    "sac-lstm-rnd": (
        HYBRID,
        behavior("sac", OFF_POLICY | SAVED_REPLAY, memory("lstm"), reward_signals=signals(rnd={"normalize": True})),
    ),
    "sac-grid": (
        attrs.evolve(mock_spec("hybrid", [GRID]), unity_version="3.0.0"),
        behavior("sac", OFF_POLICY | SAVED_REPLAY | {"buffer_size": 48}, {"vis_encode_type": "fully_connected"}),
    ),
    "ppo-imitation": (
        HYBRID,
        behavior(
            "ppo",
            ON_POLICY,
            reward_signals=signals(curiosity={}, gail=DEMO | {"use_actions": True, "use_vail": True}),
            behavioral_cloning=DEMO,
        ),
    ),
    "ppo-lstm": (HYBRID, behavior("ppo", ON_POLICY, memory("lstm"))),
    "ppo-gru": (HYBRID, behavior("ppo", ON_POLICY, memory("gru"))),
    "ppo-camera": (mock_spec("hybrid", ["image", "vector"]), behavior("ppo", ON_POLICY)),
    "ppo-entities-shared": (
        mock_spec("hybrid", ["vector", "entities"]),
        behavior("ppo", ON_POLICY | {"shared_critic": True}),
    ),
    "ppo-self-play-lessons": (
        HYBRID,
        behavior(
            "ppo",
            ON_POLICY,
            self_play={"save_steps": 30, "team_change": 70, "swap_steps": 20, "window": 3},
            score_episodes=4,
        ),
    ),
    "plugins": (
        mock_spec("discrete", [rltrain.ObservationSpec((3, 8, 8), "camera", "uint8"), "vector"]),
        behavior(
            "frozen_dqn",
            OFF_POLICY,
            {"vis_encode_type": "frozen_pooled"},
            reward_signals=signals(frozen_count={"bits": 4}),
        ),
    ),
}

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
    config = {
        "behaviors": {BEHAVIOR: settings},
        "env_settings": {"seed": 1},
        "stats_writers": [],
        "environment_parameters": {"level": {"curriculum": LESSONS}} if "lessons" in name else {},
    }
    kind = GridEnv if GRID in spec.observations else MockEnv
    env = functools.partial(kind, {BEHAVIOR: spec}, teams=1 + ("self_play" in settings), grouped=name == "poca")
    with stored_runs.trainers_built() as built:
        return rltrain.train(config, env, run_id=name), built[-1]


def store(name):
    run, trainer = train(name)
    (RUNS / name / BEHAVIOR).mkdir(parents=True)
    for file in ("configuration.yaml", *(f"{BEHAVIOR}/{each}" for each in ("checkpoint.pt", "best.pt", REPLAY))):
        if (run / file).exists():
            shutil.copy(run / file, RUNS / name / file)
    recording = inputs_for(trainer.spec)
    np.savez_compressed(RUNS / name / "recording.npz", **recording, **stored_runs.answers(run, recording))
    write_json(RUNS / name / "optimizers.json", parameters_by_optimizer(trainer))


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
    for name, part in trainer.parts().items():
        if isinstance(part, torch.nn.Module):
            names = {each: f"{name}.{key}" for key, each in part.named_parameters()} | names
        elif isinstance(part, torch.Tensor):
            names.setdefault(part, name)
    optimizers = {name: part for name, part in trainer.parts().items() if isinstance(part, rltrain.Adam)}
    return {name: [names[each] for each in optimizer.parameters] for name, optimizer in optimizers.items()}


def store_demo():
    """As `rltrain record` does, which cannot be given a factory."""
    from rltrain.run.recording import record_episodes
    from rltrain.run.trained import TrainedRun

    from rltrain.experience import demo_file

    run = TrainedRun(Path("results/ppo"))
    with run.playing(run.config(), lambda: MockEnv({BEHAVIOR: HYBRID}), deterministic=False) as playing:
        Path("expert.demo").write_bytes(demo_file.to_bytes(record_episodes(*playing, BEHAVIOR, episodes=8)))
    shutil.copy("expert.demo", RUNS)


def store_interface():
    paths = [f"{module}.{name}" for module in interface.MODULES for name in interface.lookup(module).__all__]
    paths += [f"rltrain.{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split()]
    write_json(interface.INTERFACE / "names.json", {path: interface.describe(interface.lookup(path)) for path in paths})
    commands = ("", "check", "eval", "export", "record", "plot", "inspect", "plugins")
    write_json(interface.INTERFACE / "flags.json", {command: interface.flags_of(command) for command in commands})
    write_json(interface.INTERFACE / "flag_effects.json", flag_effects())
    defaults = interface.output_of("check", interface.INTERFACE / "sections.yaml")
    (interface.INTERFACE / "defaults.yaml").write_text(defaults)


def flag_effects():
    """For each flag, with a value if it takes one, the settings that it changes."""
    config = interface.INTERFACE / "plain.yaml"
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
    installed = Path(rltrain.__file__).parent
    if not subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=installed, text=True).startswith(RELEASE):
        sys.exit(f"The installed rltrain is not commit {RELEASE}.")
    sys.path.append(str(stored_runs.PLUGINS))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_interface()
        for name in CASES:
            store(name)
            if name == "ppo":
                store_demo()


if __name__ == "__main__":
    main()
