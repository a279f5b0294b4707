"""The steps that ML-Agents 1.1.0 needs on the yardstick's games. They are stored, so that each run happens once."""

import json
import statistics
from pathlib import Path

from harness import SEEDS
from speed import WITH_THREADS
from yardstick import play

STORED = Path(__file__).with_name("peers.json")
NORMALIZED = {"normalize": True}
PPO_CONFIGS = {
    "ppo-quick": {
        "hyperparameters": {"batch_size": 64, "buffer_size": 1024, "learning_rate": 1e-3},
        "network_settings": NORMALIZED,
    },
    "ppo-usual": {"hyperparameters": {"batch_size": 128, "buffer_size": 2048}, "network_settings": NORMALIZED},
    "ppo-wide": {
        "hyperparameters": {"batch_size": 256, "buffer_size": 4096, "learning_rate": 1e-3},
        "network_settings": NORMALIZED | {"hidden_units": 256},
    },
}
CONFIGS = PPO_CONFIGS | {
    "sac": {
        "trainer_type": "sac",
        "hyperparameters": {"buffer_init_steps": 1000, "steps_per_update": 10, "init_entcoef": 0.1},
        "network_settings": NORMALIZED,
    },
    "default": {},
}
MEMORY = {"memory": {"sequence_length": 16, "memory_size": 64}}


def task(game: str) -> dict:
    """What every trainer is told of a game: only whether it needs memory."""
    return {"network_settings": MEMORY if game == "remember" else {}}


def behavior(game: str, config: str) -> dict:
    network = CONFIGS[config].get("network_settings", {}) | task(game)["network_settings"]
    return {"trainer_type": "ppo", "max_steps": 1_000_000} | CONFIGS[config] | {"network_settings": network}


def program(mlagents_learn: Path) -> list:
    return [mlagents_learn.with_name("python"), "-c", WITH_THREADS, 1]


def stored() -> dict[str, dict]:
    """Runs by "game config seed"."""
    return json.loads(STORED.read_text()) if STORED.exists() else {}


def median(game: str, config: str) -> tuple[int, bool]:
    """The median steps, and whether that is exact. If not, the true median is more."""
    runs = [stored().get(f"{game} {config} {seed}", {"steps": 0, "learned": False}) for seed in SEEDS]
    least = statistics.median(run["steps"] for run in runs)
    most = statistics.median(run["steps"] if run["learned"] else float("inf") for run in runs)
    return least, least == most


def settle(mlagents_learn: Path, game: str, config: str, cap: int) -> None:
    """Runs seeds until the median is known, or known to be above `cap`."""
    for seed in SEEDS:
        steps, is_exact = median(game, config)
        if is_exact or steps >= cap:
            return
        key = f"{game} {config} {seed}"
        others = [stored().get(f"{game} {config} {other}") for other in SEEDS if other != seed]
        if all(run and run["learned"] for run in others):  # past both, it cannot move the median
            cap = min(cap, max(run["steps"] for run in others))
        if (known := stored().get(key)) and (known["learned"] or known["steps"] >= cap):
            continue
        run = play(program(mlagents_learn), game, behavior(game, config), seed, cap)
        print(key, {name: value for name, value in run.items() if name != "curve"}, flush=True)
        runs = stored() | {key: {name: run[name] for name in ("learned", "steps", "curve")}}
        STORED.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(runs[key])}' for key in sorted(runs)) + "\n}\n")


def settle_ppo(mlagents_learn: Path, game: str, cap: int) -> None:
    """A config is stopped once it can no longer be the best."""
    for config in PPO_CONFIGS:
        known = [steps for steps, is_exact in (median(game, each) for each in PPO_CONFIGS) if is_exact]
        settle(mlagents_learn, game, config, min([cap, *known]))


def best_ppo(game: str) -> tuple[str, int, bool]:
    """The config with the fewest steps, those, and whether they are exact."""
    config = min(PPO_CONFIGS, key=lambda each: median(game, each)[0])
    return config, *median(game, config)
