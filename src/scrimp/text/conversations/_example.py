"""One example, in the same form whatever file it came from."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from scrimp.errors import InputError
from scrimp.text._sources import Direction

Message = dict[str, Any]  # as chat templates take it: a role, content, and perhaps tool calls

ANSWERER = "assistant"


@dataclass(frozen=True)
class Example:
    """Messages, of which the assistant's are to be learned.

    Attributes:
        origin: The file and the line, for an error.
        kind: A "chat" needs a template. A "completion" has one prompt and one answer, which can do
            without. "text" is all answer, and never goes through a template.
        untrained: The places of those of the assistant's messages that are only context.
        prompt: What the user's message is set in, at `{text}`. It may spell special tokens.
        direction: The languages, if it was made from a pair of sentences.
    """

    origin: str
    kind: Literal["chat", "completion", "text"]
    messages: list[Message]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()
    prompt: str | None = None
    direction: Direction | None = None

    def answers(self) -> list[int]:
        """Return the places of the messages to learn."""
        places = []
        for place, message in enumerate(self.messages):
            is_blank = not message["content"].strip() and not message.get("tool_calls")
            # In use, no prompt leads to a greeting that opens the conversation.
            is_prompted = place > 0 or self.kind == "text"
            is_wanted = message["role"] == ANSWERER and place not in self.untrained
            if is_wanted and is_prompted and not is_blank:
                places.append(place)
        return places

    def question(self) -> str:
        """Return all but the answers. Validation's questions are kept out of training."""
        asked = [each for each in self.messages if each["role"] != ANSWERER] or self.messages
        return json.dumps([self.prompt, [each["content"] for each in asked]])

    def fault(self, message: str) -> InputError:
        return InputError(f"{self.origin}: {message}")


def completion(origin: str, asked: str, answer: str, **more: Any) -> Example:
    messages = [{"role": "user", "content": asked}, {"role": ANSWERER, "content": answer}]
    return Example(origin, "completion", messages, **more)
