"""The progress bar of a command that takes a while."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. It draws on a terminal's stderr, and leaves nothing behind."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(description), total=1)
        yield lambda done: bar.update(task, completed=done)
