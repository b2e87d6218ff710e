"""Trainers that die, run out of disk or collide must never leave a bad version, nor overwrite one."""

import errno
import itertools
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.command import DCN
from benchmarks.soak.outcome import Outcome
from dcn import DcnError, store
from dcn.manifest import MANIFEST_FILE, Manifest


def publish_copy(model: Path, base: Path, *, staged: bool = False) -> Path:
    """Publish as a trainer does, with the files of the version `base`."""
    manifest = Manifest.read(base)
    with store.drafting(model) as draft:
        for name in manifest.files:
            shutil.copyfile(base / name, draft / name)
        return store.publish(model, draft, manifest, staged=staged)


class Audit:
    """Remembers each version as first seen, to notice one that is bad or has changed."""

    def __init__(self, model: Path) -> None:
        self.model, self.problems = model, []
        self._seen: dict[int, tuple[int, bytes]] = {}

    def look(self) -> None:
        for number in {*store.versions(self.model), *self._seen}:
            path = self.model / str(number)
            try:
                store.verify(path)
                now = path.stat().st_ino, (path / MANIFEST_FILE).read_bytes()
                if self._seen.setdefault(number, now) != now:
                    self.problems.append(f"version {number} was overwritten")
            except DcnError as error:
                self.problems.append(str(error))

    @property
    def leftovers(self) -> list[str]:
        return [path.name for path in self.model.glob(".draft*")]


def every_step(model: Path, base: Path) -> Outcome:
    """Stop a staged publication at each of its file operations: once by SIGKILL, once as if out of space."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # no threads, so it may fork
        return pool.submit(_every_step, model, base).result()


def _every_step(model: Path, base: Path) -> Outcome:
    audit, steps, unclear, went_live = Audit(model), {}, 0, False
    publish_copy(model, base)
    for how in ("killed", "out of space"):
        for step in itertools.count(1):
            if not (pid := os.fork()):
                os._exit(_publish_until(model, base, step, how))
            ending = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            audit.look()
            went_live |= store.active_version(model) != 1
            unclear += ending == 3
            with store.drafting(model):  # clears up, so that every attempt has the same steps
                pass
            if ending == 0:
                steps[f"points at which it was {how}"] = step - 1
                break
    checks = {
        "no version is bad or overwritten": not audit.problems and min(steps.values()) > 10,
        "a version to be staged is never live": not went_live,
        "a full disk is a clear error": not unclear,
        "the next run clears up": not audit.leftovers,
    }
    return Outcome(steps, checks)


def _publish_until(model: Path, base: Path, step: int, how: str) -> int:
    """0 if there were fewer steps, 1 if it got past the fault, 2 for a clear error and 3 for another."""
    seen = 0

    def interrupt(event: str, arguments: tuple) -> None:
        nonlocal seen
        if event in ("open", "os.mkdir", "os.chmod", "os.rename", "os.remove", "os.rmdir", "fcntl.flock"):
            seen += 1
            if seen == step and how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if seen == step:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(interrupt)
    try:
        publish_copy(model, base, staged=True)
    except Exception as error:
        return 2 if isinstance(error, DcnError) else 3
    return int(seen >= step)


def trainers(folder: Path, log: Path, kills: int) -> Outcome:
    """Real runs of `dcn train`: two at once, some killed while they write, and one on a disk too small."""
    model, draw = folder / "ads", random.Random(0)
    audit = Audit(model)

    def command(out: Path) -> list[str]:
        return [*map(str, (DCN, "train", log, "--label", "click", "--stage", "--out", out))]

    def start() -> subprocess.Popen:
        return subprocess.Popen(command(model), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    pair = [start(), start()]
    both = [trainer.wait() for trainer in pair] == [0, 0] and store.versions(model) == [1, 2]
    audit.look()
    killed = 0
    for _ in range(kills):
        earlier, trainer = set(model.glob(".draft*")), start()
        while trainer.poll() is None and not any(
            path.parents[1] not in earlier for path in _drafted_files(model)
        ):
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.2))
        trainer.kill()
        killed += trainer.wait() == -signal.SIGKILL
        audit.look()
    checks = {
        "two trainers at once publish two versions": both,
        "no version is bad or overwritten": not audit.problems and killed > 0,
    }
    figures: dict[str, object] = {"trainers killed while writing": killed}

    (small := folder / "small").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]  # a mount that nothing else can see
    mount = 'mount -t tmpfs -o size=64k tmpfs "$0"'
    if (
        shutil.which("unshare")
        and not subprocess.run([*private, mount, small], capture_output=True).returncode
    ):
        script = mount + ' && { "$@" >&2; echo $?; find "$0" -mindepth 2; }'
        run = subprocess.run(
            [*private, script, small, *command(small / "ads")], capture_output=True, text=True
        )
        clear = bool(re.search("No space left|disk full", run.stderr)) and "Traceback" not in run.stderr
        checks["a full disk is a clear error, and leaves nothing"] = clear and run.stdout.split() == ["1"]
    else:
        figures["a real full disk"] = "not tried, since no file system can be mounted here"
    return Outcome(figures, checks)


def _drafted_files(model: Path) -> list[Path]:
    try:
        return list(model.glob(".draft*/version/*"))
    except FileNotFoundError:  # it was published or cleared in the meantime
        return []
