"""What makes llama.cpp give a prompt the ids that it has in transformers.

A conversation has the ids of the template's text, with nothing added by the tokenizer. llama.cpp
uses one setting for conversations and for plain text, so where they differ, conversations win.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from scrimp.backends.causal.gguf._requiring import unsupported
from scrimp.backends.causal.gguf._splitting import SpacePrefix, Splitting

_SAMPLE_TURNS = (("user", "One"), ("assistant", "Two"), ("user", "Three"))


@dataclass(frozen=True)
class Prompting:
    """How llama.cpp is to start a prompt.

    Attributes:
        adds_start: Whether it adds the start token. It then drops the template's own.
        adds_spaces: Whether it adds a space at the start, and after each added token.
        lead: Text to go before the template's.
    """

    adds_start: bool
    adds_spaces: bool
    lead: str = ""


def render(tokenizer: Any, turns: Sequence[tuple[str, str]]) -> str | None:
    """The prompt for these roles and texts, or `None` if no template takes them."""
    if not tokenizer.chat_template:
        return None
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template is a program, and may raise anything.
        return None
    return str(text)


def prompting_of(tokenizer: Any, splitting: Splitting) -> Prompting:
    adds_start = _tokenizer_adds_start(tokenizer)
    sample = render(tokenizer, _SAMPLE_TURNS) or render(tokenizer, _SAMPLE_TURNS[:1])
    if sample is None:
        return Prompting(adds_start, adds_spaces=splitting.space_prefix != "never")
    adds_start = adds_start and sample.startswith(tokenizer.bos_token)
    if splitting.space_prefix == "never":
        return Prompting(adds_start, adds_spaces=False)
    spaced = _pieces_given_a_space(tokenizer, sample, splitting.space_prefix)
    if all(spaced.values()):
        return Prompting(adds_start, adds_spaces=True)
    if any(is_spaced for index, is_spaced in spaced.items() if index > 0):
        raise unsupported("a tokenizer that adds a space after only some of its template's tokens")
    return Prompting(adds_start, adds_spaces=False, lead=" " if spaced.get(0) else "")


def _tokenizer_adds_start(tokenizer: Any) -> bool:
    text = _SAMPLE_TURNS[0][1]
    bare = tokenizer.encode(text, add_special_tokens=False)
    ids = tokenizer.encode(text)
    if ids[: len(bare)] == bare:
        return False
    if ids[: len(bare) + 1] == [tokenizer.bos_token_id, *bare]:
        return True
    raise unsupported("a tokenizer that starts a text with other tokens than its bos_token")


def _pieces_given_a_space(tokenizer: Any, text: str, prefix: SpacePrefix) -> dict[int, bool]:
    """For each piece between added tokens, by the count of them before it, if it gets a space."""
    added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
    pieces = re.split("|".join(map(re.escape, added)), text) if added else [text]
    spaced = {}
    for index, piece in enumerate(pieces):
        if not piece:
            continue
        is_due = index == 0 or prefix != "first"
        has_one = piece.startswith(" ") and prefix != "regardless"
        spaced[index] = is_due and not has_one
    return spaced


def add_prompting(writer: Any, tokenizer: Any, prompting: Prompting) -> None:
    writer.add_add_bos_token(prompting.adds_start)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(prompting.adds_spaces)
    templates = tokenizer.chat_template
    if not templates:
        return
    if isinstance(templates, str):
        templates = {"default": templates}
    # As an expression, since Jinja strips the spaces before a tag.
    lead = f"{{{{ {prompting.lead!r} }}}}" if prompting.lead else ""
    named = [{"name": name, "template": lead + text} for name, text in templates.items()]
    writer.add_chat_template(named)
