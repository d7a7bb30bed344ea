"""Append and attend for tensors that the model has just made.

Nobody else can touch those, so this skips what makes Store's own methods safe for any array. Python
runs with cold caches between a model's layers, and those checks cost more than a short attention.
"""

from ctypes import c_int32, pointer

import torch

from .._context import Context
from .._errors import ArgumentError
from .._native import BF16, F16, F32, PREFILL, Batch, View, library
from .._store import Store

_TYPES = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}


def _view(keys: torch.Tensor, values: torch.Tensor) -> View:
    if keys.dtype not in _TYPES or values.dtype not in _TYPES or not keys.is_cpu:
        raise ArgumentError(
            f"the keys have dtype {str(keys.dtype).removeprefix('torch.')} and are on "
            f"{keys.device}; they must be float32, float16 or bfloat16, on the CPU"
        )
    (heads, tokens, key_width), key_strides = keys.shape, keys.stride()
    value_shape, value_strides = values.shape, values.stride()
    if value_shape[:2] != (heads, tokens):
        raise ArgumentError("the model's keys and values differ in heads or tokens")
    view, key_bytes, value_bytes = View(), keys.itemsize, values.itemsize
    view.keys, view.values = keys.data_ptr(), values.data_ptr()
    view.key_head_stride = key_strides[0] * key_bytes
    view.key_token_stride = key_strides[1] * key_bytes
    view.value_head_stride = value_strides[0] * value_bytes
    view.value_token_stride = value_strides[1] * value_bytes
    view.key_type, view.value_type = _TYPES[keys.dtype], _TYPES[values.dtype]
    view.key_width, view.value_width = key_width, value_shape[2]
    view.blocks, view.block_tokens, view.heads = 1, tokens, heads
    return view


def append(
    context: Context, store: Store, layer: int, keys: torch.Tensor, values: torch.Tensor
) -> None:
    view = _view(keys, values)
    with store._lock:
        context.call(
            library().kvs_store_append, store._handle, layer, view, None, view.block_tokens
        )


def attend(
    context: Context,
    store: Store,
    layer: int,
    queries: torch.Tensor,
    widths: tuple[int, int],
    prefill: bool,
    *,
    scale: float,
    softcap: float | None,
    sliding_window: int | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`widths` are those of the layer's keys and values. Queries and sinks are float32, and every
    last axis is contiguous. The counts stay in the context."""
    (heads, tokens, width), strides, batch = queries.shape, queries.stride(), Batch()
    key_width, size = widths
    if width != key_width or (sinks is not None and sinks.numel() != heads):
        raise ArgumentError("the model's queries do not fit its keys or its sinks")
    batch.queries, batch.query_counts = queries.data_ptr(), pointer(c_int32(tokens))
    batch.query_head_stride, batch.query_stride = 4 * strides[0], 4 * strides[1]
    batch.sequences, batch.query_heads, batch.scale = 1, heads, scale
    batch.softcap, batch.sliding_window = softcap or 0, sliding_window or 0
    if sinks is not None:
        batch.sinks = sinks.data_ptr()
    if prefill:
        batch.prefill = PREFILL
    result = queries.new_empty_strided((heads, tokens, size), (size, heads * size, 1))
    with store._lock:
        context.call(
            library().kvs_store_attend, store._handle, layer, batch, result.data_ptr(), None
        )
    return result
