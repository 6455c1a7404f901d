"""What must be the same in a saved model and in the one that loads it, besides the shapes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from scrimp.errors import InputError

# Attributes that change what a layer computes, and show in no weight's shape.
_LAYOUT = re.compile(r"(\w+_)?(heads?|head_dim|head_size|groups|stride|dilation|batch_first)")
# Settings that say how a model is run, trained or named, and that may well differ on resuming.
_FREE = re.compile(
    r"_.*|.*(drop|version|dtype|_path|token_id|label).*|output_.*|return_dict|use_cache|"
    r"architectures|problem_type|initializer_.*|init_.*|inference_mode|target_modules|revision|"
    r"gradient_checkpointing|auto_map.*|task_specific_params"
)
_MOST_CONFIG_BYTES = 2**24  # a config is read whole, inside the budget


def description(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """torch matches an optimizer's states to the weights by their order alone."""
    names = {weight: _plain(name) for name, weight in module.named_parameters()}
    order = [names.get(w, "") for group in optimizer.param_groups for w in group["params"]]
    layout = {
        f"{_plain(path)}.{name}".lstrip("."): repr(value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | tuple) and _LAYOUT.fullmatch(name)
    }
    kind = [type(optimizer).__name__]
    return {"kind_of_optimizer": kind, "list_of_weights": order, "layout": layout}


def require_same_description(
    saved: Mapping[str, Any], own: Mapping[str, Any], folder: Path
) -> None:
    for key in "kind_of_optimizer", "list_of_weights":
        if saved[key] != own[key]:
            raise InputError(
                f"{folder} was saved with another {key.replace('_', ' ')}: "
                f"{_first_difference(saved[key], own[key])}. Build the optimizer as it was then."
            )
    _require_same(saved.get("layout", {}), own["layout"], folder)


def require_same_config(path: Path, own: str) -> None:
    """Compare a config file, if there is one, with the text that the model would write there."""
    if not path.is_file():
        return
    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("it is too large")
        saved = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a model's config ({error}). Restore it.") from None
    _require_same(_fixed(saved), _fixed(json.loads(own)), path)


def _fixed(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the settings that decide what the model computes, with those of its parts."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        if _FREE.fullmatch(name):
            continue
        if isinstance(value, dict):
            found |= _fixed(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = value
    return found


def _require_same(saved: Mapping[str, Any], own: Mapping[str, Any], where: Path) -> None:
    """Versions of a library differ in which settings they have, so only those in both count."""
    for name, value in saved.items():
        if own.get(name, value) != value:
            raise InputError(
                f"{where} is of another model: its {name} is {value}, and this one's is "
                f"{own[name]}. Build the model as it was when it was saved."
            )


def _first_difference(saved: list[str], own: list[str]) -> str:
    pairs = zip([*saved, "no more"], [*own, "no more"], strict=False)
    return next(f"{old} where this one has {new}" for old, new in pairs if old != new)


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # torch.compile's prefix
