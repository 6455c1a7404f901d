"""A pretrained model's small files, held in memory."""

import json
from typing import Any

Files = dict[str, bytes]  # by name
TOKENIZER_CONFIG = "tokenizer_config.json"


def json_in(files: Files, name: str) -> Any:
    """Return the contents of a JSON file. One that is missing counts as an empty object."""
    return json.loads(files.get(name, "{}"))


def as_json(value: Any, indent: int | None = 2) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode()
