"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence

from scrimp.report._curves import Point
from scrimp.report._markup import Markup, tag

_WIDTH, _HEIGHT = 500, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 484, 10, 214
_COLOURS = 6  # the number of line colours in style.css
_FEW_POINTS = 30  # a line with at most this many points gets a dot on each


def line_chart(title: str, lines: Mapping[str, Sequence[Point]], updates: float) -> Markup:
    """Draw `lines` against the update number, or return empty markup if they have no points.

    Both axes start at 0. A line called "budget" is drawn as a limit.
    """
    lines = {name: points for name, points in lines.items() if points}
    if not lines:
        return Markup("")
    rows = _ticks(1.04 * max(y for points in lines.values() for _, y in points))
    width = max(1, updates)

    def x_of(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / width, 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / rows[-1], 1)

    drawn = [tag("text", "update", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 3, text_anchor="middle")]
    for value in rows:
        y = y_of(value)
        drawn.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
        drawn.append(tag("text", f"{value:,.10g}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for step in _ticks(width):
        if step <= width and step == int(step):
            x = x_of(step)
            drawn.append(tag("text", f"{step:,.0f}", x=x, y=_BOTTOM + 16, text_anchor="middle"))
    legend = []
    for index, (name, points) in enumerate(lines.items()):
        style = "limit" if name == "budget" else f"c{(index - ('budget' in lines)) % _COLOURS}"
        points = [(0, points[0][1]), *points] if name == "budget" else points
        path = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in points)
        drawn.append(tag("polyline", points=path, class_=style))
        if len(points) <= _FEW_POINTS and name != "budget":
            drawn += [tag("circle", cx=x_of(x), cy=y_of(y), r=2.5, class_=style) for x, y in points]
        legend.append(tag("span", name, class_=f"key {style}"))
    picture = tag("svg", *drawn, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("section", tag("h2", title, *(legend if len(legend) > 1 else ())), picture)


def _ticks(top: float) -> list[float]:
    """Return round axis ticks from 0 to `top` or a little beyond."""
    top = top if top > 1e-6 else 1
    unit = 10.0 ** math.floor(math.log10(top / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 6.001)
    return [step * index for index in range(math.ceil(top / step) + 1)]
