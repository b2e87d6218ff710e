"""Every mistake a user can make ends in one of these, with a message that names the cause."""


class DcnError(Exception):
    """The root of the tree: commands print the message and exit, with no traceback."""


class SettingsError(DcnError):
    """A flag, variable or settings file is wrong."""


class DataError(DcnError):
    """A log cannot be read or trained on."""


class ModelError(DcnError):
    """A model folder is missing, damaged or of a newer format."""


class BadValue(DcnError):
    """One value cannot be used. `row` is None when it came in the context."""

    def __init__(self, reason: str, feature: str, row: int | None, place: str | None = None) -> None:
        place = place or ("context" if row is None else f"row {row}")
        super().__init__(f"{place}, {feature!r}: {reason}")
        self.reason = reason
        self.feature = feature
        self.row = row


class ListTooLong(BadValue):
    """A list is past the size limit."""
