"""Puts `env_settings.wrappers` around a Gymnasium or PettingZoo env."""

import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rltrain.config.arguments import for_call
from rltrain.config.settings import EnvSettings
from rltrain.envs import imports
from rltrain.errors import UserError, did_you_mean, first_line

_OWN_FOLDER = str(Path(__file__).parent)


def name_and_arguments(entry: Any) -> tuple[str, dict[str, Any]]:
    """Of one entry of `wrappers`."""
    [(name, arguments)] = entry.items() if isinstance(entry, dict) else [(entry, None)]
    return name, arguments or {}


def split_wrapper(reference: str) -> tuple[str, str]:
    """As `split_reference`, and a dot may stand for the colon."""
    place, name = imports.split_reference(reference)
    if not place:
        place, _, name = reference.rpartition(".")
    return place, name


def wrapped(env: Any, settings: EnvSettings, is_env: Callable[[Any], bool], kind: str) -> Any:
    """Each wrapper must return what passes `is_env`, which `kind` puts in words. If one fails, `env` is closed."""
    for entry in settings.wrappers:
        reference, arguments = name_and_arguments(entry)
        try:
            outer = _apply(_load(reference, settings), env, for_call(arguments, "Its argument "), kind)
            if not is_env(outer):
                raise UserError(f"It must return {kind}, but returned {type(outer).__name__}.")
        except UserError as error:
            env.close()
            raise UserError(f"env_settings.wrappers: '{reference}': {error}") from error
        env = outer
    return env


def _load(reference: str, settings: EnvSettings) -> Any:
    place, name = split_wrapper(reference)
    if not place:
        raise UserError("Give its module or file too, as in gymnasium.wrappers.TimeLimit or my_file.py:MyWrapper.")
    return imports.callable_in(imports.import_place(place, settings.import_paths), name, place)


def _apply(wrapper: Any, env: Any, arguments: dict[str, Any], kind: str) -> Any:
    parameters = dict(list(inspect.signature(wrapper).parameters.items())[1:])  # the first takes the env
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if unknown := [name for name in arguments if name not in parameters and not takes_any]:
        raise UserError(f"It has no argument '{unknown[0]}'. {did_you_mean(unknown[0], parameters)}")
    try:
        return wrapper(env, **{name: _as_declared(value, parameters.get(name)) for name, value in arguments.items()})
    except Exception as error:  # Gymnasium's refuse a space with a bare `assert`
        space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
        observing = "" if space is None or callable(space) else f" that observes {str(space)[:300]}"
        raise UserError(f"It cannot wrap {kind}{observing}. {described(error)}{_quoting_hint(arguments)}") from error


def _quoting_hint(arguments: dict[str, Any]) -> str:
    """A setting's own type says what "20" means, and a wrapper's argument has none."""
    for name, value in arguments.items():
        if isinstance(value, str) and re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", value):
            return f" Its argument {name} is the text '{value}'. For a number, remove the quotes."
    return ""


def _as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    """YAML has no tuples, and a wrapper may insist on one."""
    declared = str(parameter and parameter.annotation).lower()
    return tuple(value) if isinstance(value, list) and "tuple" in declared and "list" not in declared else value


def described(error: Exception) -> str:
    """An error from a call into other people's code, with the line there that raised it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_OWN_FOLDER)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    words = first_line(error) or (frames and frames[-1].line)
    return f"{type(error).__name__}: {words}{where}"
