import re

import numpy as np
import pytest

from scrimp.text._alignment import MisalignmentFinder
from scrimp.text._sources import TextFile
from scrimp.text._survey import survey


def lengths(count, seed=0, ratio=1.2, noise=0.13):
    """Return line lengths with the spread and correlation of captions and their translations."""
    rng = np.random.default_rng(seed)
    sources = rng.lognormal(4, 0.33, count)
    targets = sources * ratio * rng.lognormal(0, noise, count)
    return [side.round().astype(int).tolist() for side in (sources, targets)]


def misalignment_in(sources, targets, block=100):
    finder, count = MisalignmentFinder(), min(len(sources), len(targets))
    for start in range(0, count, block):
        span = slice(start, min(count, start + block))
        sides = (["x" * n for n in side[span]] for side in (sources, targets))
        finder.add(list(range(span.start + 1, span.stop + 1)), *sides)
    return finder.finish()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("count", "line", "offset"), [(200, 100, 1), (3000, 1, -1), (3000, 2900, 3), (3000, 1025, -16)]
)
def test_a_misalignment_is_found_near_its_line(seed, count, line, offset):
    sources, targets = lengths(count, seed, ratio=(0.3, 1.2, 2)[seed])
    del (sources if offset > 0 else targets)[line - 1 : line - 1 + abs(offset)]
    misalignment = misalignment_in(sources, targets)
    assert misalignment.offset == offset
    assert abs(misalignment.line - line) <= 5 + abs(offset)
    assert misalignment_in(sources, targets, block=7) == misalignment


def test_a_temporary_misalignment_and_one_beyond_the_largest_offset_are_found():
    sources, targets = lengths(6000)
    mended = targets[:2000] + targets[2001:2200] + [50] + targets[2200:]
    assert abs(misalignment_in(sources, mended).line - 2001) <= 5
    misalignment = misalignment_in(sources, targets[:3000] + targets[3400:])
    assert misalignment.offset is None
    assert abs(misalignment.line - 3001) <= 30


@pytest.mark.parametrize("kind", ["usual", "unrelated", "sorted", "joined", "blanks", "constant"])
def test_aligned_text_raises_no_alarm(kind):
    sources, targets = lengths(30_000, noise=3 if kind == "unrelated" else 0.13)
    if kind in ("sorted", "joined"):
        rest = lengths(5000, 1, ratio=0.5)
        if kind == "sorted":
            rest = map(list, zip(*sorted(zip(*rest, strict=True), key=lambda p: p[0]), strict=True))
        sources, targets = (a + b for a, b in zip((sources, targets), rest, strict=True))
    elif kind == "blanks":
        targets[9000:9900] = [0] * 900
    elif kind == "constant":
        sources, targets = [5] * 2000, [7] * 2000
    assert misalignment_in(sources, [min(n, 5000) for n in targets]) is None


def test_the_warning_names_both_files_and_the_line(tmp_path, caplog):
    sources, targets = lengths(400)
    files = [TextFile.named(tmp_path / name) for name in ("a.en", "a.fr")]
    for file, side in zip(files, (sources, [9, *targets[:-1]]), strict=True):
        file.path.write_text("".join("x" * n + "\n" for n in side))
    survey(files, "utf-8")
    assert re.search(r"a\.en and .*a\.fr may have slipped .* at about line [1-5]:", caplog.text)
    assert "the target 1 line below it" in caplog.text
