import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from scrimp.models._architectures import start_decoding
from scrimp.ops._top_k import largest
from scrimp.search._beam_search import beam_search
from scrimp.search._settings import SearchSettings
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


def plain_search(reference, source, limit, beam, penalty, prompt=(END,)):
    """One sentence, no cache: every step runs the whole model on every hypothesis."""
    running, best = [(0.0, [])], (-math.inf, None)
    for step in range(1, limit + 1):
        candidates = []
        for score, ids in running:
            row = reference.logits(source.tolist(), [*prompt, *ids])[-1].log_softmax(0).tolist()
            allowed = (t for t in range(len(row)) if t not in BANNED and (t != END or step > 1))
            candidates += [(score + row[token], [*ids, token]) for token in allowed]
        candidates.sort(reverse=True)
        for score, ids in candidates[:beam]:
            if ids[-1] == END and score / step**penalty > best[0]:
                best = score / step**penalty, ids[:-1]
        running = [candidate for candidate in candidates if candidate[1][-1] != END][:beam]
        if best[0] >= running[0][0] / step**penalty:
            break
    return best[1] or running[0][1]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("beam", "vocab_size", "penalty"), [(1, 9, 1), (2, 9, 1), (5, 9, 1.1), (7, 5, 1.4)]
)
def test_batched_cached_search_equals_the_plain_one(device, arch, beam, vocab_size, penalty):
    model = make_model(make_spec(arch, vocab_size=vocab_size, tie_output=False), device)
    model.projection.value[END] *= 2  # so that sentences end, at different steps
    sources = make_batch([(n, 1) for n in (2, 9, 3, 20, 5, 4, 7, 6)], vocab_size).sources
    limits = [3, 12, 5, 9, 14, 1, 8, 10]
    reference = reference_of(model)
    with torch.no_grad():
        jobs = zip(sources, limits, strict=True)
        best = [plain_search(reference, *job, beam, penalty) for job in jobs]
    assert len(set(map(len, best))) > 1
    for count in {1, beam}:
        compute, search = make_compute(model, (16,)), SearchSettings(beam, penalty, count)
        decoder = start_decoding(model, sources, beam, max(limits), compute)
        found = beam_search(decoder, compute.arena, limits, search, [END], END, BANNED)
        assert [hypotheses[0][1] for hypotheses in found] == best
        assert max(map(len, found)) == count

    scores, lists = zip(*found[4], strict=True)
    assert len(set(map(tuple, lists))) == len(lists)
    assert list(scores) == sorted(scores, reverse=True)
    for score, ids in found[4]:
        labels = [*ids, END][: limits[4]]
        logits = reference.logits(sources[4].tolist(), [END, *labels[:-1]]).detach()
        total = -F.cross_entropy(logits, torch.tensor(labels), reduction="sum")
        assert score == pytest.approx(total.item() / len(labels) ** penalty, rel=1e-4)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("prompt", [[4], [4, 7, 3]])
def test_a_search_goes_on_from_its_start_token_and_forced_prefix(device, arch, prompt):
    model = make_model(make_spec(arch, vocab_size=9, tie_output=False), device)
    sources, compute = make_batch([(2, 1), (9, 1), (5, 1)], 9).sources, make_compute(model)
    with torch.no_grad():
        best = [plain_search(reference_of(model), each, 6, 3, 1, prompt) for each in sources]
    decoder = start_decoding(model, sources, 3, 6 + len(prompt) - 1, compute)
    found = beam_search(decoder, compute.arena, [6] * 3, SearchSettings(3), prompt, END, BANNED)
    assert [hypotheses[0][1] for hypotheses in found] == best


def test_a_model_that_never_ends_stops_at_each_limit(device):
    model = make_model(make_spec(), device)
    compute = make_compute(model)
    decoder = start_decoding(model, make_batch([(4, 1), (6, 1)]).sources, 3, 30, compute)
    found = beam_search(
        decoder, compute.arena, [7, 30], SearchSettings(3, n_best=2), [END], END, banned=[END]
    )
    assert [[len(ids) for _, ids in each] for each in found] == [[7, 7], [30, 30]]


@given(st.integers(1, 300), st.integers(12, 3000), st.integers(1, 12))
def test_the_largest_entries_are_those_of_topk(rows, width, count):
    x = torch.stack([torch.randperm(width) for _ in range(rows)]).float()
    x[:, 3] = -math.inf
    assert all(map(torch.equal, largest(x, count), x.topk(count)))
