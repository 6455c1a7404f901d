"""Planning the fine-tuning of a translation model from its config, and then loading that model."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from scrimp.backends._inputs import Inputs, Lexicons
from scrimp.backends.huggingface._division import (
    Division,
    allocate_weights,
    divide,
    prepare_precision,
    require_room_to_load,
    weights_in_checkpoints,
)
from scrimp.backends.huggingface._footprint import Footprint, Workload, measured
from scrimp.backends.huggingface._loss import PairLoss, longest_rows
from scrimp.backends.huggingface._model import (
    add_lora,
    config_of,
    loaded,
    scratch_folder,
    skeleton,
    ties_of,
    whole_load_bytes,
)
from scrimp.backends.huggingface._modules import network_of, token_tables
from scrimp.backends.huggingface._search_shape import token_floats
from scrimp.backends.huggingface._searching import least_room, room_for_search
from scrimp.backends.huggingface._starting import Start
from scrimp.backends.huggingface._tensors import copy_weights
from scrimp.backends.huggingface._ties import HEAD, is_head_tied
from scrimp.backends.huggingface._trainer import PretrainedTrainer
from scrimp.backends.huggingface.tokenizing._coded import special_tokens
from scrimp.backends.huggingface.tokenizing._tokenizer import (
    PretrainedTokenizer,
    limits_of,
)
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import rank_budget
from scrimp.memory._devices import Device
from scrimp.memory._host import peak_resident_bytes
from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._sizes import KIB
from scrimp.memory._torch_build import exit_bytes
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.runs._folder import RunFolder
from scrimp.settings._advice import Advice, advice_lines, as_flags
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._metrics import metric_bytes
from scrimp.train_step import Offloader, move_resident

_log = logging.getLogger("scrimp")
_TOKEN_BYTES = 3 * KIB // 2  # in a tokenizer, for a plan that has none to measure
_ADVISED_RANK = 16  # of the LoRA adapters that advice prices
_FLOAT_BYTES = 4
_SEEDS = 2**62  # torch takes only a seed that fits in 64 bits


class _Plan(NamedTuple):
    division: Division
    search_bytes: int


class PretrainedPlanner:
    """The `Planner` for a Hugging Face model. It fetches weights only in `build`."""

    def __init__(
        self,
        run: ResolvedRun,
        inputs: Inputs,
        device: Device,
        ranks: Ranks,
        earlier_runtime: int | None = None,
        *,
        for_later: bool = False,
    ) -> None:
        config = run.config
        peak_before = peak_resident_bytes()
        self._run = run
        self._inputs = inputs
        self._device = device
        self._ranks = ranks
        self._earlier_runtime = earlier_runtime
        self._is_new = earlier_runtime is None
        self._for_later = for_later
        self._budget = rank_budget(config.memory, device.available_bytes, on_host=device.is_host)
        self._folder = RunFolder(Path(config.out or "."))
        self._scratch = scratch_folder(self._folder.path)
        self._precision = prepare_precision(config.precision, device, ranks)
        self._start = Start(run, ranks, resuming=not self._is_new, reads_text=bool(inputs.lines))
        peak = peak_resident_bytes()
        self._tokenizer_peak = 0
        if peak > peak_before:  # an earlier peak is not this run's doing
            self._tokenizer_peak = start_up_estimate("tokenizer", peak)
        if ranks.is_rank_zero:
            _log.info("Measuring the model on its longest pair.")
        with ranks.together():
            self._division, self._search_bytes = self._planned(run)

    @property
    def tokenizer(self) -> PretrainedTokenizer:
        assert self._start.tokenizer is not None
        return self._start.tokenizer

    def summary(self) -> dict[str, Any]:
        division = self._division
        found = list(self._advice())
        lowering = [advice for advice in found if advice.minimum_bytes < division.minimum_bytes]
        return {
            **division.summary(self._precision),
            "advice": [asdict(advice) for advice in lowering],
            "alternatives": [asdict(advice) for advice in found if advice not in lowering],
            "disk_bytes": division.disk_bytes(),
        }

    def require_fit(self) -> int:
        division = self._division
        if not division.leanest.fits:
            raise division.refusal(*advice_lines(self.summary()))
        if self._ranks.is_rank_zero and self._is_new:
            division.require_disk(self._folder)
        return division.parts["runtime"]

    def build(self, lexicons: Lexicons, *, resuming: bool) -> PretrainedTrainer:
        run = self._run
        ranks = self._ranks
        source = None
        distinct = []
        with ranks.together():
            if self._start.source and resuming:
                distinct = weights_in_checkpoints(self._folder)
            elif self._start.source:
                source = self._loaded()
                distinct = list(ties_of(source).values())
        model = self._skeleton(run, ranks.broadcast(distinct))
        move_resident(model, self._device.torch)
        file = ScratchFile(self._scratch) if self._scratch else None
        offloader = Offloader(model, Store(self._device, file))
        with ranks.together():
            allocate_weights(offloader, self._room_for_weights())
        if not resuming:
            copy_weights(model, offloader.store, source, ranks)
            self._start.start_new_rows(model, offloader.store)
        del source
        allowance = self._division.allowance(self._precision, self._search_bytes)
        limits = limits_of(model.config, run.text.max_len, run.config.prefix)
        return PretrainedTrainer(run.update, offloader, self.tokenizer, limits, allowance, ranks)

    def _skeleton(self, run: ResolvedRun, distinct: list[str]) -> Any:
        config = run.config
        name = self._start.name
        model = skeleton(config_of(self._start.config, name, run.update.dropout), name, distinct)
        if config.lora:
            add_lora(model, config.lora, config.seed % _SEEDS)
            tables = token_tables(model)
            for table in tables:  # a new language has rows there to learn
                table.requires_grad_(bool(config.add_language))
        return model

    def _planned(self, run: ResolvedRun) -> _Plan:
        device = self._device
        # Where only the weights can tell, the plan leaves room for a head of its own.
        distinct = [] if is_head_tied(self._start.config) else [HEAD]
        model = self._skeleton(run, distinct)
        work = _workload(model, run, device)
        footprint = measured(model, work, device, self._precision, run.update.weight_decay)
        fixed = self._fixed(run, footprint, model.config.vocab_size)
        division = divide(fixed, footprint, can_offload=self._scratch is not None)
        search_bytes = room_for_search(
            network_of(model),
            device,
            beam=1,
            least=work.least_search,
            spare=division.search_spare,
            weights=footprint.large["weights"],
        )
        return _Plan(division, search_bytes)

    def _fixed(self, run: ResolvedRun, footprint: Footprint, vocab_size: int) -> Ledger:
        """Return the account of all that cannot be offloaded."""
        profile = self._device.profile
        runtime = self._runtime_bytes(run)
        reading_peak = runtime + self._inputs.building_bytes + profile.tokenizing_margin
        return (
            Ledger(self._budget, profile)
            .adding({"runtime": runtime, **footprint.small})
            .with_reserve("temporaries")
            .adding_on_host({"text": self._text_bytes(run, vocab_size)})
            .with_other_peaks(self._tokenizer_peak, reading_peak, runtime + exit_bytes())
        )

    def _runtime_bytes(self, run: ResolvedRun) -> int:
        config = run.config
        device = self._device
        # The settings that advice varies change the runtime too. Under one name, pricing them
        # would replace the estimate behind the minimum that this plan states.
        name = f"pretrained-train-{device.torch.type}-{config.threads}-{config.max_len}"
        if config.lora:
            name += "-lora"
        device.release_cached()
        held = device.held_bytes() + device.profile.first_use_bytes
        return runtime_estimate(
            name, held, device.profile, self._earlier_runtime, for_later=self._for_later
        )

    def _text_bytes(self, run: ResolvedRun, vocab_size: int) -> int:
        inputs = self._inputs
        nbytes = inputs.reading_bytes + metric_bytes(inputs.longest_reference, chrf=False)
        nbytes += len(run.objectives.all) * run.batch_size.host_bytes(inputs.lines)
        if not self._start.tokenizer:  # one that was loaded is in the runtime
            nbytes += _TOKEN_BYTES * vocab_size
        return nbytes

    def _advice(self) -> Iterator[Advice]:
        """Price the changes that might help. A run that is resuming cannot make them."""
        if not self._is_new:
            return
        ideas = [{"max_len": max(1, self._run.text.max_len // 2)}]
        if not self._run.config.lora and find_spec("peft"):
            ideas.append({"lora": _ADVISED_RANK})
        own = self._division
        for changes in ideas:
            other = self._planned(self._run.changed(**changes)).division
            lowers_minimum = other.minimum_bytes < own.minimum_bytes
            offloads_less = "lora" in changes and other.in_memory_bytes < own.in_memory_bytes
            if lowers_minimum or offloads_less:
                yield Advice(
                    as_flags(changes),
                    self._ranks.size,
                    other.minimum_bytes,
                    other.in_memory_bytes,
                    changes_model=True,
                )

    def _loaded(self) -> Any:
        """Load the weights to start from, unless the files that cannot be mapped do not fit."""
        source = self._start.source
        assert source is not None
        require_room_to_load(source, self._scratch, self._division)
        return loaded(source, self._scratch)

    def _room_for_weights(self) -> int:
        """While files that were read whole are held, all the large weights are offloaded."""
        source = self._start.source
        if source and self._scratch and self._is_new and whole_load_bytes(source, self._scratch):
            return 0
        return self._division.kept_weight_bytes


def _workload(model: Any, run: ResolvedRun, device: Device) -> Workload:
    prefix = run.config.prefix
    limits = limits_of(model.config, run.text.max_len, prefix)
    network = network_of(model)
    extra = special_tokens(prefix)
    pad = model.config.pad_token_id
    length = limits.trained + extra
    # What a pass saves for backward is about what its layers hold at their peaks.
    stacks = network.encoder, network.decoder
    floats = sum(len(stack.layers) * token_floats(stack, length) for stack in stacks)
    return Workload(
        loss=PairLoss(model, run.update.label_smoothing),
        longest_trained=longest_rows(limits.trained - 1 + extra, limits.trained + 1, pad),
        longest_scored=longest_rows(limits.scored - 1 + extra, limits.scored + 1, pad),
        least_search=least_room(network, device, limits, prefix, beam=1),
        row_tokens=length,
        batch_tokens=run.batch_size.most_targets(length),
        token_bytes=_FLOAT_BYTES * floats,
    )
