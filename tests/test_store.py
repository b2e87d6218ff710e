"""Listing, checking, publishing and pruning versions, and the rollout that says which is active."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.soak.publishing import every_step, publish_copy
from benchmarks.soak.reloading import DAMAGES
from commands import dcn
from dcn import ModelError, Predictor, store
from dcn.manifest import GRAPH_FILE, TABLES_FILE, Manifest
from dcn.rollout import ROLLOUT_FILE, Rollout
from shelves import demo_shelf


@pytest.fixture
def model(tmp_path, demo_model):
    """Versions 1 to 4."""
    for number in range(1, 5):
        shutil.copytree(demo_model / "1", tmp_path / "ads" / str(number), copy_function=shutil.copyfile)
    return tmp_path / "ads"


def rollout(model, *flags):
    return dcn("rollout", model, *flags, "--json").json()


def test_only_folders_with_plain_numbers_are_versions(tmp_path):
    for name in ("10", "9", "0", "007", "2.bak", ".draft-1", "٣", "lost+found"):
        (tmp_path / name).mkdir()
    (tmp_path / "11").write_text("a file")
    assert store.versions(tmp_path) == [9, 10]


@pytest.mark.parametrize(("damage", "name"), DAMAGES)
def test_a_damaged_version_is_named_and_passed_over(model, damage, name, caplog):
    damage(model / "4" / name)
    with pytest.raises(ModelError, match=f"{name}|newer dcn"):
        store.verify(model / "4")
    assert Predictor.load(model).path == model / "3"
    assert "Using version 3" in caplog.text


def test_a_version_that_misses_its_stored_scores_is_passed_over(tmp_path, demo_model):
    shelf = demo_shelf(tmp_path, demo_model, 1, 2)
    shelf.manifest(2).model_copy(update={"checks": shelf.manifest(1).checks}).write(shelf.model / "2")
    assert Predictor.load(shelf.model).path.name == "1"


def test_a_published_version_is_read_only_and_readable_by_all(tmp_path, demo_model):
    previous = os.umask(0o077)
    try:
        version = publish_copy(tmp_path, demo_model / "1", staged=True)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in version.iterdir()} == {0o444}
    assert stat.S_IMODE(version.stat().st_mode) == 0o755
    assert stat.S_IMODE((tmp_path / ROLLOUT_FILE).stat().st_mode) == 0o644


def test_a_number_is_never_used_twice(model, demo_model):
    assert publish_copy(model, demo_model / "1").name == "5"
    shutil.rmtree(model / "5")
    assert publish_copy(model, demo_model / "1").name == "6"
    (model / ROLLOUT_FILE).write_text("rejected = [9]")
    assert publish_copy(model, demo_model / "1").name == "10"


def test_publishers_at_once_each_get_a_number_and_a_place_in_the_rollout(tmp_path, demo_model):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda _: publish_copy(tmp_path, demo_model / "1", staged=True), range(16)))
    assert sorted(int(path.name) for path in paths) == list(Rollout.read(tmp_path).staged) == [*range(1, 17)]
    assert all(store.verify(path) for path in paths)


def test_a_crash_or_a_full_disk_at_any_step_leaves_no_bad_version(tmp_path, demo_model):
    manifest = Manifest.read(demo_model / "1")
    manifest.model_copy(update={"files": {GRAPH_FILE: manifest.files[GRAPH_FILE]}}).write(tmp_path)
    shutil.copy(demo_model / "1" / GRAPH_FILE, tmp_path)  # each further file would only repeat the steps
    assert not every_step(tmp_path / "ads", tmp_path).failed


def test_nothing_is_published_into_a_version(model):
    with pytest.raises(ModelError, match="never changes"), store.drafting(model / "1"):
        pass


def test_rejecting_rolls_back_without_freezing_later_versions(model, demo_model):
    assert rollout(model, "--reject", 4)["active"] == 3
    publish_copy(model, demo_model / "1")
    assert rollout(model)["active"] == 5


def test_a_staged_version_waits_for_its_promotion(model, demo_model):
    publish_copy(model, demo_model / "1", staged=True)
    assert rollout(model)["active"] == 4
    assert rollout(model, "--promote", 5)["active"] == 5


def test_a_pin_holds_until_it_is_lifted(model):
    assert rollout(model, "--pin", 2)["active"] == 2
    assert "is pinned" in dcn("rollout", model, "--promote", 4).err
    (model / "2" / TABLES_FILE).unlink()
    assert rollout(model)["active"] == 1  # never one that the pin was keeping out
    assert rollout(model, "--unpin")["active"] == 4


def test_a_canary_is_not_active_and_one_that_is_displaced_does_not_go_live(model):
    state = rollout(model, "--canary", 4, "--share", 0.25)
    assert (state["active"], state["canary"], state["share"]) == (3, 4, 0.25)
    state = rollout(model, "--canary", 3)
    assert (state["active"], state["canary"], state["staged"]) == (2, 3, [4])
    state = rollout(model, "--promote", 3)
    assert (state["active"], state["canary"], state["share"]) == (3, None, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pin", 9], "no version 9"),
        (["--pin", 1, "--reject", 2], "one of"),
        (["--share", 0.1], "goes with --canary"),
        (["--canary", 4, "--share", 10], "between 0 and 1"),
        (["--canary", 4, "--share", "nan"], "between 0 and 1"),
        (["--reject", 4], "no version to serve"),
        (["--canary", 4], "no version to serve"),
    ],
)
def test_a_mistaken_rollout_changes_nothing(model, flags, message):
    (model / ROLLOUT_FILE).write_text("rejected = [1, 2, 3]")
    result = dcn("rollout", model, *flags, status=1)
    assert message in result.err
    assert (model / ROLLOUT_FILE).read_text() == "rejected = [1, 2, 3]"


@pytest.mark.parametrize("text", ["", "pinned = [", "rejectd = [4]", "share = 2", "pinned = 0"])
def test_a_broken_rollout_is_an_error_and_not_a_guess(model, text):
    (model / ROLLOUT_FILE).write_text(text)
    with pytest.raises(ModelError, match=ROLLOUT_FILE):
        Predictor.load(model)


@pytest.mark.parametrize(
    ("text", "keep", "kept"),
    [
        ("staged = []", 2, [3, 4]),
        ("staged = []", 0, [4]),
        ("staged = []", 9, [1, 2, 3, 4]),
        ("rejected = [3, 4]", 1, [2, 4]),
        ("pinned = 1\nrejected = [4]", 0, [1, 3]),
        ("staged = [1, 3]\ncanary = 4", 0, [2, 3, 4]),
    ],
)
def test_prune_keeps_what_the_rollout_needs(model, text, keep, kept):
    (model / ROLLOUT_FILE).write_text(text)
    dcn("prune", model, "--keep", keep)
    assert store.versions(model) == kept


def test_prune_keeps_the_good_version_behind_a_damaged_one(model):
    (model / "4" / TABLES_FILE).unlink()
    assert store.prune(model, 1) == [1, 2]
