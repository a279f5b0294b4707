"""Placeholder settings for `trainer_type: auto`, used until the first observations decide the real trainer."""

from collections.abc import Collection
from typing import Any, ClassVar

import attrs

from rltrain.config.fields import FilePath
from rltrain.config.reader import Text, Tree, merged

AUTO = "auto"
FLAG = "--auto"
CHOSEN = ("hyperparameters", "network_settings", "time_horizon", "reward_signals")  # the sections that --auto sets
# Defaults under --auto. ML-Agents' own summary and checkpoint intervals suit runs with a hundred times as many steps.
_DEFAULTS = {"summary_freq": "2000", "checkpoint_interval": "50000", "detect_self_play": "true"}


@attrs.frozen
class AutoSettings:
    """The `hyperparameters:` section of a behavior whose trainer is not chosen yet."""

    batch_size: ClassVar[float] = float("inf")  # infinite, so that the check `sequence_length <= batch_size` passes

    demo_path: FilePath | None = None
    pinned: dict[str, Any] = attrs.Factory(dict)  # the user's settings, which override the automatic ones


def is_auto(behavior: Any) -> bool:
    return isinstance(behavior, dict) and str(behavior.get("trainer_type")).strip().lower() == AUTO


def as_task(behavior: Tree, override_sources: Collection[str]) -> Tree:
    """Prepare a behavior's section for `--auto`.

    The file's hyperparameters are dropped. Values that came from `override_sources`, such as `--set`, are kept under
    `pinned`, where they override the automatic choices.
    """
    given = behavior.get("hyperparameters")
    own_keys = attrs.fields_dict(AutoSettings)
    kept = {key: value for key, value in given.items() if key in own_keys} if isinstance(given, dict) else {}
    pinned = _from(override_sources, {key: value for key, value in behavior.items() if key in CHOSEN})
    pinned.get("hyperparameters", {}).pop("pinned", None)
    task = {key: value for key, value in behavior.items() if key != "threaded" or key.source in override_sources}
    defaults = {Text(key): Text(value) for key, value in _DEFAULTS.items() if key not in task}
    if task.get("max_steps") is None and not _has_stop_rule(task) and _learns_from_the_games_reward(task):
        task.pop("max_steps", None)
        defaults[Text("max_steps")] = Text(AUTO)
    return defaults | task | {Text("hyperparameters"): merged(kept, {Text("pinned"): pinned})}


def _has_stop_rule(behavior: Tree) -> bool:
    rules = behavior.get("stop")
    return isinstance(rules, dict) and any(each is not None for each in rules.values())


def _learns_from_the_games_reward(behavior: Tree) -> bool:
    """Whether `extrinsic` is among the reward signals. If not, as in pure imitation, the game may give no reward."""
    signals = behavior.get("reward_signals")
    if not isinstance(signals, dict):
        return True
    return any(name.lower() == "extrinsic" and str(item).lower() != "false" for name, item in signals.items())


def _from(sources: Collection[str], tree: Tree) -> Tree:
    found: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            found |= {key: inner} if (inner := _from(sources, value)) else {}
        elif key.source in sources:
            found[key] = value
    return found
