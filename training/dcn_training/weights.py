"""A model as training holds it, and its unfolded form on disk, from which a warm start continues."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from dcn.compiled import Integers, Singles
from dcn.encoder import Encoded
from dcn.errors import ModelError
from dcn.features import FIRST_VALUE_ROW, Feature, fields_of
from dcn.manifest import VALUES_FILE, WEIGHTS_FILE, Label, Manifest
from dcn.vocabulary import build_index, find_rows
from dcn_training.counting import SCHEMA
from dcn_training.network import Network
from dcn_training.settings import ModelSettings, Settings
from dcn_training.tables import Table, embed


@dataclass
class Schema:
    """What was fitted before any weight was: all that the encoder needs."""

    label: Label
    features: tuple[Feature, ...]
    values: Any  # an Arrow table in the form of `counting.SCHEMA`

    @cached_property
    def value_starts(self) -> Integers:
        """Where each feature's values start and end among `values`."""
        return np.searchsorted(self.values["feature"].to_numpy(), np.arange(len(self.features) + 1))

    def values_of(self, feature: int) -> Any:
        return self.values[self.value_starts[feature] : self.value_starts[feature + 1]]

    @cached_property
    def index(self) -> Integers:
        ranks = np.arange(len(self.values)) - self.value_starts[self.values["feature"].to_numpy()]
        return build_index(np.array(self.values["key"]), (FIRST_VALUE_ROW + ranks).astype(np.int32))


@dataclass
class Model:
    schema: Schema
    tables: list[Table]
    network: Network
    click_rate: float = 0.5  # what the tables' statistics are measured against

    @classmethod
    def blank(cls, schema: Schema, settings: ModelSettings) -> "Model":
        features = schema.features
        tables = [Table.blank(field, features[field.feature], settings) for field in fields_of(features)]
        return cls(schema, tables, _network_for(schema, tables, settings))

    def extended(self, schema: Schema, settings: ModelSettings) -> "Model":
        """A copy for a newer vocabulary: known values keep their weights, and new ones start at zero."""
        tables = []
        for field, old in zip(fields_of(schema.features), self.tables, strict=True):
            source = np.arange(len(old.weights))
            if schema.features[field.feature].has_vocabulary:
                rows = find_rows(self.schema.index, np.array(schema.values_of(field.feature)["key"]))
                known = np.where(rows >= FIRST_VALUE_ROW, rows, -1 if not old.frozen else rows)
                source = np.concatenate([source[:FIRST_VALUE_ROW], known, source[old.field.rows :]])
            weights = _rows_or_zeros(old.weights, source)
            tallies = _rows_or_zeros(old.tallies, source[: field.rows]) if len(old.tallies) else old.tallies
            tables.append(Table(field, weights, tallies, old.stepped, old.frozen))
        network = _network_for(schema, tables, settings)
        network.load_state_dict(self.network.state_dict())
        return Model(schema, tables, network, self.click_rate)

    @cached_property
    def vectors(self) -> list[Singles]:
        """For each field, the vector of each id. Ask only once the tables are final."""
        return [table.vectors(self.click_rate) for table in self.tables]

    def inputs(self, encoded: Encoded) -> tuple[torch.Tensor, torch.Tensor]:
        device = self.network.fill.device
        embedded = embed([table.field for table in self.tables], self.vectors, encoded)
        return embedded.to(device), torch.from_numpy(encoded.numbers).to(device)

    @torch.no_grad()
    def logits(self, encoded: Encoded) -> Singles:
        logits: Singles = self.network.eval()(*self.inputs(encoded)).float().cpu().numpy()
        return logits

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {
            f"network.{name}": tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()
        }
        for at, table in enumerate(self.tables):
            arrays[f"table.{at}.weights"], arrays[f"table.{at}.tallies"] = table.weights, table.tallies
        return arrays | {"click_rate": np.array([self.click_rate])}

    @classmethod
    def from_arrays(cls, schema: Schema, settings: ModelSettings, arrays: dict[str, NDArray[Any]]) -> "Model":
        tables = []
        for at, field in enumerate(fields_of(schema.features)):
            kind = schema.features[field.feature].kind
            weights, tallies = arrays[f"table.{at}.weights"], arrays[f"table.{at}.tallies"]
            frozen = kind in ("categorical", "multi") and not len(tallies)
            tables.append(Table(field, weights, tallies, kind == "numeric", frozen))
        network = _network_for(schema, tables, settings)
        network.load_state_dict(
            {name: torch.tensor(arrays[f"network.{name}"]) for name in network.state_dict()}
        )
        return cls(schema, tables, network.eval(), float(arrays["click_rate"][0]))

    def save(self, version: Path, extra: dict[str, NDArray[Any]]) -> None:
        names = pa.array([feature.name for feature in self.schema.features])
        named = pa.DictionaryArray.from_arrays(self.schema.values["feature"].combine_chunks(), names)
        values = self.schema.values.set_column(1, "feature", named).select([1, 2, 3, 4, 0])
        pq.write_table(values, version / VALUES_FILE, compression="zstd", use_dictionary=["feature"])
        save_arrays(self.arrays() | extra, version / WEIGHTS_FILE)

    @classmethod
    def load(cls, version: Path, manifest: Manifest) -> "Model":
        features = (*manifest.features, *manifest.fixed)
        try:
            arrays, values = load_file(version / WEIGHTS_FILE), pq.read_table(version / VALUES_FILE)
        except (OSError, SafetensorError, pa.ArrowException) as error:
            raise ModelError(f"{version} cannot be continued from: {error}") from None
        sizes = [feature.size * feature.has_vocabulary for feature in features]
        numbered = pa.array(np.repeat(np.arange(len(features), dtype=np.int32), sizes))
        values = values.set_column(0, "feature", numbered).select(SCHEMA.names).cast(SCHEMA)
        settings = Settings.parse(manifest.settings).model
        return cls.from_arrays(Schema(manifest.label, features, values), settings, arrays)


def save_arrays(arrays: dict[str, NDArray[Any]], path: Path) -> None:
    try:
        save_file({name: np.require(array, requirements="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:  # it wraps a full disk in its own type
        raise OSError(f"{path}: {error}") from None


def load_network(version: Path) -> tuple[Network, list[Singles]]:
    """A published version in PyTorch: its network, and for each field the vector of each id."""
    model = Model.load(version, Manifest.read(version))
    return model.network, model.vectors


def _network_for(schema: Schema, tables: Sequence[Table], settings: ModelSettings) -> Network:
    numbers = sum(feature.kind == "numeric" for feature in schema.features)
    outputs = 1 if schema.label.task == "binary" else len(schema.label.classes)
    return Network(sum(table.width for table in tables), numbers, outputs, settings)


def _rows_or_zeros(array: Singles, rows: Integers) -> Singles:
    taken = array.take(rows, axis=0)
    taken[rows < 0] = 0
    return taken
