"""Rewriting the tokenizer files that transformers 5 would misread.

Runs and exports keep the rewritten files, so transformers reads those as scrimp does.
"""

from functools import partial

from scrimp.backends.huggingface._files import Files, json_in
from scrimp.backends.huggingface._model import loading
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.backends.huggingface.tokenizing._loading import loaded_tokenizer


def corrected(files: Files, name: str) -> Files:
    with loading(name):
        family = family_of(json_in(files, "config.json"), name)
        return family.corrected(files, partial(loaded_tokenizer, name=name))
