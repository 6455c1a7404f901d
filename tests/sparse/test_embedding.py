"""Most scenarios are compared with torch, both with no process group and on real ranks."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import scrimp
from scrimp.distributed._group import Ranks
from scrimp.memory._host import peak_resident_bytes, resident_bytes
from scrimp.memory._profiles import PROFILES
from scrimp.sparse import RowOptimizer, ShardedEmbedding, clip_grad_norm_
from tests.support import MIB, ROOT, on_ranks, run_ranks, write_pairs

HERE = "tests.sparse.test_embedding"
PLAIN = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.SparseAdam}


def whole(table):
    with torch.no_grad():
        return table(torch.arange(table.num_embeddings))


def lookups_of_a_round(rng, number, size):
    """Return each rank's lookups. Any number of ranks have some, often all in one shard."""
    senders = rng.sample(range(size), number % (size + 1))
    reach = rng.choice([3, 23])
    return [
        [
            torch.tensor(rng.choices(range(reach), k=rng.randint(0, 12)), dtype=torch.long)
            for _ in range(rng.randint(1, 3) if rank in senders else 0)
        ]
        for rank in range(size)
    ]


def rounds_equal_torch(kind, clip=None, device="cpu", **options):
    ranks, rng = Ranks.current(), random.Random(0)
    table = ShardedEmbedding(23, 5, seed=4, device=device, **options)
    padding = options.get("padding_idx")
    plain = nn.Embedding.from_pretrained(whole(table), False, padding, sparse=True)
    ours, theirs = RowOptimizer(table, kind, lr=0.1), PLAIN[kind](plain.parameters(), lr=0.1)
    for number in range(16):
        everyone = lookups_of_a_round(rng, number, ranks.size)
        found = [table(ids) for ids in everyone[ranks.rank]]
        ours.zero_grad()  # late, when faster ranks may already have sent
        theirs.zero_grad()
        for rows in found:
            rows.sin().sum().backward()
        for ids in (ids for lookups in everyone for ids in lookups):
            (plain(ids.to(device)).sin().sum() / ranks.size).backward()
        if clip:
            assert_close(clip_grad_norm_(table, clip), clip_grad_norm_(plain, clip))
        ours.step()
        theirs.step()
        assert_close(whole(table), plain.weight.detach())
    return table, ours


def two_tables_in_any_order():
    rank, size = Ranks.current().rank, Ranks.current().size
    tables = [ShardedEmbedding(9, 2 + n, seed=n) for n in range(2)]
    expected = [whole(table) for table in tables]
    optimizers = [RowOptimizer(table, "sgd", lr=size) for table in tables]
    assert_close(found := tables[rank % 2](torch.tensor([[8]])), expected[rank % 2][None, 8:])
    found.sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    for parity, table in enumerate(tables):
        expected[parity][8] -= len(range(parity, size, 2))
        assert_close(whole(table), expected[parity])


def faults_reach_every_rank(folder):
    ranks = Ranks.current()
    last = ranks.rank == ranks.size - 1
    table = ShardedEmbedding(10, 2)
    with pytest.raises(scrimp.InputError, match="id 10 is outside a table of 10 rows"):
        table(torch.tensor([10 if last else 0]))
    with pytest.raises(scrimp.InputError, match="sum to 9, but the height is 10"):
        ShardedEmbedding(10, 2, sections=[9] if last else None)
    with pytest.raises(scrimp.ScrimpError, match="Could not write"):
        table.save(Path(folder, "missing", "table"))
    with pytest.raises(scrimp.InputError, match="no file"):
        table.load(Path(folder, "missing"))
    if ranks.size > 1:
        with pytest.raises(scrimp.InputError, match="same arguments"):
            ShardedEmbedding(10, 2, seed=int(last))
    assert table(torch.tensor([9])).shape == (1, 2)


def everything(folder):
    size = Ranks.current().size
    for kind in PLAIN:
        rounds_equal_torch(kind)
    rounds_equal_torch("adagrad", clip=0.5, padding_idx=1, sections=[0] * (size - 1) + [23])
    two_tables_in_any_order()
    faults_reach_every_rank(folder)
    table = ShardedEmbedding(70_001, 9, seed=1)  # several blocks, and several windows a rank
    table.save(Path(folder, f"start-{size}"))
    with pytest.MonkeyPatch.context() as patch:
        few = replace(PROFILES["cpu"], exchange_elements=20)  # so that a request takes many rounds
        patch.setitem(PROFILES, "cpu", few)
        table, optimizer = rounds_equal_torch("adam")
    table.save(Path(folder, f"trained-{size}"), optimizer)


def load_and_save_again(folder, origin):
    table = ShardedEmbedding(23, 5)
    optimizer = RowOptimizer(table)
    table.load(Path(folder, origin), optimizer)
    table.save(Path(folder, "again"), optimizer)
    return whole(table).tolist()


@pytest.mark.slow
def test_one_rank_and_three_equal_torch_and_load_each_others_tables(tmp_path):
    everything(tmp_path)
    on_ranks(3, HERE, "everything", tmp_path)
    assert (tmp_path / "start-1").read_bytes() == (tmp_path / "start-3").read_bytes()
    assert load_file(tmp_path / "start-3")["weight"].std() == pytest.approx(1, abs=0.01)
    saved = load_file(tmp_path / "trained-3")["weight"].tolist()
    assert load_and_save_again(tmp_path, "trained-3") == saved
    assert (tmp_path / "again").read_bytes() == (tmp_path / "trained-3").read_bytes()
    assert on_ranks(2, HERE, "load_and_save_again", tmp_path, "trained-3") == [saved] * 2
    assert (tmp_path / "again").read_bytes() == (tmp_path / "trained-3").read_bytes()


def test_on_each_device(device):
    assert rounds_equal_torch("adam", clip=0.5, device=device)[0].weight.device.type == device.type


def test_it_is_a_module_that_dense_optimizers_leave_alone():
    model, other = nn.Sequential(ShardedEmbedding(7, 3)), nn.Sequential(ShardedEmbedding(7, 3, 1))
    other.load_state_dict(model.state_dict())
    assert_close(other.double()(torch.arange(7)), model[0].weight.double())
    assert not [*model.parameters(), *model.buffers()]


def tall_table(folder):
    def step(ids):
        before = table.bytes_sent
        table(ids).square().sum().backward()
        optimizer.step()
        return table.bytes_sent - before

    runtime = resident_bytes()
    table = ShardedEmbedding(2_000_000, 64)
    optimizer = RowOptimizer(table, "adam")
    torch.manual_seed(dist.get_rank())
    figures = {"sent": step(torch.randint(2_000_000, (4096,)))}
    figures["sent for own rows"] = step(torch.arange(4096) + table.owned.start)
    resident = []
    for _ in range(2000):
        step(torch.randint(2_000_000, (random.randint(0, 60),)))
        resident.append(resident_bytes())
    table.save(path := Path(folder, "table"), optimizer)
    table.load(path, optimizer)
    return figures | {
        "held": peak_resident_bytes() - runtime,
        "creep": resident[-1] - resident[200],
    }


@pytest.mark.slow
def test_two_ranks_each_hold_half_of_a_tall_table_and_send_little(tmp_path):
    table_bytes = 2_000_000 * 64 * 4
    for figures in on_ranks(2, HERE, "tall_table", tmp_path):
        print(json.dumps(figures))
        assert figures["held"] <= 0.55 * 3 * table_bytes
        assert figures["sent"] <= table_bytes / 100  # what each sends in a dense all-reduce
        assert figures["sent for own rows"] <= 256  # only the requests that start each round
        assert figures["creep"] <= 2 * MIB
    (tmp_path / "table").unlink()


@pytest.mark.slow
def test_the_word_vectors_example_groups_words_by_their_company(tmp_path):
    rng = random.Random(0)
    text, _ = write_pairs(tmp_path, "text", [])
    lines = (" ".join(f"{'ab'[n % 2]}{rng.randrange(8)}" for _ in range(9)) for n in range(1500))
    text.write_text("\n".join(lines))
    flags = "--dim 8 --epochs 2 --batch 512 --subsample 1 --out"
    run_ranks(2, ROOT / "examples/word_vectors.py", text, *flags.split(), tmp_path / "out.vec")
    header, *rows = map(str.split, (tmp_path / "out.vec").read_text().splitlines())
    assert header == ["16", "8"]
    vectors = torch.tensor([list(map(float, row[1:])) for row in sorted(rows)])
    similar = torch.cosine_similarity(vectors[:, None], vectors, dim=2)
    assert similar[:8, :8].min() > similar[:8, 8:].max()
