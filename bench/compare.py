"""scrimp beside its peers: training, starting and translating, with speed and peak memory.

    make bench DATA=MULTI30K_FOLDER

Every contender runs in a process of its own, in turn, several times over. Use an idle machine.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from peers import commands, text
from peers.environments import installed
from peers.results import Results, publish, spread
from watching import Command, Watched, watch

PEERS = Path(__file__).with_name("peers").absolute()
SCRIMP = [sys.executable, "-m", "scrimp"]
TRAIN = [*SCRIMP, "train", "--train", "../train.en", "../train.fr", "--device", "cpu"]
TOOLKITS = {"Eole": commands.eole, "Sockeye": commands.sockeye, "Joey NMT": commands.joeynmt}
MODEL_UPDATES = 400
WARM_UP = 3  # updates that are not timed
TRAINING = "Training, target tokens/s"
STARTING = "Seconds from raw text to the first update"
RESTARTING = "The same, given a vocabulary"
SEARCHING = "Beam 5, sentences/s"
PLAIN, BUDGETED, UNLIMITED = "`nn.Transformer`", "scrimp, 512MiB", "scrimp, no limit"
BF16, TRIMMED = "scrimp, 512MiB, bf16", "`nn.Transformer`, trimmed"


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.folder, self.threads = args.folder.absolute(), args.threads
        self.updates, self.results = WARM_UP + args.updates, Results()
        self.toolkits = [] if args.marian_only else list(TOOLKITS)
        self.tools = {
            name: installed(name.lower().replace(" ", ""), self.folder / "environments")
            for name in ("Marian", *self.toolkits)
        }
        self.model = self.folder / "model"
        self.product_rates: list[float] = []
        self.words: dict[str, float] = {}

    def prepare(self, data: Path) -> None:
        """Train models to search with, for ten minutes. Once they are there, this takes seconds."""
        text.copy_raw(data, self.folder)
        print(f"Training the models to translate with, in {self.folder}", flush=True)
        self.run([*TRAIN, "--out", self.model, "--steps", MODEL_UPDATES, "--warmup", 150])
        text.cut_into_pieces(self.model / "vocab.model", self.folder)
        if not (saved := self.folder / "marian.npz").exists():
            with self.scratch() as folder:
                marian = commands.marian(self.tools["Marian"], MODEL_UPDATES, self.threads)
                watch(marian, folder, self.threads)
                (folder / "model.npz").rename(saved)
        self.run([*SCRIMP, "export", self.model, "--out", self.folder / "ctranslate2"])
        planned = self.run([*SCRIMP, "plan", "--device", "cpu"])
        self.has_bf16 = bool(planned.matches("in bf16"))

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.folder) as folder:
            yield Path(folder)

    def run(self, command: Command | Callable[[Path], Command]) -> Watched:
        with self.scratch() as folder:
            return watch(command(folder) if callable(command) else command, folder, self.threads)

    def train(self) -> None:
        def timed(name: str, done: Watched, pattern: str = r"^update (\d+)$") -> None:
            updates = done.matches(pattern)[WARM_UP - 1 :]
            tokens = sum(int(match[1].replace(",", "")) for _, match in updates[1:])
            print(f"{name} has {tokens / (len(updates) - 1):,.0f} target tokens an update")
            rate = tokens / (updates[-1][0] - updates[0][0])
            self.results.add(TRAINING, name, rate, done.peak_bytes)

        ours = [sys.executable, commands.METERED, "scrimp", self.updates]
        ours += ["../train.en", "../train.fr", "out=run", "device=cpu"]
        timed(UNLIMITED, self.run([*ours, "precision=fp32"]))
        rate = self.run([sys.executable, PEERS / "product_rate.py"]).lines[-1][1]
        self.product_rates.append(float(rate))
        timed(BUDGETED, self.run([*ours, "precision=fp32", "memory=512MiB"]))
        if self.has_bf16:
            timed(BF16, self.run([*ours, "precision=auto", "memory=512MiB"]))
        marian = commands.marian(self.tools["Marian"], self.updates, self.threads)
        timed("Marian", self.run(marian), commands.MARIAN_UPDATE)
        plain = [sys.executable, "-m", "peers.plain_transformer", self.model, self.updates]
        for name, kind in ((PLAIN, "stock"), (TRIMMED, "trimmed")):
            timed(name, watch([*plain, kind], PEERS.parent, self.threads))
        for name in self.toolkits:
            timed(name, self.run(partial(TOOLKITS[name], self.tools[name], self.updates)))

    def start(self) -> None:
        ours = [*TRAIN, "--out", "run", "--steps", 1, "--memory", "512MiB"]
        for job, vocabulary in ((STARTING, "new.spm"), (RESTARTING, "../vocab.spm")):
            given = ["--vocab", vocabulary] if job == RESTARTING else []
            marian = commands.marian(self.tools["Marian"], 1, self.threads, vocabulary=vocabulary)
            for name, command, pattern in (
                (BUDGETED, [*ours, *given], "^Update 1/"),
                ("Marian", marian, commands.MARIAN_UPDATE),
            ):
                done = self.run(command)
                self.results.add(job, name, done.matches(pattern)[0][0], done.peak_bytes)

    def search(self) -> None:
        ours = [*SCRIMP, "translate", self.model, "--input", "../test.en", "--output", "out"]
        exported = [PEERS / "ctranslate2_search.py", self.folder / "ctranslate2", "../test.en"]
        contenders = {
            "scrimp, 400MiB": [*ours, "--memory", "400MiB", "--device", "cpu"],
            "Marian": commands.marian_decode(self.tools["Marian"], self.threads),
            "CTranslate2": [sys.executable, *exported, "out", self.threads],
        }
        for name, command in contenders.items():
            with self.scratch() as folder:
                done = watch(command, folder, self.threads)
                lines = (folder / "out").read_text().splitlines()
            self.results.add(SEARCHING, name, len(lines) / done.seconds, done.peak_bytes)
            self.words[name] = sum(len(line.split()) for line in lines) / len(lines)

    def summary(self) -> str:
        results = self.results
        flops = text.useful_flops(self.model, range(WARM_UP + 1, self.updates + 1))
        useful = [flops * rate for rate in results.figures(TRAINING, UNLIMITED)]
        best = f"{median(self.product_rates) / 1e9:.0f} GFLOP/s"
        facts = {
            f"{ours} against {theirs}": results.against(TRAINING, ours, theirs)
            for ours in [BUDGETED, *[BF16] * self.has_bf16]
            for theirs in (PLAIN, TRIMMED)
        }
        facts |= {
            f"{BUDGETED} against no limit": results.against(
                TRAINING, BUDGETED, UNLIMITED, "{:.0%}"
            ),
            f"Useful arithmetic with no limit, against the machine's best of {best}": spread(
                useful, self.product_rates, "{:.0%}"
            ),
            "Words in a translation": ", ".join(
                f"{name.partition(',')[0]} {count:.1f}" for name, count in self.words.items()
            ),
        }
        return "\n".join([results.table(), "", *(f"- {k}: {v}" for k, v in facts.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with train.en, train.fr and test2016.*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=15, help="that are timed in each run")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="kept for reuse")
    parser.add_argument("--marian-only", action="store_true", help="leave out the other toolkits")
    parser.add_argument("--docs", type=Path, help="write the table and the plot into this folder")
    args = parser.parse_args()
    bench = Bench(args)
    bench.prepare(args.data)
    for _ in range(args.rounds):
        bench.train()
        bench.start()
        bench.search()
    print(summary := bench.summary())
    if args.docs:
        publish(summary, args.docs / "benchmarks.md")
        bench.results.plot(TRAINING, args.docs / "peers.svg")


if __name__ == "__main__":
    main()
