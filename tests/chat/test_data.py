"""The shapes and the files that examples come in."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.data._labelled import Labelled, from_bytes, to_bytes
from scrimp.data._shuffling import shuffled
from scrimp.tasks.chat._examples import Examples
from scrimp.tasks.chat._survey import key_of, survey
from scrimp.text._sources import Reading
from scrimp.text.conversations._files import holds_examples, read_examples
from scrimp.text.conversations._prompts import prompt_for

ASKED, ANSWER = "Say it,\n\ntwice", 'It "is"\n    it'
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]
PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in MESSAGES]
SHAPES = {
    "messages": {"id": 1, "messages": MESSAGES},
    "parts": {"Messages": PARTS, "tools": None},
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": ANSWER}]
    },
    "alpaca": {"instruction": "Say it,", "input": "twice", "output": ANSWER, "text": "both"},
    "completion": {"Prompt": ASKED, "Completion": ANSWER},
    "conversational": {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
}


def written(path, rows, title=False):
    cells = [[v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows]
    table = [["My examples"], []] * title + [list(rows[0]), *cells]
    if path.suffix == ".jsonl":
        path.write_text("\ufeff" + "".join(json.dumps(row) + "\r\n\r\n" for row in rows))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            delimiter = {".csv": ";" if title else ",", ".tsv": "\t"}[path.suffix]
            csv.writer(file, delimiter=delimiter).writerows(table)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".xlsx"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("title", [False, True])
def test_each_shape_in_each_format_gives_the_same_messages(tmp_path, shape, suffix, title):
    path = written(tmp_path / f"a{suffix}", [SHAPES[shape]] * 3, title)
    assert holds_examples(path, Reading())
    assert [each.messages for each in read_examples([path], Reading())] == [MESSAGES] * 3


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx"])
def test_a_column_of_text_is_plain_text(tmp_path, suffix):
    path = written(tmp_path / f"a{suffix}", [{"text": "One, two."}, {"text": ANSWER}])
    found = [(each.kind, each.messages[0]["content"]) for each in read_examples([path], Reading())]
    assert found == [("text", "One, two."), ("text", ANSWER)]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_pairs_are_not_taken_for_examples(tmp_path, suffix):
    path = written(tmp_path / f"a{suffix}", [{"en": "A dog.", "fr": "Un chien."}])
    assert not holds_examples(path, Reading())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "the role 'narrator'"),
        ('{"messages": [{"role": "user"}]}', "message 1 has no content"),
        ('{"messages": ["a"]}', "message 1 is not an object"),
        ('{"messages": "a"}', "messages is not a list"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "is not text"),
        ('{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "has no name"),
        ('{"prompt": "a", "completion": {"b": 1}}', "the answer is not text"),
        ('{"prompt": "\\ud800", "completion": "a"}', "half a character"),
        ('{"chosen": "a"}', "this row has chosen"),
        ('{"text": "a"', "not JSON"),
        ("3", "not an example"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, row, cause):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n\n{row}\n')
    with pytest.raises(InputError, match=rf"a\.jsonl, line 3: .*{cause}"):
        list(read_examples([tmp_path / "a.jsonl"], Reading()))


@pytest.mark.parametrize("common", range(8))
def test_a_question_that_most_examples_ask_is_not_held_out(tmp_path, common):
    asked = [*range(12), *[common] * 50]
    path = written(tmp_path / "a.jsonl", [{"prompt": f"Q{n}", "completion": "A"} for n in asked])
    train = Examples([path], Reading())
    held_out = survey(train, Examples([], Reading()), 6).held_out
    assert sum(key_of(example) in held_out for example in train) == 6


def test_a_prompt_names_its_languages_and_keeps_other_braces():
    prompt = r"{source_language} to {target_language} {json}:\n{text}"
    expected = "Portuguese (Brazil) to Chinese (Traditional) {json}:\n{text}"
    assert prompt_for(prompt, ("pt-BR", "zh_Hant")) == expected
    with pytest.raises(InputError, match="--from and --to"):
        prompt_for(prompt, ("src", "fr"))


@given(st.integers(1, 300), st.integers(0, 9))
def test_an_epoch_has_each_example_once(count, seed):
    order = shuffled(range(count), count, seed)
    assert sorted(order) == list(range(count))
    assert shuffled(range(count // 2, count), count, seed) == order[count // 2 :]
    assert count < 20 or order != shuffled(range(count), count, seed + 1)


@given(st.lists(st.lists(st.tuples(st.integers(0, 2**31 - 1), st.booleans()), min_size=1)))
def test_sequences_come_back_from_their_bytes(sequences):
    before = [Labelled.of(*zip(*each, strict=True)) for each in sequences]
    assert [each.runs() for each in from_bytes(to_bytes(before))] == [e.runs() for e in before]
