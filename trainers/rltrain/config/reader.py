"""Reads YAML into plain dicts, lists and `Text`, which remembers the line that it came from.

Scalars stay text until a setting's type says what they mean, so `1e4` can be an integer and `007`
a name. No tag is ever executed.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import yaml

from rltrain.config.limits import MAX_BYTES, MAX_DEPTH, Budget
from rltrain.errors import UserError

log = logging.getLogger(__name__)

Tree = dict[Any, Any]  # keys are Text; values are Tree, list, Text or None

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs")  # what Windows calls ANSI, by region
_BEYOND_ASCII_OUTSIDE_COMMENTS = re.compile(r"^[^#\n]*[^\0-\x7f]", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_QUOTED_PATH = re.compile(r'(\b(?:\w+_path|results_dir|initialize_from|run_id) *: +)"([^"\r\n]*)"')
_DELIBERATE_ESCAPE = re.compile(r"\\(\\|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")


class Text(str):
    """A key or scalar as it was written."""

    source: str
    line: int | None  # None if it is not from a file
    quoted: bool
    given: Any  # set only if a Python caller gave it: the original value
    has_warned = False  # aliases and defaults put one key in many places

    def __new__(cls, text: str, source: str = "", line: int | None = None, quoted: bool = False) -> Text:
        self = super().__new__(cls, text)
        self.source = source
        self.line = line
        self.quoted = quoted
        return self

    @property
    def where(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    def reworded(self, text: str) -> Text:
        """Other words, blamed on the same line."""
        return Text(text, self.source, self.line)

    def warn(self, remark: str) -> None:
        """Once, however often the key is used."""
        if not self.has_warned:
            self.has_warned = True
            log.warning("%s: '%s' %s", self.where, self, remark)


class _Section(dict[Any, Any]):
    """A mapping from a Python caller. An override that changes it leaves a plain dict."""

    given: Any


class _Items(list[Any]):
    """A sequence from a Python caller, or one that a file tags as a tuple."""

    given: Any
    is_tuple = False


def read_file(path: Path, duplicates: list[UserError] | None = None) -> Tree:
    """A key that stands twice is an error, unless there is a list for those. Then the later one wins."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a config. Is it one?")
    text = _decoded(data, path)
    tree = read_text(_QUOTED_PATH.sub(_keep_backslashes, text), str(path), True, duplicates)
    if not isinstance(tree, dict | None):
        raise UserError(f"{path}, line 1: a config is made of 'key: value' lines, such as 'behaviors:'.")
    return tree or {}


def read_text(text: str, source: str, from_file: bool = False, duplicates: list[UserError] | None = None) -> Any:
    try:
        node = yaml.compose(text, _Composer)
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_message(error, source)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: this is not text. Save the file as UTF-8.") from error
    except ValueError as error:
        raise UserError(f"{source}: {error}") from error
    return node and _TreeBuilder(source, from_file, duplicates).build(node)


def from_python(value: Any, source: str) -> Any:
    """The tree that Python data would give if it were written as YAML. Other objects pass through.

    Each node keeps its original in `given`, for the arguments that are passed on to an env.
    """
    node: Any
    plain = value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        # By its text, a float32's 0.1 stays 0.1.
        plain = float(str(value)) if value.dtype.kind == "f" else value.item()
    if isinstance(value, Mapping):
        node = _Section((_key_from_python(key, source), from_python(item, source)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        node = _Items(from_python(item, source) for item in value)
        node.is_tuple = isinstance(value, tuple)
    elif isinstance(plain, float) and not math.isfinite(plain):
        node = Text(str(plain).replace("inf", ".inf").replace("nan", ".nan"), source)
    elif isinstance(plain, str | Path | int | float):
        node = Text(str(plain), source, quoted=isinstance(plain, str | Path))
    else:
        return value
    node.given = value
    return node


def _key_from_python(key: Any, source: str) -> Text:
    text = Text(str(key), source)
    text.given = key
    return text


def merged(base: Any, override: Any) -> Any:
    """`override` laid over `base`, section by section."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return _replaced(base, {key: merged(base.get(key), value) for key, value in override.items()})


def _replaced(*layers: Tree) -> Tree:
    """Like `|`, but the winning key keeps its own line."""
    tree: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            tree.pop(key, None)
            tree[key] = value
    return tree


def _decoded(data: bytes, path: Path) -> str:
    found = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # it names none for binary data, which YAML then refuses
    text = data.decode(encoding, errors="replace")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in a config copied from a web page
    if encoding in _CODE_PAGES and _BEYOND_ASCII_OUTSIDE_COMMENTS.search(text):  # a short name fits several
        log.warning("%s is read as %s. If a name in it comes out wrong, save the file as UTF-8.", path, encoding)
    return text


def _keep_backslashes(match: re.Match[str]) -> str:
    """In "demos\\new.demo" a user means a folder, where YAML would see a line break."""
    key, path = match.groups()
    if "\\" not in _DELIBERATE_ESCAPE.sub("", path):
        return match[0]
    return key + "'" + path.replace("'", "''") + "'"


def _syntax_message(error: yaml.MarkedYAMLError, source: str) -> str:
    # An unfinished key or quote is noticed only further down, so blame the line where it starts.
    unfinished = error.context and error.context.startswith(("while scanning a", "while parsing a flow"))
    mark = error.context_mark if unfinished else error.problem_mark
    where = f"{source}, line {mark.line + 1}" if mark else source
    if "'\\t'" in str(error.problem):
        return f"{where}: YAML does not allow a tab here. Use spaces."
    if "'`'" in str(error.problem):
        return f"{where}: YAML does not allow a backtick here. Remove it, and any ``` lines that were copied along."
    return f"{where}: this is not valid YAML ({error.problem}). Check the indentation, colons and quotes."


class _Composer(yaml.SafeLoader):
    """Stops at a limit, and does not parse the rest of the file first."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._budget = Budget()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._budget.spend(0 if is_key else 1, 0)
        if self._depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels, the limit.")
        self._depth += 1
        is_tagged_as_text = getattr(self.peek_event(), "tag", None) == _TAG + "str"
        node: Any = super().compose_node(parent, index)
        if is_tagged_as_text:
            node.style = "'"
        self._depth -= 1
        return node


class _TreeBuilder:
    """Turns YAML's nodes into a tree, with aliases and merges expanded."""

    def __init__(self, source: str, from_file: bool, duplicates: list[UserError] | None) -> None:
        self._source = source
        self._from_file = from_file
        self._duplicates = duplicates
        self._budget = Budget()
        self._texts: dict[yaml.Node, Text] = {}

    def build(self, node: yaml.Node, depth: int = 0) -> Any:
        self._spend(node, 1, 0)
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested deeper than {MAX_DEPTH} levels, the limit")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _TAG + "null" else self._text(node)
        if isinstance(node, yaml.SequenceNode):
            items = _Items(self.build(item, depth + 1) for item in node.value)
            items.is_tuple = node.tag == _TAG + "python/tuple"
            return items
        mapping = self._mapping(node, depth)
        if node.tag.startswith(_TAG + "python/"):  # how old ML-Agents releases wrote their defaultdict
            return mapping.get("dictitems", {}) if {"dictitems", "args"} & set(mapping) else mapping
        return mapping

    def _mapping(self, node: yaml.Node, depth: int) -> Tree:
        own: Tree = {}
        keys: dict[str, Text] = {}
        parents: list[Tree] = []
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a plain name")
            key = self._text(key_node)
            value = self.build(value_node, depth + 1)
            if key_node.tag == _TAG + "merge":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise self._error(key_node, "'<<' needs the alias of a section")
                    parents.append(parent)
                continue
            if key in own:
                error = self._error(key_node, f"'{key}' is already set at {keys[key].where}. Keep only one")
                if self._duplicates is None:
                    raise error
                self._duplicates.append(error)
                del own[key]
            own[key] = value
            keys[key] = key
        return _replaced(*reversed(parents), own)

    def _text(self, node: yaml.Node) -> Text:
        self._spend(node, 0, len(node.value))
        if node not in self._texts:
            line = node.start_mark.line + 1 if self._from_file else None
            self._texts[node] = Text(node.value, self._source, line, quoted=bool(getattr(node, "style", None)))
        return self._texts[node]

    def _spend(self, node: yaml.Node, values: int, characters: int) -> None:
        try:
            self._budget.spend(values, characters)
        except ValueError as error:
            raise self._error(node, str(error).removesuffix(".")) from None

    def _error(self, node: yaml.Node, problem: str) -> UserError:
        line = f", line {node.start_mark.line + 1}" if self._from_file else ""
        return UserError(f"{self._source}{line}: {problem}.")
