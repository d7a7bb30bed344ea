"""vLLM's CPU backend with our kernels, for prefill and decode. The cache holds plain rows."""

import time
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn as stock

from . import attention
from .config import PAGE_TOKENS
from .cpu_layer import Layer
from .layers import Step


class Builder(attention.Builder, stock.CPUAttentionMetadataBuilder):
    reorder_batch_threshold = None  # one call takes sequences in any order

    def _prefill(self, batch: Any, counts: Tensor | None) -> Tensor | None:
        """vLLM's own flag misses a preempted request that reads its reply again."""
        flags = None if batch.is_prefilling is None else batch.is_prefilling[: batch.num_reqs]
        if counts is None or self.vllm_config.speculative_config is not None:
            return flags
        several = counts > 1
        return several if flags is None else several | flags

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch, sequences = common_attn_metadata, common_attn_metadata.num_reqs
        attention.check_causal(batch)
        queries = int(batch.query_start_loc_cpu[sequences])
        one_each = queries == sequences and batch.max_query_len == 1
        counts = None if one_each else batch.query_start_loc[: sequences + 1].diff()
        lengths, table = batch.seq_lens[:sequences], batch.block_table_tensor[:sequences]
        return Step(lengths, table, queries, counts, self._prefill(batch, counts))


class Attention(attention.Attention, stock.CPUAttentionBackendImpl):
    layer = Layer

    def window_tokens(self) -> int:
        return max(int(self.sliding_window), 0)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self.over(kv_cache).write(key, value, slot_mapping)

    def serve(
        self, layer: Any, query: Tensor, cache: Tensor, metadata: Step, output: Tensor
    ) -> None:
        if metadata.queries:
            started = time.perf_counter()
            self.attend(cache, query, metadata, output)
            self.layers.progress.attention_seconds += time.perf_counter() - started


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
