"""Beam search with a pretrained model, in batches that fit the room that it is given."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from scrimp.backends.huggingface._decoding import (
    GROWTH,
    CacheFull,
    Decoding,
    SearchShape,
)
from scrimp.backends.huggingface._fine_tuning import special_tokens
from scrimp.backends.huggingface._layers import Network
from scrimp.backends.huggingface.tokenizing._tokenizer import PretrainedTokenizer
from scrimp.errors import ScrimpError
from scrimp.memory._arena import Arena
from scrimp.memory._devices import Device, is_out_of_memory
from scrimp.planner._planner import Limits
from scrimp.search._beam_search import Scored, beam_search
from scrimp.search._forcing import token_scores
from scrimp.search._settings import SearchSettings
from scrimp.text._sources import Direction
from scrimp.text._tokenizer import Ids
from scrimp.train_step import GAPS
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._stream import Stream
from scrimp.train_step.offloading._streamed_calls import StreamedCalls

_Found = TypeVar("_Found")
_USUAL_SHARE = 0.4  # of its limit, within which nearly every translation ends
_USUAL_TOKENS = 32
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
    return _with_overhead(shape.nbytes(network, limits.generated + 1), device)


def room_for_search(
    network: Network, device: Device, beam: int, least: int, spare: int, weights: int
) -> int:
    """Divide `spare` bytes between a search and `weights` bytes, and return the search's share.

    Each step reads every weight that is left out, so it then pays to take more sentences at once.
    """
    shape = SearchShape(max(1, device.profile.search_rows // beam), _USUAL_TOKENS, beam)
    enough = _with_overhead(shape.nbytes(network, 2 * _USUAL_TOKENS), device)
    left = spare - weights
    return max(least, min(enough, left if left >= max(least, enough // 16) else spare // 3))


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
    prompt, end, is_greedy = tokenizer.prompt(direction), tokenizer.end, settings.beam == 1

    def work(decoder: Decoding, arena: Arena, span: slice) -> list[list[Scored]]:
        return beam_search(
            decoder, arena, limits[span], settings, prompt, end, banned, may_be_empty=is_greedy
        )

    job = _Job(sources, direction, limits, settings.beam, banned)
    return _in_batches(offloader, room, tokenizer, job, _USUAL_SHARE, work)


def score(
    offloader: Offloader,
    room: int,
    tokenizer: PretrainedTokenizer,
    sources: list[Ids],
    direction: Direction,
    targets: list[list[int]],
) -> list[NDArray[np.float32]]:
    """Return the log-probability of each token of each target."""

    def work(decoder: Decoding, arena: Arena, span: slice) -> list[NDArray[np.float32]]:
        return token_scores(decoder, arena, targets[span], tokenizer.prompt(direction))

    lengths = list(map(len, targets))
    job = _Job(sources, direction, lengths, beam=1, banned=tokenizer.banned_ids())
    return _in_batches(offloader, room, tokenizer, job, 1, work)


def _in_batches(
    offloader: Offloader,
    room: int,
    tokenizer: PretrainedTokenizer,
    job: _Job,
    share: float,
    work: Callable[[Decoding, Arena, slice], list[_Found]],
) -> list[_Found]:
    """Do `work` on batches that fit if each sentence takes this `share` of its limit."""
    sources, direction, limits, beam, banned = job
    left_out: ArrayLike = banned if tokenizer.generation.renormalizes else []
    device, network = offloader.store.device, Network.of(offloader.module)
    prompt, tag = tokenizer.prompt(direction), np.array(tokenizer.source_tag(direction), np.int32)
    sources = [np.concatenate([tag, source]) for source in sources]
    room = int((room - _with_overhead(0, device)) / GAPS) + 1
    arena = Arena(torch.empty(0, dtype=torch.uint8, device=device.torch))
    stream = Stream(offloader) if offloader.offloaded_bytes("weights") else None
    found: list[_Found] = []
    most = max(1, device.profile.search_rows // beam)

    def next_batch() -> slice:
        start, source, limit = len(found), 0, 0
        for stop in range(start, min(start + most, len(sources))):
            source, limit = max(source, len(sources[stop])), max(limit, limits[stop])
            shape = SearchShape(stop + 1 - start, source, beam)
            if stop > start and shape.nbytes(network, len(prompt) + int(share * limit)) > room:
                return slice(start, stop)
        return slice(start, stop + 1)

    def run(span: slice) -> list[_Found]:
        steps = len(prompt) - 1 + max(limits[span])
        with StreamedCalls(stream) if stream else nullcontext():
            decoder = Decoding(network, sources[span], beam, steps, room, device, stream, left_out)
            return work(decoder, arena, span)

    while len(found) < len(sources):
        span = next_batch()
        try:
            found += run(span)
        except CacheFull:
            assert share < 1
            share = min(1, 1.6 * share)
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


def _with_overhead(nbytes: int, device: Device) -> int:
    return int(GAPS * nbytes) + GROWTH + 4 * _STREAMED_SLICES * device.profile.slice_elements
