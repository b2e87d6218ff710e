"""The innermost step of a bfloat16 matrix product, for processors with AVX-512's instruction for it.

That multiplies pairs: each float32 lane gains the dot product of two bfloat16 with two others.
"""

from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

from dcn.compiled import emit_call
from dcn_training.lanes import FLOATS, LANES, LANES_TYPE, Lanes, Matrix, repeated

ROWS = VECTORS = (
    5  # a tile's sums, one row of the right side and one pair of the left take 31 of 32 registers
)

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Where there are matrix units, PyTorch's products use them, and are far faster.
AVAILABLE = "+avx512bf16" in _FEATURES.split(",") and not torch.cpu.get_capabilities().get("amx_bf16")

_SIZE, _WORD = ir.IntType(64), ir.IntType(32)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat(), 2 * LANES)


def _tile(typing_context: Any, left: Any, row: Any, right: Any, column: Any, vectors: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lefts = context.make_array(left)(context, builder, arguments[0])
        rights = context.make_array(right)(context, builder, arguments[2])
        (rows, depth), (row_step, pair_step) = (
            cgutils.unpack_tuple(builder, it) for it in (lefts.shape, lefts.strides)
        )
        last = builder.sub(rows, _SIZE(1))
        numbers = (builder.add(arguments[1], _SIZE(at)) for at in range(ROWS))
        starts = [
            builder.mul(emit_call(builder, "llvm.smin.i64", _SIZE, it, last), row_step) for it in numbers
        ]
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(ROWS * VECTORS)]
        unpaired = left.dtype == numba.uint16
        pairs, pair_step = (builder.lshr(depth, _SIZE(1)), _SIZE(4)) if unpaired else (depth, pair_step)

        def load(array: Any, offset: Any, kind: Any) -> Any:
            return builder.load(cgutils.pointer_add(builder, array.data, offset, kind.as_pointer()), align=2)

        def add_pair(pair: Any, count: int, stored: Any) -> None:
            line = builder.mul(pair, builder.extract_value(rights.strides, 0))
            line = builder.add(line, builder.mul(arguments[3], _SIZE(4)))
            others = [load(rights, builder.add(line, _SIZE(4 * LANES * at)), _PAIRS) for at in range(count)]
            for at, start in enumerate(starts):
                word = load(lefts, builder.add(start, builder.mul(pair, pair_step)), stored)
                own = builder.bitcast(repeated(builder, builder.zext(word, _WORD)), _PAIRS)
                for slot, other in zip(sums[at * VECTORS :], others, strict=False):
                    name = "llvm.x86.avx512bf16.dpbf16ps.512"
                    builder.store(emit_call(builder, name, FLOATS, builder.load(slot), own, other), slot)

        for count in range(1, VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[4], _SIZE(count))):
                with cgutils.for_range(builder, pairs) as loop:
                    add_pair(loop.index, count, _WORD)
                if unpaired:
                    with builder.if_then(builder.trunc(depth, ir.IntType(1))):
                        add_pair(pairs, count, ir.IntType(16))
        return context.make_tuple(builder, result, [builder.load(slot) for slot in sums])

    result = numba.types.UniTuple(LANES_TYPE, ROWS * VECTORS)
    return result(left, numba.int64, right, numba.int64, numba.int64), emit


# `tile(left, row, right, column, vectors)` is the product of `ROWS` rows with so many vectors of columns,
# `VECTORS` to a row. Past its end, `left` repeats its last row. `right` holds pairs of rows, as `paired`
# makes them. `left` holds bfloat16, or such pairs of its columns.
tile: Callable[[Matrix, int, Matrix, int, int], tuple[Lanes, ...]] = intrinsic(_tile)
