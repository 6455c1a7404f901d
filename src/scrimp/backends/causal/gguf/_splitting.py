"""Which of llama.cpp's tokenizers splits text as this one does, found from its structure."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from scrimp.backends.causal.gguf._requiring import unsupported
from scrimp.backends.causal.gguf._tokenizer_state import steps_of
from scrimp.errors import InputError

SPACE_MARK = "▁"

# Which pieces of text between added tokens get a space before them. "first" and "always" skip
# a piece that starts with a space, and "regardless" does not.
SpacePrefix = Literal["never", "first", "always", "regardless"]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = "|".join([_WORDS, _DIGIT, _SYMBOLS, _SPACES])
_LLAMA3 = "|".join([_WORDS, _DIGIT + "{1,3}", _SYMBOLS, _SPACES])

# llama.cpp's names, by the patterns that split a text in turn, and by whether a word that is in
# the vocabulary skips the merges. Mistral's Tekken is left out: llama.cpp only approximates its
# pattern, and gives other ids for text with combining marks.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_QWEN2,), False): "qwen2",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
}

_NFC = {"type": "NFC"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}


@dataclass(frozen=True)
class Splitting:
    """A kind of tokenizer: BPE over bytes, or SentencePiece's over characters."""

    is_byte_level: bool
    pre_tokenizer: str = "default"
    space_prefix: SpacePrefix = "never"


def splitting_of(tokenizer: Any) -> Splitting:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise unsupported(f"a {type(tokenizer).__name__}, which has no tokenizer.json")
    _require_plain_bpe(backend.model)
    _require_plain_added_tokens(backend)
    normalizers = steps_of(backend.normalizer)
    pre_tokenizers = steps_of(backend.pre_tokenizer)
    if any(step["type"] == "ByteLevel" for step in pre_tokenizers):
        return _byte_level(backend.model, normalizers, pre_tokenizers)
    space_prefix = _space_prefix(normalizers, pre_tokenizers)
    _require_byte_fallback(backend.model)
    return Splitting(is_byte_level=False, space_prefix=space_prefix)


def _require_plain_bpe(model: Any) -> None:
    kind = type(model).__name__
    if kind != "BPE":
        raise unsupported(f"this model's {kind} tokenizer")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if getattr(model, option):
            raise unsupported(f"a tokenizer with {option}")


def _require_plain_added_tokens(backend: Any) -> None:
    for token in backend.get_added_tokens_decoder().values():
        for option in ("lstrip", "rstrip", "single_word"):
            if getattr(token, option):
                raise unsupported(f"the added token {token.content!r} with {option}")


def _require_byte_fallback(model: Any) -> None:
    if not model.byte_fallback:
        raise unsupported("a tokenizer that neither works on bytes nor falls back to them")
    if model.ignore_merges:
        raise unsupported("a SentencePiece tokenizer with ignore_merges")
    for byte in range(256):
        spellings = [f"<0x{byte:02X}>"]
        if chr(byte).isascii():
            spellings.append(chr(byte))
        if all(model.token_to_id(spelling) is None for spelling in spellings):
            raise unsupported(f"a tokenizer that has no token for the byte {spellings[0]}")


def _byte_level(
    model: Any, normalizers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]
) -> Splitting:
    # llama.cpp skips NFC, which changes nothing in text that is already composed, as most is.
    if normalizers not in ([], [_NFC]):
        raise _unknown("normalizer", normalizers)
    *splits, to_bytes = pre_tokenizers
    if to_bytes["type"] != "ByteLevel" or to_bytes["add_prefix_space"]:
        raise _unknown("pre-tokenizer", pre_tokenizers)
    patterns = [_pattern(step) for step in splits]
    if to_bytes["use_regex"]:
        patterns.append(_GPT2)
    name = _PRE_TOKENIZERS.get((tuple(patterns), model.ignore_merges))
    if name is None:
        raise _unknown("pre-tokenizer", [*pre_tokenizers, {"ignore_merges": model.ignore_merges}])
    return Splitting(is_byte_level=True, pre_tokenizer=name)


def _pattern(step: dict[str, Any]) -> str:
    if step == {"type": "Digits", "individual_digits": True}:
        return _DIGIT
    isolates = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    if isolates and "Regex" in step["pattern"]:
        return str(step["pattern"]["Regex"])
    raise _unknown("pre-tokenizer", [step])


def _space_prefix(
    normalizers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]]
) -> SpacePrefix:
    if not normalizers:
        return _metaspace_prefix(pre_tokenizers)
    # Gemma's splits at spaces, of which its normalizer has left none.
    if any(step.get("pattern") != {"String": " "} or step["invert"] for step in pre_tokenizers):
        raise _unknown("pre-tokenizer", pre_tokenizers)
    if normalizers == [_MARK_SPACES]:
        return "never"
    if normalizers == [_PREPEND_MARK, _MARK_SPACES]:
        return "regardless"
    raise _unknown("normalizer", normalizers)


def _metaspace_prefix(pre_tokenizers: list[dict[str, Any]]) -> SpacePrefix:
    metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "split": False}
    schemes: tuple[SpacePrefix, ...] = ("never", "first", "always")
    for scheme in schemes:
        if pre_tokenizers == [metaspace | {"prepend_scheme": scheme}]:
            return scheme
    raise _unknown("pre-tokenizer", pre_tokenizers)


def _unknown(part: str, steps: list[dict[str, Any]]) -> InputError:
    return unsupported(f"this tokenizer's {part}, {json.dumps(steps, ensure_ascii=False)}")
