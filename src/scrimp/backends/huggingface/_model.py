"""Making transformers' model: from its files, or from its config alone."""

import tempfile
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from scrimp.backends.huggingface._hub_model import HubModel
from scrimp.backends.huggingface._pretrained import Pretrained
from scrimp.backends.huggingface._ties import Contents, tie
from scrimp.backends.huggingface.families._registry import family_of
from scrimp.errors import InputError, ScrimpError
from scrimp.memory._allocator import untouched_zeros
from scrimp.memory._devices import is_out_of_memory
from scrimp.memory.storage._mapped import can_release_checkpoints
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.runs._folder import RunFolder
from scrimp.train_step import described, is_worth_offloading, load_in_slices
from scrimp.utils._cache import user_cache_folder
from scrimp.utils._faults import system_fault
from scrimp.utils._watched_file import WatchedFile

ADAPTER = "default"  # PEFT's name for the only one


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Keep transformers quiet, and turn its errors into one that names the model."""
    logging: Any = transformers.logging
    level = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # of many kinds, from several libraries
        if isinstance(error, ScrimpError) or is_out_of_memory(error):
            raise
        fault = system_fault(error)
        if fault:
            raise ScrimpError(
                f"The system failed while {name} was loading ({fault}). Check the disks and their "
                "free space, then run the same command again."
            ) from error
        raise InputError(f"Cannot load {name} ({described(error)}). Restore its files.") from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def config_of(settings: dict[str, Any], name: object, dropout: float | None = None) -> Any:
    """Return transformers' config. A `dropout` of 0 also turns off the other kinds."""
    # A config may name an attention kernel on the hub, which is code.
    kept = {key: value for key, value in settings.items() if "_implementation" not in key}
    with loading(name):
        family = family_of(kept, name)
        config = transformers.CONFIG_MAPPING[family.name].from_dict(kept)
    config.dtype = torch.float32
    if dropout:
        setattr(config, family.dropout_key, float(dropout))
    elif dropout is not None:
        for key in [key for key in vars(config) if "drop" in key]:
            setattr(config, key, 0.0)
    return config


def scratch_folder(*preferred: Path) -> Path | None:
    """Return the first usable folder on a disk, or None if offloading is impossible here."""
    folders = *preferred, user_cache_folder(), Path(tempfile.gettempdir()), Path("/var/tmp")
    for folder in filter(None, folders):
        with suppress(InputError, OSError):
            return ScratchFile(folder).folder
    return None


def whole_load_bytes(model: HubModel, scratch: Path | None) -> int:
    """Return the memory that loading takes for files that cannot be mapped and released."""
    files = model.weight_files()
    if scratch is None or not can_release_checkpoints():
        return sum(file.stat().st_size for file in files)
    old = (file for file in files if file.suffix == ".bin" and not zipfile.is_zipfile(file))
    return sum(file.stat().st_size for file in old)


def loaded(model: Pretrained, scratch: Path | None) -> Any:
    """Load a model in fp32 on the host. Its large weights stay in their files if they can."""
    return load(model, scratch)[0]


def load(model: Pretrained, scratch: Path | None) -> tuple[Any, bool]:
    """Return what `loaded` does, and whether a stale head in the files was left out."""
    run = RunFolder(model.folder)
    if run.config.is_file():
        run.model_metadata()  # checks the file
    files = model.weight_files()
    config = config_of(model.config, model)
    # Otherwise transformers would fill a whole table with noise for each name that the files lack.
    config.tie_word_embeddings = True
    with unchanged(model, files), loading(model):
        contents = Contents.of(files)
        found, report = load_in_slices(
            transformers.AutoModelForSeq2SeqLM,
            model.folder,
            ScratchFile(scratch) if scratch else None,
            config=config,
            # The folder's own may name remote code.
            generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would fetch their code from the hub
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    if missing:  # transformers has filled them with noise
        raise InputError(
            f"{model} lacks {len(missing)} of its weights, such as {missing[0]}. Restore its files."
        )
    had_stale_head = tie(found, model, contents)
    return found.eval(), had_stale_head


def skeleton(config: Any, name: object, distinct: Collection[str] = (), kind: Any = None) -> Any:
    """Return a model of zeros, whose large weights take no memory.

    The weights that `distinct` names are not tied to an earlier one, whatever the config says.
    `kind` is a class of transformers that makes the model, by default for an encoder-decoder.
    """
    kind = kind or transformers.AutoModelForSeq2SeqLM
    with loading(name), torch.device("meta"):
        model = kind.from_config(config, trust_remote_code=False)
    made: dict[Tensor, Tensor] = {}
    for path, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in made or path in distinct:
            made[weight] = nn.Parameter(_zeros(weight), weight.requires_grad)
        _replace(model, path, made[weight])
    for path, buffer in list(model.named_buffers()):
        _replace(model, path, torch.zeros_like(buffer, device="cpu"))
    return model


def ties_of(model: nn.Module) -> dict[str, str]:
    """Map each weight's name to the first name of the same weight."""
    first = {weight: name for name, weight in model.named_parameters()}
    return {name: first[weight] for name, weight in model.named_parameters(remove_duplicate=False)}


def add_lora(model: Any, rank: int, seed: int) -> None:
    """Freeze the weights, and give every linear layer but the head an adapter."""
    import peft

    head = model.get_output_embeddings()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and module is not head
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, model, ADAPTER)


@contextmanager
def unchanged(model: HubModel, paths: list[Path]) -> Iterator[None]:
    """Raise `ScrimpError` if a file of weights changes in the block, whatever else that causes."""
    with loading(model):
        files = [WatchedFile(path) for path in paths]
    try:
        yield
    finally:
        for file in files:
            file.require_unchanged()


def _zeros(like: Tensor) -> Tensor:
    if not is_worth_offloading(like):
        return torch.zeros_like(like, device="cpu")
    return torch.frombuffer(untouched_zeros(like.nbytes), dtype=like.dtype).view(like.shape)


def _replace(model: nn.Module, path: str, value: Tensor) -> None:
    owner, _, name = path.rpartition(".")
    setattr(model.get_submodule(owner), name, value)
