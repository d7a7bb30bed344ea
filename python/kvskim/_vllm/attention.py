"""What both platforms mix into vLLM's backend."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionType

from .._errors import UnsupportedError
from .layers import Layers, Maker, Step

if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


def check_causal(batch: Any) -> None:
    if batch.causal is not True:
        raise UnsupportedError("kvskim does not support attention that is not causal")


class Builder(Mixin):
    supports_update_block_table = False

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.supports_draft_decode_metadata_update = False


class Attention(Mixin):
    layer: Maker
    layers: Layers  # set by the worker
    _cache: Tensor | None = None
    _layer: Any = None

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

    def over(self, cache: Tensor) -> Any:
        if cache is not self._cache:
            self._cache, self._layer = cache, self.layers.over(cache, type(self).layer)
        return self._layer

    def let_go(self) -> None:
        self._cache = self._layer = None

    def attend(self, cache: Tensor, query: Tensor, step: Step, output: Tensor) -> None:
        self.over(cache).step(
            query,
            step,
            output,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            sliding_window=self.window_tokens(),
            sinks=None if self.sinks is None else self.sinks.float(),
        )

    def serve(
        self, layer: Any, query: Tensor, cache: Tensor, metadata: Any, output: Tensor
    ) -> None:
        """Attends a real batch."""
        raise NotImplementedError

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None or output_scale is not None or output_block_scale is not None:
            # A profiling run, or a fusion that the backend refuses.
            super().forward(
                layer, query, key, value, kv_cache, None, output, output_scale, output_block_scale
            )
        else:
            self.serve(layer, query, kv_cache, attn_metadata, output)
        return output
