"""Showing what a chat run will learn from, and what it leaves out."""

from typing import Any

from rich.text import Text

from scrimp.cli._console import say, shared_console
from scrimp.text._reading import printable

_LONGEST_PART = 600  # characters of a prompt or an answer, of which the middle is left out


def show_examples(start: dict[str, Any]) -> None:
    for part, name in ("train", "Training"), ("valid", "Validation"):
        counts = start["counts"][part]
        if any(counts.values()):
            _show_counts(name, counts, start["max_len"])
    example = start["example"]
    if example:
        say(f"{example['origin']}, with what is trained in ⟦ ⟧:")
        text = Text()
        for part, is_trained in example["parts"]:
            if is_trained:
                text.append(f"⟦{_shown(part)}⟧", "bold green")
            else:
                text.append(_shown(part), "dim")
        shared_console().print(text, soft_wrap=True)


def _show_counts(name: str, counts: dict[str, int], max_len: int) -> None:
    left_out = [
        f"{counts['no_answer']:,} with no answer",
        f"{counts['too_long']:,} longer than --max-len {max_len}",
    ]
    if counts["too_long"]:
        left_out[-1] += f" (--max-len {counts['longest_left_out']} keeps them, if the model allows)"
    if counts["held_out"]:
        left_out.append(f"{counts['held_out']:,} for validation")
    say(
        f"{name}: {counts['examples']:,} examples of up to {counts['longest']:,} tokens, with "
        f"{counts['answer_tokens']:,} of {counts['tokens']:,} tokens in answers. "
        f"Left out: {', '.join(left_out)}."
    )
    if counts["on_seen_text"]:
        say(
            f"Validation asks the questions of {counts['on_seen_text']:,} training examples. That "
            "is most of them, so they stay, and its score is on seen text.",
            style="yellow",
        )


def _shown(text: str) -> str:
    if len(text) > _LONGEST_PART:
        half = _LONGEST_PART // 2
        text = f"{text[:half]} … {text[-half:]}"
    return "\n".join(map(printable, text.split("\n")))
