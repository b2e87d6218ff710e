"""Compiled loops on PyTorch's own threads.

Those spin between two of its operations, so any other pool of threads would wait for their cores.
Numba's `prange` shares them only where the system happens to have its own copy of OpenMP.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

Result = TypeVar("Result")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# How a compiler starts an OpenMP region. Looking it up through PyTorch finds the runtime that it uses.
_START = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_START_ADDRESS = ctypes.cast(_START or 0, ctypes.c_void_p).value or 0
_VALUES_A_THREAD = 1 << 15  # less work is done before another thread has begun


class Team(NamedTuple):
    threads: int
    start: int  # an argument, since compiled code that held this address could not be cached


def team_for(values: int) -> Team:
    """As many threads as are worth starting for one pass over so many values."""
    most = torch.get_num_threads() if _START else 1
    return Team(max(1, min(most, values // _VALUES_A_THREAD)), _START_ADDRESS)


def each(team: Team, work: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
    """As `map`, on the team's threads. `work` should spend its time in compiled code."""
    if team.threads == 1 or not _START:
        return list(map(work, *columns))
    jobs, results, errors = iter(list(enumerate(zip(*columns, strict=True)))), {}, []

    def drain(_: object) -> None:
        try:
            for at, arguments in jobs:
                results[at] = work(*arguments)
        except BaseException as error:  # it cannot pass through the runtime, and Ctrl-C must not be lost
            errors.append(error)

    _START(_Task(drain), None, team.threads, 0)
    if errors:
        raise errors[0]
    return [results[at] for at in range(len(results))]


def in_shares(loop: Any) -> Callable[[Team, tuple[Any, ...]], None]:
    """For compiled callers, which spare the threads their wait for the interpreter.

    `f(team, arguments)` calls `loop(share, shares, *arguments)` once for each thread. It must not raise.
    """

    def typed(typing_context: Any, team: Any, arguments: Any) -> Any:
        kinds = (numba.int64, numba.int64, *arguments)
        loop.compile(kinds)

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            threads, start = cgutils.unpack_tuple(builder, values[0])
            job = cgutils.make_anonymous_struct(builder, [threads.type(0), threads, values[1]])
            shared = cgutils.alloca_once_value(builder, job)
            task, count = _task(context, builder.module, loop.overloads[kinds], shared.type), ir.IntType(32)
            shape = ir.FunctionType(ir.VoidType(), [task.type, shared.type, count, count])
            with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (together, alone):
                with together:
                    region = builder.inttoptr(start, shape.as_pointer())
                    builder.call(region, [task, shared, builder.trunc(threads, count), count(0)])
                with alone:
                    builder.call(task, [shared])

        return numba.void(team, arguments), emit

    function: Callable[[Team, tuple[Any, ...]], None] = intrinsic(typed)
    return function


def _task(context: Any, module: Any, loop: Any, pointer: Any) -> Any:
    """Each thread takes shares until none is left, since the runtime may send fewer than were asked for."""
    context.add_linking_libs([loop.library])
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer]), module.get_unique_name("task"))
    task.linkage = "internal"
    entry, take, work, done = (task.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    taken, shares, arguments = (cgutils.gep_inbounds(builder, task.args[0], 0, at) for at in range(3))
    shares, arguments = builder.load(shares), cgutils.unpack_tuple(builder, builder.load(arguments))
    builder.branch(take)
    builder.position_at_end(take)
    share = builder.atomic_rmw("add", taken, shares.type(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", share, shares), work, done)
    builder.position_at_end(work)
    context.call_internal_no_propagate(builder, loop.fndesc, loop.signature, [share, shares, *arguments])
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret_void()
    return task
