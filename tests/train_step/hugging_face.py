"""Small Hugging Face models built from configs, and batches for them."""

import pytest
import torch

hf = pytest.importorskip("transformers")
SMALL = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = LAYERS | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 32}
BART |= {"decoder_ffn_dim": 32, "decoder_start_token_id": 2, "max_position_embeddings": 40}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}
# The class, its settings, and whether its loss can be taken without the logits.
MODELS = {
    "t5": ("T5ForConditionalGeneration", T5, True),
    "gpt2": ("GPT2LMHeadModel", LAYERS, True),
    "llama": ("LlamaForCausalLM", LLAMA, True),
    "bart": ("BartForConditionalGeneration", BART, True),
    "masked": ("BertForMaskedLM", LAYERS | {"intermediate_size": 32}, True),
    "biased": ("EsmForMaskedLM", LAYERS | {"intermediate_size": 32}, False),
    "capped": ("Gemma2ForCausalLM", LLAMA, True),
    "scaled": ("CohereForCausalLM", LLAMA, True),
}


def build(name, dropout=0.0):
    kind = getattr(hf, MODELS[name][0])
    config = kind.config_class(**SMALL, **MODELS[name][1])
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    model = kind(config).train()
    if name == "bart":
        model.final_logits_bias.normal_()
    return model


def uneven_batch():
    ids, lengths = torch.randint(3, 50, (5, 20)), torch.tensor([[2], [20], [0], [11], [3]])
    mask = torch.arange(20) < lengths.clamp(min=4)
    labels = ids.masked_fill(torch.arange(20) >= lengths, -100)
    return hf.BatchEncoding(
        {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}
    )
