"""Running a contender, and timing it and measuring its memory from outside."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path | int]


@dataclass(frozen=True)
class Watched:
    seconds: float
    peak_bytes: int  # the kernel's high-water mark of resident memory
    lines: list[tuple[float, str]]  # all that it printed, each line with the time of its arrival

    def matches(self, pattern: str) -> list[tuple[float, re.Match[str]]]:
        found = ((at, re.search(pattern, line)) for at, line in self.lines)
        return [(at, match) for at, match in found if match]


def watch(command: Command, folder: Path, threads: int) -> Watched:
    settings = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    settings |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    started = time.perf_counter()
    child = subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    assert child.stdout is not None
    with child.stdout:
        lines = [(time.perf_counter() - started, line) for line in child.stdout]
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit("".join(line for _, line in lines[-25:]) + f"This failed: {child.args}")
    return Watched(time.perf_counter() - started, usage.ru_maxrss * 1024, lines)
