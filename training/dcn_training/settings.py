"""Every setting of a training run. None means that the recipe chooses from the data."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from dcn.errors import SettingsError
from dcn.features import Record

Share = Annotated[float, Field(gt=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
Separator = Annotated[str, Field(pattern=r"^[\x00-\x7f]$")]
Cross = Literal["vector", "matrix", "low-rank", "mixture", "gated", "none"]


class DataSettings(Record):
    label: str | None = None
    preset: Literal["criteo", "avazu"] | None = None
    task: Literal["binary", "multiclass"] | None = None
    categorical: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    multi: tuple[str, ...] = ()
    timestamp: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    context: tuple[str, ...] = ()
    separators: dict[str, Separator] = {}  # multi-valued columns that come as one text
    hashed: dict[str, Annotated[int, Field(gt=0, lt=2**30)]] = {}  # column: buckets
    fixed: dict[str, str | int | float | bool] = {}  # column: its value when serving
    weight: str | None = None
    time: str | None = None
    negatives_kept: Share = 1.0  # the share of negatives that the log was sampled down to
    valid_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1


class FeatureSettings(Record):
    min_count: PositiveInt = 2
    max_vocabulary: PositiveInt = 10_000_000  # for each feature
    numeric: Literal["quantile", "scalar"] = "quantile"
    quantiles: Annotated[int, Field(ge=2, le=1024)] = 48
    expire_after: PositiveInt = 30  # warm starts in a row that a value may go unseen


class ModelSettings(Record):
    cross: Cross = "vector"
    cross_layers: PositiveInt = 3
    structure: Literal["parallel", "stacked"] = "parallel"
    rank: PositiveInt = 32
    experts: PositiveInt = 4
    deep: tuple[PositiveInt, ...] = (256, 128)
    embedding_dim: PositiveInt | Literal["paper"] = 16
    one_hot: NonNegativeInt = 0  # categories with at most this many values are not embedded
    batch_norm: bool = True
    dropout: Dropout = 0.1


class TrainingSettings(Record):
    epochs: PositiveInt | None = None
    patience: PositiveInt = 3
    batch_size: Annotated[int, Field(ge=2)] | None = None
    learning_rate: PositiveFloat = 0.003
    embedding_prior: NonNegativeFloat = 50.0
    sample_negatives: Share = 1.0  # the share of the log's negatives to train on
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    arithmetic: Literal["auto", "float32", "bfloat16"] = "auto"
    threads: PositiveInt | None = None


class ExportSettings(Record):
    precision: Literal["auto", "float32", "int8"] = "auto"
    calibrate: bool = True


class Settings(Record):
    data: DataSettings = DataSettings()
    features: FeatureSettings = FeatureSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    export: ExportSettings = ExportSettings()

    @classmethod
    def parse(cls, tables: Mapping[str, Any], source: str = "settings") -> "Settings":
        try:
            return cls.model_validate(tables)
        except ValidationError as error:
            first = error.errors()[0]
            problem = "is not a setting" if first["type"] == "extra_forbidden" else first["msg"].lower()
            raise SettingsError(f"{source}: {'.'.join(map(str, first['loc'][:2]))}: {problem}") from None

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            return cls.parse(tomllib.loads(path.read_text(encoding="utf-8-sig")), str(path))
        except (OSError, ValueError) as error:
            raise SettingsError(f"{path}: {error}") from None

    def overruled_by(self, other: "Settings") -> "Settings":
        """These settings, but for those that `other` was given. A column keeps only its newest role."""
        tables, changes = self.model_dump(exclude_unset=True), other.model_dump(exclude_unset=True)
        data, new = tables.setdefault("data", {}), changes.pop("data", {})
        roles = ("categorical", "numeric", "multi", "timestamp", "ignore")
        moved = {name for role in roles for name in new.get(role, ())}
        for role in roles:
            data[role] = [name for name in data.get(role, ()) if name not in moved] + list(new.pop(role, ()))
        for option in ("separators", "hashed"):
            data[option] = {name: value for name, value in data.get(option, {}).items() if name not in moved}
        data.update(new)
        for section, values in changes.items():
            tables.setdefault(section, {}).update(values)
        return self.parse(tables)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(exclude_none=True))
