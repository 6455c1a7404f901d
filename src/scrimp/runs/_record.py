"""What a run's weights were made with. Each save records it, so that a mix-up is refused."""

import zlib
from collections.abc import Mapping
from typing import Any

# "settings" has those that decide what is learned, and "files" the checksum of each small file.
Record = dict[str, Any]


def record_of(settings: Mapping[str, Any], files: Mapping[str, bytes]) -> Record:
    checksums = {name: zlib.crc32(files[name]) for name in sorted(files)}
    return {"settings": dict(settings), "files": checksums}


def record_in(metadata: Mapping[str, Any]) -> Record:
    """Return the record in a model file's metadata, or {} if it has none that is usable."""
    record = metadata.get("made_with")
    if isinstance(record, dict) and all(isinstance(part, dict) for part in record.values()):
        return record
    return {}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe the differences, if any. A setting that is newer than `before` has none."""
    changed = (name for name in now if name in before and before[name] != now[name])
    return "; ".join(f"{flag(name)} was {before[name]} and is now {now[name]}" for name in changed)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
