"""Rendering messages by a model's own chat template, and finding an answer's text in the result.

Nothing here looks for a role's header. An answer is what the template adds to its prompt.
"""

import json
import os
import re
from datetime import date
from typing import Any

from scrimp.text._reading import shortened
from scrimp.text.conversations._example import ANSWERER, Message

_TEXT_KEYS = "content", "reasoning_content", "thinking"
# transformers answers this call from the clock, and lets no caller put another function there.
_DATE = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Refused(Exception):
    """The template cannot express these messages. The text says why, and the way out."""


class Template:
    """A tokenizer's chat template. `today` is the date that it sees, if it asks."""

    def __init__(self, tokenizer: Any, today: date) -> None:
        self._tokenizer = tokenizer
        self._today = today

    def prompt(self, messages: list[Message], tools: list[Any] | None, new: int = 0) -> str:
        """Return the text that the model answers. It must show each message from `new` on."""
        marked = self._render(_marked(messages), _marked_tools(tools), is_prompt=True)
        for place in range(new, len(messages)):
            # A template rightly leaves out the thinking of earlier answers.
            _require_shown(marked, messages, place, ["content"])
        for number in range(len(tools or ())):
            if _mark("tool", number) not in marked:
                raise Refused(
                    "the model's template drops tools. Remove them, or use another model."
                )
        return self._render(messages, tools, is_prompt=True)

    def answer(self, messages: list[Message], tools: list[Any] | None, prompt: str) -> str:
        """Return what follows `prompt` for the last of `messages`, with all that ends its turn."""
        last = len(messages) - 1
        marked = _marked(messages)
        shown = self._render(marked, tools)
        _require_shown(shown, messages, last, _TEXT_KEYS)
        whole = self._render(messages, tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template writes the context in one way for a prompt, and in another before an answer.
        asked = _after_context(self._render(marked[:-1], tools, is_prompt=True), last)
        answered = _after_context(self._render([*marked[:-1], messages[-1]], tools), last)
        header = os.path.commonprefix([asked, _after_context(shown, last)])  # noqa: RUF071
        for start in asked, header:
            if answered.startswith(start):
                return answered[len(start) :]
        raise Refused(
            f"the model's template does not put message {last + 1} after its prompt. Remove the "
            "message, or use another model."
        )

    def ending(self) -> str:
        """Return what the template writes after the text of an answer."""
        mark = _mark("content", 1)
        messages = [{"role": "user", "content": "?"}, {"role": ANSWERER, "content": mark}]
        return self._render(messages, None).rpartition(mark)[2]

    def _dated(self, source: str) -> str:
        return _DATE.sub(lambda call: json.dumps(self._today.strftime(call[2])), source)

    def _render(
        self, messages: list[Message], tools: list[Any] | None, *, is_prompt: bool = False
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=is_prompt,
                tokenize=False,
                chat_template=self._dated(self._tokenizer.get_chat_template(tools=tools)),
            )
        except Exception as error:  # a template can raise anything
            raise Refused(
                f"the model's template refuses these messages ({shortened(str(error), 200)}). "
                "Change them to suit it, or give plain prompts with --no-template."
            ) from error
        return text


def _mark(*parts: object) -> str:
    """Return a word that no template writes by itself, and that none would change."""
    return "scrimp" + "x".join(map(str, parts)).replace("_", "") + "mark"


def _marked(messages: list[Message]) -> list[Message]:
    """Put a mark in place of each text and each call's name, to see what the template shows."""
    copies = []
    for place, message in enumerate(messages):
        copy = message | {key: _mark(key, place) for key in _TEXT_KEYS if message.get(key)}
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            copy["tool_calls"] = [_named(call, _mark("call", place, n)) for n, call in calls]
        copies.append(copy)
    return copies


def _marked_tools(tools: list[Any] | None) -> list[Any] | None:
    if not tools:
        return None
    return [_named(tool, _mark("tool", number)) for number, tool in enumerate(tools)]


def _named(call: dict[str, Any], name: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": name}}


def _require_shown(
    rendered: str, messages: list[Message], place: int, keys: list[str] | tuple[str, ...]
) -> None:
    message = messages[place]
    wanted = {_mark(key, place): f"the {key}" for key in keys if message.get(key)}
    for number in range(len(message.get("tool_calls", ()))):
        wanted[_mark("call", place, number)] = "a tool call"
    for mark, what in wanted.items():
        if mark not in rendered:
            raise Refused(
                f"the model's template drops {what} of message {place + 1} ({message['role']}). "
                "Remove it, or use another model."
            )


def _after_context(rendered: str, count: int) -> str:
    """Return what follows the last content of the first `count` messages, which are marked."""
    for place in reversed(range(count)):
        _, mark, rest = rendered.rpartition(_mark("content", place))
        if mark:
            return rest
    return rendered
