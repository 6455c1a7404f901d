"""The stand-in must itself notice the faults that other tests rely on it to find."""

import pytest
import torch

from tests.card._state import Race

pytestmark = pytest.mark.cuda


def test_it_refuses_to_mix_devices_and_labels_gradients(card):
    x = torch.ones(3, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError):
        x.detach().numpy()
    (x[1:] * torch.tensor(2.0)).sum().backward()
    assert (x.grad.device.type, x.grad.cpu().device.type) == ("cuda", "cpu")


def test_it_counts_launches_copies_and_waits(card):
    with card.counting() as counts:
        x = torch.ones(4).cuda()
        y = torch.ones(4).pin_memory().cuda(non_blocking=True)
        (x + y).view(2, 2).sum().item()
    assert counts == {"launches": 3, "copies to the card": 2, "waits": 2}


def test_it_runs_out_of_memory_and_keeps_freed_memory_reserved(card):
    card.capacity = card.CONTEXT_BYTES + 4 * 2**20
    torch.empty(3 * 2**18, device="cuda")
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 3 * 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(5 * 2**18, device="cuda")


def test_it_finds_a_race_between_streams(card):
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side), pytest.raises(Race):
        x.add_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
