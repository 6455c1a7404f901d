"""A table comes back with only its translations added, each beside its own source."""

import csv
import io
import json
import re

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font

from scrimp import InputError
from scrimp.cli import main
from scrimp.text._sources import UNNAMED, Reading
from scrimp.text.documents.formats._tables import Table
from tests.support import MIB, run_scrimp
from tests.workbooks import (
    SHEET,
    book_of,
    edited,
    members_of,
    merged,
    saved,
    text_cell,
    trimmed,
    values_of,
    vast,
    with_rows,
    workbook,
    zipped,
)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    def table(name, data, out=None, direction=("en", "fr"), **reading):
        path = tmp_path_factory.mktemp("table") / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return Table(path, Reading(**reading), direction, path.with_name(out or name))

    return table


def shouted(table):
    """The file, with capitals standing in for a translation."""
    return table.written([message.text.upper() for message in table.messages])


def lines_of(table):
    return [message.line for message in table.messages]


def csv_rows(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


# In each file, what is between « and » is what translating adds.
TEXTS = {
    "stray_cr.csv": 'id,en«,fr»\n1,"Go\rnow."«,GO NOW.»\n2,Sit\rdown.«,SIT DOWN.»\n3,Eat.«,EAT.»\n',
    "double_cr.csv": "id,en«,fr»\r\r\n1,Go.«,GO.»\r\r\n2,Sit.«,SIT.»\r\r\n",
    "cr.csv": 'id,en«,fr»\r1,"Go.\rNow."«,"GO.\nNOW."»\r2,Sit.«,SIT.»\r',
    "mixed.csv": '\ufeff"id", "en"«,fr»\r\n"1", "Go, ""Al""."«,"GO, ""AL""."»\n\n'
    "2,«,»\n3,Sit.«,SIT.»",
    "excel.csv": "sep=;\r\nTitle\r\n\r\nen;fr;id\r\nGo.;«GO.»;1\r\nSit.;Assis.;2\r\n",
    "trailing.csv": "id,en,«fr»,,\n1,Go.,«GO.»,,\n",
    "r.csv": '"en","note"«,fr»\n"1","Go on now.","x"«,GO ON NOW.»\n',
    "joined.tsv": "id\ten«\tfr»\n1\tGo.«\tGO.»\n\ufeffid\ten«\tfr»\n2\tSit.«\tSIT.»\n",
    "trimmed.tsv": 'id\ten\tfr\n1\t5" wide«\t5" WIDE»\n2\t"Sit.«\t"SIT.»\n',
    "roles.csv": "source,target\nGo.,«GO.»\nSit.,Assis.\n",
    "other_language.csv": "en,target_de«,fr»\nGo.,«,GO.»\n",
    "numbers.jsonl": '{"n":1.10,"e":1e400,"u":"\\u00e9\\/","en":"Go."«,"fr":"GO."»}\n',
    "cr.jsonl": '{"en": "Go."«, "fr": "GO."»}\r\r{"en": "Sit."«, "fr": "SIT."»}\r',
    "kept.jsonl": '{"en":"Go.","fr":0}\n{"en":"Sit.","fr":"Assis."}\n{"en":"Eat."«,"fr":"EAT."»}',
    "nested.jsonl": '{"en":"Go.","t":{"fr":"Va."}}\n{"en":"Sit.","t":{«"fr": "SIT."»}}\n'
    '{"en":"Eat."«,"t":{"fr": "EAT."}»}\n',
    "dots.jsonl": '{"a.en":"Go.","a.fr":"Va."}\n{"a.en":"Sit."«,"a.fr":"SIT."»}\n',
    "indented.json": '[\r\n\t{\r\n\t\t"en" : "Go."«,\r\n\t\t"fr" : "GO."»\r\n\t}\r\n]',
}


@pytest.mark.parametrize("name", TEXTS)
def test_only_the_translations_are_added(opened, name):
    table = opened(name, re.sub("(?s)«.*?»", "", TEXTS[name]))
    assert shouted(table).decode() == re.sub("[«»]", "", TEXTS[name])


@pytest.mark.parametrize(
    ("name", "text", "columns", "expected"),
    [
        ("a.jsonl", '["Go.", 1]\n', ("1",), '["Go.", 1, "GO."]\n'),
        ("a.jsonl", '["Go.", null, 1]\n', ("1", "2"), '["Go.", "GO.", 1]\n'),
        ("a.csv", "Go on.,1\n", ("1", "4"), "Go on.,1,,GO ON.\n"),
        ("a.csv", "a,b\nGo,on.\n", ("a+b", "c"), "a,b,c\nGo,on.,GO ON.\n"),
        ("a.csv", "id,en\n1,Go.\n", ("en", "en-GB"), "id,en,en-GB\n1,Go.,GO.\n"),
        ("a.jsonl", '{"fr":"Va."}', ("fr",), '{"fr":"Va.","translation":"VA."}'),
    ],
)
def test_columns_can_be_named(opened, name, text, columns, expected):
    assert shouted(opened(name, text, columns=columns)).decode() == expected


def test_null_is_a_blank_even_where_an_object_belongs(opened):
    text = '{"en":"Go.","t":{"fr":NaN}}\n{"en":"Sit.","t":null}\n{"en":"Eat.","t":{"fr":" "}}\n'
    rows = map(json.loads, shouted(opened("a.jsonl", text)).splitlines())
    assert [row["t"] for row in rows] == [{"fr": "GO."}, {"fr": "SIT."}, {"fr": "EAT."}]
    text = '{"source":"Go.","target":null}'
    assert shouted(opened("a.jsonl", text)) == b'{"source":"Go.","target":"GO."}'


@pytest.mark.parametrize("value", ['["x"]', "[]", '{"a":"x"}', "true"])
def test_a_target_that_is_no_text_is_refused_before_translating(opened, value):
    with pytest.raises(InputError, match=r"line 2: .*'fr' has no place.*--columns 'en,new'"):
        opened("a.jsonl", f'{{"en":"Go.","fr":null}}\n{{"en":"Sit.","fr":{value}}}\n')


@pytest.mark.parametrize(
    ("name", "text", "columns", "message"),
    [
        ("a.jsonl", '{"en":"Go.","t":{"fr":""}}\n{"en":"Sit.","t":"x"}', (), "line 2: .*'t' has"),
        ("a.jsonl", '["Go.", 1]\n["Sit."]', ("1",), "line 2: .*this row has no place"),
        ("a.jsonl", '{"en":"Go."}\n' * 1000 + '{"en":', (), "line 1001: this is not JSON"),
        ("a.csv", "id,en\n" + "1,Go.\n" * 1000 + "2,Yes, no\n", (), "line 1002: .*3 cells"),
        ("a.csv", "id,en\n1,Go.\n", ("en", "2"), "one column of .* twice"),
        ("a.csv", "id,en\n1,Go.\n", ("en", "0"), "numbers from 1"),
        ("a.csv", "id,en\n" + "1,Go.\n" * 1000, ("en", "10000"), "many times its size"),
    ],
    ids=range(7),
)
def test_what_cannot_be_written_is_refused_before_translating(opened, name, text, columns, message):
    with pytest.raises(InputError, match=message):
        opened(name, text, columns=columns)


def test_a_column_of_answers_is_not_taken_for_translations(opened):
    full = "Question,Answer\nWho runs?,A dog.\n"
    partly = f"{full}Who sits?,\n"
    for text, direction in (full, UNNAMED), (partly, ("en", "fr")):
        with pytest.raises(InputError, match=r"'Answer' .* --columns 'Question,Answer'"):
            opened("a.csv", text, direction=direction)
    assert lines_of(opened("a.csv", partly, direction=UNNAMED)) == [3]
    assert lines_of(opened("a.csv", partly, columns=("Question", "Answer"))) == [3]
    assert lines_of(opened("a.csv", partly, columns=("Question", "fr"))) == [2, 3]


def test_a_text_that_no_cell_holds_is_refused_and_never_cut(opened):
    with pytest.raises(InputError, match="line 3: a cell has over 32,767"):
        opened("a.csv", f"note,en\nx,Go.\n{'😀' * 16_384},Sit.\n", "b.xlsx")
    for name, data in ("a.csv", "id,en\n1,Go.\n"), ("a.xlsx", workbook([["id", "en"], [1, "Go."]])):
        table = opened(name, data, "b.xlsx")
        assert values_of(table.written(["a" * 32_767]))[0][1][2] == "a" * 32_767
        with pytest.raises(InputError, match="line 2: the translation has over 32,767"):
            table.written(["a" * 32_768])


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-Go on.", "@SUM(A1)", " =1"])
def test_text_never_becomes_a_formula(opened, text):
    book = workbook([["note", "en", "n"], [text, "Go.", -5]])
    assert csv_rows(opened("a.xlsx", book, "b.csv").written([text]))[1] == [
        f"'{text}",
        "Go.",
        "-5",
        f"'{text}",
    ]
    for out, delimiter in ("b.csv", ","), ("b.tsv", "\t"):
        written = opened("a.csv", "note,en\n=A1,Go.\n", out).written([text])
        assert csv_rows(written, delimiter)[1] == ["=A1", "Go.", f"'{text}"]
    sheet = openpyxl.load_workbook(io.BytesIO(opened("a.xlsx", book).written([text]))).active
    assert (sheet["D2"].value, sheet["D2"].data_type) == (text, "s")


def test_a_tsv_with_no_quoting_keeps_a_translation_in_its_cell(opened):
    written = opened("a.tsv", "en\tfr\nGo.\t\nSit.\t\n").written(["a\tb\r\nc", '"=1"'])
    assert written == b'en\tfr\nGo.\ta b c\nSit.\t\'"=1"\n'


HEADER = f"<row>{text_cell('en')}{text_cell('fr')}{text_cell('n')}</row>"
SAVED = '<c t="str"><f>"Go"&amp;"."</f><v>Go.</v></c><c/><c><f>1+1</f><v>2</v></c>'


def test_a_formula_gives_its_value_and_one_without_is_refused(opened):
    data = with_rows(f"{HEADER}<row>{SAVED}</row>")
    assert shouted(opened("a.xlsx", data, "b.csv")) == b"en,fr,n\nGo.,GO.,2\n"
    with pytest.raises(InputError, match="line 2: the formula in C2 has no saved value"):
        opened("a.xlsx", edited(data, "<v>2</v>", "<v/>"), "b.csv")
    with pytest.raises(InputError, match="sheet 'S1', line 2: the formula in A2 has no saved"):
        opened("a.xlsx", with_rows(f"{HEADER}<row><c><f>C1</f></c></row>"))


def test_formulas_keep_their_values_and_are_worked_out_again_on_opening(opened):
    main_part = "xl/workbook.xml"
    data = edited(with_rows(f"{HEADER}<row>{SAVED}</row>"), ' fullCalcOnLoad="1"', "", main_part)
    written = shouted(opened("a.xlsx", data))
    assert values_of(written)[0][1] == ["Go.", "GO.", 2]
    assert b"<f>1+1</f>" in members_of(written)[SHEET]
    assert b'<calcPr fullCalcOnLoad="1" ' in members_of(written)[main_part]


def test_every_other_part_of_a_workbook_is_copied(opened):
    book = book_of([["id", "en"], [3, "Go."]], [["Totals"]])
    chart = BarChart()
    chart.add_data(Reference(book["S1"], min_col=1, min_row=2))
    book["S1"].add_chart(chart, "F2")
    book.create_chartsheet("Chart", 0).add_chart(BarChart())
    before = members_of(saved(book)) | {"custom/unknown.bin": b"\0\1"}
    after = members_of(shouted(opened("a.xlsx", zipped(before))))
    assert list(after) == list(before)
    assert [name for name in before if before[name] != after[name]] == [SHEET]
    assert b"<drawing " in after[SHEET] and b'<dimension ref="A1:C2"/>' in after[SHEET]


def test_every_sheet_with_the_column_is_translated(opened, caplog):
    notes = [["Notes"], ["Ask the team."]]
    data = workbook(notes, [["id", "en"], [1, "Go."]], [["fr", "English"], [None, "Sit."]])
    assert values_of(shouted(opened("a.xlsx", data))) == [
        notes,
        [["id", "en", "fr"], [1, "Go.", "GO."]],
        [["fr", "English"], ["SIT.", "Sit."]],
    ]
    assert "is not in sheet 'S1'" in caplog.text
    table = opened("a.xlsx", data)
    assert (lines_of(table), table.sheet_of(0), table.sheet_of(1)) == ([2, 2], "S2", "S3")
    with pytest.raises(InputError, match="sheets 'S2', 'S3', but CSV and TSV hold one"):
        opened("a.xlsx", data, "b.csv")


def test_numbered_columns_are_followed_by_name_into_other_sheets(opened):
    data = workbook([["en", "fr", "note"], ["Go."]], [["en", "note", "fr"], ["Sit."]])
    written = shouted(opened("a.xlsx", data, columns=("1", "2")))
    assert [sheet[1] for sheet in values_of(written)] == [["Go.", "GO."], ["Sit.", None, "SIT."]]


def test_a_new_column_lands_beside_the_data_and_cells_keep_their_styles(opened):
    book = book_of([["id", "en"], [1, "Go."], [2, "Sit."], [3, "Eat."]])
    sheet = book.active
    sheet["GR1"].font = sheet["C2"].font = Font(bold=True)
    sheet["Z3"] = "A remark"
    sheet.column_dimensions["C"].font = Font(size=20)
    sheet.row_dimensions[4].font = Font(size=30)
    sheet = openpyxl.load_workbook(io.BytesIO(shouted(opened("a.xlsx", saved(book))))).active
    assert [cell.value for cell in sheet["C"]] == ["fr", "GO.", "SIT.", "EAT."]
    assert (sheet["C2"].font.bold, sheet["C3"].font.size, sheet["C4"].font.size) == (True, 20, 30)


def test_a_row_with_no_cell_to_fill_is_named_before_translating(opened, caplog):
    rows = [text_cell("Go."), text_cell("Part two"), text_cell("Sit."), text_cell("Eat.")]
    rows[2] += '<c t="str"><f>""</f><v></v></c>'
    data = with_rows(HEADER + "".join(f"<row>{row}</row>" for row in rows))
    table = opened("a.xlsx", merged(data, "A3:B3"))
    assert "sheet 'S1', row 3: the cell for the translation is merged" in caplog.text
    assert "sheet 'S1', row 4: the cell for the translation has a formula" in caplog.text
    expected = [["Go.", "GO."], ["Part two"], ["Sit."], ["Eat.", "EAT."]]
    assert values_of(shouted(table))[0][1:] == expected


def test_a_new_column_is_not_put_under_a_merged_heading(opened):
    data = merged(workbook([["id", "en"], [1, "Go."]]), "B1:C1")
    assert values_of(shouted(opened("a.xlsx", data)))[0][1] == [1, "Go.", None, "GO."]


def test_escapes_are_undone_for_the_model_and_written_again(opened):
    row = text_cell("One._x000D_\nTwo_x005F_x0041_.")
    table = opened("a.xlsx", with_rows(f"{HEADER}<row>{row}</row>"))
    assert table.messages[0].text == "One.\r\nTwo_x0041_."
    written = table.written(["Un.\r\n_x0041_ _x0041\r"])
    assert b">Un._x000D_\n_x005F_x0041_ _x005F_x0041_x000D_<" in members_of(written)[SHEET]


def test_a_sheet_may_give_its_namespace_a_prefix(opened):
    members = members_of(workbook([["id", "en"], [1, "Go."]]))
    prefixed = re.sub(rb"<(/?)(?=\w)", rb"<\1x:", members[SHEET])
    members[SHEET] = prefixed.replace(b"xmlns=", b"xmlns:x=")
    assert values_of(shouted(opened("a.xlsx", zipped(members))))[0][1] == [1, "Go.", "GO."]
    members[SHEET] = members[SHEET].decode().encode("utf-16")
    with pytest.raises(InputError, match="stored as UTF-16"):
        opened("a.xlsx", zipped(members))


def test_a_shared_string_cannot_outgrow_the_budget(opened):
    rows = HEADER + '<row><c t="s"><v>0</v></c></row>' * 200
    with pytest.raises(InputError, match="many times its size"):
        opened("a.xlsx", with_rows(rows, [f"<t>{'Go. ' * 8000}</t>"]))


TEXT = st.text("ab é😀,;|'\"\t\n<&\\=", max_size=6).map(lambda text: f"It {text}.")
ROWS = st.lists(
    st.tuples(TEXT, st.just("") | TEXT, st.just("") | TEXT).map(list), min_size=1, max_size=4
)
DELIMITERS = {"a.csv": ",", "b.csv": ";", "a.tsv": "\t"}


def grid_of(rows, has_target):
    """A grid with these rows of a note, a source and a target, and the same once translated."""
    before = [["note", "en", "fr"], ["", "It runs.", ""], *rows]
    if not has_target:
        before = [row[:2] for row in before]
    after = [[note, text, "".join(rest) or text.upper()] for note, text, *rest in before[1:]]
    return before, [["note", "en", "fr"], *after]


def is_inside(small, large):
    """Whether `large` is `small` with things put in."""
    rest = iter(large)
    return all(each in rest for each in small)


@given(
    rows=ROWS,
    has_target=st.booleans(),
    name=st.sampled_from(sorted(DELIMITERS)),
    ending=st.sampled_from(["\n", "\r\n", "\r\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_delimited_file_gains_only_its_translations(
    opened, rows, has_target, name, ending, quoting
):
    before, after = grid_of(rows, has_target)
    if name == "a.tsv":  # only quotes that are doubled show that a TSV quotes its cells
        before[1][0] = after[1][0] = 'A "note"'
    text = io.StringIO()
    options = {"delimiter": DELIMITERS[name], "lineterminator": ending, "quoting": quoting}
    csv.writer(text, **options).writerows(before)
    table = opened(name, text.getvalue())
    written = shouted(table)
    assert [row for row in csv_rows(written, DELIMITERS[name]) if row] == after
    assert is_inside(text.getvalue().replace('""', ""), written.decode())
    assert all(after[each.line - 1][2] == each.text.upper() for each in table.messages)


@settings(max_examples=25)
@given(sheets=st.lists(st.tuples(ROWS, st.booleans()), min_size=1, max_size=2))
def test_any_workbook_gains_only_its_translations(opened, sheets):
    before, after = zip(*(grid_of(*sheet) for sheet in sheets), strict=True)
    data = workbook(*([[cell or None for cell in row] for row in rows] for rows in before))
    written = shouted(opened("a.xlsx", data))
    assert values_of(written) == [[trimmed(x or None for x in row) for row in s] for s in after]
    for name, old in members_of(data).items():
        new = members_of(written)[name]
        assert new == old or is_inside(old.partition(b"<sheetViews")[2], new)


@settings(max_examples=40)
@given(
    rows=ROWS,
    has_target=st.booleans(),
    name=st.sampled_from(["a.csv", "a.xlsx"]),
    out=st.sampled_from(["b.tsv", "b.csv", "b.xlsx"]),
)
def test_any_grid_keeps_its_cells_in_another_format(opened, rows, has_target, name, out):
    before, after = grid_of(rows, has_target)
    text = io.StringIO()
    csv.writer(text).writerows(before)
    written = shouted(opened(name, text.getvalue() if name == "a.csv" else workbook(before), out))
    if out == "b.xlsx":
        found = [[cell or "" for cell in row] for row in values_of(written)[0]]
    else:
        found = csv_rows(written, "\t" if out == "b.tsv" else ",")
    assert list(map(trimmed, found)) == list(map(trimmed, after))


OTHER = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
RECORD = st.fixed_dictionaries(
    {"en": TEXT}, optional={"fr": st.none() | st.just("") | TEXT, "meta": OTHER}
).flatmap(lambda record: st.permutations(list(record.items())).map(dict))


@given(
    records=st.lists(RECORD, min_size=1, max_size=4),
    names=st.sampled_from([("a.jsonl", "b.jsonl"), ("a.json", "b.json"), ("a.json", "b.jsonl")]),
    indent=st.sampled_from([None, 0, 2]),
    escapes=st.booleans(),
)
def test_any_json_table_gains_only_its_translations(opened, records, names, indent, escapes):
    name, out = names
    if name == "a.json":
        text = json.dumps(records, indent=indent, ensure_ascii=escapes)
    else:
        text = "".join(json.dumps(each, ensure_ascii=escapes) + "\r\n" for each in records)
    table = opened(name, text, out)
    written = shouted(table).decode()
    lines = written.splitlines()
    found = json.loads(written) if out == "b.json" else list(map(json.loads, lines))
    expected = [each | {"fr": each.get("fr") or each["en"].upper()} for each in records]
    assert json.dumps(found) == json.dumps(expected)
    for message in table.messages:
        assert json.dumps(message.text.upper(), ensure_ascii=False) in lines[message.line - 1]
    if names != ("a.json", "b.jsonl"):
        assert is_inside(text.replace('"fr": null', ""), written)


def test_the_command_translates_each_sheet(french, tmp_path):
    rows = [["id", "en"], [1, "Dog runs."]], [["id", "en"], [2, "Cat eats."]]
    (tmp_path / "a.xlsx").write_bytes(workbook(*rows))
    files = "--input", tmp_path / "a.xlsx", "--output", tmp_path / "b.xlsx"
    assert main(list(map(str, ["translate", french, *files, "--device", "cpu"]))) == 0
    sheets = values_of((tmp_path / "b.xlsx").read_bytes())
    assert [sheet[1][2] for sheet in sheets] == ["Chien court.", "Chat mange."]


def is_under_its_minimum(*command):
    refusal = run_scrimp(*command, "--device", "cpu", "--memory", "1MiB", code=3).err
    least = int(re.search(r"least\s+(\d+)", refusal)[1])
    done = run_scrimp(*command, "--device", "cpu", "--memory", f"{least}MiB")
    return done.peak_bytes <= least * MIB


LARGE = {
    "vast.xlsx": lambda: vast([["en", "fr"], ["Dog runs."]]),
    "rows.xlsx": lambda: with_rows(HEADER + "<row><c><v>1</v></c></row>" * 60_000),
    "rows.csv": lambda: b"id,en\n" + b"1,1\n" * 100_000,
    "rows.jsonl": lambda: b'{"en":"1"}\n' * 100_000,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "out"),
    [*((name, name) for name in LARGE), ("vast.xlsx", "b.csv.xz"), ("rows.csv", "b.xlsx")],
)
def test_a_table_is_translated_at_the_minimum_that_is_stated(french, tmp_path, name, out):
    (tmp_path / name).write_bytes(LARGE[name]())
    files = "--input", tmp_path / name, "--output", tmp_path / f"out-{out}"
    assert is_under_its_minimum("translate", french, *files)


@pytest.mark.slow
def test_a_vast_workbook_trains_at_the_minimum_that_is_stated(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(vast([["en", "fr"], *[["Dog runs.", "Chien court."]] * 20]))
    files = "--train", tmp_path / "a.xlsx", "--out", tmp_path / "run"
    assert is_under_its_minimum("train", *files, "--preset", "tiny", "--steps", "2")
