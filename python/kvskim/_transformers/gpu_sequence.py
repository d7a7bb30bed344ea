"""A sequence whose rows are on a GPU. Its store, on the CPU, serves only to choose what a policy
that evicts will keep, once for each prefill."""

from ctypes import addressof
from typing import Any

from torch import Tensor

from .._arrays import Queries
from .._context import context
from .._counters import Tally
from .._errors import UnsupportedError
from .._native import Counters, Ranking, StoreInfo, library
from .._rotation import Rotation, set_rotation
from .._rows import Rows
from .gpu_rows import GpuRows
from .rotary import Rotary
from .sequence import Sequence, as_output
from .settings import Settings


class GpuSequence(Sequence):
    def __init__(self, settings: Settings, layers: int) -> None:
        super().__init__(settings, layers)
        self._policy = settings.policy
        self._loses_rows = self._policy.evicts and not self._policy.recalls
        self._layers: dict[int, GpuRows] = {}
        self._window_size = settings.needed_queries if self._loses_rows else 0

    def describe(self) -> list[StoreInfo]:
        layers = [rows.describe() for rows in self._layers.values()]
        for layer, stored in zip(layers, super().describe(), strict=False):
            layer.evicted_at = stored.evicted_at
        return layers

    def rows(self, layer: int) -> Rows:
        return self._layers[layer].rows()

    def _append(self, layer: int, keys: Tensor, values: Tensor, sliding_window: int | None) -> None:
        if layer not in self._layers:
            if self._policy.evicts and sliding_window:
                raise UnsupportedError("on a GPU, eviction takes no sliding window")
            self._layers[layer] = GpuRows(self._policy, keys[0], values[0], sliding_window)
        self._layers[layer].append(keys[0], values[0])

    def _attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        options: dict[str, Any],
        rotary: Rotary | None,
    ) -> Tensor:
        rows, tally, evicts = self._layers[layer], self.store._tally, self._loses_rows
        queries = queries[0]
        if queries.shape[1] > 1 or (self.prefill and not self._policy.evicts):
            result = rows.prefill(queries, options)
            tally.add(Counters(prompt_queries=queries.shape[1]))
            return as_output(result)
        # The kernels cannot count the rows that are gone.
        result = rows.decode(queries, options, None if evicts else tally.on_device(keys.device))
        if evicts:
            tally.add(rows.count_decode())
        return as_output(result)

    def _truncate(self, tokens: int) -> None:
        super()._truncate(tokens)
        if not tokens:
            self._layers, self.windows = {}, {}
        for rows in self._layers.values():
            rows.truncate(max(tokens, rows.stored_tokens))
        self._follow_store()

    def _show_rows(self, layer: int) -> tuple[Tensor, Tensor]:
        """Gives the store the rows that it has missed, and returns them as a batch of one."""
        missed = self._layers[layer].on_host(self.store._describe(layer).tokens)
        keys, values = (rows[None] for rows in missed)
        if keys.shape[2]:
            super()._append(layer, keys, values, None)
        return keys, values

    def replay(
        self, layer: int, queries: Tensor, options: dict[str, Any], first: int, count: int
    ) -> None:
        self._show_rows(layer)
        super().replay(layer, queries, options, first, count)

    def is_over_budget(self) -> bool:
        if self.store._describe(0).evicted_at:
            return False
        for layer in self._layers:
            self._show_rows(layer)
        if super().is_over_budget():
            return True
        self._follow_store()  # or a rollback would take the store's rows for all that there are
        return False

    def _evict_by_moments(
        self, layer: int, queries: Tensor, options: dict[str, Any], rotation: Rotation
    ) -> None:
        """The store need not attend all those queries again."""
        call = Queries(queries, self.store._describe(layer).rows.contents, None, options)
        set_rotation(call.batch, rotation)
        ranking = Ranking(window=addressof(call.batch))
        self.store._call(library().kvs_store_evict, layer, ranking, counted=True)

    def evict_if_due(self, layer: int, index: int, settings: Settings) -> None:
        """Shows the store the rows and queries that it has missed, and takes back what it keeps."""
        if settings.replay:  # the store has all that it needs
            if self.store.eviction_due(layer):
                self.store.evict(layer)
                self._follow_store()
            return
        window = self.windows.get(layer)
        if not window or not window.has_prefill:
            return
        keys, values = self._show_rows(layer)
        if not keys.shape[2]:  # all were cropped
            return
        queries, sinks = window.latest(keys.shape[2]).float().cpu(), window.options["sinks"]
        options = window.options | {"sinks": None if sinks is None else sinks.cpu()}
        window.trim()
        rotary = settings.rotaries.get(index)
        try:
            if rotary and not settings.scorer:
                self._evict_by_moments(layer, queries, options, rotary.rotation())
                return
            super()._attend(layer, queries[None], keys, values, options, rotary)
            Tally().take(context(self.store._threads))  # those queries have been counted
            super().evict_if_due(layer, index, settings)
        finally:
            self._follow_store()

    def _follow_store(self) -> None:
        """Under cake and kvzip, one layer's eviction cuts the others too."""
        for layer, info in enumerate(super().describe()):
            if not info.rows or not info.tokens:
                continue
            rows = self._layers[layer]
            lengths = info.lengths[: len(rows.positions)]
            if info.tokens != rows.stored_tokens or lengths != list((rows.positions >= 0).sum(1)):
                rows.load(self.store.rows(layer), info.tokens)
