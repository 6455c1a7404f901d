"""PO files: headers, plural forms, format flags, escapes and updates."""

import gettext
import re
import shutil
import subprocess

import polib
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text._plural_rules import PluralRule
from scrimp.text._po_file import PoFile
from scrimp.text.documents.formats._po_forms import (
    ESCAPE,
    FORMAT,
    NO_RULE,
    NOT_ONLY_ONE,
    SAME_FORMS,
)
from tests.documents.catalogues import marked, translated
from tests.documents.po_files import ARABIC, FRENCH, JAPANESE, RUSSIAN, header, plural

needs_msgfmt = pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext's msgfmt")
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

BLANK = "nplurals=INTEGER; plural=EXPRESSION;"


def message(source, text="", flag=""):
    flags = f"#, {flag}\n" if flag else ""
    return f'\n{flags}msgid "{polib.escape(source)}"\nmsgstr "{polib.escape(text)}"\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.po"


def msgfmt(text, path):
    """Check a file with its fuzzy marks taken off, and compile it to `path` as .mo."""
    reviewed = re.sub(r"(?m)^#, fuzzy(,|\r?\n)", lambda m: "#," if m[1] == "," else "", text)
    command = ["msgfmt", "--check", "-o", path.with_suffix(".mo"), "-"]
    return subprocess.run(command, input=reviewed.encode(), capture_output=True)


@pytest.mark.parametrize(
    ("to", "language", "rule"),
    [
        ("fr", "fr", FRENCH),
        ("fr_XX", "fr", FRENCH),
        ("pt-PT", "pt_PT", "nplurals=2; plural=(n != 1);"),
        ("zho_Hant", "zh_Hant", JAPANESE),
        ("srp_Latn", "sr_Latn", "nplurals=3;"),
        ("arb_Arab", "ar", "nplurals=6;"),
    ],
)
@pytest.mark.parametrize(
    "start",
    ["", header("", BLANK, "CHARSET"), header("en", "nplurals=2; plural=(n != 1);")],
    ids=["no header", "template", "English"],
)
def test_a_template_gets_its_language_and_plural_rule(path, start, to, language, rule):
    file = polib.pofile(translated(path, start + plural(), to=to).text)
    assert file.metadata["Language"] == language and file.metadata["Plural-Forms"].startswith(rule)
    assert file.metadata["Content-Type"] == "text/plain; charset=UTF-8"
    assert rule.startswith(f"nplurals={len(file[0].msgstr_plural)};")


def test_only_the_fields_that_change_are_written_again(path):
    start = 'msgid ""\nmsgstr ""\n"Language-Team: A "\n"team\\n"\n"Plural-Forms: nplurals="\n'
    text = translated(path, start + '"INTEGER;\\n"\n"Language: fr_CA"\n').text
    assert text == (
        'msgid ""\nmsgstr ""\n"Language-Team: A "\n"team\\n"\n'
        f'"Plural-Forms: {FRENCH}\\n"\n"Language: fr_CA\\n"\n'
        '"Content-Type: text/plain; charset=UTF-8\\n"\n'
    )


def test_a_legacy_charset_becomes_utf8(path):
    text = header(charset="ISO-8859-1") + message("Summer", "Été")
    assert translated(path, text.encode("latin-1")).text == text.replace("ISO-8859-1", "UTF-8")
    with pytest.raises(InputError, match="line 8: an escape"):
        translated(path, text.replace("É", "\\311").encode("latin-1"))


@pytest.mark.parametrize(("stated", "to"), [("de", "fr"), ("zh_TW", "zh-Hans")])
def test_another_language_is_refused_in_the_input_and_the_output(path, stated, to):
    with pytest.raises(InputError, match=f"a.po asks for a translation to {stated}"):
        translated(path, header(stated) + message("Cat"), to=to)
    with pytest.raises(InputError, match=f"out.po asks for a translation to {stated}"):
        translated(path, message("Cat"), onto=header(stated), to=to)


@pytest.mark.parametrize(
    ("rule", "one", "singulars", "reasons"),
    [
        (FRENCH, "%d cat", [0], []),
        (FRENCH, "A cat", [0], [NOT_ONLY_ONE]),
        ("nplurals=2; plural=n != 1;", "A cat", [0], []),
        ("nplurals=2; plural=n == 1;", "%d cat", [1], []),
        (JAPANESE, "A cat", [], []),
        (ARABIC, "%d cat", [1], [SAME_FORMS]),
        (RUSSIAN, "%d cat", [0], [SAME_FORMS]),
        (RUSSIAN, "A cat", [], [SAME_FORMS, NOT_ONLY_ONE]),
    ],
)
def test_plural_forms_follow_the_files_rule(path, rule, one, singulars, reasons):
    result = translated(path, header(rule=rule) + plural(one))
    forms = polib.pofile(result.text)[0].msgstr_plural
    assert rule.startswith(f"nplurals={len(forms)};") and result.reasons == reasons
    assert forms == {n: marked(one if n in singulars else "%d cats") for n in forms}


def test_forms_that_are_there_stay_and_an_unknown_rule_is_named(path):
    result = translated(path, header() + plural(forms=("Un chat", "")))
    assert polib.pofile(result.text)[0].msgstr_plural == {0: "Un chat", 1: "«%d cats»"}
    assert result.sources == ["%d cats"]
    assert translated(path, plural(), to="tgt").reasons == [NO_RULE]


@pytest.mark.parametrize(
    "rule", ["__import__('os').getpid()", "n / 0", "n", "n ** 9", "n + !n", "(" * 900, "1 +" * 999]
)
def test_a_plural_rule_is_only_arithmetic(path, rule):
    with pytest.raises(ValueError):
        PluralRule.of(2, rule)
    with pytest.raises(InputError, match="line 1: Plural-Forms is not a rule"):
        translated(path, header(rule=f"nplurals=2; plural={rule};") + plural())


FORMATS = [
    ("c", "%s of %d", "%s de %d", "%d de %s"),
    ("c", "Half: %s", "50 %% : %s", "50 % de %s"),
    ("c", "%1$s of %2$ld", "%2$ld de %1$s", "%2$d de %1$s"),
    ("c", "%<PRIu64> left", "reste %<PRIu64>", "reste %<PRIu32>"),
    ("python", "%(a)s of %(b)d", "%(b)d de %(a)s", "%(un)s de %(b)d"),
    ("python-brace", "{a} of {b}", "{b} de {a}", "{a} de { b"),
    ("qt", "%1 of %2", "%2 de %1, 5 %", "%1 de %3"),
    ("qt-plural", "%n left", "reste %n", "reste n"),
    ("java", "'{'{0}", "'{'{0} ici", "l'outil {0}"),
    ("java-printf", "%,d left", "reste %,d", "reste %,s"),
    ("csharp", "{0} of {1:N}", "{1:N} de {0}", "{0} de {2}"),
    ("sh", "$A of ${B}", "${B} de $A", "$Un de ${B}"),
    ("lisp", "~a of ~d", "~a de ~d", "~a de"),
    ("elisp", "%2$d of %s", "%2$d de %s", "%s de %2$d"),
    ("php", "%s left", "reste %s", "reste"),
]


@pytest.mark.parametrize(("kind", "source", "good", "bad"), FORMATS)
def test_a_translation_is_checked_against_its_format_flag(path, kind, source, good, bad):
    text = header() + message(source, flag=f"{kind}-format")
    assert not translated(path, text, lambda _: good).findings
    assert not translated(path, text.replace("#, ", "#, no-"), lambda _: bad).findings
    result = translated(path, text, lambda _: bad)
    (finding,) = result.findings
    assert (finding.reason, finding.id) == (FORMAT.format(kind), source)
    assert result.text.splitlines()[finding.line - 1] == f'msgid "{source}"'
    assert polib.pofile(result.text)[0].tcomment == f"scrimp: {finding.reason}"


def test_an_apostrophe_is_doubled_for_java(path):
    text = header() + message("It can''t find {0}", flag="java-format")
    result = translated(path, text, lambda _: "L'outil n''a pas {0}")
    assert result.sources == ["It can't find {0}"] and not result.findings
    assert polib.pofile(result.text)[0].msgstr == "L''outil n''a pas {0}"


PIECES = "%s %d %% % %1$s %2$d %(a)s %(b)d %1 %2 %n {0} {1} {a} {} { } {{ ' $A ~a de"
PHRASES = st.lists(st.sampled_from([*PIECES.split(), " ", "\n"]), max_size=3).map("".join)


@needs_msgfmt
@in_one_folder
@given(
    st.sampled_from([FRENCH, RUSSIAN, ARABIC, JAPANESE]),
    st.sampled_from(sorted({f"{kind}-format" for kind, *_ in FORMATS})),
    st.lists(st.tuples(PHRASES, st.none() | PHRASES, st.just("") | PHRASES), min_size=8),
)
def test_what_is_not_named_passes_msgfmt(path, rule, flag, cases):
    text = header(rule=rule)
    for number, (source, more, _) in enumerate(cases):
        one = f"{source}#{number}#"
        if more is None:
            text += message(one, flag=flag)
        else:
            text += plural(polib.escape(one), polib.escape(one + more), flag=flag)
    result = translated(path, text, lambda each: each + cases[int(each.split("#")[1])][2])
    failing = (each for each in result.findings if each.reason not in (SAME_FORMS, NOT_ONLY_ONE))
    named = {each.id for each in failing}
    file = polib.pofile(result.text)
    file[:] = [entry for entry in file if entry.msgid not in named]
    done = msgfmt(str(file), path)
    assert done.returncode == 0, done.stderr.decode()


@needs_msgfmt
def test_escapes_survive_a_model_that_writes_none(path):
    source = r"\n\033[1mName:\tCaf\303\251\a \"x\"\vOld\rNew\f\x08 \n\n"
    result = translated(path, f'{header()}msgid "{source}"\nmsgstr ""\n', str.upper)
    assert result.sources == ["Name:", "Café", '"x"', "Old", "New"] and not result.findings
    assert msgfmt(result.text, path).returncode == 0
    with path.with_suffix(".mo").open("rb") as compiled:
        found = gettext.GNUTranslations(compiled).gettext(
            '\n\033[1mName:\tCafé\a "x"\vOld\rNew\f\b \n\n'
        )
    assert found == '\n\033[1mNAME:\tCAFÉ\a "X"\vOLD\rNEW\f\b \n\n'


def test_a_lost_escape_is_named_and_a_note_stays_one_line(path):
    text = "# scrimp: an old note\n# Ann's\n" + message("A\\b\nc").lstrip()
    result = translated(path, text, lambda _: "A", reasons=['odd\nmsgid "\x1b'])
    assert result.reasons[1:] == [ESCAPE]
    notes = ['scrimp: odd\\nmsgid "\\x1b', f"scrimp: {ESCAPE}", "Ann's"]
    assert polib.pofile(result.text)[0].tcomment.splitlines() == notes


def test_an_update_adds_only_what_the_file_lacks(path):
    old = header() + "\n# Ann's" + message("Cat", "Matou") + message("Gone", "Parti")
    old += message("Dog") + '\n#~| msgid "Ox"\n#~ msgid "Cow"\n#~ msgstr ""\n#~ "Vache"\n'
    menu = '\n#: a.c:1\nmsgctxt "menu"\nmsgid "Cat"\nmsgstr ""\n'
    template = header("", BLANK) + "".join(map(message, ["Cat", "Dog", "Cow"])) + menu
    result = translated(path, template, onto=old)
    assert result.sources == ["Dog", "Cat"] and result.holds_earlier
    added = menu.replace("msgctxt", "#, fuzzy\nmsgctxt").replace('""', '"«Cat»"')
    expected = old.replace(message("Dog"), message("Dog", "«Dog»", "fuzzy") + added)
    assert result.text == expected.replace("#~|", "#|").replace("#~ ", "")
    assert translated(path, template, onto=result.text).text == result.text


def test_a_message_that_became_a_plural_cannot_be_updated(path):
    result = translated(path, plural(), onto=header() + message("%d cat", "%d chat"))
    assert result.sources == ["%d cat", "%d cats"] and not result.holds_earlier
    assert translated(path, plural(), onto=header() + message("%d cat")).holds_earlier


def test_many_comments_are_read_in_one_pass(path):
    comments = "#, x\n# A comment\n#| msgid\n" * 20_000
    result = translated(path, header() + comments + message("Cat") + comments)
    assert result.sources == ["Cat"] and result.text.endswith(f'"«Cat»"\n{comments}')


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('msgid "a"\nmsgid "b"\nmsgstr ""', 2),
        ('msgid "a"\nmsgstr "b\n', 2),
        ('msgid "a"\nmsgstr ""\n\nmsgid "b"\n', 4),
        ('msgid "a"\nmsgstr[0] ""', 2),
        ('msgid "a"\nmsgstr', 2),
        ('\n"a"', 2),
    ],
)
def test_a_broken_file_is_refused_with_its_line(path, text, line):
    with pytest.raises(InputError, match=f"a.po, line {line}: "):
        PoFile(path, text)


TEXTS = st.text('ab é#"\\\n\u2028', max_size=6)
COMMENTS = ["# msgid x", "#. A", "#: a.c:1", "#, no-wrap", '#| msgid "Old"']


@st.composite
def entries(draw, number):
    """An entry as it is, and as it should come back."""

    def field(keyword, text):
        cut = draw(st.integers(0, len(text)))
        strings = draw(st.sampled_from([[text], [text[:cut], text[cut:]]]))
        return keyword + " " + "\n".join(f'"{polib.escape(each)}"' for each in strings) + "\n"

    source = f"{draw(TEXTS)}{number}{draw(TEXTS)}"
    comments = [each for each in COMMENTS if draw(st.booleans())]
    head = field("msgctxt", draw(TEXTS)) if draw(st.booleans()) else ""
    head += field("msgid", source)
    text = draw(st.just("") | TEXTS)
    before = "".join(f"{each}\n" for each in comments) + head + field("msgstr", text)
    if draw(st.integers(0, 5)) == 0:
        before = re.sub(r"(?m)^(?=msg|\")", "#~ ", before).replace("#| ", "#~| ")
        return before, before
    if text:
        return before, before
    flags = "#, fuzzy, no-wrap" if "#, no-wrap" in comments else "#, fuzzy"
    comments = [flags if each == COMMENTS[3] else each for each in COMMENTS if each in comments]
    if flags not in comments:
        comments.insert(len(comments) - (COMMENTS[4] in comments), flags)
    wanted = polib.escape(source.replace(source.strip(), marked(source.strip())))
    return before, "".join(f"{each}\n" for each in comments) + head + f'msgstr "{wanted}"\n'


@in_one_folder
@given(st.data(), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "\n", "\n \n"]))
def test_only_translations_and_their_marks_change(path, data, ending, gap):
    pairs = [data.draw(entries(number)) for number in range(data.draw(st.integers(0, 4)))]
    before, after = (
        gap.join([header(), *(pair[side] for pair in pairs)]).replace("\n", ending)
        for side in (0, 1)
    )
    assert translated(path, before).text == after
    again = translated(path, before, onto=after)
    assert again.text == after and not again.sources
