"""The parts of a `tokenizers.Tokenizer` that only their pickled state shows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from scrimp.memory._allocator import trim_heap

_STRING = rb'"(?:[^"\\]|\\.)*"'
_MERGE = re.compile(rb"\[%b,%b\]" % (_STRING, _STRING))
# A token cannot spell this, since its quotes are escaped and its id is no list.
_MERGES_START = b'"merges":['


def steps_of(component: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, as `tokenizer.json` would list them."""
    if component is None:
        return []
    return _flattened(json.loads(component.__getstate__()))


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for child in children for leaf in _flattened(child)]


def merges_of(model: Any) -> Iterator[list[str]]:
    """Each pair that BPE merges, best first. Parsing them all at once would take far more."""
    state = model.__getstate__()
    trim_heap()  # Serialising copied every merge.
    start = state.rindex(_MERGES_START) + len(_MERGES_START)
    for match in _MERGE.finditer(state, start):
        yield json.loads(match[0].decode())
