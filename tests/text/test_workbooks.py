"""Workbooks as training text."""

import datetime
import tracemalloc

import pytest
from openpyxl.utils.datetime import MAC_EPOCH

from scrimp import InputError
from scrimp.text._parallel import ParallelText
from scrimp.text._rules import RULES_BY_VERSION
from scrimp.text._sources import Reading, input_blocks
from tests.support import MIB
from tests.workbooks import (
    book_of,
    edited,
    merged,
    saved,
    text_cell,
    vast,
    with_rows,
    workbook,
)

DOG = ("A dog runs.", "Un chien court.")
CAT = ("A cat eats.", "Un chat mange.")
HEADER = f"<row>{text_cell('en')}{text_cell('fr')}</row>"


@pytest.fixture
def corpus(tmp_path):
    def of(data, **reading):
        (tmp_path / "a.xlsx").write_bytes(data)
        return ParallelText.named([tmp_path / "a.xlsx"], "--train", Reading(**reading))

    return of


def test_every_sheet_with_the_columns_is_read_and_an_earlier_run_keeps_to_the_first(corpus):
    data = workbook(
        [["en", "fr"], DOG],
        [["Made by", "The team in Lyon"], ["Licence", "Free to use"]],
        [],
        [["More"], [], ["French", "id", "English"], [CAT[1], 7, CAT[0]]],
    )
    assert list(corpus(data)) == [DOG, CAT]
    described = corpus(data).files[0].tabular.layout().described
    assert described.endswith("in sheets 'S1', 'S4', and not in sheet 'S2'")
    assert list(corpus(data, rules=RULES_BY_VERSION[2])) == [DOG]


def test_a_cover_sheet_is_passed_over_for_one_that_names_the_columns(corpus):
    data = workbook([["Read me first", "It is long"]], [["a", "b", "c"], ["A dog", "runs.", "x"]])
    assert list(corpus(data, columns=("a+b", "c"))) == [("A dog runs.", "x")]


def test_sheets_with_no_header_go_together_if_they_are_as_wide(corpus):
    assert list(corpus(workbook([DOG], [["Some notes."]], [CAT]))) == [DOG, CAT]


def test_escapes_are_undone_but_not_for_an_earlier_run(corpus):
    strings = "<t>One_x000D_\ntwo _xD83D__xDE00_</t>", "<t>a_x005F_x000D_b</t>"
    data = with_rows(f'{HEADER}<row><c t="s"><v>0</v></c><c t="s"><v>1</v></c></row>', strings)
    assert list(corpus(data)) == [("One two 😀", "a_x000D_b")]
    assert list(corpus(data, rules=RULES_BY_VERSION[2])) == [
        ("One_x000D_ two _xD83D__xDE00_", "a_x000D_b")
    ]


@pytest.mark.parametrize("from_1904", [False, True])
def test_values_are_read_as_openpyxl_reads_them(corpus, from_1904):
    when = datetime.datetime(2020, 2, 29, 13, 5)
    values = [-7, 1.5, 1e20, True, when, when.date(), when.time(), datetime.timedelta(hours=30)]
    book = book_of([["en", "fr"], *(["A value.", value] for value in values)])
    if from_1904:
        book.epoch = MAC_EPOCH
    found = list(corpus(saved(book)))
    assert found == list(corpus(saved(book), rules=RULES_BY_VERSION[2]))
    assert found[4][1] == "2020-02-29 13:05:00"


def test_formatted_text_a_formula_and_a_hidden_value_are_read_as_they_are_shown(corpus):
    runs = '<r><t xml:space="preserve">A </t></r><r><rPr><b/></rPr><t>dog</t></r>'
    guide = '<rPh sb="0" eb="1"><t>inu</t></rPh>'
    first = '<row><c t="s"><v>0</v></c><c t="str"><f>"Chien"</f><v>Chien</v></c></row>'
    second = f"<row>{text_cell('Part two')}{text_cell('Hidden')}</row>"
    data = merged(with_rows(HEADER + first + second, [runs + guide]), "A3:B3")
    assert list(corpus(data)) == [("A dog", "Chien"), ("Part two", "")]


def test_one_column_has_a_line_for_each_row(tmp_path):
    path = tmp_path / "a.xlsx"
    path.write_bytes(workbook([["id", "en"], [1, "One."], [], [3, "Two."]], [["en"], ["Three."]]))
    assert list(input_blocks(path, "en", Reading())) == [["One.", "", "Two.", "Three."]]


def test_empty_cells_cost_nothing(corpus):
    data = vast([["en", "fr"], DOG])
    tracemalloc.start()
    try:
        assert list(corpus(data)) == [DOG]
        assert tracemalloc.get_traced_memory()[1] < 2 * MIB
    finally:
        tracemalloc.stop()


DAMAGED = {
    "row 1 is out of place": lambda: with_rows(HEADER + '<row r="1"/>'),
    "cell A1 is out of place": lambda: with_rows('<row><c r="B1"/><c r="A1"/></row>'),
    "IndexError": lambda: with_rows('<row><c t="s"><v>9</v></c></row>'),
    "mismatched tag": lambda: with_rows("<row>"),
    "nested over 64": lambda: with_rows("<a>" * 100),
    "over 131,072 elements": lambda: with_rows(f"<row>{'<c/>' * 140_000}</row>"),
    "a text has over": lambda: with_rows(f"<row>{text_cell('a' * 5 * MIB)}</row>"),
    "sheet 'S1', line 2: this row is longer": lambda: with_rows(
        HEADER + "<row>" + '<c t="s"><v>0</v></c>' * 40 + "</row>", [f"<t>{'a' * 30_000}</t>"]
    ),
    "no entity": lambda: edited(with_rows(HEADER), "<worksheet", "<!DOCTYPE a []><worksheet"),
    "has no rows": lambda: workbook([]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_and_limits_are_refused(corpus, message):
    with pytest.raises(InputError, match=rf"a\.xlsx.*{message}"):
        list(corpus(DAMAGED[message]()))
