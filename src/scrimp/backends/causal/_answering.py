"""Generating with transformers' own `generate`, on as many prompts at a time as fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp.train_step import BatchRunner

_MOST_ROWS = 64  # all wait for the longest answer among them
_MOST_PADDING = 1.5  # the longest prompt of a group, against its shortest


class Answer(NamedTuple):
    ids: list[int]  # without the token that ended it
    finished: bool  # False if it was cut at its limit

    @staticmethod
    def until(stop_ids: Sequence[int], ids: list[int]) -> "Answer":
        for place, token in enumerate(ids):
            if token in stop_ids:
                return Answer(ids[:place], True)
        return Answer(ids, False)


def longest_translation(tokens: int) -> int:
    """Return the limit for the translation of a text of this length."""
    return 2 * tokens + 10


class Answering:
    """Answers prompts. `longest_padded` gives the most tokens of a row that may be padded."""

    def __init__(
        self,
        runner: BatchRunner,
        stop_ids: Sequence[int],
        positions: int,
        longest_padded: Callable[[], int],
    ) -> None:
        self._runner = runner
        self._stop_ids = list(stop_ids)
        self._positions = positions
        self._longest_padded = longest_padded

    def search(
        self, prompts: Sequence[list[int]], limits: Sequence[int], **options: Any
    ) -> list[list[Answer]]:
        """Return each prompt's best answers, of up to its limit of tokens."""
        limits = [self._limit(prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)]
        found: list[list[Answer]] = [[Answer([], False)] for _ in prompts]
        for group in self._groups(prompts, limits):
            limit = max(limits[index] for index in group)
            rows = self._generated([prompts[index] for index in group], limit, options)
            count = len(rows) // len(group)
            for place, index in enumerate(group):
                own = rows[place * count : (place + 1) * count]
                found[index] = [Answer.until(self._stop_ids, ids[: limits[index]]) for ids in own]
        return found

    def one(
        self,
        prompt: list[int],
        limit: int,
        temperature: float,
        seed: int,
        on_token: Callable[[int], None] | None,
    ) -> Answer:
        """Answer one prompt alone, so that what it samples depends on no other."""
        options: dict[str, Any] = {}
        if temperature:
            # transformers would otherwise keep only the 50 likeliest tokens.
            options |= {"do_sample": True, "temperature": float(temperature), "top_k": 0}
        if on_token:
            options["streamer"] = _Streamer(on_token, self._stop_ids)
        device = self._runner.budget.device
        state = device.random_state()
        device.seed(seed)
        try:
            return self.search([prompt], [limit], **options)[0][0]
        finally:
            device.set_random_state(state)

    def _limit(self, prompt: list[int], limit: int) -> int:
        return min(limit, self._positions - len(prompt))

    def _groups(self, prompts: Sequence[list[int]], limits: list[int]) -> Iterator[list[int]]:
        """Group prompts of similar lengths. The budget has no say, so it changes no padding."""
        group: list[int] = []
        for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
            if limits[index] < 1:
                continue
            if group and not self._go_together([*group, index], prompts, limits):
                yield group
                group = []
            group.append(index)
        if group:
            yield group

    def _go_together(
        self, group: list[int], prompts: Sequence[list[int]], limits: list[int]
    ) -> bool:
        shortest = len(prompts[group[0]])
        longest = len(prompts[group[-1]])
        total = longest + max(limits[index] for index in group)
        if len(group) > _MOST_ROWS or total > self._positions:
            return False
        if shortest == longest:
            return True
        return longest <= _MOST_PADDING * shortest and total <= self._longest_padded()

    def _generated(
        self, prompts: list[list[int]], limit: int, options: dict[str, Any]
    ) -> list[list[int]]:
        width = max(map(len, prompts))
        pad = self._stop_ids[0]
        ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        inputs = {
            "input_ids": torch.tensor(ids, device="cpu"),
            "attention_mask": torch.tensor(mask, device="cpu"),
            "max_new_tokens": limit,
            "eos_token_id": self._stop_ids,
            "pad_token_id": pad,
            "use_cache": True,
            **options,
        }
        with torch.no_grad():
            rows: list[list[int]] = self._runner.generate(inputs)[:, width:].tolist()
        return rows


class _Streamer:
    """What transformers tells of each token as it is chosen. The prompt comes first."""

    def __init__(self, on_token: Callable[[int], None], stop_ids: list[int]) -> None:
        self._on_token = on_token
        self._stop_ids = stop_ids
        self._has_prompt = False

    def put(self, tokens: Tensor) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        (token,) = tokens.tolist()
        if token not in self._stop_ids:
            self._on_token(token)

    def end(self) -> None:
        pass
