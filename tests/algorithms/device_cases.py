"""A short run for each trainer that can use a GPU. Between them, they have every sensor and reward signal."""

from pathlib import Path

from helpers import write_config
from rltrain_mocks.suite import write_toy_demo

ON_POLICY = {"batch_size": 32, "buffer_size": 32, "num_epoch": 1}
OFF_POLICY = {"buffer_init_steps": 32, "steps_per_update": 16, "n_step": 2}
DEMO = {"demo_path": "toy.demo"}
SIGNALS = {"extrinsic": {}, "curiosity": {}, "rnd": {}, "gail": DEMO | {"use_vail": True, "use_actions": True}}
CLONING = {"behavioral_cloning": DEMO | {"num_epoch": 1}}
MEMORY = {"memory": {"memory_size": 4, "sequence_length": 2}}

# A trainer, its kind of actions and of sensor, and what else its config has.
CASES = {
    "ppo": ("hybrid", "vector", {"hyperparameters": ON_POLICY, "reward_signals": SIGNALS} | CLONING),
    "poca": ("hybrid", "entities", {"hyperparameters": ON_POLICY, "network_settings": MEMORY}),
    "a2c": ("hybrid", "image", {"hyperparameters": {"learning_rate_schedule": "adaptive"}}),
    "reinforce": ("discrete", "goal", {}),
    "bc": ("hybrid", "vector", {"hyperparameters": DEMO}),
    "sac": ("hybrid", "vector", {"hyperparameters": OFF_POLICY | {"prioritized_replay": True}}),
    "nsac": ("hybrid", "vector", {"hyperparameters": OFF_POLICY | DEMO, "network_settings": MEMORY}),
    "ddpg": ("continuous", "vector", {"hyperparameters": OFF_POLICY}),
    "d4pg": ("continuous", "vector", {"hyperparameters": OFF_POLICY}),
    "a2s": ("hybrid", "vector", {"hyperparameters": ON_POLICY}),
}


def command_for(kind, max_steps):
    """Writes the case's config and demo."""
    actions, sensor, changes = CASES[kind]
    write_toy_demo(Path("toy.demo"), actions, episodes=8, sensor=sensor)
    network = {"normalize": True} | changes.get("network_settings", {})
    config = write_config(
        top={"env_settings": {"env_kwargs": {"sensor": sensor}}},
        trainer_type=kind,
        max_steps=max_steps,
        **changes | {"network_settings": network},
    )
    return [config] if kind == "bc" else [config, "--env", f"toy:{actions}"]
