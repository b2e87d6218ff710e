"""Scoring without HTTP, on the server's core: bare onnxruntime, `Predictor.predict` and `dcn predict`."""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import onnxruntime
import pyarrow.parquet as pq

from benchmarks import command
from benchmarks.serving.bench import Bench, Model
from benchmarks.serving.contest import interleave
from benchmarks.serving.load import on_server_core, pinned
from benchmarks.serving.peers.encoding import Encoding
from benchmarks.serving.service import checked_entry, serving
from benchmarks.serving.traffic import BODIES, COLUMNS, INSTANCES, Traffic, rows_of
from dcn import Predictor
from dcn.encoder import Encoder
from dcn.graph import Graph, large_table
from dcn.manifest import GRAPH_FILE, Manifest
from dcn.tables import table_batches
from dcn.vocabulary import load_index

PREDICT_ROWS = 5_000_000


def calls_a_second(call: Callable[[object], object], inputs: Sequence[object], seconds: float = 0.5) -> float:
    call(inputs[0])
    with on_server_core():
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            call(inputs[calls % len(inputs)])
            calls += 1
    return round(calls / elapsed, 1)


def slices_of(traffic: Traffic) -> list:
    rows = traffic.candidates
    return [
        traffic.table.slice(first, rows)
        for first in range(0, len(traffic.table) - rows + 1, rows)[: BODIES[rows]]
    ]


def bare_rate(model: Model, traffic: Traffic) -> float:
    manifest = Manifest.read(model.version)
    encoder = Encoder(manifest.features, load_index(model.version), fills=manifest.fills)
    graph = Graph(model.version / GRAPH_FILE, table=large_table(model.version, manifest))
    batches = [next(iter(table_batches(rows, manifest.names, (), None))) for rows in slices_of(traffic)]
    inputs = [{"candidate": encoder.encode(batch)} for batch in batches]
    return calls_a_second(lambda sides: list(graph.logits(sides, traffic.candidates)), inputs)


def measure_limit(bench: Bench) -> dict:
    """onnxruntime on ready-made ids: no server of that graph can be faster."""
    shipped = bench.model("reference")
    other = bench.model("reference", "float32" if shipped.precision == "int8" else "int8")
    folder, options = bench.peer_model("reference"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    stock, encoding = onnxruntime.InferenceSession(folder / "model.onnx", options), Encoding(folder)
    rates: dict[str, dict[int, float]] = {}
    for traffic in map(bench.traffic, BODIES):
        for model in (shipped, other):
            rates.setdefault(f"dcn's {model.precision} graph", {})[traffic.candidates] = bare_rate(
                model, traffic
            )
        inputs = [encoding.tensors({"columns": rows.to_pydict()}) for rows in slices_of(traffic)]
        rate = calls_a_second(lambda feed: stock.run(None, feed), inputs)
        rates.setdefault("The stock export", {})[traffic.candidates] = rate
    return {"rates": rates}


def measure_predict(bench: Bench) -> dict:
    model, traffic = bench.model("reference"), bench.traffic(1000)
    log, predictor, tables = bench.log(rows=PREDICT_ROWS), Predictor.load(model.path), slices_of(traffic)
    columns = [table.to_pydict() for table in tables]
    forms = {
        "a list of dicts": list(map(rows_of, columns)),
        "a dict of lists": columns,
        "an Arrow table": tables,
    }
    rates: dict[str, list[float]] = {form: [] for form in forms}
    with serving(model) as server:
        entries = [checked_entry("dcn", server, model, traffic, layout) for layout in (COLUMNS, INSTANCES)]
        for _ in range(bench.rounds(3)):
            interleave(entries, 1, 1)
            for form, inputs in forms.items():
                rates[form].append(calls_a_second(predictor.predict, inputs))
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        out = Path(folder) / "scores.parquet"
        _, cost = command.run(pinned([command.DCN, "predict", model.path, log, "--out", out]))
        rows = pq.read_metadata(out).num_rows
    if rows != round(PREDICT_ROWS * bench.scale):
        raise RuntimeError(f"dcn predict wrote {rows} rows")
    return {
        "service_rows_a_second": {
            entry.layout.name: entry.median() * traffic.candidates for entry in entries
        },
        "predictor_rows_a_second": {form: median(runs) * traffic.candidates for form, runs in rates.items()},
        "command": {"rows": rows, "rows_a_second": rows / cost["wall_seconds"], **cost},
    }
