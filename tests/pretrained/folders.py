"""Hugging Face folders with random weights, and each family's own files and tokenizer class."""

import io
import json
import random
from pathlib import Path

import sentencepiece
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

_rng = random.Random(0)
WORDS = ["".join(_rng.choices("abcdefghijklmnop", k=_rng.randint(2, 6))) for _ in range(40)]
LINES = [" ".join(_rng.choices(WORDS, k=_rng.randint(1, 9))) + "." for _ in range(300)]

# What each family calls English and French, where it has to be told.
CODES = {
    "m2m100": ("en", "fr"),
    "nllb": ("eng_Latn", "fra_Latn"),
    "mbart": ("en_XX", "fr_XX"),
    "mbart50": ("en_XX", "fr_XX"),
}
NEW_CODES = {"nllb": "myv_Cyrl", "mbart": "myv_RU", "mbart50": "myv_RU"}
FAMILIES = ["marian", "marian-multi", "marian-apart", *CODES, "bart", "t5", "flan-t5", "mt5"]


def respelled(line):
    return line.upper().translate(str.maketrans("ABC", "ӓӧӱ"))


def write_text(folder, count=60, name="train", respell=str.upper, languages=("en", "fr")):
    paths = [Path(folder, f"{name}.{language}") for language in languages]
    paths[0].write_text("".join(f"{line}\n" for line in LINES[:count]))
    paths[1].write_text("".join(f"{respell(line)}\n" for line in LINES[:count]))
    return paths


def build(folder, family, dim=32, ffn=48, layers=2, heads=2, dtype=torch.float32, **changes):
    """Save a model. `subwords` may give a function from a SentencePiece model to a larger one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer(folder, family, changes.pop("subwords", lambda model: model))
    tokenizer.save_pretrained(folder)
    config = _config(family, tokenizer, dim, ffn, layers, heads, changes)
    torch.manual_seed(0)
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        if family in ("flan-t5", "mt5"):
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) / 4)
        if family.endswith("t5"):
            model.shared.weight /= 8  # or the last token would decide the next by itself
        for name, tensor in model.state_dict().items():
            if name.endswith("bias") or "norm" in name:  # zeros and ones would hide a mistake
                tensor += torch.randn_like(tensor) / 10
        model.get_output_embeddings().weight[config.eos_token_id] *= 2  # so that some lines end
    if "marian" in family:
        model.generation_config.bad_words_ids = [[config.pad_token_id]]
    if family == "bart":
        model.generation_config.forced_bos_token_id = 0
    model.to(dtype).save_pretrained(folder)
    if family == "flan-t5":
        edit(folder / "config.json", tie_word_embeddings=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def inputs(folder, family, lines, targets=None, codes=None):
    """Return transformers' tokenizer, the inputs that it makes, and what `generate` needs too."""
    source, target = codes or CODES.get(family, (None, None))
    languages = {"src_lang": source, "tgt_lang": target} if source else {}
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **languages)
    lines = [f">>fra<< {line}" if family == "marian-multi" else line for line in lines]
    batch = tokenizer(lines, text_target=targets, padding=True, return_tensors="pt")
    if not source:
        return tokenizer, batch, {}
    code = tokenizer.convert_tokens_to_ids(f"__{target}__" if family == "m2m100" else target)
    return (
        tokenizer,
        batch,
        {"decoder_start_token_id" if family == "mbart" else "forced_bos_token_id": code},
    )


def _config(family, tokenizer, dim, ffn, layers, heads, changes):
    rows = 1 + max([*tokenizer.get_vocab().values(), *getattr(tokenizer, "id_to_lang_token", ())])
    settings = {"vocab_size": rows, "d_model": dim}
    settings |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family.endswith("t5"):
        settings |= {"vocab_size": rows + 4, "d_ff": ffn, "d_kv": 24, "num_heads": heads}
        settings |= {"num_layers": layers, "decoder_start_token_id": 0}
        if family == "flan-t5":
            settings |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        return (hf.MT5Config if family == "mt5" else hf.T5Config)(**settings | changes)
    for side in "encoder", "decoder":
        settings |= {f"{side}_layers": layers, f"{side}_ffn_dim": ffn}
        settings |= {f"{side}_attention_heads": heads}
    settings |= {"init_std": 2 / dim**0.5, "scale_embedding": family != "bart"}
    settings |= {"max_position_embeddings": 256, "decoder_start_token_id": 2}
    if "marian" in family:
        settings |= {"activation_function": "swish", "forced_eos_token_id": 0}
        settings |= {"decoder_start_token_id": tokenizer.pad_token_id}
    if family == "marian-apart":
        settings |= {"share_encoder_decoder_embeddings": False}
        settings |= {"decoder_vocab_size": len(tokenizer.target_encoder)}
    kinds = {"marian": hf.MarianConfig, "mbart": hf.MBartConfig, "bart": hf.BartConfig}
    kind = kinds.get(family.partition("-")[0].removesuffix("50"), hf.M2M100Config)
    return kind(**settings | changes)


def _tokenizer(folder, family, enlarged):
    both = LINES + [line.upper() for line in LINES] + ["Say: it"]

    def learn(name, lines, kind="unigram", **ids):
        model = io.BytesIO()
        options = {"vocab_size": 90, "hard_vocab_limit": False, "character_coverage": 1.0}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type=kind,
            minloglevel=2,
            num_threads=1,
            **options,
            **ids,
        )
        (folder / name).write_bytes(enlarged(model.getvalue()))
        processor = sentencepiece.SentencePieceProcessor(str(folder / name))
        return processor.id_to_piece(list(range(3, len(processor))))

    def number(name, tokens):
        (folder / name).write_text(json.dumps({t: i for i, t in enumerate(dict.fromkeys(tokens))}))
        return str(folder / name)

    if "marian" in family:
        source, target = learn("source.spm", LINES), learn("target.spm", both[len(LINES) :])
        codes = [">>fra<<", ">>spa<<", ">>por<<"] * (family == "marian-multi")
        options = {"source_lang": "en", "target_lang": "roa" if codes else "fr"}
        if family == "marian-apart":
            path = number("target_vocab.json", ["</s>", "<unk>", "<pad>", *target])
            options |= {"separate_vocabs": True, "target_vocab_file": path}
            vocab = number("vocab.json", ["</s>", "<unk>", "<pad>", *source])
        else:
            vocab = number(
                "vocab.json", ["</s>", "<unk>", *sorted(source + target), *codes, "<pad>"]
            )
        return hf.MarianTokenizer(
            *(str(folder / f"{s}.spm") for s in ("source", "target")), vocab, **options
        )
    if family == "bart":
        bpe = ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        bpe.train_from_iterator(both, vocab_size=330, special_tokens=special, show_progress=False)
        bpe.save_model(str(folder))
        return hf.BartTokenizer.from_pretrained(folder)
    if family.endswith("t5"):
        learn("spiece.model", both, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        return hf.T5Tokenizer.from_pretrained(folder, extra_ids=0 if family == "mt5" else 4)
    tokens = learn("sentencepiece.bpe.model", both, "unigram" if "mbart" in family else "bpe")
    if family == "m2m100":
        vocab = number("vocab.json", ["<s>", "<pad>", "</s>", "<unk>", *tokens])
        return hf.M2M100Tokenizer(vocab, str(folder / "sentencepiece.bpe.model"))
    kinds = {"nllb": hf.NllbTokenizer, "mbart": hf.MBartTokenizer, "mbart50": hf.MBart50Tokenizer}
    codes = {"extra_special_tokens": FAIRSEQ_LANGUAGE_CODES} if family == "nllb" else {}
    return kinds[family].from_pretrained(folder, **codes)
