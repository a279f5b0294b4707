"""Terminal output for commands: a progress bar and aligned tables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Show a temporary progress bar if stderr is a terminal. Yields a function that takes the share done."""
    from rich.console import Console  # imported late, so that --help stays quick
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(description), total=1)
        yield lambda done: bar.update(task, completed=done)


def aligned(rows: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Format rows as a table. The columns in `left` are left-aligned, and all others are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'<' if index in left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
