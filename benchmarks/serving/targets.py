"""The figures that dcn aims for, each beside the one that was measured."""

from collections.abc import Callable, Iterator

from benchmarks.results import table
from benchmarks.serving.standings import PLAIN, Standings, sized

Row = tuple[str, str, str, bool]  # what, the figure, its target, and whether it is met


def against(title: str, standings: Standings, theirs: dict, target: float, layout: str | None = None) -> Row:
    def ratio(server: str) -> float:
        return (standings.entry(server, layout) if layout else standings.best(server))["rate"] / theirs[
            "rate"
        ]

    shipped, other = standings.servers[:2]
    figure = f"{ratio(shipped):.2f}x {theirs['server']} ({other.removeprefix('dcn ')}: {ratio(other):.2f}x)"
    return title, figure, f"{target}x", ratio(shipped) >= target


def throughput(result: dict, suffix: str) -> Iterator[Row]:
    for standings in (Standings(result, 100), Standings(result, 1000)):
        title = f"Requests a second, {sized(standings.candidates)}{suffix}"
        yield against(title, standings, standings.fastest_peer, 4)


def reference(result: dict) -> Iterator[Row]:
    one, hundred = Standings(result, 1), Standings(result, 100)
    yield from throughput(result, "")
    same_bytes = hundred.entry(PLAIN, "instances")
    yield against("The same bytes: 100 `instances`", hundred, same_bytes, 4, "instances")
    yield against("100 candidates, beside the plain server's best", hundred, hundred.best(PLAIN), 2.5)
    yield against("One candidate", one, one.fastest_peer, 1.5)
    ours, theirs = hundred.best(hundred.servers[0])["p99_ms"], hundred.fastest_peer["p99_ms"]
    figure = f"{ours / theirs:.2f}x {hundred.fastest_peer['server']} ({ours:.2f} and {theirs:.2f} ms)"
    yield "p99 at 100 candidates", figure, "at most 0.25x", ours / theirs <= 0.25


def vocabulary(result: dict) -> Iterator[Row]:
    title, share = f"{result['model']['vocabulary']:,} values", result["throughput_share"]
    yield f"{title}: throughput", f"{share:.0%} of the reference's", "80%", share >= 0.8
    seconds = result["cold_start_seconds"]
    yield f"{title}: ready from cold", f"{seconds:.1f} s", "within 5 s", seconds <= 5
    added = (result["private_bytes"]["two_workers"] - result["private_bytes"]["one_worker"]) / 1e6
    yield f"{title}: a second worker's private memory", f"{added:.0f} MB", "under 250 MB", added < 250


def metrics(result: dict) -> Iterator[Row]:
    yield "The cost of metrics at 100 candidates", f"{result['cost']:.1%}", "under 5%", result["cost"] < 0.05


def predict(result: dict) -> Iterator[Row]:
    """Rows and columns are set against the service in that layout, and the rest against its faster one."""
    service, command = result["service_rows_a_second"], result["command"]
    like = {"a list of dicts": service["instances"], "a dict of lists": service["columns"]}
    rates = [(f"`dcn predict` on {command['rows']:,} rows", command["rows_a_second"], None)]
    for form, rate in result["predictor_rows_a_second"].items():
        rates.append((f"`Predictor.predict` on {form}", rate, like.get(form)))
    for title, rate, served in rates:
        served = served or max(service.values())
        figure = f"{rate / served:.2f}x the service ({rate:,.0f} and {served:,.0f} rows a second)"
        yield title, figure, "over 1x", rate > served
    peak = command["peak_private_bytes"] / 1e9
    yield "`dcn predict`: peak private memory", f"{peak:.2f} GB", "under 2 GB", peak < 2


TARGETS: dict[str, Callable[[dict], Iterator[Row]]] = {
    "reference": reference,
    "context": lambda result: throughput(result, ", with context"),
    "vocabulary": vocabulary,
    "metrics": metrics,
    "predict": predict,
}


def markdown(results: dict[str, dict]) -> str:
    rows = [row for part, rows_of in TARGETS.items() if part in results for row in rows_of(results[part])]
    lines = [(*cells, "met" if met else "**missed**") for *cells, met in rows]
    return "## Targets\n\n" + table(["", "Measured", "Target", ""], lines)
