"""Recognising the shapes in which datasets store examples, and turning a row into an `Example`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from scrimp.errors import InputError
from scrimp.text._reading import shortened
from scrimp.text.conversations._example import ANSWERER, Example, Message, completion

CONVERSATIONS = "messages", "conversations", "conversation"
PROMPTS = "instruction", "prompt", "question"
ANSWERS = "output", "completion", "response", "answer"
_CONTEXTS = "input", "context"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ANSWERER, "tool")},
    "human": "user",
    "gpt": ANSWERER,
    "model": ANSWERER,
    "function_call": ANSWERER,
    "function": "tool",
    "observation": "tool",
}
_KEPT_KEYS = "name", "tool_call_id", "reasoning_content", "thinking"
_SHAPES = "messages, conversations, instruction and output, prompt and completion, or text"


class _BadRow(Exception):
    """What is wrong with a row, and the way out."""


def is_a_known_shape(names: Collection[str]) -> bool:
    keys = {name.strip().casefold() for name in names}
    has_prompt = bool(keys & {*PROMPTS, "input"})
    has_answer = bool(keys & {*ANSWERS})
    return bool(keys & {*CONVERSATIONS, "text"}) or (has_prompt and has_answer)


def example_of(row: object, origin: str, *, needs_answer: bool = True) -> Example:
    """Return the example in a row: an object with named values, or a list of messages."""
    try:
        example = _example(row, origin, needs_answer)
        # JSON can escape half a character, which no tokenizer takes.
        json.dumps([example.messages, example.tools], ensure_ascii=False).encode()
    except _BadRow as problem:
        raise InputError(f"{origin}: {problem}") from None
    except UnicodeEncodeError:
        raise InputError(f"{origin}: a \\u escape is half a character. Fix or remove it.") from None
    except RecursionError:
        raise InputError(f"{origin}: it is nested too deeply. Flatten it.") from None
    return example


def question_of(prompt: object, origin: str) -> Example:
    """Return the messages to answer. A row that was made for training loses its last answer."""
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif isinstance(prompt, tuple):
        prompt = list(prompt)
    example = example_of(prompt, origin, needs_answer=False)
    messages = example.messages
    if example.kind != "text" and messages and messages[-1]["role"] == ANSWERER:
        messages = messages[:-1]
    if not messages:
        raise example.fault("there is no message to answer. Add a user's.")
    return replace(example, messages=messages)


def _example(row: object, origin: str, needs_answer: bool) -> Example:
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise _BadRow(f"this is not an example. Give an object with {_SHAPES}.")
    fields = {key.strip().casefold(): value for key, value in row.items()}
    has_answer = any(name in fields for name in ANSWERS)
    has_prompt = any(name in fields for name in (*PROMPTS, "input"))
    if _first(fields, CONVERSATIONS) is not None:
        example = _chat(origin, _list(_first(fields, CONVERSATIONS), "messages"))
    elif has_prompt and (has_answer or not needs_answer):
        example = _prompted(origin, fields)
    elif "text" in fields:
        message = {"role": ANSWERER, "content": _text(fields["text"], "text")}
        return Example(origin, "text", [message])
    elif any(name in fields for name in CONVERSATIONS):
        example = Example(origin, "chat", [])
    else:
        names = shortened(", ".join(map(str, row))) or "nothing"
        raise _BadRow(f"this row has {names}. Give {_SHAPES}.")
    return _with_extras(example, fields)


def _prompted(origin: str, fields: Mapping[str, Any]) -> Example:
    prompt = _messages_if_json(_first(fields, PROMPTS))
    answer = _first(fields, ANSWERS)
    if isinstance(prompt, list):  # TRL's conversational form, where only the completion counts
        answer = _messages_if_json(answer)
        if not isinstance(answer, list):
            answer = [{"role": ANSWERER, "content": answer}]
        example = _chat(origin, prompt + answer)
        return replace(example, untrained=example.untrained | set(range(len(prompt))))
    parts = [_text(prompt, "the prompt"), _text(_first(fields, _CONTEXTS), "the input")]
    asked = "\n\n".join(part for part in parts if part.strip())
    example = completion(origin, asked, _text(answer, "the answer"))
    history = _first(fields, ["history"])
    if not history:
        return example
    earlier: list[Message] = []
    for turn in _list(history, "history"):
        if not isinstance(turn, list) or len(turn) != 2:
            raise _BadRow("each item of history must be a list of a prompt and its answer.")
        earlier += completion(origin, *(_text(each, "history") for each in turn)).messages
    return Example(origin, "chat", earlier + example.messages)


def _with_extras(example: Example, fields: Mapping[str, Any]) -> Example:
    """Add the system message and the tools that a row gives beside its messages."""
    tools = _parsed(_first(fields, ["tools"]))
    if tools:
        example = replace(example, tools=[_tool(each) for each in _list(tools, "tools")] or None)
    system = _text(_first(fields, ["system"]), "system")
    if not system.strip():
        return example
    first = {"role": "system", "content": system}
    if example.messages[:1] == [first]:
        return example
    untrained = frozenset(place + 1 for place in example.untrained)
    return replace(example, messages=[first, *example.messages], untrained=untrained)


def _chat(origin: str, items: list[Any]) -> Example:
    messages = []
    untrained = set()
    for place, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise _BadRow(f"message {place + 1} is not an object with a role and content.")
        fields = {key.casefold(): value for key, value in item.items()}
        messages.append(_message(fields, f"message {place + 1}"))
        if fields.get("weight") == 0:
            untrained.add(place)
    return Example(origin, "chat", messages, untrained=frozenset(untrained))


def _message(fields: Mapping[str, Any], name: str) -> Message:
    stated = str(_first(fields, ["role", "from"]) or "").strip().casefold()
    if stated not in _ROLES:
        raise _BadRow(
            f"{name} has the role {shortened(stated)!r}. Give system, user, assistant or tool."
        )
    if not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise _BadRow(f"{name} has no content. Add it.")
    content = _first(fields, ["content", "value"])
    calls = _first(fields, ["tool_calls", "function_call"])
    if stated == "function_call":
        calls = content
        content = None
    elif _ROLES[stated] == "tool" and _is_a_result(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": _ROLES[stated], "content": _text(content, name)}
    message |= {key: _text(fields[key], name) for key in _KEPT_KEYS if fields.get(key)}
    if calls:
        calls = _parsed(calls)
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(each, name) for each in listed]
    return message


def _is_a_result(content: object) -> bool:
    """Return whether a tool's content is data, and not text or a list of its parts."""
    if isinstance(content, list):
        return not all(isinstance(part, Mapping) and "text" in part for part in content)
    return isinstance(content, Mapping | bool)


def _call(call: object, name: str) -> dict[str, Any]:
    """Templates want the arguments as an object, which OpenAI's format has as a string."""
    found = _named_function(call, f"a tool call of {name}")
    arguments = _parsed(found["function"].get("arguments") or {})
    return found | {"function": found["function"] | {"arguments": arguments}}


def _tool(tool: object) -> dict[str, Any]:
    return _named_function(tool, "a tool")


def _named_function(value: object, what: str) -> dict[str, Any]:
    if isinstance(value, dict) and "function" not in value:
        value = {"type": "function", "function": value}
    function = value["function"] if isinstance(value, dict) else None
    if not (isinstance(value, dict) and isinstance(function, dict) and function.get("name")):
        raise _BadRow(f'{what} has no name. Write it as {{"function": {{"name": ...}}}}.')
    return {key: each for key, each in value.items() if each is not None}


def _text(value: object, what: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    is_parts = isinstance(value, list) and all(isinstance(part, Mapping) for part in value)
    if isinstance(value, list) and is_parts and all(part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), what) for part in value)
    raise _BadRow(f"{what} is not text. Give a string.")


def _list(value: object, what: str) -> list[Any]:
    """A table's cell holds a list as JSON."""
    found = _parsed(value)
    if not isinstance(found, list):
        raise _BadRow(f"{what} is not a list. In a table's cell, write it as JSON.")
    return found


def _messages_if_json(value: object) -> object:
    """Any other JSON in a prompt is its text."""
    found = _parsed(value)
    if isinstance(found, list) and found and all(isinstance(each, dict) for each in found):
        return found if all("role" in each for each in found) else value
    return value


def _parsed(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value


def _first(fields: Mapping[str, Any], names: Collection[str]) -> Any:
    """Return the first of these values that is not empty, as a table leaves a missing one."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)
