"""vLLM's CPU backend with our decode kernels.

That backend packs each block by instruction set, and single rows cannot be read from it. So the
cache holds plain rows, as on a GPU, and a prefill's blocks are packed into a copy.
"""

import time
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn as stock

from . import attention
from .config import PAGE_TOKENS
from .cpu_layer import Layer


class Builder(attention.Builder, stock.CPUAttentionMetadataBuilder):
    # Drafts and short chunks would not repay the copy. From 32 queries, auto would round them.
    reorder_batch_threshold = 31

    def renumber_blocks(self, prefills: Any) -> Tensor:
        used = -(-int(prefills.seq_lens.max()) // self.block_size)
        blocks: Tensor
        blocks, table = torch.unique(prefills.block_table_tensor[:, :used], return_inverse=True)
        prefills.block_table_tensor = table.int()
        return blocks


class Attention(attention.Attention, stock.CPUAttentionBackendImpl):
    layer = Layer

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        started = time.perf_counter()
        output = super().forward(*arguments, **named)
        self.layers.progress.attention_seconds += time.perf_counter() - started
        return output

    def window_tokens(self) -> int:
        return max(int(self.sliding_window), 0)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self.over(kv_cache).write(key, value, slot_mapping)

    def prefill_cache(self, module: Any, cache: Tensor, metadata: attention.Metadata) -> Tensor:
        assert metadata.prefill_blocks is not None
        rows = cache.transpose(1, 2).index_select(0, metadata.prefill_blocks).flatten(0, 1)
        packed = cache.new_empty(len(metadata.prefill_blocks), *cache.shape[1:])
        super().do_kv_cache_update(module, *rows.chunk(2, dim=-1), packed, torch.arange(len(rows)))
        return packed


class Backend(stock.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_TOKENS)]
