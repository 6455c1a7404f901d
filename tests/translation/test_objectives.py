"""From settings to objectives and shared weights."""

import math

import pytest

from scrimp import InputError, TrainConfig
from scrimp.settings._config_file import config_from
from scrimp.settings._resolve import resolve
from tests.support import as_toml

MONO = {"mono": ["a.en", "a.fr"]}
THREE = {"train": ["a.en", "a.fr", "b.en", "b.de"]}
JOB = MONO | {"n_enc_layers": 4, "n_dec_layers": 4, "dim": 512, "ffn": 2048, "heads": 8}
JOB |= {"share_enc": 3, "share_dec": 3, "share_encdec_emb": False, "share_decpro_emb": False}


def names(settings):
    return set(resolve(TrainConfig(**settings)).spec(10).shapes)


@pytest.mark.parametrize(
    ("changes", "millions"),
    [
        ({}, 129.0),
        ({"share_encdec_emb": True}, 98.3),
        ({"share_encdec_emb": True, "share_decpro_emb": True}, 67.6),
        ({"n_enc_layers": 3, "n_dec_layers": 3, "share_enc": 2, "share_dec": 2}, 121.6),
    ],
)
def test_the_parameters_of_the_job_that_outgrew_its_card(changes, millions):
    shapes = resolve(TrainConfig(**JOB | changes)).spec(60_000).shapes.values()
    assert sum(map(math.prod, shapes)) == pytest.approx(millions * 1e6, rel=0.005)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (MONO, "en fr en-fr-en fr-en-fr"),
        ({"mono": ["a.txt", "b.txt"]}, "src tgt src-tgt-src tgt-src-tgt"),
        ({"mono": ["a.en", "b.en"]}, "en"),
        ({"train": ["a.en", "a.fr"], "mono": ["b.fr"]}, "en-fr fr-en fr fr-en-fr"),
        (THREE, "en-fr en-de"),
        (THREE | {"para_directions": "de-en, en-fr"}, "de-en en-fr"),
        (THREE | {"pivo_directions": "en-de-fr"}, "en-fr en-de en-de-fr"),
        (MONO | {"mono_directions": "", "pivo_directions": "fr-en-fr"}, "fr-en-fr"),
        ({"mono": ["pt-BR:a", "pt:b"], "pivo_directions": "pt-pt-BR-pt"}, "pt-BR pt pt-pt-BR-pt"),
    ],
)
def test_the_objectives_follow_from_the_files_and_read_back(tmp_path, settings, expected):
    config = resolve(TrainConfig(**settings)).config
    (tmp_path / "c.toml").write_text(as_toml(config))
    for each in (TrainConfig(**settings), config, config_from(tmp_path / "c.toml", {})):
        assert [objective.name for objective in resolve(each).objectives.all] == expected.split()
    assert resolve(config).config == config


@pytest.mark.parametrize(
    ("untied", "embeddings"),
    [
        ([], "target"),
        (["lang"], "target@en target@fr"),
        (["lang", "encdec"], "target@en target@fr source@en source@fr"),
        (["lang", "decpro"], "target@en target@fr output@en output@fr"),
        (["output"], "target output@en output@fr"),
        (["encdec", "decpro"], "source target output"),
    ],
)
def test_sharing_flags_decide_each_languages_embeddings(untied, embeddings):
    found = names(MONO | {f"share_{name}_emb": False for name in untied})
    expected = {f"tables.{name}" for name in [*embeddings.split(), "language@en", "language@fr"]}
    assert {name for name in found if name.startswith("tables")} == expected


@pytest.mark.parametrize("arch", ["transformer", "lstm"])
def test_the_last_encoder_layers_and_the_first_decoder_layers_are_shared(arch):
    found = names(MONO | {"arch": arch, "share_enc": 1, "share_dec": 2})
    own = {name[:9] for name in found if "@" in name and name[8].isdigit()}
    assert own == {"encoder.0", "encoder.1", "decoder.2"}
    lone = {"train": ["a.en", "a.fr"], "arch": arch}
    assert names(lone | {"share_enc": 0, "share_dec": 1}) == names(lone)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (MONO | {"share_enc": 4}, "--share-enc 4 .* 3 layers"),
        (MONO | {"share_dec": 5, "preset": "tiny"}, "--share-dec 5 .* 4 layers"),
        (MONO | {"pivo_directions": "fr-en-fr,en-de-en"}, "--pivo-directions has 'en-de-en'"),
        (MONO | {"pivo_directions": "en-fr"}, "--pivo-directions .* like en-fr-en"),
        (MONO | {"mono_directions": "de"}, "--mono-directions has 'de'"),
        (MONO | {"para_directions": "en-fr"}, "--para-directions .* --train"),
        (THREE | {"pivo_directions": "en-fr-en"}, "--pivo-directions .* --mono en:"),
        (MONO | {"lambda_xe_mono": 0, "lambda_xe_otfd": "0:0,9:0"}, "nothing to learn"),
        ({"mono": ["a.en", "b.txt"]}, "b.txt does not tell its language"),
        ({"train": [*THREE["train"], "c.en", "c.txt"]}, "c.txt does not tell its language"),
        (THREE | {"word_blank": 0.2}, "--word-blank .* --mono"),
        (THREE | {"lambda_xe_otfd": 1}, "--lambda-xe-otfd .* --mono"),
        (MONO | {"train": ["a.txt", "b.txt"]}, "a.txt does not tell its language"),
        ({"pretrained_out": True}, "--pretrained-emb"),
        *(
            ({"lambda_xe_otfd": weight}, "--lambda-xe-otfd must be")
            for weight in ("", "-1", "nan", True, "0:1,", "0:1,5", "5:1,5:0", "0:1:2", "0.5:1", "a")
        ),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(TrainConfig(**settings))
