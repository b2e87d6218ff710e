"""Each part's result as Markdown."""

from benchmarks.results import table
from benchmarks.serving.load import CONNECTIONS
from benchmarks.serving.standings import MLSERVER_INFER, sized, standings_of

METHOD = f"""# Serving

Every log and request here is synthetic, in Criteo's shape: 13 numbers and 26 ids with a long tail, of which
1% are new to the model. Each server has one core, and `wrk` keeps {CONNECTIONS} connections busy from
another. The servers that are not being timed are frozen. Scores are checked before anything is timed, and
one reply other than 200 ends the run. Figures are requests a second unless they say otherwise: the median,
where there are several rounds.

dcn runs as shipped, with validation and metrics. The peers run the same network as its stock float32
export, behind `orjson`, dicts and NumPy, with no metrics or logs. Only the plain server, MLServer's infer
route and BentoML's API method go through pydantic; the peers' other routes take the body as bytes and
validate nothing.
"""


def by_size(heading: str, rates: dict[str, dict]) -> str:
    sizes = list(dict.fromkeys(size for row in rates.values() for size in row))
    rows = [(name, *(f"{row[size]:,.0f}" for size in sizes)) for name, row in rates.items()]
    return table([heading, *(sized(int(size)) for size in sizes)], rows)


def rates_of(result: dict, key: str) -> dict[str, dict]:
    rates: dict[str, dict] = {}
    for entry in result["entries"]:
        rates.setdefault(entry[key], {})[entry["candidates"]] = entry["rate"]
    return rates


def comparison(title: str, result: dict) -> str:
    model, gap, cells = result["model"], result["int8_gap"], standings_of(result)
    rows = []
    for entry in cells[0].entries:
        found = [(cell, cell.entry(entry["server"], entry["layout"])) for cell in cells]
        rates = [
            ("**{:,.0f}**" if own is cell.best(own["server"]) else "{:,.0f}").format(own["rate"])
            for cell, own in found
        ]
        at_hundred = next(own for cell, own in found if cell.candidates == 100)
        rows.append((entry["server"], entry["layout"], *rates, f"{at_hundred['p99_ms']:.1f}"))
    for name in ("the fastest peer", MLSERVER_INFER):
        for ours in cells[0].servers[:2]:
            rivals = [cell.best(name) if name in cell.servers else cell.fastest_peer for cell in cells]
            ratios = [
                cell.best(ours)["rate"] / rival["rate"] for cell, rival in zip(cells, rivals, strict=True)
            ]
            rows.append((f"{ours} over {name}", None, *(f"{ratio:.2f}x" for ratio in ratios), None))
    header = ["Server", "Layout", *(sized(cell.candidates) for cell in cells), "p99 at 100, ms"]
    rounds = max(len(entry["rates"]) for entry in result["entries"])
    return (
        f"## {title}\n\n{model['vocabulary']:,} vocabulary values. "
        f'`precision = "auto"` chose {model["precision"]}. '
        f"int8 moved a probability by {gap['mean']:.2g} on average, "
        f"and by {gap['largest']:.2g} at most. "
        f"Each server's fastest layout is in bold. Rounds for those: {rounds}.\n\n"
    ) + table(header, rows)


def protocols(result: dict) -> str:
    return f"## Protocols\n\ndcn {result['model']['precision']}, at the reference shape.\n\n" + by_size(
        "Layout", rates_of(result, "layout")
    )


def limit(result: dict) -> str:
    return (
        "## The limit\n\nCalls a second of bare onnxruntime on ready-made ids, with prefetching for dcn.\n\n"
        + by_size("Graph", result["rates"])
    )


def paths(result: dict) -> str:
    return (
        "## Other paths\n\ndcn int8 at the reference shape, with a smaller vocabulary. One round. "
        f"`dcn --help` takes {result['help_seconds']:.2f} s.\n\n"
    ) + by_size("Path", rates_of(result, "server"))


def interference(results: dict[str, dict]) -> str:
    shares = [entry["core_share"] for result in results.values() for entry in result.get("entries", ())]
    return f"While it was timed, each server used at least {min(shares):.0%} of its core.\n" if shares else ""
