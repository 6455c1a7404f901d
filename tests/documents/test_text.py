"""Finding sentences and protected text, and putting that text back. No model runs here."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text._reading import clean
from scrimp.text.documents._glossary import Glossary, has_term
from scrimp.text.documents._loops import without_loops
from scrimp.text.documents._numbers import keeps_numbers
from scrimp.text.documents._placing import Template
from scrimp.text.documents._protected import WORDS, protected
from scrimp.text.documents._sentences import sentences

KEPT = [
    *("%s", "%1$s", "%(name)s", "%.2f", "%02d", "%lld", "%@", "%1", "%%", "%PATH%", "&nbsp;"),
    *("{name}", "{0}", "{}", "{{a.b}}", "${user}", "%{count}", "$USER", "{% if x %}", "{0:N2}"),
    *("<b>", "</b>", '<a href="x. Y">', "<br/>", "<0>", "[b]", r"{\an8}", "`ls -l`"),
    *(
        "https://a.example/x?y=1&z=2",
        "www.example.com",
        "https://a.example/A_(b)",
        "jo.b@example.org",
    ),
    *("283.82", "$1,200.50", "42%", "12:30", "2024-05-01", "-5", "3rd", "#12", "٣٤"),
    *("XK-4821", "A4", "v2.0.1", "4K", "snake_case", "😀", "👩🏽‍🚀", "🇫🇷", "1️⃣"),
]


@pytest.mark.parametrize("frame", ["See {} now.", "{}, then.", "It is ({}).", "见{}。"])
def test_each_kind_is_found_whole(frame):
    found = {text: [span.text for span in protected(frame.format(text))] for text in KEPT}
    expected = {text: [text] for text in KEPT} | ({"-5": ["5"]} if frame[0] in "I见" else {})
    assert found == expected


@pytest.mark.parametrize(
    "text", ["A t-shirt, e.g. a red one.", "a < b and c > d", "R&D [sic] costs"]
)
def test_prose_has_nothing_protected(text):
    assert protected(text) == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("  Dr. Lee paid $3.50.  Why?\tGo! ", ["Dr. Lee paid $3.50.", "Why?", "Go!"]),
        ("你好。再见。", ["你好。", "再见。"]),
        ("<p>One dog. <b>Two</b> cats.</p>", ["One dog.", "<b>Two</b> cats."]),
        ('See <a title="A. B">it</a>. Go.', ['See <a title="A. B">it</a>.', "Go."]),
        ("- Hello\n- It goes\non here", ["Hello", "It goes\non here"]),
        ("%s: 12 😀", []),
        (
            "Got {n, plural, one {# cat} other {# cats of {x}}} now",
            ["Got", "# cat", "# cats of {x}", "now"],
        ),
    ],
)
def test_a_line_is_divided_into_sentences(line, expected):
    assert [sentence.text for sentence in sentences(line, "en", 1000)] == expected


PIECES = st.lists(
    st.sampled_from([*KEPT, "dog", "A", " ", " ", ". ", "\n", "{", "<", "é", "好"]), max_size=14
)


@given(PIECES.map("".join), st.booleans())
def test_sentences_cover_every_word_once_and_cut_no_span(line, split):
    at, spans = 0, protected(line)
    for start, text, own, _ in sentences(line, "en", 60, split=split):
        assert start >= at and line[start : start + len(text)] == text
        assert all(text[span.start : span.end] == span.text for span in own)
        line, at = line[:start] + "." * len(text) + line[start + len(text) :], start + len(text)
    hidden = {place for span in spans for place in range(span.start, span.end)}
    assert not any(c.isalpha() for place, c in enumerate(line) if place not in hidden)


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    ["<a ", "{", "%1", "a.", "1,", "A. ", "a@", " ", "http://", "{a,plural,b{", "x1-", "<b>"],
)
def test_a_hostile_line_does_not_take_quadratic_time(piece):
    def seconds(count):
        start = time.process_time()
        list(sentences(piece * count + "a", "en", 3000))
        return time.process_time() - start

    assert seconds(40_000) < 25 * seconds(5_000) + 0.5


def filled(source, translation, links):
    """`links` gives the source word that each of the translation's words depends on."""
    template = Template(source, protected(source))
    words = WORDS.findall(translation)
    gone = [set(WORDS.findall(template.text)) - set(WORDS.findall(x)) for x in template.hidden()]
    losses = np.array([[8.0 * (links.get(word) in each) for word in words] for each in gone])
    return template.filled(translation, losses)


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("A red <b>car</b> goes.", "Une voiture rouge va.", "Une <b>voiture</b> rouge va."),
        ("A <i>red</i> car goes.", "Une voiture rouge va.", "Une voiture <i>rouge</i> va."),
        ("The <b><i>man</i></b> goes.", "L'homme va.", "L'<b><i>homme</i></b> va."),
        ("A car %s goes.", "Une voiture va.", "Une voiture %s va."),
        ("Hello {name}!", "Bonjour !", "Bonjour {name} !"),
        ("Hello, {name}.", "Bonjour.", "Bonjour {name}."),
        ("A car (42) goes.", "Une voiture () va.", "Une voiture (42) va."),
        ("car<br/>man", "voiture homme", "voiture<br/>homme"),
        ("%d %s goes 😀", "va", "%d %s va 😀"),
    ],
)
def test_spans_go_where_the_words_around_them_went(source, translation, expected):
    links = {"Une": "A", "voiture": "car", "rouge": "red", "va": "goes", "homme": "man"}
    links |= {"L'": "The", "Bonjour": "Hello"} | {mark: mark for mark in ".!()"}
    assert filled(source, translation, links) == expected


@given(
    PIECES.map(" ".join), st.sampled_from(["", "x", "Un l'eau, va.", "你好。"]), st.integers(0, 99)
)
def test_whatever_the_alignment_every_span_comes_out_once_and_in_order(source, translation, seed):
    template = Template(source, spans := protected(source))
    shape = len(template.hidden()), len(WORDS.findall(translation))
    found = template.filled(translation, np.random.default_rng(seed).normal(0, 3, shape))
    rest = []
    for span in spans:
        before, middle, found = found.partition(span.text)
        assert middle
        rest.append(before)
    assert "".join("".join([*rest, found]).split()) == "".join(translation.split())


@pytest.mark.parametrize(
    ("source", "translation", "is_kept"),
    [
        ("It costs 1,283.82", "Il coûte 1 283,82", True),
        ("At 5:30", "À 5 h 30", True),
        ("2 men, 3rd row", "Deux hommes, troisième rang", True),
        ("34 men", "٣٤", True),
        ("It costs 283.82", "Il coûte 28", False),
        ("It costs 283.82", "Il coûte 28382", False),
        ("42 men", "44 hommes", False),
        ("42 men", "42 hommes 42", False),
        ("Two men, 2 dogs", "Deux hommes, des chiens", False),
        ("A man 1", "Un homme", False),
    ],
)
def test_a_number_may_change_its_form_but_not_its_value(source, translation, is_kept):
    assert keeps_numbers(source, translation, ("en", "fr")) == is_kept


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("dog", "Un chien, un chien, un chien, un chien.", "Un chien."),
        ("dog", "Chienienienienienienienien", "Chien"),
        ("dog", "一只狗一只狗一只狗。", "一只狗。"),
        ("no, no, no", "non, non, non", None),
        ("no, no, no", "non, " * 20 + "non", "non, non, non"),
        ("We wash", "Nous nous lavons 1 000 000 000", None),
    ],
)
def test_loops_are_cut_to_what_the_source_has(source, translation, expected):
    assert without_loops(translation, source) == (expected or translation)


def test_a_lone_no_break_space_stays():
    assert clean("\u00a0Quoi\u202f? 5\u00a0km \u00a0loin\u2009x") == "Quoi\u202f? 5\u00a0km loin x"


def test_a_glossary_finds_the_longest_whole_term(tmp_path):
    (path := tmp_path / "terms.csv").write_text("French;English\nchien;dog\nhot-dog;Hot dog\n")
    spans = Glossary.of(path, ("en", "fr")).spans("A hot dog, a DOG and dogs")
    assert [(span.start, span.text) for span in spans] == [(2, "hot-dog"), (13, "chien")]
    path.write_text("en,fr\ndog,chien\nDog,toutou\n")
    with pytest.raises(InputError, match="line 3: 'Dog' has two translations"):
        Glossary.of(path, ("en", "fr"))


def test_a_name_in_a_glossary_must_keep_its_letter_case():
    assert has_term("Chien et chien", "chien", 2) and not has_term("Chiens", "chien", 1)
    assert has_term("Un iPad", "iPad", 1) and not has_term("Un ipad", "iPad", 1)
