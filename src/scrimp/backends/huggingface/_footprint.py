"""The memory that fine-tuning any model takes, measured on a model of zeros."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from scrimp.backends.huggingface._learner import MOMENTS, Rows, adamw, in_precision
from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._store import Store
from scrimp.train_step import (
    Loss,
    Offloader,
    in_eval_mode,
    least_pass,
    least_step_bytes,
    move_resident,
)

_MARGIN = 16 * MIB  # for a pass that the run measures a little differently


class Workload(NamedTuple):
    """The most that a task will ask of its model at once."""

    loss: Loss
    longest_trained: Rows  # two rows, so that the first counts as a part of a batch
    longest_scored: Rows
    least_search: int  # bytes, to generate for the longest input alone
    row_tokens: int  # in the longest trained row
    batch_tokens: int  # in the largest batch
    token_bytes: int  # that a pass saves for backward for each of those
    generating_bytes: int = 0  # that it holds beside a pass over the longest scored row
    cache_bytes: int = 0  # the same for keys and values, which a model in chunks can offload


@dataclass(frozen=True)
class Footprint:
    """A model's bytes of weights, gradients and optimizer state, in the order they are kept."""

    parameters: int
    small: dict[str, int]  # these always stay in memory
    large: dict[str, int]
    least_workspace: int  # for the longest row alone, with everything offloaded
    resident_workspace: int  # the same with nothing offloaded
    most_workspace: int  # more would be no faster
    unsaved_bytes: int = 0  # of frozen weights that are never written to disk

    @property
    def large_bytes(self) -> int:
        return sum(self.large.values())

    def held(self, kind: str) -> int:
        return self.small[kind] + self.large[kind]


def measured(
    model: Any,
    work: Workload,
    device: Device,
    precision: str,
    weight_decay: float,
    *,
    keeps_frozen: bool = False,
) -> Footprint:
    """Run the longest rows through `model` on fake tensors, which take no memory."""
    move_resident(model.train(), device.torch)
    optimizer = adamw(model, weight_decay)
    offloader = Offloader(model, Store(device, None), optimizer, keeps_frozen=keeps_frozen)
    large = set(offloader.weights())
    with in_precision(precision, device.torch):
        training = least_pass(offloader, work.loss, work.longest_trained, trains=True)
    with in_eval_mode(model):
        scoring = least_pass(offloader, work.loss, work.longest_scored, trains=False)
    stepping = least_step_bytes(offloader, optimizer)

    generating = scoring.nbytes + work.generating_bytes
    if not scoring.has_chunks:
        generating += work.cache_bytes
    least = max(training.nbytes, generating, work.least_search, stepping) + _MARGIN
    resident = least + device.profile.loss_bytes + work.row_tokens * work.token_bytes
    useful_tokens = min(work.batch_tokens, device.profile.micro_batch_tokens)
    tensors = [*model.parameters(), *model.buffers()]
    frozen = sum(tensor.nbytes for tensor in tensors if not tensor.requires_grad)
    return Footprint(
        parameters=sum(weight.numel() for weight in model.parameters()),
        small=_sizes([tensor for tensor in tensors if tensor not in large]),
        large=_sizes(list(large)),
        least_workspace=least,
        resident_workspace=resident,
        most_workspace=resident + useful_tokens * work.token_bytes,
        unsaved_bytes=frozen if keeps_frozen else 0,
    )


def _sizes(tensors: list[Tensor]) -> dict[str, int]:
    trained = sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
    return {
        "weights": sum(tensor.nbytes for tensor in tensors),
        "gradients": trained,
        "optimizer": len(MOMENTS) * trained,
    }
