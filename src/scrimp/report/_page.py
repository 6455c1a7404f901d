"""A run's report as one self-contained HTML page, with no script, font, image or network use."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from scrimp.memory._sizes import MIB
from scrimp.report._charts import line_chart
from scrimp.report._curves import MEMORY_NAMES, Curves
from scrimp.report._markup import Markup, tag

HEAD = '<!doctype html><html lang="en"><meta name="generator" content="scrimp">'
_META = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def page(
    title: str,
    summary: str,
    curves: Curves,
    parts: Mapping[str, Sequence[int]],
    samples: Sequence[Sequence[str]],
) -> str:
    """Return the HTML of a run's report.

    `parts` maps each part of the peak memory to its predicted and measured bytes. Each of the
    `samples` is a label, an input, its output and its reference.
    """
    memory = {
        MEMORY_NAMES[key]: [(step, value / MIB) for step, value in curve.points]
        for key, curve in curves.memory.items()
    }
    loss = {name: curve.points for name, curve in curves.loss.items()}
    bleu = {name: curve.points for name, curve in curves.bleu.items()}
    label = _label(curves)
    loss[f"validation{label}"] = loss.pop("validation")
    sections = [
        line_chart("Memory in MiB", memory, curves.updates),
        _parts(parts),
        line_chart("Loss for each token", loss, curves.updates),
        line_chart(f"Validation BLEU{label}", bleu, curves.updates),
        line_chart("Target tokens a second", {"speed": curves.speed.points}, curves.updates),
        _samples(samples),
    ]
    heading = tag("h1", title), tag("p", summary), _figures(curves, memory)
    style = Path(__file__).with_name("style.css").read_text()
    head = HEAD + _META + tag("title", f"{title}: scrimp") + tag("style", Markup(style))
    return head + tag("body", *heading, tag("main", *sections)) + "</html>\n"


def _label(curves: Curves) -> str:
    return " on seen text" if curves.on_seen_text else ""


def _figures(curves: Curves, memory: Mapping[str, Sequence[tuple[float, float]]]) -> Markup:
    """Render the headline figures: updates, peak memory, best BLEU, speed and time."""
    figures = {"Updates": f"{curves.updates:,.0f}"}
    if memory["peak so far"]:
        _, peak = memory["peak so far"][-1]
        used = f"{peak:,.0f}"
        if memory["budget"]:
            _, budget = memory["budget"][-1]
            used += f" of {budget:,.0f}"
        figures["Peak memory"] = f"{used} MiB"
    best = curves.best
    if best:
        when = f"{_label(curves)}, at update {best['step']:,.0f}"
        if "bleu" in best:
            figures[f"Best BLEU{when}"] = f"{best['bleu']:.2f}"
        else:
            figures[f"Best loss{when}"] = f"{best['loss']:.3f}"
    if curves.seconds:
        figures["Target tokens a second"] = f"{curves.tokens / curves.seconds:,.0f}"
        figures["Time in updates"] = str(timedelta(seconds=round(curves.seconds)))
    items = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("dl", *items)


def _parts(parts: Mapping[str, Sequence[int]]) -> Markup:
    """Render the table of predicted and measured bytes for each part of the peak memory."""
    if not parts:
        return Markup("")
    largest = max(1, *(size for sizes in parts.values() for size in sizes))

    def row(name: str, sizes: Sequence[int], bars: Sequence[Markup]) -> Markup:
        numbers = (tag("td", f"{size / MIB:,.0f}", class_="number") for size in sizes)
        return tag("tr", tag("td", name), *numbers, tag("td", *bars, class_="bars"))

    columns = [tag("th", name, class_="number") for name in ("predicted", "measured")]
    rows = [tag("tr", tag("th", "part"), *columns, tag("th"))]
    for name, sizes in parts.items():
        bars = [
            tag("div", class_=f"bar {style}", style=f"width: {100 * size / largest:.1f}%")
            for style, size in zip(("planned", "c0"), sizes, strict=True)
        ]
        rows.append(row(name, sizes, bars))
    totals = [sum(column) for column in zip(*parts.values(), strict=True)]
    rows.append(row("peak", totals, bars=[]))
    keys = tag("span", "predicted", class_="key planned"), tag("span", "measured", class_="key c0")
    return tag("section", tag("h2", "The peak by part, in MiB", *keys), tag("table", *rows))


def _samples(samples: Sequence[Sequence[str]]) -> Markup:
    """Render the table of sample outputs."""
    if not samples:
        return Markup("")
    head = tag("tr", *(tag("th", name) for name in ("", "input", "output", "reference")))
    rows = (tag("tr", *(tag("td", cell, dir="auto") for cell in sample)) for sample in samples)
    table = tag("table", head, *rows)
    return tag("section", tag("h2", "Samples"), table, class_="wide")
