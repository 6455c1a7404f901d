"""Generating from a long prompt, which is read in chunks. The keys and values go to a shelf."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from scrimp.train_step.long_rows._chunking import key_block
from scrimp.train_step.long_rows._history import History
from scrimp.train_step.long_rows._inputs import Inputs, even_chunks
from scrimp.train_step.long_rows._masks import Chunk
from scrimp.train_step.long_rows._transformers import Transformer, empty_cache
from scrimp.train_step.offloading._shelf import Shelf
from scrimp.utils._patching import replaced


class LongPrompts:
    """One call of `generate`, on rows that end with `total` positions at most.

    If it `measures`, it reads only the prompt's last chunk.
    """

    def __init__(
        self,
        transformer: Transformer,
        size: int,
        total: int,
        shelf: Shelf,
        device: torch.device,
        *,
        measures: bool,
    ) -> None:
        self._transformer = transformer
        self._forward = transformer.backbone.forward
        self._size = size
        self._key_block = key_block(size, device)
        self._measures = measures
        self._history = History(shelf, range(total), trains=False)
        self._cache = empty_cache(0)

    @contextmanager
    def applied(self) -> Iterator[dict[str, Any]]:
        """Yield the arguments to add to the call of `generate`, which is made inside the block."""
        with (
            replaced(self._transformer.backbone, "forward", self._last_chunk),
            replaced(self._cache, "reorder_cache", self._history.reorder),
        ):
            yield {self._transformer.cache_name: self._cache, "use_cache": True}

    def _last_chunk(self, *args: Any, **kwargs: Any) -> Any:
        """Run all the new positions, and return the output of the last ones. No other is used."""
        given = self._transformer.named(args, kwargs)
        # Phi-3 drops its cache and starts again when its rotary table changes.
        if given.pop(self._transformer.cache_name, None) is not self._cache:
            self._history.clear()
            self._cache.length = 0
        inputs = Inputs(given)
        inputs.check()
        before = self._cache.length
        spans = even_chunks(range(inputs.length), self._size)
        if self._measures:
            spans = [range(max(0, inputs.length - self._size), inputs.length)]
        for span in spans:
            chunk = Chunk(
                range(before + span.start, before + span.stop),
                self._history,
                self._key_block,
                inputs.last_position(before),
                measures=self._measures,
            )
            with self._transformer.on(chunk) as added:
                output = self._forward(**inputs.of(range(inputs.height), span, before) | added)
        self._cache.length += inputs.length
        (used,) = added.values()
        return type(output)(**{n: self._cache if x is used else x for n, x in output.items()})
