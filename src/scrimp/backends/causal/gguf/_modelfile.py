"""The Modelfile, from which Ollama makes a model.

Only recent releases of Ollama read the Jinja template in the GGUF file. So the Modelfile has one
in Go's language, made of the text that the model's own template puts between the turns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scrimp.backends.causal.gguf._prompting import Prompting, render
from scrimp.backends.causal.gguf._requiring import unsupported

_SYSTEM = ("system", "SampleOfSystem")
_TURNS = (
    ("user", "FirstSampleOfUser"),
    ("assistant", "FirstSampleOfAssistant"),
    ("user", "SecondSampleOfUser"),
    ("assistant", "SecondSampleOfAssistant"),
    ("user", "ThirdSampleOfUser"),
)
_QUOTES = '"""'
# Ollama ends a quoted value at the first line that ends with the quotes, and has no escapes.
_CLOSING_LINE = re.compile(_QUOTES + r"\s*[\r\n]")


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around the turns of a conversation."""

    opening: str
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    ending: str

    def around(self, system: str | None, turns: Sequence[tuple[str, str]]) -> str:
        text = self.opening
        if system is not None:
            text = self.before_system + system + self.after_system
        for role, content in turns:
            text += content if role == "user" else self.before_answer + content + self.after_answer
        return text + self.ending


def modelfile(
    gguf_name: str,
    tokenizer: Any,
    prompting: Prompting,
    stop_ids: Sequence[int],
    system: str | None,
) -> str:
    lines = [f"FROM ./{gguf_name}"]
    # A string in the template can hold the text that SYSTEM cannot.
    escaped_system = None
    if system and _is_quotable(system):
        lines.append(f"SYSTEM {_quoted(system)}")
    elif system:
        escaped_system = system
    frame = _frame(tokenizer, prompting)
    if frame is not None:
        lines.append(f"TEMPLATE {_quoted(_go_template(frame, escaped_system))}")
    elif escaped_system is not None:
        raise unsupported(
            "this template with a system prompt that has an invisible character, "
            f"or a line that ends with {_QUOTES}"
        )
    lines += [f"PARAMETER stop {_quoted(text)}" for text in _stop_texts(tokenizer, stop_ids)]
    return "".join(f"{line}\n" for line in lines)


def _stop_texts(tokenizer: Any, stop_ids: Sequence[int]) -> list[str]:
    """The GGUF file has all the ids. An ordinary token's text would also stop inside others."""
    added = tokenizer.added_tokens_decoder
    texts = [added[stop].content for stop in dict.fromkeys(stop_ids) if stop in added]
    return [text for text in texts if _is_quotable(text)]


def _frame(tokenizer: Any, prompting: Prompting) -> _Frame | None:
    """The template's frame, or `None` if it does more than put fixed text between turns."""

    def prompt(turns: Sequence[tuple[str, str]]) -> str:
        text = prompting.lead + (render(tokenizer, turns) or "")
        return text.removeprefix(tokenizer.bos_token) if prompting.adds_start else text

    samples = re.compile("|".join(content for _, content in (_SYSTEM, *_TURNS)))
    try:
        opening, before_answer, after_answer, ending = samples.split(prompt(_TURNS[:3]))
        before_system, after_system, _ = samples.split(prompt([_SYSTEM, _TURNS[0]]))
    except ValueError:  # It refused, dropped or repeated a turn.
        return None
    frame = _Frame(opening, before_system, after_system, before_answer, after_answer, ending)
    for turns in (_TURNS[:1], _TURNS):
        if frame.around(None, turns) != prompt(turns):
            return None
        if frame.around(_SYSTEM[1], turns) != prompt([_SYSTEM, *turns]):
            return None
    return frame


def _go_template(frame: _Frame, default_system: str | None) -> str:
    system = ".System"
    if default_system is not None:
        system = f"or .System {_go_string(default_system)}"
    actions = [
        f"if {system}",
        _go_string(frame.before_system),
        system,
        _go_string(frame.after_system),
        "else",
        _go_string(frame.opening),
        "end",
        "range .Messages",
        'if eq .Role "assistant"',
        _go_string(frame.before_answer),
        ".Content",
        _go_string(frame.after_answer),
        'else if ne .Role "system"',
        ".Content",
        "end",
        "end",
        _go_string(frame.ending),
    ]
    return "\n".join("{{- " + action + " -}}" for action in actions)


def _go_string(text: str) -> str:
    return '"' + "".join(map(_go_character, text)) + '"'


def _go_character(character: str) -> str:
    if character == "\n":
        return r"\n"
    if character in '"\\':
        return "\\" + character
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _is_quotable(text: str) -> bool:
    """Ollama also drops the characters that do not print, such as a no-break space."""
    is_visible = all(character.isprintable() or character in "\t\r\n" for character in text)
    return is_visible and not _CLOSING_LINE.search(text)


def _quoted(text: str) -> str:
    return _QUOTES + text + _QUOTES
