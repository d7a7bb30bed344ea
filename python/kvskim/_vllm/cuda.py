"""FlashAttention's backend with our decode kernels, over the cache as it lays it out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends import flash_attn as stock
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from .._cuda_layer import CudaLayer
from . import attention
from .config import PAGE_TOKENS
from .layers import Shared, Step


class Layer(CudaLayer):
    def __init__(self, cache: Tensor, shared: Shared) -> None:
        super().__init__(shared.policy, *cache.chunk(2, dim=-1))
        self._counters = shared.tally.on_device(cache.device)
        if shared.scratch is not None:
            self._scratch = shared.scratch
        self.nbytes = self._resident

    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        out[: step.queries] = self.attend(
            queries[: step.queries], step.lengths, block_table=step.block_table, **options
        )

    def follow_copies(self, copies: list[tuple[int, int]], blocks: int) -> None:
        """A block's entries depend on its rows alone, so they are copied like them."""
        if self._index.numel():
            pairs = torch.tensor(copies).to(self._index.device, non_blocking=True)
            entries = self._index.view(blocks, -1)
            with torch.inference_mode():
                entries[pairs[:, 1]] = entries[pairs[:, 0]]

    def warm_up(self, queries: Tensor, tokens: int) -> int:
        blocks = -(-tokens // self._keys.shape[2])
        table = queries.new_empty(len(queries), blocks, dtype=torch.int32)
        return self._scratch_bytes(queries, table)


@dataclass
class Metadata:
    step: Step
    prefills: Any  # the backend's own metadata for the rest of the batch, or None
    slot_mapping: Tensor
    num_actual_tokens: int  # which models that write the cache themselves read


def _after(batch: Any, sequences: int) -> Any:
    """Those sequences have one query each."""
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc[sequences:] - sequences,
        query_start_loc_cpu=batch.query_start_loc_cpu[sequences:] - sequences,
        seq_lens=batch.seq_lens[sequences:],
        num_reqs=batch.num_reqs - sequences,
        num_actual_tokens=batch.num_actual_tokens - sequences,
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_seq_len,
        block_table_tensor=batch.block_table_tensor[sequences:],
        slot_mapping=batch.slot_mapping[sequences:],
    )


class Builder(attention.Builder, stock.FlashAttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1  # vLLM moves the sequences with one query to the front

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        attention.check_causal(batch)
        sequences, prefills, _, _ = split_decodes_and_prefills(batch, 1)
        # A CUDA graph replays these slices of vLLM's buffers. Its padding has a length of 0.
        step = Step(batch.seq_lens[:sequences], batch.block_table_tensor[:sequences], sequences)
        rest = super().build(0, _after(batch, sequences), fast_build) if prefills else None
        return Metadata(step, rest, batch.slot_mapping, batch.num_actual_tokens)


class Attention(attention.Attention, stock.FlashAttentionImpl):
    layer = Layer
    _reported: int | None = None  # the address of the slots that the index was last told of

    def window_tokens(self) -> int:
        return int(self.sliding_window[0]) + 1

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        self.over(kv_cache).append(slot_mapping)
        self._reported = slot_mapping.data_ptr()

    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        output = super().forward(*arguments, **named)
        self._reported = None  # the next pass has other slots at the same address
        return output

    def serve(
        self, layer: Any, query: Tensor, cache: Tensor, metadata: Metadata, output: Tensor
    ) -> None:
        # Some models write the cache in a fused kernel of their own.
        slots = metadata.slot_mapping
        if self._reported != slots.data_ptr() and not self.kv_sharing_target_layer_name:
            self.over(cache).append(slots)
        if count := metadata.step.queries:
            self.attend(cache, query, metadata.step, output)
        if metadata.prefills:
            stock.FlashAttentionImpl.forward(
                self, layer, query[count:], None, None, cache, metadata.prefills, output[count:]
            )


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
