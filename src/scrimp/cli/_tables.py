"""The tables that `scrimp plan` and `scrimp demo` print on standard output."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from scrimp.cli._demo import Guess, error_rates
from scrimp.memory._host import peak_resident_bytes
from scrimp.memory._sizes import format_size
from scrimp.settings._advice import advice_lines

_PARTS = {
    "runtime": "Python, PyTorch and their libraries, as measured here",
    "weights": "in fp32, with a bf16 copy if matmuls use one",
    "gradients": "in fp32",
    "optimizer": "its state, or the slice in memory if it is offloaded",
    "exchange": "gradients and rows on their way between ranks",
    "workspace": "activations, logits and the search cache",
    "kernels": "what the matrix library compiles or keeps",
    "text": "the vocabulary, batch order and lines being read",
    "temporaries": "what kernels and threads allocate for themselves",
    "start-up": "what making the vocabulary or the lexicon, or ending, needs beyond that",
}
_DEMO_WORDS = 12


def show_plan(summary: dict[str, Any]) -> None:
    console = Console(highlight=False)
    table = Table("Part", Column("Size", justify="right"), "What it is", box=box.SIMPLE_HEAD)
    for name, meaning in _PARTS.items():
        size = summary["parts"].get(name)
        if size:
            table.add_row(name, format_size(size), meaning)
    table.add_row("peak", format_size(summary["predicted_peak_bytes"]), "at most", style="bold")
    console.print(f"{summary['parameters']:,} parameters, in {summary['precision']}.", table)
    budget = format_size(summary["budget_bytes"])
    minimum = format_size(summary["minimum_bytes"])
    verdict = "fits" if summary["fits"] else "does not fit"
    console.print(f"It {verdict} in {budget}. The minimum is {minimum}.")
    if summary["streams"]:
        console.print("What does not fit is offloaded; the update is the same.")
    for line in map(Text, advice_lines(summary)):
        console.print(line, soft_wrap=True)


def show_demo(guesses: list[Guess], budget_bytes: int) -> None:
    console = Console(highlight=False)
    table = Table("Held-out word", "The model says", "The dictionary says", box=box.SIMPLE_HEAD)
    evenly_spaced = guesses[:: len(guesses) // _DEMO_WORDS]
    for guess in evenly_spaced[:_DEMO_WORDS]:
        expected = "the same" if guess.predicted == guess.expected else guess.expected
        table.add_row(Text(guess.word), Text(guess.predicted), Text(expected))
    words, phonemes = error_rates(guesses)
    console.print(table)
    rates = f"word error rate {words:.1%}, phoneme error rate {phonemes:.1%}"
    console.print(f"On {len(guesses):,} held-out words: {rates}.")
    peak = format_size(peak_resident_bytes())
    console.print(f"Peak memory {peak}, against a budget of {format_size(budget_bytes)}.")
