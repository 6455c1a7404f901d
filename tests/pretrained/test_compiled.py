"""Pretrained models in the compiled search, against the torch decoder."""

import numpy as np
import pytest
import torch

from scrimp import Translator
from scrimp.ops.compiled._library import TORCH, usable_kernels
from scrimp.search._settings import SearchSettings
from tests.pretrained.folders import FAMILIES, LINES
from tests.pretrained.reference import EN_FR
from tests.support import quick_only

BUILDS = [name for name in usable_kernels(torch.device("cpu")) if name != TORCH]
T5_ODDITIES = {"relative_attention_max_distance": 12, "relative_attention_num_buckets": 8}
CASES = {
    **{family: (family, {}) for family in FAMILIES},
    "streamed": ("nllb", {"dim": 256, "ffn": 260, "layers": 1, "heads": 4}),
    "swish": ("marian", {"activation_function": "swish", "decoder_ffn_dim": 21}),
    "tanh": ("bart", {"activation_function": "gelu_new", "decoder_attention_heads": 4}),
    "wide heads": ("flan-t5", {"d_kv": 23, **T5_ODDITIES}),
}


def backend_with(kernels, folder, monkeypatch):
    monkeypatch.setenv("SCRIMP_KERNELS", kernels)
    return Translator.load(folder, device="cpu")._backend


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("case", quick_only(["nllb", "marian", "wide heads"], CASES))
@torch.no_grad()
def test_n_best_lists_are_the_torch_decoders(built, case, build, monkeypatch):
    family, sizes = CASES[case]
    ours, theirs = (
        backend_with(each, built(family, **sizes), monkeypatch) for each in (build, TORCH)
    )
    assert ours._packed.is_packed and not theirs._packed
    rng = np.random.default_rng(0)
    end = ours.tokenizer.end
    sources = [np.append(rng.integers(5, 30, n), end).astype(np.int32) for n in (1, 4, 9, 40)]
    limits = [1, 25, 7, 19]
    direction = "en", "fr"
    banned = ours.tokenizer.banned_ids()
    for settings in SearchSettings(1), SearchSettings(4, 1.2, 3):
        job = sources, direction, limits, settings, banned
        for own, expected in zip(ours.search(*job), theirs.search(*job), strict=True):
            assert [ids for _, ids in own] == [ids for _, ids in expected]
            assert [s for s, _ in own] == pytest.approx([s for s, _ in expected], abs=2e-4)
    targets = [source.tolist() for source in sources[::-1]]
    scores = [
        np.concatenate(each.token_scores(sources, targets, direction)) for each in (ours, theirs)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=2e-4, rel=1e-3)


@pytest.mark.skipif(not BUILDS, reason="needs the compiled kernels")
def test_the_weights_make_way_for_a_search_that_needs_their_room(built, monkeypatch):
    translator = Translator.load(built("marian", dim=256, ffn=256, layers=1), device="cpu")
    packed = translator._backend._packed
    expected = translator.translate(LINES[:3], beam=2, **EN_FR)
    with monkeypatch.context() as patch:
        patch.setattr(packed, "room_in", lambda *_: 0)
        assert translator.translate(LINES[:3], beam=2, **EN_FR) == expected
        assert not packed.is_packed
    assert translator.translate(LINES[:3], beam=2, **EN_FR) == expected
    assert packed.is_packed and not translator._backend._kept
