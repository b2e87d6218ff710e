"""Sixteen float32 side by side, for compiled loops over short rows.

Left to itself, the compiler spends longer setting up a loop over an embedding than running it, and
knows no bfloat16. Here an array of uint16 holds bfloat16. A row's columns must be adjacent in memory.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from dcn.compiled import Singles, address_of, emit_call, emit_prefetch, inlined

LANES = 16
AHEAD = 16  # rows that are asked for before they are needed

Lanes = Any  # has `+`, `-` and `*`, with other lanes or with a number
Matrix = NDArray[Any]  # of float32 or bfloat16

_INDEX = ir.IntType(32)
FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INDEX, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


def matrix_of(tensor: torch.Tensor) -> Matrix:
    """A host tensor's own memory, as these loops take it."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


@inlined
def aligned(floats: Singles) -> Singles:
    """All but `LANES` of them, from the start of a cache line."""
    return floats[-address_of(floats) // 4 % LANES :][: len(floats) - LANES]


class _LanesType(numba.types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Lanes")


LANES_TYPE = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INDEX(0))
    return builder.shuffle_vector(vector, vector, _WORDS(None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return (
        value if kind == LANES_TYPE else repeated(builder, context.cast(builder, value, kind, numba.float32))
    )


def _place(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any, Any]:
    """The stored type, the address of `matrix[row, column]`, whether all lanes fit the row, and which do."""
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, arguments[0])
    row, column = (context.cast(builder, arguments[at], signature.args[at], numba.intp) for at in (1, 2))
    stored = _HALVES if kind.dtype == numba.uint16 else FLOATS
    size = row.type(kind.dtype.bitwidth // 8)
    offset = builder.add(
        builder.mul(row, builder.extract_value(matrix.strides, 0)), builder.mul(column, size)
    )
    address = cgutils.pointer_add(builder, matrix.data, offset, stored.as_pointer())
    left = builder.trunc(builder.sub(builder.extract_value(matrix.shape, 1), column), _INDEX)
    within = builder.icmp_signed("<", _WORDS(list(range(LANES))), repeated(builder, left))
    return stored, address, builder.icmp_signed(">=", left, _INDEX(LANES)), within


def _suffix(stored: Any) -> str:
    return f"v{LANES}{'i16' if stored == _HALVES else 'f32'}.p0"


def _read(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored, address, whole, within = _place(context, builder, signature, arguments)
        slot = cgutils.alloca_once(builder, stored)
        with builder.if_else(whole, likely=True) as (plainly, masked):  # few processors mask at no cost
            with plainly:
                builder.store(builder.load(address, align=2), slot)
            with masked:
                name = f"llvm.masked.load.{_suffix(stored)}"
                builder.store(
                    emit_call(builder, name, stored, address, _INDEX(2), within, stored(None)), slot
                )
        if stored == FLOATS:
            return builder.load(slot)
        return builder.bitcast(builder.shl(builder.zext(builder.load(slot), _WORDS), _WORDS(16)), FLOATS)

    return LANES_TYPE(matrix, row, column), emit


def _rounded(builder: Any, lanes: Any) -> Any:
    """The bits of the nearest bfloat16. A tie goes to the even one."""
    bits = builder.bitcast(lanes, _WORDS)
    odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
    return builder.lshr(builder.add(builder.add(bits, odd), _WORDS(0x7FFF)), _WORDS(16))


def _write(typing_context: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (stored, address, whole, within), value = _place(context, builder, signature, arguments), arguments[3]
        if stored == _HALVES:
            value = builder.trunc(_rounded(builder, value), _HALVES)
        with builder.if_else(whole, likely=True) as (plainly, masked):
            with plainly:
                builder.store(value, address, align=2)
            with masked:
                name = f"llvm.masked.store.{_suffix(stored)}"
                emit_call(builder, name, ir.VoidType(), value, address, _INDEX(2), within)

    return numba.void(matrix, row, column, lanes), emit


def _fetch(typing_context: Any, matrix: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(
            builder, builder.ptrtoint(_place(context, builder, signature, arguments)[1], ir.IntType(64))
        )

    return numba.void(matrix, row, column), emit


def _elementwise(emit: Callable[..., Any]) -> Any:
    def typed(typing_context: Any, left: Any, right: Any) -> Any:
        return LANES_TYPE(left, right), lambda context, builder, signature, arguments: emit(
            builder, *(_as_lanes(context, builder, *it) for it in zip(arguments, signature.args, strict=True))
        )

    return intrinsic(typed)


def _define(instruction: str, *operators: Any) -> None:
    apply = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))
    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if LANES_TYPE in (a, b) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)


def _zeros(typing_context: Any) -> Any:
    return LANES_TYPE(), lambda *_: FLOATS(None)


def _total(typing_context: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        sums, span = arguments[0], LANES
        while span := span // 2:
            others = builder.shuffle_vector(sums, sums, _WORDS([lane ^ span for lane in range(LANES)]))
            sums = builder.fadd(sums, others)
        return builder.extract_element(sums, _INDEX(0))

    return numba.float32(lanes), emit


def _where_nan(typing_context: Any, tested: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_unordered("uno", arguments[0], arguments[0]), *arguments[1:])

    return LANES_TYPE(tested, then, otherwise), emit


# Lanes past the end of a row read as zero, and are not written.
read: Callable[[Matrix, int, int], Lanes] = intrinsic(_read)
write: Callable[[Matrix, int, int, Lanes], None] = intrinsic(_write)
fetch: Callable[[Matrix, int, int], None] = intrinsic(_fetch)  # into the cache; any row will do
zeros: Callable[[], Lanes] = intrinsic(_zeros)
total: Callable[[Lanes], float] = intrinsic(_total)
# The second, or zero where the first is not above zero. As in a ReLU, NaN passes.
where_positive: Callable[[Lanes, Lanes], Lanes] = _elementwise(
    lambda builder, gate, value: builder.select(
        builder.fcmp_unordered(">", gate, FLOATS(None)), value, FLOATS(None)
    )
)
# Two bfloat16 in the place of each float32.
paired: Callable[[Lanes, Lanes], Lanes] = _elementwise(
    lambda builder, first, second: builder.bitcast(
        builder.or_(_rounded(builder, first), builder.shl(_rounded(builder, second), _WORDS(16))), FLOATS
    )
)
# The second where the first is NaN, and the third elsewhere.
where_nan: Callable[[Lanes, Lanes, Lanes], Lanes] = intrinsic(_where_nan)
