"""Making a transformers model run on one chunk, through its interfaces for attention and caches.

The model takes a chunk as it takes part of a prompt: with a cache that says how much came before.
transformers is imported only once a model of its own has been found.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from scrimp.train_step._pieces import WholeRows
from scrimp.train_step.long_rows._attention import Attention
from scrimp.train_step.long_rows._masks import Chunk, ChunkMask, Rule
from scrimp.utils._context import IS_TRACING, setting
from scrimp.utils._patching import replaced
from scrimp.utils._pytree import map_tensors, tensors_in

_NAME = "scrimp_chunks"
_IMPLEMENTATION = "_attn_implementation_internal"
_NOT_FOR_ATTENTION = ("position_ids", "cache_position", "seq_idx")  # models hand these on too
_running: ContextVar[tuple["Transformer", Chunk] | None] = ContextVar("chunk", default=None)


class Transformer:
    """A model from transformers.

    Attributes:
        model: The model itself, under any wrapper.
        backbone: Its part that turns tokens into hidden states.
        cache_name: The keyword under which both take a cache.
        is_eager: Whether it uses transformers' plain attention, and not a fused kernel.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.backbone = _backbone_of(model)
        parameters = inspect.signature(type(self.backbone).forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._names = list(parameters)[1:]
        modules = list(model.modules())
        configs = {id(config): config for config in (vars(m).get("config") for m in modules)}
        self._configs = [c for c in configs.values() if hasattr(c, _IMPLEMENTATION)]
        self._rotaries = [module for module in modules if "rope_type" in vars(module)]
        self._implementation = getattr(vars(self.backbone)["config"], _IMPLEMENTATION, None)
        self.is_eager = self._implementation == "eager"

    @staticmethod
    def inside(module: nn.Module) -> "Transformer | None":
        """Return the outermost such model among a module's."""
        return next(map(Transformer, filter(_is_a_model, module.modules())), None)

    @property
    def is_causal(self) -> bool:
        if getattr(self.model.config, "is_encoder_decoder", False):
            return False
        has_causal_layers = any(vars(m).get("is_causal") is True for m in self.model.modules())
        return has_causal_layers or bool(self.model.can_generate())

    @property
    def is_on_a_chunk(self) -> bool:
        return _running.get() is not None

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a call of the backbone, all by their names."""
        return dict(zip(self._names, args, strict=False)) | kwargs

    @contextmanager
    def on(self, chunk: Chunk) -> Iterator[dict[str, Any]]:
        """Yield the arguments to add to the model's call. Its backward pass goes inside too."""
        _register()
        with ExitStack() as stack:
            stack.enter_context(setting(_running, (self, chunk)))
            for config in self._configs:
                stack.enter_context(replaced(config, _IMPLEMENTATION, _NAME))
            for module in self._rotaries:
                forward = partial(_rotary_tables, module.forward, chunk.last_position)
                stack.enter_context(replaced(module, "forward", forward))
            yield {self.cache_name: empty_cache(chunk.positions.start)}

    def caps_scores(self) -> bool:
        """torch's fused attention cannot, so transformers gives it no cap."""
        return self._implementation != "sdpa"


def _is_a_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _backbone_of(model: Any) -> nn.Module:
    """Llama 4 names itself as its base model, and OPT names a wrapper that it never calls."""
    found: nn.Module = model.base_model
    while True:
        children = list(found.children())
        inner = list(filter(_is_a_model, children))
        is_a_wrapper = found is model or len(children) == 1
        if len(inner) != 1 or not is_a_wrapper:
            return found
        found = inner[0]


def empty_cache(length: int) -> Any:
    """Return a cache that holds nothing, and says that `length` positions have come before."""
    return _cache_class()(length)


@cache
def _cache_class() -> type:
    from transformers import Cache

    class EmptyCache(Cache):
        def __init__(self, length: int) -> None:
            super().__init__(layers=[])
            self.length = length

        def __bool__(self) -> bool:
            return True

        def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
            return key, value

        def get_seq_length(self, layer_idx: int = 0) -> int:
            return self.length

        def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
            return self.length + query_length, 0

    return EmptyCache


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def _rotary_tables(
    forward: Callable[..., Any],
    last_position: Tensor | int,
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Some tables depend on the highest position that they are asked for, so that is added."""
    if IS_TRACING.get():  # so the trace need not see that dependence
        blank = torch.zeros(position_ids.shape, dtype=position_ids.dtype, device=x.device)
        return forward(x, blank, *args, **kwargs)
    last = torch.zeros_like(position_ids[..., :1]) + last_position
    tables = forward(x, torch.cat([position_ids, last], -1), *args, **kwargs)
    return map_tensors(tables, lambda table: table[..., :-1, :])


def _mask(
    batch_size: int,
    q_length: int,
    mask_function: Rule,
    attention_mask: Tensor | None,
    device: torch.device,
    q_offset: int = 0,
    use_vmap: bool = False,
    **_: Any,
) -> ChunkMask:
    running = _running.get()
    assert running is not None
    transformer, chunk = running
    if use_vmap or range(q_offset, q_offset + q_length) != chunk.positions:
        raise WholeRows("it builds its attention mask in a way of its own")
    caps = transformer.caps_scores()
    return ChunkMask(chunk, mask_function, attention_mask, batch_size, device, caps_scores=caps)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, ChunkMask) or key.shape[2] != len(mask.chunk.positions):
        raise WholeRows("it attends to something other than its own earlier positions")
    for name, other in others.items():
        is_an_array = any(tensor.numel() > 1 for tensor in tensors_in(other))
        if is_an_array and name not in _NOT_FOR_ATTENTION:
            raise WholeRows(f"its attention takes {name}")
    if IS_TRACING.get():
        return _each_position_alone(module, mask, query, key, value), None
    dropped = None
    if dropout:
        assert mask.chunk.keyed is not None
        dropped = mask.chunk.keyed.attention_mask(query, dropout)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    cap = softcap if mask.caps_scores else None
    return Attention(module, mask, scale, cap, dropped)(query, key, value, s_aux), None


def _each_position_alone(
    layer: nn.Module, mask: ChunkMask, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Stand in for attention in a trace, which is to show whether positions meet anywhere else."""
    if mask.looks_ahead():
        raise WholeRows("its positions attend to later ones")
    if layer in mask.chunk.traced_layers:
        raise WholeRows("it runs an attention layer more than once")
    mask.chunk.traced_layers.add(layer)
    mixed = query.sum(-1, keepdim=True) + key.sum((1, 3), keepdim=True)
    return (mixed * value.sum(1, keepdim=True)).transpose(1, 2).contiguous()
