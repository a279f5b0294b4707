"""How large a config may be, and how long the names in it. Past a limit, the refusal is quick."""

import sys
from typing import Any

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_BEHAVIORS = 1000
MAX_LAYERS = 1000
MAX_NUMBER_LENGTH = 400
MAX_FILE_NAME = 255
MAX_BEHAVIOR_NAME = 225  # leaves room in a file's name for a step and a suffix
MAX_PATH = 3500  # leaves room in Linux's 4096 for a behavior's folder and a file


class Budget:
    """Counts a config as if it were written out. Aliases and defaults can multiply a small file many times."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def spend(self, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_BYTES >> 20} MiB of text"
            raise ValueError(f"with aliases and defaults written out, this is more than {limit}, the limit.")

    def spend_on(self, tree: Any) -> None:
        self.spend(1, len(tree) if isinstance(tree, str) else 0)
        if isinstance(tree, dict):
            self.spend(0, sum(map(len, tree)))
        for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
            self.spend_on(item)


def check_length(name: str, limit: int, noun: str) -> None:
    """Linux counts the bytes of a name, and other systems its characters."""
    unit = "bytes" if sys.platform == "linux" else "characters"
    length = len(name.encode(errors="replace") if unit == "bytes" else name)
    if length > limit:
        raise ValueError(f"{noun} of {length:,} {unit} is too long for the disk. The limit is {limit:,}. Shorten it.")


def check_path(path: str) -> None:
    if "\0" in path:
        raise ValueError("a path cannot hold a null character. Use '/' between folders.")
    for name in path.split("/"):
        check_length(name, MAX_FILE_NAME, "a name")
    check_length(path, MAX_PATH, "a path")
