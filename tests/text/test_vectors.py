import gzip
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text._learning import learn_vocabulary
from scrimp.text._vectors import VectorFile
from scrimp.text._vocabulary import Vocabulary

WORDS = [("dog", 9), ("dogs", 5), ("Dog", 5), ("café", 5), ("bs", 1)]
VOCABULARY = Vocabulary(learn_vocabulary(WORDS, "bpe", 60), "bpe")


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    file = VectorFile(path, 2, "utf-8")
    file.fingerprint()
    return {VOCABULARY.subword(index): vector[0] for index, vector in file.matches(VOCABULARY)}


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("dog ▁dog s </s>", {"▁dog": 2, "s": 3, "▁Dog": 1}),
        ("▁dog dog", {"▁dog": 1, "▁Dog": 2}),
        ("dog@@ s caf@@ dog", {"▁dog": 4, "s": 2, "▁caf": 3}),
        ("dog Dog cafe\u0301 dog", {"▁dog": 1, "▁Dog": 2, "▁café": 3}),
    ],
    ids=["sentencepiece", "its own spelling wins", "fastbpe", "words"],
)
def test_tokens_are_mapped_to_subwords(tmp_path, tokens, expected):
    found = read(tmp_path / "v", "".join(f"{t} {n} 0\n" for n, t in enumerate(tokens.split(), 1)))
    assert {subword: found.get(subword) for subword in expected} == expected
    assert "</s>" not in found


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v", "1 2\n▁dog 1e0 -.5 \n"),
        ("v", "▁dog 1 2"),
        ("v", "\ufeff1 2\r\n▁dog\t1  2\r\n\r\n"),
        ("v", "2 2\n\u00a0 3 4\n▁dog 1 2\n"),
        ("v.gz", gzip.compress("▁dog 1 2\n".encode(), mtime=0)),
    ],
)
def test_the_forms_that_people_save(tmp_path, name, content):
    assert read(tmp_path / name, content) == {"▁dog": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("9 300\n", "line 1: expected vectors of 2 .* found 300. Pass --dim 300"),
        ("dog 1 2 3\n", "line 1: expected vectors of 2 .* found 3"),
        ("2 2\ndog 1 2\ncat 1\n", "line 3: expected vectors of 2 .* found 1"),
        ("dog 1 2\ncat  1\n", "line 2: expected vectors of 2 .* found 1"),
        ("dog 1 x\n", "line 1: expected a finite number, but found 'x'"),
        ("dog 1 nan\n", "line 1: expected a finite number, but found nan"),
        ("3 2\ndog 1 2\n", "expected 3 vectors, but found 1"),
        ("", "found 0"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", r"line 1: expected .* \.bin"),
    ],
)
def test_errors_name_the_file_the_line_and_what_was_found(tmp_path, content, message):
    with pytest.raises(InputError, match=f"words.vec.*{message}"):
        read(tmp_path / "words.vec", content)


def test_any_file_gives_whole_vectors_or_an_input_error(tmp_path_factory):
    accepted = []

    @given(st.lists(st.sampled_from(["dog 1 2\n"] * 9 + [*" 12\n\t-\u2003", "dog", "@@"])))
    def check(parts):
        path = tmp_path_factory.getbasetemp() / "any.vec"
        path.write_text("".join(parts))
        with suppress(InputError):
            accepted.extend(v.shape for _, v in VectorFile(path, 2, "utf-8").matches(VOCABULARY))

    check()
    assert len(accepted) >= 10
    assert set(accepted) == {(2,)}
