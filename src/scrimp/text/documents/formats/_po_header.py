"""The header of a translated PO file: its language, plural rule and charset."""

import re
from collections.abc import Iterator

from scrimp.text._plural_rules import ENGLISH, PluralRule, stated_rule, usual_rule
from scrimp.text._po_file import STRING, Field, PoFile, quoted, unescaped
from scrimp.text._sources import Direction
from scrimp.text.documents.formats._document import Change
from scrimp.text.documents.formats._locales import differ, require_languages, tag_of


class Header:
    """What a file's header will state. `rule` is None if neither it nor the language tells."""

    def __init__(self, file: PoFile, direction: Direction) -> None:
        self._file = file
        self._new: dict[str, str] = {}  # by the field's name
        stated = target_of(file, direction)
        language = tag_of(stated or direction[1])
        if language and not stated:
            self._new["Language"] = language.replace("-", "_")
        self.rule = self._rule(language, is_template=not stated)
        if not re.search(r"(?i)charset=utf-8\b", file.stated("Content-Type")):
            self._new["Content-Type"] = "text/plain; charset=UTF-8"

    def changes(self) -> list[Change]:
        """Return the changes to the file's text. Lines of other fields stay as they are."""
        file = self._file
        lines = {name.lower(): f"{name}: {value}\n" for name, value in self._new.items()}
        if not lines:
            return []
        if not file.header:
            entry = ['msgid ""', 'msgstr ""', *map(quoted, lines.values()), "", ""]
            return [(0, 0, file.ending.join(entry))]
        changes = []
        form = file.header.forms[0]
        missing = dict(lines)
        for start, end, text in _whole_lines(file, form):
            old = re.findall(".*\n|.+", text)
            names = [line.partition(":")[0].lower() for line in old]
            new = [lines.get(name, line) for name, line in zip(names, old, strict=True)]
            for name in names:
                missing.pop(name, None)
            if missing and new and not new[-1].endswith("\n"):
                new[-1] += "\n"
            if new != old:
                changes.append((start, end, file.ending.join(map(quoted, new))))
        added = "".join(file.ending + quoted(line) for line in missing.values())
        return [*changes, (form.end, form.end, added)]

    def _rule(self, language: str | None, *, is_template: bool) -> PluralRule | None:
        file = self._file
        stated = stated_rule(file)
        translated = [e for e in file.messages if e.plural is not None and e.has_translation]
        # Tools give a template English's rule, which says nothing of the target language.
        is_english = stated is not None and stated.forms == ENGLISH.forms
        is_a_default = is_english and is_template and not translated
        if stated and not is_a_default:
            return stated
        usual = usual_rule(language, file) if language else None
        if usual is None:
            if stated is None and not translated:  # msgfmt refuses a template's blanks
                self._new["Plural-Forms"] = str(ENGLISH)
            return stated
        for entry in translated:
            if len(entry.forms) != usual.count:
                raise file.fault(
                    entry.source.start,
                    "no rule tells which of these plural forms is which. State it in the header, "
                    f"as in Plural-Forms: {usual}",
                )
        if stated is None or stated.forms != usual.forms:
            self._new["Plural-Forms"] = str(usual)
        return usual


def target_of(file: PoFile, direction: Direction) -> str:
    """Return the language that a file is for, or "" for a template. Refuse other languages."""
    stated = file.stated("Language")
    # A project's en.po with no translations is a template under another name.
    source, target = direction
    are_known = tag_of(stated) is not None and tag_of(source) is not None
    is_sources = are_known and not differ(stated, source)
    is_blank = not any(entry.has_translation for entry in file.messages)
    if stated == "LANGUAGE" or (is_sources and is_blank and differ(stated, target)):
        stated = ""
    require_languages(file.path, (file.stated("X-Source-Language"), stated), direction)
    return stated


def _whole_lines(file: PoFile, form: Field) -> Iterator[tuple[int, int, str]]:
    """Yield the range and text of each run of strings that ends a line, as a field may wrap."""
    run: list[re.Match[str]] = []
    for string in STRING.finditer(file.text, form.start, form.end):
        text = unescaped(string[0])
        if text or run:
            run.append(string)
        if run and (text.endswith("\n") or string.end() == form.end):
            yield run[0].start(), string.end(), "".join(unescaped(each[0]) for each in run)
            run = []
