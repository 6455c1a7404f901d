"""Finding the modules and the tensors that a `Network` names, in transformers' model."""

from operator import attrgetter
from typing import Any

from torch import Tensor

from scrimp.backends.huggingface.families._registry import family_of_config
from scrimp.models._network import Network


class Parts(dict[str, Any]):
    """A model's modules and tensors by name, each looked up when it is first asked for.

    They are found as attributes, so a layer that LoRA wraps or that was converted keeps its name.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model

    def __missing__(self, name: str) -> Any:
        self[name] = attrgetter(name)(self._model)
        return self[name]


def network_of(model: Any) -> Network:
    return family_of_config(model.config).network(model.config)


def token_tables(model: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the encoder's embedding, the decoder's and the head's weight. Some may be one."""
    network = network_of(model)
    parts = Parts(model)
    return (
        parts[network.encoder.embedding],
        parts[network.decoder.embedding],
        parts[network.head.weight],
    )
