"""The model card, with the tags by which the Hub and its Deep RL course find a model."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import yaml

from rltrain.envs.opening import split_prefix


def model_card(
    repo_id: str, config: Mapping[str, Any], last_steps: Mapping[str, int], is_unity: bool, withheld: list[str]
) -> str:
    """`config` is the published one, and `withheld` the keys that it lacks. `last_steps` is by behavior folder."""
    adapter, target = split_prefix((config.get("env_settings") or {}).get("env_path"))
    behaviors = [unquote(folder) for folder in last_steps]
    tags = [*behaviors, "deep-reinforcement-learning", "reinforcement-learning"]
    if is_unity:
        tags += [f"ML-Agents-{behavior}" for behavior in behaviors]
    header = {"library_name": "ml-agents" if is_unity else "rltrain", "tags": tags}

    rows = []
    for behavior, (folder, step) in zip(behaviors, last_steps.items(), strict=True):
        settings = (config.get("behaviors") or {}).get(behavior) or config.get("default_settings") or {}
        rows.append(f"| {behavior} | {settings.get('trainer_type', 'ppo')} | {step:,} | `{folder}.onnx` |")
    name = repo_id.rpartition("/")[2]
    needs_env = " --env YOUR_BUILD" if is_unity else "" if target else " --env YOUR_ENV"
    where = "a Unity ML-Agents scene" if is_unity else f"`{adapter}:{target}`" if target else "a Python environment"
    lines = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---\n",
        f"# {name}\n",
        f"Agents for {where}. `configuration.yaml` has the settings, and the event files have the curves.\n",
        *[f"These settings are not published: {', '.join(f'`{key}`' for key in withheld)}.\n"] * bool(withheld),
        "| Behavior | Trainer | Steps | Model |\n|---|---|---|---|",
        *rows,
        "\nTo score them with rltrain, and to train on from them:\n",
        "```sh",
        f"rltrain pull {repo_id}",
        f"rltrain eval results/{name}{needs_env}",
        f"rltrain results/{name}/configuration.yaml --run-id more --initialize-from results/{name}{needs_env}",
        "```\n",
    ]
    return "\n".join(lines)
