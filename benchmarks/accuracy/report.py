"""The accuracy tables, built from every stored result."""

from pathlib import Path
from statistics import mean, stdev

from benchmarks.accuracy import crosses, sampling
from benchmarks.accuracy.contestants import PEERS
from benchmarks.accuracy.datasets import DATASETS, Dataset
from benchmarks.accuracy.product import REQUEST_ROWS, VARIANTS
from benchmarks.results import read_result, table, write_markdown

STUDIES = {"crosses": crosses, "sampling": sampling}
TITLES = {name: peer.title for name, peer in PEERS.items()} | VARIANTS
INTRODUCTION = f"""# Accuracy

Test figures, as the mean ± standard deviation over seeds. Every contestant has the same columns and stops
on `valid`. A peer's settings were chosen by log loss on `valid`, varying one at a time from a sensible
start; the JSON files list every trial. torch-rechub's networks have embeddings of width 16 and a 256-128
deep part (DCNv2 adds two matrix cross layers), and give two classes only. dcn is measured on the exported
model, and its scoring rate is `Predictor` on raw rows, {REQUEST_ROWS} a call.
"""


def spread(values: list[float]) -> str:
    return f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if len(values) > 1 else "")


def describe(settings: dict) -> str:
    return ", ".join(
        describe(value) if isinstance(value, dict) else f"{key} {value}" for key, value in settings.items()
    )


def section(dataset: Dataset, results: dict[str, dict]) -> str:
    metric, heading = ("auc", "AUC") if dataset.binary else ("accuracy", "Accuracy")
    scores, costs = [], []
    for name, result in sorted(results.items(), key=lambda item: mean(r["logloss"] for r in item[1]["runs"])):
        runs = result["runs"]
        figures = [spread([run[key] for run in runs]) for key in (metric, "logloss")]
        tried = len(result["trials"]) if name in PEERS else None
        scores.append([TITLES[name], *figures, len(runs), tried, describe(result["settings"]) or "defaults"])
        if name in VARIANTS:
            seconds = mean(run["wall_seconds"] for run in runs)
            rate = mean(run["scored_rows_per_second"] for run in runs)
            costs.append(
                [TITLES[name], f"{seconds:.0f}", ", ".join(run["precision"] for run in runs), f"{rate:,.0f}"]
            )
    parts = [
        f"## {dataset.title}\n",
        table(["Model", heading, "Log loss", "Seeds", "Trials", "Settings"], scores),
    ]
    if costs:
        parts.append(table(["Model", "Seconds to train", "Exported as", "Rows scored a second"], costs))
    return "\n".join(parts)


def write_report(folder: Path) -> Path:
    records, parts = [], [INTRODUCTION]
    for dataset in DATASETS.values():
        stored = {name: read_result(f"accuracy/{dataset.name}-{name}", folder=folder) for name in TITLES}
        if found := {name: record for name, record in stored.items() if record}:
            records += found.values()
            parts.append(section(dataset, {name: record["result"] for name, record in found.items()}))
    for name, study in STUDIES.items():
        if record := read_result(f"accuracy/{name}", folder=folder):
            records.append(record)
            parts.append(study.markdown(record["result"]))
    return write_markdown("accuracy", "\n".join(parts), records, folder=folder)
