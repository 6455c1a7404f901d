import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scrimp import InputError, TrainConfig
from scrimp.translation._config import resolved
from scrimp.translation._config_file import config_from, to_toml
from scrimp.translation._shape import model_spec


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 100, "heads": 8}, "--dim 100 .* --heads 8"),
        ({"dropout": 1.0}, "--dropout"),
        ({"lr": float("nan")}, "--lr"),
        ({"steps": 0}, "--steps"),
        ({"steps": True}, "--steps"),
        ({"preset": "huge"}, "tiny, small, base"),
        ({"memory": "512"}, "needs a unit"),
        ({"device": "gpu"}, "--device"),
        ({"encoding": "hex"}, "--encoding"),
        ({"train": "a.en"}, "list of files"),
        ({"train": ["a.en"]}, "in pairs"),
        ({"batch_tokens": 9, "batch_sentences": 9}, "Give one"),
        ({"share_lang_emb": False, "share_output_emb": True}, "contradicts"),
        ({"share_decpro_emb": True, "share_output_emb": False}, "contradicts"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        TrainConfig(**settings)


@pytest.mark.parametrize(
    ("untied", "tables"),
    [
        ([], {"target"}),
        (["encdec"], {"source", "target"}),
        (["lang"], {"source", "target"}),
        (["decpro"], {"target", "output"}),
        (["output"], {"target", "output"}),
        (["encdec", "decpro"], {"source", "target", "output"}),
    ],
)
def test_sharing_flags_decide_the_tables(untied, tables):
    config = resolved(TrainConfig(**{f"share_{name}_emb": False for name in untied}))
    names = model_spec(config, 100).shapes
    assert {name.removeprefix("tables.") for name in names if "tables" in name} == tables


@given(st.text(st.characters(codec="utf-8", exclude_characters="/"), min_size=2), st.floats(0, 9))
def test_written_settings_read_back(name, rate):
    config = TrainConfig(out=f"/x{name}", lr=rate, memory=5, train=["/a.en", "de:/b"])
    settings = tomllib.loads(to_toml(config))
    assert settings.pop("format_version") == 3
    assert TrainConfig(**settings | {"valid": (), "mono": ()}) == config


def test_flags_beat_the_file_and_what_it_implied(tmp_path):
    (tmp_path / "c.toml").write_text(to_toml(resolved(TrainConfig(seed=7, warmup=3))))
    flags = {"warmup": 9, "preset": "tiny", "batch_sentences": 4, "share_output_emb": False}
    config = resolved(config_from(tmp_path / "c.toml", flags))
    assert (config.seed, config.warmup, config.dim, config.batch_tokens) == (7, 9, 128, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nvocab-sise = 5", "line 2: .*Did you mean vocab_size"),
        ('\n\ndim = "wide"', "line 3: --dim must be"),
        ("memory = 1GiB", "line 1"),
        ("format_version = 99", "Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=rf"c\.toml.*{message}"):
        config_from(tmp_path / "c.toml", {})
