"""Files come back as files, and catalogues are read as training pairs."""

import bz2
import gzip
import json
import lzma
import re
import shutil
import subprocess
import zipfile

import openpyxl
import polib
import pysubs2
import pytest
from lxml import etree

from scrimp import InputError, Translator
from scrimp.cli import _reviews, main
from scrimp.cli._output import Output
from scrimp.tasks.translation.inference._faithful import Review
from scrimp.tasks.translation.inference._hypotheses import Hypothesis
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
    line = 1 + out.read_text().splitlines().index('msgid "Dog sees %s and %d here.\\n"')
    assert re.search(rf"Check lines? {line}\b", capsys.readouterr().err)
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


def test_a_catalogue_at_the_output_is_updated(translated, tmp_path, capsys):
    (tmp_path / "fr.json").write_text('{\n  "a": "Relu."\n}\n')
    out = translated("en.json", '{\n  "a": "Dog runs.",\n  "b": "Cat eats."\n}\n', out="fr.json")
    assert out.read_text() == '{\n  "a": "Relu.",\n  "b": "Chat mange."\n}\n'
    assert "Translated 1 texts" in capsys.readouterr().err
    assert not list(tmp_path.glob("*original*"))


@pytest.mark.parametrize(
    ("name", "text", "old"),
    [
        ("a.srt", SRT, "reviewed"),
        ("a.csv", "en,fr\nDog runs.,\n", "en,fr\nDog runs.,Relu.\n"),
        ("a.po", PO, "<<<<<<< a merge conflict"),
        ("a.xlf", XLIFF_1, XLIFF_2),
        ("a.json", '{"a": {"b": "Dog"}}', '{"a": "Relu."}'),
    ],
)
@pytest.mark.parametrize("has_links", [False, True])
def test_what_cannot_be_updated_is_kept(translated, tmp_path, capsys, name, text, old, has_links):
    (out := tmp_path / f"out-{name}").write_text(old)
    if has_links:
        (tmp_path / "link").hardlink_to(out)
    (first := tmp_path / out.name.replace(".", ".original.")).write_text("older")
    new = translated(name, text).read_text()
    assert "hien" in new and first.read_text() == "older"
    kept = tmp_path / out.name.replace(".", ".original-2.")
    assert kept.read_text() == old and kept.name in capsys.readouterr().err
    assert translated(name, text).read_text() == new
    assert len(list(tmp_path.glob("*original*"))) == 2


def test_plain_lines_replace_lines_but_keep_a_document(translated, tmp_path):
    for name in "fr.txt", "fr.po":
        (tmp_path / name).write_text("old")
        assert translated("a.txt", "Dog runs.", out=name).read_text() == "Chien court.\n"
    assert [each.name for each in tmp_path.glob("*original*")] == ["fr.original.po"]


def test_an_edit_that_is_saved_meanwhile_is_kept(tmp_path):
    (out := tmp_path / "fr.po").write_text("first")
    with Output(out, [], tmp_path / "run").opened() as file:
        file.write(b"new")
        out.write_text("edited")
    assert (tmp_path / "fr.original.po").read_text() == "edited"


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_a_compressed_name_gets_compressed_contents(translated, module):
    suffix = {gzip: "gz", bz2: "bz2", lzma: "xz"}[module]
    out = translated("a.txt", "Dog runs.", out=f"fr.txt.{suffix}")
    assert module.decompress(out.read_bytes()) == b"Chien court.\n"
    translated("a.json", '{"a": "Dog runs."}', out=f"fr.json.{suffix}")
    out = translated("a.json", '{"b": "Cat eats."}', out=f"fr.json.{suffix}")
    found = json.loads(module.decompress(out.read_bytes()))
    assert found == {"a": "Chien court.", "b": "Chat mange."}
    out = translated("a.csv", "id,en\n1,Dog runs.\n", out=f"fr.csv.{suffix}")
    assert module.decompress(out.read_bytes()) == b"id,en,fr\n1,Dog runs.,Chien court.\n"


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("a.yml", "en:\n  dog: Dog\n", "YAML"),
        ("a.YAML", "dog: Dog\n", "YAML"),
        ("a.properties", "dog=Dog\n", "a properties file"),
        ("a.md", "[Dog](a.png)\n", "Markdown"),
        ("a.json", '/* pets */\n{"a": "Dog"}', "JSON with comments"),
        ("a.html", "<p>Dog</p>", "HTML"),
        ("page", "\ufeff\n<!DOCTYPE html><p>Dog", "HTML"),
        ("strings.xml", "<resources/>", "XML"),
        ("a.ts", '<?xml version="1.0"?><TS/>', "XML"),
        ("a.strings", '"dog" = "Dog";', "a message file"),
        ("a.docx", "PK\x03\x04", "an office document"),
        ("a.txt", "PK\x03\x04\0", "a ZIP archive"),
    ],
)
def test_another_structured_file_is_refused_by_name(translated, capsys, name, text, kind):
    assert not translated(name, text, code=2).exists()
    said = capsys.readouterr().err
    assert f"{name} is {kind}" in said and "PO, XLIFF" in said and "--input text:" in said


@pytest.mark.parametrize("name", ["a.yml", "a.po", "a.csv", "a.json", "a.srt", "a.tmx"])
def test_any_file_can_be_taken_as_lines(french, tmp_path, capsys, name):
    (tmp_path / name).write_text("Dog runs.\n")
    assert main(["translate", str(french), "--input", f"text:{tmp_path / name}"]) == 0
    assert capsys.readouterr().out == "Chien court.\n"


@pytest.mark.parametrize("name", ["train.ml", "train.ts", "train.pl", "test.source"])
def test_a_languages_suffix_is_still_plain_lines(translated, name):
    assert translated(name, "Dog runs.\n").read_text() == "Chien court.\n"


TMX = """<tmx><body><tu><tuv lang="en"><seg>Dog <ph>%d</ph></seg></tuv></tu></body></tmx>"""


def test_a_file_is_not_written_under_another_formats_name(translated, capsys):
    for name, text, out in (
        ("a.tmx", TMX, "b.tmx"),
        ("a.csv", "en,fr\nDog,\n", "b.docx"),
        ("a.po", PO, "b.json"),
        ("a.srt", SRT, "b.vtt"),
    ):
        assert not translated(name, text, out=out, code=2).exists()
        assert "Give --output" in capsys.readouterr().err


def test_raw_does_not_change_how_a_file_is_read(translated, monkeypatch):
    seen = []

    def translate(self, lines, *_):
        seen.extend(lines)
        return [[Hypothesis("Oui", 0.0)] for _ in lines], []

    monkeypatch.setattr(Translator, "_translate", translate)
    translated("a.tmx", TMX, "--raw", out="a.txt")
    assert seen == ["Dog %d"]
    assert translated("a.csv", "en,fr\nDog,\n", "--raw").read_text() == "en,fr\nDog,Oui\n"
    assert translated("a.json", '{"a": "Dog"}', "--raw").read_text() == '{"a": "Oui"}'


@pytest.mark.parametrize(
    ("name", "text", "shown", "id_"),
    [
        ("a.txt", "Dog runs.\nCat eats.\n", "Chat mange.", None),
        ("a.srt", SRT, "- Chat mange.", None),
        (
            "a.po",
            'msgid "Dog"\nmsgstr ""\n\nmsgid "Cat eats."\nmsgstr ""\n',
            "Cat eats",
            "Cat eats.",
        ),
        ("a.json", '{"a": "Dog",\n"b\\u001b[2J": ["Cat eats."]}', "Chat mange.", "b\x1b[2J.0"),
        ("a.xlf", XLIFF_1.replace("Man runs.", "Cat eats."), "Chat mange.", "4"),
    ],
)
def test_a_review_names_the_place_in_the_output(
    translated, tmp_path, capsys, monkeypatch, name, text, shown, id_
):
    def translate(self, lines, direction, search, options, first, real=Translator._translate):
        found, _ = real(self, lines, direction, search, options, first)
        numbered = enumerate(lines, start=first)
        return found, [Review(n, "it is odd") for n, line in numbered if "Cat eats" in line]

    monkeypatch.setattr(Translator, "_translate", translate)
    review = tmp_path / "review.json"
    lines = translated(name, text, "--review", str(review)).read_text().splitlines()
    (item,) = json.loads(review.read_text())
    assert (item["reason"], item.get("id")) == ("it is odd", id_)
    # A cue's text may start on an earlier line than its sentence.
    assert shown in "".join(lines[item["line"] - 1 :][: 3 if name == "a.srt" else 1])
    said = capsys.readouterr().err
    assert f"Check line {item['line']}" in said and "\x1b" not in said


def test_a_review_file_destroys_nothing(translated, tmp_path, capsys):
    (review := tmp_path / "fr.json").write_text('{"a": "Relu."}')
    for _ in range(2):
        translated("a.txt", "Dog runs.", "--review", str(review))
    assert json.loads(review.read_text()) == []
    assert [each.read_text() for each in tmp_path.glob("*original*")] == ['{"a": "Relu."}']
    translated("a.txt", None, "--review", str(tmp_path / "out-a.txt"), code=2)
    assert "is also the output" in capsys.readouterr().err
    review.write_text("[\n]\n ")
    translated("a.po", "nonsense", "--review", str(review), code=2)
    assert review.read_text() == "[\n]\n " and not list(tmp_path.glob(".*"))


def test_a_review_file_has_every_line_while_few_are_held(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_reviews, "_MOST_LISTED", 2)
    with _reviews.reviewing(Output(tmp_path / "r.json", [], tmp_path / "run")) as reviews:
        reviews.add(Review(line, "it is odd") for line in (1, 1, 2, 3, 4))
    assert [each["line"] for each in json.loads((tmp_path / "r.json").read_text())] == [1, 2, 3, 4]
    assert "Check lines 1, 2 and 2 more: it is odd." in capsys.readouterr().err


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
        "a.json": json.dumps({"a": ["1"] * 100_000, "b": [1] * 300_000}).replace(" ", ""),
        "a.txt": "<b>1</b>" * 100_000 + ". ".join(words[:500]),
    }
    (path := tmp_path / name).write_text(texts[name])
    files = "--input", path, "--output", tmp_path / f"out-{name}", "--review", tmp_path / "r.json"
    command = "translate", french, *files, "--device", "cpu"
    for _ in range(1 if name == "a.txt" else 2):  # the second time, it is an update
        refusal = run_scrimp(*command, "--memory", "1MiB", code=3).err
        least = int(refusal.split("least ")[1].split("MiB")[0])
        assert run_scrimp(*command, "--memory", f"{least}MiB").peak_bytes <= least * MIB
        path.write_text(texts[name].replace("1", "2", 1))
