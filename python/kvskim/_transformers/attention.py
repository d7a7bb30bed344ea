"""The attention and mask functions that transformers calls."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch

from .. import _gpu
from .._attend import attend
from .._errors import ArgumentError, UnsupportedError
from .forward_pass import ForwardPass
from .gpu_rows import attend_prefill
from .latent import attend_latent, is_latent, value_head_dim
from .mask import Mask, make_mask
from .sequence import as_output
from .untraced import untraced

# transformers does not pass the cache to attention.
current_pass: ContextVar[ForwardPass | None] = ContextVar("current_pass", default=None)


@untraced
def mask_function(*, batch_size: int, **named: Any) -> Mask:
    """Models make their masks before any layer runs, so a refusal here costs the cache nothing."""
    running = current_pass.get()
    try:
        mask = make_mask(batch_size=batch_size, **named)
        if running is not None:
            running.batch.check_inputs(batch_size, mask)
    except (ArgumentError, UnsupportedError):
        if running is not None:
            running.refused_early = True
        raise
    return mask


class _NoGradient(torch.autograd.Function):
    """Without it, training would silently leave out attention's gradients."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError("kvskim has no gradients; call kvskim.disable(model) to train")


def _attend_uncached(options: dict[str, Any], number: int, *inputs: torch.Tensor) -> torch.Tensor:
    queries, keys, values = (rows[0] for rows in inputs)
    if _gpu.holds(keys):
        return as_output(attend_prefill(queries, keys, values, None, options))
    return as_output(attend(queries, keys, values, threads=torch.get_num_threads(), **options))


def _attend_batch(
    attend_one: Callable[..., torch.Tensor], mask: Mask, head_dim: int, *inputs: torch.Tensor
) -> torch.Tensor:
    """Takes queries, keys and values. Returns [batch, tokens, heads, head_dim], zero for padding.

    The queries may be only those of the last tokens. `attend_one` does the same for a batch of one.
    """
    batch_size, heads, tokens, _ = inputs[0].shape
    if batch_size == 1 and not mask.unpadded:
        return attend_one(0, *inputs)
    result = inputs[0].new_zeros(batch_size, tokens, heads, head_dim)
    for number in range(batch_size):
        real = mask.unpadded.get(number, slice(None))
        asking = real if isinstance(real, slice) else real[-tokens:]
        queries = inputs[0][number : number + 1, :, asking]
        if queries.shape[2]:
            own = (rows[number : number + 1, :, real] for rows in inputs[1:])
            result[number, asking] = attend_one(number, queries, *own)[0]
    return result


def _check_call(module: torch.nn.Module, mask: object, named: dict[str, Any]) -> None:
    is_causal = named.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise UnsupportedError("kvskim's attention is causal, and this layer is not")
    if not isinstance(mask, Mask):
        raise UnsupportedError("kvskim takes a 2D padding mask, and no 4D or custom one")
    if named.get("dropout"):
        raise UnsupportedError("kvskim has no attention dropout; call model.eval()")
    if named.get("position_bias") is not None:
        raise UnsupportedError("kvskim cannot serve a model that adds a bias to its attention")


@untraced
def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **named: Any,
) -> tuple[torch.Tensor, None]:
    _check_call(module, attention_mask, named)
    started, on_gpu = time.perf_counter(), _gpu.holds(key)
    options: dict[str, Any] = {
        "scale": query.shape[-1] ** -0.5 if scaling is None else scaling,
        "softcap": softcap,
        "sliding_window": attention_mask.sliding_window,
        "sinks": None if s_aux is None else s_aux.detach().float().contiguous(),
    }
    attend_one: Callable[..., torch.Tensor] = partial(_attend_uncached, options)
    head_dim = value.shape[-1]
    if (running := current_pass.get()) is not None:
        shares = vars(module).get("store_full_length_kv", False)  # a Module's getattr fails slowly
        stored = running.start_layer(key, value, attention_mask, shares, options)
        if is_latent(module):
            alone = None if attention_mask.seen else attend_one
            stored = partial(attend_latent, module, stored, alone, running.settings.needed_queries)
            head_dim = value_head_dim(module)
        attend_one = stored
    elif key.shape[2] != attention_mask.tokens:
        raise UnsupportedError("this model has kvskim's attention but not its cache: enable it too")
    inputs = (query if on_gpu or query.dtype == torch.float32 else query.float(), key, value)
    packed = [rows if rows.stride()[-1] == 1 else rows.contiguous() for rows in inputs]
    result = _attend_batch(attend_one, attention_mask, head_dim, *packed)
    if result.dtype != query.dtype:
        result = result.type_as(query)
    if query.requires_grad or key.requires_grad or value.requires_grad:
        refuse_gradients: Callable[..., torch.Tensor] = _NoGradient.apply
        result = refuse_gradients(result, *inputs)
    if running is not None and not on_gpu:
        running.settings.progress.attention_seconds += time.perf_counter() - started
    return result, None
