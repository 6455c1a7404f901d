"""What happens in each operation: checking devices, labelling results, and counting."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.card._state import CARD, HOST, PINNED, UNDECIDED, place_of, storage_of

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL |= {"_unsafe_view", "set_", "resize_", "lift_fresh", "record_stream"}
_READS_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim"}
_READS_BACK |= {"unique_consecutive", "_coalesce", "bincount"}
# The first takes its lengths from the host. The second gets indices that C++ made out of sight.
_UNCHECKED = {"_pack_padded_sequence", "_sparse_coo_tensor_with_dims_and_tensors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


def _written(func, args, kwargs):
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    return _tensors(
        [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    )


class CardMode(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        card, kwargs, name = self._card, kwargs or {}, func.overloadpacket.__name__
        if func.is_view:
            return func(*args, **kwargs)
        inputs = _tensors([args, list(kwargs.values())])
        places = set(map(place_of, inputs))
        wanted = getattr(card.local, "place", None)
        place = wanted or (CARD if CARD in places else HOST if places - {UNDECIDED} else UNDECIDED)
        if name == "copy_" and CARD in places and places & {HOST, PINNED}:
            self._copy(*args[:2], non_blocking=bool(args[2:] and args[2]))
        elif name not in _NO_KERNEL and CARD in (place, *places):
            unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
            self._launch(name, inputs, _written(func, args, kwargs), unsized)
        elif PINNED in places and name not in _NO_KERNEL:
            self._order(card.host, inputs, _written(func, args, kwargs))
        if name == "histc" and not args[0].is_floating_point():  # only CUDA counts integers
            result = func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)
        known = [storage_of(tensor) for tensor in inputs]
        for index, tensor in enumerate(_tensors([result, [t for t in inputs if t.is_sparse]])):
            storage = storage_of(tensor)
            # An operation in place may give a sparse tensor new storage.
            is_new = tensor.is_sparse or not any(storage is each for each in known)
            is_new &= not hasattr(storage, "label")
            on_host = name == "_pack_padded_sequence" and index == 1
            if is_new and storage.device.type == "cpu" and not on_host:
                card.label(storage, place)
                if place == CARD and name not in _NO_KERNEL:
                    storage.label.writes[card.stream] = card.stream.clock[card.stream]
        return result

    def _launch(self, name, inputs, written, unsized):
        card = self._card
        card.counts["launches"] += 1
        card.launched[name] += 1
        for index, tensor in enumerate(inputs):
            place = place_of(tensor)
            if place == UNDECIDED:
                card.label(storage_of(tensor), CARD)
            elif place != CARD and tensor.dim() and name not in _UNCHECKED:
                if name not in _INDEXING or not index or tensor.is_floating_point():
                    raise RuntimeError(
                        f"Expected all tensors to be on the same device, but {name} found at "
                        "least two devices, cuda:0 and cpu."
                    )
                self._count_copy(CARD, tensor, waits=True)
        masked = name in _INDEXING and any(t.dtype == torch.bool for t in inputs[1:])
        self._order(card.stream, inputs, written)
        if name in _READS_BACK or masked or unsized:
            card.stream.synchronize()

    def _copy(self, target, source, *, non_blocking):
        self._order(self._card.stream, [source], [target])
        to_card = place_of(target) == CARD
        waits = not non_blocking or place_of(target) == HOST
        self._count_copy(CARD if to_card else HOST, source if to_card else target, waits=waits)

    def _count_copy(self, destination, on_host, *, waits):
        card, pinned = self._card, place_of(on_host) == PINNED
        card.counts[f"copies to the {destination}"] += 1
        card.copies.append(
            (destination, on_host.nbytes, pinned, card.stream is not card.default_stream)
        )
        if waits:
            card.stream.synchronize()

    @staticmethod
    def _order(stream, read, written):
        def labels(tensors):
            return [storage_of(t).label for t in tensors if place_of(t) in (CARD, PINNED)]

        stream.run(labels(read), labels(written))
