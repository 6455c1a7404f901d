"""`scrimp export` for a pretrained model: one direction, for transformers or CTranslate2."""

import json
import shutil

from scrimp.memory._allocator import tune_allocator
from scrimp.text._sources import Direction
from scrimp.translation.backends._exporting import ExportRequest
from scrimp.translation.backends.huggingface._ctranslate2 import export_ctranslate2
from scrimp.translation.backends.huggingface._saved_model import SavedModel
from scrimp.translation.backends.huggingface.tokenizing._extending import as_json
from scrimp.translation.backends.huggingface.tokenizing._languages import M2M100, bare
from scrimp.translation.backends.huggingface.tokenizing._tokenizer import Files, PretrainedTokenizer
from scrimp.translation.config._resolve import ResolvedRun
from scrimp.translation.run._folder import RunFolder
from scrimp.translation.run._pretrained import MARK, PREFIX_KEY, SMALL_FILES


def export(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    tune_allocator()
    model = SavedModel(run, folder)
    direction = model.direction(request.source, request.target, ("--from", "--to"))
    tokenizer = model.tokenizer
    request.refuse_other_files([*SMALL_FILES, "model.safetensors", "model.bin"])
    files = _for_direction(tokenizer, direction)
    tags = (f"{tokenizer.subword(token)} " for token in tokenizer.source_tag(direction))
    start = "".join(tags) + tokenizer.prefix
    hint = f' Put "{start}" before each source.' if start else ""
    if request.format == "ctranslate2":
        return export_ctranslate2(model, direction, files, request) + hint
    request.require_room(0, model.tokenizer_peak)
    if model.is_run:
        folder.model_metadata()
    weights = model.source.weight_files()
    weights += model.source.folder.glob("*.index.json") if len(weights) > 1 else ()
    with request.staging() as staging:
        for name, contents in files.items():
            (staging / name).write_bytes(contents)
        for path in weights:
            shutil.copyfile(path, staging / path.name)
    return f"AutoModelForSeq2SeqLM and AutoTokenizer load it.{hint}"


def _for_direction(tokenizer: PretrainedTokenizer, direction: Direction) -> Files:
    """Return the small files, set so that transformers translates in this direction unasked."""
    files = dict(tokenizer.files())

    def update(name: str, changes: dict[str, object]) -> None:
        files[name] = as_json(json.loads(files.get(name, "{}")) | changes)

    update("config.json", {MARK: list(direction), PREFIX_KEY: tokenizer.prefix})
    if tokenizer.tags_sources:
        start, *forced = tokenizer.prompt(direction)
        tokens = {"eos_token_id": tokenizer.end, "pad_token_id": tokenizer.pad}
        forcing = {"decoder_start_token_id": start, "forced_bos_token_id": next(iter(forced), None)}
        update("generation_config.json", {**tokens, **forcing, "_from_model_config": False})
        for key, language in zip(("src_lang", "tgt_lang"), direction, strict=True):
            code = tokenizer.code(language)
            name = bare(code) if tokenizer.form is M2M100 else code
            # Two of these classes fail to load with a code that is not in their own list.
            is_strict = tokenizer.form is M2M100 or "MBart50" in type(tokenizer.theirs).__name__
            if not is_strict or name in tokenizer.theirs.lang_code_to_id:
                update("tokenizer_config.json", {key: name})
    return files
