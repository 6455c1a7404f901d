"""A causal language model as a translator: each sentence is set in a prompt, and answered."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scrimp.backends.causal._answering import longest_translation
from scrimp.backends.causal._format import ChatFormat
from scrimp.backends.causal._language_model import LanguageModel
from scrimp.data._labelled import Labelled
from scrimp.distributed._group import ALONE
from scrimp.errors import InputError
from scrimp.memory._devices import Device
from scrimp.memory._sizes import Size
from scrimp.planner._planner import Limits
from scrimp.runs._folder import RunFolder
from scrimp.runs._protocols import MemoryReport
from scrimp.search._settings import Scored, SearchSettings
from scrimp.settings._directions import pick_direction
from scrimp.settings._resolve import ResolvedRun
from scrimp.text._sources import UNNAMED, Direction
from scrimp.text._tokenizer import WORD_STARTS, Ids, in_parts, stretches
from scrimp.text.conversations._example import Example
from scrimp.text.conversations._prompts import prompt_for

_LONGEST_SENTENCE = 256  # tokens; a longer one is translated in parts
_SHARE_OF_POSITIONS = 5  # a sentence, its prompt and a translation of twice its length must fit
# These vocabularies favour English, so another language may take this many times the tokens.
_LENGTH_RATIO = 2.0


class PlainTokenizer:
    """The `Tokenizer` of a sentence by itself. The prompt is put around it later."""

    def __init__(self, form: ChatFormat) -> None:
        self._form = form
        self.end = form.stop_ids[0]
        unknown = form.tokenizer.unk_token_id
        # Byte-level vocabularies have none, and often give its name to the end token.
        self.unknown = -1 if unknown is None or unknown in form.stop_ids else unknown
        self.blank = form.encode_text(" _")[-1]

    def __len__(self) -> int:
        return len(self._form.tokenizer)

    def side(self, language: str, *, target: bool) -> "PlainTokenizer":
        return self

    def encode_all(self, lines: Sequence[str], limit: int | None) -> list[list[int]]:
        return [list(self._ids(line))[:limit] for line in lines]

    def encode_parts(self, line: str, limit: int) -> Iterator[list[int]]:
        return in_parts(self._ids(line), limit, self._form.tokenizer.convert_ids_to_tokens)

    def add_special_tokens(self, ids: Sequence[int]) -> list[int]:
        return [*ids, self.end]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._form.decode(ids).split())

    def subword(self, index: int) -> str:
        return str(self._form.tokenizer.convert_ids_to_tokens(index))

    def lacks(self, ids: Sequence[int]) -> bool:
        return self.unknown in ids

    def banned_ids(self) -> list[int]:
        return []

    def word_starts(self) -> NDArray[np.bool_]:
        return np.array([self.subword(index).startswith(WORD_STARTS) for index in range(len(self))])

    def files(self) -> dict[str, bytes]:
        return {}

    def _ids(self, line: str) -> Iterator[int]:
        for stretch in stretches(line):
            yield from self._form.encode_text(stretch)


class PromptedInference:
    """The `Inference` of a causal language model."""

    takes_paragraphs = False
    length_ratio = _LENGTH_RATIO
    ranks = ALONE

    def __init__(
        self,
        run: ResolvedRun,
        folder: RunFolder,
        device: Device,
        memory: Size | None,
        settings: SearchSettings,
        text_bytes: int,
        precision: str,
    ) -> None:
        if run.config.prompt is None:
            raise InputError(
                f"{folder.path} is a language model that was not trained on pairs. Say how to ask "
                'it, as in --prompt "Translate into French: {text}", or use scrimp generate.'
            )
        if precision != "fp32":
            raise InputError(
                f"--precision {precision} is not for a language model. For speed, export it with "
                "--format gguf."
            )
        self._prompt = run.config.prompt
        self._model = LanguageModel(run, folder, device, memory, text_bytes)
        self.device = device
        self.tokenizer = PlainTokenizer(self._model.form)
        self.directions = run.objectives.directions
        longest = max(2, min(_LONGEST_SENTENCE, self._model.positions // _SHARE_OF_POSITIONS))
        self.limits = Limits(longest, longest, longest, longest, longest_translation(longest))

    def direction(
        self, source: str | None, target: str | None, names: tuple[str, str]
    ) -> Direction:
        """A prompt can name any two languages, whichever the run was trained on."""
        if source and target:
            found = source, target
        elif self.directions == [UNNAMED]:
            found = source or UNNAMED[0], target or UNNAMED[1]
        else:
            found = pick_direction(self.directions, source, target, names)
        prompt_for(self._prompt, found)  # which refuses a language that it needs and lacks
        return found

    def search(
        self,
        sources: list[Ids],
        direction: Direction,
        limits: list[int],
        settings: SearchSettings,
        banned: ArrayLike,
    ) -> list[list[Scored]]:
        prompts = [self._prompt_ids(source, direction) for source in sources]
        options = {}
        if settings.beam > 1:
            options = {
                "num_beams": settings.beam,
                "num_return_sequences": settings.n_best,
                "length_penalty": settings.length_penalty,
            }
        found = self._model.search(prompts, limits, **options)
        if not settings.needs_scores:  # which would take another pass
            return [[(0.0, answer.ids) for answer in answers] for answers in found]
        sequences = []
        for prompt, answers in zip(prompts, found, strict=True):
            for ids, finished in answers:
                ending = [self.tokenizer.end] if finished or not ids else []
                sequences.append(_answered(prompt, ids + ending))
        scores = (
            float(each.sum()) / len(each) ** settings.length_penalty
            for each in self._model.token_scores(sequences)
        )
        return [[(next(scores), answer.ids) for answer in answers] for answers in found]

    def token_scores(
        self, sources: list[Ids], targets: list[list[int]], direction: Direction
    ) -> list[NDArray[np.float32]]:
        prompts = (self._prompt_ids(source, direction) for source in sources)
        return self._model.token_scores(list(map(_answered, prompts, targets)))

    def make_room(self, settings: SearchSettings, text_bytes: int) -> None:
        """Each search measures its own prompts, and refuses before it takes the memory."""

    def memory(self) -> MemoryReport:
        budget = self._model.budget_bytes
        parameters = sum(weight.numel() for weight in self._model.model.parameters())
        offloads = self._model.offloader.offloaded_bytes("weights") > 0
        return MemoryReport(budget, budget, {}, parameters, "fp32", offloads)

    def _prompt_ids(self, source: Ids, direction: Direction) -> list[int]:
        text = self._model.form.decode(source[:-1].tolist()).strip()
        prompt = prompt_for(self._prompt, direction)
        message = {"role": "user", "content": text}
        return self._model.prompt_ids(Example("--prompt", "completion", [message], prompt=prompt))


def _answered(prompt: list[int], answer: list[int]) -> Labelled:
    return Labelled.of(prompt + answer, [False] * len(prompt) + [True] * len(answer))
