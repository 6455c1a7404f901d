"""Adding the messages of one PO file to another, whose own text stays."""

import re

from scrimp.text._po_file import Entry, PoFile
from scrimp.text.documents.formats._document import Change, spliced

_TRANSLATORS_COMMENT = re.compile(r"(?m)^#[^.:,|~]")
_OBSOLETE_MARK = re.compile(r"(?m)^([ \t]*)#~(?:(?=\|)|[ \t]*(?=msg|\"))")


def merged_po(earlier: PoFile, new: PoFile) -> tuple[PoFile, bool]:
    """Return `earlier` with the messages that it lacks, and whether all that it had is there."""
    # A live entry comes last, and so wins over an obsolete one.
    in_order = sorted(earlier.entries, key=lambda entry: not entry.is_obsolete)
    known = {_key(entry): entry for entry in in_order}
    changes: list[Change] = []
    added = []
    holds_all = True
    for entry in {_key(each): each for each in new.messages}.values():
        own = known.get(_key(entry))
        text = re.sub(r"\r?\n", earlier.ending, new.text[entry.start : entry.end])
        if own is None:
            added.append(2 * earlier.ending + text)
        elif own.plural != entry.plural or (entry.has_translation and not own.has_translation):
            changes.append((own.start, own.end, text))
            if own.has_translation or _TRANSLATORS_COMMENT.search(earlier.text, own.start, own.end):
                holds_all = False
        elif own.is_obsolete:  # gettext refuses a file that has a message both ways
            revived = _OBSOLETE_MARK.sub(_without_mark, earlier.text[own.start : own.end])
            changes.append((own.start, own.end, revived))
    live = (entry.end for entry in earlier.entries if not entry.is_obsolete)
    end = max(live, default=len(earlier.text))
    changes.append((end, end, "".join(added)))
    return PoFile(earlier.path, spliced(earlier.text, sorted(changes))), holds_all


def _key(entry: Entry) -> tuple[str | None, str]:
    return entry.context, entry.source.text


def _without_mark(mark: re.Match[str]) -> str:
    is_previous = mark.string.startswith("|", mark.end())
    return mark[1] + ("#" if is_previous else "")
