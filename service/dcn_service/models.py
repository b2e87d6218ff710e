"""The versions that a worker serves. A thread follows the model's folder, and the loop only switches."""

import asyncio
import hashlib
import logging
import os
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from dcn import store
from dcn.errors import ModelError
from dcn.manifest import MANIFEST_FILE, Manifest
from dcn.rollout import Rollout
from dcn_service.background import Background
from dcn_service.loading import Fingerprint, Loaded, fingerprint_of, load
from dcn_service.metrics import Monitor
from dcn_service.settings import ServiceSettings

__all__ = ["Loaded", "ModelSet"]

logger = logging.getLogger(__name__)

GUARD_SECONDS = 0.001  # no request starts on files that were last seen unchanged longer ago than this
RETRY_SECONDS = 60.0  # for a refused version whose files have not changed: the fault may have been ours


@dataclass
class Lineup:
    """Versions by role. `previous` makes a rollback instant, and `staged` can be tried by its number."""

    roles: dict[str, Loaded] = field(default_factory=dict)
    share: float = 0.0
    faults: dict[str, int] = field(default_factory=dict)
    events: list[str] = field(default_factory=list)


class ModelSet:
    """`prepare` warms a version up. It runs off the loop, before the version can be chosen."""

    def __init__(
        self, settings: ServiceSettings, monitor: Monitor, prepare: Callable[[Loaded], None]
    ) -> None:
        self.active: Loaded | None = None
        self.loaded: dict[int, Loaded] = {}
        self._monitor, self._poll_seconds = monitor, settings.poll_seconds
        self.background = Background()
        self._follower = Follower(settings, prepare, self.background.pause)
        self._lineup = Lineup()
        self._canary: Loaded | None = None
        self._guard_due = 0.0
        self._wake = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        return self.active is not None

    async def start(self) -> None:
        """Returns once the versions that take traffic are loaded, or known to be bad."""
        self._switch(await asyncio.to_thread(self._follower.look))
        self._task = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task

    def choose(self, version: int | None = None, routing_key: bytes | None = None) -> Loaded | None:
        """The named version if it is loaded; else the canary for its share of callers; else the active."""
        if (now := time.monotonic()) > self._guard_due:
            self._guard_due = now + GUARD_SECONDS
            self._guard()
        if version is not None:
            return self.loaded.get(version)
        if self._canary and _draw(self._canary.version, routing_key) < self._lineup.share:
            return self._canary
        return self.active

    async def _follow(self) -> None:
        while True:
            self._wake.clear()
            try:
                self._switch(await self.background.run(self._follower.look))
                if not self._follower.settled:
                    continue
            except Exception:  # whatever the folder holds, reloading must outlive it
                logger.exception("The model's folder could not be followed")
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds):  # wait_for can swallow a cancellation
                    await self._wake.wait()

    def _guard(self) -> None:
        for loaded in self.loaded.values():
            if loaded.files.altered():
                self._switch(self._lineup)
                self._wake.set()
                return

    def _switch(self, lineup: Lineup) -> None:
        roles = {role: loaded for role, loaded in lineup.roles.items() if not loaded.files.altered()}
        if "active" not in roles and "previous" in roles:
            roles["active"] = roles.pop("previous")
        before, after = _numbers(self._lineup.roles), _numbers(roles)
        if any(before.get(role) != after.get(role) for role in ("active", "canary")):
            message = f"Serving version {after['active']}" if "active" in roles else "Serving no version"
            logger.info(message, extra=after)
        for event in lineup.events:
            self._monitor.counter("reloads", event)[0] += 1
        self._lineup = Lineup(roles, lineup.share, lineup.faults)
        self.active, self._canary = roles.get("active"), roles.get("canary")
        self.loaded = {loaded.version: loaded for loaded in roles.values()}
        self._monitor.serving(roles, lineup.faults)


def _numbers(roles: dict[str, Loaded]) -> dict[str, int]:
    return {role: loaded.version for role, loaded in roles.items()}


def _draw(canary: int, routing_key: bytes | None) -> float:
    """The same for a key on every replica. Each canary gets other callers, who stay as its share grows."""
    if not routing_key:
        return random.random()
    digest = hashlib.blake2b(routing_key, digest_size=6, salt=canary.to_bytes(8)).digest()
    return int.from_bytes(digest) / 2**48


class Follower:
    """Works out the lineup from the folder, loading what it must. Only one thread uses it at a time."""

    def __init__(
        self, settings: ServiceSettings, prepare: Callable[[Loaded], None], pause: store.Pause
    ) -> None:
        self.settled = False  # whether the last look left nothing to do
        self._prepare, self._give_way = prepare, pause
        self._folder, self._name = Path(os.path.abspath(settings.model)), settings.name  # noqa: PTH100
        self._alone: int | None = None  # the version's number, if the folder is one version's
        self._present: list[int] = []
        self._rollout: Rollout | None = None
        self._held: dict[int, tuple[Fingerprint, Loaded]] = {}
        self._refused: dict[int, tuple[Fingerprint, float]] = {}
        self._names: dict[int, tuple[int, frozenset[str]]] = {}
        self._complaints: dict[object, str] = {}
        self._active: Loaded | None = None
        self._retired: list[Loaded] = []
        self._events: list[str] = []

    def look(self) -> Lineup:
        """A look that changes the active version loads no spare ones, which would delay the switch."""
        self._pause()
        self._retired.clear()  # freed here and not on the loop, since unmapping a large table takes a while
        self._events = []
        readable = self._survey()
        self._pause()
        accepted = self._accepted()
        for number, (_, loaded) in list(self._held.items()):
            if loaded.files.altered():
                logger.error("A loaded version's files were written to", extra={"version": number})
                self._events.append("altered")
                self._retired.append(self._held.pop(number)[1])
        roles: dict[str, Loaded] = {}
        tried: set[int] = set()

        def fill(role: str, numbers: Iterable[int]) -> None:
            for number in numbers:
                if number not in tried:
                    tried.add(number)
                    if loaded := self._open(number, accepted):
                        roles[role] = loaded
                        return

        rollout = self._rollout or Rollout()
        preference = rollout.preference(self._present) if self._rollout else []
        fill("active", preference)
        if "active" not in roles:
            self._without_successor(roles, explain=readable and not preference)
        active = roles.get("active")
        self.settled, self._active = active is self._active, active
        if active:
            self._complaints.pop("active", None)
            tried.add(active.version)
            fill("canary", [rollout.canary] if rollout.canary else [])
            staged = [
                number for number in self._present if number > active.version and number in rollout.staged
            ]
            for role, numbers in (("previous", preference), ("staged", staged[-1:])):
                fill(role, (number for number in numbers if self.settled or number in self._held))
        for number in self._held.keys() - _numbers(roles).values():
            self._retired.append(self._held.pop(number)[1])
        self._refused = {number: refusal for number, refusal in self._refused.items() if number in tried}
        for number in [key for key in self._complaints if isinstance(key, int) and key not in tried]:
            del self._complaints[number]
        # A bad version that a newer good one has replaced is nobody's problem any more.
        pressing = [n for n in self._refused if not active or n >= active.version or n == rollout.canary]
        faults = {"version": len(pressing), "rollout": int(not readable)}
        return Lineup(roles, rollout.share, faults, self._events)

    def _pause(self) -> None:
        """With no version serving, requests gain nothing from it."""
        if self._active:
            self._give_way()

    def _without_successor(self, roles: dict[str, Loaded], *, explain: bool) -> None:
        """Nothing in the folder can serve, so what is in memory serves on, as long as it is unchanged."""
        if self._active:
            self._active.files.recheck(self._pause)
        if self._active and not self._active.files.altered():
            roles["active"] = self._active
            self._refused.setdefault(self._active.version, (frozenset(), 0.0))
        if explain:
            self._complain("active", f"{self._folder} has no version that may serve. Waiting for one.")

    def _survey(self) -> bool:
        """An unreadable rollout leaves the last one in force. With none, a guess could undo a rejection."""
        try:
            if self._alone or store.is_version(self._folder):
                self._alone = store.number_of(self._folder.resolve()) or 1
                self._present, self._rollout = [self._alone], Rollout()
            else:
                self._present, self._rollout = store.survey(self._folder)
        except ModelError as error:
            self._complain("rollout", str(error))
            return False
        self._complaints.pop("rollout", None)
        return True

    def _path(self, number: int) -> Path:
        return self._folder if self._alone else self._folder / str(number)

    def _model_name(self) -> str:
        if self._alone and store.number_of(real := self._folder.resolve()):
            return self._name or real.parent.name
        return self._name or self._folder.name

    def _accepted(self) -> frozenset[str]:
        """The names that any version present takes, so that a rollback never breaks a caller."""
        names = {}
        for number in self._present:
            with suppress(OSError, ModelError):
                changed = (self._path(number) / MANIFEST_FILE).stat().st_ctime_ns
                if number in self._names and self._names[number][0] == changed:
                    names[number] = self._names[number]
                else:
                    manifest = Manifest.read(self._path(number))
                    self._pause()
                    names[number] = changed, frozenset((*manifest.names, *manifest.accepted))
        self._names = names
        return frozenset().union(*(known for _, known in names.values()))

    def _open(self, number: int, accepted: frozenset[str]) -> Loaded | None:
        path = self._path(number)
        fingerprint = fingerprint_of(path)
        refusal, held = self._refused.get(number), self._held.get(number)
        if refusal and refusal[0] == fingerprint and time.monotonic() < refusal[1]:
            return None
        kept = held[1] if held and held[0] == fingerprint else None
        try:
            loaded = kept or load(path, self._model_name(), number, fingerprint, self._pause)
            others = accepted.union(loaded.predictor.manifest.accepted).difference(loaded.predictor.names)
            if loaded is not kept or others != loaded.accepted:
                loaded = replace(loaded, accepted=others, extras={})
                self._pause()
                self._prepare(loaded)
        except Exception as error:  # however a version fails, the others must serve on
            self._refused[number] = fingerprint, time.monotonic() + RETRY_SECONDS
            if self._complain(number, f"Refused version {number}: {error}"):
                self._events.append("refused")
            return None
        if not kept:
            self._events.append("loaded")
            self._retired += [held[1]] if held else []
        self._held[number] = fingerprint, loaded
        self._refused.pop(number, None)
        self._complaints.pop(number, None)
        return loaded

    def _complain(self, subject: object, message: str) -> bool:
        """Log a fault once, not at every look."""
        is_news = self._complaints.get(subject) != message
        if is_news:
            self._complaints[subject] = message
            logger.error(message, extra={"version": subject} if isinstance(subject, int) else {})
        return is_news
