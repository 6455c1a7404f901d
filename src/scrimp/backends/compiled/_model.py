"""All that the compiled search needs to know of a model, before its weights are read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from scrimp.backends._inputs import TextStatistics
from scrimp.backends.compiled._text import Text
from scrimp.backends.compiled._weights import Tensors
from scrimp.models._network import Network
from scrimp.ops.compiled._packed import Floats
from scrimp.text._sources import Direction


@dataclass(frozen=True, kw_only=True)
class SavedTransformer:
    text: Text
    statistics: TextStatistics
    network: Callable[[Direction], Network]  # all have the same sizes
    file: Path  # which has been checked for damage
    tensors: Tensors
    way_out: str  # if the file has other tensors
    computed: Mapping[str, Floats] = field(default_factory=dict)  # tensors that are not in it
    tokenizer_peak: int = 0  # that the process reached in loading it
