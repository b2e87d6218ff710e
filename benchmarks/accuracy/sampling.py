"""Do probabilities stay true when nine in ten negatives are dropped? A synthetic log with 1% clicks."""

import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow.parquet as pq

from benchmarks import command
from benchmarks.results import table
from dcn_training.synthetic import TRUTH, click_log, write_table

ROWS, CLICK_RATE, KEPT = 1_000_000, 0.01, 0.1
SEEDS = (1, 2, 3)


def measure(scale: float) -> dict:
    rows = int(ROWS * scale)
    log = click_log(rows, seed=1, click_rate=CLICK_RATE)
    fresh = click_log(rows, seed=2, click_rate=CLICK_RATE)
    clicked = log["click"].to_numpy() == 1
    sampled = log.filter(clicked | (np.random.default_rng(0).random(rows) < KEPT))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, content in {"full": log, "sampled": sampled, "fresh": fresh}.items():
            write_table(folder / f"{file}.parquet", content)

        def predicted_clicks(model: Path, file: str) -> float:
            out = folder / f"{model.name}-{file}.parquet"
            command.run([command.DCN, "predict", model, folder / f"{file}.parquet", "--out", out])
            return float(pq.read_table(out)["prediction"].to_numpy().sum(dtype=float))

        ways = {"before": ("sampled", "--negatives-kept"), "during": ("full", "--sample-negatives")}
        ratios = {way: {"full": [], "fresh": []} for way in ways}
        for way, (file, flag) in ways.items():
            for seed in SEEDS:
                model = folder / f"{way}-{seed}"
                command.train(
                    model, folder / f"{file}.parquet", "--label", "click", flag, KEPT, "--seed", seed
                )
                ratios[way]["full"].append(predicted_clicks(model, "full") / int(clicked.sum()))
                ratios[way]["fresh"].append(predicted_clicks(model, "fresh") / fresh[TRUTH].to_numpy().sum())
    return {"rows": rows, "clicks": int(clicked.sum()), "ratios": ratios}


def markdown(result: dict) -> str:
    def cell(ratios: list[float]) -> str:
        return f"{mean(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"

    header = [
        "Negatives dropped",
        "Predicted over clicks, full log",
        "Predicted over expected clicks, new rows",
    ]
    rows = [[f"{way} training", cell(of["full"]), cell(of["fresh"])] for way, of in result["ratios"].items()]
    return (
        f"## Down-sampled negatives\n\n"
        f"A synthetic log of {result['rows']:,} rows and {result['clicks']:,} clicks, "
        f"with nine in ten negatives dropped. The mean and range over seeds; 1 is right.\n\n"
        f"{table(header, rows)}"
    )
