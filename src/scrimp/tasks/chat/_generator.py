"""`scrimp.Generator`: a language model's answers, inside a memory budget."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from scrimp.backends._registration import CHAT
from scrimp.backends._registry import backend_of, open_model
from scrimp.errors import InputError
from scrimp.memory._sizes import Size
from scrimp.runs._folder import RunFolder
from scrimp.settings._config import check_setting
from scrimp.settings._saved import Wishes
from scrimp.tasks.chat._asking import NEW_TOKENS, Asking
from scrimp.text._reading import windows
from scrimp.text._sources import FileName
from scrimp.text.conversations._example import Example
from scrimp.text.conversations._shapes import question_of
from scrimp.utils._forking import Turns, usable_threads

if TYPE_CHECKING:
    from scrimp.backends.causal._language_model import LanguageModel

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]

_AT_ONCE = 2**15  # characters of prompts


class Reply(NamedTuple):
    text: str
    finished: bool  # False if it was cut at the limit


class Generator:
    """A causal language model that answers within a memory budget. Create it with `load`.

    The model may be larger than the budget. Threads may share it; their calls take turns.

    Attributes:
        budget_bytes: The memory budget, in bytes.
    """

    budget_bytes: int

    def __init__(self, _model: "LanguageModel", _threads: int | None) -> None:
        self._model = _model
        self._threads = _threads
        self._busy = Turns()
        self._last_call = threading.local()
        self.budget_bytes = _model.budget_bytes

    @classmethod
    def load(
        cls,
        run: FileName,
        memory: Size | None = None,
        *,
        device: str = "auto",
        threads: int | None = None,
        system: str | None = None,
    ) -> "Generator":
        """Load the model of a run, or a Hugging Face model.

        Args:
            run: The folder that was `out` in training, a Hugging Face folder, or a name on the hub.
            memory: The budget for the whole process, in bytes or as a string such as "1GiB" or
                "50%". None means 80% of the available memory.
            device: "auto", "cpu", "cuda" or "cuda:N".
            threads: The number of CPU threads. None keeps PyTorch's setting.
            system: A system message, for each conversation that has none. None keeps a run's own.

        Returns:
            A generator with the run's best weights.

        Raises:
            InputError: An argument is invalid, or this is no causal language model, or its weights
                are missing or damaged.
            BudgetTooSmall: Not even the shortest prompt fits in `memory`.
        """
        return cls(
            open_language_model(run, memory, device, threads, Wishes(system=system)), threads
        )

    @property
    def finished(self) -> list[bool]:
        """For each answer of this thread's last call, False if it was cut at the limit."""
        return list(getattr(self._last_call, "finished", ()))

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = 0.0,
        seed: int = 1,
    ) -> list[str]:
        """Answer each prompt.

        Args:
            prompts: Each is a string, a list of messages, or a row as training reads it.
            max_new_tokens: The most tokens in an answer. `finished` tells which ones reached it.
            temperature: 0 takes the likeliest token each time. Above 0, tokens are sampled.
            seed: With a prompt's place in the list, it decides what is sampled.

        Returns:
            The answers, in the order of their prompts.

        Raises:
            InputError: A prompt is not valid, or is longer than the model takes.
            BudgetTooSmall: A prompt and its answer do not fit in the budget.
        """
        if isinstance(prompts, str | Mapping):
            raise InputError("generate takes a list of prompts. Put this one in a list.")
        asking = Asking(max_new_tokens, temperature, seed)
        asking.check()
        numbered = enumerate(prompts, start=1)
        questions = (question_of(prompt, f"Prompt {number}") for number, prompt in numbered)
        found = list(replies(self, questions, asking))
        self._last_call.finished = [reply.finished for reply in found]
        return [reply.text for reply in found]


def open_language_model(
    name: FileName, memory: Size | None, device: str, threads: int | None, wishes: Wishes
) -> "LanguageModel":
    check_setting("threads", threads)
    check_setting("system", wishes.system)
    folder = RunFolder(Path(name))
    if backend_of(folder).task != CHAT:
        raise InputError(f"{name} is not a causal language model. Use scrimp translate.")
    run, _ = open_model(folder, wishes)
    from scrimp.backends.causal._language_model import LanguageModel
    from scrimp.memory._devices import get_device, working_on

    where = get_device(device)
    with working_on(where, usable_threads(threads)):
        return LanguageModel(run, folder, where, memory)


def has_template(generator: Generator) -> bool:
    return generator._model.form.has_template


def replies(
    generator: Generator,
    questions: Iterable[Example],
    asking: Asking,
    first: int = 0,
    on_text: Callable[[str], None] | None = None,
) -> Iterator[Reply]:
    """Answer questions, which are numbered from `first`. `on_text` gets one's text as it comes."""
    model = generator._model
    for window in windows(questions, lambda question: len(question.question()), _AT_ONCE):
        with generator._busy.taken(), model.working(generator._threads):
            found = model.reply(window, *asking, first=first, on_text=on_text)
        first += len(window)
        yield from (Reply(text, finished) for text, finished in found)
