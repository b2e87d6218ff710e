"""Where compiled loops are kept between runs. This mends two gaps in Numba's own cache.

Numba reads no cache that it cannot also write, so a read-only container would compile at every start.
And it checks only a function's own file, so after an upgrade a loop could keep another file's old code.
"""

import hashlib
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching

_CORE = Path(__file__).parent


@cache
def stamp_of(module: Path) -> bytes:
    """A digest of a source file and of each module of ours whose names it imports, however indirectly."""
    source = module.read_bytes()
    imported = re.findall(r"^from dcn(_\w+)?\.(\w+) import", source.decode(), re.MULTILINE)
    # Imports point one way, so a module that is not the core's is of the same package.
    stamps = [stamp_of((module.parent if own else _CORE) / f"{name}.py") for own, name in imported]
    return hashlib.sha256(b"".join([source, *stamps])).digest()


class _Stamped:
    _py_file: str

    def get_source_stamp(self) -> bytes:
        return stamp_of(Path(self._py_file))


class _ReadOnly(caching.InTreeCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Whatever was compiled when the package was installed will do."""


_PLACES = (
    caching.UserProvidedCacheLocator,
    caching.InTreeCacheLocator,
    caching.UserWideCacheLocator,
    _ReadOnly,
)


class _Finder(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = tuple(type(place.__name__, (_Stamped, place), {}) for place in _PLACES)


class CodeCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache that cannot be read or written only costs the time to compile."""

    _impl_class = _Finder

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a pickle that is damaged, or names a class from before an upgrade
            with suppress(OSError):
                self.flush()

    def save_overload(self, signature: Any, code: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, code)
