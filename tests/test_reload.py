"""Following a model's folder: in this process for the rules, and with two workers under load."""

import asyncio
import os
import random
import shutil
import time

import pytest

from benchmarks.soak import reloading
from callers import Wire, post
from dcn.manifest import TABLES_FILE
from dcn.rollout import ROLLOUT_FILE
from dcn.store import no_pause
from dcn_service.metrics import Monitor
from dcn_service.models import GUARD_SECONDS, Follower, ModelSet
from dcn_service.routes import HEALTH
from dcn_service.settings import ServiceSettings
from servers import running_server
from shelves import demo_shelf

RATE = 300
PATIENT = ("--max-wait-ms", 60_000)  # a busy test machine is not an overload


@pytest.fixture
def shelf(tmp_path, demo_model):
    return demo_shelf(tmp_path, demo_model, 1, 2, 3)


def following(model, prepare=lambda loaded: None):
    follower = Follower(ServiceSettings(model=model), prepare, no_pause)
    return follower.look


def roles(lineup):
    return {role: loaded.version for role, loaded in lineup.roles.items()}


def with_models(model, use):
    """Call `use` with a set whose folder is looked at only once more, after its start."""

    async def run():
        models = ModelSet(ServiceSettings(model=model, poll_seconds=600), Monitor(), lambda loaded: None)
        await models.start()
        async with asyncio.timeout(60):
            while len(models.loaded) < 2:
                await asyncio.sleep(0.005)
        try:
            return use(models)
        finally:
            await models.stop()

    return asyncio.run(run())


def test_swaps_under_load_fail_no_request_and_keep_no_memory(tmp_path, demo_model):
    shelf = demo_shelf(tmp_path, demo_model, 1)
    with running_server(shelf.model, "--workers", 2, *PATIENT) as server:
        assert not reloading.swaps(server, shelf, 20, 2 * RATE, quiet_seconds=0.2).failed


def test_damaged_and_overwritten_versions_under_load(tmp_path, demo_model):
    shelf = demo_shelf(tmp_path, demo_model, 1)
    with running_server(shelf.model, "--workers", 2, *PATIENT) as server:
        assert not reloading.faults(server, shelf, RATE).failed
        assert not reloading.tampering(server, shelf, RATE, first=20).failed


def test_the_service_waits_for_its_first_version(tmp_path, demo_model):
    shelf = demo_shelf(tmp_path, demo_model)
    with running_server(shelf.model, ready=False) as server:
        assert (server.get("/health/live").status_code, server.get("/health/ready").status_code) == (200, 503)
        shelf.add(1)
        reloading.await_version(server, 1)
        assert server.get("/health/ready").status_code == 200


def test_a_repeated_health_check_is_answered_alike_until_no_version_serves(tmp_path, demo_model):
    shelf = demo_shelf(tmp_path, demo_model, 1)
    with running_server(shelf.model) as server:
        for path in HEALTH:
            before = server.metric("dcn_requests_total", route=path, status="200")
            first, again = server.get(path), server.get(path)
            assert first.headers.pop("x-request-id") != again.headers.pop("x-request-id")
            assert (again.status_code, again.headers, again.json()) == (200, first.headers, first.json())
            assert server.metric("dcn_requests_total", route=path, status="200") == before + 2
            with Wire(server) as wire:
                wire.send(post(b"", path=path))
                assert wire.reply().status_code == 405
        reloading.overwrite(shelf.model / "1" / TABLES_FILE)
        time.sleep(2 * GUARD_SECONDS)
        for path in HEALTH * 2:
            assert server.get(path).status_code == (503 if path.endswith("ready") else 200)


@pytest.mark.parametrize("seed", range(3))
def test_a_version_is_taken_when_its_last_byte_arrives_in_any_order(shelf, seed):
    look, source, target = following(shelf.model), shelf.prepare(4), shelf.model / "4"
    target.mkdir()
    for path in random.Random(seed).sample(sorted(source.iterdir()), len(list(source.iterdir()))):
        content = path.read_bytes()
        for part in (content[: len(content) // 2], content):
            assert roles(look())["active"] == 3
            (target / path.name).write_bytes(part)
    lineup = look()
    assert (roles(lineup)["active"], lineup.faults["version"]) == (4, 0)


def test_the_versions_in_memory_are_those_that_may_be_needed(shelf):
    shelf.add(4, 5, 6, 7)
    (shelf.model / ROLLOUT_FILE).write_text("rejected = [2]\nstaged = [4, 5]\ncanary = 6\npinned = 3")
    look = following(shelf.model)
    assert roles(look()) == {"active": 3, "canary": 6}  # what takes traffic does not wait for the spares
    assert roles(look()) == {"active": 3, "previous": 1, "staged": 5, "canary": 6}


def test_a_broken_rollout_leaves_the_last_in_force_and_is_not_guessed_at_on_a_start(shelf):
    look = following(shelf.model)
    (shelf.model / ROLLOUT_FILE).write_text("rejected = [3]")
    assert roles(look())["active"] == 2
    (shelf.model / ROLLOUT_FILE).write_text("rejected = [")
    assert (roles(look())["active"], look().faults["rollout"]) == (2, 1)
    assert not following(shelf.model)().roles


def test_with_every_version_deleted_the_one_in_memory_serves_on(shelf):
    look = following(shelf.model)
    look()
    shutil.rmtree(shelf.model)
    lineup = look()
    assert (roles(lineup), lineup.faults["version"]) == ({"active": 3}, 1)
    assert len(lineup.roles["active"].predictor.predict([{}])) == 1


def test_a_version_that_fails_its_warm_up_is_refused_once(shelf):
    def prepare(loaded):
        assert loaded.version != 3

    look = following(shelf.model, prepare)
    first, second = look(), look()
    assert roles(first)["active"] == roles(second)["active"] == 2
    assert (first.events.count("refused"), second.events.count("refused")) == (1, 0)


def test_names_of_a_rejected_version_are_still_accepted(shelf):
    look = following(shelf.model)
    assert "new" not in look().roles["active"].accepted
    (shelf.model / ROLLOUT_FILE).write_text("rejected = [4]")
    shelf.manifest(4).model_copy(update={"accepted": ("new",)}).write(shelf.prepare(4))
    shelf.add(4)
    assert "new" in look().roles["active"].accepted


def test_one_versions_folder_is_served_under_its_models_name(shelf):
    active = following(shelf.model / "2")().roles["active"]
    assert (active.name, active.version) == ("ads", 2)


def test_the_very_next_request_avoids_an_overwritten_version(shelf):
    def use(models):
        assert models.choose().version == 3
        reloading.overwrite(shelf.model / "3" / TABLES_FILE)
        time.sleep(GUARD_SECONDS)
        return models.choose().version, models.choose(3)

    assert with_models(shelf.model, use) == (2, None)


def test_overwriting_is_noticed_even_if_the_files_time_is_put_back(shelf):
    look, path = following(shelf.model / "3"), shelf.model / "3" / TABLES_FILE
    assert look().roles
    before = path.stat()
    reloading.overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not look().roles


def test_a_touched_version_is_checked_again_and_serves(shelf):
    look = following(shelf.model)
    look()
    (shelf.model / "3" / TABLES_FILE).touch()
    assert roles(look())["active"] == 3


def test_a_canary_is_sticky_across_servers_and_as_its_share_grows(shelf):
    def on_canary(share):
        (shelf.model / ROLLOUT_FILE).write_text(f"canary = 3\nshare = {share}")
        keys = [f"user {number}".encode() for number in range(4000)]
        return with_models(
            shelf.model, lambda models: {k for k in keys if models.choose(None, k).version == 3}
        )

    few, many = on_canary(0.1), on_canary(0.5)
    assert few == on_canary(0.1)
    assert few < many
    assert (len(few) / 4000, len(many) / 4000) == pytest.approx((0.1, 0.5), abs=0.025)
