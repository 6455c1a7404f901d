import bz2
import gzip
import io
import lzma
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text._encoding import decompressor_bytes
from scrimp.text._parallel import ParallelText
from scrimp.text._reading import clean, read_lines, stream_blocks
from scrimp.text._sources import Reading, TextFile
from scrimp.text._survey import survey

LINES = ["Un café très chaud.", "", "Deux œufs"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "unended": TEXT[:-1].encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf16": TEXT.encode("utf-16"),
    "utf16be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "nfd": unicodedata.normalize("NFD", TEXT).encode(),
    "spaces": TEXT.replace(" ", " \t").encode(),
    "a.gz": gzip.compress(TEXT.encode(), mtime=0),
    "a.bz2": bz2.compress(TEXT.encode()),
    "a.xz": lzma.compress(TEXT.encode()),
}


def read(tmp_path, data, name="a.fr", encoding="utf-8"):
    (tmp_path / name).write_bytes(data)
    return [clean(line) for line in read_lines(tmp_path / name, encoding)]


class Trickle(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def read1(self, _):
        return super().read1(self.size)


@pytest.mark.parametrize("name", SAVED)
def test_text_as_people_save_it(tmp_path, name):
    assert read(tmp_path, SAVED[name], name) == LINES


def test_only_lf_ends_a_line(tmp_path):
    assert read(tmp_path, "a\rb\u2028c\x85d\x0ce\nf\n".encode()) == ["a b c d e", "f"]


@given(
    st.lists(st.text("aé語😀 \u2028", max_size=5), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 9),
)
def test_lines_do_not_depend_on_how_the_bytes_arrive(lines, encoding, ending, size):
    stream = Trickle("".join(line + ending for line in lines).encode(encoding), size)
    assert [line for block in stream_blocks(stream, "s", "utf-8") for line in block] == lines


def test_another_encoding_is_an_error_with_its_line_until_it_is_named(tmp_path):
    data = b"plain\n" * 50_000 + TEXT.encode("cp1252")
    with pytest.raises(InputError, match=r"a\.fr, line 50001: .*--encoding"):
        read(tmp_path, data)
    assert read(tmp_path, data, encoding="cp1252")[-3:] == LINES


def test_a_wrong_encoding_that_would_decode_all_the_same_is_an_error(tmp_path):
    with pytest.raises(InputError, match="line 1: this is UTF-8"):
        read(tmp_path, TEXT.encode(), encoding="cp1252")
    with pytest.raises(InputError, match=r"line 3: .*--encoding cp1252"):
        read(tmp_path, TEXT.encode("cp1252"), encoding="latin-1")


def test_the_window_of_an_xz_file_is_counted_as_far_as_it_is_filled(tmp_path):
    (tmp_path / "a.xz").write_bytes(lzma.compress(b"text", preset=7))
    assert decompressor_bytes(tmp_path / "a.xz", 10**9) // 2**20 == 16
    assert decompressor_bytes(tmp_path / "a.xz", 1000) < 2**17


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.fr", b"one\ntwo\xc3", "line 2: these bytes"),
        ("a.fr", b"one\n\x00\x01\x02", "line 2: .*not a text file"),
        ("a.gz", SAVED["a.gz"][:-9], "Cannot read"),
        ("a.gz", TEXT.encode(), "Cannot read"),
    ],
)
def test_broken_files_are_named(tmp_path, name, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data, name)


def test_an_endless_line_is_refused_without_reading_it_all():
    stream = io.BytesIO(b"short\n" + b"x" * 2**23)
    with pytest.raises(InputError, match=r"line 2: .*limit"):
        list(stream_blocks(stream, "s", "utf-8"))
    assert stream.tell() < 2**21


@pytest.mark.parametrize(
    ("name", "language"),
    [("t.en", "en"), ("t.pt-BR.gz", "pt-BR"), ("de:t.en", "de"), ("t.txt", None), ("en", None)],
)
def test_a_files_language_survives_being_made_absolute(name, language):
    file = TextFile.named(name)
    assert file.language == language
    assert TextFile.named(file.absolute_name()) == TextFile(file.path.absolute(), language)


def test_unequal_sides_are_refused_with_both_names_and_counts(tmp_path):
    (tmp_path / "a.en").write_text("x\n" * 100)
    (tmp_path / "a.fr").write_text("x\n" * 101)
    with pytest.raises(InputError, match=r"a\.en has 100 lines but .*a\.fr has 101"):
        ParallelText.named([tmp_path / "a.en", tmp_path / "a.fr"], "--train", Reading()).survey()


def test_blank_lines_at_the_end_of_one_side_are_not_an_error(tmp_path):
    (tmp_path / "a.en").write_text("x\ny")
    (tmp_path / "a.fr").write_text("u\nv\n\n \n")
    text = ParallelText.named([tmp_path / "a.en", tmp_path / "a.fr"], "--train", Reading())
    assert list(text) == [("x", "u"), ("y", "v")]


def test_swapped_sides_are_refused():
    with pytest.raises(InputError, match=r"v\.fr looks like fr"):
        ParallelText.named(["v.fr", "v.en"], "--valid", Reading()).sorted_into([("en", "fr")])


def test_the_sample_is_capped_and_spans_the_file_however_it_is_stored(tmp_path):
    text = "".join(f"{n}\n" for n in range(100_000))
    (tmp_path / "a").write_text(text)
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode()))
    found, packed = (
        survey([TextFile(tmp_path / n, "en")], "utf-8", 20_000)[0] for n in ("a", "a.gz")
    )
    assert found.sample == [str(n) for n in range(0, 100_000, 128)]
    assert (packed.sample, packed.fingerprint) == (found.sample, found.fingerprint)
