"""`scrimp export` for a causal language model: merged, as an adapter, or for llama.cpp."""

import gc
import json
from pathlib import Path

import torch

from scrimp.backends._export_folder import WEIGHT_FILES, ExportFolder, claimed
from scrimp.backends._exporting import ExportRequest
from scrimp.backends.causal._adapters import adapter_tensors
from scrimp.backends.causal._files import CONFIG, GENERATION_CONFIG, MARK, SMALL_FILES, CausalFiles
from scrimp.backends.causal._language_model import LanguageModel
from scrimp.backends.causal._merging import MergedWeights
from scrimp.backends.causal._probe import read_probe
from scrimp.backends.causal.gguf._export import needed_bytes, require_supported, write_gguf
from scrimp.backends.huggingface._files import Files, as_json
from scrimp.checkpoint._dtypes import stored_name
from scrimp.checkpoint._tensor_file import write_tensors
from scrimp.data._labelled import Labelled
from scrimp.errors import InputError
from scrimp.memory._devices import get_device, working_on
from scrimp.memory._overrun import keeping_to
from scrimp.memory._sizes import MIB
from scrimp.memory._windows import bytes_of
from scrimp.runs._folder import RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.utils._forking import usable_threads

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILE = "adapter_model.safetensors"
_FILES = (*SMALL_FILES, *WEIGHT_FILES, _ADAPTER_CONFIG, _ADAPTER_FILE, "model.gguf", "Modelfile")
_WRITING_BYTES = 32 * MIB  # a window of weights in each of its types, and an adapter's factors


def export(run: ResolvedRun, folder: RunFolder, request: ExportRequest) -> str:
    kind = request.format or "huggingface"
    if kind in ("ctranslate2", "packed"):
        raise InputError(
            f"{folder.path} is a language model. Give --format huggingface, peft or gguf."
        )
    if request.int8 and kind != "gguf":
        raise InputError("--quantization is for --format gguf. Add that, or drop it.")
    if request.precision and kind != "huggingface":
        raise InputError("--precision is for --format huggingface. Drop it.")
    if kind == "peft" and not run.config.lora:
        raise InputError(f"{folder.path} has no adapter, as it is no run with --lora.")
    device = get_device("cpu")
    source = CausalFiles.find(folder.path).folder
    with claimed(request.out, source, _FILES) as out, working_on(device, usable_threads(None)):
        if kind == "huggingface":
            return _merged(run, folder, request, out)
        model = LanguageModel(run, folder, device, request.memory)
        with keeping_to(device, model.budget_bytes):
            if kind == "peft":
                return _adapter(model, run, out)
            return _gguf(model, run, request, out)


def _merged(run: ResolvedRun, folder: RunFolder, request: ExportRequest, out: ExportFolder) -> str:
    device = get_device("cpu")
    model = LanguageModel(run, folder, device, request.memory)
    request.require_room(_WRITING_BYTES)
    probe = read_probe(folder, len(model.form.tokenizer))
    precision = request.precision or "fp32"
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    with out.replacing() as staging, keeping_to(device, model.budget_bytes):
        before = _mean_loss(model, probe)
        files = _small_files(model, run)
        files[CONFIG] = _with(files[CONFIG], dtype=str(dtype).removeprefix("torch."))
        _write(staging, files)
        _write_weights(staging / "model.safetensors", MergedWeights(model.offloader), dtype)
        del model
        gc.collect()  # its modules refer to each other, and the next model needs their memory
        usage = f"Its weights are in {precision}. AutoModelForCausalLM and AutoTokenizer load it."
        if not probe:
            return usage
        after = _mean_loss(LanguageModel(run, RunFolder(staging), device, request.memory), probe)
    tokens = sum(each.answer_tokens for each in probe)
    return f"{usage} Its loss on {tokens:,} tokens is {after:.4f}, and the run's is {before:.4f}."


def _adapter(model: LanguageModel, run: ResolvedRun, out: ExportFolder) -> str:
    assert model.adapter_config is not None
    tensors = adapter_tensors(model.model)
    settings = model.adapter_config.to_dict()
    settings |= {name: sorted(each) for name, each in settings.items() if isinstance(each, set)}
    settings |= {"base_model_name_or_path": str(run.config.init), "inference_mode": True}
    files = _small_files(model, run)
    # Given the base's config, transformers would look for the base's weights here too.
    files.pop(CONFIG)
    files[_ADAPTER_CONFIG] = as_json(settings)
    layout = {name: (stored_name(each.dtype), tuple(each.shape)) for name, each in tensors.items()}
    store = model.offloader.store
    with out.replacing() as staging:
        _write(staging, files)
        data = (bytes_of(store.on_host(each.detach())) for each in tensors.values())
        write_tensors(staging / _ADAPTER_FILE, layout, data, {})
    return f"PEFT's AutoPeftModelForCausalLM loads it, on top of {run.config.init}."


def _gguf(model: LanguageModel, run: ResolvedRun, request: ExportRequest, out: ExportFolder) -> str:
    config = model.model.config
    tokenizer = model.form.tokenizer
    if run.config.template is False:
        tokenizer.chat_template = None
    require_supported(config, tokenizer, int8=request.int8)
    request.require_room(needed_bytes(config, tokenizer) + _WRITING_BYTES)
    with out.replacing() as staging:
        write_gguf(
            staging,
            config,
            tokenizer,
            MergedWeights(model.offloader),
            name=request.out.resolve().name,
            stop_ids=model.form.stop_ids,
            system=run.config.system,
            int8=request.int8,
        )
    kind = "Q8_0" if request.int8 else "16 bits"
    usage = f"Its weights are in {kind}. Run llama-cli -m {request.out / 'model.gguf'}"
    if run.config.system:
        usage += " with the run's --system"
    return f"{usage}, or ollama create NAME -f {request.out / 'Modelfile'}."


def _small_files(model: LanguageModel, run: ResolvedRun) -> Files:
    """Make every token that ends a turn a stop, and record how the run words its prompts."""
    files = dict(model.files)
    generation = files.get(GENERATION_CONFIG, b"{}")
    stops = model.form.stop_ids
    files[GENERATION_CONFIG] = _with(generation, eos_token_id=stops, _from_model_config=False)
    wording = {name: getattr(run.config, name) for name in ("prompt", "system", "template")}
    files[CONFIG] = _with(files[CONFIG], **{MARK: wording})
    return files


def _with(data: bytes, **changes: object) -> bytes:
    return as_json(json.loads(data) | changes)


def _write(folder: Path, files: Files) -> None:
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def _write_weights(path: Path, weights: MergedWeights, dtype: torch.dtype) -> None:
    types = {name: weights.dtype_of(name, dtype) for name in weights.shapes}
    # Wide elements go first, so that all are aligned.
    names = sorted(types, key=lambda name: -types[name].itemsize)
    layout = {name: (stored_name(types[name]), weights.shapes[name]) for name in names}
    data = (bytes_of(window) for name in names for window in weights.windows(name, types[name]))
    write_tensors(path, layout, data, {})


def _mean_loss(model: LanguageModel, sequences: list[Labelled]) -> float:
    if not sequences:
        return 0.0
    return model.loss(sequences) / sum(each.answer_tokens for each in sequences)
