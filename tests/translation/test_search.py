import math

import pytest
import torch

from scrimp.translation._architectures import start_decoding
from scrimp.translation._search import beam_search
from tests.reference import (
    ARCHS,
    END,
    make_batch,
    make_compute,
    make_model,
    make_spec,
    reference_of,
)

BANNED = [0, 1]


def plain_search(reference, source, limit, beam):
    """One sentence, no cache: every step runs the whole model on every hypothesis."""
    running, best = [(0.0, [])], (-math.inf, None)
    for step in range(1, limit + 1):
        candidates = []
        for score, ids in running:
            row = reference.logits(source.tolist(), [END, *ids])[-1].log_softmax(0).tolist()
            allowed = (t for t in range(len(row)) if t not in BANNED and (t != END or step > 1))
            candidates += [(score + row[token], [*ids, token]) for token in allowed]
        candidates.sort(reverse=True)
        for score, ids in candidates[:beam]:
            if ids[-1] == END and score / step > best[0]:
                best = score / step, ids[:-1]
        running = [candidate for candidate in candidates if candidate[1][-1] != END][:beam]
        if best[0] >= running[0][0] / step:
            break
    return best[1] or running[0][1]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("beam", "vocab_size"), [(1, 9), (2, 9), (5, 9), (7, 5)])
def test_batched_cached_search_equals_the_plain_one(device, arch, beam, vocab_size):
    model = make_model(make_spec(arch, vocab_size=vocab_size, tie_output=False), device)
    model.projection.value[END] *= 2  # so that sentences end, at different steps
    sources = make_batch([(n, 1) for n in (2, 9, 3, 20, 5, 4, 7, 6)], vocab_size).sources
    limits = [3, 12, 5, 9, 14, 1, 8, 10]
    compute = make_compute(model, (16,))
    decoder = start_decoding(model, sources, beam, max(limits), compute)
    found = beam_search(decoder, compute.stack, limits, beam, END, BANNED)
    with torch.no_grad():
        jobs = zip(sources, limits, strict=True)
        assert found == [plain_search(reference_of(model), *job, beam) for job in jobs]
    assert len(set(map(len, found))) > 1


def test_a_model_that_never_ends_stops_at_each_limit(device):
    model = make_model(make_spec(), device)
    compute = make_compute(model)
    decoder = start_decoding(model, make_batch([(4, 1), (6, 1)]).sources, 3, 30, compute)
    found = beam_search(decoder, compute.stack, [7, 30], 3, END, banned=[END])
    assert list(map(len, found)) == [7, 30]
