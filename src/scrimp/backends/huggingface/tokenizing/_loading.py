"""Making transformers' tokenizer from a model's small files."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, json_in
from scrimp.backends.huggingface._model import loading
from scrimp.backends.huggingface._pretrained import VOCABULARY_FILES
from scrimp.errors import InputError, ScrimpError


def loaded_tokenizer(files: Files, name: str) -> Any:
    require_subwords(files, name)
    if not has_vocabulary(files):  # transformers would make one up that has no words
        raise InputError(
            f"{name} has no tokenizer. Save it there with tokenizer.save_pretrained, or copy its "
            "files from the model that this one was made from."
        )
    return tokenizer_from(files, name)


def tokenizer_from(files: Files, name: str) -> Any:
    try:
        with TemporaryDirectory() as folder:
            for file, contents in files.items():
                Path(folder, file).write_bytes(contents)
            with loading(name):
                return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except OSError as error:
        raise ScrimpError(
            f"Could not write the tokenizer of {name} to a temporary folder: {error.strerror}. "
            "Free some space there, or set TMPDIR to another folder."
        ) from error


def has_vocabulary(files: Files) -> bool:
    return any(name in files for name in VOCABULARY_FILES)


def require_subwords(files: Files, name: str) -> None:
    """Refuse a tokenizer, such as ByT5's, that has no file of subwords however it is saved."""
    with loading(name):
        settings = json_in(files, "config.json")
        settings |= json_in(files, TOKENIZER_CONFIG)
        kind = str(settings.get("tokenizer_class"))
        own_files = getattr(getattr(transformers, kind, None), "vocab_files_names", None)
    if own_files is not None and not set(own_files.values()) & set(VOCABULARY_FILES):
        raise InputError(
            f"{name} uses {kind}, which has no vocabulary of subwords that the commands can read. "
            "Train and run this model with scrimp.TrainStep, or give another."
        )
