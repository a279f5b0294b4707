"""What differs between two sets of settings."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rltrain.config import reader, scalars
from rltrain.config.loading import to_yaml
from rltrain.config.settings import Config
from rltrain.errors import UserError

Change = tuple[tuple[str, ...], Any, Any]  # a key's path, what it was, and what it is now
GAME_SETTINGS = {("env_settings", key) for key in ("env_args", "env_kwargs", "wrappers")}


def between(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """A section or plain key that `old` lacks is one that a later release has added, and is no change.

    The keys in `env_kwargs` are the user's own, so each of them counts.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old or "env_kwargs" in path or (path and isinstance(new[key], dict)):
                yield from between(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield path, old, new


def since(file: Path, config: Config) -> list[Change]:
    """Since a run saved `file`, outside the behaviors' own settings, which their checkpoints hold."""
    try:
        old = scalars.untyped(reader.read_file(file))
    except UserError:
        return []
    found = between(old, scalars.untyped(reader.read_text(to_yaml(config), "")))
    ignored = ("behaviors", "default_settings", "checkpoint_settings")
    return [change for change in found if change[0][0] not in ignored and change[0][-1] != "seed"]


def alter_the_game(changes: Iterable[Change]) -> bool:
    """Whether the rewards in a saved replay may be out of date."""
    return any(path[:2] in GAME_SETTINGS for path, _, _ in changes)


def listed(changes: Iterable[Change]) -> str:
    def shown(value: Any) -> Any:
        return "set" if isinstance(value, dict) else "absent" if value is None else value

    return "".join(
        f"\n  {'.'.join(map(str, path))}: was {shown(old)}, is now {shown(new)}" for path, old, new in changes
    )
