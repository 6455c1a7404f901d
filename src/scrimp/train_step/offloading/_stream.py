"""Bringing offloaded weights to the device during a pass, and taking their gradients away."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from scrimp.memory._linux import release_pages
from scrimp.memory._sizes import MIB
from scrimp.memory.storage._scratch_file import extent_of
from scrimp.memory.storage._store import Pending
from scrimp.train_step._blocks import Block
from scrimp.train_step._precision import exact_dtype
from scrimp.train_step.offloading._gradients import Sketches
from scrimp.train_step.offloading._offloader import Offloader
from scrimp.train_step.offloading._products import Products
from scrimp.utils._pytree import tensors_in

_LARGEST_WHOLE = 64 * MIB  # a larger matrix goes by slices, even in a block


class Stream:
    """One pass's access to the weights that can be offloaded, wherever each one is now.

    It holds the weights of one of `blocks` at a time. With `sums_gradients` it holds their
    gradients too, for a block that runs several times in a row. Other weights go by slices.

    If it `measures`, it takes the memory that it would if everything were offloaded, but reads
    zeros and writes nothing. With `sketches`, gradients go there instead.
    """

    def __init__(
        self,
        offloader: Offloader,
        blocks: Sequence[Block] = (),
        *,
        sums_gradients: bool = False,
        measures: bool = False,
        sketches: Sketches | None = None,
    ) -> None:
        self.offloader = offloader
        self.store = offloader.store
        self.measures = measures
        self._sums_gradients = sums_gradients
        self._sketches = sketches
        # A GPU multiplies far faster than it moves, and a trial writes nothing.
        is_real = not measures and sketches is None
        promised = offloader.placement.offloaded_activation_bytes
        self.products = Products(
            self.store, promised, enabled=is_real and self.store.device.is_host
        )
        self.is_for_training = offloader.module.training
        self._weights = offloader.weights()
        self.data = {id(weight): weight.detach() for weight in self._weights}
        self._blocks: list[list[Tensor]] = []
        self._owners: dict[Tensor, int] = {}
        for block in blocks:
            own = [w for w in block.weights() if id(w) in self.data and w not in self._owners]
            own = [weight for weight in own if self._is_held_whole(weight)]
            if own:
                self._owners |= dict.fromkeys(own, len(self._blocks))
                self._blocks.append(own)
        self._current = -1
        self._pending: dict[int, dict[Tensor, Pending]] = {}  # of this block and the next
        self._values: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}
        self._exposed: dict[object, Tensor] = {}  # by their storages

    def dtype_of(self, weight: Tensor) -> torch.dtype:
        return self.offloader.dtype_of(weight)

    def comes_whole(self, weight: Tensor, dtype: torch.dtype) -> bool:
        """Return whether a product in `dtype` should use `whole`, and not `row_slices`."""
        is_resident = not self.measures and not self.store.holds(self.data[id(weight)])
        is_small = len(self.store.slices(weight)) == 1
        return weight in self._owners or is_small or (is_resident and dtype == weight.dtype)

    def whole(self, weight: Tensor) -> Tensor:
        """Return the weight's values on the device."""
        if weight not in self._owners:
            return self._widened(weight, self.start_reading(self.data[id(weight)])())
        self._enter(self._owners[weight])
        if weight not in self._values:
            pending = self._pending[self._current].pop(weight, None)
            if pending is None:
                pending = self.start_reading(self.data[id(weight)])
            self._values[weight] = pending()
        return self._widened(weight, self._values[weight])

    def row_ranges(self, matrix: Tensor) -> list[slice]:
        width = matrix.shape[1]
        return [slice(p.start // width, p.stop // width) for p in self.store.slices(matrix)]

    def row_slices(
        self, matrix: Tensor, ranges: Sequence[slice] | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield the values of each of `row_ranges`, while the next one's are on their way."""
        data = self.data[id(matrix)]
        if ranges is None:
            ranges = self.row_ranges(matrix)
        pending = [self.start_reading(data[rows]) for rows in ranges[:1]]
        for index, rows in enumerate(ranges):
            if index + 1 < len(ranges):
                pending.append(self.start_reading(data[ranges[index + 1]]))
            yield rows, self._widened(matrix, pending.pop(0)())

    def start_reading(self, tensor: Tensor) -> Pending:
        if not self.measures:
            return self.store.start_reading(tensor)

        def zeros() -> Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.store.device.torch)

        # A GPU takes the memory when the read starts, and a CPU when it ends.
        if self.store.device.is_host:
            return zeros
        early = [zeros()]
        return early.pop

    def expose(self, weight: Tensor) -> None:
        """Note that the model is using the weight's own memory, and may change it."""
        self.store.finish()
        self._exposed[self.data[id(weight)].untyped_storage()] = weight
        self._values.pop(weight, None)
        for reads in self._pending.values():
            reads.pop(weight, None)

    def is_usable_in_place(self, weight: Tensor) -> bool:
        """An exposed weight is, unless the calls run on a GPU."""
        is_exposed = self.data[id(weight)].untyped_storage() in self._exposed
        return is_exposed and self.store.device.is_host

    def touching(self, operands: object) -> AbstractContextManager[object]:
        """Return a context for a call that may use the memory of exposed weights."""
        if not self._exposed or not self.store.device.is_host:
            return nullcontext()
        plain = (each for each in tensors_in(operands) if each.layout == torch.strided)
        parts = [each for each in plain if each.untyped_storage() in self._exposed]
        return self._with_pages(parts) if parts else nullcontext()

    @contextmanager
    def _with_pages(self, parts: list[Tensor]) -> Iterator[None]:
        # Their pages become resident, unseen by any probe. A probe does count this tensor, which is
        # never touched and so takes nothing.
        stand_in = torch.empty(sum(part.nbytes for part in parts), dtype=torch.uint8, device="cpu")
        yield
        del stand_in
        for part in parts:
            self._release_pages(self._exposed[part.untyped_storage()])
        self.store.checkpoints.release()

    def _release_pages(self, weight: Tensor) -> None:
        data = self.data[id(weight)]
        if extent_of(data):
            release_pages(data.data_ptr(), data.nbytes)

    def add_product(self, matrix: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to the gradient."""
        if left.dtype == exact_dtype(matrix):
            total = self._total(matrix)
            if total is not None:
                total.addmm_(left, right)
                return
        for rows in self.row_ranges(matrix):
            self.add_rows(matrix, rows, left[rows] @ right)

    def add_rows(self, matrix: Tensor, rows: slice, values: Tensor) -> None:
        """Add to one of `row_ranges` of the gradient. `values` is the caller's no longer."""
        total = self._total(matrix)
        if total is not None:
            total[rows] += values.to(total.dtype)
        else:
            part = slice(rows.start * matrix.shape[1], rows.stop * matrix.shape[1])
            self._write(matrix, part, values.to(exact_dtype(matrix)).reshape(-1))

    def add_whole(self, weight: Tensor, values: Tensor) -> None:
        total = self._total(weight)
        if total is not None:
            total += values.to(total.dtype)
        else:
            self._write_whole(weight, values)

    def finish(self) -> None:
        """Write what is left, at the end of a pass."""
        self._leave(self._weights)
        self._pending.clear()

    def _is_held_whole(self, weight: Tensor) -> bool:
        """On a CPU, a weight with no gradient to sum is as fast by slices, which stay in cache."""
        if self.store.device.is_host and self.offloader.has_origin(weight):
            return False
        return self.offloader.bytes_of(weight) <= _LARGEST_WHOLE

    def _widened(self, weight: Tensor, values: Tensor) -> Tensor:
        return values.float() if self.offloader.has_origin(weight) else values

    def _enter(self, block: int) -> None:
        if block == self._current:
            return
        self._leave(self._blocks[self._current])
        # Forward goes up through the blocks, and backward comes down from the last.
        goes_up = self._current < block < len(self._blocks) - 1
        following = block + 1 if goes_up else block - 1
        wanted = [index for index in (block, following) if index >= 0]
        self._pending = {index: self._pending[index] for index in wanted if index in self._pending}
        for index in wanted:
            if index not in self._pending:
                reads = {w: self.start_reading(self.data[id(w)]) for w in self._blocks[index]}
                self._pending[index] = reads
        self._current = block

    def _leave(self, weights: list[Tensor]) -> None:
        self._values.clear()
        while self._sums:
            self._write_whole(*self._sums.popitem())
        for weight in weights:  # a model's own autograd Function sends its gradient to `.grad`
            if self._keeps_gradient(weight):
                continue
            grad = weight.grad
            if grad is not None:
                weight.grad = None
                self._write_whole(weight, grad.to_dense())
        while self._exposed:
            _, weight = self._exposed.popitem()
            self._release_pages(weight)
        self.store.checkpoints.release()

    def _keeps_gradient(self, weight: Tensor) -> bool:
        is_real = not self.measures and self._sketches is None
        return is_real and weight not in self.offloader.gradients

    def _total(self, weight: Tensor) -> Tensor | None:
        """Return the tensor on the device in which the gradient is summed, if there is one."""
        if self._keeps_gradient(weight):
            if weight.grad is None:
                weight.grad = self._zeros_for(weight)
            return weight.grad
        if not self._sums_gradients or weight not in self._owners:
            return None
        self._enter(self._owners[weight])
        if weight not in self._sums:
            self._sums[weight] = self._zeros_for(weight)
        return self._sums[weight]

    def _zeros_for(self, weight: Tensor) -> Tensor:
        return torch.zeros(weight.shape, dtype=exact_dtype(weight), device=self.store.device.torch)

    def _write_whole(self, weight: Tensor, values: Tensor) -> None:
        flat = values.reshape(-1)
        for part in self.store.slices(weight):
            copy = flat[part].to(self.store.device.torch, exact_dtype(weight), copy=True)
            self._write(weight, part, copy)

    def _write(self, weight: Tensor, part: slice, values: Tensor) -> None:
        if self.measures:  # room for the earlier sum, and for an exact copy to take the norm of
            values.new_empty(2 * len(values), dtype=torch.float32)
        elif self._sketches is not None:
            self._sketches.add(weight, part, values)
        else:
            self.offloader.gradients[weight].add(part, values)
