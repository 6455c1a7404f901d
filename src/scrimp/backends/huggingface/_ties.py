"""Which of a model's embeddings and head are one weight.

transformers 5 goes by the weights alone. So it keeps a head that the config ties, although some
OPUS-MT files hold an untrained one, and some of its releases give MADLAD-400's encoder the head for
an embedding. scrimp goes by the config and by the names in the files, whatever the release.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.errors import InputError

HEAD = "lm_head.weight"
_log = logging.getLogger("scrimp")


class Contents(NamedTuple):
    """What a model's files of weights hold."""

    names: set[str]  # without the prefix that some families' files have
    is_from_scrimp: bool

    @staticmethod
    def of(files: list[Path]) -> "Contents":
        """Read the names, and none of the weights."""
        names: list[str] = []
        is_from_scrimp = False
        for path in files:
            if path.suffix == ".safetensors":
                with safe_open(path, "np") as file:
                    names += file.keys()
                    is_from_scrimp = "scrimp" in (file.metadata() or {})
            else:
                with torch.serialization.skip_data():
                    names += torch.load(path, map_location="meta", weights_only=True)
        return Contents({name.removeprefix("model.") for name in names}, is_from_scrimp)


def is_head_tied(config: dict[str, Any]) -> bool:
    """Return whether config.json says for sure that the head is the decoder's embedding."""
    return family_of(config).is_head_tied(config)


def tie(model: Any, source: Pretrained, contents: Contents) -> bool:
    """Set the embeddings and the head of a loaded model. Return whether its head was stale."""
    if contents.is_from_scrimp:  # each weight is there once, so they are tied as in training
        return False
    decoder = model.get_decoder().embed_tokens
    tables = {"decoder.embed_tokens.weight": decoder}
    if source.family.shares_embeddings(model.config):
        tables = {"shared.weight": model.base_model.shared, **tables}
        tables["encoder.embed_tokens.weight"] = model.get_encoder().embed_tokens
    stored = [table.weight for name, table in tables.items() if name in contents.names]
    for name, table in tables.items():
        if stored and name not in contents.names:
            table.weight = stored[0]

    head = model.get_output_embeddings()
    if not source.config.get("tie_word_embeddings", True):
        if not stored:
            raise _lacking(source, next(iter(tables)))
        if HEAD not in contents.names:
            raise _lacking(source, HEAD)
    elif HEAD not in contents.names:
        head.weight = decoder.weight
    elif is_head_tied(source.config) and head.weight is not decoder.weight:
        head.weight = decoder.weight
        _log.warning(
            f"The config.json of {source} ties its head to its embedding, so the different {HEAD} "
            'among its weights is not used. To use it, set "tie_word_embeddings": false there.'
        )
        return True
    return False


def _lacking(source: Pretrained, name: str) -> InputError:
    return InputError(
        f"{source} lacks {name}, and its config.json does not tie that to another weight. "
        "Restore its files."
    )
