"""How loops are compiled, and the few machine operations that they need.

Text is read through raw addresses, because passing arrays between compiled functions counts
references on every call, which costs more than hashing a short id.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from dcn.code_cache import CodeCache

Bytes = NDArray[np.uint8]
Ids = NDArray[np.int32]
Integers = NDArray[np.int64]
Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function, **options: object) -> Function:
    dispatcher = numba.njit(nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # a function with no source file cannot be cached
        dispatcher._cache = CodeCache(function)
    return cast(Function, dispatcher)


def compiled(function: Function) -> Function:
    return _compile(function)


def inlined(function: Function) -> Function:
    """For small steps of a hot loop."""
    return _compile(function, forceinline=True)


def vectorised(function: Function) -> Function:
    """For training arithmetic, where sums may be reordered. Never for encoding."""
    return _compile(function, fastmath={"reassoc", "contract", "arcp", "nsz", "afn"})


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """An operation of one argument, given as the LLVM instructions that `emit` builds."""

    def typed(typing_context: Any, value: Any) -> Any:
        return signature, lambda context, builder, _, arguments: emit(builder, arguments[0])

    return intrinsic(typed)


def _load(builder: Any, address: Any, bits: int) -> Any:
    word = builder.load(builder.inttoptr(address, ir.IntType(bits).as_pointer()), align=1)
    return builder.zext(word, ir.IntType(64))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), arguments)


def emit_prefetch(builder: Any, address: Any) -> Any:
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    shape = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
    builder.call(function, [builder.inttoptr(address, pointer), flag(0), flag(3), flag(1)])
    return address


def _store(bits: int) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        kind = ir.IntType(bits)
        builder.store(builder.trunc(arguments[1], kind), builder.inttoptr(arguments[0], kind.as_pointer()))

    return intrinsic(lambda typing_context, address, value: (numba.void(numba.int64, numba.int64), emit))


_integer = numba.int64(numba.int64)
byte_at: Callable[[int], int] = _operation(_integer, lambda builder, at: _load(builder, at, 8))
half_word_at: Callable[[int], int] = _operation(_integer, lambda builder, at: _load(builder, at, 32))
word_at: Callable[[int], int] = _operation(_integer, lambda builder, at: _load(builder, at, 64))
set_byte: Callable[[int, int], None] = _store(8)
set_word: Callable[[int, int], None] = _store(64)
prefetch: Callable[[int], int] = _operation(_integer, emit_prefetch)
bytes_reversed: Callable[[int], int] = _operation(_integer, lambda builder, word: builder.bswap(word))
float_of_bits: Callable[[int], float] = _operation(
    numba.float64(numba.int64), lambda builder, bits: builder.bitcast(bits, ir.DoubleType())
)
bits_of_float: Callable[[float], int] = _operation(
    numba.int64(numba.float64), lambda builder, real: builder.bitcast(real, ir.IntType(64))
)


@inlined
def address_of(array: NDArray[Any]) -> int:
    """The caller must keep `array` alive, as it does for its own arguments."""
    return int(np.int64(array.ctypes.data))


@inlined
def log(x: float) -> float:
    """For a positive, finite number. Unlike a call to `math.log`, it lets a loop be vectorised."""
    power = (bits_of_float(x) - 0x3FE6A09E667F3BCD) >> 52  # leaves a factor between √½ and √2
    factor = float_of_bits(bits_of_float(x) - (power << 52))
    ratio = (factor - 1) / (factor + 1)
    series = 0.0
    for odd in range(19, 0, -2):  # of the inverse hyperbolic tangent
        series = series * (ratio * ratio) + 1 / odd
    return power * math.log(2) + 2 * ratio * series
