"""Imports the user's envs and wrappers, named as `path/to/file.py:NAME`, `module:NAME` or `module.NAME`."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import re
import sys
import traceback
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from rltrain.config.arguments import for_call
from rltrain.config.settings import EnvSettings
from rltrain.errors import UserError, did_you_mean, first_line

_OWN_FOLDER = str(Path(__file__).parent)


def split_reference(reference: str) -> tuple[str, str]:
    """Split `place:name` into the file or module and the name. Either may be empty."""
    if is_file(reference):
        return reference, ""
    place, _, name = reference.rpartition(":")
    return place, name


def is_file(place: str) -> bool:
    return place.endswith(".py")


def path_of(place: str) -> Path:
    return Path(place.replace("\\", "/")).expanduser().resolve()


def is_in_current_folder(module: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd())]) is not None


def import_place(place: str, import_paths: Iterable[str]) -> ModuleType:
    """Import a file or a module. The search order is installed packages, `import_paths`, then the current folder."""
    if not is_file(place) and ("/" in place or place.startswith(".")):
        raise UserError(f"'{place}' is neither a module nor a file. A file's name must end in .py.")
    for folder in [*map(path_of, import_paths), Path.cwd()]:
        _search_last(folder)
    importlib.invalidate_caches()  # the caller may just have written the file
    try:
        return _import_file(path_of(place)) if is_file(place) else importlib.import_module(place)
    except ImportError as error:
        raise UserError(
            f"Cannot import '{place}': {error}. Check the spelling, install what is missing, "
            "or add its folder to env_settings.import_paths."
        ) from error


def callable_in(module: ModuleType, name: str, place: str) -> Any:
    if callable(found := getattr(module, name, None)):
        return found
    defined_here = [key for key, value in vars(module).items() if callable(value) and _is_from(module, value)]
    problem = f"'{place}' has no class or function '{name}'." if name else f"Write '{place}:NAME'."
    raise UserError(f"{problem} {did_you_mean(name, defined_here)}")


def _is_from(module: ModuleType, value: Any) -> bool:
    return f"{getattr(value, '__module__', '')}.".startswith(f"{module.__name__}.")


def _import_file(file: Path) -> ModuleType:
    """Import a file under the name that `import` would give it, so that files beside it get the same module."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Check the path; if the file has moved, name its new place.")
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    _search_last(root)
    _search_last(file.parent)
    is_importable = _leads_to(name, root)
    # While the file loads, modules in its own folder come first in the search path, as for a script.
    sys.path.insert(0, str(root))
    try:
        return importlib.import_module(name) if is_importable else _import_under_unique_name(file)
    finally:
        sys.path.remove(str(root))


def _leads_to(name: str, root: Path) -> bool:
    """Whether `import name` would load the file under `root`. It would not if another module has that name."""
    top = name.partition(".")[0]
    own = importlib.machinery.PathFinder.find_spec(top, [str(root)])
    found = importlib.util.find_spec(top) if own else None
    return bool(own and found and found.origin == own.origin)


def _import_under_unique_name(file: Path) -> ModuleType:
    name = f"_rltrain_file_{zlib.crc32(bytes(file)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # registered first, as dataclasses need that
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def name_and_arguments(entry: Any) -> tuple[str, dict[str, Any]]:
    """Split one entry of `env_settings.wrappers`."""
    [(name, arguments)] = entry.items() if isinstance(entry, dict) else [(entry, None)]
    return name, arguments or {}


def split_wrapper(reference: str) -> tuple[str, str]:
    """Like `split_reference`, but also accepts `module.Name`."""
    place, name = split_reference(reference)
    if not place:
        place, _, name = reference.rpartition(".")
    return place, name


def wrapped(env: Any, settings: EnvSettings, is_env: Callable[[Any], bool], kind: str) -> Any:
    """Apply `env_settings.wrappers` to `env`, and close it if one fails.

    Each wrapper's result must pass `is_env`. `kind` describes that test in messages.
    """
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
    return callable_in(import_place(place, settings.import_paths), name, place)


def _apply(wrapper: Any, env: Any, arguments: dict[str, Any], kind: str) -> Any:
    # The wrapper's first parameter takes the env, so it is left out.
    parameters = dict(list(inspect.signature(wrapper).parameters.items())[1:])
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if unknown := [name for name in arguments if name not in parameters and not takes_any]:
        raise UserError(f"It has no argument '{unknown[0]}'. {did_you_mean(unknown[0], parameters)}")
    try:
        return wrapper(env, **{name: _as_declared(value, parameters.get(name)) for name, value in arguments.items()})
    except Exception as error:  # Gymnasium's wrappers refuse a space with a bare `assert`
        space = getattr(env, "single_observation_space", getattr(env, "observation_space", None))
        observing = "" if space is None or callable(space) else f" that observes {str(space)[:300]}"
        raise UserError(f"It cannot wrap {kind}{observing}. {described(error)}{_quoting_hint(arguments)}") from error


def _quoting_hint(arguments: dict[str, Any]) -> str:
    """Point out a quoted number. A wrapper's arguments have no declared types, so "20" stays text."""
    for name, value in arguments.items():
        if isinstance(value, str) and re.fullmatch(r"[+-]?[\d.]+(e[+-]?\d+)?", value):
            return f" Its argument {name} is the text '{value}'. For a number, remove the quotes."
    return ""


def _as_declared(value: Any, parameter: inspect.Parameter | None) -> Any:
    """Convert a list to a tuple if the wrapper's annotation asks for one, as YAML has no tuples."""
    declared = str(parameter and parameter.annotation).lower()
    return tuple(value) if isinstance(value, list) and "tuple" in declared and "list" not in declared else value


def described(error: Exception) -> str:
    """Describe an error from the user's or a library's code, with the file and line that raised it."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_OWN_FOLDER)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    words = first_line(error) or (frames and frames[-1].line)
    return f"{type(error).__name__}: {words}{where}"
