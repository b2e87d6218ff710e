"""Measure training on synthetic logs. Each part is stored alone, and the tables are rebuilt from all."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import RESULTS, read_result, write_markdown, write_result
from benchmarks.training import growth, large_table, ranks, speed, warm_start
from benchmarks.training.bench import SEED, Bench

PARTS = {
    "speed": (speed.measure, speed.markdown),
    "small": (growth.measure_small, growth.small_markdown),
    "vocabulary": (growth.measure_vocabulary, growth.vocabulary_markdown),
    "length": (growth.measure_length, growth.length_markdown),
    "large-table": (large_table.measure, large_table.markdown),
    "warm-start": (warm_start.measure, warm_start.markdown),
    "ranks": (ranks.measure, ranks.markdown),
}


def write_report(folder: Path) -> Path:
    stored = {name: read_result(f"training/{name}", folder=folder) for name in PARTS}
    records = {name: record for name, record in stored.items() if record}
    sections = [PARTS[name][1](record["result"]) for name, record in records.items()]
    text = "\n".join(["# Training\n\nEvery log here is synthetic.\n", *sections])
    return write_markdown("training", text, records.values(), folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, default=list(PARTS), help="with no name: rebuild the tables"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies rows and vocabularies")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk with 15 GB free")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        bench = Bench(Path(folder), options.scale)
        for name in options.only:
            started = time.perf_counter()
            result = {"scale": options.scale} | PARTS[name][0](bench)
            write_result(
                f"training/{name}", result, seeds=[SEED], versions=bench.versions, folder=options.results
            )
            print(f"{name} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    print(write_report(options.results).read_text())


if __name__ == "__main__":
    main()
