"""Rewriting the tokenizer files that transformers 5 would misread.

Runs and exports keep the rewritten files, so transformers reads those as scrimp does.
"""

import json
from typing import Any

import sentencepiece

from scrimp.backends.huggingface._model import loading
from scrimp.backends.huggingface._pretrained import Files, as_json
from scrimp.backends.huggingface.tokenizing._loading import loaded_tokenizer
from scrimp.memory._allocator import trim_heap

_CONFIG = "tokenizer_config.json"
_LISTS = "extra_special_tokens", "additional_special_tokens"  # the second is the older name
BYTE_SUBWORDS = {f"<0x{byte:02X}>" for byte in range(256)}
_T5_UNKNOWN = 2  # the id that transformers assumes
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # which takes tokenizer.json as it is


def corrected(files: Files, name: str) -> Files:
    with loading(name):
        kind = json.loads(files["config.json"])["model_type"]
        if kind in ("mbart", "m2m_100"):
            return _with_codes_listed(files)
        if kind in ("t5", "mt5") and _differs_from_first_t5(files):
            files = _with_own_unknown_and_bytes(files, name)
            trim_heap()  # of a whole tokenizer, before the next is loaded
    return files


def _with_codes_listed(files: Files) -> Files:
    """Without tokenizer.json, an empty list of special tokens hides the language codes."""
    config = json.loads(files.get(_CONFIG, "{}"))
    has_other_list = "tokenizer.json" in files or any(config.get(key) for key in _LISTS)
    if has_other_list or not any(key in config for key in _LISTS):
        return files
    config = {key: value for key, value in config.items() if key not in _LISTS}
    older = json.loads(files.get("special_tokens_map.json", "{}")).get(_LISTS[1])
    if older:
        config[_LISTS[0]] = [each["content"] if isinstance(each, dict) else each for each in older]
    return files | {_CONFIG: as_json(config)}


def _differs_from_first_t5(files: Files) -> bool:
    """MADLAD-400 has its unknown token elsewhere. It and mT5 spell rare characters in bytes."""
    kind = json.loads(files.get(_CONFIG, "{}")).get("tokenizer_class") or "T5Tokenizer"
    if kind.removesuffix("Fast") not in ("T5Tokenizer", "MT5Tokenizer"):
        return False
    if "tokenizer.json" in files:
        subwords = [entry[0] for entry in json.loads(files["tokenizer.json"])["model"]["vocab"]]
    elif "spiece.model" in files:
        processor = sentencepiece.SentencePieceProcessor(model_proto=files["spiece.model"])
        subwords = processor.id_to_piece(list(range(len(processor))))
    else:
        return False
    return subwords[_T5_UNKNOWN] != "<unk>" or BYTE_SUBWORDS.issubset(subwords)


def _with_own_unknown_and_bytes(files: Files, name: str) -> Files:
    """Keep all that transformers' class for T5 makes, but for the two things that it assumes."""
    theirs = loaded_tokenizer(files, name)
    config: dict[str, Any] = json.loads(files.get(_CONFIG, "{}"))
    config.pop(_LISTS[1], None)
    config[_LISTS[0]] = list(map(str, theirs.extra_special_tokens))
    config |= {role: str(token) for role, token in theirs.special_tokens_map.items()}
    config |= {"tokenizer_class": _PLAIN_CLASS, "model_input_names": theirs.model_input_names}
    unknown = theirs.unk_token_id
    text = theirs.backend_tokenizer.to_str()
    del theirs  # which takes hundreds of MiB for these vocabularies
    trim_heap()

    saved = json.loads(text)
    model = saved["model"]
    if unknown < len(model["vocab"]):  # or else the config names a token that the model lacks
        model["unk_id"] = unknown
    if BYTE_SUBWORDS.issubset(subword for subword, _ in model["vocab"]):
        model["byte_fallback"] = True
        steps = [{"type": "ByteFallback"}, saved["decoder"]]
        saved["decoder"] = {"type": "Sequence", "decoders": steps}
    return files | {"tokenizer.json": as_json(saved, None), _CONFIG: as_json(config)}
