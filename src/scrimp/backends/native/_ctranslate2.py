"""`scrimp export`: one direction of a Transformer, as a CTranslate2 model."""

import math

import torch

from scrimp.backends._ctranslate2 import Converter, Tokens
from scrimp.backends._export_folder import NATIVE_FILES, ExportFolder, claimed
from scrimp.backends._exporting import BARE_MODEL, ExportRequest, ctranslate2_specs
from scrimp.checkpoint._saving import load
from scrimp.distributed._group import ALONE
from scrimp.memory._allocator import tune_allocator
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.models._architectures import build_model
from scrimp.models._spec import Spec
from scrimp.models.transformer._model import Transformer
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction
from scrimp.text._vocabulary import Vocabulary

_TOKEN_BYTES = 500  # of the lists of subwords, and of their JSON
# Room for the tagged embedding, the matrix that is being written, and the slices that fill it.
_LARGEST_COPIES = 4


def export_ctranslate2(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    known = run.objectives.directions
    direction = pick_direction(known, request.source, request.target, ("--from", "--to"))
    with claimed(request.out, folder.path, NATIVE_FILES) as out:
        _write(run, folder, direction, request, out)
    return f"Split text into subwords with {request.out / 'vocab.model'}. {BARE_MODEL}"


def _write(
    run: ResolvedRun,
    folder: RunFolder,
    direction: Direction,
    request: ExportRequest,
    out: ExportFolder,
) -> None:
    ctranslate2_specs()  # fails early if the package is missing
    folder.model_metadata()  # checks the file
    subwords = Vocabulary.read_model(folder.vocab)
    vocabulary = Vocabulary(subwords, run.text.tokens)
    spec = run.spec(len(vocabulary)).toward(direction)
    tune_allocator()
    request.require_room(_converting_bytes(spec))
    model = build_model(spec, torch.device("cpu"), torch.float32, trainable=False)
    assert isinstance(model, Transformer)
    load(folder.model, model.weights.saved(), ALONE, FOREIGN_FILE)

    store = Store(get_device("cpu"), None)
    converter = Converter(
        model.spec.network, model.tensor_at, store, int8=request.int8, states_scales=False
    )
    converted = converter.model(_tokens(vocabulary), direction)
    with out.replacing() as staging:
        converted.save(str(staging))
        (staging / "vocab.model").write_bytes(subwords)


def _converting_bytes(spec: Spec) -> int:
    sizes = [4 * math.prod(shape) for shape in spec.shapes.values()]
    return sum(sizes) + _LARGEST_COPIES * max(sizes) + _TOKEN_BYTES * spec.vocab_size


def _tokens(vocabulary: Vocabulary) -> Tokens:
    subwords = list(map(vocabulary.subword, range(len(vocabulary))))
    return Tokens(
        source=subwords,
        target=subwords,
        start=vocabulary.end,
        end=vocabulary.end,
        unknown=vocabulary.unknown,
        pad=vocabulary.blank,
        banned=vocabulary.banned_ids(),
        adds_source_end=True,
    )
