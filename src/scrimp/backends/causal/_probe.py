"""A few of a run's examples, on which an export is compared with it."""

from scrimp.data._labelled import Labelled, LabelledFile, from_bytes
from scrimp.runs._folder import RunFolder
from scrimp.utils._files import write_whole

_NAME = "probe.ids"
_MOST_BYTES = 4 * 1024  # about a thousand tokens, which is one pass
_MOST_TRIED = 1000


def write_probe(folder: RunFolder, examples: LabelledFile) -> None:
    """Keep the first examples that fit, or else the shortest one."""
    tried = (examples.read(index) for index in range(min(len(examples), _MOST_TRIED)))
    kept = b""
    shortest = examples.read(0)
    for data in tried:
        shortest = min(shortest, data, key=len)
        if len(kept) + len(data) <= _MOST_BYTES:
            kept += data
    write_whole(folder.corpus / _NAME, kept or shortest)


def read_probe(folder: RunFolder, vocab_size: int) -> list[Labelled]:
    """Return nothing if they are missing or damaged, as the corpus folder may be deleted."""
    try:
        sequences = from_bytes((folder.corpus / _NAME).read_bytes())
    except (OSError, ValueError):
        return []
    is_sound = all(each.answer_tokens and each.ids.max() < vocab_size for each in sequences)
    return sequences if is_sound else []
