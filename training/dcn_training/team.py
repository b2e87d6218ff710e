"""Compiled loops on PyTorch's own threads.

Those spin between two of its operations, so any other pool of threads would wait for their cores.
Numba's `prange` shares them only where the system happens to have its own copy of OpenMP.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numba
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic

from dcn.compiled import Integers, address_of, emit_call, inlined

Result = TypeVar("Result")

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_RUNTIME = ctypes.CDLL(torch._C.__file__)  # looked up through PyTorch, OpenMP is the copy that it uses
_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
_HAS_OPENMP = all(hasattr(_RUNTIME, name) for name in _FUNCTIONS)
_VALUES_A_THREAD = 1 << 15  # less work is done before another thread has begun
_WAITING, _TAKEN, DONE = range(3)  # the states of a job
_INT = ir.IntType(32)

for _name in _FUNCTIONS:  # without OpenMP there is one thread, so they are linked but never called
    _function = _RUNTIME[_name] if _HAS_OPENMP else ctypes.pythonapi["abort"]
    binding.add_symbol(f"torch_{_name}", ctypes.cast(_function, ctypes.c_void_p).value)


def threads_for(values: int) -> int:
    """As many as are worth starting for one pass over so many values."""
    return max(1, min(torch.get_num_threads() if _HAS_OPENMP else 1, values // _VALUES_A_THREAD))


def each(threads: int, work: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
    """As `map`, on several threads. `work` should spend its time in compiled code."""
    if threads == 1:
        return list(map(work, *columns))
    jobs, results, errors = iter(list(enumerate(zip(*columns, strict=True)))), {}, []

    def drain(_: object) -> None:
        try:
            for at, arguments in jobs:
                results[at] = work(*arguments)
        except BaseException as error:  # it cannot pass through the runtime, and Ctrl-C must not be lost
            errors.append(error)

    _RUNTIME.GOMP_parallel(_Task(drain), None, threads, 0)
    if errors:
        raise errors[0]
    return [results[at] for at in range(len(results))]


@inlined
def span(share: int, shares: int, count: int) -> tuple[int, int]:
    """Where one of several equal shares of so many things starts and stops."""
    return count * share // shares, count * (share + 1) // shares


def _take(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        state = builder.inttoptr(arguments[0], word.as_pointer())
        return builder.extract_value(builder.cmpxchg(state, word(_WAITING), word(_TAKEN), "monotonic"), 1)

    return numba.boolean(numba.int64), emit


_took: Callable[[int], bool] = intrinsic(_take)


@inlined
def next_job(states: Integers, share: int, shares: int) -> int:
    """A job for a thread, or -1. The states start as zeros, and the thread marks each job `DONE`.

    It takes its own share first, which is then still in its cache from the last time, and then helps
    its neighbour from the far end.
    """
    first, stop = span(share, shares, len(states))
    for turn in range(first, first + len(states)):
        job = turn if turn < stop else (first - 1 - (turn - stop)) % len(states)
        if states[job] == _WAITING and _took(address_of(states) + 8 * job):
            return job
    return -1


@inlined
def check_done(states: Integers) -> None:
    """A thread cannot raise, but it ends when it finds no memory."""
    for state in states:
        if state != DONE:
            raise MemoryError


def in_shares(loop: Any) -> Callable[[int, tuple[Any, ...]], None]:
    """For compiled callers, which spare the threads their wait for the interpreter.

    `f(threads, arguments)` calls `loop(share, shares, *arguments)` on each thread, where `share` is the
    thread's number. OpenMP may start fewer than it was asked for. The loop must not raise.
    """

    def typed(typing_context: Any, threads: Any, arguments: Any) -> Any:
        kinds = (numba.int32, numba.int32, *arguments)
        loop.compile(kinds)
        code = loop.overloads[kinds]

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            def run(builder: Any, share: Any, shares: Any, arguments: Any) -> None:
                all_of_them = [share, shares, *cgutils.unpack_tuple(builder, arguments)]
                context.call_internal_no_propagate(builder, code.fndesc, code.signature, all_of_them)

            context.add_linking_libs([code.library])
            count, shared = builder.trunc(values[0], _INT), cgutils.alloca_once_value(builder, values[1])
            shape = ir.FunctionType(ir.VoidType(), [shared.type])
            task = ir.Function(builder.module, shape, builder.module.get_unique_name("task"))
            task.linkage, inner = "internal", ir.IRBuilder(task.append_basic_block())
            share, shares = (emit_call(inner, f"torch_{name}", _INT) for name in _FUNCTIONS[1:])
            run(inner, share, shares, inner.load(task.args[0]))
            inner.ret_void()
            with builder.if_else(builder.icmp_signed(">", count, _INT(1))) as (together, alone):
                with together:
                    job = (builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (task, shared))
                    emit_call(builder, "torch_GOMP_parallel", ir.VoidType(), *job, count, _INT(0))
                with alone:
                    run(builder, _INT(0), _INT(1), values[1])

        return numba.void(numba.int64, arguments), emit

    function: Callable[[int, tuple[Any, ...]], None] = intrinsic(typed)
    return function
