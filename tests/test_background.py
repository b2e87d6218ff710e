"""Loading a version gives way to requests."""

import os
import sys
import time
from pathlib import Path

import pytest

from benchmarks.soak.reloading import await_version
from dcn_service.background import MOST_PAUSES, NICENESS, PAUSE_SECONDS, Background
from dcn_service.models import Follower
from dcn_service.settings import ServiceSettings
from servers import running_server
from shelves import demo_shelf


@pytest.mark.parametrize(("waiting", "pauses"), [(0, 1), (2, 3), (100_000, MOST_PAUSES)])
def test_a_pause_grows_with_the_queue_up_to_a_limit(monkeypatch, waiting, pauses):
    background, slept = Background(), []
    background.waiting = lambda: waiting
    monkeypatch.setattr(time, "sleep", slept.append)
    background.pause()
    assert slept == [pauses * PAUSE_SECONDS]


def test_a_load_pauses_only_if_another_version_is_serving(tmp_path, demo_model):
    shelf, pauses = demo_shelf(tmp_path, demo_model, 1), []
    follower = Follower(ServiceSettings(model=shelf.model), lambda loaded: None, lambda: pauses.append(1))
    assert (follower.look().roles["active"].version, pauses) == (1, [])
    follower.look()
    for_a_look = len(pauses)
    shelf.add(2)
    assert follower.look().roles["active"].version == 2
    assert len(pauses) > 2 * for_a_look


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread a priority")
def test_only_the_loading_thread_has_a_lower_priority(tmp_path, demo_model):
    shelf, usual = demo_shelf(tmp_path, demo_model, 1), os.nice(0)
    with running_server(shelf.model, "--workers", 2) as server:
        shelf.add(2)
        await_version(server, 2)
        for worker in server.workers():
            threads = [int(task.name) for task in Path(f"/proc/{worker}/task").iterdir()]
            niceness = {thread: os.getpriority(os.PRIO_PROCESS, thread) for thread in threads}
            assert niceness[worker] == usual
            assert sorted(niceness.values()) == [usual] * (len(threads) - 1) + [min(usual + NICENESS, 19)]
