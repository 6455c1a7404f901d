"""A saved causal language model, loaded to score and to generate inside a budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scrimp.backends.causal._adapters import adapter_tensors, add_adapters
from scrimp.backends.causal._answering import Answer, Answering
from scrimp.backends.causal._encoding import TooLong
from scrimp.backends.causal._files import CausalFiles, positions_of
from scrimp.backends.causal._format import Wording
from scrimp.backends.causal._loading import (
    causal_config,
    load_causal,
    load_format,
    stays_in_its_files,
)
from scrimp.backends.causal._loss import AnswerLoss, Rows, TokenScores
from scrimp.backends.causal._traits import Traits, longest_packed, traits_of
from scrimp.backends.huggingface._model import scratch_folder, whole_load_bytes
from scrimp.backends.huggingface._tensors import saved
from scrimp.checkpoint._saving import load
from scrimp.data._labelled import Labelled
from scrimp.distributed._group import ALONE
from scrimp.errors import BudgetTooSmall, InputError
from scrimp.memory._devices import Device, working_on
from scrimp.memory._host import peak_resident_bytes
from scrimp.memory._ledger import Ledger, runtime_estimate, start_up_estimate
from scrimp.memory._overrun import keeping_to
from scrimp.memory._sizes import MIB, Size, budget_bytes, budget_too_small, round_up
from scrimp.memory._torch_build import exit_bytes
from scrimp.memory.storage._scratch_file import ScratchFile
from scrimp.memory.storage._store import Store
from scrimp.runs._folder import FOREIGN_FILE, RunFolder
from scrimp.settings._resolve import ResolvedRun
from scrimp.text.conversations._example import Example
from scrimp.train_step import BatchRunner, Budget, Offloader, move_resident
from scrimp.utils._forking import usable_threads
from scrimp.utils._keys import Stream, keyed_bits

_PACK_TOKENS = 512
_SHORTEST_WORK = 32 * MIB  # slices of weights, and the logits of a few tokens
_UNFINISHED_CHARACTER = "\ufffd"


class LanguageModel:
    """A run's best weights, or a Hugging Face model's. Large ones stay in their files.

    `held_bytes` of the budget are for the caller's own text.
    """

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        held_bytes: int = 0,
    ) -> None:
        config = run.config
        peak_before = peak_resident_bytes()
        self.device = device
        self.budget_bytes = budget_bytes(memory, device.available_bytes)
        self._held_bytes = held_bytes if device.is_host else 0
        own = CausalFiles.find(folder.path)
        self.files = own.run_files()
        self.positions = positions_of(own.config)
        wording = Wording(config.system, config.template is not False, date.today())
        self.form = load_format(self.files, str(own), wording)
        self.base = _base_of(run, folder) if own.has_adapter else own

        scratch = scratch_folder()
        peak = peak_resident_bytes()
        self._start_up = start_up_estimate("chat-tokenizer", peak if peak > peak_before else 0)
        whole = whole_load_bytes(self.base, scratch)
        if whole:  # it is read in its own type, and then held in fp32
            self._require_room(3 * whole)
        self.model = load_causal(self.base, causal_config(self.files, own), scratch)
        self.adapter_config = None
        if own.has_adapter:
            self.adapter_config = add_adapters(self.model, config.lora or 1, config.seed)
        move_resident(self.model, device.torch)
        store = Store(device, ScratchFile(scratch) if scratch else None)
        if own.has_adapter:
            tensors = adapter_tensors(self.model).items()
            load(folder.model, [saved(n, t, store) for n, t in tensors], ALONE, FOREIGN_FILE)
        self.model.requires_grad_(False)
        is_in_files = stays_in_its_files(self.base, scratch)
        self.offloader = Offloader(self.model, store, keeps_frozen=is_in_files)
        self._require_room(_SHORTEST_WORK)
        self._rows = Rows(_PACK_TOKENS, self.positions, 0)

    @contextmanager
    def working(self, threads: int | None) -> Iterator[None]:
        """Return the context for any use of the model."""
        with (
            working_on(self.device, usable_threads(threads)),
            keeping_to(self.device, self.budget_bytes),
        ):
            yield

    def loss(self, sequences: Sequence[Labelled]) -> float:
        """Return the summed loss of the trained tokens."""
        return sum(float(result.loss) for _, result in self._run(AnswerLoss, sequences))

    def token_scores(self, sequences: Sequence[Labelled]) -> list[NDArray[np.float32]]:
        """Return the log-probability of each sequence's trained tokens."""
        found = [np.zeros(0, np.float32)] * len(sequences)
        for pack, result in self._run(TokenScores, sequences):
            ends = np.cumsum([sequences[index].answer_tokens for index in pack])
            parts = np.split(result.output[0].cpu().numpy(), ends[:-1])
            for index, scores in zip(pack, parts, strict=True):
                found[index] = scores
        return found

    def prompt_ids(self, question: Example) -> list[int]:
        try:
            return self.form.prompt_ids(question, self.positions - 1)
        except TooLong as length:
            raise question.fault(
                f"this has about {length.tokens:,} tokens, and the model takes "
                f"{self.positions:,} with its answer. Shorten it."
            ) from None

    def reply(
        self,
        questions: Sequence[Example],
        max_new_tokens: int,
        temperature: float,
        seed: int,
        *,
        first: int,
        on_text: Callable[[str], None] | None,
    ) -> list[tuple[str, bool]]:
        """Return each answer, and whether it ended by itself. The questions count from `first`."""
        prompts = [self.prompt_ids(question) for question in questions]
        limit = max_new_tokens
        with self._refusing("Generating", "A smaller --max-new-tokens needs less."):
            if temperature or on_text:
                answers = []
                for number, prompt in enumerate(prompts, start=first):
                    own_seed = int(keyed_bits(seed, number, Stream.SAMPLING)[0]) >> 1
                    printer = self._printer(on_text) if on_text else None
                    answers.append(
                        self._answering.one(prompt, limit, temperature, own_seed, printer)
                    )
            else:
                found = self._answering.search(prompts, [limit] * len(prompts))
                answers = [best for best, *_ in found]
        return [(self.form.decode(each.ids), each.finished) for each in answers]

    def search(
        self, prompts: Sequence[list[int]], limits: Sequence[int], **options: Any
    ) -> list[list[Answer]]:
        """Return each prompt's best answers. `options` are those of transformers' `generate`."""
        with self._refusing("Translating"):
            return self._answering.search(prompts, limits, **options)

    @contextmanager
    def _refusing(self, subject: str, *hints: str) -> Iterator[None]:
        """A runner's minimum leaves out the caller's text, and does not name the flag."""
        try:
            yield
        except BudgetTooSmall as refusal:
            minimum = round_up(refusal.minimum_bytes + self._held_bytes, MIB)
            raise budget_too_small(subject, minimum, self.budget_bytes, *hints, flag=True) from None

    @cached_property
    def _answering(self) -> Answering:
        loss = AnswerLoss(self.model, self._rows, 0, None)
        runner = self._runner(loss)
        return Answering(runner, self.form.stop_ids, self.positions, lambda: self._longest_packed)

    @cached_property
    def _traits(self) -> Traits:
        return traits_of(self.offloader)

    @cached_property
    def _longest_packed(self) -> int:
        return longest_packed(self.offloader)

    @cached_property
    def _scorers(self) -> dict[type[AnswerLoss], BatchRunner]:
        self._rows = Rows(_PACK_TOKENS, self.positions, self._longest_packed)
        head = self._traits.head
        return {
            kind: self._runner(kind(self.model, self._rows, 0, head))
            for kind in (AnswerLoss, TokenScores)
        }

    def _run(self, kind: type[AnswerLoss], sequences: Sequence[Labelled]) -> list[tuple[Any, Any]]:
        """Return the indices in each row, and its result."""
        runner = self._scorers[kind]
        longest = max((len(each.ids) for each in sequences), default=0)
        while True:
            rows = list(self._rows.of(sequences))
            try:
                with self._refusing("Scoring the longest example"):
                    results = runner([row for _, row in rows])
            except BudgetTooSmall:
                if not self._rows.halve(longest):
                    raise
            else:
                return [(pack, result) for (pack, _), result in zip(rows, results, strict=True)]

    def _runner(self, loss: AnswerLoss) -> BatchRunner:
        offloader = self.offloader if self.offloader.store.file else None
        nbytes = self.budget_bytes - self._held_bytes
        budget = Budget(self.device, nbytes, offloader, suggests_offload=False)
        return BatchRunner(self.model, loss, None, budget, "always", trains=False)

    def _printer(self, on_text: Callable[[str], None]) -> Callable[[int], None]:
        """A token's text may depend on those before it, or be only a part of a character."""
        ids: list[int] = []
        shown = 0

        def on_token(token: int) -> None:
            nonlocal shown
            ids.append(token)
            text = self.form.decode(ids).rstrip(_UNFINISHED_CHARACTER)
            on_text(text[shown:])
            shown = max(shown, len(text))

        return on_token

    def _require_room(self, nbytes: int) -> None:
        """Refuse a budget that would not hold `nbytes` of work beside the process as it is."""
        device = self.device
        profile = device.profile
        device.release_cached()
        held = device.held_bytes() + profile.first_use_bytes
        runtime = runtime_estimate(f"chat-inference-{device.torch.type}", held, profile)
        ledger = Ledger(self.budget_bytes, profile).with_reserve()
        ledger = ledger.adding({"runtime": runtime, "text": self._held_bytes, "working": nbytes})
        ledger = ledger.with_other_peaks(self._start_up, runtime + exit_bytes())
        if not ledger.fits:
            raise ledger.refusal("This model", margin=profile.retry_margin, flag=True)


def _base_of(run: ResolvedRun, folder: RunFolder) -> CausalFiles:
    """Return the model that a run's adapter belongs to."""
    base = CausalFiles.find(str(run.config.init))
    if base.fingerprint() != folder.model_metadata().get("base"):
        raise InputError(
            f"The weights of {base} are not those that {folder.path} was trained on. Restore them, "
            f"or put their place as init in {folder.config}."
        )
    return base
