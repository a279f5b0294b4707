"""Stable-Baselines3 on one of the configs in this folder, logging under rltrain's tag: train.py CONFIG RUN SEED."""

import shutil
import statistics
import sys
from pathlib import Path

import torch
import yaml
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from torch.utils.tensorboard import SummaryWriter

config = yaml.safe_load(Path(sys.argv[1]).read_text())
run = Path(sys.argv[2])
seed = int(sys.argv[3])
((name, behavior),) = config["behaviors"].items()
settings = behavior["hyperparameters"]
copies = config["env_settings"].get("num_envs", 1)
torch.set_num_threads(1)  # its best for networks of this size
env = make_vec_env(config["env_settings"]["env_path"].removeprefix("gym:"), copies, seed)
shared = {
    "batch_size": settings["batch_size"],
    "learning_rate": settings.get("learning_rate", 3e-4),
    "policy_kwargs": {"net_arch": [behavior["network_settings"]["hidden_units"]] * 2},
    "seed": seed,
}
if behavior["trainer_type"] == "ppo":
    model = PPO(
        "MlpPolicy", env, n_steps=(settings["buffer_size"] + 1) // copies, n_epochs=settings["num_epoch"], **shared
    )
else:
    model = SAC("MlpPolicy", env, learning_starts=settings["buffer_init_steps"], **shared)

shutil.rmtree(run, ignore_errors=True)
writer = SummaryWriter(run / name)
returns = []


def on_step(variables: dict, _: dict) -> bool:
    returns.extend(info["episode"]["r"] for info in variables["infos"] if "episode" in info)
    if model.num_timesteps % behavior["summary_freq"] == 0 and returns:
        writer.add_scalar("Environment/Cumulative Reward", statistics.fmean(returns), model.num_timesteps)
        returns.clear()
    return True


model.learn(behavior["max_steps"], on_step)
model.save(run / name / "model")
writer.close()
