"""Model folders that tests may change, filled with variants of the demo model."""

from pathlib import Path

from benchmarks.soak.shelf import Shelf
from dcn_training.synthetic import LABEL, TRUTH, click_log


def demo_requests(count: int = 4, candidates: int = 20) -> list[dict]:
    log = click_log(count * candidates, seed=7).drop_columns([LABEL, TRUTH])
    return [{"columns": log.slice(at * candidates, candidates).to_pydict()} for at in range(count)]


def demo_shelf(folder: Path, demo_model: Path, *versions: int) -> Shelf:
    shelf = Shelf(folder, demo_model / "1", demo_requests())
    shelf.add(*versions)
    return shelf
