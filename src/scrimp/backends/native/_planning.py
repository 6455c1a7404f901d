"""Planning the memory of a native training run, with advice on lowering its minimum."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from scrimp.backends._inputs import Inputs, Lexicons
from scrimp.backends.native._calibration import calibrate, operand_dtype, precision_name
from scrimp.backends.native._initialising import start_weights
from scrimp.backends.native._trainer import NativeTrainer
from scrimp.data._lexicon import LEXICON_RESIDUE, lexicon_bytes
from scrimp.distributed._group import Ranks
from scrimp.distributed._launch import even_split, launch, rank_budget
from scrimp.errors import InputError
from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB, where_it_goes
from scrimp.memory._torch_build import build_advice
from scrimp.memory.storage._places import nearest_folder, offload_obstacle
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.models._architectures import build_model, footprint_of
from scrimp.ops.compiled._fused import FusedKernels
from scrimp.planner._footprint import Footprint
from scrimp.planner._plan import Plan
from scrimp.planner._planner import plan_training
from scrimp.planner._state import State
from scrimp.runs._folder import MOST_CHECKPOINTS, MOST_MODELS, RunFolder
from scrimp.settings._advice import Advice, advice_lines, as_flags, ideas
from scrimp.settings._resolve import ResolvedRun
from scrimp.sparse._shard import Shard
from scrimp.text._metrics import metric_bytes
from scrimp.text._vocabulary import Vocabulary

_BUILDING = 8 * MIB  # the vocabulary and a block of lines, while they are turned into token ids


class NativePlanner:
    """The `Planner` for scrimp's own architectures. Create it inside `working_on`."""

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
        self.dtype = operand_dtype(config.precision, device, ranks)
        self._folder = RunFolder(Path(config.out or "."))
        # The run's folder may not exist yet, or on this machine. Only its file system matters.
        self._scratch = nearest_folder(self._folder.path)
        self._run = run
        self._inputs = inputs
        self._device = device
        self._ranks = ranks
        self._kernels = FusedKernels.named(run.kernels)
        self._machine = calibrate(
            config,
            device,
            self.dtype,
            ranks,
            earlier_runtime,
            training=True,
            for_later=for_later,
            kernels=self._kernels,
        )
        self._resuming = earlier_runtime is not None
        self._budget = rank_budget(config.memory, device.available_bytes, on_host=device.is_host)
        self.plan, self._obstacle = self._plan(run, inputs.vocab_size, ranks.size)

    def summary(self) -> dict[str, Any]:
        plan = self.plan
        found = sorted(self._advice(), key=lambda advice: advice.minimum_bytes)
        lowering = [a for a in found if a.flags and a.minimum_bytes < plan.minimum_bytes]
        return {
            "fits": plan.fits,
            "budget_bytes": plan.budget_bytes,
            "minimum_bytes": plan.minimum_bytes,
            "in_memory_bytes": plan.in_memory_bytes,
            "predicted_peak_bytes": plan.predicted_peak_bytes,
            "parameters": plan.footprint.parameters,
            "precision": precision_name(self.dtype),
            "kernels": self._run.kernels,
            "streams": plan.offloads,
            "no_streaming": self._obstacle,
            "parts": plan.parts,
            "notes": build_advice(on_host=self._device.is_host),
            "advice": [asdict(advice) for advice in lowering],
            "alternatives": [asdict(advice) for advice in found if advice not in lowering],
        }

    def require_fit(self) -> int:
        plan = self.plan
        if plan.fits:
            if self._ranks.is_rank_zero and self._folder.path.is_dir():
                sizes = self._sizes(self._run, self._inputs.vocab_size, self._ranks.size)
                self._folder.warn_if_short_of(self._saves_bytes(*sizes))
            return plan.parts["runtime"]
        raise plan.refusal("This run", where_it_goes(plan.parts), *advice_lines(self.summary()))

    @cached_property
    def tokenizer(self) -> Vocabulary:
        assert self._inputs.vocabulary is not None  # with no room to learn it, nothing fits
        return Vocabulary(self._inputs.vocabulary, self._run.text.tokens, self._machine.threads)

    def build(self, lexicons: Lexicons, *, resuming: bool) -> NativeTrainer:
        run = self._run
        where = self._device.torch
        ranks = self._ranks
        tokenizer = self.tokenizer
        spec = run.spec(len(tokenizer))
        sizes = even_split(len(tokenizer), ranks.size)
        shards = {}
        for name, touched in run.sparse_embeddings(spec).items():
            rows = torch.empty(sizes[ranks.rank], spec.dim, dtype=torch.float32, device=where)
            shards[name] = Shard(rows, sizes, ranks, room=min(touched, len(rows)))
        model = build_model(spec, where, self.dtype, trainable=True, shards=shards)
        if not resuming:
            start_weights(model, run, tokenizer, lexicons, ranks)
        trainer = NativeTrainer(
            model, self.plan, tokenizer, run.limits, self._device, ranks, self._kernels
        )
        with ranks.together():
            trainer.add_optimizer(run.update, self._store().zeros if self.plan.offloads else None)
        return trainer

    def _store(self) -> Store:
        file = ScratchFile(self._scratch) if self._device.is_host else None
        return Store(self._device, file)

    def _saves_bytes(self, footprint: Footprint, state: State) -> int:
        """Return the most disk space that checkpoints and models will add to the folder."""
        weights = 4 * footprint.parameters
        checkpoint = weights + state.saved_bytes(footprint)
        most = MOST_CHECKPOINTS * checkpoint + MOST_MODELS * weights
        return max(0, most - self._folder.saved_bytes())

    def _advice(self) -> Iterator[Advice]:
        """Yield single changes that lower the minimum budget, with or without offloading."""
        vocab_size = self._inputs.vocab_size
        changed = ideas(self._run, self._run.spec(vocab_size))
        options = {tuple(as_flags(changes)): (changes, self._ranks.size) for changes in changed}
        if self._resuming:  # it is too late to change the model
            options.clear()
        options[()] = {}, 2 * self._ranks.size  # no flags, but twice the processes
        for flags, (changes, ranks) in options.items():
            try:
                run = self._run.changed(**changes)
            except InputError:
                continue
            plan, _ = self._plan(run, changes.get("vocab_size", vocab_size), ranks)
            least = plan.minimum_bytes
            in_memory = plan.in_memory_bytes
            if least < self.plan.minimum_bytes or in_memory < self.plan.in_memory_bytes:
                yield Advice(list(flags), ranks, least, in_memory, changes_model=bool(flags))

    def _plan(self, run: ResolvedRun, vocab_size: int, ranks: int) -> tuple[Plan, str | None]:
        """Return the plan, and the reason why optimizer state cannot be offloaded, or None."""
        machine = self._machine
        if self._ranks.size == 1 < ranks:  # this process has no group whose cost it could measure
            added = self._device.profile.process_group_bytes
            machine = replace(machine, runtime_bytes=machine.runtime_bytes + added)
        footprint, state = self._sizes(run, vocab_size, ranks)
        obstacle = self._offload_obstacle(footprint, state)

        text = self._text_bytes(run)
        earlier_peak = self._preparing_peak(run, vocab_size, machine.runtime_bytes, text)
        if run.config.word_swap:
            text += LEXICON_RESIDUE
        plan = plan_training(
            footprint,
            machine,
            self._budget,
            run.limits,
            run.batch_size,
            state,
            can_offload=obstacle is None,
            text_bytes=text,
            earlier_peak=earlier_peak,
        )
        return plan, obstacle

    def _sizes(self, run: ResolvedRun, vocab_size: int, ranks: int) -> tuple[Footprint, State]:
        config = run.config
        spec = run.spec(vocab_size)
        sparse = run.sparse_embeddings(spec)
        dense = tuple(shape for name, shape in spec.shapes.items() if name not in sparse)
        state = State(dense, config.optimizer, ranks, tuple(sparse.values()), bool(config.average))
        return footprint_of(spec, self.dtype, self._kernels), state

    def _offload_obstacle(self, footprint: Footprint, state: State) -> str | None:
        if not state.offloadable_bytes:
            return None
        on_machine = launch().local_size * state.offloadable_bytes
        saves = self._saves_bytes(footprint, state)
        return offload_obstacle(self._device, self._scratch, on_machine, saves)

    def _text_bytes(self, run: ResolvedRun) -> int:
        """Return what reading, batching and scoring text hold during training."""
        inputs = self._inputs
        batches = len(run.objectives.all) * run.batch_size.host_bytes(inputs.lines)
        return inputs.reading_bytes + batches + metric_bytes(inputs.longest_reference, chrf=False)

    def _preparing_peak(self, run: ResolvedRun, vocab_size: int, runtime: int, text: int) -> int:
        """Return the peak of learning the vocabulary, making token ids and guessing lexicons."""
        inputs = self._inputs
        peaks = [
            inputs.learning.peak_bytes(runtime, halved=vocab_size < inputs.vocab_size),
            runtime + text + _BUILDING + inputs.building_bytes,
        ]
        if run.config.word_swap:
            peaks.append(runtime + text + lexicon_bytes(vocab_size))
        return max(peaks)
