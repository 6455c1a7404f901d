"""A causal Transformer that takes its rows in chunks of positions, against plain PyTorch."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import scrimp
from scrimp.train_step._generating import Generation
from scrimp.train_step.long_rows import _kernels
from scrimp.train_step.long_rows._chunking import LONG_ROWS
from scrimp.train_step.long_rows._inputs import runs_of
from scrimp.train_step.proving._positions import PositionProof
from tests.support import quick_only
from tests.train_step.hugging_face import LAYERS, LLAMA, SMALL, build, hf
from tests.train_step.pieces import (
    TOO_LARGE,
    assert_updates_as,
    force_pieces,
    plain_update,
    step_of,
    whole_update,
)

LENGTH = 45
WINDOWED = LLAMA | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONG_ROPE = {"rope_parameters": {"rope_type": "longrope", **FACTORS}}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
CAPS = {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 2.0}
LLAMA4 = {"attention_chunk_size": 9, "intermediate_size_mlp": 32, "num_local_experts": 2}
FAMILIES = {
    "llama": ("llama", LLAMA),
    "dynamic rope": ("llama", LLAMA | {"max_position_embeddings": 20} | DYNAMIC_ROPE),
    "qwen3": ("qwen3", WINDOWED | {"use_sliding_window": True}),
    "gemma2": ("gemma2", WINDOWED | CAPS),
    "gemma3": ("gemma3_text", WINDOWED),
    "phi3": ("phi3", LLAMA | {"original_max_position_embeddings": 20} | LONG_ROPE),
    "gpt2": ("gpt2", LAYERS),
    "scaled head": ("cohere", LLAMA),
    "sinks": ("gpt_oss", WINDOWED | EXPERTS),
    "wrapped decoder": (
        "opt",
        LAYERS | {"ffn_dim": 32, "word_embed_proj_dim": LAYERS["hidden_size"]},
    ),
    "chunked attention": ("llama4_text", LLAMA | LLAMA4),
    "experts": ("mixtral", LLAMA | EXPERTS),
}


def causal(family, dropout=0.0, **settings):
    kind, own = FAMILIES.get(family, (family, {}))
    config = hf.AutoConfig.for_model(kind, **SMALL, initializer_range=0.2, **own | settings)
    config.use_cache = False
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    return hf.AutoModelForCausalLM.from_config(config).train()


def one_row(length=LENGTH):
    ids = torch.randint(3, 50, (1, length))
    return {"input_ids": ids, "labels": ids}


def padded(side="right"):
    ids = torch.randint(3, 50, (3, LENGTH))
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [26], [5]])
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed(lengths=(3, 4, 30, 1, 7)):
    places = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.randint(3, 50, places.shape)
    return {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}


def own_loss(model, batch):
    return model(**batch).loss


def assert_chunks_as_plain(model, batch, size=8, **options):
    step = assert_updates_as(plain_update(model, own_loss, batch), model, batch, **options)
    assert step.plan.positions == size
    return step


@pytest.mark.parametrize("family", quick_only(["gemma2", "phi3"], FAMILIES))
def test_chunks_give_plain_pytorchs_update(family, monkeypatch):
    force_pieces(monkeypatch, positions=8)
    step = assert_chunks_as_plain(causal(family), one_row(), atol=1e-5)
    assert step.plan.chunked_loss
    assert "chunks of 8 positions" in str(step.plan)


@pytest.mark.parametrize("batch", [padded, lambda: padded("left"), packed])
@pytest.mark.parametrize("family", quick_only(["qwen3"], ["qwen3", "gpt2", "chunked attention"]))
def test_padding_and_packing_come_out_right(family, batch, monkeypatch):
    force_pieces(monkeypatch, positions=8, level=-1)
    assert_chunks_as_plain(causal(family), batch(), atol=1e-5)


def test_the_plain_kernels_stand_in_for_torchs_private_ones(monkeypatch):
    assert _kernels._FLASH and _kernels._FLASH_BACKWARD
    monkeypatch.setattr(_kernels, "_FLASH", None)
    monkeypatch.setattr(_kernels, "_FLASH_BACKWARD", None)
    force_pieces(monkeypatch, positions=8)
    assert_chunks_as_plain(causal("qwen3"), padded("left"), atol=1e-5)


@pytest.mark.parametrize(
    "family", quick_only(["gpt2"], ["qwen3", "gemma2", "gemma3", "phi3", "gpt2"])
)
def test_chunks_get_the_whole_rows_dropout(family, monkeypatch):
    model = causal(family, dropout=0.2)
    batch = padded()
    expected = whole_update(model, batch, seed=3)
    assert expected[0] != pytest.approx(own_loss(model.eval(), batch).item(), rel=1e-5)
    force_pieces(monkeypatch, positions=8, level=-1)
    assert assert_updates_as(expected, model.train(), batch, seed=3, atol=1e-5).plan.positions


def test_keys_and_values_go_to_the_store(tmp_path, monkeypatch):
    force_pieces(monkeypatch, positions=8)
    monkeypatch.setattr("scrimp.train_step.offloading._shelf.Shelf._has_room", lambda _: False)
    step = assert_chunks_as_plain(causal("qwen3"), padded(), offload=tmp_path, atol=1e-5)
    assert step.plan.read_bytes > step.plan.written_bytes > 0


def test_any_loss_sees_the_whole_row(monkeypatch):
    def last_tokens(model, batch):
        embeddings = model.get_input_embeddings()(batch["input_ids"])
        logits = model(inputs_embeds=2 * embeddings).logits
        return logits.cumsum(1)[:, -3:].square().mean(), 1

    model = causal("gemma3")
    batch = one_row()
    expected = plain_update(model, lambda *given: last_tokens(*given)[0], batch)
    force_pieces(monkeypatch, positions=8)
    assert assert_updates_as(expected, model, batch, last_tokens, atol=1e-4).plan.positions


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1])
def test_a_balancing_loss_sees_all_the_chunks(rows, monkeypatch):
    model = causal("experts", output_router_logits=True, router_aux_loss_coef=1.0)
    force_pieces(monkeypatch, rows=rows, positions=8)
    step = assert_chunks_as_plain(model, padded(), atol=1e-5)
    assert step.plan.cached_rows == rows


def test_adapters_and_the_models_own_checkpointing(monkeypatch):
    peft = pytest.importorskip("peft")
    model = causal("llama")
    model.activation_checkpointing_enable()
    lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    force_pieces(monkeypatch, positions=8)
    assert_chunks_as_plain(peft.get_peft_model(model, lora), one_row(), atol=1e-5)
    assert model.is_activation_checkpointing


def test_autocast_rounds_about_as_on_whole_rows(monkeypatch):
    model = causal("llama")
    batch = one_row()
    loss, plain = plain_update(model, own_loss, batch)
    force_pieces(monkeypatch, positions=8)
    with torch.autocast("cpu"):
        assert step_of(model)(batch) == pytest.approx(loss, rel=1e-2)
    assert_close(model.state_dict(), plain.state_dict(), atol=0.05, rtol=0)


@pytest.mark.parametrize("batch", [padded, packed])
def test_evaluating_needs_no_optimizer(batch, monkeypatch):
    model = causal("gemma2")
    batch = batch()
    expected = own_loss(model.eval(), batch).item()
    force_pieces(monkeypatch, positions=8)
    assert scrimp.TrainStep(model, memory="90%").evaluate(batch) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"cache_implementation": "hybrid"}),
        ("qwen3", {"num_beams": 3}),
        ("wrapped decoder", {}),
        ("phi3", {"max_new_tokens": 12}),
    ],
)
def test_a_prompt_read_in_chunks_gives_the_same_tokens(family, options, tmp_path, monkeypatch):
    model = causal(family).eval()
    inputs = one_row(14) if family == "phi3" else padded("left")  # it passes 20 as it generates
    inputs["inputs"] = inputs.pop("input_ids")
    del inputs["labels"]
    inputs |= {"max_new_tokens": 6, "use_cache": True, "eos_token_id": None} | options
    expected = model.generate(**inputs)
    chunks = []
    row_bytes = Generation._row_bytes

    def only_chunks_fit(generation, chunk):
        chunks.append(chunk)
        return row_bytes(generation, chunk) if chunk == 4 else TOO_LARGE

    force_pieces(monkeypatch, positions=4)
    monkeypatch.setattr(Generation, "_row_bytes", only_chunks_fit)
    step = scrimp.TrainStep(model, memory="90%", offload=tmp_path)
    assert torch.equal(step.generate(**inputs), expected)
    assert chunks[-1] == 4
    with pytest.raises(scrimp.InputError, match="no optimizer"):
        step(one_row())


def hybrid():
    settings = LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 1}
    return causal("lfm2", **settings)


@pytest.mark.parametrize(
    ("make", "batch", "reason"),
    [
        (lambda: build("masked"), one_row, "not a causal Transformer"),
        (lambda: causal("llama", is_causal=False), one_row, "attend to later ones"),
        (lambda: causal("gemma2"), lambda: padded("left"), "sdpa"),
        (lambda: causal("experts", router_jitter_noise=0.1), one_row, "random numbers"),
        (hybrid, one_row, "layers other than"),
        (lambda: causal("bloom", **LAYERS), one_row, "layers other than"),
    ],
)
def test_a_model_that_cannot_be_cut_keeps_whole_rows_and_says_why(make, batch, reason, monkeypatch):
    force_pieces(monkeypatch, positions=8)
    with pytest.raises(scrimp.BudgetTooSmall, match=f"Each row stays whole, because .*{reason}"):
        step_of(make())(batch())


def uses_a_hook(model, batch):
    inner = []
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: inner.append(out)):
        return model(**batch).loss + inner[-1].square().mean(), 1


def takes_a_gradient(model, batch):
    x = model.get_input_embeddings()(batch["input_ids"])
    (grad,) = torch.autograd.grad(model(inputs_embeds=x, labels=batch["labels"]).loss, x)
    return model(inputs_embeds=x + grad, labels=batch["labels"]).loss, 1


def changes_its_input(model, batch):
    mask = torch.ones_like(batch["input_ids"])
    logits = model(input_ids=batch["input_ids"], attention_mask=mask).logits
    mask[:, 1:9] = 0
    return logits.square().mean(), 1


def asks_for_a_cache(model, batch):
    return model(**packed(), use_cache=True).loss, 1


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (uses_a_hook, "a hook"),
        (takes_a_gradient, "asks autograd"),
        (changes_its_input, "inputs again"),
        (asks_for_a_cache, "use_cache"),
    ],
)
def test_a_loss_that_chunks_would_change_keeps_whole_rows(loss, reason, monkeypatch):
    force_pieces(monkeypatch, positions=8)
    with pytest.raises(scrimp.BudgetTooSmall, match=f"Each row stays whole, because .*{reason}"):
        step_of(causal("llama"), loss)(one_row())


def test_a_model_that_sums_over_positions_only_faintly_is_found(monkeypatch):
    model = causal("llama")
    model.model.norm.register_forward_hook(lambda _, __, out: out + 1e-9 * out.mean(1, True))
    force_pieces(monkeypatch, positions=8)
    with pytest.raises(scrimp.BudgetTooSmall, match="outside attention, its positions meet"):
        step_of(model)(one_row())


@pytest.mark.parametrize(("positions", "is_chunked"), [(slice(1, 2), True), (slice(None), False)])
def test_rounding_that_grows_at_one_position_is_no_fault(positions, is_chunked, monkeypatch):
    def hidden(proof, *given, real=PositionProof._hidden):
        found = real(proof, *given)
        if LONG_ROWS.get():
            found[:, positions] *= 1.002
        return found

    force_pieces(monkeypatch, positions=8)
    monkeypatch.setattr(PositionProof, "_hidden", hidden)
    with nullcontext() if is_chunked else pytest.raises(scrimp.BudgetTooSmall, match="not those"):
        assert_chunks_as_plain(causal("llama"), one_row(), atol=1e-5)


def test_only_an_example_longer_than_a_chunk_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        size = rng.randint(1, 12)
        lengths = [rng.randint(1, 30) for _ in range(rng.randint(1, 8))]
        borders = {sum(lengths[:count]) for count in range(len(lengths) + 1)}
        runs = runs_of(lengths, size)
        chunks = [chunk for run in runs for chunk in run]
        assert [place for chunk in chunks for place in chunk] == list(range(sum(lengths)))
        assert max(map(len, chunks)) <= size
        for run in runs:
            start, stop = run[0].start, run[-1].stop
            assert {start, stop} <= borders
            has_inner_borders = any(start < border < stop for border in borders)
            assert len(run) == 1 or (stop - start > size and not has_inner_borders)


@pytest.mark.parametrize("family", ["gemma2", "scaled head"])
def test_a_head_that_caps_or_scales_holds_no_logits(family):
    model = causal(family)
    batch = padded()
    with torch.no_grad():
        logits = model(**batch).logits[:, :-1].flatten(0, 1)
    loss, plain = plain_update(model, own_loss, batch)
    assert loss == pytest.approx(F.cross_entropy(logits, batch["labels"][:, 1:].flatten()).item())
    assert assert_updates_as((loss, plain), model, batch, atol=1e-5).plan.chunked_loss
