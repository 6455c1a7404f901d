"""The weights that a new run starts from."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from scrimp.backends._inputs import Lexicons
from scrimp.backends.native._inheriting import inherited_names
from scrimp.checkpoint._saving import Saved, load
from scrimp.distributed._group import Ranks
from scrimp.errors import InputError
from scrimp.memory._windows import WINDOW
from scrimp.models._model import Model
from scrimp.models._spec import LANGUAGE_TAG
from scrimp.ops._geometry import spans
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._vectors import VectorFile
from scrimp.text._vocabulary import Vocabulary
from scrimp.utils._keys import Stream, keyed_uniform

_log = logging.getLogger("scrimp")
_LOW_COVERAGE = 0.5  # vectors that miss most subwords were probably made for another vocabulary
_BLOCK_ELEMENTS = WINDOW // 8  # of rows at once; each is copied several times, partly in 64 bits


def start_weights(
    model: Model, run: ResolvedRun, vocabulary: Vocabulary, lexicons: Lexicons, ranks: Ranks
) -> None:
    """Initialise the weights at random, then apply `--init`, pretrained vectors or lexicons."""
    config = run.config
    spec = model.spec
    model.initialise(config.seed)
    inputs = list(dict.fromkeys(spec.stored_as("tables.source") + spec.stored_as("tables.target")))
    embeddings = list(dict.fromkeys(inputs + spec.stored_as("tables.output")))
    vectors = None if config.init else run.vectors
    if config.init:
        _inherit(model, run, ranks)
    elif vectors:
        pretrained = embeddings if config.pretrained_out else inputs
        _load_vectors(model, pretrained, vectors, vocabulary, ranks)
    elif lexicons:
        _start_matches_alike(model, embeddings, lexicons, config.seed)
    model.weights.refresh_operands()


def _inherit(model: Model, run: ResolvedRun, ranks: Ranks) -> None:
    """Load the weights of the run that `--init` names."""
    path = RunFolder(Path(run.config.init or "")).model
    weights = model.weights
    names = {}
    version = None
    with ranks.together():
        if ranks.is_rank_zero:
            names = inherited_names(run, model.spec)
            version = path.stat().st_mtime_ns
    names = ranks.broadcast(names)
    for name, shape in weights.shapes.items():
        if name in names:
            shard = weights.shards.get(name)
            theirs = names[name]
            if shard:
                array = shard.saved(theirs, shard.weight)
            else:
                array = Saved({theirs: shape}, weights[name].value)
            load(path, [array], ranks, FOREIGN_FILE, whole=False)
        elif name.startswith(LANGUAGE_TAG):  # so that the model starts out as its parent
            weights[name].value.zero_()
    with ranks.together():
        if ranks.is_rank_zero and path.stat().st_mtime_ns != version:
            raise InputError(f"{path} was saved again while it was read. Run the command again.")


def _load_vectors(
    model: Model, embeddings: list[str], vectors: VectorFile, vocabulary: Vocabulary, ranks: Ranks
) -> None:
    """Write pretrained vectors into `embeddings`, scaled to length 1 to match the random rows."""
    row = np.dtype([("subword", np.int64), ("vector", np.float32, (vectors.width,))])
    matches = vectors.matches(vocabulary) if ranks.is_rank_zero else iter(())
    covered = np.zeros(len(vocabulary), bool)
    while True:
        with ranks.together():
            latest = dict(islice(matches, max(1, _BLOCK_ELEMENTS // vectors.width)))
        block = np.array([*latest.items()], row)
        block = np.frombuffer(ranks.broadcast_bytes(block.tobytes()), row)
        if not len(block):
            break
        lengths = np.linalg.norm(block["vector"].astype(np.float64), axis=1, keepdims=True)
        has_direction = lengths[:, 0] > 0
        block = block[has_direction]
        subwords = block["subword"].copy()
        units = (block["vector"] / lengths[has_direction]).astype(np.float32)
        covered[subwords] = True
        for embedding in embeddings:
            model.weights.write_rows(embedding, torch.from_numpy(subwords), torch.from_numpy(units))
    if ranks.is_rank_zero:
        message = f"{vectors.path} covers {covered.mean():.0%} of the {len(covered):,} subwords."
        if covered.mean() < _LOW_COVERAGE:
            _log.warning(f"{message} The rest start at random. Is it for this vocabulary?")
        else:
            _log.info(message)


def _start_matches_alike(
    model: Model, embeddings: list[str], lexicons: Lexicons, seed: int
) -> None:
    """Give all `embeddings` the same new random rows, in which mutual matches share a vector.

    What the model learns about one language then applies to the other from the start.
    """
    size = model.spec.vocab_size
    dim = model.spec.dim
    twin = np.arange(size)
    for subword, match in _mutual(lexicons):
        if twin[match] == match:
            twin[match] = twin[subword]
    for span in spans(size, max(1, _BLOCK_ELEMENTS // dim)):
        draws = keyed_uniform(seed, Stream.EMBEDDING_INIT, twin[span, None], np.arange(dim))
        limit = (3 / dim) ** 0.5  # gives a row a length of about 1
        rows = torch.from_numpy(((2 * draws - 1) * limit).astype(np.float32))
        for embedding in embeddings:
            model.weights.write(embedding, span.start * dim, rows.view(-1))


def _mutual(lexicons: Lexicons) -> Iterator[tuple[int, int]]:
    """Yield the subword pairs that are each other's match, once for each pair of languages."""
    for key, (subwords, matches) in islice(lexicons.items(), 0, None, 2):
        reverse_key = " ".join(reversed(key.split()))
        back = dict(zip(*lexicons[reverse_key], strict=True))
        yield from ((a, b) for a, b in zip(subwords, matches, strict=True) if back.get(b) == a)
