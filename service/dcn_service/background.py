"""The thread that checks and loads versions. It shares its cores with requests, so it gives way to them."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

NICENESS = 10  # not the lowest priority, at which a busy core would never let it finish
PAUSE_SECONDS = 0.0005
MOST_PAUSES = 8  # in a row, so that an overloaded worker still gets its new version


class Background:
    def __init__(self) -> None:
        self.waiting: Callable[[], int] = lambda: 0  # how many requests are in the worker's queue
        self._thread = ThreadPoolExecutor(1, "dcn-background", _lower_priority)

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def pause(self) -> None:
        """For between short stretches of work. It is longer for each request that waits."""
        time.sleep(PAUSE_SECONDS * min(1 + self.waiting(), MOST_PAUSES))


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would be that of the whole process
        with suppress(OSError):  # a sandbox may forbid it
            os.nice(NICENESS)
