"""Finding sentences and protected text, and putting that text back. No model runs here."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text._reading import clean
from scrimp.text.documents import _reasons
from scrimp.text.documents._accelerators import with_accelerator, without_accelerator
from scrimp.text.documents._apostrophes import with_safe_apostrophes
from scrimp.text.documents._casing import Truecaser
from scrimp.text.documents._checks import faults, keeps_spans
from scrimp.text.documents._enclosing import with_surroundings
from scrimp.text.documents._glossary import Glossary, has_term
from scrimp.text.documents._loops import without_loops
from scrimp.text.documents._numbers import keeps_numbers
from scrimp.text.documents._patterns import WORDS
from scrimp.text.documents._placing import Template
from scrimp.text.documents._protected import patterns_of, protected
from scrimp.text.documents._sentences import Dividing, sentences
from tests.documents.kept import KEPT

AFTER_A_SPACE = [":count", "@user", "#topic", "--dry-run", "--size=N", "-a", "-rf", "-Q", ".env"]


@pytest.mark.parametrize("frame", ["See {} now.", "{}, then.", "It is ({}).", "见{}。"])
def test_each_kind_is_found_whole(frame):
    found = {text: [span.text for span in protected(frame.format(text))] for text in KEPT}
    assert found == {text: [text] for text in KEPT}


@pytest.mark.parametrize("frame", ["Use {} now.", "Use {}, then.", "It is ({})."])
def test_a_name_after_a_sign_is_found_whole(frame):
    found = {text: [span.text for span in protected(frame.format(text))] for text in AFTER_A_SPACE}
    assert found == {text: [text] for text in AFTER_A_SPACE}


def test_words_with_a_slash_are_a_path_where_files_are_named():
    found = protected("Open a.b.txt in documents/old and/or here.")
    assert [span.text for span in found] == ["a.b.txt", "documents/old"]


def test_the_users_own_patterns_take_in_what_they_overlap():
    own = patterns_of([r"§[^§]+§", "Acme( Cloud)?", "x*"])
    assert [s.text for s in protected("§a %s b§ or Acme Cloud", own)] == ["§a %s b§", "Acme Cloud"]
    with pytest.raises(InputError, match="not a regular expression"):
        patterns_of("(")


@pytest.mark.parametrize(
    "text",
    [
        *("A t-shirt, e.g. a red one.", "a < b and c > d", "R&D [sic] costs", "Yes/No, and/or"),
        *("-Are you ready? -Not yet.", "-I think so. -A dog.", "Well--not now...and later"),
        *("The U.S. file(s), z.B. a Ph.D.", "Note: this - or that", "It rains mm a day"),
    ],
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
        ("Name:\tvalue   here\rgo", ["Name:", "value", "here", "go"]),
        ("  -a, --all  show all\n  -q      say less\n", ["show all", "say less"]),
        (
            "Got {n, plural, one {# cat} other {# cats of {x}}} now",
            ["Got", "# cat", "# cats of {x}", "now"],
        ),
    ],
)
def test_a_line_is_divided_into_sentences(line, expected):
    assert [sentence.text for sentence in sentences(line, Dividing("en", 1000))] == expected


PIECES = st.lists(
    st.sampled_from([*KEPT, "dog", "A", " ", " ", ". ", "\n", "{", "<", "é", "好"]), max_size=14
)


@given(PIECES.map("".join), st.booleans())
def test_sentences_cover_every_word_once_and_cut_no_span(line, split):
    at, spans = 0, protected(line)
    for start, text, own, _ in sentences(line, Dividing("en", 60, split)):
        assert start >= at and line[start : start + len(text)] == text
        assert all(text[span.start : span.end] == span.text for span in own)
        line, at = line[:start] + "." * len(text) + line[start + len(text) :], start + len(text)
    hidden = {place for span in spans for place in range(span.start, span.end)}
    assert not any(c.isalpha() for place, c in enumerate(line) if place not in hidden)


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece",
    [
        *("<a ", "{", "%1", "a.", "1,", "A. ", "a@", " ", "http://", "{a,plural,b{", "x1-", "<b>"),
        *("/a", "-a", "dd/", "<code>", "<%", "$(", "[[", "a", "a-", "%a", "\t"),
    ],
)
def test_a_hostile_line_does_not_take_quadratic_time(piece):
    def seconds(count):
        start = time.process_time()
        list(sentences(piece * count + "a", Dividing("en", 3000)))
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
        ("It is -$40", "Il est de -40 $", True),
        ("It is -$40", "Il est de 40 $", False),
        ("It is 40", "Il est de \u221240", False),
        ("From 5-10", "De 5 à 10", True),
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


def test_a_term_in_capitals_matches_only_capitals():
    glossary = Glossary.of({"US": "USA", "IT desk": "aide", "us": "nous", "IT": "TI"}, ("en", "fr"))
    spans = glossary.spans("Tell Us about it, the it desk, or IT in the US.")
    assert [span.text for span in spans] == ["nous", "aide", "TI", "USA"]


@pytest.mark.parametrize(
    ("source", "translation", "is_kept"),
    [
        ("It is '{name}'.", "C'est « {name} ».", True),
        ("It is '{name}'.", "C'est '' {name}.", False),
        ("Wide (at most %d)", "Large (au plus %d)", True),
        ("Wide (at most %d)", "Large (au plus) %d", False),
        ("On %m/%d", "Le %m/%d", True),
        ("On %m/%d", "Le %m / %d", False),
        ("Use --all", "Utilisez --tout", False),
        ("Use %s", "Utilisez p.ex. iPad %s", True),
    ],
)
def test_a_placeholder_must_keep_what_is_around_it(source, translation, is_kept):
    assert keeps_spans(source, protected(source), translation, ("en", "fr"), ()) == is_kept


@given(
    st.sampled_from(["'{}'", "({})", '"a {}"', "[{} a]", "(a “{}”)", "''{}''"]),
    st.sampled_from(["%s", "{{ x }}", "%m/%d", "a.txt:%d"]),
    st.integers(0, 99),
)
def test_whatever_the_alignment_a_placeholder_stays_in_its_quotes(frame, inner, seed):
    source, translation = f"It is {frame.format(inner)} now.", "Ce sera bien ici."
    template = Template(source, with_surroundings(source, protected(source)))
    shape = template.parts, len(WORDS.findall(translation))
    found = template.filled(translation, np.random.default_rng(seed).normal(0, 3, shape))
    assert keeps_spans(source, protected(source), found, ("en", "fr"), ()), found


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("Show _line numbers", "Afficher les numéros", "Afficher _les numéros"),
        ("E&xit", "Quitter", "&Quitter"),
        ("Sa_ve %s", "%s sauver", "%s sau_ver"),
        ("New ta_b", "Onglet", "_Onglet"),
        ("_Open…", "打开…", "打开(_O)…"),
        *((text, None, None) for text in ("R&D", "a &amp; b", "user_id", "_a and _b", "%(_x)s")),
    ],
)
def test_an_accelerator_is_taken_out_and_put_back(source, translation, expected):
    plain, accelerator = without_accelerator(source, (), lambda a, b: a + b == "tab")
    if expected is None:
        assert (plain, accelerator) == (source, None)
    else:
        assert plain == source.replace(accelerator.mark, "")
        assert with_accelerator(translation, accelerator, ()) == expected


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("Photo of {name}", "L'image d'{name}", "L\u2019image d\u2019{name}"),
        ("No {0}", "Pas de 'ça {0}", "Pas de \u2019ça {0}"),
        ("It is ''{0}''", "C'est ''{0}''", "C\u2019est ''{0}''"),
        ("Press 'Go' for {0}", "L'on fait 'Va' d'{0}", "L\u2019on fait 'Va' d\u2019{0}"),
    ],
)
def test_an_apostrophe_never_disables_an_argument(source, translation, expected):
    spans = with_surroundings(source, protected(source))
    assert with_safe_apostrophes(translation, source, spans) == expected


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("Required", "6.2.1.1", ["NO_LETTER", "ADDED_NUMBER"]),
        ("Last seen %H", "%H", ["NO_LETTER"]),
        ("Edited a comment", "Edited a comment", ["UNCHANGED"]),
        ("New York", "New York", []),
        ("Pages", "Pages 12", ["ADDED_NUMBER"]),
        ("Twelve pages, the first", "12 pages, la 1re", []),
        ("It is 1,000 at 5:30", "Il est 1 000 à 5 h 30", []),
        ("Price", "Le prix de vente de chacun des produits", ["LONG"]),
        ("A man in a blue shirt is standing on a ladder.", "Un homme.", ["SHORT"]),
        ("Hello", "Bonjour %s", ["ADDED_CODE"]),
        ("In documents/old", "Dans documents/anciens", ["MAYBE_A_PATH"]),
    ],
)
def test_the_output_is_checked(source, translation, expected):
    found = list(faults(source, translation, "en", 1.0))
    assert found == [getattr(_reasons, name) for name in expected]


class Ranked:
    """A vocabulary of whole words, from the commonest on, that two languages share."""

    WORDS = ("die", "hand", "ist", "groß", "Die", *"abcdefghijklmnopqrstuvwxyz", "Hand", "Ist")

    def encode_all(self, lines, limit):
        words = [line.strip() for line in lines]
        return [[self.WORDS.index(word)] if word in self.WORDS else [-1] for word in words]

    def lacks(self, ids):
        return -1 in ids


@pytest.mark.parametrize(
    ("language", "normal"), [("de_CH", "Die Hand ist groß"), ("en", "Die hand ist groß")]
)
def test_nouns_get_their_capital_in_languages_that_give_them_one(language, normal):
    assert Truecaser(Ranked(), language)("DIE HAND IST GROSS", []) == (normal, [])
