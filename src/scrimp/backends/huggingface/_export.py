"""`scrimp export` for a pretrained model: packed, or in one direction for another engine."""

import shutil

from scrimp.backends._export_folder import (
    CTRANSLATE2_FILES,
    WEIGHT_FILES,
    ExportFolder,
    claimed,
)
from scrimp.backends._exporting import BARE_MODEL, ExportRequest
from scrimp.backends.huggingface._ctranslate2 import export_ctranslate2
from scrimp.backends.huggingface._files import TOKENIZER_CONFIG, Files, as_json, json_in
from scrimp.backends.huggingface._model import skeleton
from scrimp.backends.huggingface._packed_export import export_packed
from scrimp.backends.huggingface._pretrained import MARK, PREFIX_KEY, SMALL_FILES
from scrimp.backends.huggingface._retying import write_if_head_is_stale
from scrimp.backends.huggingface._saved_model import SavedModel
from scrimp.backends.huggingface._weight_check import WeightFiles
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.memory._allocator import tune_allocator
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import Direction

# transformers would add an adapter that it finds beside the weights.
_FILES = (*SMALL_FILES, *WEIGHT_FILES, *CTRANSLATE2_FILES, "adapter_config.json")


def export(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    request = request.for_an_encoder_decoder(folder.path)
    tune_allocator()
    model = SavedModel(run, folder)
    if request.format == "packed":
        return export_packed(model, run.text.max_len, request)
    direction = model.direction(request.source, request.target, ("--from", "--to"))
    tokenizer = model.tokenizer
    files = _for_direction(tokenizer, direction)
    with claimed(request.out, model.source.folder, _FILES) as out:
        if request.format == "ctranslate2":
            usage = export_ctranslate2(model, direction, files, request, out)
        else:
            usage = _copy(model, files, request, out)
    tags = (f"{tokenizer.subword(token)} " for token in tokenizer.source_tag(direction))
    start = "".join(tags) + tokenizer.prefix
    if start:
        usage += f' Put "{start}" before each source.'
    if request.format == "ctranslate2":
        usage += f" {BARE_MODEL}"
    return usage


def _copy(model: SavedModel, files: Files, request: ExportRequest, out: ExportFolder) -> str:
    """Export the model for transformers, and return a hint on how to use it."""
    # A run's weights need no comparing, as they record the config that they were made with.
    expected = None if model.is_run else skeleton(model.tokenizer.config, model.source)
    request.require_room(0, model.tokenizer_peak)
    weights = WeightFiles(model.source)
    weights.require_checksums()
    if expected is not None:
        weights.require_weights_of(expected)
    with out.replacing() as staging:
        for name, contents in files.items():
            (staging / name).write_bytes(contents)
        if not write_if_head_is_stale(model.source, request, staging):
            for path in weights.paths:
                shutil.copyfile(path, staging / path.name)
        weights.require_unchanged()
    return "AutoModelForSeq2SeqLM and AutoTokenizer load it."


def _for_direction(tokenizer: PretrainedTokenizer, direction: Direction) -> Files:
    """Return the small files, set so that transformers translates in this direction unasked."""
    files = dict(tokenizer.files())

    def update(name: str, changes: dict[str, object]) -> None:
        files[name] = as_json(json_in(files, name) | changes)

    update("config.json", {MARK: list(direction), PREFIX_KEY: tokenizer.prefix})
    if not tokenizer.tags_sources:
        return files
    start, *forced = tokenizer.prompt(direction)
    generation: dict[str, object] = {
        "eos_token_id": tokenizer.end,
        "pad_token_id": tokenizer.pad,
        "decoder_start_token_id": start,
        "forced_bos_token_id": forced[0] if forced else None,
        "_from_model_config": False,
    }
    update("generation_config.json", generation)
    for key, language in zip(("src_lang", "tgt_lang"), direction, strict=True):
        name = tokenizer.family.exported_language(tokenizer.theirs, tokenizer.code(language))
        if name is not None:
            update(TOKENIZER_CONFIG, {key: name})
    return files
