"""Measure accuracy beside other libraries. Results are stored apart, and the tables rebuilt from all."""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.accuracy.contestants import PEERS, SEEDS, measure_peer
from benchmarks.accuracy.datasets import DATASETS
from benchmarks.accuracy.product import VARIANTS, measure_dcn
from benchmarks.accuracy.report import STUDIES, write_report
from benchmarks.results import RESULTS, write_result


def main() -> None:
    everything = [*PEERS, *VARIANTS, *STUDIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, help="holds criteo/, movielens/ and covertype/")
    parser.add_argument(
        "--only", nargs="*", choices=everything, default=everything, help="with no name: rebuild the tables"
    )
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="dcn's, on the public data sets")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the synthetic logs' rows")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()

    pairs = [
        (name, DATASETS[key]) for key in options.datasets for name in options.only if name not in STUDIES
    ]
    if pairs and options.data is None:
        parser.error("--data is needed for the public data sets")
    for path in {path for _, dataset in pairs for path in dataset.files(options.data).values()}:
        if not path.exists():
            parser.error(f"{path} does not exist")

    # Each peer uses one thread, so they run side by side. dcn is timed, so it runs alone.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [
            pool.submit(measure_peer, name, dataset, options.data, options.results)
            for name, dataset in pairs
            if name in PEERS and (dataset.binary or PEERS[name].several_classes)
        ]
    for job in jobs:
        job.result()
    for name, dataset in pairs:
        if name in VARIANTS:
            measure_dcn(name, dataset, options.data, options.results, tuple(options.seeds))
    for name, study in STUDIES.items():
        if name in options.only:
            write_result(
                f"accuracy/{name}", study.measure(options.scale), seeds=study.SEEDS, folder=options.results
            )
    print(write_report(options.results).read_text())


if __name__ == "__main__":
    main()
