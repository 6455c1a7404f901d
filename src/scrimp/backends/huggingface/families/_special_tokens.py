"""The lists of special tokens in a tokenizer's files, where mBART and M2M100 have their codes."""

from typing import Any

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json, json_in

SPECIAL_TOKENS = "extra_special_tokens"
OLDER_SPECIAL_TOKENS = "additional_special_tokens"  # the name before transformers 5
_LISTS = SPECIAL_TOKENS, OLDER_SPECIAL_TOKENS


def with_codes_listed(files: Files) -> Files:
    """Without tokenizer.json, an empty list of special tokens hides the language codes."""
    config = json_in(files, TOKENIZER_CONFIG)
    has_list = any(key in config for key in _LISTS)
    are_codes_listed = "tokenizer.json" in files or any(config.get(key) for key in _LISTS)
    if are_codes_listed or not has_list:
        return files
    config = {key: value for key, value in config.items() if key not in _LISTS}
    older = json_in(files, "special_tokens_map.json").get(OLDER_SPECIAL_TOKENS)
    if older:
        config[SPECIAL_TOKENS] = list(map(_text, older))
    return files | {TOKENIZER_CONFIG: as_json(config)}


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token
