"""How training holds up with ten times the embedding rows, and with ten times the log."""

from benchmarks.results import table
from benchmarks.training.bench import Bench, rate, verdict

ROWS, VOCABULARY = 2_000_000, 1_000_000
FULL_CRITEO_ROWS = 45_000_000


def measure_vocabulary(bench: Bench) -> dict:
    return {
        "runs": [bench.one_epoch(bench.scaled(ROWS), bench.scaled(VOCABULARY * times)) for times in (1, 10)]
    }


def measure_length(bench: Bench) -> dict:
    return {
        "runs": [bench.one_epoch(bench.scaled(ROWS * times), bench.scaled(VOCABULARY)) for times in (1, 10)]
    }


def measure_small(bench: Bench) -> dict:
    return {"runs": [bench.one_epoch(1000, 5000)]}


def runs_table(runs: list[dict]) -> str:
    """A column for each run, with the seconds of each phase."""
    lines = {
        "Embedding rows": [f"{run['embedding_rows']:,}" for run in runs],
        "Rows a second in the epoch": [f"{rate(run['epochs']):,}" for run in runs],
        **{
            f"Seconds: {phase}": [f"{run['seconds'][phase]:.2f}" for run in runs]
            for phase in runs[0]["seconds"]
        },
        "Seconds: start-up and the rest": [
            f"{run['wall_seconds'] - sum(run['seconds'].values()):.2f}" for run in runs
        ],
        "Seconds from raw file to published model": [f"{run['wall_seconds']:.1f}" for run in runs],
        "Peak private memory, GB": [f"{run['peak_private_bytes'] / 1e9:.2f}" for run in runs],
    }
    header = ["Rows", *(f"{run['train_rows']:,}" for run in runs)]
    return table(header, ([name, *cells] for name, cells in lines.items()))


def vocabulary_markdown(result: dict) -> str:
    small, large = (rate(run["epochs"]) for run in result["runs"])
    return (
        f"## Ten times the embedding rows\n\n{runs_table(result['runs'])}\n"
        f"The rate is {large / small:.0%} of the smaller table's. "
        f"{verdict('at least 70%', large >= 0.7 * small)}"
    )


def length_markdown(result: dict) -> str:
    short, long = result["runs"]
    growth, memory = long["wall_seconds"] / short["wall_seconds"], long["peak_private_bytes"] / 1e9
    minutes = long["wall_seconds"] * FULL_CRITEO_ROWS / long["train_rows"] / 60
    return (
        f"## Ten times the log\n\n{runs_table(result['runs'])}\n"
        f"Time grows {growth:.1f} times, in {memory:.2f} GB. "
        f"{verdict('at most 11 times, and under 4 GB', growth <= 11 and memory < 4)}\n"
        f"By extrapolation, one epoch over {FULL_CRITEO_ROWS:,} rows with this vocabulary "
        f"takes {minutes:.0f} minutes.\n"
    )


def small_markdown(result: dict) -> str:
    return f"## A small file\n\n{runs_table(result['runs'])}"
