"""A paged cache in CPU memory, and a policy's index of it."""

import ctypes
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import ROW_TYPES
from .._context import context, free_with
from .._counters import Tally
from .._native import Batch, View, library
from .._policy import parse
from .layers import Step

_INT32_POINTER = ctypes.POINTER(ctypes.c_int32)


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """NumPy scatters a few rows in a fraction of PyTorch's time, and has no bfloat16."""
    return tensor.view(torch.uint8).numpy()


def _int32s(tensor: Tensor | None) -> Any:
    assert tensor is None or (tensor.dtype == torch.int32 and tensor.is_contiguous())
    return None if tensor is None else ctypes.cast(tensor.data_ptr(), _INT32_POINTER)


class Layer:
    def __init__(self, policy: str, cache: Tensor, tally: Tally) -> None:
        keys, values = cache.chunk(2, dim=-1)
        blocks, heads, tokens, width = keys.shape
        block_stride, head_stride, token_stride, _ = (s * cache.itemsize for s in cache.stride())
        strides = (block_stride, token_stride, head_stride)
        kind = ROW_TYPES[str(cache.dtype).removeprefix("torch.")]
        shape = (width, width, blocks, tokens, heads)
        self._view = View(keys.data_ptr(), values.data_ptr(), *strides * 2, kind, kind, *shape)
        self._keys, self._values, self._tally = _as_bytes(keys), _as_bytes(values), tally
        self._context = context(torch.get_num_threads(), os.getenv("KVSKIM_CHECK_INDEX") == "1")
        self._policy, self._index = parse(policy), ctypes.c_void_p()
        free_with(self, library().kvs_policy_free, self._policy)
        self._context.call(library().kvs_index_create, blocks, tokens, self._index)
        free_with(self, library().kvs_index_free, self._index)

    @property
    def nbytes(self) -> int:
        return int(self._keys.nbytes + self._values.nbytes + library().kvs_index_bytes(self._index))

    def write(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Rows are [tokens, heads, width], and may outnumber the slots. Slot -1 is padding."""
        given = slots.numpy()
        (real,) = np.nonzero(given >= 0)
        written = given[real].astype(np.int64, copy=False)
        self._context.call(library().kvs_index_update, self._index, written.ctypes.data, len(real))
        blocks, tokens = np.divmod(written, self._view.block_tokens)
        self._keys[blocks, :, tokens] = _as_bytes(keys)[real]
        self._values[blocks, :, tokens] = _as_bytes(values)[real]

    def step(self, queries: Tensor, step: Step, **options: Any) -> Tensor:
        queries, sinks = queries.float().contiguous(), options.pop("sinks", None)
        out = torch.empty_like(queries)
        _, heads, width = queries.shape
        batch = Batch(
            queries=queries.data_ptr(),
            query_stride=heads * width * queries.itemsize,
            query_head_stride=width * queries.itemsize,
            lengths=_int32s(step.lengths),
            query_counts=_int32s(step.query_counts),
            block_table=_int32s(step.block_table),
            sinks=None if sinks is None else sinks.data_ptr(),
            sequences=step.block_table.shape[0],
            table_width=step.block_table.shape[1],
            query_heads=heads,
            **options,
        )
        arguments = (self._policy, self._index, self._view, batch, out.data_ptr(), None)
        self._context.call(library().kvs_attend, *arguments)
        self._tally.take(self._context)
        return out

    def rehearse(self, queries: Tensor, tokens: int) -> int:
        table = torch.zeros(1, -(-tokens // self._view.block_tokens), dtype=torch.int32)
        self.step(queries[:1], Step(table.new_tensor([tokens]), table, None), scale=1)
        return 0  # it grows with the batch, and vLLM budgets none for its own CPU kernels either
