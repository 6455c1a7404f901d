"""The memory that fine-tuning a model takes, measured on a model of zeros."""

import math
from dataclasses import dataclass
from typing import Any

from scrimp.backends.huggingface._fine_tuning import special_tokens
from scrimp.backends.huggingface._layers import Network
from scrimp.backends.huggingface._loss import PairLoss, longest_rows
from scrimp.backends.huggingface._searching import least_room, room_for_search
from scrimp.backends.huggingface._trainer import adamw, in_precision
from scrimp.errors import ScrimpError
from scrimp.memory._devices import Device
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._store import Store
from scrimp.planner._planner import Limits
from scrimp.settings._resolve import ResolvedRun
from scrimp.train_step._hugging_face import without_cache
from scrimp.train_step._passes import GAPS, Passes
from scrimp.train_step._rows import RowBatch
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._sliced_step import SlicedStep
from scrimp.train_step.restoring._snapshot import in_eval_mode
from scrimp.train_step.saving._pretrained import move_resident

_MARGIN = 16 * MIB  # for a pass that the run measures a little differently


@dataclass(frozen=True)
class Footprint:
    """A model's bytes of weights, gradients and optimizer state, in the order they are kept."""

    parameters: int
    small: dict[str, int]  # these always stay in memory
    large: dict[str, int]
    least_workspace: int  # for the longest sentence alone, with everything offloaded
    resident_workspace: int  # the same with nothing offloaded
    most_workspace: int  # more would be no faster
    least_search: int
    network: Network

    def search_room(self, device: Device, spare: int) -> int:
        return room_for_search(
            self.network, device, 1, self.least_search, spare, self.large["weights"]
        )

    def held(self, kind: str) -> int:
        return self.small[kind] + self.large[kind]


def measured(
    model: Any, run: ResolvedRun, limits: Limits, device: Device, precision: str
) -> Footprint:
    """Run the longest sentence through `model` on fake tensors, which take no memory."""
    config, network = run.config, Network.of(model)
    move_resident(model.train(), device.torch)
    offloader = Offloader(model, Store(device, None))
    offloader.optimizer = optimizer = adamw(model, run.update.weight_decay)
    large, extra = set(offloader.weights()), special_tokens(config.prefix)

    def cost(length: int, *, trains: bool) -> float:
        loss = PairLoss(model, run.update.label_smoothing)
        passes = Passes(model, model, loss, device, 2**62, offloader, trains=trains)
        rows = RowBatch(loss.costliest(longest_rows(length - 1 + extra, length + 1, network.pad)))
        level = max(range(len(passes.levels)), key=lambda index: len(passes.levels[index]))
        passes.begin()
        with without_cache(model):
            found = passes.measure(rows, 1, level, 0, exact=True, chunks=1)
        if found.nbytes == math.inf:
            raise ScrimpError(f"A trial pass through the model failed ({passes.last_fault}).")
        return found.nbytes

    def sizes(tensors: list[Any]) -> dict[str, int]:
        trained = sum(tensor.nbytes for tensor in tensors if tensor.requires_grad)
        return {
            "weights": sum(t.nbytes for t in tensors),
            "gradients": trained,
            "optimizer": 2 * trained,
        }

    with in_precision(precision, device.torch):
        training = cost(limits.trained, trains=True)
    with in_eval_mode(model):
        scoring = cost(limits.scored, trains=False)
    search = least_room(network, device, limits, config.prefix, beam=1)
    stepping = SlicedStep(offloader, optimizer).step_bytes()
    least = max(int(GAPS * max(training, scoring)), search, stepping) + _MARGIN

    # What a pass saves for backward is about what its layers hold at their peaks.
    length, stacks = limits.trained + extra, network[:2]
    token = sum(4 * len(s.layers) * s.token_floats(length) for s in stacks)
    tokens = min(run.batch_size.most_targets(length), device.profile.micro_batch_tokens)
    resident = least + device.profile.loss_bytes + length * token
    return Footprint(
        sum(weight.numel() for weight in model.parameters()),
        sizes([t for t in (*model.parameters(), *model.buffers()) if t not in large]),
        sizes(list(large)),
        least,
        resident,
        resident + tokens * token,
        search,
        network,
    )
