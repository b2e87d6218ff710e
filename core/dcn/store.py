"""A model's folder: numbered versions that never change, and the one rule for which is active."""

import fcntl
import hashlib
import io
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dcn.errors import ModelError
from dcn.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    REPORT_FILE,
    VALUES_FILE,
    WEIGHTS_FILE,
    FileRecord,
    Manifest,
)
from dcn.rollout import ROLLOUT_FILE, Rollout

logger = logging.getLogger(__name__)
T = TypeVar("T")

NEVER_SERVED = frozenset({WEIGHTS_FILE, REPORT_FILE, VALUES_FILE})
_LOCK_FILE = ".lock"
_LAST_FILE = ".last-version"  # so that a deleted version's number is not given to another model
_SCRATCH = ".draft-"
_NUMBER = re.compile(r"[1-9][0-9]{0,14}")
_STRETCH_BYTES = 1 << 17

Pause = Callable[[], None]  # for a server whose cores also answer requests


def no_pause() -> None:
    pass


def number_of(version: Path | os.DirEntry[str]) -> int | None:
    return int(version.name) if _NUMBER.fullmatch(version.name) else None


def is_version(path: Path) -> bool:
    """Whether `path` is one version's folder, rather than a model's."""
    return os.path.isfile(path / MANIFEST_FILE)  # noqa: PTH113 (Path.is_file raises if it may not look)


def versions(model: Path) -> list[int]:
    """The numbers of the version folders, whole or not, in rising order."""
    try:
        with os.scandir(model) as entries:  # it tells folders from files with no further system call
            return sorted(number for entry in entries if (number := number_of(entry)) and entry.is_dir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ModelError(f"{model} cannot be listed: {error.strerror}") from None


def survey(model: Path) -> tuple[list[int], Rollout]:
    """In this order, since a version is staged before it appears: the other could miss that it is."""
    return versions(model), Rollout.read(model)


def verify(version: Path, pause: Pause = no_pause) -> Manifest:
    """The manifest of a version whose files are all there and unchanged."""
    manifest = Manifest.read(version)
    if GRAPH_FILE not in manifest.files:
        raise ModelError(f"{version / MANIFEST_FILE} is damaged: it does not list {GRAPH_FILE}")
    try:
        for name, record in manifest.files.items():  # sizes first: they settle a copy under way at once
            if (size := (version / name).stat().st_size) != record.size:
                raise ModelError(f"{version / name} has {size} bytes, not {record.size}")
        for name, record in manifest.files.items():
            if name not in NEVER_SERVED and _record_of(version / name, pause) != record:
                raise ModelError(f"{version / name} has changed since it was published: wrong checksum")
    except OSError as error:
        raise ModelError(f"{error.filename or version} cannot be read: {error.strerror}") from None
    return manifest


def checksum(file: io.FileIO, pause: Pause) -> str:
    """SHA-256, with a `pause` after each short stretch."""
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_STRETCH_BYTES))
    while size := file.readinto(buffer):
        digest.update(buffer[:size])
        pause()
    return digest.hexdigest()


def open_active(model_or_version: Path, open_version: Callable[[Path], T]) -> T:
    """Open one version's folder, or a model's active version, or else the last good one before that."""
    if is_version(model_or_version):
        return open_version(model_or_version)
    if not model_or_version.is_dir():
        raise ModelError(f"{model_or_version} is not a model's folder. `dcn train --out` makes one.")
    return _first_good(model_or_version, *survey(model_or_version), open_version)


def active_version(model: Path, rollout: Rollout | None = None) -> int | None:
    """The version that servers choose, as far as its files tell: now, or if `rollout` were written."""
    present = versions(model)
    for number in (rollout or Rollout.read(model)).preference(present):
        with suppress(ModelError):
            verify(model / str(number))
            return number
    return None


def _first_good(model: Path, present: list[int], rollout: Rollout, open_version: Callable[[Path], T]) -> T:
    faults: list[ModelError] = []
    for number in rollout.preference(present):
        try:
            opened = open_version(model / str(number))
        except ModelError as error:
            faults.append(error)
            continue
        for fault in faults:
            logger.warning("Using version %d, because %s", number, fault)
        return opened
    if faults:
        raise ModelError(f"{model} has no good version: {faults[0]}")
    if present:
        raise ModelError(f"{model} has no active version: each is held back. See `dcn rollout --promote`.")
    raise ModelError(f"{model} has no version yet, and no {MANIFEST_FILE}. `dcn train --out` makes one.")


@contextmanager
def drafting(model: Path) -> Iterator[Path]:
    """A hidden folder in which to write a version. It is gone afterwards, unless it was published."""
    if is_version(model):
        raise ModelError(f"{model} is one version, which never changes. Give the model's folder.")
    with _writing(model):
        model.mkdir(parents=True, exist_ok=True)
        with _scratch(model) as scratch:
            (scratch / "version").mkdir()
            yield scratch / "version"


def publish(model: Path, draft: Path, manifest: Manifest, *, staged: bool) -> Path:
    """Make a draft the next version, all at once. A crash at any point leaves no part of it in sight."""
    with _writing(model):
        names = sorted(path.name for path in draft.iterdir() if path.name != MANIFEST_FILE)
        manifest.model_copy(update={"files": {name: _record_of(draft / name) for name in names}}).write(draft)
        for path in draft.iterdir():
            path.chmod(0o444)  # servers often run as another user
            _sync(path)
        draft.chmod(0o755)
        _sync(draft)
        with _locked(model / _LOCK_FILE):
            rollout = Rollout.read(model)
            taken = [number_of(path) or 0 for path in model.iterdir()]
            number = 1 + max(_last_number(model), *taken, *rollout.named)
            _replace(model / _LAST_FILE, f"{number}\n")
            if staged:
                _replace(model / ROLLOUT_FILE, rollout.stage(number).toml())
            version = draft.rename(model / str(number))  # fails rather than replace a folder with files
            _sync(model)
    return version


def change_rollout(model: Path, change: Callable[[Rollout], Rollout]) -> Rollout:
    """Rewrite `rollout.toml` without losing what a trainer stages at the same moment."""
    with _writing(model), _locked(model / _LOCK_FILE):
        rollout = change(Rollout.read(model))
        _replace(model / ROLLOUT_FILE, rollout.toml())
    return rollout


def prune(model: Path, keep: int) -> list[int]:
    """Delete all but the newest `keep` versions and those that the rollout needs. Returns the deleted."""
    with _writing(model), _scratch(model) as scratch, _locked(model / _LOCK_FILE):
        present, rollout = survey(model)
        active = active_version(model, rollout)
        if active is None:
            raise ModelError(f"{model} has no good active version, so nothing was deleted")
        waiting = [number for number in rollout.staged if number > active]
        after_unpinning = active_version(model, rollout.pin(None)) if rollout.pinned else None
        needed = {active, after_unpinning, rollout.pinned, rollout.canary, *waiting}
        old = [number for number in present[: max(len(present) - keep, 0)] if number not in needed]
        _replace(model / _LAST_FILE, f"{max(_last_number(model), *present)}\n")
        for number in old:
            (model / str(number)).rename(scratch / str(number))  # nobody sees it half deleted
    return old


@contextmanager
def _writing(model: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "" if error.errno else ". Is the disk full?"  # NumPy reports a short write with no cause
        raise ModelError(f"{model} could not be written to: {error}{hint}") from None


@contextmanager
def _scratch(model: Path) -> Iterator[Path]:
    """A hidden folder, locked while its process lives. Those of dead processes are removed."""
    with _locked(model / _LOCK_FILE):
        for other in model.glob(_SCRATCH + "*"):
            if not _in_use(other):
                shutil.rmtree(other, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=model))
        lock = (scratch / _LOCK_FILE).open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        yield scratch
    finally:
        lock.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _in_use(scratch: Path) -> bool:
    try:
        with (scratch / _LOCK_FILE).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The kernel frees a dead process's lock. The file goes too, so that the next user can be anyone."""
    while True:
        with path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(lock.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # the holder removed it while we waited
                continue
            try:
                yield
            finally:
                path.unlink()
            return


def _last_number(model: Path) -> int:
    try:
        return int((model / _LAST_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return 0


def _replace(path: Path, text: str) -> None:
    """Readers see the old text or the new. The caller holds the model's lock."""
    temporary = path.with_name(".replacement")
    temporary.unlink(missing_ok=True)
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.chmod(0o644)
        _sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(path.parent)


def _record_of(path: Path, pause: Pause = no_pause) -> FileRecord:
    with path.open("rb", 0) as file:
        return FileRecord(sha256=checksum(file, pause), size=file.tell())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
