"""One version in memory, and a watch on the files that it is mapped from."""

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dcn import store
from dcn.errors import ModelError
from dcn.manifest import GRAPH_FILE, Manifest
from dcn.predictor import Predictor

Fingerprint = frozenset[tuple[str, int, int, int, int]]


def fingerprint_of(version: Path) -> Fingerprint:
    """Changes whenever a file of the version comes, goes or is written to. Empty if the folder is gone."""
    try:
        with os.scandir(version) as entries:
            stats = {entry.name: entry.stat() for entry in entries if not entry.name.startswith(".")}
    except OSError:
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items())


class MappedFiles:
    """The files behind a version's tables. Writing to one changes scores, and cutting it short is fatal.

    They are held open because only the file itself matters: its name may be deleted or given to another.
    """

    def __init__(self, version: Path, manifest: Manifest) -> None:
        self._files: dict[int, os.stat_result] = {}
        self._checksums: dict[int, str] = {}
        weakref.finalize(self, _close, self._files)
        for name in manifest.files.keys() - store.NEVER_SERVED - {GRAPH_FILE}:
            descriptor = os.open(version / name, os.O_RDONLY)
            self._files[descriptor] = os.fstat(descriptor)
            self._checksums[descriptor] = manifest.files[name].sha256
        self._altered = False

    def altered(self) -> bool:
        """Whether anyone has written to them. Cheap enough to ask between requests."""
        try:
            for descriptor, then in self._files.items():
                now = os.fstat(descriptor)
                if now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size:
                    self._altered = True
        except OSError:  # a network file system has dropped the file
            self._altered = True
        return self._altered

    def recheck(self, pause: store.Pause) -> None:
        """Read again any file that may have been written to and then given its old time back."""
        try:
            for descriptor, then in self._files.items():
                if not self.altered() and (now := os.fstat(descriptor)).st_ctime_ns != then.st_ctime_ns:
                    with open(descriptor, "rb", 0, closefd=False) as file:
                        file.seek(0)
                        if store.checksum(file, pause) != self._checksums[descriptor]:
                            self._altered = True
                    if not self.altered():
                        self._files[descriptor] = now
        except OSError:
            self._altered = True


def _close(descriptors: dict[int, os.stat_result]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


@dataclass(eq=False)
class Loaded:
    predictor: Predictor
    name: str
    version: int
    files: MappedFiles
    accepted: frozenset[str] = frozenset()  # names that some version present takes, less its own features
    extras: dict[str, Any] = field(default_factory=dict)  # whatever the routes keep for each version


def load(
    path: Path, name: str, version: int, fingerprint: Fingerprint, pause: store.Pause = store.no_pause
) -> Loaded:
    """Check the files, open them and replay the stored requests. `fingerprint` was taken before."""
    manifest = store.verify(path, pause)
    files = MappedFiles(path, manifest)
    if fingerprint_of(path) != fingerprint:
        raise ModelError(f"{path} changed while it was being checked")
    predictor = Predictor(path, manifest)
    pause()
    if fingerprint_of(path) != fingerprint:
        raise ModelError(f"{path} changed while it was being opened")
    predictor.replay_checks()
    return Loaded(predictor, name, version, files)
