"""Finds and describes the differences between two configs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rltrain.config import reader, scalars
from rltrain.config.loading import to_yaml
from rltrain.config.settings import Config
from rltrain.errors import UserError

Change = tuple[tuple[str, ...], Any, Any]  # a key's path, what it was, and what it is now
GAME_SETTINGS = {("env_settings", key) for key in ("env_args", "env_kwargs", "wrappers")}
GAME_SECTIONS = ("environment_parameters", "fixed_models")


def between(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """Yield each setting that differs between two configs, given as plain data.

    A key that only `new` has is ignored, because a later release of rltrain has added that setting. The exceptions are
    names that the user chooses: a new reward signal, or a key under `env_kwargs` or `fixed_models`.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old or {"env_kwargs", "fixed_models"} & {*path} or (path and isinstance(new[key], dict)):
                yield from between(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield path, old, new


def since(file: Path, config: Config) -> list[Change]:
    """List the changes since a run saved `file`. Behaviors are left out, as their checkpoints hold their settings."""
    try:
        old = scalars.untyped(reader.read_file(file))
    except UserError:
        return []
    found = between(old, scalars.untyped(reader.read_text(to_yaml(config), "")))
    ignored = ("behaviors", "default_settings", "checkpoint_settings")
    return [change for change in found if change[0][0] not in ignored and change[0][-1] != "seed"]


def alter_the_game(changes: Iterable[Change]) -> bool:
    """Whether the changes affect the env, so that the rewards in a saved replay buffer may be outdated."""
    return any(path[:2] in GAME_SETTINGS or path[0] in GAME_SECTIONS for path, _, _ in changes)


def listed(changes: Iterable[Change]) -> str:
    def shown(value: Any) -> Any:
        return "set" if isinstance(value, dict) else "absent" if value is None else value

    return "".join(
        f"\n  {'.'.join(map(str, path))}: was {shown(old)}, is now {shown(new)}" for path, old, new in changes
    )
