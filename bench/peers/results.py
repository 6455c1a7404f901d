"""The table and the plot."""

import re
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import median

_MARKS = "<!-- make bench -->\n", "<!-- end -->\n"


class Results:
    """Each round's figure and peak, by job and by contender."""

    def __init__(self) -> None:
        self.jobs: dict[str, dict[str, list[tuple[float, int]]]] = defaultdict(dict)

    def add(self, job: str, contender: str, figure: float, peak_bytes: int) -> None:
        print(f"{job}: {contender}: {figure:,.1f} in {peak_bytes / 2**20:,.0f} MiB", flush=True)
        self.jobs[job].setdefault(contender, []).append((figure, peak_bytes))

    def figures(self, job: str, contender: str) -> list[float]:
        return [figure for figure, _ in self.jobs[job][contender]]

    def point(self, job: str, contender: str) -> tuple[float, float]:
        """The highest peak in MiB, and the median figure."""
        peak = max(peak for _, peak in self.jobs[job][contender])
        return peak / 2**20, median(self.figures(job, contender))

    def against(self, job: str, ours: str, theirs: str, form: str = "{:.2f}×") -> str:
        return spread(self.figures(job, ours), self.figures(job, theirs), form)

    def table(self) -> str:
        lines = ["| | Figure | Against Marian (range) | Peak MiB |", "|---|---|---|---|"]
        for job, contenders in self.jobs.items():
            lines.append(f"| **{job}** | | | |")
            for name in contenders:
                peak, figure = self.point(job, name)
                shown = f"{figure:,.0f}" if figure > 30 else f"{figure:.1f}"
                ratio = "" if name == "Marian" else self.against(job, name, "Marian")
                lines.append(f"| {name} | {shown} | {ratio} | {peak:,.0f} |")
        return "\n".join(lines)

    def plot(self, job: str, path: Path) -> None:
        import matplotlib.pyplot as plt

        plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "scrimp"}
        figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
        for name, marker in zip(self.jobs[job], cycle("os*D^vPX<"), strict=False):
            colour = "C1" if name.startswith("scrimp") else "C0"
            axes.plot(*self.point(job, name), marker, color=colour, label=name.replace("`", ""))
        axes.legend(loc="upper right", fontsize="small")
        axes.set(xlabel="Peak memory, MiB", ylabel=job)
        axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def spread(ours: list[float], theirs: list[float], form: str) -> str:
    """The median of each round's ratio, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{form} ({form} to {form})".format(median(ratios), min(ratios), max(ratios))


def publish(text: str, page: Path) -> None:
    before, _, after = re.split("|".join(_MARKS), page.read_text())
    page.write_text(f"{before}{_MARKS[0]}{text}\n{_MARKS[1]}{after}")
