"""The tokens, their merges or scores, and the ids that start and stop a text."""

import re
from array import array
from collections.abc import Sequence
from typing import Any

from scrimp.backends.causal.gguf._requiring import gguf_package, unsupported
from scrimp.backends.causal.gguf._splitting import SPACE_MARK, Splitting
from scrimp.backends.causal.gguf._tokenizer_state import merges_of

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp reads no list of stops, but stops at the token of each of these keys, beside those
# that end a text and a turn.
_SPARE_STOP_KEYS = ("eom", "fim_pad", "fim_rep", "fim_sep")
# Below any rank's score, for the tokens that no merge makes.
_UNMERGED_SCORE = -1e9

# What a token or a merge takes, as an object in a list and in the copies that pack it into the
# file. Before that, tokenizers takes no more for a merge to serialise it.
_BYTES_PER_TOKEN = 120
_BYTES_PER_MERGE = 140
_COPIES_OF_TEXT = 6


def vocabulary_memory(tokenizer: Any, size: int) -> int:
    """The most memory that writing a vocabulary of `size` rows takes.

    Counting the merges would take that memory, so this counts the pairs that could be merged.
    """
    backend = tokenizer.backend_tokenizer
    total = 0
    for token_id in range(max(size, backend.get_vocab_size(with_added_tokens=False))):
        token = backend.id_to_token(token_id) or ""
        text_bytes = _COPIES_OF_TEXT * len(token.encode())
        total += _BYTES_PER_TOKEN + text_bytes
        total += _count_splits(backend, token) * (_BYTES_PER_MERGE + text_bytes)
    return total


def _count_splits(backend: Any, token: str) -> int:
    find = backend.token_to_id
    cuts = range(1, len(token))
    return sum(find(token[:cut]) is not None and find(token[cut:]) is not None for cut in cuts)


def require_rows_for_tokens(tokenizer: Any, size: int) -> None:
    """Added tokens past the embedding, such as Gemma 3's for images, are merely left out."""
    count = tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)
    if count > size:
        raise unsupported(f"a tokenizer of {count} tokens for a model with vocab_size={size}")


def add_vocabulary(writer: Any, tokenizer: Any, splitting: Splitting, size: int) -> None:
    """Add a token for each of the embedding's `size` rows."""
    backend = tokenizer.backend_tokenizer
    writer.add_tokenizer_pre(splitting.pre_tokenizer)
    if splitting.is_byte_level:
        writer.add_tokenizer_model("gpt2")
        merges = [" ".join(pair).encode() for pair in merges_of(backend.model)]
        _add_array(writer, "merges", merges, "STRING")
    else:
        writer.add_tokenizer_model("llama")
        _add_array(writer, "scores", _scores(backend.model, size), "FLOAT32")
    _add_tokens(writer, backend, splitting, size)


def _scores(model: Any, size: int) -> Sequence[float]:
    """llama.cpp merges the pair that makes the token of the best score, so ranks give scores."""
    scores = array("f", [_UNMERGED_SCORE]) * size
    for rank, (left, right) in enumerate(merges_of(model)):
        token_id = model.token_to_id(left + right)
        scores[token_id] = max(scores[token_id], -rank)
    return scores


def _add_tokens(writer: Any, backend: Any, splitting: Splitting, size: int) -> None:
    token_types = gguf_package().TokenType
    added = backend.get_added_tokens_decoder()
    tokens = []
    types = array("i")
    for token_id in range(size):
        token = backend.id_to_token(token_id)
        if token is None:
            token = f"[PAD{token_id}]"
            type_name = "UNUSED"
        else:
            type_name = _type_name(token, added.get(token_id), splitting)
        tokens.append(token.encode())
        types.append(token_types[type_name])
    _add_array(writer, "tokens", tokens, "STRING")
    _add_array(writer, "token_type", types, "INT32")


def _type_name(token: str, added: Any, splitting: Splitting) -> str:
    if added is not None and added.special:
        return "CONTROL"
    if not splitting.is_byte_level:
        if _BYTE_TOKEN.fullmatch(token):
            return "BYTE"
        # Gemma adds its runs of spaces, but llama.cpp prints marks as spaces only in normal tokens.
        if SPACE_MARK in token:
            return "NORMAL"
    return "NORMAL" if added is None else "USER_DEFINED"


def add_special_ids(writer: Any, tokenizer: Any, stop_ids: Sequence[int], size: int) -> None:
    for key, token_id in _special_ids(tokenizer, stop_ids).items():
        if token_id is None:
            continue
        if token_id < size:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token_id)
        elif token_id in stop_ids:
            raise unsupported(f"the stop token {token_id} of a model with vocab_size={size}")
    _add_array(writer, "eos_token_ids", list(stop_ids), "INT32")  # Ollama's list


def _special_ids(tokenizer: Any, stop_ids: Sequence[int]) -> dict[str, int | None]:
    end_of_turn = stop_ids[0]
    # llama.cpp gives this token to the template as `eos_token`, so it stays the tokenizer's.
    end = end_of_turn if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    others = [stop for stop in dict.fromkeys(stop_ids) if stop not in (end, end_of_turn)]
    if len(others) > len(_SPARE_STOP_KEYS):
        raise unsupported(f"as many as {len(set(stop_ids))} stop tokens")
    return {
        # Without one, llama.cpp would take an ordinary token for it.
        "bos": end if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        "eos": end,
        "eot": end_of_turn,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **dict(zip(_SPARE_STOP_KEYS, others, strict=False)),
    }


def _add_array(writer: Any, key: str, values: Sequence[object], item_type: str) -> None:
    if not values:
        raise unsupported(f"a tokenizer with no {key}")
    types = gguf_package().GGUFValueType
    writer.add_key_value(f"tokenizer.ggml.{key}", values, types.ARRAY, types[item_type])
