"""The progress bar of a command that takes a while."""

import contextlib
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. It draws on a terminal's stderr, and leaves nothing behind."""
    from rich.console import Console  # imported late, so that --help stays quick
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(description), total=1)
        yield lambda done: bar.update(task, completed=done)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """The columns in `left` hold words. The others hold numbers, and are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index in left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
