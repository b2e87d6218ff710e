"""Results are kept as JSON, with what it takes to repeat them, and as Markdown tables to read."""

import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.environments import installed_versions

RESULTS = Path(__file__).resolve().parent / "results"
PACKAGES = ["dcn-ctr", "torch", "onnxruntime", "numba", "numpy", "pyarrow", "fastapi", "uvicorn"]
CPU_FEATURES = {"avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimddp", "bf16"}


def hardware() -> dict:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "features": sorted(CPU_FEATURES & set(cpu.get("flags", cpu.get("Features", "")).split())),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
    }


def checksums(paths: Iterable[Path]) -> dict[str, str]:
    """SHA-256 by file name."""
    sums = {}
    for path in paths:
        with path.open("rb") as file:
            sums[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return sums


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. `None` is an empty cell."""
    lines = [header, ["---"] * len(header), *rows]
    cells = (("" if cell is None else str(cell).replace("|", "\\|") for cell in line) for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def write_result(
    name: str,
    result: dict,
    markdown: str | None = None,
    *,
    seeds: Sequence[int] = (),
    data: Iterable[Path] = (),
    versions: dict[str, str] | None = None,
    folder: Path = RESULTS,
) -> Path:
    """Write `name`.json, and `name`.md if there is `markdown`. `versions` adds the peers' to our own."""
    record = {
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": hardware(),
        "versions": {"python": platform.python_version()}
        | installed_versions(sys.executable, PACKAGES)
        | (versions or {}),
        "seeds": list(seeds),
        "data_sha256": checksums(data),
        "result": result,
    }
    path = folder / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
    if markdown is not None:
        write_markdown(name, markdown, [record], folder=folder)
    return path


def read_result(name: str, *, folder: Path = RESULTS) -> dict | None:
    """The record that `write_result` stored, if any."""
    path = folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def write_markdown(name: str, markdown: str, records: Iterable[dict], *, folder: Path = RESULTS) -> Path:
    """Write `name`.md, closing with the machines on which `records` were measured."""
    machines = {
        "{cores} cores of {cpu} ({flags}), {memory_gib} GiB".format(
            **record["hardware"], flags=", ".join(record["hardware"]["features"])
        )
        for record in records
    }
    path = folder / f"{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        f"{markdown.rstrip()}\n\nMeasured on {'; '.join(sorted(machines))}. "
        "The JSON files hold the versions, seeds and data checksums.\n"
    )
    return path
