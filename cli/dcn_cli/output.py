"""Results go to standard output and everything else to standard error. Users' text is never markup."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(stderr=True, markup=False, highlight=False, emoji=False)


def plain(text: object, style: str = "") -> Text:
    """Text that cannot move the cursor or recolour the terminal, whatever a log held."""
    shown = (char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))
    return Text("".join(shown), style)


def show(text: object, style: str = "") -> None:
    results.print(plain(text, style), soft_wrap=True)


def say(text: object, style: str = "") -> None:
    messages.print(plain(text, style), soft_wrap=True)


def warn(text: object) -> None:
    say(f"Warning: {text}", "yellow")


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False, default=str), flush=True)


def figure(value: object) -> str:
    """Counts in full, and other numbers to four places, or three digits if they are small."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value)
    if isinstance(value, int) or (value.is_integer() and abs(value) > 1):
        return f"{int(value):,}"
    return f"{value:.4f}" if abs(value) >= 0.01 or not value else f"{value:#.3g}"


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None, texts: int = 1
) -> None:
    """The first `texts` columns are set left, and the figures after them right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for at, name in enumerate(header):
        table.add_column(plain(name), justify="left" if at < texts else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(figure(cell)) for cell in row))
    if not results.is_terminal:
        results.width = 200  # a pipe has no edge to fold at
    if title:
        show(f"\n{title}", "bold")
    results.print(table)


def print_metrics(metrics: Mapping[str, float]) -> None:
    print_table(["metric", "value"], metrics.items())


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. Nothing is drawn unless a person is watching."""
    from rich.progress import Progress

    with Progress(console=messages, transient=True, disable=not messages.is_terminal) as progress:
        task = progress.add_task(description, total=1.0)
        yield lambda share: progress.update(task, completed=share)
