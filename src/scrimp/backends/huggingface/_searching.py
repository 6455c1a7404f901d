"""Beam search with a pretrained model, in batches that fit the room that it is given."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from scrimp.backends.huggingface._converting import precision_of
from scrimp.backends.huggingface._decoding import GROWTH, CacheFull, ModuleDecoding, Searched
from scrimp.backends.huggingface._modules import Parts, network_of
from scrimp.backends.huggingface._search_shape import SearchShape
from scrimp.backends.huggingface.tokenizing._coded import special_tokens
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import ScrimpError
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.models._network import Network
from scrimp.planner._planner import Limits
from scrimp.search._beam_search import Decoder, beam_search
from scrimp.search._forcing import token_scores
from scrimp.search._settings import Scored, SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step import GAPS, Offloader, Stream, StreamedCalls

_Found = TypeVar("_Found")
_USUAL_SHARE = 0.4  # of its limit, within which nearly every translation ends
_SHARE_GROWTH = 1.6  # after a batch has filled its cache; twice reaches the whole limit
_USUAL_TOKENS = 32  # in a source, for judging how much room a search can use
_USUAL_STEPS = 2 * _USUAL_TOKENS
# A search with less than this part of the room that it could use is too slow to be worth keeping
# every weight in memory.
_LEAST_ROOM_DIVISOR = 16
_STREAMING_ROOM_DIVISOR = 3  # the search's part of the spare bytes when weights are streamed
_STREAMED_SLICES = 4  # that are held at once


class _Job(NamedTuple):
    """The sentences to search or to score."""

    sources: list[Ids]
    direction: Direction
    limits: list[int]  # of steps
    beam: int
    banned: ArrayLike


def least_room(
    network: Network, device: Device, limits: Limits, prefix: str | None, beam: int
) -> int:
    """Return the bytes that the longest sentence needs, alone."""
    shape = SearchShape(1, limits.searched + special_tokens(prefix), beam)
    steps = limits.generated + 1  # with a forced token
    return _with_overhead(shape.nbytes(network, steps), device)


def room_for_search(
    network: Network, device: Device, beam: int, least: int, spare: int, weights: int
) -> int:
    """Divide `spare` bytes between a search and `weights` bytes, and return the search's share.

    Each step reads every weight that is left out, so it then pays to take more sentences at once.
    """
    full_batch = SearchShape(_most_sentences(device, beam), _USUAL_TOKENS, beam)
    enough = _with_overhead(full_batch.nbytes(network, _USUAL_STEPS), device)
    room = spare - weights
    if room < max(least, enough // _LEAST_ROOM_DIVISOR):
        room = spare // _STREAMING_ROOM_DIVISOR
    return max(least, min(enough, room))


def search(
    offloader: Offloader,
    room: int,
    tokenizer: PretrainedTokenizer,
    sources: list[Ids],
    direction: Direction,
    limits: list[int],
    settings: SearchSettings,
    banned: ArrayLike,
) -> list[list[Scored]]:
    """Return each source's best translations. The sources should be sorted by length."""
    prompt = tokenizer.prompt(direction)
    end = tokenizer.end
    is_greedy = settings.beam == 1

    def work(decoder: Decoder, arena: Arena, span: slice) -> list[list[Scored]]:
        return beam_search(
            decoder, arena, limits[span], settings, prompt, end, banned, may_be_empty=is_greedy
        )

    job = _Job(sources, direction, limits, settings.beam, banned)
    return _Batches(offloader, room, tokenizer, job).run(work, _USUAL_SHARE)


def score(
    offloader: Offloader,
    room: int,
    tokenizer: PretrainedTokenizer,
    sources: list[Ids],
    direction: Direction,
    targets: list[list[int]],
) -> list[NDArray[np.float32]]:
    """Return the log-probability of each token of each target."""

    def work(decoder: Decoder, arena: Arena, span: slice) -> list[NDArray[np.float32]]:
        return token_scores(decoder, arena, targets[span], tokenizer.prompt(direction))

    lengths = list(map(len, targets))
    job = _Job(sources, direction, lengths, beam=1, banned=tokenizer.banned_ids())
    return _Batches(offloader, room, tokenizer, job).run(work, share=1)


class _Batches:
    """Splits one job into batches that fit in `room` bytes."""

    def __init__(
        self, offloader: Offloader, room: int, tokenizer: PretrainedTokenizer, job: _Job
    ) -> None:
        device = offloader.store.device
        self._model = Searched(
            network=network_of(offloader.module),
            parts=Parts(offloader.module),
            pad=tokenizer.pad,
            device=device,
            stream=Stream(offloader) if offloader.offloaded_bytes("weights") else None,
            precision=precision_of(offloader.module),
            left_out=job.banned if tokenizer.generation.renormalizes else [],
        )
        self._prompt_tokens = len(tokenizer.prompt(job.direction))
        self._sources = tokenizer.tagged(job.sources, job.direction)
        self._limits = job.limits
        self._beam = job.beam
        # The inverse of `_with_overhead`, which rounds down.
        self._room = int((room - _with_overhead(0, device)) / GAPS) + 1
        # The search asks for one, but modules allocate from the heap.
        self._arena = Arena(torch.empty(0, dtype=torch.uint8, device=device.torch))

    def run(
        self, work: Callable[[Decoder, Arena, slice], list[_Found]], share: float
    ) -> list[_Found]:
        """Do `work` on batches that fit if each sentence takes this `share` of its limit."""
        device = self._model.device
        most = _most_sentences(device, self._beam)
        found: list[_Found] = []
        while len(found) < len(self._sources):
            span = self._next_batch(len(found), most, share)
            try:
                found += self._run_batch(work, span)
            except CacheFull:
                assert share < 1
                share = min(1, _SHARE_GROWTH * share)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                most = (span.stop - span.start) // 2
                if not most:
                    raise ScrimpError(
                        f"There is less free memory on {device.torch} than the plan needs. Stop "
                        "whatever else is using it, then run the same command again."
                    ) from None
            if device.is_host:
                device.release_cached()
        return found

    def _next_batch(self, start: int, most: int, share: float) -> slice:
        """Return as many sentences from `start` on as fit, but at least one and at most `most`."""
        stop = min(start + most, len(self._sources))
        longest = 0
        limit = 0
        for index in range(start, stop):
            longest = max(longest, len(self._sources[index]))
            limit = max(limit, self._limits[index])
            shape = SearchShape(index + 1 - start, longest, self._beam)
            steps = self._prompt_tokens + int(share * limit)
            if index > start and shape.nbytes(self._model.network, steps) > self._room:
                return slice(start, index)
        return slice(start, stop)

    def _run_batch(
        self, work: Callable[[Decoder, Arena, slice], list[_Found]], span: slice
    ) -> list[_Found]:
        model = self._model
        steps = self._prompt_tokens - 1 + max(self._limits[span])
        with StreamedCalls(model.stream) if model.stream else nullcontext():
            decoder = ModuleDecoding(model, self._sources[span], self._beam, steps, self._room)
            return work(decoder, self._arena, span)


def _most_sentences(device: Device, beam: int) -> int:
    return max(1, device.profile.search_rows // beam)


def _with_overhead(nbytes: int, device: Device) -> int:
    """Add the heap's gaps and growth, and the slices of offloaded weights, to a search's bytes."""
    slices = _STREAMED_SLICES * torch.float32.itemsize * device.profile.slice_elements
    return int(GAPS * nbytes) + GROWTH + slices
