"""Word vectors by skip-gram with negative sampling (Mikolov et al., 2013), on sharded tables.

    python examples/word_vectors.py train.en train.fr --out words.vec
    torchrun --nproc-per-node 2 examples/word_vectors.py train.en train.fr --out words.vec

The files are UTF-8, and words are what lies between spaces. Each rank reads every Nth line and
holds one Nth of both tables. `scrimp train --pretrained-emb` reads the result.
"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import scrimp
from scrimp.sparse import RowOptimizer, ShardedEmbedding

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LINES_SHUFFLED = 5000


def sentences(files: list[Path]) -> Iterator[list[str]]:
    for file in files:
        with file.open(encoding="utf-8-sig", newline="\n") as lines:
            yield from map(str.split, lines)


def examples(args: argparse.Namespace, counts: dict[str, int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Centre words (B,), and for each a true neighbour followed by random words (B, 1 + K)."""
    random = np.random.default_rng([args.seed, RANK])
    ids = {word: index for index, word in enumerate(counts)}
    shares = np.array(list(counts.values())) / sum(counts.values())
    kept, noise = np.sqrt(args.subsample / shares), np.cumsum(shares**0.75)
    for _ in range(args.epochs):
        own = islice(sentences(args.files), RANK, None, RANKS)
        while block := list(islice(own, LINES_SHUFFLED)):
            tokens = [(ids[w], line) for line, words in enumerate(block) for w in words if w in ids]
            word, line = np.array(tokens, np.int64).reshape(-1, 2).T
            word, line = word[keep := random.random(len(word)) < kept[word]], line[keep]
            near = [
                np.stack([word[:-gap], word[gap:]], 1)[line[:-gap] == line[gap:]]
                for gap in range(1, args.window + 1)
            ]
            pairs = random.permutation(np.concatenate([*near, *(p[:, ::-1] for p in near)]))
            for start in range(0, len(pairs), args.batch):
                batch = pairs[start : start + args.batch]
                draws = noise.searchsorted(random.random((len(batch), args.negatives)) * noise[-1])
                yield torch.tensor(batch[:, 0]), torch.tensor(np.hstack([batch[:, 1:], draws]))


def anyone(has_work: bool) -> bool:
    flag = torch.tensor(int(has_work))
    if RANKS > 1:
        dist.all_reduce(flag)
    return bool(flag)


def train(args: argparse.Namespace, counts: dict[str, int]) -> ShardedEmbedding:
    centres, contexts = (
        ShardedEmbedding(len(counts), args.dim, args.seed, std=std, device=args.device)
        for std in (0.3 / args.dim, 0.0)
    )
    optimizers = [RowOptimizer(table, "adagrad", lr=args.lr) for table in (centres, contexts)]
    with scrimp.Prefetcher(examples(args, counts), args.device, memory="16MiB") as batches:
        step = 0
        # A rank that runs out of text goes on stepping, since it still owns rows.
        while anyone((batch := next(batches, None)) is not None):
            if batch is not None:
                scores = torch.einsum("bd,bkd->bk", centres(batch[0]), contexts(batch[1]))
                loss = F.softplus(-scores[:, 0]).mean() + F.softplus(scores[:, 1:]).sum(1).mean()
                loss.backward()
                if RANK == 0 and step % 200 == 0:
                    print(f"step {step}  loss {loss.item():.3f}", flush=True)
            for optimizer in optimizers:
                optimizer.step()
            step += 1
    return centres


@torch.no_grad()
def write_vec(table: ShardedEmbedding, words: list[str], path: Path) -> None:
    """Every rank makes the same lookups, and the first one writes."""
    with (path if RANK == 0 else Path(os.devnull)).open("w", encoding="utf-8") as file:
        print(len(words), table.embedding_dim, file=file)
        for ids in torch.arange(len(words)).split(4096):
            wanted = ids if RANK == 0 else ids[:0]
            for index, vector in zip(wanted.tolist(), table(wanted).tolist(), strict=True):
                print(words[index], *(f"{value:.5g}" for value in vector), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    defaults = {"dim": 128, "window": 4, "negatives": 5, "min-count": 2, "epochs": 5}
    defaults |= {"batch": 4096, "lr": 0.1, "subsample": 1e-3, "seed": 0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = parser.parse_args()

    try:
        seen = Counter(word for words in sentences(args.files) for word in words)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text as UTF-8: {error}")
    counts = {word: count for word, count in seen.most_common() if count >= args.min_count}
    if not counts:
        parser.error(f"no word occurs {args.min_count} times; lower --min-count")
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if RANKS > 1:
        dist.init_process_group("gloo" if args.device == "cpu" else "cpu:gloo,cuda:nccl")
    write_vec(train(args, counts), list(counts), args.out)
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
