"""Reads YAML into plain dicts, lists and `Text`, which remembers the line that it came from.

Values stay text until the setting's type is known. So `1e4` can become an integer, and `007` can stay a name. YAML tags
never run code.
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

from rltrain.errors import UserError

log = logging.getLogger(__name__)

Tree = dict[Any, Any]  # keys are Text; values are Tree, list, Text or None

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs")  # Windows' "ANSI" encodings, by region
_BEYOND_ASCII_OUTSIDE_COMMENTS = re.compile(r"^[^#\n]*[^\0-\x7f]", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_QUOTED_PATH = re.compile(r'(\b(?:\w+_path|results_dir|initialize_from|run_id) *: +)"([^"\r\n]*)"')
_DELIBERATE_ESCAPE = re.compile(r"\\(\\|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")


class Text(str):
    """A key or scalar as it was written, with its file and line for error messages."""

    source: str
    line: int | None  # None if it is not from a file
    quoted: bool
    given: Any  # the original value, if the config came from Python and not from a file
    # Whether `warn` was called. YAML aliases and default_settings can copy one key to many places, and it warns once.
    has_warned = False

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
        """Return `text` as a `Text` with this one's file and line."""
        return Text(text, self.source, self.line)

    def warn(self, remark: str) -> None:
        """Log a warning about this key, at most once."""
        if not self.has_warned:
            self.has_warned = True
            log.warning("%s: '%s' %s", self.where, self, remark)


class _Section(dict[Any, Any]):
    """A config section that came from Python. `given` is the original mapping, unless an override has changed it."""

    given: Any


class _Items(list[Any]):
    """A list in a config. If it came from Python, `given` is the original list or tuple."""

    given: Any
    is_tuple = False


class Budget:
    """Counts a config's values and characters, and refuses too many. YAML aliases can make a small file huge."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend_on(self, tree: Any, depth: int = 0) -> None:
        """Add the size of `tree` to the counts. Raises ValueError if a limit is exceeded."""
        self._values += 1
        self._characters += sum(map(len, tree)) if isinstance(tree, dict) else len(tree) if isinstance(tree, str) else 0
        if depth > MAX_DEPTH:
            raise ValueError(f"nested deeper than {MAX_DEPTH} levels, the limit.")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_BYTES >> 20} MiB of text"
            raise ValueError(f"with aliases and defaults written out, this is more than {limit}, the limit.")
        for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
            self.spend_on(item, depth + 1)


def read_file(path: Path, duplicates: list[UserError] | None = None) -> Tree:
    """Read a config file in any common encoding.

    A duplicate key raises UserError. If `duplicates` is given, the error is appended to it, and the later key wins.
    """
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
    """Parse YAML text. `source` names it in messages, which give line numbers if it is `from_file`."""
    try:
        node: Any = _Loader(text, source, from_file, duplicates).get_single_node()
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_message(error, source)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: this is not text. Save the file as UTF-8.") from error
    return node and node.tree


def from_python(value: Any, source: str) -> Any:
    """Convert Python data to the tree that the same data would give as YAML. Other objects pass through.

    Each node keeps its original value in `given`, for the arguments that are passed on to an env.
    """
    node: Any
    plain = value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        # Convert through text, or a float32's 0.1 would become 0.10000000149.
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
    """Merge `override` into `base` recursively, and return the result."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return _replaced(base, {key: merged(base.get(key), value) for key, value in override.items()})


def _replaced(*layers: Tree) -> Tree:
    """Merge dicts like `|`, but also replace the key objects, so that errors name the line of the later key."""
    tree: Tree = {}
    for layer in layers:
        for key, value in layer.items():
            tree.pop(key, None)
            tree[key] = value
    return tree


def _decoded(data: bytes, path: Path) -> str:
    found = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_UNICODE + _CODE_PAGES, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # chardet gives None for binary data, which YAML then refuses
    text = data.decode(encoding, errors="replace")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # these appear in configs copied from a web page
    if encoding in _CODE_PAGES and _BEYOND_ASCII_OUTSIDE_COMMENTS.search(text):  # the guessed encoding may be wrong
        log.warning("%s is read as %s. If a name in it comes out wrong, save the file as UTF-8.", path, encoding)
    return text


def _keep_backslashes(match: re.Match[str]) -> str:
    """Put single quotes around a double-quoted Windows path. Otherwise YAML reads its backslashes as escapes."""
    key, path = match.groups()
    if "\\" not in _DELIBERATE_ESCAPE.sub("", path):
        return match[0]
    return key + "'" + path.replace("'", "''") + "'"


def _syntax_message(error: yaml.MarkedYAMLError, source: str) -> str:
    # PyYAML notices an unclosed quote or bracket only further down, so report the line where it starts.
    unfinished = error.context and error.context.startswith(("while scanning a", "while parsing a flow"))
    mark = error.context_mark if unfinished else error.problem_mark
    where = f"{source}, line {mark.line + 1}" if mark else source
    if "'\\t'" in str(error.problem):
        return f"{where}: YAML does not allow a tab here. Use spaces."
    if "'`'" in str(error.problem):
        return f"{where}: YAML does not allow a backtick here. Remove it, and any ``` lines that were copied along."
    return f"{where}: this is not valid YAML ({error.problem}). Check the indentation, colons and quotes."


class _Loader(yaml.SafeLoader):
    """A YAML loader that converts each node to a dict, list or `Text` as it parses, and enforces the size limits."""

    def __init__(self, text: str, source: str, from_file: bool, duplicates: list[UserError] | None) -> None:
        super().__init__(text)
        self._source = source
        self._from_file = from_file
        self._duplicates = duplicates
        self._budget = Budget()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        node: Any
        event: Any = self.peek_event()
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_quoted = bool(getattr(event, "style", None)) or getattr(event, "tag", None) == _TAG + "str"
        line = event.start_mark.line + 1 if self._from_file else None
        text = Text(getattr(event, "value", ""), self._source, line, is_quoted)
        try:
            if isinstance(event, yaml.AliasEvent):
                node = super().compose_node(parent, index)
                if not hasattr(node, "tree"):
                    raise ValueError("an alias inside its own section would nest forever, past the limit.")
                self._budget.spend_on(node.tree, self._depth)
            else:
                if not (is_key and isinstance(event, yaml.ScalarEvent)):
                    self._budget.spend_on(text, self._depth)
                self._depth += 1
                node = super().compose_node(parent, index)
                self._depth -= 1
                node.text = text
                node.tree = self._tree_of(node)
            if is_key and not isinstance(node, yaml.ScalarNode):
                raise ValueError("a key must be a plain name.")
        except ValueError as error:
            raise UserError(f"{text.where}: {error}") from error
        return node

    def _tree_of(self, node: Any) -> Any:
        if node.id == "scalar":
            return None if node.tag == _TAG + "null" else node.text
        if node.id == "sequence":
            items = _Items(item.tree for item in node.value)
            items.is_tuple = node.tag == _TAG + "python/tuple"
            return items
        mapping = self._mapping(node)
        if node.tag.startswith(_TAG + "python/") and {"dictitems", "args"} & set(mapping):
            return mapping.get("dictitems", {})  # old ML-Agents releases saved a defaultdict's items there
        return mapping

    def _mapping(self, node: Any) -> Tree:
        # Maps each key to `{key: value}`, which keeps the key object and so its line number.
        own: dict[str, Tree] = {}
        parents: list[Any] = []
        for key_node, value_node in node.value:
            key, value = key_node.text, value_node.tree
            if key_node.tag == _TAG + "merge":
                added = value if isinstance(value, list) else [value]
                if not all(isinstance(parent, dict) for parent in added):
                    raise UserError(f"{key.where}: '<<' needs the alias of a section.")
                parents += added
                continue
            for earlier in own.pop(key, ()):
                error = UserError(f"{key.where}: '{key}' is already set at {earlier.where}. Keep only one.")
                if self._duplicates is None:
                    raise error
                self._duplicates.append(error)
            own[key] = {key: value}
        return _replaced(*reversed(parents), *own.values())
