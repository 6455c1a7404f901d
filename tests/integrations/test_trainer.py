"""The Hugging Face plug-in against the stock trainers."""

import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.testing import assert_close

import scrimp
from scrimp.integrations.transformers import Seq2SeqTrainer, Trainer
from tests.support import ROOT, run_python
from tests.train_step.evaluating import two_rows_at_a_time
from tests.train_step.hugging_face import build, uneven_batch
from tests.train_step.optimizers import Lion
from tests.train_step.placements import offload_as, values_of
from tests.train_step.plain import force


@pytest.fixture
def data():
    batches = [uneven_batch() for _ in range(8)]
    rows = [{k: v[row] for k, v in batch.items()} for batch in batches for row in (0, 1, 3, 4)]
    return [row | {"decoder_input_ids": row["input_ids"].roll(1)} for row in rows]


def arguments(folder, batch=8, accumulation=1, **changes):
    settings = {"max_steps": 10, "logging_steps": 1, "warmup_steps": 2, "learning_rate": 0.003}
    settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    return hf.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        **settings | changes,
    )


def for_model(data, model):
    unwanted = () if model.config.is_encoder_decoder else ("decoder_input_ids",)
    return [{k: v for k, v in row.items() if k not in unwanted} for row in data]


def logged(trainer):
    history = [event for event in trainer.state.log_history if "loss" in event]
    return [[event[key] for key in ("loss", "grad_norm", "learning_rate")] for event in history]


def focal(outputs, labels, num_items_in_batch):
    each = F.cross_entropy(outputs.logits.mT, labels, reduction="none")
    return (each * (1 - (-each).exp())).sum() / num_items_in_batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("t5", ""),
        ("bart", "smoothing"),
        ("gpt2", "lora"),
        ("capped", "smoothing"),
        pytest.param("t5", "focal", marks=pytest.mark.slow),
        pytest.param("gpt2", "smoothing", marks=pytest.mark.slow),
        pytest.param("llama", "", marks=pytest.mark.slow),
    ],
)
def test_accumulation_logs_what_the_stock_trainer_does_on_the_doubled_batch(
    tmp_path, monkeypatch, data, name, case
):
    force(monkeypatch, 2)
    model = build(name)
    if case == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
    common = {
        "train_dataset": for_model(data, model),
        "compute_loss_func": focal if case == "focal" else None,
    }
    smoothing = {"label_smoothing_factor": 0.1 * (case == "smoothing")}
    stock = hf.Trainer(copy.deepcopy(model), arguments(tmp_path, **smoothing), **common)
    stock.train()
    ours = Trainer(model, arguments(tmp_path, 4, 2, **smoothing), **common, memory="90%")
    ours.train()
    assert len(logged(ours)) == 10
    assert_close(logged(ours), logged(stock), rtol=2e-4, atol=0)
    assert ours.plan.micro_batches == (2, 2)
    assert ours.plan.chunked_loss == (case != "focal")


@pytest.mark.slow
def test_callbacks_saving_and_resuming(tmp_path, monkeypatch, data):
    class Counting(hf.TrainerCallback):
        steps = 0

        def on_optimizer_step(self, *_, **__):
            self.steps += 1

    def train(resume=None):
        settings = arguments(tmp_path, 4, 3, max_steps=5, save_strategy="steps", save_steps=2)
        trainer = Trainer(
            copy.deepcopy(model), settings, train_dataset=data, callbacks=[counting], memory="90%"
        )
        trainer.train(resume)
        return trainer.model.state_dict()

    force(monkeypatch, 2)
    model, counting = build("t5"), Counting()
    assert_close(train(), train(str(tmp_path / "checkpoint-2")))
    assert counting.steps == 5 + 3


@pytest.mark.parametrize("case", ["loss", "logits", "preprocessed", "generated"])
def test_evaluation_gives_the_stock_loss_and_predictions(tmp_path, monkeypatch, data, case):
    def metrics(found):
        seen.append((found.predictions, found.label_ids))
        return {"rows": len(found.label_ids)}

    force(monkeypatch, 3)
    two_rows_at_a_time(monkeypatch)
    model, seen, results = build("bart"), [], []
    settings = {"predict_with_generate": case == "generated", "generation_max_length": 6}
    common = {"eval_dataset": data[:13], "compute_metrics": None if case == "loss" else metrics}
    if case == "preprocessed":
        common["preprocess_logits_for_metrics"] = lambda logits, labels: logits[0].argmax(-1)
    for kind, extra in ((hf.Seq2SeqTrainer, {}), (Seq2SeqTrainer, {"memory": "90%"})):
        trainer = kind(
            model, arguments(tmp_path, **settings, label_smoothing_factor=0.1), **common, **extra
        )
        results.append(trainer.evaluate())
    assert results[1]["eval_loss"] == pytest.approx(results[0]["eval_loss"], rel=1e-5)
    if case != "loss":
        assert results[1]["eval_rows"] == 13
        assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_predictions_that_cannot_fit_are_refused_at_the_first_batch(tmp_path, data):
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            assert index < 100
            return data[0]

    trainer = Trainer(build("t5"), arguments(tmp_path), compute_metrics=np.mean, memory="90%")
    with pytest.raises(scrimp.BudgetTooSmall, match="preprocess_logits_for_metrics"):
        trainer.evaluate(Endless())


@pytest.mark.downloads
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_t5_small_trains_inside_its_budget(framework):
    done = run_python(ROOT / "bench/plug_ins.py", framework, "--side", "ours")
    print(f"Peak: {done.peak_bytes >> 20} MiB")
    assert done.peak_bytes <= 2.5 * 2**30


@pytest.mark.slow
def test_an_offloaded_run_equals_the_stock_one_and_they_resume_each_other(
    device, tmp_path, monkeypatch, scratch, data
):
    def trained(kind, name, checkpoint=None, **options):
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "adam_epsilon": 1e-4}
        settings |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        settings |= {"use_cpu": device.type == "cpu", "max_grad_norm": 0.01}
        trainer = kind(
            copy.deepcopy(model),
            arguments(tmp_path / name, **settings),
            train_dataset=rows,
            eval_dataset=rows[:8],
            **options,
        )
        trainer.train(checkpoint and str(tmp_path / checkpoint / "checkpoint-2"))
        return trainer, (logged(trainer), values_of(trainer.model))

    if device.type == "cuda" and not torch.version.cuda:
        pytest.skip("transformers does not take the stand-in for a GPU")
    offload_as(monkeypatch, device, chunks=2, host=True)
    model, budget = build("llama"), {"memory": "90%", "offload": scratch}
    rows = for_model(data, model)
    _, expected = trained(hf.Trainer, "stock")
    ours, found = trained(Trainer, "ours", **budget)
    assert set(ours.plan.offloaded) == {"weights", "gradients", "optimizer", "activations"}
    assert ours.plan.written_bytes > 3 * ours.plan.offloaded["weights"] or device.type == "cuda"
    resumed = trained(Trainer, "a", "stock", **budget)[1], trained(hf.Trainer, "b", "ours")[1]
    assert_close([found, *resumed], [expected] * 3, rtol=2e-4, atol=1e-6)


def test_dropout_follows_the_trainers_seed_in_any_budget(tmp_path, monkeypatch, data):
    def trained(micro_batches, seed):
        force(monkeypatch, micro_batches)
        settings = arguments(tmp_path, max_steps=2, warmup_steps=0, seed=seed, data_seed=0)
        trainer = Trainer(copy.deepcopy(model), settings, train_dataset=rows, memory="90%")
        trainer.train()
        assert len(trainer.plan.micro_batches) == micro_batches
        return logged(trainer)

    model = build("gpt2", dropout=0.3)
    rows = for_model(data, model)[:1] * 8
    assert_close(trained(4, seed=1), whole := trained(1, seed=1), rtol=1e-4, atol=0)
    assert trained(1, seed=2)[0] != pytest.approx(whole[0], rel=1e-4)


def test_bf16_weights_have_masters_that_a_checkpoint_keeps(tmp_path, data):
    def masters(resume=None):
        settings = arguments(
            tmp_path, max_steps=4, learning_rate=1e-5, save_strategy="steps", save_steps=2
        )
        rows = for_model(data, model)
        trainer = Trainer(copy.deepcopy(model), settings, train_dataset=rows, memory="90%")
        trainer.train(resume)
        gain = trainer.model.model.norm.weight
        assert gain.dtype == gain.grad_dtype == torch.bfloat16
        return trainer.optimizer.state[gain]["master_weight"]

    model = build("llama").bfloat16()
    unbroken = masters()
    assert (unbroken != 1).all() and unbroken.dtype == torch.float32
    assert torch.equal(masters(str(tmp_path / "checkpoint-2")), unbroken)


def test_a_step_that_failed_half_way_is_not_saved(tmp_path, data):
    model = build("llama")
    optimizers = Lion(model.parameters(), after_each=lambda: 1 / 0), None
    rows = for_model(data, model)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=rows, optimizers=optimizers)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    with pytest.raises(scrimp.ScrimpError, match="stopped half way"):
        trainer.save_model()
