"""Progress bars with rates, notes for the user, and the time that each phase took."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.text import Text

Advance = Callable[[int, float], None]  # rows just done, and the share of the phase that is now done


class Progress:
    def __init__(self, console: Console | None) -> None:
        self._console = console or Console(quiet=True)
        self.seconds: dict[str, float] = defaultdict(float)

    def say(self, message: str) -> None:
        self._console.print(Text(message), soft_wrap=True)

    def show(self, table: RenderableType) -> None:
        self._console.print(table)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - began

    @contextlib.contextmanager
    def bar(self, phase: str, title: str, *, summary: bool = True) -> Iterator[Advance]:
        """A timed phase with a bar on a terminal, and one line when it ends."""
        columns = TextColumn(title), BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        bars = Bars(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        task, began, status, done = bars.add_task("", total=1), time.perf_counter(), "", 0

        def advance(rows: int, share: float) -> None:
            nonlocal status, done
            done += rows
            status = f"{done:,} rows, {done / (time.perf_counter() - began):,.0f} a second"
            bars.update(task, completed=share, description=status)

        with self.timed(phase), contextlib.nullcontext() if bars.disable else bars:
            yield advance
        if summary and status:
            self.say(f"{title}: {status}")
