"""Stops someone else's run from starting programs, importing code or writing outside its folder.

The user approves such settings with `rltrain trust`. Approvals are stored in the user's home folder, because the run's
author could forge anything in the run's folder. Each approved setting is an empty file named by its hash, in a folder
named by the hash of the run's path.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rltrain.config import reader, scalars
from rltrain.errors import UserError

log = logging.getLogger(__name__)

CONFIGURATION = "configuration.yaml"  # the file in which a run saves its config
ENV_PATH = "env_settings.env_path"
WITHHELD_ENV = "withheld:"  # the env_path of a run that was published without its env's settings
_PULLED = "pulled"
_ARGUMENTS = ("env_settings.env_args", "env_settings.env_kwargs")
# Matches an id in an env registry, such as gym:ALE/Pong-v5. A single word after unity: or pettingzoo: does not match,
# as it names a program or a module.
_REGISTERED_ID = re.compile(r"(?!unity:|pettingzoo:)\w{2,}:[\w-]*|(gym|pettingzoo):\w+/[\w-]+", re.I | re.A)


def is_registered_id(env_path: Any) -> bool:
    return isinstance(env_path, str) and bool(_REGISTERED_ID.fullmatch(env_path))


def are_standard_wrappers(wrappers: Any) -> bool:
    """Whether all wrappers are Gymnasium's own, and none has a text argument, which could be a path."""

    def is_standard(entry: Any) -> bool:
        named = entry if isinstance(entry, dict) else {str(entry): None}
        are_own = all(re.fullmatch(r"gymnasium\.wrappers\.(vector\.)?[A-Z]\w+", name) for name in named)
        return are_own and not any(_texts(named))

    return isinstance(wrappers, list) and all(map(is_standard, wrappers))


def _are_plain_words(arguments: Any) -> bool:
    """Whether the arguments hold no path, no code, and no single-dash flag such as Unity's -logFile."""
    return all(re.fullmatch(r"((--)?\w[\w-]*)?|-?\d*\.?\d+", text) for text in _texts(arguments))


def _never(_: Any) -> bool:
    return False


# Maps each setting that could run code or write files to a function that tells whether a value is harmless.
_IS_HARMLESS: dict[str, Callable[[Any], bool]] = {
    ENV_PATH: is_registered_id,
    "env_settings.env_args": _are_plain_words,
    "env_settings.env_kwargs": _are_plain_words,
    "env_settings.wrappers": are_standard_wrappers,
    "env_settings.import_paths": _never,
    "env_settings.side_channels": _never,
    "env_settings.bind_address": _never,
    "checkpoint_settings.results_dir": lambda folder: folder == "results",
    "checkpoint_settings.export_to": _never,
    "cluster_settings.ray": _never,
    "stats_writers": lambda writers: writers == ["tensorboard"],
}


def require_if_stored(config: str | Path | None, given: Iterable[str], playing: bool = False) -> None:
    """Check for unapproved risky settings, if `config` is a run's saved config. Other configs are the user's own."""
    file = Path(config or "")
    if file.name.lower() == CONFIGURATION and (file.with_name("run_logs").is_dir() or any(file.parent.glob("*/*.pt"))):
        require(file, given, playing)


def require(file: Path, given: Iterable[str], playing: bool = False) -> None:
    """Raise UserError if a run's config has risky settings that the user has not approved.

    `given` lists the dotted keys that the user has overridden. If `playing`, only `env_settings` is checked.
    """
    if settings := unapproved(file, given, playing):
        folder = file.parent
        raise UserError(
            f"{file} has settings that can run programs or write files, and there is no record that they are yours:"
            f'{listed(settings)}\nIf you trust them, run: rltrain trust "{folder}"\n'
            "Or replace them, with --env or --set KEY=null."
        )


def unapproved(file: Path, given: Iterable[str], playing: bool = False) -> dict[str, Any]:
    """Return the run's risky settings that the user has not approved yet, by dotted key."""
    folder = file.parent
    replaced = tuple(f"{key}." for key in given)
    section = "env_settings." if playing else ""
    stored = _settings_in(file)
    used = {key: stored[key] for key in stored if key.startswith(section) and not f"{key}.".startswith(replaced)}
    if used.get(ENV_PATH) == WITHHELD_ENV:
        raise UserError(
            f"{folder} was published without its environment's settings, which its README.md lists. "
            "Name the environment with --env, and give those with --set."
        )
    new = {key: value for key, value in used.items() if not _record(folder, (key, value)).exists()}
    # If the env is a program or a Python file, any argument is risky: even a plain word could be a command.
    is_code = ENV_PATH in used and not is_registered_id(used[ENV_PATH])
    return {key: value for key, value in new.items() if not _IS_HARMLESS[key](value) or (is_code and key in _ARGUMENTS)}


def agree(folder: Path) -> dict[str, Any]:
    """Record that the user agrees to the run's present settings, and return them."""
    settings = _settings_in(folder / CONFIGURATION)
    _touch(folder, settings.items())
    return settings


def mark_as_pulled(folder: Path) -> None:
    """Record that the run was downloaded, and forget what was approved for an earlier run in that folder."""
    shutil.rmtree(_records(folder), ignore_errors=True)
    _touch(folder, [_PULLED])


def was_pulled(folder: Path) -> bool:
    return _record(folder, _PULLED).exists()


def refuse_outward_links(folder: Path) -> None:
    """Raise UserError if an untrusted run has a symbolic link that would let training write elsewhere."""
    links = [] if _records(folder).exists() else [*folder.glob("*"), *folder.glob("*/*")]
    if link := next((each for each in links if not each.resolve().is_relative_to(folder.resolve())), None):
        raise UserError(
            f"{link} is a link to {link.resolve()}, which is outside the run. "
            f'Delete the link, or run: rltrain trust "{folder}"'
        )


def listed(settings: dict[str, Any]) -> str:
    return "".join(f"\n  {key}: {value!r}" for key, value in settings.items())


def _settings_in(file: Path) -> dict[str, Any]:
    """Return the risky settings that the file sets, by dotted key."""
    tree = scalars.untyped(reader.read_file(file, duplicates=[]))
    found = {}
    for key in _IS_HARMLESS:
        value = tree
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value not in (None, [], {}):
            found[key] = value
    return found


def _texts(value: Any) -> Iterator[str]:
    """Yield each string in `value`. The keys `$bytes` and `$path` count too, as their contents could be a path."""
    if isinstance(value, str):
        yield value
    if isinstance(value, dict):
        yield from value.keys() & {"$bytes", "$path"}
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(item)


def _touch(folder: Path, facts: Iterable[object]) -> None:
    try:
        _records(folder).mkdir(parents=True, exist_ok=True)
        for fact in facts:
            _record(folder, fact).touch()
    except OSError as error:
        log.warning("Cannot record that %s is trusted: %s. Set RLTRAIN_HOME to a writable folder.", folder, error)


def _record(folder: Path, fact: object) -> Path:
    return _records(folder) / _digest(fact)


def _records(folder: Path) -> Path:
    home = Path(os.environ.get("RLTRAIN_HOME") or os.path.expanduser("~/.rltrain"))  # noqa: PTH111 - it never raises
    return home / "trusted" / _digest(os.path.normcase(folder.resolve()))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
