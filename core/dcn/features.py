"""The columns that a model reads, and the embedded fields that it derives from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

Kind = Literal["categorical", "numeric", "multi", "timestamp"]

# The first rows of a field's embedding table. Numbers and times have no unknown row.
MISSING_ROW, UNKNOWN_ROW, FIRST_VALUE_ROW = range(3)

# A number's place between two quantiles is rounded to this many steps. Each step has its own row in
# the exported table, so serving needs no interpolation and the number is one more id to gather.
STEPS = 16


class Record(BaseModel):
    """Typed, unchangeable, and intolerant of typos."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Scaling(Record):
    """A number is held between `low` and `high`, and then becomes `±log(1 + |x - centre| / spread)`."""

    low: float
    high: float
    centre: float
    spread: float
    knots: tuple[float, ...] = ()  # quantiles, if the number also has an embedding


class Rates(Record):
    """Shares of rows. They are measured on held-out rows, since no training row is unknown."""

    missing: float = 0.0
    unknown: float = 0.0
    out_of_range: float = 0.0


class Feature(Record):
    name: str
    kind: Kind
    context: bool = False  # usually shared by the candidates of a request
    separator: str | None = None  # of a multi-valued feature that may come as one text
    hashed: bool = False  # values are hashed into `size` rows, with no vocabulary
    size: int = 0  # the number of known values
    scaling: Scaling | None = None
    ever_missing: bool = True  # in training
    rates: Rates = Rates()

    @property
    def salt(self) -> int:
        """Keeps equal texts of different features apart in the one lookup table."""
        return int.from_bytes(hashlib.sha256(self.name.encode()).digest()[:8], "little", signed=True)

    @property
    def has_vocabulary(self) -> bool:
        return self.kind in ("categorical", "multi") and not self.hashed


@dataclass(frozen=True)
class Field:
    """One embedded input. Its ids are `first_row` to `first_row + rows`, in a numbering shared by all."""

    name: str
    feature: int
    first_row: int
    rows: int
    is_list: bool


def fields_of(features: Sequence[Feature]) -> list[Field]:
    fields: list[Field] = []
    first_row = 0
    for index, feature in enumerate(features):
        if feature.kind == "timestamp":
            tables = {f"{feature.name}.hour": 1 + 24, f"{feature.name}.weekday": 1 + 7}
        elif feature.kind == "numeric":
            knots = len(feature.scaling.knots) if feature.scaling else 0
            tables = {feature.name: 2 + (knots - 1) * STEPS} if knots else {}
        else:
            tables = {feature.name: FIRST_VALUE_ROW + feature.size}
        for name, rows in tables.items():
            fields.append(Field(name, index, first_row, rows, feature.kind == "multi"))
            first_row += rows
    return fields
