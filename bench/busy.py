"""The speed of training beside one other busy process, as a share of its speed alone.

python bench/busy.py SOURCE TARGET [FLAGS OF scrimp train]
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.results import spread
from watching import measured

ROUNDS, WARM_UP, UPDATES = 3, 3, 10


def rate(source: str, target: str, *flags: str) -> float:
    with TemporaryDirectory() as out:
        command = ["-m", "scrimp", "train", "--train", source, target, "--out", out, *flags]
        command += ["--device", "cpu", "--memory", "512MiB", "--steps", str(WARM_UP + UPDATES)]
        return measured(command, Path(out, "log.jsonl"), WARM_UP)[0]


def main() -> None:
    alone, beside = [], []
    for _ in range(ROUNDS):
        alone.append(rate(*sys.argv[1:]))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            try:
                beside.append(rate(*sys.argv[1:]))
            finally:
                other.kill()
    print(f"Beside a busy process: {spread(beside, alone, '{:.0%}')} of the speed alone")


if __name__ == "__main__":
    main()
