"""Removes every setting that could hold a secret from a config, before it is uploaded."""

import contextlib
import fnmatch
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rltrain import registry
from rltrain.config import auto_settings, parameters, trust
from rltrain.config.settings import Config
from rltrain.errors import UserError

WITHHELD = "WITHHELD"
# These settings hold free-form arguments, where even a key or a number could be a password or token.
_ARGUMENTS = ("env_settings.env_args", "env_settings.env_kwargs", "env_settings.wrappers")
# In these sections, the user chooses the keys, such as a behavior's or a sensor's name. Such names may be published,
# because the uploaded models and curves contain them anyway.
_SECTIONS_OF_NAMES = (
    "behaviors",
    "fixed_models",
    "sensors",
    "init_map",
    "environment_parameters",
    "agents",
    "reward_signals",
)
_NAMES = ("behavior", "score_by", "was", "trainer_type", "vis_encode_type", "encoder")
# An unpublished value in these sections is replaced by `WITHHELD`, as the config may not load without the key. In other
# sections, the key is left out.
_NEED_PLACEHOLDERS = ("behaviors", "default_settings", "environment_parameters", "fixed_models")
_LEFT_OUT = object()


def public(config: dict[str, Any], included: Sequence[str] = ()) -> tuple[dict[str, Any], list[str]]:
    """Return the part of a config that may be published, and the dotted keys of the rest.

    Numbers, booleans and built-in choices such as "ppo" are public, under keys that rltrain or a plugin declares.
    `included` are patterns for the dotted keys that the user wants published as they are.
    """
    words = _known_words(config)
    withheld = []

    def kept(value: Any, path: tuple[str, ...], is_declared: bool) -> Any:
        key = ".".join(path)
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in included):
            return value
        if is_declared and isinstance(value, dict):
            has_names = bool(path) and path[-1] in _SECTIONS_OF_NAMES
            items = {
                name: kept(item, (*path, str(name)), (has_names or name in words) and not key.startswith(_ARGUMENTS))
                for name, item in value.items()
            }
            return {name: item for name, item in items.items() if item is not _LEFT_OUT}
        if is_declared and isinstance(value, list) and key not in _ARGUMENTS:
            entries = [kept(item, (*path, str(index)), True) for index, item in enumerate(value)]
            return [each for each in entries if each is not _LEFT_OUT]
        if is_declared and _is_public(key, value, words):
            return value
        # List the withheld key. If rltrain does not know the key, list only its section, as its name could be secret.
        withheld.append(key if is_declared else ".".join(path[:-1]) or "an unknown section")
        return WITHHELD if is_declared and path[0] in _NEED_PLACEHOLDERS and path[-1] != "init_path" else _LEFT_OUT

    return kept(config, (), True), list(dict.fromkeys(withheld))


def _is_public(key: str, value: Any, words: set[str]) -> bool:
    if value in (None, []):
        return True
    if key in _ARGUMENTS:
        return key.endswith("wrappers") and trust.are_standard_wrappers(value)
    if key == trust.ENV_PATH:
        return trust.is_registered_id(value)
    # Every value under fixed_models is a file's path, so none is published.
    if key.startswith("fixed_models."):
        return False
    is_word = isinstance(value, str) and (value.lower() in words or key.rpartition(".")[2] in _NAMES)
    return is_word or isinstance(value, bool | int | float)


def _known_words(config: dict[str, Any]) -> set[str]:
    """Collect the keys, choices and defaults of all settings, including those of the config's plugins."""
    words = {"", "cpu", "cuda", "mps", auto_settings.AUTO, WITHHELD.lower(), *parameters.DISTRIBUTIONS}
    words.update(*map(registry.names, registry.KINDS), _words_of(Config), _words_of(auto_settings.AutoSettings))
    mentioned = str(config).lower()
    for kind in ("trainers", "reward_signals"):
        for name in registry.names(kind):
            if repr(name) in mentioned or name in registry.own(kind):
                with contextlib.suppress(UserError):  # if a plugin fails to load, its settings are not published
                    words.update(_words_of(registry.settings_class(kind, name)))
    return words


def _words_of(kind: Any) -> Iterator[str]:
    if isinstance(kind, str):  # one choice of a `Literal` type, or a field's default value
        yield from (kind, kind.lower())
    elif isinstance(kind, type) and attrs.has(kind):
        for field in attrs.fields(attrs.resolve_types(kind)):
            yield from (field.name, *_words_of(field.type), *_words_of(field.default))
    else:
        for each in typing.get_args(kind):
            yield from _words_of(each)
