"""The same work for each toolkit: scrimp's `small` model, on about 2,048 target tokens an update.

Each command runs in a scratch folder beside the text, so `../train.en` is raw and
`../pieces.en` is cut into the pieces of `../vocab.spm`, which `../pieces.txt` lists.
"""

import json
from pathlib import Path
from typing import Any

from watching import Command

METERED = Path(__file__).with_name("metered.py").absolute()
MARIAN_UPDATE = r"Up\. \d+ .* \* ([\d,]+) @"


def marian(tools: Path, updates: int, threads: int, *, vocabulary: str = "../vocab.spm") -> Command:
    """It learns its vocabulary if that file is not there."""
    flags = f"""
        --type transformer -t ../train.en ../train.fr -v {vocabulary} {vocabulary} -m model.npz
        --dim-vocabs 8000 8000 --sentencepiece-options=--model_type=bpe --tempdir .
        --enc-depth 3 --dec-depth 3 --dim-emb 256 --transformer-dim-ffn 1024 --transformer-heads 4
        --transformer-ffn-activation relu --tied-embeddings-all --transformer-dropout 0.1
        --label-smoothing 0.1 --learn-rate 0.0005 --lr-warmup 100 --max-length 100 --seed 1
        --mini-batch-words 1800 --maxi-batch 1000 --cpu-threads {threads} --sync-sgd --disp-freq 1
    """
    return [tools / "pymarian", "train", *flags.split(), "--after", f"{updates}u"]


def marian_decode(tools: Path, threads: int) -> Command:
    flags = f"""
        -m ../marian.npz -v ../vocab.spm ../vocab.spm -i ../test.en -o out --cpu-threads {threads}
        -b 5 --normalize 1 --mini-batch 32 --maxi-batch 100 --maxi-batch-sort src --quiet
    """
    return [tools / "pymarian", "decode", *flags.split()]


def sockeye(tools: Path, updates: int, _: Path) -> Command:
    flags = """
        -s ../pieces.en -t ../pieces.fr -vs ../few.en -vt ../few.fr -o model --use-cpu
        --shared-vocab --num-layers 3:3 --transformer-model-size 256 --num-embed 256
        --transformer-feed-forward-num-hidden 1024 --transformer-attention-heads 4
        --transformer-dropout-attention 0 --transformer-dropout-act 0 --embed-dropout 0.1
        --transformer-dropout-prepost 0.1 --label-smoothing 0.1 --batch-type word
        --batch-size 2048 --max-seq-len 100 --max-updates 1000 --decode-and-evaluate 0
    """
    return [tools / "python", METERED, "sockeye", updates, *flags.split()]


def eole(tools: Path, updates: int, folder: Path) -> Command:
    model = {"architecture": "transformer", "layers": 3, "heads": 4, "hidden_size": 256}
    model |= {"transformer_ff": 1024, "share_embeddings": True, "share_decoder_embeddings": True}
    training = {"batch_type": "tokens", "batch_size": 2200, "bucket_size": 32768, "num_workers": 0}
    training |= {"optim": "adam", "learning_rate": 0.0005, "label_smoothing": 0.1}
    training |= {"dropout": [0.1], "attention_dropout": [0.0], "compute_dtype": "fp32"}
    settings = {
        "data": {"corpus_1": {"path_src": "../pieces.en", "path_tgt": "../pieces.fr"}},
        "src_vocab": "../pieces.txt",
        "share_vocab": True,
        "seed": 1,
        "model": model | {"embeddings": {"word_vec_size": 256}},
        "training": training | {"model_path": "model", "train_steps": 1000},
    }
    return [tools / "python", METERED, "eole", updates, "train", "-config", _yaml(folder, settings)]


def joeynmt(tools: Path, updates: int, folder: Path) -> Command:
    side = {"level": "word", "voc_file": "../pieces.txt", "max_length": 100}
    tower = {"type": "transformer", "num_layers": 3, "num_heads": 4, "hidden_size": 256}
    tower |= {"ff_size": 1024, "dropout": 0.1, "layer_norm": "pre"}
    tower |= {"embeddings": {"embedding_dim": 256, "scale": True}}
    training = {"batch_type": "token", "batch_size": 4600, "label_smoothing": 0.1}
    training |= {"optimizer": "adam", "learning_rate": 0.0005, "normalization": "tokens"}
    training |= {"epochs": 10, "scheduling": "warmupinversesquareroot"}
    tied = {"tied_embeddings": True, "tied_softmax": True}
    data = {"train": "../pieces", "dev": "../few", "dataset_type": "plain"}
    settings = {
        "name": "same-work",
        "model_dir": "model",
        "use_cuda": False,
        "data": data | {"src": side | {"lang": "en"}, "trg": side | {"lang": "fr"}},
        "training": training,
        "testing": {},
        "model": tied | {"encoder": tower, "decoder": tower},
    }
    return [tools / "python", METERED, "joeynmt", updates, "train", _yaml(folder, settings)]


def _yaml(folder: Path, settings: dict[str, Any]) -> Path:
    path = folder / "settings.yaml"
    path.write_text(json.dumps(settings))  # JSON is YAML too
    return path
