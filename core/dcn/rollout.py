"""`rollout.toml`: which of a model's versions may take traffic. Every server of the folder follows it."""

import tomllib
from collections.abc import Iterable
from pathlib import Path

import tomli_w
from pydantic import Field, PositiveInt, ValidationError

from dcn.errors import ModelError
from dcn.features import Record

ROLLOUT_FILE = "rollout.toml"


class Rollout(Record):
    pinned: PositiveInt | None = None
    staged: tuple[PositiveInt, ...] = ()
    rejected: tuple[PositiveInt, ...] = ()
    canary: PositiveInt | None = None
    share: float = Field(default=0.0, ge=0, le=1)  # of the requests, which the canary takes

    @classmethod
    def read(cls, model: Path) -> "Rollout":
        path = model / ROLLOUT_FILE
        try:
            stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            if not stored:  # what a copy looks like at its start; it must not bring rejected versions back
                raise ModelError(f"{path} is empty. Delete it to let the newest version serve.")
            return cls.model_validate(stored)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except ValidationError as error:
            first = error.errors()[0]
            raise ModelError(f"{path} is damaged: {first['loc'][0]}: {first['msg']}") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"{path} cannot be read: {error}") from None

    def toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    @property
    def named(self) -> set[int]:
        return {*self.staged, *self.rejected, *filter(None, (self.pinned, self.canary))}

    def preference(self, versions: Iterable[int]) -> list[int]:
        """The versions that may be active, best first. Behind a pin stand only older ones."""
        held_back = {*self.staged, *self.rejected, self.canary}
        free = sorted(set(versions) - held_back, reverse=True)
        if self.pinned is None:
            return free
        return [self.pinned, *(version for version in free if version < self.pinned)]

    def stage(self, version: int) -> "Rollout":
        freed = self.promote(version)
        return freed.model_copy(update={"staged": tuple(sorted({*freed.staged, version}))})

    def promote(self, version: int) -> "Rollout":
        """Lift whatever holds a version back."""
        is_canary = self.canary == version
        return Rollout(
            pinned=self.pinned,
            staged=tuple(other for other in self.staged if other != version),
            rejected=tuple(other for other in self.rejected if other != version),
            canary=None if is_canary else self.canary,
            share=0.0 if is_canary else self.share,
        )

    def reject(self, version: int) -> "Rollout":
        freed = self.promote(version)
        pinned = None if self.pinned == version else self.pinned
        return freed.model_copy(
            update={"pinned": pinned, "rejected": tuple(sorted({*freed.rejected, version}))}
        )

    def pin(self, version: int | None) -> "Rollout":
        """A pin outranks the rest without erasing it, so unpinning goes back to how things were."""
        base = self.stage(version) if version is not None and version == self.canary else self
        return base.model_copy(update={"pinned": version})

    def with_canary(self, version: int, share: float) -> "Rollout":
        """A canary that this one displaces is staged, since nobody has promoted it."""
        base = self.stage(self.canary) if self.canary is not None else self
        return base.promote(version).model_copy(update={"canary": version, "share": share})
