"""Finding a model's family."""

from typing import Any

from scrimp.backends.huggingface.families._bart import Bart
from scrimp.backends.huggingface.families._family import Family, Settings
from scrimp.backends.huggingface.families._m2m100 import M2M100
from scrimp.backends.huggingface.families._marian import Marian
from scrimp.backends.huggingface.families._mbart import MBart
from scrimp.backends.huggingface.families._t5 import MT5, T5
from scrimp.errors import InputError

FAMILIES = Marian(), M2M100(), MBart(), Bart(), T5(), MT5()


def is_a_family(settings: Settings) -> bool:
    return any(family.name == settings.get("model_type") for family in FAMILIES)


def family_of(settings: Settings, model: object = "This") -> Family:
    """Return the family that a config.json names. An error calls its model `model`."""
    kind = settings.get("model_type")
    for family in FAMILIES:
        if family.name == kind:
            return family
    raise InputError(
        f"{model} is a model of the type {kind!r}. Of encoder-decoders, the commands take "
        "Marian, M2M100, NLLB, mBART, BART, T5 and mT5. Train any other with scrimp.TrainStep."
    )


def family_of_config(config: Any) -> Family:
    """Return the family of one of transformers' config objects."""
    return family_of({"model_type": config.model_type})
