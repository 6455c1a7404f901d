"""Moving a model's weights, gradients and optimizer states into and out of memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from scrimp.memory.storage._scratch_file import extent_of, release_scratch_pages
from scrimp.memory.storage._store import Store
from scrimp.train_step._precision import exact_dtype
from scrimp.train_step.offloading._gradients import OffloadedGradient
from scrimp.train_step.offloading._placement import KINDS, Item, Kind, Placement
from scrimp.train_step.restoring._values import is_changing

_SMALLEST = 2**16  # elements; norms and biases are too small to be worth a read of their own
_HOST_SPARE = 5  # one part in this many of the memory that a GPU's host had free is left to it


def is_worth_offloading(tensor: Tensor) -> bool:
    is_large = tensor.layout == torch.strided and tensor.dim() > 1 and tensor.numel() >= _SMALLEST
    return is_large and tensor.is_floating_point() and tensor.is_contiguous()


def offloadable(module: nn.Module) -> list[Tensor]:
    """Return the weights that can be offloaded."""
    large = [w for w in module.parameters() if type(w) is nn.Parameter and is_worth_offloading(w)]
    # Moving would part two weights that share memory. These embeddings have gradients of another
    # layout, or change their weight.
    uses = Counter(weight.data_ptr() for weight in large)
    tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    special = {table.weight for table in tables if table.sparse or table.max_norm is not None}
    return [w for w in large if uses[w.data_ptr()] == 1 and w not in special]


class Offloader:
    """The owner of a model's offloaded tensors, which moves them as placements demand.

    An offloaded weight or state is still a tensor with the right values, in the same parameter or
    optimizer. An offloaded gradient is in `gradients`, and its weight's `.grad` is None.

    With `keeps_frozen`, a frozen weight is never written: to offload it is to go back to where it
    was at first, in its own file. It computes in fp32, whatever type it has there.
    """

    def __init__(
        self,
        module: nn.Module,
        store: Store,
        optimizer: Optimizer | None = None,
        *,
        keeps_frozen: bool = False,
    ) -> None:
        self.module = module
        self.store = store
        self.optimizer = optimizer
        self.placement = Placement()
        self.gradients: dict[Tensor, OffloadedGradient] = {}
        self.is_for_training = False  # whether a placement has had to leave room for gradients
        self._kept_in_memory: set[Tensor] = set()
        self._host_room = store.host_room()
        self._weights = offloadable(module)
        self._origins: dict[Tensor, Tensor] = {}
        if keeps_frozen:
            self._origins = {w: w.detach() for w in self._weights if not w.requires_grad}
            self._find_origins()

    def adopt_state_of(self, optimizer: Optimizer) -> None:
        """Move this optimizer's state from now on."""
        self.optimizer = optimizer

    def keep_away(self) -> None:
        """Let no evaluation bring back what is offloaded, as if training needed the room."""
        self.is_for_training = True

    def keep_in_memory(self, weights: Iterable[Tensor]) -> None:
        """Leave these out of the next placements, in place of any that were named before."""
        self._kept_in_memory = set(weights)

    def weights(self) -> list[Tensor]:
        """Return the weights that may be offloaded."""
        # One that a pass changes has to be copied and put back, which is only cheap in memory.
        return [w for w in self._weights if w not in self._kept_in_memory and not is_changing(w)]

    def has_origin(self, weight: Tensor) -> bool:
        return weight in self._origins

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        """Return the type that a weight computes in, and has in memory."""
        return exact_dtype(weight) if weight in self._origins else weight.dtype

    def bytes_of(self, weight: Tensor) -> int:
        """Return the bytes that a weight takes in memory."""
        return weight.numel() * self.dtype_of(weight).itemsize

    def begin(self) -> None:
        """Make sure that no offloaded weight is resident, whatever other code has read."""
        self._weights = offloadable(self.module)
        self.store.checkpoints.clear()
        release_scratch_pages()
        weights = (weight.detach() for weight in self._weights)
        self.store.checkpoints.add(w for w in weights if not w.untyped_storage().resizable())
        self._find_origins()

    def states(self, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the optimizer's tensors that have an element for each of the weight's."""
        if self.optimizer is None:
            return
        for name, value in self.optimizer.state.get(weight, {}).items():
            if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                yield name, value

    def is_resident(self, item: Item) -> bool:
        return not any(map(self.store.holds, self._tensors(item.kind, item.weight)))

    def offloaded_bytes(self, kind: Kind) -> int:
        """Return the bytes of this kind that exist, and are not resident now."""
        if kind == "weights":
            return sum(self.bytes_of(w) for w in self._weights if self.store.holds(w.detach()))
        tensors = (t for weight in self._weights for t in self._tensors(kind, weight))
        return sum(tensor.nbytes for tensor in tensors if self.store.holds(tensor))

    def disk_bytes(self, placement: Placement) -> int:
        """Return the offloaded bytes for which a GPU's host memory has no room."""
        written = (item for item in placement.offloaded if item.weight not in self._origins)
        sizes = [placement.offloaded_activation_bytes, *(item.nbytes for item in written)]
        share = 1 - self._host_room / max(1, sum(map(_pinned_bytes, sizes)))
        return int(max(0, share) * sum(sizes))

    def apply(self, placement: Placement, *, for_training: bool = False) -> None:
        """Move tensors out and then in, so that memory never holds more than it will.

        Raise `ScrimpError` before anything is written, if the disk has too little room.
        """
        self._require_space(self.disk_bytes(placement))
        self.placement = placement
        away = {kind: placement.weights_of(kind) for kind in KINDS}
        self._drop_gradients_but(away["gradients"])
        for outwards in (True, False):
            for weight in self._weights:
                if (weight in away["weights"]) == outwards:
                    self._move_weight(weight, outwards)
                if (weight in away["optimizer"]) == outwards:
                    self._move_state(weight, outwards)
        for weight in self._weights:
            if weight in away["gradients"] and weight not in self.gradients:
                values = self.empty(weight.shape, exact_dtype(weight))
                self.gradients[weight] = OffloadedGradient(self.store, values)
        self.store.checkpoints.clear()
        self._find_origins()
        self.is_for_training |= for_training

    def empty(self, shape: Sequence[int], dtype: torch.dtype, *, offloaded: bool = True) -> Tensor:
        """Return a new tensor: in host memory if a GPU's host has room, or else on the disk."""
        if not offloaded:
            return torch.empty(shape, dtype=dtype, device=self.store.device.torch)
        nbytes = torch.Size(shape).numel() * dtype.itemsize
        return self.store.empty(shape, dtype, on_host=self._fits_host(nbytes))

    def _require_space(self, needed: int) -> None:
        if self.store.file and needed:
            held = (t for w in self._weights for kind in KINDS for t in self._tensors(kind, w))
            self.store.file.require_space(needed - sum(t.nbytes for t in held if extent_of(t)))

    def _drop_gradients_but(self, away: set[Tensor]) -> None:
        """Keep only those of the weights in `away` that still have their weights' form."""
        self.gradients = {
            weight: gradient
            for weight, gradient in self.gradients.items()
            if weight in away
            and gradient.values.shape == weight.shape
            and gradient.values.dtype == exact_dtype(weight)
        }

    def _fits_host(self, nbytes: int) -> bool:
        return self.store.host_room() > _pinned_bytes(nbytes) + self._host_room // _HOST_SPARE

    def _find_origins(self) -> None:
        if self._origins:
            self.store.checkpoints.add(self._origins.values())

    def _move_weight(self, weight: Tensor, outwards: bool) -> None:
        now = weight.detach()
        if weight in self._origins:
            if outwards:
                weight.data = self._origins[weight]
            elif self.store.holds(now):
                self.store.device.release_cached()
                resident = self.empty(now.shape, self.dtype_of(weight), offloaded=False)
                weight.data = self.store.copy(resident, now)
            return
        moved = self._moved(now, outwards)
        if moved is not now:
            weight.data = moved

    def _move_state(self, weight: Tensor, outwards: bool) -> None:
        if self.optimizer:
            for name, value in list(self.states(weight)):
                self.optimizer.state[weight][name] = self._moved(value, outwards)

    def _moved(self, tensor: Tensor, outwards: bool) -> Tensor:
        store = self.store
        if not outwards:
            stays = not store.holds(tensor)
        elif extent_of(tensor):
            stays = not self._fits_host(tensor.nbytes)
        else:
            stays = not store.device.is_host and tensor.is_cpu and tensor.is_pinned()
        if stays:
            return tensor
        store.device.release_cached()
        return store.copy(self.empty(tensor.shape, tensor.dtype, offloaded=outwards), tensor)

    def _tensors(self, kind: Kind, weight: Tensor) -> list[Tensor]:
        if kind == "weights":
            return [weight.detach()]
        if kind == "optimizer":
            return [value for _, value in self.states(weight)]
        if weight in self.gradients:
            return [self.gradients[weight].values]
        return []


def _pinned_bytes(nbytes: int) -> int:
    """torch rounds a pinned allocation up to a power of two."""
    if not nbytes:
        return 0
    return 1 << (nbytes - 1).bit_length()
