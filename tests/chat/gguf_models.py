"""Small models and tokenizers of each family that GGUF covers, and llama.cpp to run them."""

import io
import json
import random
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from functools import cache

import sentencepiece
import torch
import transformers
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers.tokenization_utils_base import generate_merges

from scrimp.backends.causal.gguf._export import write_gguf

PHRASES = (
    *("The quick brown fox", "it's", "I'LL", "they've", "don't", "camelCaseName", "HTTPServer"),
    *("Größe für Übungen", "déjà vu à l'été", "¿Qué pasó?", "Tiếng Việt", "İstanbul'da"),
    *("Привет, мир", "Καλημέρα", "你好世界。", "こんにちは、カタカナ", "안녕하세요", "שלום עולם"),
    *("مرحبا بالعالم", "नमस्ते दुनिया", "สวัสดีครับ", "ሰላም", "٣٤٥", "x² ½"),
    *("7", "42", "1234567", "3.14159", "2024-02-29", "$1,000.50", "0xFF"),
    *("def f(x): return x**2", "if (a != b) { c++; }", "</div>", "a/b/c.txt", "#!/bin/sh", "\\n"),
    *("🙂", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "...", "?!", '"quoted"', "—", "a\u00a0b"),
)
GAPS = (" ", " ", " ", "", "  ", "     ", "\t", "\n", "\n\n", " \n", "\r\n")
CONVERSATION = [
    {"role": "user", "content": "The quick brown fox"},
    {"role": "assistant", "content": "it's 42"},
    {"role": "user", "content": "Привет, мир"},
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}\n\n{{ m.content }}<|done|>"
    "{% endfor %}{% if add_generation_prompt %}<|head|>assistant\n\n{% endif %}"
)
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
PLAIN_ROLES = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_QWEN2 = (
    _CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_VOCABULARY = 700


def varied_lines(count=200, seed=0, phrases=PHRASES):
    rng = random.Random(seed)

    def line():
        parts = [rng.choice(GAPS) + rng.choice(phrases) for _ in range(rng.randint(1, 8))]
        return "".join(parts) + rng.choice(GAPS)

    return [line() for _ in range(count)]


def _corpus():
    """It lacks some scripts, which must then be spelled in bytes."""
    seen = [phrase for index, phrase in enumerate(PHRASES) if index % 5 != 4]
    return varied_lines(300, seed=1, phrases=seen)


def _split_at(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


@cache
def _byte_level_bpe():
    """Trained on unsplit lines, so that a wrong pre-tokenizer gives other ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(_corpus(), trainer)
    backend.decoder = decoders.ByteLevel()
    return backend.to_str()


def _byte_level(pre_tokenizer, *, ignore_merges=False):
    backend = Tokenizer.from_str(_byte_level_bpe())
    backend.pre_tokenizer = pre_tokenizer
    backend.model.ignore_merges = ignore_merges
    return backend


def _chatml(backend):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken("<tool call>", normalized=False)])
    return tokenizer


def _headers(backend):
    backend.add_special_tokens(["<|begin|>", "<|finish|>", "<|head|>", "<|done|>"])
    start = ("<|begin|>", backend.token_to_id("<|begin|>"))
    backend.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[start])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|begin|>",
        eos_token="<|finish|>",
        chat_template=HEADERS,
    )


@cache
def _pieces():
    """A SentencePiece model's tokens and merges, as transformers converts them."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=model,
        model_type="bpe",
        vocab_size=_VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scores = {processor.id_to_piece(i): processor.get_score(i) for i in range(_VOCABULARY)}
    # The ids are out of the merges' order, as they are for Llama 2's runs of spaces.
    pieces = list(scores)
    pieces[300:] = reversed(pieces[300:])
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return vocab, generate_merges(vocab, scores)


def _llama2(template, **options):
    vocab, merges = _pieces()
    return transformers.LlamaTokenizer(
        dict(vocab), merges, add_bos_token=True, chat_template=template, **options
    )


def _prepending():
    backend = _llama2(None).backend_tokenizer
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=INSTRUCTIONS,
    )


def _gemma():
    vocab, merges = _pieces()
    tokenizer = transformers.GemmaTokenizer(
        dict(vocab), merges, add_bos_token=True, chat_template=HEADERS
    )
    tokenizer.add_tokens(["<|head|>", "<|done|>"], special_tokens=True)
    runs = ["\n", "\n\n", "▁▁", "▁▁▁▁", "</div>"]
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    return tokenizer


def _qwen():
    backend = _byte_level(_split_at(_QWEN2))
    backend.normalizer = normalizers.NFC()
    return _chatml(backend)


def _smollm():
    digits = pre_tokenizers.Digits(individual_digits=True)
    steps = [digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
    return _chatml(_byte_level(pre_tokenizers.Sequence(steps)))


TOKENIZERS = {
    "gpt-2": lambda: _chatml(_byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))),
    "smollm": _smollm,
    "qwen2": _qwen,
    "llama-bpe": lambda: _headers(_byte_level(_split_at(_LLAMA3), ignore_merges=True)),
    "smaug-bpe": lambda: _headers(_byte_level(_split_at(_LLAMA3))),
    "llama2": lambda: _llama2(INSTRUCTIONS),
    "llama2-legacy": lambda: _llama2(INSTRUCTIONS, legacy=True),
    "llama2-base": lambda: _llama2(None),
    "plain-roles": lambda: _llama2(PLAIN_ROLES),
    "prepending": _prepending,
    "gemma": _gemma,
}

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
_GEMMA = {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": 8,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
# Each has a type of model, a kind of tokenizer, and what is special in its config.
MODELS = {
    "smollm2": ("llama", "smollm", {"tie_word_embeddings": True}),
    "llama2": ("llama", "llama2", {"intermediate_size": 72}),
    "llama3": ("llama", "llama-bpe", {"rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", "llama2-legacy", {"sliding_window": None, "head_dim": 32}),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", "gemma", _GEMMA),
    "gemma3-images": ("gemma3", "gemma", _GEMMA),
}


def small_config(model_type, **changes):
    sizes = {
        "vocab_size": 736,  # more than any of the tokenizers has
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    if model_type != "gemma3":
        return transformers.AutoConfig.for_model(model_type, **sizes | changes)
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    return transformers.Gemma3Config(text_config=sizes | changes, vision_config=vision)


def small_model(name):
    """A model and its tokenizer. No norm is plain and no bias is zero, so each must be right."""
    model_type, kind, changes = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(model_type, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval(), TOKENIZERS[kind]()


class ModelWeights:
    def __init__(self, model):
        self.tensors = dict(model.named_parameters())
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    def rows(self, name, start, stop):
        return self.tensors[name][start:stop].detach().float().numpy().copy()


def export(folder, model, tokenizer, **options):
    """Returns the path of the GGUF file."""
    defaults = {
        "name": "small",
        "stop_ids": [tokenizer.eos_token_id],
        "system": None,
        "int8": False,
    }
    write_gguf(folder, model.config, tokenizer, ModelWeights(model), **defaults | options)
    return folder / "model.gguf"


@contextmanager
def llama_server(path):
    """Yields a function that posts to a route of llama.cpp's server, on a free local port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=120) as response:
            return json.loads(response.read().decode(errors="replace"))

    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["--offline", "-t", "1", "-c", "512", "-np", "1", "-fa", "off", "--no-warmup"]
    log = path.with_suffix(".log")
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(ask):
            assert server.poll() is None, log.read_text(errors="replace")
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield ask
    finally:
        server.kill()
        server.wait()


def _is_ready(ask):
    try:
        ask("health")
    except OSError:
        return False
    return True
