"""Small causal language models with tokenizers and templates, and a plain loop to compare with."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from scrimp import TrainConfig
from scrimp.memory._devices import get_device
from tests.train_step.placements import offload_as

hf = pytest.importorskip("transformers")

WORDS = "dog cat man sees runs big old and here eats red blue sky sea tree road".split()  # noqa: SIM905
SPECIALS = ["<s>", "</s>", "<|start|>", "<|end|>", "<|head|>", "<|call|>"]

# Each is of one family's kind. They were written for these tests.
TEMPLATES = {
    # The turn's end is not the end token, a newline follows it, and there are tools.
    "chatml": (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<|call|>{{ c.function | tojson }}{% endfor %}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # Llama 3: a start token of its own, trimmed content and the date.
    "headers": (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}<|start|>{{ m.role }}"
        "<|head|>\n{{ m.content | trim }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant<|head|>\n{% endif %}"
    ),
    # Gemma: another name for the role, and no system turn.
    "strict": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('System role not supported') }}{% endif %}"
        "<|start|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content }}<|end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|start|>model\n{% endif %}"
    ),
    # Mistral: no header for the answer, and the system message only in a last user's turn.
    "brackets": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
        "{% endif %}{% endfor %}"
    ),
    # Qwen3: the thinking of earlier turns is dropped.
    "thinking": (
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # Phi-3: the end token follows a whole conversation.
    "closed": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% else %}{{ eos_token }}{% endif %}"
    ),
    # DeepSeek-R1: only the prompt opens the thinking.
    "primed": (
        "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
        "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:<think>\n{% endif %}"
    ),
    # Alpaca's kind: no token ends a turn.
    "prose": (
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
        "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    ),
}

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 1024}
_ATTENTION = _SIZES | {"intermediate_size": 1024, "num_attention_heads": 4}
_ATTENTION |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
FAMILIES = {
    "llama": _ATTENTION | {"tie_word_embeddings": True},
    "qwen3": _ATTENTION,
    "gemma2": _ATTENTION | {"sliding_window": 24, "final_logit_softcapping": 2.0},
    "gemma3_text": _ATTENTION | {"sliding_window": 40},
    "gpt2": {"n_embd": 160, "n_layer": 2, "n_head": 4, "vocab_size": 1024, "n_positions": 256},
    "mamba": _SIZES | {"state_size": 4},
    "qwen3_moe": _ATTENTION | {"num_experts": 4, "num_experts_per_tok": 2},
}


@cache
def _trained_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet)
    text = [f"{word} {word} {word.upper()}" for word in (*WORDS, "user", "assistant")]
    backend.train_from_iterator([*text, "a\n\n"] * 2, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend.to_str()


def tokenizer(template="chatml"):
    """It adds a start token by itself, and pads with its end token."""
    from tokenizers import Tokenizer

    return hf.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=TEMPLATES.get(template, template),
    )


def save_model(folder, family="llama", template="chatml", dtype=torch.bfloat16, **changes):
    tokens = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = hf.AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def conversation(*texts):
    roles = ("user", "assistant") * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def conversations(count, seed=0, longest=12):
    """Each answer is its question in capitals. They have one to three turns."""
    rng = random.Random(seed)
    found = []
    for _ in range(count):
        turns = rng.randint(1, 3)
        asked = [" ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for _ in range(turns)]
        found.append(conversation(*(text for each in asked for text in (each, each.upper()))))
    return found


def write_rows(path, rows):
    rows = ({"messages": row} if isinstance(row, list) else row for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat_config(folder, init, rows, **changes):
    """Each update takes all the rows, at a constant rate."""
    settings = {
        "init": init,
        "train": write_rows(folder / "chat.jsonl", rows),
        "out": folder / "run",
        "holdout": 0,
        "batch_sentences": len(rows),
        "steps": 3,
        "lr": 1e-3,
        "warmup": 0,
        "cooldown": 0.0,
        "device": "cpu",
        "precision": "fp32",
    }
    return TrainConfig(**settings | changes)


def by_hand(tok, messages):
    """Return the ids and labels of a conversation in ChatML, without its template."""
    ids, labels = [], []
    for message in messages:
        is_answer = message["role"] == "assistant"
        parts = f"<|start|>{message['role']}\n", f"{message['content']}<|end|>", "\n"
        for text, is_trained in zip(parts, (False, is_answer, False), strict=True):
            part = tok.encode(text, add_special_tokens=False)
            ids += part
            labels += part if is_trained else [-100] * len(part)
    return torch.tensor([ids]), torch.tensor(labels)


def plain_loss(model, tok, rows):
    """Return the mean loss over the answers' tokens, one conversation at a time."""
    total = count = 0
    for ids, labels in (by_hand(tok, row) for row in rows):
        logits = model(input_ids=ids, use_cache=False).logits[0, :-1]
        total += F.cross_entropy(logits, labels[1:], reduction="sum")
        count += int((labels != -100).sum())
    return total / count


def plain_losses(model, tok, rows, steps, lr=1e-3):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, betas=(0.9, 0.98), weight_decay=0.01)
    found = []
    for _ in range(steps):
        loss = plain_loss(model.eval(), tok, rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def in_fp32(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def offload_everything(patch, device):
    """Each weight goes in a few slices."""
    offload_as(patch, device.type)
    where = get_device(device.type)
    patch.setattr(where, "profile", replace(where.profile, slice_elements=30_000))
