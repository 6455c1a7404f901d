"""Whole runs with several directions, or with no pairs."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import scrimp
from scrimp.backends.native._trainer import NativeTrainer
from scrimp.cli import main
from scrimp.memory._workspace import Workspace
from scrimp.tasks.translation.inference._lines import LineTranslator
from scrimp.text._vocabulary import Vocabulary
from tests.reference import reference_of
from tests.support import events, last_checkpoint, toy_config, write_halves, write_pairs
from tests.translation.outcomes import outcome, train_until


@pytest.fixture
def mono(tmp_path):
    return toy_config(tmp_path, **write_halves(tmp_path), lambda_xe_otfd=1, steps=4)


def watch(monkeypatch, method):
    """The arguments and the result of each call of one of the backend's methods."""
    real, calls = getattr(NativeTrainer, method), []

    def spy(*args):
        calls.append((*args, real(*args)))
        return calls[-1][-1]

    monkeypatch.setattr(NativeTrainer, method, spy)
    return calls


@pytest.mark.slow
def test_it_learns_to_translate_with_no_pairs(mono):
    schedule = {"lambda_xe_otfd": "0:0,280:0,281:1", "steps": 340, "warmup": 30, "cooldown": 0.3}
    config = replace(mono, **schedule, lr=0.01, dropout=0.0, batch_tokens=160, word_shuffle=0)
    result = scrimp.train(replace(config, valid_every=999, save_every=999))
    assert min(scores["bleu"] for scores in result.best["directions"].values()) > 75
    english, respelled = (path.read_text().splitlines() for path in config.valid)
    found = scrimp.Translator.load(result.folder).translate(english, target="xx")
    assert (
        sum(map(str.__eq__, found, respelled)) >= 8 > 2 * sum(map(str.__eq__, english, respelled))
    )


@pytest.mark.slow
def test_one_model_writes_the_language_that_is_asked_for(tmp_path, capsys):
    files = write_pairs(tmp_path, "few", [1 + n % 3 for n in range(600)], words=6)
    english, german = files[0].read_text().splitlines(), tmp_path / "train.de"
    german.write_text(files[0].read_text().title())
    config = toy_config(tmp_path, steps=150, lr=0.02, dropout=0.0, cooldown=0.5, save_every=999)
    scrimp.train(replace(config, train=[*files, files[0], german], valid=(), batch_tokens=128))

    translator = scrimp.Translator.load(config.out)
    assert translator.directions == [("en", "fr"), ("en", "de")]
    assert translator.translate(english[:1], target="fr") == [english[0].upper()]
    run, text = str(config.out), tmp_path / "line"
    text.write_text(english[0])
    assert main(["translate", run, "--input", str(text), "--from", "en", "--to", "de"]) == 0
    assert capsys.readouterr().out == f"{english[0].title()}\n"
    assert main(["score", run, "--test", str(files[0]), str(german), "--json", "--beam=1"]) == 0
    assert json.loads(capsys.readouterr().out)["chrf"] > 70
    for flags, message in (([], "Choose with --from and --to"), (["--from", "fr"], "--from fr")):
        assert main(["translate", run, *flags]) == 2
        assert message in capsys.readouterr().err


def test_an_update_is_the_weighted_sum_of_the_active_objectives(mono, monkeypatch):
    @torch.enable_grad()
    def checked(backend, tasks, *rest):
        losses, expected = real(backend, tasks, *rest), 0
        for task, loss in zip(tasks, losses, strict=True):
            reference = reference_of(backend.model.toward(task.direction))
            mean = reference.summed_loss(task.batch, 0.1) / task.batch.target_tokens
            (task.weight * mean).backward()
            expected += reference.flat_grads()
            assert loss == pytest.approx(mean.item(), rel=1e-5)
        assert_close(backend.model.weights.grads, expected.float(), rtol=1e-4, atol=1e-5)
        seen.append([(*task.direction, task.weight, len(task.batch.targets)) for task in tasks])
        tokens.append(sum(task.batch.target_tokens for task in tasks))
        return losses

    real, seen, tokens = NativeTrainer.compute_gradients, [], []
    monkeypatch.setattr(NativeTrainer, "compute_gradients", checked)
    weights = {"lambda_xe_mono": "0:1,2:0", "lambda_xe_otfd": "2:2,3:0", "word_swap": 0}
    config = replace(
        mono, **weights, dropout=0.0, batch_tokens=None, batch_sentences=3, share_dec=0
    )
    updates = events(scrimp.train(replace(config, steps=3, valid=())).folder)
    back = [("xx", "en", 2, 3), ("en", "xx", 2, 3)]
    assert seen == [[("en", "en", 0.5, 3), ("xx", "xx", 0.5, 3), *back], back]
    assert [update["target_tokens"] for update in updates] == [*tokens, 0]
    assert list(updates[0]["losses"]) == ["en", "xx", "en-xx-en", "xx-en-xx"]


def test_a_model_that_never_ends_writes_each_sentences_own_limit(mono, monkeypatch):
    def endless(backend, sources, direction, limits, beam, banned):
        return real(backend, sources, direction, limits, beam, [*banned, backend.tokenizer.end])

    real = NativeTrainer.search
    monkeypatch.setattr(NativeTrainer, "search", endless)
    calls = watch(monkeypatch, "compute_gradients")
    scrimp.train(replace(mono, steps=1, word_dropout=1.0, batch_tokens=3000))
    (_, tasks, *_, losses), vocabulary = calls[0], read_vocabulary(mono)
    assert all(map(math.isfinite, losses))
    for task in tasks[2:]:
        sources, targets = task.batch.lengths()
        assert [n - 1 for n in sources] == [int(1.5 * (n - 1)) + 10 for n in targets]
    assert vocabulary.decode([i for s in tasks[3].batch.sources for i in s.tolist()]).islower()


def read_vocabulary(config):
    return Vocabulary((config.out / "vocab.model").read_bytes(), "word")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["transformer", "gru"])
def test_with_fixed_generated_text_micro_batches_give_the_same_update(mono, monkeypatch, arch):
    config = replace(mono, arch=arch, batch_tokens=1500, steps=2, dropout=0.3, share_enc=0)
    with monkeypatch.context() as patch:
        searches = watch(patch, "search")
        scrimp.train(config)
    real, replayed = Workspace._allocate, (call[-1] for call in searches)
    monkeypatch.setattr(NativeTrainer, "search", lambda *_: next(replayed))
    monkeypatch.setattr(Workspace, "_allocate", lambda w, n: real(w, n if n < 2**22 else 2**60))
    scrimp.workspace().release()
    low = scrimp.train(replace(config, out=f"{config.out} small")).folder
    assert_close(*(load_file(last_checkpoint(run)) for run in (low, config.out)), rtol=0, atol=2e-4)


@pytest.mark.parametrize("optimizer", ["adamw8bit", "adafactor"])
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(mono, optimizer):
    config = replace(mono, steps=6, optimizer=optimizer, share_lang_emb=False)
    whole = scrimp.train(replace(config, out=f"{config.out} whole")).folder
    train_until(config, 5)
    assert outcome(scrimp.train(config).folder) == outcome(whole)
    config.mono[1].write_text("changed")
    with pytest.raises(scrimp.InputError, match=r"half\.xx changed"):
        scrimp.train(config)


def test_with_no_pairs_at_all_the_round_trip_scores_and_copying_counts_nothing(mono, monkeypatch):
    fakes = iter([lambda line: line, str.swapcase, lambda line: "x"])

    def translate(translator, lines, direction):
        return list(map(fake[0], lines))

    def on_event(event):
        if event["event"] == "update":
            fake[:] = [next(fakes)]

    fake = []
    monkeypatch.setattr(LineTranslator, "greedy", translate)
    config = replace(mono, valid=(), valid_every=1, patience=1, steps=9)
    result = scrimp.train(config, on_event=on_event)
    scores = events(config.out, "validation")
    assert [event["bleu"] for event in scores] == pytest.approx([0, 100, 0], abs=3)
    assert list(scores[0]["directions"]) == ["en-xx-en", "xx-en-xx"]
    assert (result.best["step"], result.stopped_by) == (2, "patience")


@pytest.mark.parametrize("output", [True, False])
def test_vectors_initialise_the_embeddings(mono, tmp_path, caplog, output):
    word, file = mono.valid[0].read_text().split()[0], tmp_path / "words.vec"
    file.write_text(f"1 32\n{word}{' 3' * 32}\n")
    untied = {"share_encdec_emb": False, "share_decpro_emb": False, "sparse_emb": output}
    config = replace(mono, pretrained_emb=file, pretrained_out=output, lr=0, steps=1, **untied)
    weights = load_file(scrimp.train(config).folder / "model.safetensors")
    (subword,) = read_vocabulary(config).encode(word)
    for table, started in (("source", True), ("target", True), ("output", output)):
        assert (
            torch.allclose(weights[f"tables.{table}"][subword], torch.tensor(32**-0.5)) == started
        )
    assert "covers 3% of the 35 subwords. The rest" in caplog.text


def test_subwords_with_the_same_contexts_start_from_one_vector(mono):
    run = scrimp.train(replace(mono, lr=0, steps=1)).folder
    table, vocabulary = load_file(run / "model.safetensors")["tables.target"], read_vocabulary(mono)
    respelled = sorted({word for word in mono.mono[1].read_text().split() if word.isupper()})
    for word in respelled:
        assert torch.equal(*table[vocabulary.encode(f"{word} {word.lower()}")])
    assert len(table.unique(dim=0)) == len(table) - len(respelled) < len(table)


@pytest.mark.slow
def test_languages_with_nothing_in_common_and_one_language_alone_still_train(mono, tmp_path):
    (tmp_path / "one.zh").write_text("日本語\n\n")
    for name, files in (("two", [mono.mono[0], tmp_path / "one.zh"]), ("one", mono.mono[:1])):
        config = replace(mono, mono=files, valid=(), out=tmp_path / name, steps=1, tokens="char")
        scrimp.train(replace(config, vocab_size=30, max_len=20, n_dec_layers=1))
        assert math.isfinite(events(config.out)[0]["loss"])


def test_a_run_that_starts_again_the_other_way_reads_its_text_the_other_way(tmp_path):
    config = toy_config(tmp_path, para_directions="fr-en", steps=1)
    train_until(replace(config, para_directions=None), 1)
    fresh = scrimp.train(replace(config, out=tmp_path / "fresh")).folder
    assert outcome(scrimp.train(config).folder) == outcome(fresh)
    assert list(events(fresh, "validation")[0]["directions"]) == ["fr-en"]
    assert scrimp.train(replace(config, share_enc=1, lambda_xe_para=1, steps=2)).steps == 2


def test_text_and_objectives_that_will_never_be_used_are_named(mono, caplog):
    config = replace(mono, steps=1, lambda_xe_otfd=None, valid=(), word_swap=0)
    with pytest.raises(scrimp.InputError, match="weight of 0 in all 1 updates"):
        scrimp.train(replace(config, lambda_xe_mono=0))
    scrimp.train(replace(config, mono_directions="en", pivo_directions="en-xx-en"))
    assert "No objective reads the xx text" in caplog.text
    assert "before en-xx-en begins" in caplog.text


def test_empty_back_translations_and_total_word_dropout_give_a_finite_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(
        NativeTrainer, "search", lambda _, sources, *rest: [[(0.0, [])] for _ in sources]
    )
    settings = write_halves(tmp_path, 30) | {"lambda_xe_otfd": 1, "word_dropout": 1.0}
    (update,) = events(scrimp.train(toy_config(tmp_path, steps=1, word_swap=0, **settings)).folder)
    assert len(update["losses"]) == 4
    assert all(0 < loss < 10 for loss in update["losses"].values())
