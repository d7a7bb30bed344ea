"""A paged cache in CPU memory, and a policy's index of it.

A step makes few calls into PyTorch and NumPy: once for each layer, they slow a short request.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._arrays import set_queries, strided, view_of
from .._counters import Tally
from .._native import Batch, library
from .._policy import parse
from .layers import Step

_INT32_POINTER = ctypes.POINTER(ctypes.c_int32)
_FEW_ROWS = 32  # are copied one by one
_CACHE_GROUPS = 8  # each has a step of its own


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """NumPy scatters a few rows in a fraction of PyTorch's time, and has no bfloat16."""
    return tensor.view(torch.uint8).numpy()


def _int32s(tensor: Tensor | None) -> Any:
    assert tensor is None or (tensor.dtype == torch.int32 and tensor.is_contiguous())
    return None if tensor is None else ctypes.cast(tensor.data_ptr(), _INT32_POINTER)


@functools.lru_cache(_CACHE_GROUPS)
def _batch_of(step: Step) -> Batch:
    """The part that is the same for all layers."""
    return Batch(
        lengths=_int32s(step.lengths),
        query_counts=_int32s(step.query_counts),
        block_table=_int32s(step.block_table),
        prefill=None if step.prefill is None else step.prefill.data_ptr(),
        sequences=step.block_table.shape[0],
        table_width=step.block_table.shape[1],
    )


class Layer:
    def __init__(self, policy: str, cache: Tensor, tally: Tally) -> None:
        keys, values = cache.chunk(2, dim=-1)
        blocks, _, tokens, _ = keys.shape
        self._view = view_of(strided(keys), strided(values))
        self._keys, self._values = _as_bytes(keys), _as_bytes(values)
        check_index = os.getenv("KVSKIM_CHECK_INDEX") == "1"
        self._context = tally.own_context(torch.get_num_threads(), check_index)
        self._policy = parse(policy)
        self._index = self._context.create(
            library().kvs_index_create, blocks, tokens, free=library().kvs_index_free
        )

    @property
    def nbytes(self) -> int:
        return int(self._keys.nbytes + self._values.nbytes + library().kvs_index_bytes(self._index))

    def write(self, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Rows are [tokens, heads, head_dim], and may outnumber the slots. Slot -1 is padding."""
        assert slots.dtype == torch.int64
        given = slots.tolist()
        self._context.call(library().kvs_index_update, self._index, slots.data_ptr(), len(given))
        if len(given) * self._view.heads <= _FEW_ROWS:
            self._copy(keys, self._view.keys, given)
            self._copy(values, self._view.values, given)
            return
        (real,) = np.nonzero(slots.numpy() >= 0)
        blocks, tokens = np.divmod(slots.numpy()[real], self._view.block_tokens)
        self._keys[blocks, :, tokens] = _as_bytes(keys)[real]
        self._values[blocks, :, tokens] = _as_bytes(values)[real]

    def _copy(self, rows: Tensor, cache_address: int, slots: list[int]) -> None:
        _, heads, block_tokens, row_bytes = self._keys.shape
        block_stride, head_stride, token_stride, _ = self._keys.strides
        per_token, per_head, _ = rows.stride()
        address, size = rows.data_ptr(), rows.itemsize
        for number, slot in enumerate(slots):
            if slot < 0:
                continue
            block, token = divmod(slot, block_tokens)
            to = cache_address + block * block_stride + token * token_stride
            for head in range(heads):
                row = address + (number * per_token + head * per_head) * size
                ctypes.memmove(to + head * head_stride, row, row_bytes)

    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        if queries.dtype != torch.float32:
            upcast = queries[: step.queries].float()
            result = torch.empty(upcast.shape, dtype=torch.float32)
            self.step(upcast, step, result, **options)
            out[: step.queries] = result
            return
        assert out.is_contiguous()
        batch, sinks = _batch_of(step), options["sinks"]
        set_queries(batch, strided(queries), 1, options)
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
