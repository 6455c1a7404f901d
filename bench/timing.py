"""Running one contender in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def measured(command: list[str], log: Path, warm_up: int) -> tuple[float, int, str]:
    """Target tokens a second by its log, peak bytes by the kernel's count, and what it printed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen([sys.executable, *command], stdout=out, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        for file in (out, errors):
            file.seek(0)
        if status:
            sys.exit(errors.read())
        printed = out.read()
    events = map(json.loads, log.read_text().splitlines())
    updates = [event for event in events if event["event"] == "update"][warm_up:]
    tokens, seconds = (sum(u[key] for u in updates) for key in ("target_tokens", "seconds"))
    return tokens / seconds, usage.ru_maxrss * 1024, printed
