"""What to tell a user whose key or name is unknown where it stands, but means something elsewhere."""

from collections.abc import Collection
from typing import Any

import attrs

from rltrain import registry
from rltrain.config.settings import BehaviorConfig, Config, Hyperparameters, MemorySettings, NetworkSettings
from rltrain.errors import did_you_mean

UNDER_HYPERPARAMETERS = "It belongs under 'hyperparameters'."
HOME_OF_KEY = {
    **dict.fromkeys(attrs.fields_dict(BehaviorConfig), "It belongs directly under the behavior's name."),
    **dict.fromkeys(attrs.fields_dict(Hyperparameters), UNDER_HYPERPARAMETERS),
    **dict.fromkeys(attrs.fields_dict(NetworkSettings), "It belongs under 'network_settings'."),
    **dict.fromkeys(attrs.fields_dict(MemorySettings), "It belongs under 'network_settings.memory'."),
    **dict.fromkeys(("curriculum", "parameter_randomization"), "Lessons and samplers go in 'environment_parameters'."),
    "use_recurrent": "Memory is turned on by a 'memory' section under 'network_settings'.",
    "encoding_size": "Did you mean 'hidden_units'?",
    "gamma": "It belongs under a reward signal, such as 'reward_signals.extrinsic'.",
}
# Methods that are here, but not as a trainer_type of that name.
RECIPES = {
    "td3": "Use ddpg, with the hyperparameters twin_critics: true, policy_delay: 2 and target_noise: 0.2.",
    "ma-poca": "Use poca.",
    "vpg": "Use reinforce.",
    **dict.fromkeys(("offline_bc", "online_bc", "imitation"), "Use bc, with a demo_path under 'hyperparameters'."),
    **dict.fromkeys(("self_play", "ghost"), "Use any trainer, with a 'self_play' section beside it."),
}


def for_unknown_key(key: str, value: Any, cls: type) -> str:
    is_a_behavior = isinstance(value, dict) and not attrs.fields_dict(BehaviorConfig).keys().isdisjoint(value)
    if key not in HOME_OF_KEY and is_a_behavior and cls in (Config, BehaviorConfig):
        return "If it is a behavior's name, it belongs directly under 'behaviors'."
    return HOME_OF_KEY.get(key) or did_you_mean(key, attrs.fields_dict(cls))


def trainers_with(key: str, section: Collection[str]) -> list[str]:
    """The built-in ones that have this hyperparameter. Those that have all of its section are the likelier."""
    keys = {name: attrs.fields_dict(registry.load("trainers", name).Settings) for name in registry.own("trainers")}
    owners = [name for name in keys if key in keys[name]]
    return [name for name in owners if all(other in keys[name] for other in section)] or owners
