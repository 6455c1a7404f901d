"""`scrimp export --format ctranslate2` for a pretrained model.

CTranslate2's own converter would not do. For Marian it drops the padding row and starts from zeros,
which is wrong once training has moved that row.
"""

from scrimp.backends._ctranslate2 import Converter, Tokens, require_exportable
from scrimp.backends._export_folder import ExportFolder
from scrimp.backends._exporting import ExportRequest, ctranslate2_specs
from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json, json_in
from scrimp.backends.huggingface._model import (
    loaded,
    loading,
    scratch_folder,
    skeleton,
)
from scrimp.backends.huggingface._modules import Parts, network_of
from scrimp.backends.huggingface._saved_model import SavedModel
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.memory._devices import get_device
from scrimp.memory.storage._store import Store
from scrimp.text._sources import Direction

_TOKEN_BYTES = 300  # of the lists of subwords, and of their JSON
_SLICES = 8  # that converting holds at once
_FLOAT = 4  # bytes
_MODEL_CONFIGS = "config.json", "generation_config.json"


def export_ctranslate2(
    saved: SavedModel,
    direction: Direction,
    files: Files,
    request: ExportRequest,
    out: ExportFolder,
) -> str:
    """Export the model, and return a hint on how to use it."""
    ctranslate2_specs()  # fails early if the package is missing
    tokenizer = saved.tokenizer
    scratch = scratch_folder(request.out)
    store = Store(get_device("cpu"), None)
    with loading(saved.source):  # a config with impossible sizes fails here
        require_exportable(tokenizer.family.network(tokenizer.config))
    needed = _converting_bytes(saved, store, int8=request.int8)
    weights = saved.weights_to_convert(request, needed, scratch)

    model = loaded(saved.source, scratch)
    network = network_of(model)
    parts = Parts(model)
    start, *forced = tokenizer.prompt(direction)
    tokens = Tokens(
        source=_tokens(tokenizer, len(parts[network.encoder.embedding]), target=False),
        target=_tokens(tokenizer, network.head.outputs, target=True),
        start=start,
        end=tokenizer.end,
        unknown=tokenizer.unknown,
        pad=tokenizer.pad,
        banned=tokenizer.banned_ids(),
        adds_source_end=False,
    )
    converter = Converter(network, parts.__getitem__, store, int8=request.int8, states_scales=True)
    with store.checkpoints.including(weight.detach() for weight in model.parameters()):
        converted = converter.model(tokens, direction)
        with out.replacing() as staging:
            converted.save(str(staging))
            for name, contents in _tokenizer_files(files, tokenizer).items():
                (staging / name).write_bytes(contents)
            weights.require_unchanged()
    usage = "AutoTokenizer loads its tokenizer."
    if forced:
        usage += f" Give each line the target_prefix {[tokens.target[token] for token in forced]}."
    return usage


def _converting_bytes(saved: SavedModel, store: Store, *, int8: bool) -> int:
    """Return the bytes of the largest matrix as it is written, and of what is held beside it."""
    config = saved.tokenizer.config
    largest_weight = max(weight.nbytes for weight in skeleton(config, saved.source).parameters())
    queries_keys_values = 3 * _FLOAT * config.d_model**2  # which become one matrix
    largest = max(largest_weight, queries_keys_values)
    if int8:
        largest //= _FLOAT
    slices = _SLICES * _FLOAT * store.device.profile.slice_elements
    return int(largest + slices + _TOKEN_BYTES * len(saved.tokenizer))


def _tokens(tokenizer: PretrainedTokenizer, rows: int, *, target: bool) -> list[str]:
    by_id = {index: token for token, index in tokenizer.vocabulary(target=target).items()}
    return [by_id.get(index, f"<unused {index}>") for index in range(rows)]


def _tokenizer_files(files: Files, tokenizer: PretrainedTokenizer) -> Files:
    """config.json is CTranslate2's here, so the tokenizer's own config has to name its class."""
    config = json_in(files, TOKENIZER_CONFIG)
    config["tokenizer_class"] = type(tokenizer.theirs).__name__
    kept = {name: contents for name, contents in files.items() if name not in _MODEL_CONFIGS}
    return kept | {TOKENIZER_CONFIG: as_json(config)}
