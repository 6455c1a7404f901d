"""The TRL trainers, and the mix-in for other trainers, against the stock ones."""

import copy
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from trl.trainer import utils

import scrimp
from scrimp.integrations import _trl_internals
from scrimp.integrations.transformers import Trainer
from scrimp.integrations.trl import DPOTrainer, SFTTrainer
from tests.support import on_ranks
from tests.train_step.hugging_face import LAYERS, LLAMA, SMALL
from tests.train_step.pieces import force_pieces
from tests.train_step.placements import offload_as, values_of

WORDS = [f"w{number}" for number in range(47)]
TIMES = "runtime", "per_second", "flos"
slow = pytest.mark.slow


def tokenizer():
    ids = {word: number for number, word in enumerate(["<p>", "<s>", "</s>", *WORDS])}
    inner = Tokenizer(models.WordLevel(ids, "<p>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<p>", eos_token="</s>")


def saved_model(folder, kind="llama", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **SMALL, **LLAMA, initializer_range=0.3, **settings)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    return str(folder / "model")


def texts(*columns, rows=26):
    rng = random.Random(0)

    def text():
        return " " + " ".join(rng.choices(WORDS, k=rng.randint(2, 9)))

    return Dataset.from_list([{name: text() for name in columns} for _ in range(rows)])


def settings(folder, steps=2, **changes):
    return {
        "output_dir": str(folder / "out"),
        "max_steps": steps,
        "logging_steps": 1,
        "learning_rate": 0.003,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
        "save_strategy": "no",
        "adam_epsilon": 1e-4,
    } | changes


def history(trainer):
    """Train and evaluate, and return all that was logged but the times."""
    trainer.train()
    trainer.evaluate()
    return [
        {name: value for name, value in event.items() if not name.endswith(TIMES)}
        for event in trainer.state.log_history
    ]


def trainers(method, folder, model, lora=False, ours=(), **changes):
    """Yield the stock trainer and then scrimp's. Each sets the seed when it is built."""
    is_sft = method == "sft"
    data = texts("prompt", "completion") if is_sft else texts("prompt", "chosen", "rejected")
    config = trl.SFTConfig if is_sft else trl.DPOConfig
    kinds = (trl.SFTTrainer, SFTTrainer) if is_sft else (trl.DPOTrainer, DPOTrainer)
    for kind, own in zip(kinds, ({}, {"memory": "90%", **dict(ours)}), strict=True):
        torch.manual_seed(0)
        yield kind(
            model=model,
            args=config(**settings(folder, **changes)),
            train_dataset=data,
            eval_dataset=data.select(range(6)),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
            **own,
        )


def assert_logs_as_stock(*args, **options):
    both = trainers(*args, **options)
    stock = next(both)
    expected = history(stock)
    ours = next(both)
    assert_close(history(ours), expected, rtol=3e-4, atol=2e-5)
    assert_close(values_of(ours.model), values_of(stock.model), rtol=1e-3, atol=2e-5)
    return ours


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sft", {}),
        pytest.param("dpo", {"lora": True, "steps": 10}, marks=slow),
        pytest.param("sft", {"lora": True, "loss_type": "dft", "steps": 10}, marks=slow),
        pytest.param("dpo", {"loss_type": ["aot", "sft"]}, marks=slow),
        pytest.param("dpo", {"precompute_ref_log_probs": True, "ld_alpha": 0.5}, marks=slow),
        pytest.param("dpo", {"use_weighting": True}, marks=slow),
    ],
)
def test_a_model_in_parts_logs_what_the_stock_trainer_does(method, options, tmp_path, monkeypatch):
    force_pieces(monkeypatch, rows=3)
    ours = assert_logs_as_stock(method, tmp_path, saved_model(tmp_path), **options)
    assert ours.plan.cached_rows == 3


@slow
def test_preference_pairs_go_in_parts_and_in_chunks(tmp_path, monkeypatch):
    force_pieces(monkeypatch, rows=3, positions=10)
    ours = assert_logs_as_stock("dpo", tmp_path, saved_model(tmp_path), steps=1)
    assert ours.plan.positions == 10


@slow
@pytest.mark.parametrize("lora", [False, True])
def test_packed_rows_go_in_chunks(lora, tmp_path, monkeypatch):
    force_pieces(monkeypatch, positions=8)
    model = saved_model(tmp_path, "gemma2", final_logit_softcapping=3.0)
    ours = assert_logs_as_stock("sft", tmp_path, model, lora, packing=True, max_length=32)
    assert ours.plan.positions == 8


@pytest.mark.parametrize("method", ["dpo", pytest.param("sft", marks=slow)])
def test_models_that_are_given_by_name_are_offloaded(method, tmp_path, monkeypatch):
    offload_as(monkeypatch, chunks=2)
    scratch = {"offload": tmp_path / "scratch"}
    ours = assert_logs_as_stock(method, tmp_path, saved_model(tmp_path), ours=scratch)
    assert ours.plan.offloaded["weights"]
    ids = torch.tensor([[5, 6, 7]])
    found = ours.generate(input_ids=ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(found, ours.model.generate(ids, max_new_tokens=4, do_sample=False))


@slow
def test_a_balancing_loss_is_weighed_as_the_stock_trainer_does(tmp_path, monkeypatch):
    force_pieces(monkeypatch, rows=2)
    model = saved_model(tmp_path, "mixtral", num_local_experts=4)
    ours = assert_logs_as_stock("sft", tmp_path, model, router_aux_loss_coef=0.5)
    assert "aux_loss" in ours.state.log_history[0]


@slow
def test_trls_own_kernel_is_used_if_it_cannot_be_replaced(tmp_path, monkeypatch):
    assert hasattr(utils, _trl_internals._KERNEL)
    monkeypatch.setattr(_trl_internals, "_KERNEL", "renamed")
    assert_logs_as_stock("sft", tmp_path, saved_model(tmp_path), steps=2)


@slow
def test_a_subclass_logs_once_a_batch_and_gets_logits_for_its_metrics(tmp_path, monkeypatch):
    class Counting(SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            self._metrics["train" if model.training else "eval"]["rows"].append(
                len(inputs["labels"])
            )
            return super().compute_loss(model, inputs, **options)

    force_pieces(monkeypatch, rows=3)
    data = texts("text", rows=8)
    trainer = Counting(
        saved_model(tmp_path),
        trl.SFTConfig(**settings(tmp_path, 1)),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        compute_metrics=lambda found: {"classes": found.predictions.shape[-1]},
        memory="90%",
    )
    trained, _, evaluated = history(trainer)
    assert trained["rows"] == 4
    assert evaluated["eval_classes"] == SMALL["vocab_size"]


def test_what_would_fill_memory_is_refused_with_offload(tmp_path):
    config = trl.DPOConfig(**settings(tmp_path, sync_ref_model=True))
    with pytest.raises(scrimp.InputError, match="sync_ref_model"):
        DPOTrainer("unread", args=config, offload=tmp_path)


def compare_on_a_rank(model, method):
    with redirect_stdout(sys.stderr):
        assert_logs_as_stock(method, Path(model).parent, model, ddp_backend="gloo")
    return True


@slow
@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_metrics_cover_all_the_ranks(method, tmp_path, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
    assert on_ranks(2, __name__, "compare_on_a_rank", saved_model(tmp_path), method) == [True] * 2


@slow
def test_one_line_gives_sentence_transformers_a_budget(tmp_path, monkeypatch):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    class BudgetedTrainer(Trainer, st.SentenceTransformerTrainer):
        pass

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(**SMALL, **LAYERS, **rates, intermediate_size=32, initializer_range=0.3)
    hf.BertModel(config).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    start = st.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    data = texts("anchor", "positive", "negative", rows=32)

    def built(kind, **own):
        model = copy.deepcopy(start)
        changes = {"steps": 4, "save_strategy": "steps", "save_steps": 2}
        arguments = st.SentenceTransformerTrainingArguments(**settings(tmp_path, **changes))
        loss = MultipleNegativesRankingLoss(model)
        return kind(model, arguments, train_dataset=data, eval_dataset=data, loss=loss, **own)

    stock = built(st.SentenceTransformerTrainer)
    expected = history(stock)
    force_pieces(monkeypatch, rows=3)
    ours = built(BudgetedTrainer, memory="90%")
    assert_close(history(ours), expected, rtol=3e-4, atol=2e-5)
    assert ours.plan.cached_rows == 3
    resumed = built(BudgetedTrainer, memory="90%")
    resumed.train(str(tmp_path / "out" / "checkpoint-2"))
    assert_close(values_of(resumed.model), values_of(stock.model), rtol=1e-3, atol=2e-5)
    with pytest.raises(scrimp.InputError, match="saves its model in a way of its own"):
        built(BudgetedTrainer, offload=tmp_path)
