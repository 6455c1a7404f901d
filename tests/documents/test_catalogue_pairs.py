"""How catalogues and memories are read for training, under each version of the text rules."""

import pytest

from scrimp.text._parallel import ParallelText
from scrimp.text._rules import RULES_BY_VERSION
from scrimp.text._sources import Reading
from tests.documents.po_files import ARABIC, FRENCH, JAPANESE, RUSSIAN, header, plural
from tests.documents.xliff_files import unit, xliff


def pairs(path, text, rules):
    path.write_text(text)
    return list(ParallelText.named([path], "--train", Reading(rules=RULES_BY_VERSION[rules])))


@pytest.mark.parametrize(
    ("rule", "count", "one", "many"), [(FRENCH, 2, 0, 1), (RUSSIAN, 3, 0, 2), (ARABIC, 6, 1, 3)]
)
def test_plural_forms_are_chosen_by_the_files_rule(tmp_path, rule, count, one, many):
    text = header(rule=rule) + plural(forms=[f"%d form {n}" for n in range(count)])
    for rules, forms in (3, (one, many)), (2, (0, 1)):
        expected = [("%d cat", f"%d form {forms[0]}"), ("%d cats", f"%d form {forms[1]}")]
        assert pairs(tmp_path / "a.po", text, rules) == expected


@pytest.mark.parametrize(("rule", "count"), [(RUSSIAN, 3), (JAPANESE, 1)])
def test_a_form_for_many_numbers_is_no_translation_of_one(tmp_path, rule, count):
    text = header(rule=rule) + plural("One cat", forms=["%d chat"] * count)
    assert pairs(tmp_path / "a.po", text, 3) == [("%d cats", "%d chat")]


def test_copies_and_what_is_not_to_be_translated_are_left_out(tmp_path):
    units = [
        unit(2, "a", "Cat", "Chat"),
        unit(2, "b", "Dog", "Dog").replace("<segment>", '<segment state="initial">'),
        unit(2, "c", "Code", "Code", ' translate="no"'),
        f'<group translate="no">{unit(2, "d", "Name", "Name")}</group>',
    ]
    text = xliff(2, *units, language="fr")
    assert pairs(tmp_path / "a.xlf", text, 3) == [("Cat", "Chat")]
    assert len(pairs(tmp_path / "a.xlf", text, 2)) == 4


@pytest.mark.parametrize(
    ("source", "target", "now", "earlier"),
    [
        (
            '<ph x="1"/> of <ph x="2"/>',
            '<ph x="2"/> de <ph x="1"/>',
            ("{1} of {2}", "{2} de {1}"),
            ("{1} of {2}", "{1} de {2}"),
        ),
        (
            '<bpt i="1" x="2"/>a<ept i="1"/> <bpt i="2" x="1"/>b<ept i="2"/><ph/>',
            '<bpt i="1" x="1"/>b<ept i="1"/> <bpt i="2" x="2"/>a<ept i="2"/><ph/>',
            ("{2}a{3} {1}b{4}{5}", "{1}b{4} {2}a{3}{5}"),
            ("{1}a{2} {3}b{4}{5}", "{1}b{2} {3}a{4}{5}"),
        ),
    ],
)
def test_a_memorys_codes_are_numbered_by_x(tmp_path, source, target, now, earlier):
    sides = f'<tuv lang="en"><seg>{source}</seg></tuv><tuv lang="fr"><seg>{target}</seg></tuv>'
    text = f"<tmx><body><tu>{sides}</tu></body></tmx>"
    assert pairs(tmp_path / "a.tmx", text, 3) == [now]
    assert pairs(tmp_path / "a.tmx", text, 2) == [earlier]
