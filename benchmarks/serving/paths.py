"""The other paths: the reference shape on other kinds of values, beside its plain hexadecimal ids."""

import time
import unicodedata
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from statistics import median
from subprocess import DEVNULL, check_call

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.command import DCN
from benchmarks.criteo_like import CATEGORICAL, NUMERIC
from benchmarks.serving.bench import REFERENCE, SEED, Bench, Model, read_head, requests_from
from benchmarks.serving.contest import interleave
from benchmarks.serving.service import checked_entry, serving
from benchmarks.serving.traffic import COLUMNS, ESCAPED_COLUMNS, INSTANCES, SPARSE_INSTANCES, Traffic

VOCABULARY, ROWS = 200_000, 100_000
LISTS, LONGEST_LIST = CATEGORICAL[:3], 8
SPARSE_SHARE = 0.1
CLASSES = 7
LONG_PREFIX = "https://shop.example/catalogue/garden-and-outdoors/furniture/folding-chairs/item?id="
ACCENTED_PREFIX = "café-東京-"

Change = Callable[[pa.Table], pa.Table]


def replaced(table: pa.Table, names: list[str], change: Callable[[pa.ChunkedArray], object]) -> pa.Table:
    return pa.table(
        {name: change(table[name]) if name in names else table[name] for name in table.column_names}
    )


def unchanged(table: pa.Table) -> pa.Table:
    return table


def integer_ids(table: pa.Table) -> pa.Table:
    return replaced(table, CATEGORICAL, lambda ids: [text and int(text, 16) for text in ids.to_pylist()])


def prefixed(prefix: str) -> Change:
    return lambda table: replaced(
        table, CATEGORICAL, lambda ids: pc.binary_join_element_wise(prefix, ids, "")
    )


def with_lists(table: pa.Table) -> pa.Table:
    random = np.random.default_rng(SEED)

    def lists_of(ids: pa.ChunkedArray) -> pa.Array:
        offsets = np.cumsum([0, *random.integers(0, LONGEST_LIST + 1, len(ids))], dtype=np.int32)
        values = ids.drop_null().combine_chunks()
        return pa.ListArray.from_arrays(offsets, values.take(random.integers(0, len(values), offsets[-1])))

    return replaced(table, LISTS, lists_of)


def sparse(table: pa.Table) -> pa.Table:
    random = np.random.default_rng(SEED)
    return replaced(
        table, table.column_names, lambda ids: pc.if_else(random.random(len(ids)) < SPARSE_SHARE, ids, None)
    )


def with_classes(table: pa.Table) -> pa.Table:
    noise = np.random.default_rng(SEED).integers(0, CLASSES - 1, len(table))
    return replaced(table, ["label"], lambda clicks: clicks.to_numpy() + noise)


# How each model's log differs from the plain one.
LOGS: dict[str, Change] = {
    "plain": unchanged,
    "integers": integer_ids,
    "long": prefixed(LONG_PREFIX),
    "accents": prefixed(ACCENTED_PREFIX),
    "lists": with_lists,
    "classes": with_classes,
}
REQUESTS = LOGS | {
    "classes": unchanged,
    "decomposed": prefixed(unicodedata.normalize("NFD", ACCENTED_PREFIX)),
    "sparse": sparse,
}
# A path's model, its requests and their layout.
PATHS = {
    "Hexadecimal ids": ("plain", "plain", COLUMNS),
    "Hexadecimal ids, as rows": ("plain", "plain", INSTANCES),
    "Sparse rows: a tenth of the features": ("plain", "sparse", SPARSE_INSTANCES),
    "Integer ids": ("integers", "integers", COLUMNS),
    f"Ids of {len(LONG_PREFIX) + 8} characters": ("long", "long", COLUMNS),
    "Non-ASCII ids": ("accents", "accents", COLUMNS),
    "Non-ASCII ids, escaped": ("accents", "accents", ESCAPED_COLUMNS),
    "Non-ASCII ids, decomposed accents": ("accents", "decomposed", COLUMNS),
    f"{len(LISTS)} lists of up to {LONGEST_LIST} values": ("lists", "lists", COLUMNS),
    f"{CLASSES} classes": ("classes", "classes", COLUMNS),
}


def model_for(bench: Bench, name: str, log: Callable[[], pa.Table]) -> Model:
    multi = LISTS if name == "lists" else []
    kinds = {
        "numeric": NUMERIC,
        "multi": multi,
        "categorical": [each for each in CATEGORICAL if each not in multi],
    }
    settings = REFERENCE | {"data": kinds, "export": {"precision": "int8"}}
    rows = partial(bench.rows_file, f"log-{name}", lambda: LOGS[name](log()))
    return bench.trained(f"path-{name}", settings, lambda: [rows(), "--label", "label"])


def help_seconds() -> float:
    started = time.perf_counter()
    check_call([DCN, "--help"], stdout=DEVNULL)
    return time.perf_counter() - started


def measure_paths(bench: Bench) -> dict:
    log = cache(lambda: read_head(bench.log(VOCABULARY, ROWS), ROWS))
    models = {name: model_for(bench, name, log) for name in LOGS}
    files = {
        name: bench.rows_file(f"path-{name}", lambda change=change: change(requests_from(log())))
        for name, change in REQUESTS.items()
    }
    with ExitStack() as stack:
        running = {name: stack.enter_context(serving(model)) for name, model in models.items()}
        entries = [
            checked_entry(title, running[model], models[model], Traffic(files[requests], candidates), layout)
            for candidates in (1, 1000)
            for title, (model, requests, layout) in PATHS.items()
        ]
        interleave(entries, 1, 1)
    return {
        "entries": [entry.result() for entry in entries],
        "help_seconds": median(help_seconds() for _ in range(5)),
    }
