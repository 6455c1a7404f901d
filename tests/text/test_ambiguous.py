"""Files that could be misread get the right reading, or a question."""

import json
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import scrimp
from scrimp import InputError
from scrimp.cli import main
from scrimp.text import _encoding
from scrimp.text._parallel import ParallelText
from scrimp.text._rules import RULES_BY_VERSION
from scrimp.text._sources import Reading
from tests.support import MIB, toy_config

PAIRS = [
    ("A dog runs in the park.", "Un chien court au parc."),
    ("Two men are eating.", "Deux hommes mangent."),
]
PAIRS += [("She reads a long book.", "Elle lit un long livre.")]


def read(path, text=None, **options):
    if text is not None:
        path.write_text(text)
    return list(ParallelText.named([path], "--train", Reading(**options)))


def table(first, delimiter="\t", rows=PAIRS):
    return "".join(f"{delimiter.join(row)}\n" for row in (first, *rows))


TASKS = [
    {"instruction": "Name a colour.", "input": "", "output": "Red."},
    {"instruction": "Shorten this.", "input": "A long text.", "output": "A text."},
]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_instructions_ask_for_columns_which_can_be_joined(tmp_path, suffix):
    text = {
        ".jsonl": "".join(f"{json.dumps(task)}\n" for task in TASKS),
        ".json": json.dumps(TASKS, indent=2),
        ".csv": table(TASKS[0], ",", [task.values() for task in TASKS]),
    }[suffix]
    with pytest.raises(InputError, match=r"--columns instruction\+input,output"):
        read(path := tmp_path / f"a{suffix}", text)
    expected = [("Name a colour.", "Red."), ("Shorten this. A long text.", "A text.")]
    assert read(path, columns=("instruction+input", "output")) == expected
    assert read(path, columns=("1 + 2", "3")) == expected
    assert read(path, rules=RULES_BY_VERSION[1]) == [("", "Red."), ("A long text.", "A text.")]
    with pytest.raises(InputError, match="'task', which"):
        read(path, columns=("task+input", "output"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text('ab"\\]},é', min_size=1), min_size=1, max_size=6),
    indent=st.sampled_from([None, 0, 2]),
    as_lists=st.booleans(),
    block=st.integers(4, 40),
)
def test_a_json_array_is_read_wherever_its_blocks_end(
    tmp_path_factory, monkeypatch, texts, indent, as_lists, block
):
    monkeypatch.setattr(_encoding, "BLOCK", block)
    pairs = [(f"a {text}", f"{text} b") for text in texts]
    rows = pairs if as_lists else [{"n": 1.5, "en": a, "fr": b} for a, b in pairs]
    text = f"\ufeff\n {json.dumps(rows, indent=indent)}\r\n"
    assert read(tmp_path_factory.mktemp("json") / "a.JSON", text) == pairs


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (",\n{oops}]", "line 3: this is not JSON"),
        (",\n7]", "line 3: this is not one pair"),
        ("\n{}]", "line 3: this is not one JSON array"),
        ("]\n[]", "line 3: this is not one JSON array"),
        (",\n", "line 3: the array does not end"),
        (',\n{"en": "' + "a" * 2 * MIB, "line 3: no pair ends within"),
    ],
    ids=range(6),
)
def test_a_broken_array_names_its_line(tmp_path, rest, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.json", '[\n{"en": "a b", "fr": "c d"}' + rest)


def test_an_array_on_one_long_line_is_read_in_flat_memory(tmp_path):
    (path := tmp_path / "a.json").write_text(
        json.dumps([{"en": "a " * 400, "fr": "b " * 400}] * 5000)
    )
    tracemalloc.start()
    count = sum(1 for _ in ParallelText.named([path], "--train", Reading()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000 and peak < 2 * MIB < path.stat().st_size / 3


def test_an_array_comes_back_as_an_array(trained, tmp_path):
    lines = (trained.parent / "valid.en").read_text().splitlines()[:2]
    (tmp_path / "a.json").write_text(json.dumps([{"en": line} for line in lines]))
    files = "--input", tmp_path / "a.json", "--output", tmp_path / "b.json"
    assert main(list(map(str, ["translate", trained, *files]))) == 0
    assert json.loads((tmp_path / "b.json").read_text()) == [
        {"en": x, "fr": x.upper()} for x in lines
    ]


@pytest.mark.parametrize(
    "first",
    ["article summary", "Article Highlights", "body_a body_b", "En Fr", "de es", "EN HI", "da no"],
)
def test_these_are_headers(tmp_path, first):
    assert read(tmp_path / "a.csv", table(first.split(), ",")) == PAIRS


@pytest.mark.parametrize("first", ["Hi No", "HI NO", "No Non", "French Français", "Review Gist"])
def test_these_could_be_either_so_a_flag_decides(tmp_path, first):
    with pytest.raises(InputError, match=r"line 1: .* --header or --no-header"):
        read(path := tmp_path / "a.tsv", table(first.split()))
    assert read(path, header=True) == PAIRS
    assert read(path, header=False) == [tuple(first.split()), *PAIRS]


def test_a_header_is_judged_in_wider_and_less_tidy_tables(tmp_path):
    chinese = [("今天天气很好所以我们去公园", "我们去公园散步了")] * 3
    assert read(tmp_path / "a.csv", table(("article", "summary"), ",", chinese)) == chinese
    assert (
        read(tmp_path / "b.csv", "Texts,\n" + table(("informal text", "formal text"), ",")) == PAIRS
    )
    assert read(tmp_path / "c.csv", table(("C++", "Java"), ","), columns=("C++", "Java")) == PAIRS
    rows = [("Hi", "No"), *PAIRS]
    assert read(tmp_path / "d.csv", table(("utterance", "gloss"), ",", rows), header=True) == rows
    credited = [(*row, "CC-BY 2.0 (France) Attribution: tatoeba.org #1") for row in rows]
    for text in (
        table(credited[0], rows=credited[1:]),
        table(("premise", "gist"), rows=[*PAIRS * 4, ("A", "B")]),
    ):
        with pytest.raises(InputError, match="--no-header"):
            read(tmp_path / "e.tsv", text)


def test_a_source_that_is_often_in_another_column_is_asked_about(tmp_path):
    with pytest.raises(InputError, match=r"(?s)often blank.*--columns"):
        read(tmp_path / "a.json", json.dumps(TASKS).replace("instruction", "request"))


def test_short_pairs_stay_pairs_and_old_runs_keep_their_reading(tmp_path):
    short = [("Hello", "Bonjour"), ("Thanks", "Merci"), *PAIRS]
    assert read(tmp_path / "a.tsv", table(short[0], rows=short[1:])) == short
    assert read(tmp_path / "b.tsv", table(("Hi", "No")), rules=RULES_BY_VERSION[1]) == PAIRS
    assert (
        len(read(tmp_path / "c.csv", table(("article", "summary"), ","), rules=RULES_BY_VERSION[1]))
        == 4
    )


def test_the_header_flag_reaches_each_command_and_a_resume(tmp_path, capsys):
    (path := tmp_path / "a.tsv").write_text(table(("Hi", "No")))
    scrimp.train(config := toy_config(tmp_path, train=[path], valid=(), steps=1, header=False))
    assert main(["train", "--config", str(config.out / "config.toml"), "--steps", "2"]) == 0
    assert "src-tgt: 4 pairs" in capsys.readouterr().err
    for flag, count in (("--header", 3), ("--no-header", 4)):
        assert (
            main(["translate", str(config.out), "--input", str(path), "--columns", "1", flag]) == 0
        )
        assert capsys.readouterr().out.count("\n") == count
    assert main(["score", str(config.out), "--test", str(path), "--no-header"]) == 0


def test_a_language_is_the_same_in_any_case(tmp_path):
    config = toy_config(tmp_path, steps=1, para_directions="EN-FR")
    capitals = config.train[1].rename(tmp_path / "train.FR")
    scrimp.train(replace(config, train=[f"EN:{config.train[0]}", capitals]))
    translator = scrimp.Translator.load(config.out)
    assert translator.directions == [("en", "fr")]
    assert len(translator.translate(["a"], target="FR")) == 1
    old = ParallelText.named(
        [config.train[0], capitals], "--train", Reading(rules=RULES_BY_VERSION[1])
    )
    assert old.direction() == ("en", "FR")


def test_two_regions_of_a_language_are_listed(tmp_path):
    sides = "".join(f'<tuv xml:lang="{x}"><seg>a {x}</seg></tuv>' for x in ("en", "fr-FR", "fr-CA"))
    with pytest.raises(InputError, match=r"'fr', which in .* could be fr-FR or fr-CA"):
        read(
            path := tmp_path / "a.tmx",
            f"<tmx><body><tu>{sides}</tu></body></tmx>",
            columns=("en", "fr"),
        )
    assert read(path, columns=("en", "fr-CA")) == [("a en", "a fr-CA")]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
@pytest.mark.parametrize("text", ["", "\ufeff\r\n\n"])
def test_an_empty_file_is_called_empty(tmp_path, name, text):
    with pytest.raises(InputError, match="is empty"):
        read(tmp_path / name, text)
