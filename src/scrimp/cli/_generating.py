"""`scrimp generate`: one JSON object for each prompt, or a chat at a terminal."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from scrimp.cli._console import say
from scrimp.errors import BudgetTooSmall, InputError
from scrimp.tasks.chat._asking import Asking
from scrimp.tasks.chat._generator import Generator, has_template, replies
from scrimp.text._reading import printable, read_blocks, require_regular, stream_blocks
from scrimp.text._sources import Reading
from scrimp.text.conversations._example import ANSWERER, Example
from scrimp.text.conversations._files import read_rows
from scrimp.text.conversations._shapes import question_of
from scrimp.text.tabular._file import has_tabular_suffix

_ROWS_AT_ONCE = 64


def checked(path: Path | None, reading: Reading) -> Iterator[list[Example | None]]:
    """Return the blocks of questions. A file is read through first, so a bad row costs no work."""
    if path and path.is_file():
        for _ in _questions_in(path, reading):
            pass
    elif path and not path.exists():
        require_regular(path)
    return _questions_in(path, reading)


def _questions_in(path: Path | None, reading: Reading) -> Iterator[list[Example | None]]:
    """Yield blocks of questions as soon as they arrive. A blank line is None."""
    if path and has_tabular_suffix(path):
        block: list[Example | None] = []
        for origin, row in read_rows(path, reading):
            block.append(question_of(row, origin))
            if len(block) == _ROWS_AT_ONCE:
                yield block
                block = []
        yield block
        return
    name = str(path or "standard input")
    if path:
        blocks = read_blocks(path, reading.encoding)
    else:
        blocks = stream_blocks(sys.stdin.buffer, name, reading.encoding)  # type: ignore[arg-type]
    count = 0
    for lines in blocks:
        numbered = enumerate(lines, start=count + 1)
        yield [
            question_of(line, f"{name}, line {n}") if line.strip() else None for n, line in numbered
        ]
        count += len(lines)


def answer_all(
    generator: Generator, blocks: Iterator[list[Example | None]], asking: Asking, file: BinaryIO
) -> None:
    asked = 0
    cut = 0
    for block in blocks:
        questions = [question for question in block if question]
        found = replies(generator, questions, asking, first=asked)
        asked += len(questions)
        for question in block:
            text, finished = next(found) if question else ("", True)
            cut += not finished
            line = json.dumps({"text": text, "finished": finished}, ensure_ascii=False)
            file.write(_printable_json(line).encode() + b"\n")
        file.flush()
    if cut:
        say(
            f'{cut:,} of {asked:,} answers were cut at their limit, and have "finished": false. '
            f"Give a higher --max-new-tokens than {asking.max_new_tokens}."
        )


def _printable_json(line: str) -> str:
    """Escape what a terminal would act on, or a reader of lines would take for their end."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)


def chat(generator: Generator, asking: Asking) -> None:
    """Answer each typed line as its tokens come, until Ctrl-D."""
    say("Type a message. /new starts again, and Ctrl-D ends.", style="dim")
    messages: list[dict[str, str]] = []
    turn = 0
    while True:
        try:
            line = input("> ").encode(errors="replace").decode()
        except EOFError:
            print()
            return
        if line.strip() == "/new":
            messages = []
        elif line.strip():
            asked = [*messages, {"role": "user", "content": line}]
            question = question_of(asked if has_template(generator) else line, "This conversation")
            text = _streamed(generator, question, asking, turn)
            turn += 1
            if text is not None:
                messages = [*asked, {"role": ANSWERER, "content": text}]


def _streamed(generator: Generator, question: Example, asking: Asking, turn: int) -> str | None:
    try:
        (reply,) = replies(generator, [question], asking, first=turn, on_text=_show)
    except (InputError, BudgetTooSmall) as error:  # the conversation has grown too long
        say(f"{error}\n/new starts again.", style="yellow")
        return None
    print()
    if not reply.finished:
        say(
            f"The answer was cut at its limit. See --max-new-tokens {asking.max_new_tokens}.", "dim"
        )
    return reply.text


def _show(text: str) -> None:
    lines = text.replace("\t", "    ").split("\n")
    print("\n".join(map(printable, lines)), end="", flush=True)
