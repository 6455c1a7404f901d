"""Planning a causal language model's fine-tuning from its config, and then loading that model."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.backends.causal._adapters import add_adapters
from scrimp.backends.causal._files import CONFIG, CausalFiles, positions_of
from scrimp.backends.causal._loading import (
    causal_config,
    causal_skeleton,
    load_causal,
    stays_in_its_files,
)
from scrimp.backends.causal._loss import SMALLEST_PACK, AnswerLoss, Rows, all_trained
from scrimp.backends.causal._packing import use_packed_attention
from scrimp.backends.causal._trainer import ChatTrainer, Setup
from scrimp.backends.causal._traits import Traits, longest_packed, traits_of
from scrimp.backends.huggingface._division import (
    Division,
    allocate_weights,
    divide,
    prepare_precision,
    require_room_to_load,
    weights_in_checkpoints,
)
from scrimp.backends.huggingface._files import Files
from scrimp.backends.huggingface._footprint import Footprint, Workload, measured
from scrimp.backends.huggingface._model import scratch_folder, ties_of
from scrimp.backends.huggingface._tensors import copy_weights
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import rank_budget
from scrimp.memory._devices import Device
from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._sizes import MIB
from scrimp.memory._torch_build import exit_bytes
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.runs._folder import RunFolder
from scrimp.settings._advice import Advice, advice_lines, as_flags
from scrimp.settings._resolve import ResolvedRun
from scrimp.train_step import GAPS, Offloader, move_resident

_log = logging.getLogger("scrimp")
_ADVISED_RANK = 16
_ID_BYTES = 128  # for each token of a batch, in its arrays, its rows and their borders
_TEXT_BYTES = 4 * MIB  # for a window of validation's examples, and for BLEU
# A pack needs this many tokens for its products to hide the reading of the weights.
_FEWEST_TOKENS = 256
_ENOUGH_TOKENS = 512  # are worth offloading the optimizer's state for
_RESIDENT_SHARE = 4  # with the weights in memory, a pack gains nothing past this part of the most
_BLOCK_COPIES = 3  # a streamed block holds its activations, their gradients and its inputs
_CACHE_COPIES = 2  # the cache is copied when it grows
_LOGIT_COPIES = 8  # of one position's logits in fp32, while a token is chosen


class Lengths(NamedTuple):
    """What the plan needs to know of the examples, in tokens."""

    trained: int  # of the longest
    scored: int  # the same with validation's
    usual_batch: int
    new_tokens: int  # of the longest answer to generate
    reading_peak: int  # in bytes, if reading them has raised the process's peak


class _Plan(NamedTuple):
    division: Division
    traits: Traits
    search_bytes: int


class ChatPlanner:
    """Decides whether a run fits, from the model's config alone. It fetches weights in `build`."""

    def __init__(
        self,
        run: ResolvedRun,
        files: Files,
        lengths: Lengths,
        device: Device,
        ranks: Ranks,
        earlier_runtime: int | None = None,
        *,
        for_later: bool = False,
    ) -> None:
        config = run.config
        self._run = run
        self._files = files
        self._name = str(config.init)
        self._lengths = lengths
        self._device = device
        self._ranks = ranks
        self._earlier_runtime = earlier_runtime
        self._for_later = for_later
        self._budget = rank_budget(config.memory, device.available_bytes, on_host=device.is_host)
        self._folder = RunFolder(Path(config.out or "."))
        self._scratch = scratch_folder(self._folder.path)
        self._precision = prepare_precision(config.precision, device, ranks)
        if ranks.is_rank_zero:
            _log.info(f"Measuring the model on its longest example, of {lengths.scored:,} tokens.")
        with ranks.together():
            self._division, self._traits, self._search_bytes = self._planned(config.lora, lengths)

    def summary(self) -> dict[str, Any]:
        division = self._division
        found = list(self._advice())
        lowering = [advice for advice in found if advice.minimum_bytes < division.minimum_bytes]
        return {
            **division.summary(self._precision),
            "advice": [asdict(advice) for advice in lowering],
            "alternatives": [asdict(advice) for advice in found if advice not in lowering],
            "disk_bytes": division.disk_bytes(),
            "longest_example": self._lengths.scored,
        }

    def require_fit(self) -> int:
        """Return the bytes planned for the runtime, or raise `BudgetTooSmall`."""
        division = self._division
        if not division.leanest.fits:
            raise division.refusal(*advice_lines(self.summary()))
        if self._ranks.is_rank_zero and self._earlier_runtime is None:
            division.require_disk(self._folder)
        return division.parts["runtime"]

    def saving_bytes(self, step: int, total: int | None, validates: bool) -> int | None:
        """Return about how much the run's remaining saves write, if its length is known."""
        if total is None:
            return None
        length = self._run.length
        every = min(length.save_every, length.valid_every) if validates else length.save_every
        updates = max(0, total - step)
        saves = -(-updates // every)
        return saves * self._division.save_bytes(checkpoints=1, models=1)

    def build(self, stop_ids: Sequence[int], packed: int | None, *, resuming: bool) -> ChatTrainer:
        """Load the model, and give it its optimizer. A resume goes on to read its checkpoint.

        `packed` is what `longest_packed` gave when the run began, or None for a new run.
        """
        run = self._run
        if run.config.lora:
            with self._ranks.together():
                offloader = self._with_adapters(run.config.lora)
        else:
            offloader = self._trainable(resuming=resuming)
        positions = positions_of(json.loads(self._files[CONFIG]))
        with self._ranks.together():
            # Until its checkpoint is read, a resuming model is all zeros, and would pass any test.
            if packed is None:
                packed = longest_packed(offloader)
            elif packed:
                use_packed_attention(offloader.module)
        rows = Rows(self._pack_size(), self._lengths.scored, packed)
        setup = Setup(self._traits, rows, stop_ids, positions, packed)
        allowance = self._division.allowance(self._precision, self._search_bytes)
        return ChatTrainer(run.update, offloader, allowance, self._ranks, setup)

    def _config(self) -> Any:
        return causal_config(self._files, self._name, self._run.update.dropout)

    def _store(self) -> Store:
        return Store(self._device, ScratchFile(self._scratch) if self._scratch else None)

    def _with_adapters(self, rank: int) -> Offloader:
        """Every rank reads the frozen base from its own files, at the start and on a resume."""
        source = CausalFiles.find(self._name)
        require_room_to_load(source, self._scratch, self._division)
        model = load_causal(source, self._config(), self._scratch)
        add_adapters(model, rank, self._run.update.seed)
        move_resident(model, self._device.torch)
        is_in_files = stays_in_its_files(source, self._scratch)
        return Offloader(model, self._store(), keeps_frozen=is_in_files)

    def _trainable(self, *, resuming: bool) -> Offloader:
        """Rank 0 sends the weights in fp32, or they come from the checkpoint."""
        ranks = self._ranks
        source = None
        distinct = []
        with ranks.together():
            if ranks.is_rank_zero and resuming:
                distinct = weights_in_checkpoints(self._folder)
            elif ranks.is_rank_zero:
                files = CausalFiles.find(self._name)
                require_room_to_load(files, self._scratch, self._division)
                source = load_causal(files, self._config(), self._scratch)
                distinct = list(ties_of(source).values())
        model = causal_skeleton(self._config(), self._name, ranks.broadcast(distinct))
        move_resident(model, self._device.torch)
        offloader = Offloader(model, self._store())
        with ranks.together():
            allocate_weights(offloader, self._division.kept_weight_bytes)
        if not resuming:
            copy_weights(model, offloader.store, source, ranks)
        return offloader

    def _pack_size(self) -> int:
        """Return the tokens in a pack: as many as are faster, and as are likely to fit."""
        division = self._division
        footprint = division.footprint
        profile = self._device.profile
        token = self._traits.token_bytes
        spare = division.search_spare - footprint.least_workspace
        room = (
            spare - footprint.large["weights"] - footprint.large["gradients"] - profile.loss_bytes
        )
        if room > 0:
            beside_state = (room - footprint.large["optimizer"]) // token
            size = max(_FEWEST_TOKENS, beside_state, min(room // token, _ENOUGH_TOKENS))
            most = profile.micro_batch_tokens // _RESIDENT_SHARE
        else:  # each pack reads all the weights, so there should be few
            size = min(self._lengths.trained, SMALLEST_PACK)  # which the least workspace holds
            size += spare * self._traits.layers // (_BLOCK_COPIES * token)
            most = profile.micro_batch_tokens
        # A batch varies around its usual size.
        useful = max(self._lengths.scored, 3 * self._lengths.usual_batch // (2 * self._ranks.size))
        return max(2, min(size, most, useful))

    def _planned(self, lora: int | None, lengths: Lengths) -> _Plan:
        run = self._run
        device = self._device
        model = causal_skeleton(self._config(), self._name)
        if lora:
            add_adapters(model, lora, run.update.seed)
        move_resident(model, device.torch)
        traits = traits_of(Offloader(model, Store(device, None), keeps_frozen=bool(lora)))
        rows = Rows(lengths.scored, lengths.scored, longest_packed=0)
        smoothing = run.update.label_smoothing
        work = Workload(
            loss=AnswerLoss(model, rows, smoothing, traits.head),
            longest_trained=rows.padded([all_trained(lengths.trained)] * 2),
            longest_scored=rows.padded([all_trained(lengths.scored)] * 2),
            least_search=0,
            row_tokens=lengths.trained,
            batch_tokens=max(lengths.trained, lengths.usual_batch),
            token_bytes=traits.token_bytes,
            generating_bytes=_generating_bytes(model, traits),
            cache_bytes=_cache_bytes(traits, lengths),
        )
        decay = run.update.weight_decay
        footprint = measured(model, work, device, self._precision, decay, keeps_frozen=bool(lora))
        fixed = self._fixed(footprint, lora, lengths)
        division = divide(fixed, footprint, can_offload=self._scratch is not None)
        # Generating sizes its own batches, and moves the weights as it needs.
        return _Plan(division, traits, footprint.least_workspace)

    def _fixed(self, footprint: Footprint, lora: int | None, lengths: Lengths) -> Ledger:
        """Return the account of all that cannot be offloaded."""
        device = self._device
        profile = device.profile
        # The settings that advice varies change the runtime too, so each has its own estimate.
        name = f"chat-{device.torch.type}-{self._run.config.threads}-{lengths.scored}-{lora}"
        device.release_cached()
        held = device.held_bytes() + profile.first_use_bytes
        earlier = self._earlier_runtime
        runtime = runtime_estimate(name, held, profile, earlier, for_later=self._for_later)
        text = _TEXT_BYTES + _ID_BYTES * max(lengths.scored, 2 * lengths.usual_batch)
        reading = start_up_estimate("chat-reading", lengths.reading_peak)
        return (
            Ledger(self._budget, profile)
            .adding({"runtime": runtime, **footprint.small})
            .with_reserve("temporaries")
            .adding_on_host({"text": text})
            .with_other_peaks(reading, runtime + exit_bytes())
        )

    def _advice(self) -> Iterator[Advice]:
        """Price the changes that might help. A run that is resuming cannot make them."""
        if self._earlier_runtime is not None:
            return
        lora = self._run.config.lora
        lengths = self._lengths
        half = max(2, lengths.scored // 2)
        shorter = lengths._replace(trained=min(half, lengths.trained), scored=half)
        ideas = [({"max_len": half}, lora, shorter)]
        if not lora and find_spec("peft"):
            ideas.append(({"lora": _ADVISED_RANK}, _ADVISED_RANK, lengths))
        own = self._division
        for changes, rank, other_lengths in ideas:
            if self._ranks.is_rank_zero:
                _log.info(f"Measuring it with {' '.join(as_flags(changes))}.")
            other = self._planned(rank, other_lengths).division
            lowers_minimum = other.minimum_bytes < own.minimum_bytes
            offloads_less = "lora" in changes and other.in_memory_bytes < own.in_memory_bytes
            if lowers_minimum or offloads_less:
                minimums = other.minimum_bytes, other.in_memory_bytes
                yield Advice(as_flags(changes), self._ranks.size, *minimums, changes_model=True)


def _generating_bytes(model: Any, traits: Traits) -> int:
    """Return what generating holds for a row of any length, beside one pass over its prompt."""
    logits = _LOGIT_COPIES * 4 * model.config.get_text_config().vocab_size
    return int(GAPS * (_CACHE_COPIES * traits.cache_bytes + logits))


def _cache_bytes(traits: Traits, lengths: Lengths) -> int:
    """Return the size of the keys and values of the longest prompt and its answer."""
    tokens = lengths.scored + _CACHE_COPIES * lengths.new_tokens
    return int(GAPS * tokens * traits.cache_token_bytes)
