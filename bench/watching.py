"""Running a contender, and timing it and measuring its memory from outside."""

import json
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
    code: int
    seconds: float
    peak_bytes: int  # the kernel's high-water mark of resident memory
    lines: list[tuple[float, str]]  # all that it printed, each line with the time of its arrival

    def matches(self, pattern: str) -> list[tuple[float, re.Match[str]]]:
        found = ((at, re.search(pattern, line)) for at, line in self.lines)
        return [(at, match) for at, match in found if match]


def watch(
    command: Command, folder: Path | None = None, threads: int = 0, *, may_fail: bool = False
) -> Watched:
    settings = {"PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    settings |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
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
    if child.returncode and not may_fail:
        sys.exit("".join(line for _, line in lines[-25:]) + f"This failed: {child.args}")
    return Watched(child.returncode, time.perf_counter() - started, usage.ru_maxrss * 1024, lines)


def measured(arguments: list[str], log: Path, warm_up: int) -> tuple[float, int, str]:
    """For Python: target tokens a second by its log, its peak bytes, and its last line."""
    done = watch([sys.executable, *arguments])
    events = map(json.loads, log.read_text().splitlines())
    updates = [event for event in events if event["event"] == "update"][warm_up:]
    tokens, seconds = (sum(u[key] for u in updates) for key in ("target_tokens", "seconds"))
    return tokens / seconds, done.peak_bytes, done.lines[-1][1] if done.lines else ""
