"""Two ranks under torchrun, on loopback and with files of uneven length, beside one process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, stdev

from benchmarks import command
from benchmarks.environments import ROOT
from benchmarks.results import table
from benchmarks.training.bench import Bench, verdict
from dcn_training.synthetic import write_log

ROWS = {"long": 70_001, "short": 30_000, "valid": 20_000, "test": 100_000}
SEEDS = tuple(range(1, 11))  # three say too little of the noise
PATIENCE_SECONDS = 120


def torchrun(model: Path, arguments: list, settings: dict | None = None) -> list[str]:
    launcher = ["env", "GLOO_SOCKET_IFNAME=lo", Path(sys.executable).with_name("torchrun")]
    ranks = [
        "--nnodes",
        1,
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        command.free_port(),
    ]
    script = [ROOT / "training" / "train_and_export.py", *arguments, *command.training_flags(model, settings)]
    return [str(word) for word in (*launcher, *ranks, *script)]


def lose_a_rank(model: Path, arguments: list, after_seconds: float) -> dict:
    """Kill one rank in the middle of a run that is far from its end."""
    endless = torchrun(model, arguments, {"training": {"epochs": 10_000, "patience": 10_000}})
    with subprocess.Popen(endless, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        try:
            time.sleep(after_seconds)
            if job.poll() is not None:
                raise RuntimeError("The job ended before a rank could be killed")
            os.kill(command.children(job.pid)[-1], signal.SIGKILL)
            started = time.perf_counter()
            status = job.wait(PATIENCE_SECONDS)
        finally:
            job.terminate()
    versions = [path.name for path in model.glob("*") if path.name.isdigit()]
    return {"exit_status": status, "seconds_to_end": time.perf_counter() - started, "published": versions}


def measure(bench: Bench) -> dict:
    files = {name: bench.folder / f"{name}.parquet" for name in ROWS}
    for seed, (name, rows) in enumerate(ROWS.items()):
        write_log(files[name], bench.scaled(rows), seed=seed)
    arguments = [files["long"], files["short"], "--valid", files["valid"], "--label", "click"]
    losses = {"one": [], "two": []}
    for seed in SEEDS:
        one, two = bench.folder / f"one-{seed}", bench.folder / f"two-{seed}"
        command.train(one, *arguments, "--seed", seed)
        _, cost = command.run(torchrun(two, [*arguments, "--seed", seed]))
        losses["one"].append(command.evaluate(one, files["test"])["logloss"])
        losses["two"].append(command.evaluate(two, files["test"])["logloss"])
    return {
        "rows": [bench.scaled(ROWS[name]) for name in ("long", "short")],
        "seeds": SEEDS,
        "logloss": losses,
        "lost_rank": lose_a_rank(bench.folder / "lost", arguments, cost["wall_seconds"]),
    }


def markdown(result: dict) -> str:
    one, two, lost = result["logloss"]["one"], result["logloss"]["two"], result["lost_rank"]
    rows = [
        [title, f"{mean(losses):.5f}", ", ".join(f"{loss:.5f}" for loss in losses)]
        for title, losses in [("One process", one), ("Two ranks", two)]
    ]
    gap, noise = mean(two) - mean(one), 2 * ((stdev(one) ** 2 + stdev(two) ** 2) / 2) ** 0.5
    return (
        f"## Two ranks\n\n"
        f"Files of {result['rows'][0]:,} and {result['rows'][1]:,} rows, default settings.\n\n"
        f"{table(['Trainer', 'Test log loss', 'By seed'], rows)}\n"
        f"The difference is {gap:+.5f}. "
        f"{verdict(f'within two standard deviations between seeds, {noise:.5f}', abs(gap) <= noise)}\n"
        f"With one rank killed, the job ended in {lost['seconds_to_end']:.1f} s "
        f"with status {lost['exit_status']} and {len(lost['published'])} versions published. "
        + verdict("an error, and nothing published", lost["exit_status"] != 0 and not lost["published"])
    )
