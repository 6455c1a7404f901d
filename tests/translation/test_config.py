import tomllib
from contextlib import suppress
from dataclasses import fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scrimp import InputError, TrainConfig
from scrimp.settings._config_file import config_from
from scrimp.settings._resolve import resolve
from scrimp.settings._text_files import TextFiles
from tests.support import as_toml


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
        ({"train": 7}, "list of up to"),
        ({"train": ["a.en"]}, "in pairs"),
        ({"batch_tokens": 9, "batch_sentences": 9}, "Give one"),
        ({"share_lang_emb": False, "share_output_emb": True}, "contradicts"),
        ({"share_decpro_emb": True, "share_output_emb": False}, "contradicts"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(TrainConfig(**settings))


@pytest.mark.parametrize(
    ("untied", "embeddings"),
    [
        ([], {"target"}),
        (["encdec"], {"source", "target"}),
        (["lang"], {"source", "target"}),
        (["decpro"], {"target", "output"}),
        (["output"], {"target", "output"}),
        (["encdec", "decpro"], {"source", "target", "output"}),
    ],
)
def test_sharing_flags_decide_the_embeddings(untied, embeddings):
    config = resolve(TrainConfig(**{f"share_{name}_emb": False for name in untied})).config
    names = resolve(config).spec(100).shapes
    assert {name.removeprefix("tables.") for name in names if "tables" in name} == embeddings


@given(st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=2), st.floats(0, 9))
def test_written_settings_read_back(name, rate):
    config = TrainConfig(out=f"/x{name}", lr=rate, memory=5, train=["/a.en", "de:/b"])
    saved = tomllib.loads(as_toml(config))
    assert (saved.pop("format_version"), saved.pop("text_rules")) == (5, 3)
    assert TrainConfig(**saved | {"valid": (), "mono": ()}) == config


def test_flags_beat_the_file_and_what_it_implied(tmp_path):
    (tmp_path / "c.toml").write_text(as_toml(resolve(TrainConfig(seed=7, warmup=3)).config))
    flags = {"warmup": 9, "preset": "tiny", "batch_sentences": 4, "share_output_emb": False}
    config = resolve(config_from(tmp_path / "c.toml", flags)).config
    assert (config.seed, config.warmup, config.dim, config.batch_tokens) == (7, 9, 128, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes("train = 'D:\\é.tsv'\r\nvocab-size = 9".encode(encoding))
    assert config_from(tmp_path / "c.toml", {}) == TrainConfig(train="D:\\é.tsv", vocab_size=9)


def test_files_of_a_run_from_before_tabular_files_stay_plain_text(tmp_path):
    paths = [tmp_path / name for name in ("a.tsv", "b.tsv")]
    for path in paths:
        path.write_text("1\tOne line.\n")
    (tmp_path / "c.toml").write_text(f"format_version = 2\ntrain = {list(map(str, paths))}")
    for _ in range(2):
        config = config_from(tmp_path / "c.toml", {})
        assert list(TextFiles(config).train) == [("1 One line.",) * 2]
        (tmp_path / "c.toml").write_text(as_toml(config))


VALUES = st.recursive(
    st.booleans() | st.integers(-2, 2**70) | st.floats() | st.text("a1,:-.\0 B", max_size=6),
    lambda inner: st.lists(inner, max_size=3),
)


def test_any_values_are_settings_that_can_be_saved_or_an_input_error():
    accepted, likely = [], st.sampled_from([1, 2, 0.5, True, False])

    @settings(max_examples=300)
    @given(
        st.dictionaries(
            st.sampled_from([f.name for f in fields(TrainConfig)]), likely | VALUES, max_size=2
        )
    )
    def check(values):
        with suppress(InputError):
            assert "format_version" in tomllib.loads(as_toml(resolve(TrainConfig(**values)).config))
            accepted.extend(values)

    check()
    assert len(set(accepted)) >= 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nvocab-sise = 5", "line 2: .*Did you mean vocab_size"),
        ('\n\ndim = "wide"', "line 3: --dim must be"),
        ("memory = 1GiB", "line 1"),
        ("format_version = 99", "Upgrade"),
        ("seed = 1\n[model]\ndim = 8", r"line 2: .*Remove the heading \[model\]"),
        ("\n" + "a." * 300_000 + "a = 1", "line 2: .*64 parts"),
        ("seed = " + "[" * 300_000, "nested too deeply"),
        ("# a note\n" * 200_000, "1,048,576 characters"),
        ("n_enc_layers = 1_000_000", "line 1: .*from 1 to 1000"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=rf"c\.toml.*{message}"):
        config_from(tmp_path / "c.toml", {})


def test_making_a_config_opens_no_file(tmp_path):
    (tmp_path / "pairs.tmx").write_text("not a translation memory")
    config = TrainConfig(train=tmp_path / "pairs.tmx")
    with pytest.raises(InputError, match=r"pairs\.tmx"):
        resolve(config)


@pytest.mark.parametrize("name", ["dropout", "weight_decay", "cooldown"])
def test_a_given_value_beats_the_preset_even_if_it_is_the_usual_one(name):
    usual = getattr(resolve(TrainConfig()).config, name)
    assert getattr(resolve(TrainConfig(preset="tiny")).config, name) != usual
    assert getattr(resolve(TrainConfig(preset="tiny", **{name: usual})).config, name) == usual
