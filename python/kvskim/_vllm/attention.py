"""What both platforms mix into vLLM's backend: decode goes to kvskim, prefill to the backend."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from .._errors import UnsupportedError
from .layers import Layers, Maker, Step

if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


@dataclass
class Metadata:
    step: Step
    prefills: Any  # the backend's own metadata for the rest of the batch, or None
    prefill_blocks: Tensor | None = None  # what the prefills' table numbers, if not the cache


def _after(batch: Any, sequences: int, queries: int) -> Any:
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[sequences:] - queries,
        query_start_loc_cpu=batch.query_start_loc_cpu[sequences:] - queries,
        seq_lens=batch.seq_lens[sequences:],
        num_reqs=batch.num_reqs - sequences,
        num_actual_tokens=batch.num_actual_tokens - queries,
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_seq_len,
        block_table_tensor=batch.block_table_tensor[sequences:],
        slot_mapping=batch.slot_mapping[queries:],
    )


class Builder(Mixin):
    # vLLM moves the sequences with at most this many queries to the front.
    reorder_batch_threshold = 1
    supports_update_block_table = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._speculates = self.vllm_config.speculative_config is not None
        self.supports_draft_decode_metadata_update = False

    def renumber_blocks(self, prefills: Any) -> Tensor | None:
        return None

    def _prefill(self, batch: Any, counts: Tensor) -> Tensor | None:
        """vLLM's own flag misses a preempted request that reads its reply again."""
        flags = None if batch.is_prefilling is None else batch.is_prefilling[: len(counts)]
        if self._speculates:
            return flags
        several = counts > 1
        return several if flags is None else several | flags

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch, most_queries = common_attn_metadata, self.reorder_batch_threshold
        if batch.causal is not True:
            raise UnsupportedError("kvskim does not support attention that is not causal")
        sequences, prefills, _, _ = split_decodes_and_prefills(batch, most_queries)
        # A CUDA graph replays these slices of vLLM's buffers. Its padding has a length of 0.
        lengths, table = batch.seq_lens[:sequences], batch.block_table_tensor[:sequences]
        if most_queries == 1:
            step = Step(lengths, table, sequences)
        else:
            counts = batch.query_start_loc[: sequences + 1].diff()
            queries = int(batch.query_start_loc_cpu[sequences])
            step = Step(lengths, table, queries, counts, self._prefill(batch, counts))
        if not prefills:
            return Metadata(step, None)
        rest = _after(batch, sequences, step.queries)
        blocks = self.renumber_blocks(rest)
        return Metadata(step, super().build(0, rest, fast_build), blocks)


class Attention(Mixin):
    layer: Maker
    layers: Layers  # set by the worker
    _cache: Tensor | None = None

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        refused = {
            "ALiBi": self.alibi_slopes is not None,
            f"{self.attn_type} attention": self.attn_type != AttentionType.DECODER,
            f"a KV cache in {self.kv_cache_dtype}": self.kv_cache_dtype
            not in ("auto", "float16", "bfloat16"),
        }
        for what, present in refused.items():
            if present:
                raise UnsupportedError(f"kvskim does not support {what} in vLLM")

    def window_tokens(self) -> int:
        """The sliding window with the query's own token, or 0."""
        raise NotImplementedError

    def prefill_cache(self, module: Any, cache: Tensor, metadata: Metadata) -> Tensor:
        return cache

    def over(self, cache: Tensor) -> Any:
        # vLLM makes a small cache to profile with, before the real one.
        if cache is not self._cache:
            self._cache, self._layer = cache, self.layers.over(cache, type(self).layer)
        return self._layer

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        **scales: Tensor | None,
    ) -> Tensor:
        if attn_metadata is None or any(scale is not None for scale in scales.values()):
            # A profiling run, or a fusion that the backend refuses.
            super().forward(layer, query, key, value, kv_cache, None, output, **scales)
            return output
        if count := attn_metadata.step.queries:
            self.over(kv_cache).step(
                query,
                attn_metadata.step,
                output,
                scale=self.scale,
                softcap=self.logits_soft_cap,
                sliding_window=self.window_tokens(),
                sinks=None if self.sinks is None else self.sinks.float(),
            )
        if attn_metadata.prefills:
            cache = self.prefill_cache(layer, kv_cache, attn_metadata)
            super().forward(
                layer, query[count:], None, None, cache, attn_metadata.prefills, output[count:]
            )
        return output
