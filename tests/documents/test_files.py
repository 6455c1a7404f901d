"""Files come back as files, and catalogues are read as training pairs."""

import json
import shutil
import subprocess
import zipfile

import openpyxl
import polib
import pysubs2
import pytest
from lxml import etree

from scrimp import InputError
from scrimp.cli import main
from scrimp.text import _whole_files
from scrimp.text._parallel import ParallelText
from scrimp.text._sources import Reading
from tests.documents.conftest import WORDS
from tests.support import MIB, run_scrimp

SRT = """1
00:00:01,000 --> 00:00:02,500 X1:10
{\\an8}<i>Dog runs.</i>

2
00:00:03,000 --> 00:00:04,000
- Old man
sees cat.
- Cat eats.
3
00:00:05,000 --> 00:00:06,000
42
"""
VTT = """WEBVTT - Dog

NOTE Dog runs.

intro
00:01.000 --> 00:02.000 align:start
<v Dog>Cat eats.
"""
PO = r"""# Dog's comment
msgid ""
msgstr ""
"Language: fr\n"
"Content-Type: text/plain; charset=UTF-8\n"
"Plural-Forms: nplurals=2; plural=(n > 1);\n"

#: a.c:1
#, c-format
msgctxt "menu"
msgid "Dog sees %s and %d here.\n"
msgstr ""

msgid ""
"Old man "
"runs."
msgstr ""

#, c-format
msgid "Dog %d"
msgid_plural "Big dog %d"
msgstr[0] ""
msgstr[1] ""

msgid "Cat"
msgstr "Matou"

#, fuzzy
msgid "Man"
msgstr "Gars"

#~ msgid "Dog"
#~ msgstr ""
"""
XLIFF_1 = """<?xml version="1.0"?>
<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
 <file source-language="en-US" original="a" datatype="html"><body>
  <trans-unit id="1">
   <source>Old <g id="b">dog</g> sees <x id="p" equiv-text="%s"/> here.</source>
   <note>Dog</note>
  </trans-unit>
  <trans-unit id="2"><source>Cat <ph id="1">%d</ph></source><target>Matou <ph id="1">%d</ph></target></trans-unit>
  <group translate="no"><trans-unit id="3"><source>Man</source></trans-unit></group>
  <trans-unit id="4"><source>Man runs.</source><target state="new">Man runs.</target></trans-unit>
 </body></file>
</xliff>
"""  # noqa: E501
XLIFF_2 = """<xliff version="2.0" xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="en">
<file id="f"><unit id="1"><segment><source>Old <pc id="b">dog</pc> sees <ph id="p"/> here.</source>
</segment><ignorable><source> </source></ignorable></unit></file></xliff>"""


@pytest.fixture
def translated(french, tmp_path):
    def run(name, text, *flags, out=None, code=0):
        source, target = tmp_path / name, tmp_path / (out or f"out-{name}")
        if text is not None:
            source.write_bytes(text.encode())
        files = "--input", str(source), "--output", str(target)
        assert main(["translate", str(french), *files, *flags, "--device", "cpu"]) == code
        return target

    return run


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_subtitles_change_only_in_their_text(translated, ending):
    out = translated("a.SRT", "\ufeff" + SRT.replace("\n", ending))
    expected = SRT.replace("Dog runs", "Chien court").replace("Cat eats", "Chat mange")
    expected = expected.replace("Old man\nsees cat", "Vieux homme\nvoit chat")
    assert out.read_bytes() == expected.replace("\n", ending).encode("utf-8-sig")
    assert [cue.start for cue in pysubs2.load(out, "utf-8-sig")] == [1000, 3000, 5000]
    assert translated("a.vtt", VTT).read_text() == VTT.replace("Cat eats", "Chat mange")


def test_a_catalogue_keeps_its_translations_and_marks_new_ones(translated, capsys):
    out = translated("a.po", PO)
    first, second, plural, old, fuzzy, _ = polib.pofile(str(out))
    assert (first.msgstr, first.msgctxt) == ("Chien voit %s et %d ici.\n", "menu")
    assert first.flags == ["fuzzy", "c-format"] and second.flags == ["fuzzy"]
    assert second.msgstr == "Vieux homme court."
    assert plural.msgstr_plural == {0: "Chien %d", 1: "Grand chien %d"}
    assert (old.msgstr, old.flags, fuzzy.msgstr) == ("Matou", [], "Gars")
    untouched = [line for line in PO.splitlines() if not line.startswith(("#,", "msgstr"))]
    assert [line for line in out.read_text().splitlines() if line in untouched] == untouched
    assert "Check line 11:" in capsys.readouterr().err
    if shutil.which("msgfmt"):
        subprocess.run(
            ["msgfmt", "--check-format", "--use-fuzzy", "-o", "/dev/null", out], check=True
        )


def test_xliff_keeps_its_inline_elements(translated):
    root = etree.parse(translated("a.xlf", XLIFF_1)).getroot()
    first, second, third = root.iter("{*}target")
    assert (first.text, first[0].text, first[0].tail, first[1].tail) == (
        "Vieux ",
        "chien",
        " voit ",
        " ici.",
    )
    assert (
        dict(first[1].attrib) == {"id": "p", "equiv-text": "%s"} and first.getnext().text == "Dog"
    )
    assert [each.get("state") for each in (first, second)] == ["needs-review-translation", None]
    assert (second.text, third.text, root[0].get("target-language")) == (
        "Matou ",
        "Homme court.",
        "fr",
    )

    root = etree.parse(translated("b.xliff", XLIFF_2)).getroot()
    (target,) = root.iter("{*}target")
    assert "".join(target.itertext()) == "Vieux chien voit  ici." and target[0].text == "chien"
    assert (
        root.get("trgLang") == "fr" and target.getparent().get("subState") == "scrimp:needs-review"
    )


def test_json_messages_change_only_in_their_values(translated):
    text = """{
\t"dog" : "Dog runs.", "n": 1.50, "list": ["Cat eats.", ""],
  "@dog": {"description": "Dog"}, "x": {"message": "Man sees {{a.b}}", "description": "Man"}
}"""
    expected = text.replace("Dog runs", "Chien court").replace("Cat eats", "Chat mange")
    assert translated("en.json", text).read_text() == expected.replace("Man sees", "Homme voit")
    assert json.loads(translated("b.json", '{"a":"Dog runs."}').read_text()) == {
        "a": "Chien court."
    }


def test_a_table_gains_a_column_or_has_its_blanks_filled(translated):
    text = 'My title\n\nid;en;fr\n1;Dog runs.;\n2;"Cat; eats";Matou\n'
    assert translated("a.csv", text).read_text() == text.replace("runs.;", "runs.;Chien court.")
    found = translated("a.tsv", "id\ttext\n7\tDog runs.\n", "--columns", "text").read_text()
    assert found == "id\ttext\tfr\n7\tDog runs.\tChien court.\n"
    found = translated("a.jsonl", '{"id": 1, "t": {"en": "Dog runs."}}\n').read_text()
    assert json.loads(found) == {"id": 1, "t": {"en": "Dog runs.", "fr": "Chien court."}}
    assert (
        translated("a.tsv", None, "--columns", "text", out="a.txt").read_text() == "Chien court.\n"
    )

    book = translated("b.csv", "note,en\n=1+1,Dog runs.\n", out="b.xlsx")
    sheet = openpyxl.load_workbook(translated(book.name, None)).active
    assert [[c.value for c in row] for row in sheet] == [
        ["note", "en", "fr"],
        ["=1+1", "Dog runs.", "Chien court."],
    ]
    assert sheet["A2"].data_type == "s"


ENTITY = '<!DOCTYPE xliff [<!ENTITY a "Dog">]>' + XLIFF_2.replace("Old", "&a;")


@pytest.mark.parametrize(
    ("name", "text", "flags", "message"),
    [
        ("a.srt", "Dog runs.\n", [], "has no cue"),
        ("a.srt", SRT, ["--n-best", "2"], "no place for --n-best"),
        ("a.po", 'msgid "a"\nnonsense\n', [], "line 2: this is not PO"),
        ("a.po", PO.replace("Language: fr", "Language: de"), [], "a translation to de"),
        ("a.xlf", XLIFF_1[:-20], [], "this is not XML"),
        ("a.xlf", ENTITY, [], "none is expanded"),
        ("a.xlf", "<html/>", [], "not XLIFF"),
        ("a.json", '{\n"a": }', [], "line 2: this is not JSON"),
        ("a.xlsx", "en,fr", [], "not an .xlsx workbook"),
    ],
)
def test_a_bad_file_is_refused_and_nothing_is_written(
    translated, capsys, name, text, flags, message
):
    assert not translated(name, text, *flags, code=2).exists()
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_file_above_the_limit_is_refused_unread(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.xml", bytes(_whole_files.LARGEST + 1))
    with pytest.raises(InputError, match="above the limit of 32 MiB"):
        ParallelText.named([path], "--train", Reading())


def pairs(path, text=None):
    if text:
        path.write_text(text)
    found = ParallelText.named([path], "--train", Reading())
    return found.direction(), list(found)


def test_catalogues_and_workbooks_are_training_pairs(tmp_path):
    text = PO.replace('[0] ""', '[0] "%d chien"').replace('[1] ""', '[1] "%d chiens"')
    expected = [("Dog %d", "%d chien"), ("Big dog %d", "%d chiens"), ("Cat", "Matou")]
    assert pairs(tmp_path / "a.fr.po", text) == (("en", "fr"), expected)
    text = XLIFF_1.replace(" original", ' target-language="fr" original')
    assert pairs(tmp_path / "a.fr.xlf", text) == (("en", "fr"), [("Cat %d", "Matou %d")])
    with pytest.raises(InputError, match="no finished translations"):
        pairs(tmp_path / "a.en.xlf", XLIFF_2)

    book = openpyxl.Workbook()
    for row in (
        ["Terms"],
        [],
        ["id", "English", "French"],
        [1, "Old\ndog", "Vieux chien"],
        [2, "A", 5],
    ):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == (("en", "fr"), [("Old dog", "Vieux chien"), ("A", "5")])


def test_a_memorys_inline_codes_become_placeholders(tmp_path):
    segments = "<ph>%d</ph> files", r"one<ph>&lt;br/&gt;</ph>two <bpt>{\b</bpt>x<ept/>"
    sides = "".join(
        f'<tuv lang="{x}"><seg>{s}</seg></tuv>' for x, s in zip(("en", "fr"), segments, strict=True)
    )
    found = pairs(tmp_path / "a.tmx", f"<tmx><body><tu>{sides}</tu></body></tmx>")[1]
    assert found == [("%d files", "one<br/>two {2}x{3}")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.po", "a.xlf", "a.json", "a.txt"])
def test_a_large_file_is_translated_at_the_minimum_that_is_stated(french, tmp_path, name):
    words = [f"{word} {n}" for n in range(3000) for word in WORDS]
    units = "".join(
        f'<trans-unit id="{n}"><source>{n}</source></trans-unit>' for n in range(60_000)
    )
    texts = {
        "a.po": "".join(f'msgid "{n}"\nmsgstr ""\n\n' for n in range(60_000)),
        "a.xlf": f"<xliff><file><body>{units}</body></file></xliff>",
        "a.json": json.dumps({"a": ["1"] * 200_000}, indent=0),
        "a.txt": "<b>1</b>" * 100_000 + ". ".join(words[:500]),
    }
    (path := tmp_path / name).write_text(texts[name])
    command = (
        "translate",
        french,
        "--input",
        path,
        "--output",
        tmp_path / f"out-{name}",
        "--device",
        "cpu",
    )
    least = int(
        run_scrimp(*command, "--memory", "1MiB", code=3).err.split("least ")[1].split("MiB")[0]
    )
    assert run_scrimp(*command, "--memory", f"{least}MiB").peak_bytes <= least * MIB
