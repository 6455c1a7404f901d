"""The names of languages in catalogues, models and prefixes."""

import pytest

from scrimp.cli import main
from scrimp.text.documents.formats._locales import differ, tag_of, with_prefix
from tests.pretrained.folders import build


def test_names_become_standard_tags():
    tags = {"French": "fr", "deu_Latn": "de", "kor_Hang": "ko", "cmn_Hans": "zh-Hans"}
    tags |= {"pob": "pt-BR", "sr@latin": "sr-Latn", "es_419": "es-419", "de_DE.UTF-8": "de-DE"}
    tags |= {"Wolof": "wo", "cebuano": "ceb", "Cebuano_PH": "ceb-PH", "Ga": "ga"}
    tags |= dict.fromkeys(["src", "tgt", "trg", "xx", "und", "", "LANGUAGE", "fr\n"])
    assert {name: tag_of(name) for name in tags} == tags


def test_only_another_language_or_script_differs():
    same = [("fr", "fr_CA"), ("zh", "zh_TW"), ("no", "nb_NO"), ("de_DE", "de_AT"), ("tgt", "de")]
    other = [("fr", "de"), ("zh_CN", "zh_TW"), ("srp_Cyrl", "sr@latin"), ("nn", "nb")]
    assert [pair for pair in same + other if differ(*pair)] == other


@pytest.mark.parametrize(
    ("direction", "prefix", "expected"),
    [
        (("src", "tgt"), "translate English to French: ", ("en", "fr")),
        (("src", "tgt"), "Translate it into German from French:", ("fr", "de")),
        (("en", "fr-CA"), "translate English to French: ", ("en", "fr-CA")),
        (("en", "de"), "translate English to French: ", ("en", "fr")),
        (("src", "tgt"), "<2pt_BR> ", ("src", "pt-BR")),
        (("en", "tgt"), ">>fra<< ", ("en", "fr")),
        (("src", "tgt"), "polish this, to be short: ", ("src", "tgt")),
    ],
)
def test_a_prefix_may_name_the_languages(direction, prefix, expected):
    assert with_prefix(direction, prefix) == expected


def test_a_catalogue_for_another_language_than_the_prefixs_is_refused(tmp_path, capsys):
    model = build(tmp_path / "t5", "t5")
    (path := tmp_path / "a.po").write_text('msgid ""\nmsgstr "Language: de\\n"\n')
    command = ["translate", str(model), "--input", str(path), "--device", "cpu", "--prefix"]
    assert main([*command, "translate English to French: "]) == 2
    assert "a translation to de, but this one is to fr" in capsys.readouterr().err
    assert main([*command, "translate English to German: "]) == 0
