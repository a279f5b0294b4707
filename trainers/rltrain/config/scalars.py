"""Converts a config's text to numbers, booleans, choices and paths. Bad text raises ValueError."""

import contextlib
import math
import re
from decimal import Decimal
from typing import Any

import yaml

from rltrain.config import fields
from rltrain.config.reader import Text
from rltrain.errors import did_you_mean

MAX_NUMBER_LENGTH = 400
_NUMBER = re.compile(r"[+-]?(\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][+-]?\d{1,3})?")
_NOT_TEXT: dict[type, str] = {dict: "a section", list: "a list", type(None): "nothing"}
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def text(value: Any) -> str:
    if not isinstance(value, str):
        found = next((name for kind, name in _NOT_TEXT.items() if isinstance(value, kind)), repr(value))
        raise ValueError(f"needs a single value, but has {found}.")
    return str(value)


def _number(value: Any) -> Decimal:
    written = text(value).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(written):
        cure = "Write numbers without commas, as in 0.99 or 500000." if "," in written else ""
        raise ValueError(f"'{written}' is not a number. {cure}".strip())
    if len(written) > MAX_NUMBER_LENGTH:
        raise ValueError(f"a number may have {MAX_NUMBER_LENGTH} characters, the limit. Is this text? Quote it.")
    return Decimal(written.replace("_", ""))


def integer(value: Any) -> int:
    number = _number(value)
    if abs(number) >= 2**63:
        raise ValueError(f"'{value}' is too large. The limit is 9e18.")
    if number != int(number):
        raise ValueError(f"must be a whole number, not {value}.")
    return int(number)


def real(value: Any) -> float:
    number = float(_number(value))
    if math.isinf(number):
        raise ValueError(f"'{value}' is too large.")
    return number


def truth(value: Any) -> bool:
    word = text(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise ValueError(f"must be true or false, not '{value}'.")
    return word in _TRUE


def choice(value: Any, choices: tuple[str, ...]) -> str:
    word = text(value).strip().lower()
    if word not in choices:
        raise ValueError(f"'{value}' is not known. {did_you_mean(word, choices)}")
    return word


def path(value: Any) -> str:
    written = text(value).replace("\\", "/")
    fields.check_path(written)
    return written


def untyped(value: Any) -> Any:
    """Convert parsed YAML to plain Python data, guessing each value's type from its text. Keys stay text."""
    if isinstance(value, dict):
        return {str(key): untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [untyped(item) for item in value]
    if not isinstance(value, Text):
        return value
    if value.quoted:
        return str(value)
    if _NUMBER.fullmatch(value):
        return int(_number(value)) if value.lstrip("+-").replace("_", "").isdigit() else real(value)
    return _as_yaml_reads(str(value)) if len(value) <= MAX_NUMBER_LENGTH else str(value)


def looks_like_number(word: str) -> bool:
    """Whether `untyped` would read `word` as a number. That includes 1e4 and 08, which PyYAML reads as text."""
    return bool(_NUMBER.fullmatch(word))


def _as_yaml_reads(word: str) -> Any:
    """Read booleans and YAML's other number forms, such as 0x1F and .inf. The rest, like 16:9, is text."""
    tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, word, (True, False))
    if tag.endswith((":bool", ":int", ":float")) and ":" not in word:
        with contextlib.suppress(ValueError):
            return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, word))
    return word
