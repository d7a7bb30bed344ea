"""A sequence whose rows are on a GPU. Its store, on the CPU, serves only to choose what a policy
that evicts will keep, once for each prompt."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from .._context import context
from .._counters import Tally
from .._cuda_layer import CudaLayer
from .._errors import UnsupportedError
from .._native import Counters, StoreInfo
from .._policy import describe
from .._rows import Rows
from .gpu_rows import GpuRows
from .sequence import SCORER_QUERIES, Sequence
from .settings import Settings

_FALLBACK_SHORT = 0


@dataclass
class _Unstored:
    """What a layer has attended since its store last saw it."""

    options: dict[str, Any]
    queries: deque[torch.Tensor] = field(default_factory=deque)  # of the latest passes
    count: int = 0
    has_prompt: bool = False

    def add(self, queries: torch.Tensor, needed: int) -> None:
        self.has_prompt |= queries.shape[1] > 1
        self.queries.append(queries[:, -min(needed, queries.shape[1]) :].detach().clone())
        self.count += self.queries[-1].shape[1]
        while self.count - self.queries[0].shape[1] >= needed:
            self.count -= self.queries.popleft().shape[1]

    def drop_last(self, count: int) -> None:
        self.count = max(self.count - count, 0)
        left = [torch.cat(list(self.queries), 1)[:, : self.count]] if self.count else []
        self.queries = deque(left)


class GpuSequence(Sequence):
    def __init__(self, policy: str, layers: int) -> None:
        super().__init__(policy, layers)
        self._policy = describe(policy)
        self._layers: dict[int, GpuRows] = {}
        self._unstored: dict[int, _Unstored] = {}

    def describe(self) -> list[StoreInfo]:
        layers = [rows.describe() for rows in self._layers.values()]
        for layer, stored in zip(layers, super().describe(), strict=False):
            layer.evicted_at = stored.evicted_at
        return layers

    def rows(self, layer: int) -> Rows:
        return self._layers[layer].rows()

    def _open_layer(self, keys: torch.Tensor, values: torch.Tensor, window: int | None) -> GpuRows:
        policy = self._policy
        if policy.evicts and window:
            raise UnsupportedError("on a GPU, eviction takes no sliding window")
        rows = GpuRows("dense" if policy.evicts else policy.text, keys, values)
        CudaLayer(policy.text, rows.layer._keys, rows.layer._values)  # it refuses what it must
        rows.window = window
        return rows

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
        scored: bool,
    ) -> torch.Tensor:
        if layer not in self._layers:
            self._layers[layer] = self._open_layer(keys, values, options["sliding_window"])
        self._layers[layer].append(keys, values)
        result = self.attend_shared(layer, queries, keys, values, options)
        if self._policy.evicts:
            needed = max(self._policy.scored_queries, SCORER_QUERIES)
            self._unstored.setdefault(layer, _Unstored(options)).add(queries, needed)
        return result

    def attend_shared(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        rows, tally, evicts = self._layers[layer], self.store._tally, self._policy.evicts
        rows.layer._counters = None if evicts else tally.on_device(keys.device)
        prompt = queries.shape[1] > 1 or (self.prefill and not evicts)
        result = rows.attend(queries, options, prompt)
        if prompt:
            tally.add(Counters(prompt_queries=queries.shape[1]))
        elif evicts:
            tally.add(self._count_step(rows))
        return result

    @staticmethod
    def _count_step(rows: GpuRows) -> Counters:
        """The kernels cannot know of the rows that are gone."""
        heads = len(rows.positions)
        read = int((rows.positions >= 0).sum()) + heads * (rows.tokens - rows.stored_tokens)
        step = Counters(rows.bytes_of(read), rows.bytes_of(heads * rows.tokens), decode_steps=1)
        step.sparse_steps = read < heads * rows.tokens
        step.fallbacks[_FALLBACK_SHORT] = not step.sparse_steps
        return step

    def evict_if_due(self, layer: int, index: int, settings: Settings) -> None:
        unstored = self._unstored.get(layer)
        if not unstored or not unstored.has_prompt or not unstored.count:
            return
        del self._unstored[layer]
        queries = torch.cat(list(unstored.queries), 1).float().cpu()
        keys, values = (rows.cpu() for rows in self._layers[layer].unstored())
        sinks = unstored.options["sinks"]
        options = unstored.options | {"sinks": None if sinks is None else sinks.cpu()}
        super().attend(layer, queries, keys, values, options, bool(settings.scorer))
        Tally().take(context(self.store._threads))  # those queries have been counted
        try:
            super().evict_if_due(layer, index, settings)
        finally:
            self._follow_store()

    def _follow_store(self) -> None:
        """Under cake, one layer's eviction cuts the others too."""
        for layer, info in enumerate(super().describe()):
            if not info.rows or not info.tokens:
                continue
            rows = self._layers[layer]
            lengths = info.lengths[: len(rows.positions)]
            if info.tokens != rows.stored_tokens or lengths != list((rows.positions >= 0).sum(1)):
                rows.load(self.store.rows(layer), info.tokens)

    def _truncate(self, tokens: int) -> None:
        super()._truncate(tokens)
        if not tokens:
            self._layers, self._unstored = {}, {}
        for layer, rows in self._layers.items():
            if layer in self._unstored:
                self._unstored[layer].drop_last(max(rows.tokens - tokens, 0))
            rows.truncate(max(tokens, rows.stored_tokens))
        self._follow_store()
