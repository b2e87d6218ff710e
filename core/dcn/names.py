"""What to say about a name that is not known."""

import difflib
from collections.abc import Iterable

_LONGEST_SHOWN = 100


def shortened(name: object) -> str:
    """A caller's text, short enough and valid enough to repeat in a reply."""
    text = str(name)
    text = text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "…"
    return text.encode(errors="backslashreplace").decode()


def unknown_name(name: object, known: Iterable[str], what: str = "feature") -> str:
    """Such as "unknown feature 'contry'; did you mean 'country'?"."""
    shown = shortened(name)
    folded = {other.casefold(): other for other in known}
    nearest = difflib.get_close_matches(shown.strip().casefold(), folded, n=1, cutoff=0.4)
    return f"unknown {what} {shown!r}" + (f"; did you mean {folded[nearest[0]]!r}?" if nearest else ".")
