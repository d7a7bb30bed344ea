"""FlashAttention's backend with our decode kernels, over the cache as it lays it out."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends import flash_attn as stock

from .._counters import Tally
from .._cuda_layer import CudaLayer
from . import attention
from .config import PAGE_TOKENS
from .layers import Step

# CUDA graphs allocate from one pool, and steps outside them from another.
_MEMORY_POOLS = 2


class Layer(CudaLayer):
    def __init__(self, policy: str, cache: Tensor, tally: Tally) -> None:
        super().__init__(policy, *cache.chunk(2, dim=-1))
        self._counters = tally.on_device(cache.device)
        self.nbytes = self._resident

    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        out[: step.queries] = self.attend(
            queries[: step.queries], step.lengths, block_table=step.block_table, **options
        )

    def warm_up(self, queries: Tensor, tokens: int) -> int:
        blocks = -(-tokens // self._keys.shape[2])
        table = queries.new_empty(len(queries), blocks, dtype=torch.int32)
        return _MEMORY_POOLS * self._scratch_bytes(queries, table)


class Builder(attention.Builder, stock.FlashAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE


class Attention(attention.Attention, stock.FlashAttentionImpl):
    layer = Layer

    def window_tokens(self) -> int:
        return int(self.sliding_window[0]) + 1

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        self.over(kv_cache).update(slot_mapping)


class Backend(stock.FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        sizes = super().get_supported_kernel_block_sizes(kv_cache_spec)
        return [MultipleOf(PAGE_TOKENS) if isinstance(size, MultipleOf) else size for size in sizes]
