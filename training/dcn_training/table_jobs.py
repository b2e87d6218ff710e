"""A step's work on all the tables, in one compiled call, so that no thread waits for the interpreter.

Tables share nothing, so the result does not depend on which thread takes which.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.typed import List

from dcn.compiled import Bytes, Ids, Integers, Singles, compiled
from dcn_training.lanes import Matrix
from dcn_training.lookup import Entries, Examples, Learner, collect, look_up
from dcn_training.sparse import Clock, update
from dcn_training.team import DONE, check_done, in_shares, next_job

Jobs = Any  # a compiled list, with a `Learner` for each table and the `Entries` of its latest batch


class Found(NamedTuple):
    """A batch's ids. Those of all lists are end to end, with a line of offsets for each field."""

    singles: Ids
    lists: Ids
    offsets: Integers


@compiled
def _job_of(table: Learner) -> tuple[Learner, Entries]:
    ids = np.empty(0, np.int32)
    return table, Entries(ids, ids, np.empty(0, np.float32), ids, np.empty((0, 0), np.float32))


# The list's own methods would be compiled at every start.
@compiled
def first_job(table: Learner) -> Jobs:
    jobs = List()
    jobs.append(_job_of(table))
    return jobs


@compiled
def add_job(jobs: Jobs, table: Learner) -> None:
    jobs.append(_job_of(table))


@compiled
def look_up_all(
    threads: int, jobs: Jobs, found: Found, swaps: Bytes, examples: Examples, clock: Clock, embedded: Matrix
) -> None:
    states, one_each = np.zeros(len(jobs), np.int64), np.arange(len(embedded) + 1)
    _look_up_some(threads, (states, jobs, found, one_each, swaps, examples, clock, embedded))
    check_done(states)


@in_shares
@compiled
def _look_up_some(
    share: int,
    shares: int,
    states: Integers,
    jobs: Jobs,
    found: Found,
    one_each: Integers,
    swaps: Bytes,
    examples: Examples,
    clock: Clock,
    embedded: Matrix,
) -> None:
    at = next_job(states, share, shares)
    while at >= 0:
        table = jobs[at][0]
        ids = found.lists[::1] if table.is_list else found.singles[:, table.source]
        offsets = found.offsets[table.source] if table.is_list else one_each
        jobs[at] = table, look_up(table, ids, offsets, swaps[table.feature], examples, clock, embedded)
        states[at], at = DONE, next_job(states, share, shares)


@compiled
def gradients_of(jobs: Jobs, at: int, upstream: Matrix) -> tuple[Ids, Singles]:
    """The rows of one table that the batch touched, and a gradient for each."""
    table, entries = jobs[at]
    return entries.touched, collect(table, entries, upstream)


@compiled
def update_all(threads: int, jobs: Jobs, upstream: Matrix, clock: Clock) -> None:
    states = np.zeros(len(jobs), np.int64)
    _update_some(threads, (states, jobs, upstream, clock))
    check_done(states)


@in_shares
@compiled
def _update_some(
    share: int, shares: int, states: Integers, jobs: Jobs, upstream: Matrix, clock: Clock
) -> None:
    at = next_job(states, share, shares)
    while at >= 0:
        table, entries = jobs[at]
        if not table.frozen:
            update(table.weights, table.state, entries.touched, collect(table, entries, upstream), clock)
        states[at], at = DONE, next_job(states, share, shares)
