import pytest
import sentencepiece

import scrimp
from scrimp.cli import main
from tests.support import run_python, toy_config, write_halves

ctranslate2 = pytest.importorskip("ctranslate2")


def export(run, out, *flags):
    return main(["export", str(run), "--format", "ctranslate2", "--out", str(out), *flags])


def served(folder, lines, **options):
    subwords = sentencepiece.SentencePieceProcessor(str(folder / "vocab.model"))
    sources = subwords.encode(lines, out_type=str)
    results = ctranslate2.Translator(str(folder)).translate_batch(sources, beam_size=1, **options)
    return [subwords.decode(result.hypotheses[0]) for result in results]


def test_the_export_translates_as_we_do_and_int8_is_smaller(trained, tmp_path):
    lines = (trained.parent / "valid.en").read_text().splitlines()
    ours, sizes = scrimp.Translator.load(trained).translate(lines, beam=1, raw=True), []
    for flags in ([], ["--quantization", "int8"]):  # the second replaces the first
        assert export(trained, tmp_path, *flags) == 0
        assert sum(map(str.__eq__, served(tmp_path, lines), ours)) >= len(lines) - bool(flags)
        sizes.append((tmp_path / "model.bin").stat().st_size)
    assert sizes[1] < sizes[0] - 50_000
    assert len(list(tmp_path.iterdir())) == 4


def test_int8_does_not_saturate_on_a_cpu_without_vnni(trained, tmp_path, monkeypatch):
    script = """
import sys, ctranslate2, numpy as np
sources = [["▁" + word for word in line.split()] for line in sys.stdin]
targets = [[word.upper() for word in source] for source in sources]
exact, rounded = (
    np.concatenate([r.log_probs for r in ctranslate2.Translator(f).score_batch(sources, targets)])
    for f in sys.argv[1:]
)
print(np.abs(exact - rounded).mean())
"""
    monkeypatch.setenv("CT2_USE_MKL", "0")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # oneDNN reads it once, so use a child
    folders = [tmp_path / kind for kind in ("float32", "int8")]
    for folder in folders:
        assert export(trained, folder, "--quantization", folder.name) == 0
    lines = (trained.parent / "valid.en").read_bytes()
    assert float(run_python("-c", script, *folders, stdin=lines).out) < 0.02


def test_one_direction_of_an_untrained_model_with_its_own_layers_and_embeddings(tmp_path, capsys):
    untied = {"share_lang_emb": False, "share_decpro_emb": False, "share_enc": 0, "share_dec": 1}
    sizes = {"n_dec_layers": 2, "dim": 15, "heads": 3, "steps": 2, "lr": 0.5}
    config = toy_config(tmp_path, **write_halves(tmp_path, 30), **untied, **sizes)
    run, out = scrimp.train(config).folder, tmp_path / "served"
    assert export(run, out) == 2
    assert "--from and --to" in capsys.readouterr().err
    assert export(run, out, "--from", "xx") == 0
    lines = [*config.valid[1].read_text().splitlines(), "unseen"]
    ours = scrimp.Translator.load(run).translate(lines, beam=1, source="xx", raw=True)
    assert served(out, lines, max_decoding_length=9) == [" ".join(o.split()[:9]) for o in ours]


def test_what_cannot_be_exported_or_written_is_refused_with_the_reason(trained, tmp_path, capsys):
    run = scrimp.train(toy_config(tmp_path, arch="gru", steps=1)).folder
    assert export(run, tmp_path / "out") == 2
    assert "only Transformers" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    (tmp_path / "config.json").write_text("{}")
    assert export(trained, tmp_path) == export(trained, tmp_path / "config.json") == 2
    assert (tmp_path / "config.json").read_text() == "{}"
