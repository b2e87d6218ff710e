"""Measure serving on synthetic logs. Each part is stored alone, and the tables are rebuilt from all."""

import argparse
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.environments import peers_folder
from benchmarks.results import RESULTS, read_result, write_markdown, write_result
from benchmarks.serving import chart, comparison, offline, paths, report, service, targets
from benchmarks.serving.bench import SEED, Bench
from benchmarks.serving.load import CORES
from benchmarks.serving.servers import peer_versions

COMPARISONS = {
    "reference": (comparison.measure_reference, partial(report.comparison, "The reference shape")),
    "context": (
        comparison.measure_context,
        partial(report.comparison, "With half of the features as context"),
    ),
    "default": (comparison.measure_default, partial(report.comparison, "The default settings")),
    "v2": (
        comparison.measure_v2,
        partial(report.comparison, "DCN V2: the reference shape with matrix layers"),
    ),
}
# A part with no section of its own shows only among the targets.
PARTS = COMPARISONS | {
    "protocols": (service.measure_protocols, report.protocols),
    "limit": (offline.measure_limit, report.limit),
    "metrics": (service.measure_metrics, None),
    "vocabulary": (service.measure_vocabulary, None),
    "predict": (offline.measure_predict, None),
    "paths": (paths.measure_paths, report.paths),
}


def write_report(folder: Path) -> Path:
    stored = {name: read_result(f"serving/{name}", folder=folder) for name in PARTS}
    records = {name: record for name, record in stored.items() if record}
    results = {name: record["result"] for name, record in records.items()}
    sections = [report.METHOD, targets.markdown(results)]
    if "reference" in results:
        (folder / "serving.svg").write_text(chart.svg(results["reference"]))
        sections.append(f"![{chart.TITLE}](serving.svg)\n")
    sections += [section(result) for name, result in results.items() if (section := PARTS[name][1])]
    sections.append(report.interference(results))
    return write_markdown("serving", "\n".join(sections), records.values(), folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, default=list(PARTS), help="with no name: rebuild the tables"
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=peers_folder() / "serving",
        help="keeps logs, models and requests between runs, about 8 GB",
    )
    parser.add_argument("--retrain", action="store_true", help="drop the kept models, after a change to dcn")
    parser.add_argument("--quick", action="store_true", help="one round of one second")
    parser.add_argument("--scale", type=float, default=1, help="multiplies rows and vocabularies")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    if options.only and (len(CORES) < 2 or not shutil.which("wrk")):
        parser.error("this benchmark needs two cores, and wrk on the PATH")
    # Frozen servers would outlive this process, unless its end unwinds the stack.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    work = options.work.resolve()
    bench = Bench(
        work if options.scale == 1 else work / f"scale-{options.scale}", options.scale, options.quick
    )
    if options.retrain:
        bench.drop_models()
    for name in options.only:
        started = time.perf_counter()
        result = {"scale": options.scale, "quick": options.quick} | PARTS[name][0](bench)
        versions = peer_versions() if name in COMPARISONS else {}
        write_result(
            f"serving/{name}",
            result,
            seeds=[SEED],
            data=[bench.log()],
            versions=versions,
            folder=options.results,
        )
        print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print(write_report(options.results).read_text())


if __name__ == "__main__":
    main()
