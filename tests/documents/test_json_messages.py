"""JSON and ARB message files: locales and updates."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scrimp import InputError
from scrimp.text.documents.formats._json import NO_LOCALE
from tests.documents.catalogues import marked, translated

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize(
    ("to", "locale"),
    [("fr", "fr"), ("pt-BR", "pt_BR"), ("zho_Hant", "zh_Hant"), ("zh-Hant-HK", "zh_Hant_HK")],
)
@pytest.mark.parametrize("start", ['\n "@@locale": "en",', ""])
def test_an_arb_file_gets_its_locale(tmp_path, start, to, locale):
    result = translated(tmp_path / "a.arb", f'{{{start}\n "a": "Cat"\n}}', to=to)
    assert result.text == f'{{\n "@@locale": "{locale}",\n "a": "«Cat»"\n}}'


def test_a_locale_that_is_not_known_is_named(tmp_path):
    result = translated(tmp_path / "a.arb", '{\n"@@locale": "en"}', to="tgt")
    assert '"und"' in result.text and result.findings == [(2, NO_LOCALE, "@@locale")]


def test_an_arb_update_keeps_its_locale_and_refuses_another(tmp_path):
    path = tmp_path / "a.arb"
    new = '{"@@locale": "en", "a": "Cat", "@a": {}, "b": "Dog", "@b": {"description": "Pet"}}'
    result = translated(path, new, onto='{"@@locale": "fr_CA", "a": "Matou"}')
    expected = {"@@locale": "fr_CA", "a": "Matou", "b": "«Dog»", "@b": {"description": "Pet"}}
    assert json.loads(result.text) == expected
    with pytest.raises(InputError, match=r"out\.arb asks for a translation to de"):
        translated(path, new, onto='{"@@locale": "de"}')
    with pytest.raises(InputError, match=r"a\.arb asks for a translation from de"):
        translated(path, new.replace('"en"', '"de"'))
    with pytest.raises(InputError, match=r"de\.json asks for a translation to de"):
        translated(tmp_path / "en.json", '{"a": "Cat"}', onto='{"b": "Hund"}', out="de")


@pytest.mark.parametrize(
    ("new", "old", "expected", "holds_all"),
    [
        ({"a": "A", "b": "B"}, {"b": "x", "c": "y"}, {"a": "«A»", "b": "x", "c": "y"}, True),
        ({"a": "A", "b": "B"}, {"a": "", "b": None}, {"a": "«A»", "b": "«B»"}, True),
        ({"a": "OK", "n": 1}, {"a": "OK", "n": 2}, {"a": "OK", "n": 2}, True),
        ({"a": ["A", "B"]}, {"a": ["x", ""]}, {"a": ["x", "«B»"]}, True),
        ({"a": ["A"]}, {"a": ["x", "y"]}, {"a": ["x", "y"]}, True),
        ({"a": ["A", "B"]}, {"a": ["x"]}, {"a": ["«A»", "«B»"]}, False),
        ({"a": "A", "b": "B"}, {"a": {"c": "x"}, "b": "y"}, {"a": "«A»", "b": "y"}, False),
    ],
)
def test_an_update_adds_only_what_the_file_lacks(tmp_path, new, old, expected, holds_all):
    result = translated(tmp_path / "a.json", json.dumps(new), onto=json.dumps(old, indent=0))
    assert json.loads(result.text) == expected and result.holds_earlier == holds_all


def test_a_copy_of_the_input_has_no_translations(tmp_path):
    assert translated(tmp_path / "a.json", '{"a": "A"}', onto='{"a": "A"}').sources == ["A"]


def test_deep_nesting_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 65: it is nested over 64 deep"):
        translated(tmp_path / "a.json", '{"a":\n' * 70 + "1" + "}" * 70)


TEXTS = st.text('ab é"\\\n{}[],:\u2028😀', max_size=5)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
FILES = st.dictionaries(TEXTS, VALUES, max_size=4)


def in_translation(value):
    if isinstance(value, dict):
        return {key: in_translation(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(in_translation, value))
    return marked(value) if isinstance(value, str) and value.strip() else value


@in_one_folder
@given(FILES, st.sampled_from([None, 0, 2, "\t"]), st.sampled_from(["\n", "\r\n"]), st.data())
def test_only_the_messages_change(tmp_path, messages, indent, ending, data):
    def saved(value):
        return json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", ending)

    expected = saved(in_translation(messages))
    assert translated(tmp_path / "a.json", saved(messages)).text == expected
    if indent is not None:
        kept = {key: "Relu" for key in messages if data.draw(st.booleans())}
        new = {key: "New" if key in kept else value for key, value in messages.items()}
        result = translated(tmp_path / "a.json", saved(new), onto=saved(kept) if kept else None)
        assert result.text == saved(in_translation(new) | kept)
