"""A paged cache in CPU memory, and a policy's index of it.

A step makes few calls into PyTorch: once for each layer, they slow a short request.
"""

import ctypes
import functools
import os
from typing import Any

import torch
from torch import Tensor

from .._arrays import Layout, layout_of, placed, set_queries, strided, view_of
from .._native import Batch, View, library
from .._policy import parse
from .layers import Shared, Step

_INT32_POINTER = ctypes.POINTER(ctypes.c_int32)
_LAYER_KINDS = 16  # by their cache group, which has a step of its own, and their options


def _int32s(tensor: Tensor | None) -> Any:
    assert tensor is None or (tensor.dtype == torch.int32 and tensor.is_contiguous())
    return None if tensor is None else ctypes.cast(tensor.data_ptr(), _INT32_POINTER)


@functools.lru_cache(_LAYER_KINDS)
def _batch_of(step: Step, queries: Layout, **options: Any) -> Batch:
    """The part that is the same for all such layers."""
    batch = Batch(
        lengths=_int32s(step.lengths),
        query_counts=_int32s(step.query_counts),
        block_table=_int32s(step.block_table),
        prefill=None if step.prefill is None else step.prefill.data_ptr(),
        sequences=step.block_table.shape[0],
        table_width=step.block_table.shape[1],
    )
    set_queries(batch, placed(queries), 1, options)
    return batch


class Layer:
    def __init__(self, cache: Tensor, shared: Shared) -> None:
        self._cache = cache
        self._view = view_of(*map(strided, cache.chunk(2, dim=-1)))
        self._new_rows = View.from_buffer_copy(self._view)
        self._new_rows.blocks = 1
        check_index = os.getenv("KVSKIM_CHECK_INDEX") == "1"
        self._context = shared.tally.own_context(torch.get_num_threads(), check_index)
        self._policy = parse(shared.policy)
        shape = (self._view.blocks, self._view.block_tokens)
        self._index = self._context.create(
            library().kvs_index_create, *shape, free=library().kvs_index_free
        )

    @property
    def nbytes(self) -> int:
        return int(self._cache.nbytes + library().kvs_index_bytes(self._index))

    def write(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Rows are [tokens, heads, head_dim], and may outnumber the slots. Slot -1 is padding."""
        rows, size = self._new_rows, keys.itemsize
        key_token, key_head, key_column = keys.stride()
        value_token, value_head, value_column = values.stride()
        assert slots.dtype == torch.int64 and key_column == value_column == 1
        assert keys.dtype == values.dtype == self._cache.dtype
        rows.keys, rows.values, rows.block_tokens = (
            keys.data_ptr(),
            values.data_ptr(),
            keys.shape[0],
        )
        rows.key_token_stride, rows.key_head_stride = key_token * size, key_head * size
        rows.value_token_stride, rows.value_head_stride = value_token * size, value_head * size
        arguments = (self._index, self._view, rows, slots.data_ptr(), slots.shape[0])
        self._context.call(library().kvs_index_write, *arguments)

    def follow_copies(self, copies: list[tuple[int, int]], blocks: int) -> None:
        tokens = self._view.blocks // blocks * self._view.block_tokens
        for _, block in copies:
            self._context.call(library().kvs_index_invalidate, self._index, block * tokens, tokens)

    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        if queries.dtype != torch.float32:
            if step.queries < queries.shape[0]:
                queries, out = queries[: step.queries], out[: step.queries]
            upcast = queries.float()
            result = upcast.new_empty(upcast.shape)
            self.step(upcast, step, result, **options)
            out.copy_(result)
            return
        assert out.is_contiguous()
        sinks = options.pop("sinks")
        batch = _batch_of(step, layout_of(queries), **options)
        batch.queries = queries.data_ptr()
        batch.sinks = None if sinks is None else sinks.data_ptr()
        arguments = (self._policy, self._index, self._view, batch, out.data_ptr(), None)
        self._context.call(library().kvs_attend, *arguments)

    def warm_up(self, queries: Tensor, tokens: int) -> int:
        # Through every block, since the index counts only the summaries that were built.
        blocks, block_tokens = self._view.blocks, self._view.block_tokens
        tokens = max(tokens, blocks * block_tokens)
        table = torch.arange(-(-tokens // block_tokens), dtype=torch.int32)[None] % blocks
        step, out = Step(table.new_tensor([tokens]), table, 1), torch.empty_like(queries)
        self.step(queries, step, out, scale=1, softcap=0, sliding_window=0, sinks=None)
        return 0  # it grows with the batch, and vLLM budgets none for its own CPU kernels either
