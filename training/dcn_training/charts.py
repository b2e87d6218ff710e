"""Small SVG charts. They are built as element trees, so a name can only ever be text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from dcn.compiled import Doubles

WIDTH = 360
_HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 290, 54, 10, 14, 42
_LABEL_WIDTH, _LABEL_CHARACTERS = 118, 17


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    dots: bool = False
    errors: Sequence[float] = ()  # drawn above and below each point


def tag(name: str, attributes: Mapping[str, object], *children: Element | str) -> Element:
    """An element of HTML or SVG."""
    shown = {
        key: f"{value:.4g}" if isinstance(value, float) else str(value) for key, value in attributes.items()
    }
    element = Element(name, shown)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def line_chart(lines: Sequence[Line], x_title: str, y_title: str, *, diagonal: bool = False) -> Element:
    """With `diagonal`, both axes run from 0 to the same share, and the line `y = x` is drawn."""
    xs, ys = ([point[axis] for line in lines for point in line.points] for axis in (0, 1))
    if diagonal:
        x_ticks = y_ticks = _ticks(0, max(xs + ys))
    else:
        x_ticks, y_ticks = _ticks(0, max(xs), whole=True), _ticks(min(ys), max(ys))
    left, right, top, bottom = _LEFT, WIDTH - _RIGHT, _TOP, _HEIGHT - _BOTTOM
    x_of, y_of = _scale(x_ticks, left, right), _scale(y_ticks, bottom, top)
    parts = [_text(x_title, (left + right) / 2, _HEIGHT - 6, "middle")]
    parts.append(tag("g", {"transform": f"translate(10 {(top + bottom) // 2}) rotate(-90)"}))
    parts[-1].append(_text(y_title, 0, 0, "middle"))
    for tick in x_ticks:
        parts.append(
            _text(f"{tick * 100:g}%" if diagonal else f"{tick:g}", x_of(tick), bottom + 17, "middle")
        )
    for tick in y_ticks:
        parts.append(_path([(left, y_of(tick)), (right, y_of(tick))], "grid"))
        parts.append(_text(f"{tick * 100:g}%" if diagonal else f"{tick:g}", left - 6, y_of(tick) + 4, "end"))
    if diagonal:
        parts.append(_path([(left, bottom), (right, top)], "ideal"))
    for at, line in enumerate(lines):
        drawn = tag(
            "g", {"class": f"series{at}"}, _path([(x_of(x), y_of(y)) for x, y in line.points], "line")
        )
        for (x, y), error in zip(line.points, line.errors, strict=False):
            drawn.append(_path([(x_of(x), y_of(y - error)), (x_of(x), y_of(y + error))], "error"))
        for x, y in line.points if line.dots else ():
            tip = tag("title", {}, f"{x_title} {x:.4g}, {y_title} {y:.4g}")
            drawn.append(tag("circle", {"cx": x_of(x), "cy": y_of(y), "r": 3}, tip))
        parts.append(drawn)
    keys = [tag("li", {"class": f"series{at}"}, tag("span", {}, line.name)) for at, line in enumerate(lines)]
    return tag("div", {}, _svg(_HEIGHT, f"{y_title} by {x_title}", parts), tag("ul", {"class": "key"}, *keys))


def bar_chart(shares: Mapping[str, float], title: str) -> Element:
    longest, parts = max(max(shares.values()), 1e-12), []
    for at, (name, share) in enumerate(shares.items()):
        y, length = 22 * at + 4, share / longest * (WIDTH - _LABEL_WIDTH - 48)
        bar = {"x": _LABEL_WIDTH, "y": y, "width": max(length, 0.5), "height": 15, "rx": 2, "class": "fill"}
        parts += [_name(name, _LABEL_WIDTH - 8, y + 12, "end"), tag("rect", bar)]
        parts.append(_text(f"{share:.1%}", _LABEL_WIDTH + length + 6, y + 12, "start"))
    return _svg(22 * len(shares) + 4, title, parts)


def heat_map(names: Sequence[str], values: Doubles, title: str) -> Element:
    """The half of a symmetric matrix that lies below its diagonal."""
    side = min(44.0, (WIDTH - _LABEL_WIDTH) / (len(names) - 1))
    largest, bottom, parts = max(float(values.max()), 0.05), side * (len(names) - 1), []
    for row in range(1, len(names)):
        y = side * (row - 1)
        parts.append(_name(names[row], _LABEL_WIDTH - 8, y + side / 2 + 4, "end"))
        for column in range(row):
            x, value = _LABEL_WIDTH + side * column, float(values[row, column])
            cell = {"x": x, "y": y, "width": side - 1.5, "height": side - 1.5, "rx": 2, "class": "fill"}
            shown = _text(f"{value:.2f}"[:4].lstrip("0"), x + side / 2 - 0.75, y + side / 2 + 2.5, "middle")
            shown.set("class", "cell strong" if value > 0.6 * largest else "cell")
            tip = tag("title", {}, f"{names[row]} and {names[column]}: {value:.3f}")
            parts.append(
                tag("g", {}, tip, tag("rect", cell | {"opacity": 0.06 + 0.94 * value / largest}), shown)
            )
        place = f"translate({_LABEL_WIDTH + side * (row - 0.5) + 3:.0f} {bottom + 9:.0f}) rotate(-45)"
        parts.append(tag("g", {"transform": place}, _name(names[row - 1], 0, 0, "end")))
    return _svg(bottom + 18 + 5 * min(max(map(len, names)), _LABEL_CHARACTERS), title, parts)


def _ticks(low: float, high: float, *, whole: bool = False) -> list[float]:
    """About five round numbers that span `low` to `high`."""
    rough = max(high - low, abs(high) / 1000, 5 if whole else 1e-9) / 5
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough * 0.999)
    first = math.floor(low / step)
    return [at * step for at in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * min(max((value - ticks[0]) / (ticks[-1] - ticks[0]), 0), 1)


def _svg(height: float, title: str, parts: Sequence[Element]) -> Element:
    return tag("svg", {"viewBox": f"0 0 {WIDTH} {height:.0f}", "role": "img", "aria-label": title}, *parts)


def _path(points: Sequence[tuple[float, float]], style: str) -> Element:
    return tag("polyline", {"points": " ".join(f"{x:.1f},{y:.1f}" for x, y in points), "class": style})


def _text(text: str, x: float, y: float, anchor: str) -> Element:
    return tag("text", {"x": x, "y": y, "text-anchor": anchor}, text)


def _name(name: str, x: float, y: float, anchor: str) -> Element:
    """A long name loses its middle, since names often differ only at one end, and is whole in the tooltip."""
    half = _LABEL_CHARACTERS // 2
    label = _text(name if len(name) <= _LABEL_CHARACTERS else f"{name[:half]}…{name[-half:]}", x, y, anchor)
    label.set("class", "name")
    label.append(tag("title", {}, name))
    return label
