"""The headline comparison as SVG: a panel of bars for each size of request."""

from html import escape

from benchmarks.serving.standings import Standings, sized, standings_of

LABELS, PANEL, LONGEST_BAR, ROW, TOP = 190, 230, 165, 26, 66
COLOURS = {"dcn int8": "#1f5fbf", "dcn float32": "#7fa8e0"}
PEER_COLOUR = "#a0a4ab"
TITLE = "Requests a second on one core, each server in its fastest JSON layout (synthetic log)"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def panel(standings: Standings, left: int) -> list[str]:
    rates = {server: standings.best(server)["rate"] for server in standings.servers}
    shapes = [text(left, TOP - 10, sized(standings.candidates), 'font-weight="600"')]
    for row, (server, rate) in enumerate(rates.items()):
        width, top = LONGEST_BAR * rate / max(rates.values()), TOP + row * ROW
        colour = COLOURS.get(server, PEER_COLOUR)
        shapes.append(f'<rect x="{left}" y="{top}" width="{width:.1f}" height="{ROW - 7}" fill="{colour}"/>')
        shapes.append(text(left + width + 6, top + 14, f"{rate:,.0f}"))
    return shapes


def svg(result: dict) -> str:
    cells = standings_of(result)
    width, height = LABELS + PANEL * len(cells), TOP + ROW * len(cells[0].servers) + 10
    shapes = [
        f"<title>{TITLE}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 26, TITLE, 'font-size="15" font-weight="600"'),
    ]
    for row, server in enumerate(cells[0].servers):
        shapes.append(text(LABELS - 10, TOP + row * ROW + 14, server, 'text-anchor="end"'))
    for column, standings in enumerate(cells):
        shapes += panel(standings, LABELS + column * PANEL)
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = 'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#1c1e21"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} {style}>', *shapes, "</svg>\n"]
    )
