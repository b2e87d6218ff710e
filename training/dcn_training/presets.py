"""The labels, column names and kinds of well-known public click logs."""

from dcn.parts import folded
from dcn_training.settings import DataSettings

ROLES = ("categorical", "numeric", "multi", "timestamp", "ignore")

_COUNTS = tuple(f"I{number}" for number in range(1, 14))
_HASHES = tuple(f"C{number}" for number in range(1, 27))

_PRESETS = {
    "criteo": DataSettings(label="label", numeric=_COUNTS, categorical=_HASHES),
    "avazu": DataSettings(
        label="click",
        timestamp=("hour",),
        ignore=("id",),
        categorical=(
            *("C1", "banner_pos"),
            *(f"{place}_{part}" for place in ("site", "app") for part in ("id", "domain", "category")),
            *(f"device_{part}" for part in ("id", "ip", "model", "type", "conn_type")),
            *(f"C{number}" for number in range(14, 22)),
        ),
    ),
}


def with_preset(data: DataSettings) -> DataSettings:
    """The settings with their preset's label and kinds, wherever the user has not chosen."""
    if data.preset is None:
        return data
    preset = _PRESETS[data.preset]
    label = data.label or preset.label
    chosen = [label, data.weight, *(name for role in ROLES for name in getattr(data, role))]
    taken = {folded(name) for name in chosen if name}
    roles = {
        role: (*getattr(data, role), *(name for name in getattr(preset, role) if folded(name) not in taken))
        for role in ROLES
    }
    return data.model_copy(update={"label": label, **roles})


def columns_of(data: DataSettings) -> tuple[str, ...] | None:
    """The columns of files that have no header. The label is first."""
    return ("label", *_COUNTS, *_HASHES) if data.preset == "criteo" else None
