import csv
import gzip
import io
import json
import tracemalloc
from collections import deque
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import scrimp
from scrimp import InputError, TrainConfig
from scrimp.cli import main
from scrimp.settings._resolve import resolve
from scrimp.settings._text_files import TextFiles
from scrimp.text._reading import clean
from tests.support import as_toml, losses, toy_config

PAIRS = [
    ("Go.", "Va !"),
    ('"Stop, he said.', "« Arrête, dit-il."),
    ('Two men; one "café"', 'Deux hommes ; un "café"'),
    ("Fish & chips, 5 €", "Poisson <frites>, 5 €"),
    ("Yes, she sings.", "Oui, elle chante."),
]
CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #2877272 (CM)"


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def as_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def as_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_tmx(pairs, head="", languages=("en-US", "fr-FR"), source="en-US"):
    def unit(pair):
        sides = zip(languages, pair, strict=True)
        return "".join(f'<tuv xml:lang="{a}"><seg>{escape(b)}</seg></tuv>' for a, b in sides)

    body = "".join(f"<tu><note>no text</note>{unit(pair)}</tu>\n" for pair in pairs)
    return f'{head}<tmx version="1.4"><header srclang="{source}"/><body>\n{body}</body></tmx>'


def read(path, data, **settings):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    text = TextFiles(TrainConfig(train=[path], **settings)).train
    text.survey()
    return text.direction(), list(text)


NUMBERED = [(str(n), *pair) for n, pair in enumerate(PAIRS)]
BACKWARDS = [pair[::-1] for pair in PAIRS]
UNNAMED = {
    "literal.tsv": as_tsv(PAIRS),
    "quoted.tsv": as_csv(PAIRS, delimiter="\t"),
    "all-quoted.tsv": as_csv(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "tatoeba.txt": as_tsv((*pair, CREDIT) for pair in PAIRS),
    "comma.csv": as_csv(PAIRS),
    "semicolon.CSV": as_csv(PAIRS, delimiter=";"),
    "title.csv": as_csv([["My corpus", ""], [], *PAIRS, [], ["", ""]], delimiter=";"),
    "bare-title.csv": as_csv([["My corpus"], *PAIRS]),
    "roles.csv": as_csv([["Target", "Source text"], *BACKWARDS]),
    "numbered.csv": as_csv(NUMBERED),
    "flat.jsonl": as_jsonl({"id": n, "tgt": b, "src": a} for n, a, b in NUMBERED),
    "nonnumeric.tsv": as_csv([(int(n), *rest) for n, *rest in NUMBERED], delimiter="\t", quoting=2),
    "unnamed.csv": as_csv([["", "0", "1"], *NUMBERED]),
    "r.csv": as_csv([["source", "target"], *NUMBERED]),
    "lists.jsonl": as_jsonl(PAIRS),
}
NAMED = {
    "header.csv": as_csv([["en", "fr"], *PAIRS]),
    "dataframe.csv": as_csv([["", "English", "French"], *NUMBERED]),
    "titled.csv": as_csv([["Export", " 2024"], [], ["id", "text_en", "text_fr"], *NUMBERED]),
    "codes.tsv": as_tsv([["eng_Latn", "fra_Latn"], *PAIRS]),
    "regions.csv": as_csv([["Mine", "2024"], ["English (US)", "French (France)"], *PAIRS]),
    "origin.csv": as_csv([["source", "En", "Fr"], *(("news", *pair) for pair in PAIRS)]),
    "joined.tsv": as_tsv([["EN", "FR"], *PAIRS[:2], ["EN", "FR"], *PAIRS[2:]]),
    "excel.csv": ("sep=;\r\n" + as_csv([["en", "fr"], *PAIRS], delimiter=";")).encode("utf-8-sig"),
    "unicode.txt": as_csv([["en", "fr"], *PAIRS], delimiter="\t").encode("utf-16"),
    "breaks.csv": as_csv([["en", "fr"], *((a.replace(" ", "\n"), b) for a, b in PAIRS)]),
    "breaks.tsv": as_csv(
        [["en", "fr"], *((a.replace(" ", "\n"), b) for a, b in PAIRS)], delimiter="\t"
    ),
    "news.en-fr.tsv.gz": gzip.compress(as_tsv(PAIRS).encode(), mtime=0),
    "nested.jsonl": as_jsonl({"id": "a1", "translation": {"en": a, "fr": b}} for a, b in PAIRS),
    "plain.tmx": as_tmx(PAIRS, '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "turned.tmx": as_tmx(BACKWARDS, languages=("FR", "EN"), source="EN").encode("utf-16"),
    "legacy.tmx": as_tmx(PAIRS, '<?xml version="1.0" encoding="windows-1252"?>').encode("cp1252"),
    "marked.tmx": as_tmx(PAIRS).replace("Go.", "<hi>Go</hi>."),
}


@pytest.mark.parametrize("name", [*UNNAMED, *NAMED])
def test_tabular_files_as_people_save_them(tmp_path, name):
    direction = ("en", "fr") if name in NAMED else ("src", "tgt")
    assert read(tmp_path / name, (UNNAMED | NAMED)[name]) == (direction, PAIRS)


def test_a_missing_cell_is_a_blank_side_and_does_not_reverse_the_direction(tmp_path):
    records = [{"en": None, "fr": "Seul."}, *({"en": a, "fr": b} for a, b in PAIRS)]
    assert read(tmp_path / "a.jsonl", as_jsonl(records)) == (("en", "fr"), [("", "Seul."), *PAIRS])
    assert read(tmp_path / "a.tsv", as_tsv([*PAIRS, ["Alone."]]))[1] == [*PAIRS, ("Alone.", "")]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.tmx"])
def test_three_languages_need_columns_or_another_files_languages(tmp_path, name):
    rows, languages = [(f"Satz {a}", b, a) for a, b in PAIRS], ("de", "fr", "en")
    data = {
        "a.csv": as_csv([languages, *rows]),
        "a.jsonl": as_jsonl(dict(zip(languages, row, strict=True)) for row in rows),
        "a.tmx": as_tmx(rows, languages=languages, source="de"),
    }[name]
    with pytest.raises(InputError, match=r"(?s)3 \(en\): Go\..*--columns"):
        read(tmp_path / name, data)
    for told in ({"columns": "en,fr"}, {"columns": [3, 2]}, {"valid": ["v.en", "v.fr"]}):
        assert read(tmp_path / name, data, **told) == (("en", "fr"), PAIRS)
    assert list(TextFiles(TrainConfig(train=f"fr,en:{tmp_path / name}")).train) == BACKWARDS
    with pytest.raises(InputError, match="'es', which"):
        read(tmp_path / name, data, columns="en,es")


@pytest.mark.parametrize(
    "rows",
    [
        [("yes", "oui"), ("cat", "chat"), ("the", "le")],
        [("1 2 3", "3 2 1"), ("4 5", "5 4")],
        [("Alone.", ""), ("Also alone.", ""), *PAIRS],
        [*[("a b", "c d")] * 1500, ("a\tb", 'c\n"d"'), ("e", "f")],
    ],
    ids=["words", "digits", "gaps", "late-quotes"],
)
@pytest.mark.parametrize("delimiter", ",\t", ids=["csv", "tsv"])
def test_no_row_of_a_file_with_no_header_is_lost(tmp_path, rows, delimiter):
    path = tmp_path / ("a.csv" if delimiter == "," else "a.tsv")
    found = read(path, as_csv(rows, delimiter=delimiter))[1]
    assert found == [(clean(a), clean(b)) for a, b in rows]


@pytest.mark.parametrize("header", ["text,sentence,translation", "en,ceb,de", "a,b,c"])
def test_a_third_column_that_could_be_a_side_is_never_passed_over(tmp_path, header):
    with pytest.raises(InputError, match="--columns"):
        read(tmp_path / "a.csv", f"{header}\n" + as_csv((a, b, f"Satz {a}") for a, b in PAIRS))


def test_two_regions_of_one_language_are_two_columns(tmp_path):
    pairs = [("Sozinho.", ""), *PAIRS]
    data = as_tmx(pairs, languages=("pt-BR", "pt-PT"), source="pt-BR")
    assert read(tmp_path / "a.tmx", data) == (("pt-br", "pt-pt"), pairs)


@pytest.mark.parametrize("suffix", ["tsv", "csv", "json"])
def test_files_of_single_sentences_are_a_pair_whatever_their_suffix(tmp_path, suffix):
    paths, pairs = [tmp_path / f"{name}.{suffix}" for name in "ab"], PAIRS[3:]
    for path, side in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_text("\n".join(side))
    assert list(TextFiles(TrainConfig(train=paths)).train) == pairs


ENTITIES = '<!DOCTYPE tmx [<!ENTITY a "aaaa"><!ENTITY b SYSTEM "secret.txt">]>'
BROKEN = {
    "stray.tsv": (as_tsv([*PAIRS, ["a", "b", "c"]]), "line 6: .*3 cells"),
    "unquoted.csv": (as_csv(PAIRS) + "Yes, no,Oui\n", "line 6: .*3 cells"),
    "open.csv": (as_csv(PAIRS) + '"a,b\nc,d\n', "line 6: .*Close each quote"),
    "endless.csv": (as_csv(PAIRS) + '"a\n",' * 2**19, "line 6: .*longer than the limit"),
    "wide.tsv": (as_tsv(PAIRS) + "\t" * 20_000, "line 6: .*10,000 columns"),
    "latin.csv": (as_csv(PAIRS).encode("cp1252"), "line 2: .*--encoding"),
    "cut.jsonl": (as_jsonl(PAIRS) + '{"en": "a', "line 6: this is not JSON"),
    "array.jsonl": ('{"en": "a", "fr": "b"}\n[{"en": "a"}]', "line 2: .*each line"),
    "deep.jsonl": ("[" * 500_000, "line 1: .*nested"),
    "half.jsonl": ('{"en": "\\ud800", "fr": "b"}', "line 1: .*half a character"),
    "twice.jsonl": ('{"en": "a", "en": "b", "fr": "c"}', "line 1: .*twice"),
    "entities.tmx": (as_tmx(PAIRS, ENTITIES).replace("Go", "&a;&b;"), "line 1: .*no entity"),
    "dtd.tmx": (NAMED["plain.tmx"].replace("Yes", "&b;"), "line 6: the entity &b;"),
    "cut.tmx": (as_tmx(PAIRS)[:-30], "line 6: this is not XML"),
    "deep.tmx": ("<tmx>" * 100_000, "line 1: .*nested"),
    "long.tmx": ("<tmx><!--" + "a" * 2**22, "line 1: no unit ends"),
    "page.tmx": ("<html/>", "line 1: this XML is not TMX"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_an_error_or_a_limit_names_its_line_and_uses_little_memory(tmp_path, name):
    data, message = BROKEN[name]
    (tmp_path / "secret.txt").write_text("secret")
    (tmp_path / "tmx14.dtd").write_text('<!ENTITY b "secret">')
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"{name}, {message}"):
            read(tmp_path / name, data)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.tmx"])
def test_memory_is_flat_in_the_number_of_rows(tmp_path, name):
    def peak(count):
        pairs = [(f"Sentence {n} " * 20, f"Phrase {n} " * 20) for n in range(count)]
        writer = {"a.csv": as_csv, "a.jsonl": as_jsonl, "a.tmx": as_tmx}[name]
        (tmp_path / name).write_text(writer(pairs))
        tracemalloc.start()
        text = TextFiles(TrainConfig(train=tmp_path / name)).train
        assert text.survey()[0].lines == count
        deque(text, maxlen=0)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(100)  # the first survey in a process allocates 1 MB that stays
    assert peak(4400) < peak(1100) + 2**19


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


SENTENCE = st.text('ab é,;|"\t\n<&', max_size=8).map(lambda text: f"It {text}.")


@given(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5), st.integers(0, 3))
def test_what_a_standard_writer_wrote_is_read_back(scratch, pairs, form):
    name, data = [
        ("a.csv", as_csv([("en", "fr"), *pairs])),
        ("b.csv", as_csv([("en", "fr"), *pairs], delimiter=";")),
        ("a.jsonl", as_jsonl({"en": a, "fr": b} for a, b in pairs)),
        ("a.tmx", as_tmx(pairs)),
    ][form]
    assert read(scratch / name, data) == (("en", "fr"), [(clean(a), clean(b)) for a, b in pairs])


DAMAGE = st.sampled_from([*b'"\t\n\r,;\\<>&{}[]:\0\xff\xc3']).map(lambda byte: bytes([byte]))


def test_a_damaged_tabular_file_gives_pairs_or_an_input_error(scratch):
    accepted = []

    @settings(max_examples=400)
    @given(
        st.sampled_from(sorted(UNNAMED | NAMED)),
        st.lists(
            st.tuples(st.integers(0, 999), st.integers(0, 30), DAMAGE | st.binary(max_size=3))
        ),
    )
    def check(name, edits):
        data = (UNNAMED | NAMED)[name]
        data = bytearray(data if isinstance(data, bytes) else data.encode())
        for place, length, insert in edits:
            place %= len(data) + 1
            data[place : place + length] = insert
        try:
            _, pairs = read(scratch / name, bytes(data))
        except InputError as error:
            assert name in str(error)
        else:
            assert all("\n" not in side and "\0" not in side for pair in pairs for side in pair)
            accepted.extend([name] * bool(edits and pairs))

    check()
    assert len(accepted) >= 20


def test_every_command_reads_a_tabular_file_as_it_does_two_files(tmp_path, capsys):
    config = toy_config(tmp_path, steps=5)
    scrimp.train(config)
    train, valid = (
        list(zip(*(path.read_text().splitlines() for path in paths), strict=True))
        for paths in (config.train, config.valid)
    )
    tables = tmp_path / "train.csv", tmp_path / "valid.tmx"
    tables[0].write_text(as_csv([("fr", "notes", "en"), *((b, "a b", a) for a, b in train)]))
    tables[1].write_text(as_tmx([p[::-1] for p in valid], languages=("fr", "en"), source="fr"))
    (tmp_path / "c.toml").write_text(as_toml(config))

    def call(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr()

    run, given = tmp_path / "tables", ["--train", tables[0], "--valid", tables[1]]
    told = call(
        "train", "--config", tmp_path / "c.toml", *given, "--columns", "en", "fr", "--out", run
    )
    assert f"train.csv, line 121: {train[-1][0]}\n    → {train[-1][1]}" in told.err
    for kind in ("update", "validation"):
        assert losses(run, kind) == losses(config.out, kind)
    call("train", "--config", run / "config.toml", "--steps", 6)
    tables[0].unlink()
    assert (
        call("score", run, "--test", tables[1]).out
        == call("score", run, "--test", *config.valid).out
    )
    outputs = [call("translate", run, "--input", path).out for path in (tables[1], config.valid[0])]
    assert outputs[0] == outputs[1]


def test_text_with_no_pairs_can_be_a_column(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(NAMED["nested.jsonl"])
    objectives = resolve(TrainConfig(mono=[f"fr:{path}", f"en:{path}"])).objectives
    assert list(objectives.text(("fr",))) == [pair[1:] for pair in PAIRS]


def test_a_tabular_file_read_as_whole_lines_gives_one_warning(tmp_path, caplog):
    rows = "".join(f"{n},word {n} and more\n" for n in range(40))
    (path := tmp_path / "a.csv").write_text(f"id,text\n{rows}")
    scrimp.train(toy_config(tmp_path, mono=[f"fr:{path}"], steps=1))
    assert caplog.text.count("is read as whole lines") == 1
