"""Creation of the process group that torchrun describes, and detection of lost ranks."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from scrimp.distributed._group import ALONE, LOST_A_RANK, Ranks, reporting_lost_ranks
from scrimp.distributed._launch import launch
from scrimp.errors import InputError
from scrimp.memory._devices import Device

_log = logging.getLogger("scrimp")
# Ranks may wait hours for rank 0 to read a corpus, so the heartbeat detects lost ranks instead.
_TIMEOUT = timedelta(days=1)
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 40  # after which a rank counts as lost
_GRACE_SECONDS = 5  # in which this rank may end by itself, with its own error
# A rank's states. The heartbeat takes the greatest over all ranks.
_WORKING = 0
_DONE = 1
_FAILED = 2
_groups_formed = count()


@contextmanager
def joined(device: Device) -> Iterator[Ranks]:
    """Join and yield the ranks of this launch, reusing an existing process group if any."""
    if launch().size == 1:
        yield ALONE
        return
    device.bind()  # NCCL would otherwise open a context on GPU 0
    with ExitStack() as stack:
        with reporting_lost_ranks():
            if not dist.is_initialized():
                _form_group(device)
                stack.callback(dist.destroy_process_group)
            stack.enter_context(_heartbeat(device))
        ranks = Ranks.current()
        if not device.is_host:
            require_own_cards(ranks.gather(device.identity()))
        yield ranks


def require_own_cards(cards: list[str]) -> None:
    """Refuse ranks that share a GPU. NCCL would fail on them, at the first gradient."""
    if len(set(cards)) < len(cards):
        raise InputError(
            f"{len(cards)} ranks have only {len(set(cards))} GPUs between them. Start one rank for "
            "each GPU, or use --device cpu."
        )


@cache
def _rendezvous(*address: str) -> Any:
    """Connect once for each address. A second time, a rank could reach a store that is closing."""
    return next(dist.rendezvous("env://", timeout=_TIMEOUT))  # type: ignore[attr-defined]


def _form_group(device: Device) -> None:
    store, rank, size = _rendezvous(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    # The store outlives a group and keeps its addresses, so each group needs a new prefix.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    dist.init_process_group(
        "gloo" if device.is_host else "cpu:gloo,cuda:nccl",
        store=dist.PrefixStore(f"scrimp/{attempt}/{next(_groups_formed)}", store),  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        timeout=_TIMEOUT,
    )


@contextmanager
def _heartbeat(device: Device) -> Iterator[None]:
    """End this process if another rank stops answering.

    A killed process closes its sockets, and gloo then fails at once. But NCCL keeps waiting, as
    does gloo when a whole machine is lost, and Python cannot interrupt either wait.
    """
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=_SILENCE_SECONDS))
    left = threading.Event()
    state = _WORKING

    def beat() -> None:
        device.bind()
        worst = torch.tensor([_WORKING], device="cpu")
        with suppress(RuntimeError):
            while worst.item() == _WORKING:
                left.wait(_HEARTBEAT_SECONDS)
                dist.all_reduce(worst.fill_(state), dist.ReduceOp.MAX, group)
            if worst.item() == _DONE:
                return
        if not left.wait(_GRACE_SECONDS):
            _log.error(LOST_A_RANK)
            os._exit(1)

    thread = threading.Thread(target=beat, name="scrimp-heartbeat", daemon=True)
    thread.start()
    try:
        yield
        state = _DONE
    finally:
        if state == _WORKING:
            state = _FAILED
        left.set()
        thread.join()
        dist.destroy_process_group(group)
