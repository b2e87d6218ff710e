"""Gives every column of a log a role: the one that the user declared, or else one that fits its values."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dcn.errors import DataError, DcnError, SettingsError
from dcn.files import Log, nearest_column
from dcn.labels import likely_clicks
from dcn_training import kinds
from dcn_training.kinds import Doubt, Verdict
from dcn_training.presets import ROLES
from dcn_training.settings import DataSettings
from dcn_training.survey import Survey, draw_lots

_SAMPLED_ROWS, _SAMPLED_VALUES = 1 << 16, 1 << 22  # of one column, and of all
_SEPARATORS = "|,;"


def infer_columns(
    log: Log, data: DataSettings, on_progress: Callable[[int], None] = lambda rows: None
) -> tuple[DataSettings, dict[str, str]]:
    """The settings with a role for each column, and the reason for each role that was inferred.

    The log is read through only if some column has no role yet. `on_progress` gets each batch's rows.
    """
    data = _respelled(log, data)
    log.split = (*data.multi, *data.separators)
    declared = {name for role in ROLES for name in getattr(data, role)} | {data.label, data.weight, data.time}
    undeclared = [name for name in log.names if name not in declared]
    verdicts = {name: verdict for name in undeclared if (verdict := _implied(log, data, name))}
    unsettled = [name for name in undeclared if name not in verdicts]
    for column in _survey(log, unsettled, str(data.label), on_progress):
        verdict_or_doubt = kinds.by_values(column)
        if isinstance(verdict_or_doubt, Doubt):
            raise _refusal(log, column.name, verdict_or_doubt)
        verdicts[column.name] = verdict_or_doubt
    changes: dict[str, Any] = {
        role: (*getattr(data, role), *(name for name in undeclared if verdicts[name].role == role))
        for role in ROLES
    }
    unsplit = [name for name in data.multi if name not in data.separators and name not in log.lists]
    inferred = {name: verdict.separator for name, verdict in verdicts.items() if verdict.separator}
    changes["separators"] = data.separators | inferred | _separators(log, unsplit)
    log.split = (*changes["multi"], *changes["separators"])
    return data.model_copy(update=changes), {name: verdicts[name].reason for name in undeclared}


def _implied(log: Log, data: DataSettings, name: str) -> Verdict | None:
    if name in data.separators:
        return Verdict("multi", "has a separator")
    if name in data.hashed:
        return Verdict("multi" if name in log.lists else "categorical", "hashed")
    return kinds.by_name(name)


def _survey(log: Log, names: list[str], label: str, on_progress: Callable[[int], None]) -> list[Survey]:
    if not names:
        return []
    columns = [
        Survey(name, min(_SAMPLED_ROWS, _SAMPLED_VALUES // len(names)), name in log.lists) for name in names
    ]
    for batch in log.batches([*names, label]):
        lots = draw_lots(batch.first_row, likely_clicks(batch, len(names)))
        for at, column in enumerate(columns):
            column.add(batch, at, lots)
        on_progress(batch.rows)
    if not columns[0].forms.sum():
        raise DataError(f"{log.files[0]} has no rows")
    return columns


def _separators(log: Log, names: list[str]) -> dict[str, str]:
    """For columns declared multi-valued: the usual separator in the first rows, unless those hold lists."""
    batch = next(log.batches(names), None) if names else None
    found = {}
    for at, name in enumerate(names):
        rows = [batch.cells(at, row) for row in range(min(batch.rows, 2000))] if batch else []
        if batch and all(len(cells) <= 1 for cells in rows):
            texts = [str(batch.raw(cells[0])) for cells in rows if cells]
            found[name] = max(_SEPARATORS, key=lambda separator: sum(separator in text for text in texts))
    return found


def _refusal(log: Log, name: str, doubt: Doubt) -> DcnError:
    """Reads up to the row again, which is cheaper than keeping every row's place."""
    batch = next(batch for batch in log.batches([name]) if doubt.row < batch.first_row + batch.rows)
    row = doubt.row - batch.first_row
    return batch.refusal(0, row, f"{batch.raw(batch.cells(0, row)[0])!r:.60} {doubt.reason}")


def _respelled(log: Log, data: DataSettings) -> DataSettings:
    """Every name as the log spells it."""

    def spelled(name: str, setting: str) -> str:
        found = log.find(name)
        if found is None and setting != "ignore":
            raise SettingsError(f"{setting}: there is no column {name!r}; {nearest_column(name, log.names)}")
        return found or name

    if data.label is None:
        raise SettingsError("give --label, the column that says whether a row was clicked")
    changes: dict[str, Any] = {}
    for setting in ("label", "weight", "time"):
        if (name := getattr(data, setting)) is not None:
            changes[setting] = spelled(name, setting)
    for setting in (*ROLES, "context"):
        changes[setting] = tuple(dict.fromkeys(spelled(name, setting) for name in getattr(data, setting)))
    for setting in ("separators", "hashed", "fixed"):
        changes[setting] = {spelled(name, setting): value for name, value in getattr(data, setting).items()}
    targets = [changes[setting] for setting in ("label", "weight") if setting in changes]
    changes["ignore"] = tuple(name for name in changes["ignore"] if name not in targets)
    roles = {setting: [changes.get(setting)] for setting in ("label", "weight")} | {
        r: changes[r] for r in ROLES
    }
    for name, count in Counter(name for names in roles.values() for name in names if name).items():
        if count > 1:
            both = " and ".join(role for role, names in roles.items() if name in names)
            raise SettingsError(f"column {name!r} is given as {both}, and can only be one of them")
    return data.model_copy(update=changes)
