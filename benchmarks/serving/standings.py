"""Who was fastest, read from a comparison's stored result."""

from dataclasses import dataclass

PLAIN, MLSERVER_INFER = "Plain FastAPI", "MLServer, infer route"


@dataclass(frozen=True)
class Standings:
    """The entries of one comparison at one size of request."""

    result: dict
    candidates: int

    @property
    def entries(self) -> list[dict]:
        return [entry for entry in self.result["entries"] if entry["candidates"] == self.candidates]

    @property
    def servers(self) -> list[str]:
        return list(dict.fromkeys(entry["server"] for entry in self.entries))

    def best(self, server: str) -> dict:
        """The server's fastest layout, among those that ran the most rounds."""
        own = [entry for entry in self.entries if entry["server"] == server]
        return max(own, key=lambda entry: (len(entry["rates"]), entry["rate"]))

    def entry(self, server: str, layout: str) -> dict | None:
        found = (entry for entry in self.entries if (entry["server"], entry["layout"]) == (server, layout))
        return next(found, None)

    @property
    def fastest_peer(self) -> dict:
        peers = [self.best(server) for server in self.servers if not server.startswith("dcn")]
        return max(peers, key=lambda entry: entry["rate"])


def standings_of(result: dict) -> list[Standings]:
    return [
        Standings(result, size) for size in dict.fromkeys(entry["candidates"] for entry in result["entries"])
    ]


def sized(candidates: int) -> str:
    return f"{candidates:,} candidate{'s' if candidates > 1 else ''}"
