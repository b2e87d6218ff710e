"""The processes behind `dcn serve`, and its settings."""

import asyncio
import http.client
import os
import signal
import socket
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from benchmarks.soak import pressure
from benchmarks.soak.load import Load
from commands import dcn
from dcn import SettingsError
from dcn.cpus import available_cpus
from dcn_service.board import Board
from dcn_service.settings import ServiceSettings
from dcn_service.worker import Worker
from servers import eventually, running_server
from shelves import demo_shelf


@pytest.fixture(scope="module")
def shelf(tmp_path_factory, demo_model):
    return demo_shelf(tmp_path_factory.mktemp("shelf"), demo_model, 1)


@pytest.fixture(scope="module")
def server(shelf):
    with running_server(shelf.model, "--workers", 2) as server:
        yield server


def callers(stack, server, count):
    connections = [http.client.HTTPConnection("127.0.0.1", server.port, timeout=30) for _ in range(count)]
    for connection in connections:
        stack.enter_context(closing(connection)).connect()
    return connections


def call(connection):
    connection.request("POST", "/predict", b'{"instances": [{}]}', {"Content-Type": "application/json"})
    reply = connection.getresponse()
    reply.read()
    assert reply.status == 200


def connections_of(server):
    """For each worker, as the kernel sees it: a scrape would be one more."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ours = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{server.port:04X}") and row[3] != "0A"}
    return [len(ours & set(descriptors_of(pid))) for pid in server.workers()]


def descriptors_of(pid):
    with suppress(OSError):  # it may close one, or end, while we look
        for path in Path(f"/proc/{pid}/fd").iterdir():
            yield path.readlink().name


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_four_connections_are_always_spread_evenly(server):
    for _ in range(10):
        eventually(lambda: connections_of(server) == [0, 0])
        with ExitStack() as stack:
            for connection in callers(stack, server, 4):
                call(connection)
            assert connections_of(server) == [2, 2]


def test_a_killed_worker_is_replaced_gets_its_share_again_and_loses_no_count(server):
    def served():
        return server.metric("dcn_requests_total", route="/predict", status="200")

    before, victim = served(), server.workers()[0]
    with ExitStack() as stack:
        for connection in callers(stack, server, 4):
            call(connection)
    assert [served() - before for _ in range(4)] == [4] * 4  # whichever worker answers
    eventually(lambda: connections_of(server) == [0, 0])
    os.kill(victim, signal.SIGSTOP)
    with ExitStack() as stack:
        connections, calls = callers(stack, server, 4), []
        eventually(lambda: sum(connections_of(server)) >= 2)  # the rest are on their way to the victim
        os.kill(victim, signal.SIGKILL)

        def balanced():
            calls.extend(map(call, connections))
            return connections_of(server) == [2, 2]

        eventually(balanced)
    assert served() - before == 4 + len(calls)
    assert server.metric("dcn_worker_restarts_total") == 1
    assert victim not in server.workers()


def test_overload_is_answered_and_never_dropped(server, shelf):
    with Load(server.port, shelf.posts, connections=500) as load:
        eventually(lambda: len(load.replies) > 2000)
        assert server.get("/health/ready").status_code == 200
    assert {reply.status for reply in load.replies} <= {200, 503}
    assert not shelf.wrong(load.replies)


def test_a_port_in_use_is_a_clear_error(server, shelf):
    result = dcn("serve", shelf.model, "--port", server.port, status=1)
    assert f"Port {server.port} of 127.0.0.1 is in use" in result.err


def test_a_missing_folder_is_a_clear_error(tmp_path):
    result = dcn("serve", tmp_path / "typo", status=1)
    assert "not a model's folder" in result.err


def test_sigterm_under_load_loses_no_accepted_request(shelf):
    with running_server(shelf.model, "--workers", 2) as server:
        assert not pressure.termination(server, shelf, replies=300).failed


def test_a_lone_worker_finishes_an_upload_when_its_whole_group_is_told_to_stop(shelf):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    with (
        running_server(shelf.model, env={"DCN_PORT": "tcp://127.0.0.1:8000"}) as server,
        socket.create_connection(("127.0.0.1", server.port), 30) as caller,
        caller.makefile("rb") as reply,
    ):
        caller.sendall(shelf.posts[0][:-10])
        os.killpg(server.process.pid, signal.SIGTERM)
        eventually(refuses)
        caller.sendall(shelf.posts[0][-10:])
        assert reply.read().startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


def test_workers_end_with_their_supervisor(shelf):
    with running_server(shelf.model, "--workers", 2) as server:
        workers = server.workers()
        server.process.kill()
        eventually(lambda: all(map(is_gone, workers)))


def test_keep_alive_outlasts_load_balancers_and_nagle_is_off(shelf):
    async def adopt(worker, accepted):
        worker.config.load()
        worker.lifespan = worker.config.lifespan_class(worker.config)
        await worker.lifespan.startup()
        await worker._serve_on(accepted)
        no_delay = accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        await worker.shutdown()
        return no_delay

    with socket.create_server(("127.0.0.1", 0)) as listener:
        socket.create_connection(listener.getsockname()).close()
        worker = Worker(ServiceSettings(model=shelf.model), Board(), listener, None)
        worker.servers = []
        assert asyncio.run(adopt(worker, listener.accept()[0]))
    assert worker.config.timeout_keep_alive == 620


def test_flags_win_over_variables_and_kubernetes_own_port_variable_is_ignored(monkeypatch):
    variables = {"MODEL": "ads", "PORT": "tcp://127.0.0.1:80", "WORKERS": "3", "MAX_LIST": "5", "HOST": ""}
    for name, value in (variables | {"API_KEY": "secret\n"}).items():
        monkeypatch.setenv(f"DCN_{name}", value)
    settings = ServiceSettings.from_env(workers=7, max_list=None)
    assert (settings.host, settings.port, settings.workers, settings.max_list) == ("127.0.0.1", 8000, 7, 5)
    assert settings.api_key == "secret"
    assert "secret" not in repr(settings)


@pytest.mark.parametrize(("variable", "value"), [("DCN_PORT", "eighty"), ("DCN_API_KEY", " ")])
def test_a_bad_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(SettingsError, match=variable):
        ServiceSettings.from_env(model="ads")


def test_a_misspelt_variable_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setenv("DCN_APIKEY", "secret")
    ServiceSettings.from_env(model="ads")
    assert "Did you mean DCN_API_KEY?" in caplog.text


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_a_container_on_a_large_host_is_sized_from_its_quota(tmp_path, monkeypatch, groups, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cpus(tmp_path) == cpus
