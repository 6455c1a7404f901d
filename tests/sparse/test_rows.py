import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from scrimp import InputError
from scrimp.sparse import Rows, clip_grad_norm_, merge, split


def test_split_gives_local_rows_and_an_empty_part():
    parts = Rows([1, 2, 5], torch.arange(6.0).view(3, 2), 10).split([4, 4, 2])
    assert [(p.rows.tolist(), p.height) for p in parts] == [([1, 2], 4), ([1], 4), ([], 2)]
    assert [p.values.tolist() for p in parts] == [[[0, 1], [2, 3]], [[4, 5]], []]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(sum), st.data())
def test_split_and_merge_agree_with_dense_matrices(sections, data):
    height = sum(sections)
    senders = data.draw(st.lists(st.lists(st.integers(0, height - 1), max_size=9), max_size=4))
    parts = [Rows(rows, torch.randn(len(rows), 3), height) for rows in senders]
    dense = torch.zeros(height, 3)
    for part in parts:
        for row, value in zip(part.rows, part.values, strict=True):
            dense[row] += value
    merged = merge(parts, height=height, width=3)
    assert merged.rows.tolist() == sorted({row for rows in senders for row in rows})
    assert_close(merged.to_dense(), dense)
    assert_close(torch.cat([part.to_dense() for part in split(merged, sections)]), dense)
    assert_close(Rows.from_sparse(merged.to_sparse()).to_dense(), dense)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Rows([10], torch.ones(1, 2), 10), "id 10 is outside"),
        (lambda: Rows([-1], torch.ones(1, 2), 10), "id -1 is outside"),
        (lambda: Rows([0.5], torch.ones(1, 2), 10), "whole numbers"),
        (lambda: Rows([1, 2], torch.ones(1, 2), 10), r"\(2,\) and \(1, 2\)"),
        (lambda: Rows([1], torch.ones(1, 2), 10).split([4, 4]), "sum to 8, but the height is 10"),
        (lambda: Rows([1], torch.ones(1, 2), 10).split([11, -1]), "0 or more"),
        (lambda: merge([]), "height= and width="),
        (lambda: merge([Rows([], torch.ones(0, 2), n) for n in (3, 4)]), "Part 1"),
        (lambda: Rows.from_sparse(torch.ones(2, 2)), "to_sparse"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_repeated_rows_equals_clipping_dense_gradients(device, max_norm):
    def gradients(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 2)).to(device)
        model(torch.tensor([3, 3, 3, 7], device=device)).square().sum().backward()
        return list(model.parameters())

    ours, plain = gradients(sparse=True), gradients(sparse=False)
    rows = Rows([1, 1], torch.ones(2, 2, device=device), 5)
    plain.append(torch.zeros(5, 2, device=device))
    plain[-1].grad = rows.to_dense()
    norm = clip_grad_norm_([*ours, rows], max_norm)
    assert_close(norm, nn.utils.clip_grad_norm_(plain, max_norm).cpu())
    assert_close([*(p.grad.to_dense() for p in ours), rows.to_dense()], [p.grad for p in plain])
