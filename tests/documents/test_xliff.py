"""XLIFF files: languages, notes and updates."""

import re
from xml.sax.saxutils import escape

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lxml import etree

from scrimp import InputError
from scrimp.text.documents.formats._xliff import BROKEN_TAGS
from tests.documents.catalogues import translated
from tests.documents.xliff_files import unit, xliff

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
either_version = pytest.mark.parametrize("version", [1, 2])


def targets(result):
    root = etree.fromstring(result.text.encode())
    units = root.iter("{*}trans-unit", "{*}unit")
    return {each.get("id"): each.findtext(".//{*}target") for each in units}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlf"


@either_version
@pytest.mark.parametrize(
    ("to", "tag"), [("pt_BR", "pt-BR"), ("zho_Hant", "zh-Hant"), ("fra_Latn", "fr")]
)
def test_the_language_is_set_with_its_script_and_region(path, version, to, tag):
    text = translated(path, xliff(version, unit(version, "a", "Cat")), to=to).text
    assert re.findall('(?:target-language|trgLang)="(.*?)"', text) == [tag]
    with pytest.raises(InputError, match=r"out\.xlf asks for a translation to de"):
        translated(path, xliff(version), onto=xliff(version, language="de"), to=to)


@either_version
def test_reasons_are_notes_and_name_the_line_of_the_target(path, version):
    text = xliff(version, "\n" * 70_000, unit(version, "a", "Cat"))
    result = translated(path, text, reasons=["a <b>", "c\x1b"])
    root = etree.fromstring(result.text.encode())
    assert [note.text for note in root.iter("{*}note")] == ["a <b>", "c\\x1b"]
    order = [etree.QName(each).localname for each in root.find(".//*[@id='a']")]
    assert order == (["source", "target", "note", "note"] if version == 1 else ["notes", "segment"])
    for line, _, name in result.findings:
        assert "«Cat»" in result.text.splitlines()[line - 1] and name == "a"
    assert len(result.findings) == 2


@pytest.mark.parametrize("broken", ["Chat", "</g1>Chat<g1>", "<g1>Chat</g1><g2/>"])
def test_a_translation_with_broken_tags_is_named(path, broken):
    result = translated(path, xliff(1, unit(1, "a", '<g id="1">Cat</g>')), lambda _: broken)
    assert result.reasons == [BROKEN_TAGS] and '<g id="1">Cat</g></target>' in result.text


@either_version
def test_an_update_adds_only_what_the_file_lacks(path, version):
    old = [("a", "Old\n cat", "Matou"), ("b", "Dog"), ("gone", "Ox", "Bœuf")]
    onto = xliff(version, *(unit(version, *each) for each in old), language="fr-CA")
    new = [unit(version, *each) for each in [("c", "Cow"), ("a", "Old cat"), ("b", "Dog")]]
    new.append(f'<group translate="no">{unit(version, "d", "Code")}</group>')
    result = translated(path, xliff(version, *new), onto=onto)
    expected = {"a": "Matou", "b": "«Dog»", "gone": "Bœuf", "c": "«Cow»", "d": None}
    assert targets(result) == expected and result.holds_earlier and '"fr-CA"' in result.text
    assert translated(path, xliff(version, *new), onto=result.text).text == result.text

    changed = translated(path, xliff(version, unit(version, "a", "Kitten")), onto=onto)
    assert targets(changed)["a"] == "«Kitten»" and not changed.holds_earlier


TEXTS = st.text("ab é<>&\"'\n/g1", max_size=5).map(escape)
INLINE = st.recursive(
    TEXTS | st.sampled_from(['<ph id="p">a</ph>', "<!-- a -->", '<mrk translate="no">a</mrk>']),
    lambda inner: st.lists(inner, max_size=3).map("".join) | inner.map('<g id="b">{}</g>'.format),
    max_leaves=5,
)
UNITS = st.lists(
    st.tuples(INLINE, st.sampled_from([None, None, "Relu"]), st.booleans()), max_size=4
)


def in_translation(source):
    """Swap the letter a for z wherever there is text to translate."""
    return re.sub(
        "(<ph.*?ph>|<mrk.*?mrk>|<.*?>|&.*?;)|a", lambda found: found[1] or "z", source, flags=re.S
    )


@in_one_folder
@given(st.sampled_from([1, 2]), UNITS, st.sampled_from(["\n", "\r\n"]))
def test_only_targets_and_their_marks_change(path, version, units, ending):
    before = []
    after = []
    for number, (inline, target, is_code) in enumerate(units):
        source = f"{number}{inline}"
        attributes = ' translate="no"' if is_code else ""
        before.append(unit(version, number, source, target, attributes))
        if target is None and not is_code:
            target = in_translation(source)
        after.append(unit(version, number, source, target, attributes))
    text = xliff(version, *before, language="fr").replace("\n", ending)
    result = translated(path, text, lambda each: each.replace("a", "z"))
    declaration, _, rest = result.text.partition(ending)
    unmarked = re.sub(' (?:state|state-qualifier|subState)=".*?"', "", rest)
    expected = xliff(version, *after, language="fr")
    assert declaration.startswith("<?xml") and rest.count("\n") == rest.count(ending)
    assert etree.canonicalize(unmarked, with_comments=True) == etree.canonicalize(
        expected, with_comments=True
    )
