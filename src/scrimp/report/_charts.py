"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence

from scrimp.report._curves import Point
from scrimp.report._markup import Markup, tag

_WIDTH = 500
_HEIGHT = 250
# The edges of the plot. The labels go to its left and below it.
_LEFT = 50
_RIGHT = 484
_TOP = 10
_BOTTOM = 214
_HEADROOM = 1.04  # so that the highest line does not lie on the edge
_MOST_INTERVALS = 6  # between the ticks of an axis
_LIMIT = "budget"  # the name of a line that is drawn as a limit
_COLOURS = 6  # the number of line colours in style.css
_FEW_POINTS = 30  # a line with at most this many points gets a dot on each


def line_chart(title: str, lines: Mapping[str, Sequence[Point]], updates: float) -> Markup:
    """Draw `lines` against the update number, or return empty markup if they have no points.

    Both axes start at 0. A line called "budget" is drawn as a limit.
    """
    lines = {name: points for name, points in lines.items() if points}
    if not lines:
        return Markup("")
    highest = max(value for points in lines.values() for _, value in points)
    plot = _Plot(max(1, updates), _ticks(_HEADROOM * highest))
    drawn = plot.axes()
    legend = []
    first_colour = -1 if _LIMIT in lines else 0  # the limit comes first, and takes no colour
    for colour, (name, points) in enumerate(lines.items(), start=first_colour):
        if name == _LIMIT:
            style = "limit"
            _, first_value = points[0]
            drawn.append(plot.line([(0, first_value), *points], style))
        else:
            style = f"c{colour % _COLOURS}"
            drawn.append(plot.line(points, style))
            if len(points) <= _FEW_POINTS:
                drawn += plot.dots(points, style)
        legend.append(tag("span", name, class_=f"key {style}"))
    if len(legend) == 1:  # the title names a lone line
        legend = []
    picture = tag("svg", *drawn, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("section", tag("h2", title, *legend), picture)


class _Plot:
    """Places points in the picture. `rows` are the values of its horizontal lines."""

    def __init__(self, updates: float, rows: list[float]) -> None:
        self._updates = updates
        self._rows = rows

    def axes(self) -> list[Markup]:
        middle = (_LEFT + _RIGHT) / 2
        drawn = [tag("text", "update", x=middle, y=_HEIGHT - 3, text_anchor="middle")]
        for value in self._rows:
            y = self._y(value)
            drawn.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y))
            drawn.append(tag("text", f"{value:,.10g}", x=_LEFT - 6, y=y + 4, text_anchor="end"))
        for step in _ticks(self._updates):
            if step <= self._updates and step == int(step):
                x = self._x(step)
                drawn.append(tag("text", f"{step:,.0f}", x=x, y=_BOTTOM + 16, text_anchor="middle"))
        return drawn

    def line(self, points: Sequence[Point], style: str) -> Markup:
        path = " ".join(f"{self._x(step)},{self._y(value)}" for step, value in points)
        return tag("polyline", points=path, class_=style)

    def dots(self, points: Sequence[Point], style: str) -> list[Markup]:
        return [
            tag("circle", cx=self._x(step), cy=self._y(value), r=2.5, class_=style)
            for step, value in points
        ]

    def _x(self, step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / self._updates, 1)

    def _y(self, value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / self._rows[-1], 1)


def _ticks(top: float) -> list[float]:
    """Return round axis ticks from 0 to `top` or a little beyond."""
    if top <= 1e-6:  # a line at zero still needs an axis
        top = 1
    unit = 10.0 ** math.floor(math.log10(top / _MOST_INTERVALS))
    steps = (unit * factor for factor in (1, 2, 5, 10))
    step = next(each for each in steps if top / each <= _MOST_INTERVALS + 0.001)  # for rounding
    return [step * index for index in range(math.ceil(top / step) + 1)]
