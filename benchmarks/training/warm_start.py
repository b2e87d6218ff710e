"""A warm start on the newest day of a drifting synthetic log, beside a retrain on all the days."""

from benchmarks import command
from benchmarks.results import table
from benchmarks.training.bench import SEED, Bench, verdict
from dcn_training.synthetic import write_log

DAYS, ROWS_A_DAY = 10, 300_000


def measure(bench: Bench) -> dict:
    rows = bench.scaled(ROWS_A_DAY)
    files = [bench.folder / f"day-{day}.parquet" for day in range(DAYS + 1)]
    for day, file in enumerate(files):
        write_log(file, rows, seed=SEED, day=day)
    *history, today, tomorrow = files
    nightly, full = bench.folder / "nightly", bench.folder / "full"
    flags = ["--label", "click", "--seed", SEED]
    runs = {}
    for name, model, arguments in [
        ("yesterday", nightly, [*history, *flags]),
        ("warm", nightly, [today, "--warm-start"]),
        ("full", full, [*history, today, *flags]),
    ]:
        runs[name] = command.train(model, *arguments)
        runs[name]["next_day"] = command.evaluate(model / str(runs[name]["version"]), tomorrow)
    return {"days": DAYS, "rows_a_day": rows, "runs": runs}


def markdown(result: dict) -> str:
    runs = result["runs"]
    titles = {
        "yesterday": "Yesterday's model",
        "warm": "Warm start on the new day",
        "full": "Retrain on all days",
    }
    rows = [
        [titles[name], f"{run['next_day']['logloss']:.4f}", len(run["epochs"]), f"{run['wall_seconds']:.1f}"]
        for name, run in runs.items()
    ]
    held_back = "".join(f"The gate staged the warm start: {reason}. " for reason in runs["warm"]["reasons"])
    loss = runs["warm"]["next_day"]["logloss"] / runs["full"]["next_day"]["logloss"] - 1
    time = runs["warm"]["wall_seconds"] / runs["full"]["wall_seconds"]
    return (
        f"## Warm start\n\n{result['days']} days of {result['rows_a_day']:,} rows and default settings. "
        "Times include start-up.\n\n"
        f"{table(['Model', 'Log loss on the next day', 'Epochs', 'Seconds'], rows)}\n"
        f"{held_back}The warm start's log loss is {loss:+.2%} from the retrain's, in {time:.0%} of its time. "
        + verdict("at most 0.5% worse, in a fifth of the time", loss <= 0.005 and time <= 0.2)
    )
