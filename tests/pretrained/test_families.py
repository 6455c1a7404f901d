"""Each family's description of its models, and that no other module knows the families."""

from dataclasses import fields, is_dataclass, replace
from operator import attrgetter

import pytest
import transformers

from scrimp.backends.huggingface._modules import network_of
from scrimp.backends.huggingface.families import _registry
from scrimp.models._network import AbsolutePositions, Linear, Norm, RelativePositions, Stack
from scrimp.models.transformer._compiled_model import can_search_compiled
from scrimp.models.transformer._spec import SINUSOIDS, TransformerSpec

NAMES = {family.name for family in _registry.FAMILIES}
# No two sizes are alike, so that a description cannot be right by chance.
BART_LIKE = {
    "d_model": 24,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 20,
    "decoder_ffn_dim": 28,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 4,
    "max_position_embeddings": 16,
    "pad_token_id": 1,
    "decoder_start_token_id": 1,
}
T5_LIKE = {
    "d_model": 24,
    "num_layers": 1,
    "num_decoder_layers": 2,
    "d_ff": 20,
    "num_heads": 3,
    "d_kv": 5,
}
MODELS = [
    ("marian", BART_LIKE),
    ("marian", BART_LIKE | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 37}),
    ("m2m_100", BART_LIKE),
    ("mbart", BART_LIKE),
    ("bart", BART_LIKE),
    ("t5", T5_LIKE),
    ("t5", T5_LIKE | {"feed_forward_proj": "gated-gelu"}),
    ("mt5", T5_LIKE),
]
OWN = TransformerSpec(
    vocab_size=30,
    dim=24,
    ffn=20,
    heads=3,
    positions=16,
    encoder_layers=1,
    decoder_layers=2,
    tie_source=False,
    tie_output=False,
    sources=("en",),
    targets=("fr", "de"),
    own_decoder_layers=1,
)


def parts_of(described):
    """Yield a description and all those within it."""
    if isinstance(described, tuple):
        for each in described:
            yield from parts_of(each)
    elif is_dataclass(described):
        yield described
        for field in fields(described):
            yield from parts_of(getattr(described, field.name))


def tensor_names(network):
    names = set()
    for part in parts_of(network):
        match part:
            case Linear():
                names |= {part.weight, part.bias}
            case Norm():
                names |= {part.scale, part.shift}
            case Stack():
                names |= {part.embedding, part.tag}
            case AbsolutePositions() | RelativePositions():
                names.add(part.table)
    return names - {None}


def test_every_family_is_described_here():
    assert {name for name, _ in MODELS} == NAMES


@pytest.mark.parametrize(("name", "sizes"), MODELS)
def test_a_description_names_each_tensor_in_its_shape(name, sizes):
    config = transformers.AutoConfig.for_model(name, vocab_size=30, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    network = network_of(model)

    described = {attrgetter(name)(model) for name in tensor_names(network)}
    held = {*model.parameters(), *model.buffers()}
    assert described == held
    for part in parts_of(network):
        if isinstance(part, Linear):
            assert model.get_submodule(part.name).weight.shape == (part.outputs, part.inputs)
    assert can_search_compiled(network)


def test_our_own_description_names_the_weights_of_its_direction():
    french, german = (tensor_names(OWN.toward(("en", to)).network) for to in OWN.targets)
    assert french | german == {*OWN.shapes, SINUSOIDS}
    assert french != german
    assert not any(name.endswith("@de") for name in french)


def test_the_compiled_search_refuses_what_it_does_not_compute():
    assert can_search_compiled(OWN.network)
    assert not can_search_compiled(replace(OWN.network, activation="mish"))
