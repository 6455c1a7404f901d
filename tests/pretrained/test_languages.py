"""The names that people give languages, and each family's codes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB

from scrimp import InputError
from scrimp.backends.huggingface.tokenizing._languages import (
    bare,
    code_for,
    is_same_language,
)

MARIAN = [">>fra<<", ">>fr_CA<<", ">>cmn_Hans<<", ">>cmn_Hant<<", ">>por<<", ">>pt_BR<<"]
PORTUGUESE = [">>pob<<", ">>por<<"]
ROMANCE = [">>pt<<", ">>pt_br<<", ">>pt_BR<<", ">>pt_PT<<", ">>es<<", ">>es_MX<<"]
CHINESE = [f">>{code}<<" for code in ("cmn", "cmn_Hans", "cmn_Hant", "yue", "yue_Hans", "zho")]
OLDER_CHINESE = [">>zh<<", ">>zh_CN<<", ">>zh_TW<<"]
SCRIPTS = [f">>{code}<<" for code in ("srp", "srp_Cyrl", "srp_Latn", "jpn", "jpn_Hira", "zht")]
M2M = [f"__{code}__" for code in M2M100["m2m100"]]


@pytest.mark.parametrize(
    ("codes", "pairs"),
    [
        (NLLB, "fr:fra_Latn FR-ca:fra_Latn french:fra_Latn ger:deu_Latn ar:arb_Arab fa:pes_Arab"),
        (NLLB, "zh-TW:zho_Hant zh_CN:zho_Hans zh-Hans:zho_Hans nb:nob_Latn ms:zsm_Latn"),
        (NLLB, "wolof:wol_Latn Cebuano:ceb_Latn"),
        (NLLB, "sw:swh_Latn tl:tgl_Latn FRA-LATN:fra_Latn he:heb_Hebr en_XX:eng_Latn"),
        (MBART, "fr:fr_XX fra_Latn:fr_XX de:de_DE zh:zh_CN pt-BR:pt_XX"),
        (M2M, "fr:__fr__ fra:__fr__ zh-CN:__zh__ __de__:__de__"),
        (MARIAN, "fr:>>fra<< fr-CA:>>fr_CA<< fr-BE:>>fra<< zh-TW:>>cmn_Hant<< pt:>>por<<"),
        (PORTUGUESE, "pt-BR:>>pob<< PT_br:>>pob<< pt:>>por<< pt-PT:>>por<< portuguese:>>por<<"),
        (ROMANCE, "pt-BR:>>pt_BR<< pt-AO:>>pt<< es-mx:>>es_MX<< es-CL:>>es<<"),
        (CHINESE, "zh-CN:>>cmn_Hans<< zh-SG:>>cmn_Hans<< zh-Hans:>>cmn_Hans<< zh:>>zho<<"),
        (CHINESE, "zh-TW:>>cmn_Hant<< zh-HK:>>cmn_Hant<< yue-CN:>>yue_Hans<< cmn:>>cmn<<"),
        (OLDER_CHINESE, "zh-Hans:>>zh_CN<< zh-Hant:>>zh_TW<< zh-HK:>>zh_TW<< chinese:>>zh<<"),
        (SCRIPTS, "sr-RS:>>srp_Cyrl<< sr-ME:>>srp_Latn<< ja-JP:>>jpn<< zh-TW:>>zht<<"),
        (NLLB, "ko-KR:kor_Hang ja-JP:jpn_Jpan pt-BR:por_Latn sr-RS:srp_Cyrl fa-AF:prs_Arab"),
        (MBART, "de-AT:de_DE ar-EG:ar_AR zh-SG:zh_CN zh-Hans:zh_CN"),
    ],
)
def test_a_name_finds_its_code(codes, pairs):
    expected = dict(pair.split(":") for pair in pairs.split())
    assert {name: code_for(name, codes) for name in expected} == expected


@pytest.mark.parametrize("codes", [NLLB, MBART, M2M, MARIAN, PORTUGUESE, ROMANCE, CHINESE])
def test_every_code_finds_itself(codes):
    assert [code_for(bare(code), codes) for code in codes] == list(codes)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("zh", "zho_Hant"),
        ("sr-Latn", "srp_Cyrl"),
        ("fra_Ltan", "fra_Latn"),
        ("no", "nob_Latn"),
        ("myv_Cyrl", "--add-language"),
    ],
)
def test_a_name_that_is_unknown_or_ambiguous_gets_the_near_matches(name, shown):
    with pytest.raises(InputError, match=shown):
        code_for(name, NLLB)


@pytest.mark.parametrize(
    ("name", "codes", "shown"),
    [
        ("zh-TW", MBART, "zh_CN"),
        ("zh-HK", M2M, "zh"),
        ("zh-CN", [">>cmn_Hant<<"], "cmn_Hant"),
        ("pa-PK", NLLB, "pan_Guru"),
        ("sr-ME", NLLB, "srp_Cyrl"),
    ],
)
def test_a_territory_never_gets_another_script(name, codes, shown):
    with pytest.raises(InputError, match=f"nearest are {shown}"):
        code_for(name, codes)


def test_a_model_without_codes_is_not_taken_for_one_of_another_script():
    assert is_same_language("zh-TW", "zho")
    assert not is_same_language("zh-TW", "zh-CN")


@given(st.text("abfrLatn_-<>X1é ", max_size=12) | st.sampled_from(NLLB).map(str.upper))
def test_any_name_gives_a_code_or_a_refusal(name):
    try:
        assert code_for(name, NLLB) in NLLB
    except InputError:
        assert name not in map(str.upper, NLLB)
