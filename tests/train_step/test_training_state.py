"""The file in which `TrainStep.save` keeps an optimizer's state."""

import math
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import scrimp
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.train_step.saving._mapped_copies import unmapped
from scrimp.train_step.saving._training_state import read_training_state, write_training_state


def written_and_read(state, folder):
    store = Store(get_device("cpu"), None)
    write_training_state(folder / "state", state, store)
    return unmapped(read_training_state(folder / "state"), store)


def test_plain_values_come_back_with_their_types(tmp_path):
    state = {
        0: [None, True, 2**70, 0.1 + 0.2, -math.inf, "é\udc80", {"tensor": "a"}],
        "0": (b"\0\xff", bytearray(b"a"), 1 - 2j, {3}, ()),
        (1, 2): [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "mappings": [OrderedDict(b=1, a=2), Counter("aab"), {}],
    }
    assert repr(written_and_read(state, tmp_path)) == repr(state)
    assert repr(written_and_read([np.float32(0.5), math.nan], tmp_path)) == "[0.5, nan]"


def test_tensors_come_back_with_their_values_and_strides(tmp_path):
    state = {
        1: torch.tensor(3.0),
        "1": torch.tensor([True, False, True]),
        "empty": torch.ones(0, 3),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "transposed": torch.randn(3, 5).bfloat16().T,
        "not in the format": torch.randn(3, dtype=torch.complex128),
    }
    found = written_and_read(state, tmp_path)
    assert_close(found, state, rtol=0, atol=0, check_stride=True)
    assert_close(load_file(tmp_path / "state")["state/transposed"], state["transposed"].T)
    others = [torch.arange(9.0)[1::2], torch.ones(1).expand(3, 2), torch.eye(3).to_sparse()]
    assert_close(written_and_read(others, tmp_path), [each.to_dense() for each in others])


class Note:
    def __init__(self, text):
        self.text = text


def test_a_state_with_a_class_of_the_users_is_saved_in_torchs_own_file(tmp_path):
    def step(text):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD([{"params": model.parameters(), "note": Note(text)}], 0.1)
        return optimizer, scrimp.TrainStep(model, optimizer, None, lambda m, x: (m(x).sum(), 1))

    with torch.serialization.safe_globals([Note]):
        step("saved")[1].save(tmp_path)
        optimizer, other = step("new")
        other.load(tmp_path)
    assert optimizer.param_groups[0]["note"].text == "saved"
    assert [path.suffix for path in (tmp_path / "training_state").iterdir()] == [".pt"]


@pytest.mark.parametrize("text", [b"{", b'{"eval": "1"}', b'{"dtype": "load"}', b'{"tensor": {}}'])
def test_a_structure_that_scrimp_did_not_write_is_damage(tmp_path, text):
    save_file({"structure": torch.tensor(list(text), dtype=torch.uint8)}, tmp_path / "state")
    with pytest.raises(scrimp.InputError, match="is damaged"):
        read_training_state(tmp_path / "state")
