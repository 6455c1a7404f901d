"""From an example to its token ids, with those of its answers marked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from scrimp.backends.causal._encoding import Encoder, TooLong, any_spelling
from scrimp.backends.causal._template import Refused, Template
from scrimp.data._labelled import Labelled
from scrimp.errors import InputError
from scrimp.text.conversations._example import Example, Message
from scrimp.text.conversations._prompts import TEXT


@dataclass(frozen=True)
class Wording:
    """The settings that decide the text around a user's."""

    system: str | None
    uses_template: bool
    today: date


class ChatFormat:
    """How one model's examples are spelled.

    Attributes:
        stop_ids: The tokens that end an answer. The first is the one that training teaches.
    """

    def __init__(self, tokenizer: Any, end_ids: Sequence[int], name: str, wording: Wording) -> None:
        self.tokenizer = tokenizer
        self._name = name
        self._system = wording.system
        self._template = None
        if wording.uses_template and tokenizer.chat_template:
            self._template = Template(tokenizer, wording.today)
        self.stop_ids = self._stop_ids(end_ids)
        spellings = tokenizer.convert_ids_to_tokens(self.stop_ids)
        self._end = spellings[0]
        self._stop = re.compile(any_spelling(spellings))
        self._encoder = Encoder(tokenizer)
        adds_start = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._start = tokenizer.bos_token if adds_start else ""  # of text with no template

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode(self, example: Example, limit: int) -> list[Labelled]:
        """Return the sequences that teach an example's answers, or raise `TooLong`.

        That is one sequence, unless the template rewrites earlier turns. Each answer follows
        exactly the ids that it would follow in use.
        """
        if not example.answers():
            return []
        messages = self._messages(example)
        try:
            return self._sequences(example, messages, limit)
        except TooLong as length:
            raise TooLong(max(length.tokens, self._last_length(example, messages))) from None

    def prompt_ids(self, example: Example, limit: int) -> list[int]:
        """Return the ids that the model answers, after all the messages, or raise `TooLong`."""
        ids = self._encoder.encode(self._prompt(example, self._messages(example), 0), limit)
        if len(ids) > limit:
            raise TooLong(len(ids))
        return ids or self.stop_ids[:1]  # a model cannot start from nothing

    def encode_text(self, text: str) -> list[int]:
        return self._encoder.encode(self._encoder.escaped(text))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _sequences(self, example: Example, messages: list[Message], limit: int) -> list[Labelled]:
        added = len(messages) - len(example.messages)  # a system message
        sequences: list[tuple[list[int], list[bool]]] = []
        checked = 0
        for place in (each + added for each in example.answers()):
            prompt, answer = self._turn(example, messages[: place + 1], checked)
            checked = place + 1
            prompt_ids = self._encoder.encode(prompt, limit)
            answer_ids = self._encoder.continuation(prompt, prompt_ids, answer, limit)
            trained: list[bool] = []
            if sequences and prompt_ids[: len(sequences[-1][0])] == sequences[-1][0]:
                _, trained = sequences.pop()
            trained += [False] * (len(prompt_ids) - len(trained)) + [True] * len(answer_ids)
            sequences.append((prompt_ids + answer_ids, trained))
            if len(trained) > limit:
                raise TooLong(len(trained))
        found = (Labelled.of(ids, trained) for ids, trained in sequences)
        return [each for each in found if each.answer_tokens]

    def _messages(self, example: Example) -> list[Message]:
        messages: list[Message] = self._encoder.escaped(example.messages)
        if example.prompt is not None:
            messages[0]["content"] = example.prompt.replace(TEXT, messages[0]["content"])
        has_system = any(message["role"] == "system" for message in messages)
        if self._system and not has_system and example.kind != "text":
            messages.insert(0, {"role": "system", "content": self._encoder.escaped(self._system)})
        return messages

    def _turn(self, example: Example, messages: list[Message], checked: int) -> tuple[str, str]:
        """Return the prompt of the last message, and its text up to the token that ends it."""
        if example.kind == "text":
            return self._start, messages[-1]["content"] + self._document_end()
        prompt = self._prompt(example, messages[:-1], checked)
        if self._template is None:
            return prompt, messages[-1]["content"] + self._end
        try:
            answer = self._template.answer(messages, self._encoder.escaped(example.tools), prompt)
        except Refused as refusal:
            raise example.fault(str(refusal)) from None
        stop = self._stop.search(answer)
        return prompt, answer[: stop.end()] if stop else answer.rstrip() + self._end

    def _prompt(self, example: Example, messages: list[Message], checked: int) -> str:
        if self._template is not None and example.kind != "text":
            try:
                return self._template.prompt(
                    messages, self._encoder.escaped(example.tools), checked
                )
            except Refused as refusal:
                raise example.fault(str(refusal)) from None
        if example.kind == "chat" or example.tools:
            raise example.fault(
                f"messages need a chat template, and none of {self._name} is in use. Give a prompt "
                "and its completion, or use the model's instruction-tuned version."
            )
        text = "\n\n".join(message["content"] for message in messages)
        return text if text.startswith(self._start) else self._start + text

    def _last_length(self, example: Example, messages: list[Message]) -> int:
        """Return about the length of the last sequence, which the limit would have to reach."""
        place = example.answers()[-1] + len(messages) - len(example.messages)
        prompt, answer = self._turn(example, messages[: place + 1], place)
        return self._encoder.count(prompt + answer)

    def _document_end(self) -> str:
        return str(self.tokenizer.eos_token or self._end)

    def _stop_ids(self, end_ids: Sequence[int]) -> list[int]:
        tokenizer = self.tokenizer
        ids = [self._end_of_turn(), tokenizer.eos_token_id, *end_ids]
        known = [each for each in ids if each is not None and 0 <= each < len(tokenizer)]
        if not known:
            raise InputError(f"{self._name} has no end token. Set eos_token in its tokenizer.")
        added = tokenizer.added_tokens_decoder
        for token in (added[each] for each in known if each in added):
            if not token.special:  # or else a user's text could spell it
                token.special = True
                tokenizer.add_tokens([token], special_tokens=True)
        return list(dict.fromkeys(known))

    def _end_of_turn(self) -> int | None:
        if self._template is None:
            return None
        try:
            ending = self._template.ending().lstrip()
        except Refused as refusal:
            raise InputError(f"{self._name} cannot take a plain question: {refusal}") from None
        added = self.tokenizer.get_added_vocab()
        found = re.match(any_spelling(added), ending)
        return int(added[found[0]]) if found else None
