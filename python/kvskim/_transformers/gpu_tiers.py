"""A sequence under vestige on a GPU. Its store, on the CPU, keeps a copy of the rows, closes blocks
and calibrates. The GPU gets its index, and takes all the other steps."""

from typing import Any

from torch import Tensor

from .gpu_sequence import GpuSequence
from .rotary import Rotary
from .sequence import Sequence
from .settings import Settings

_PAGE = 64  # a block is a whole number of these


class TieredSequence(GpuSequence):
    def _attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        options: dict[str, Any],
        rotary: Rotary | None,
    ) -> Tensor:
        rows = self._layers[layer]
        if queries.shape[2] == 1 and self.store._describe(layer).calibrating:
            sinks = None if options["sinks"] is None else options["sinks"].cpu()
            on_host = (queries.float().cpu(), *self._show_rows(layer))
            return Sequence._attend(self, layer, *on_host, options | {"sinks": sinks}, None).to(
                queries
            )
        if queries.shape[2] == 1 and not rows.has_tiers:
            rows.load_tiers(self.store, layer)
        return super()._attend(layer, queries, keys, values, options, rotary)

    def evict_if_due(self, layer: int, index: int, settings: Settings) -> None:
        rows = self._layers.get(layer)
        if rows and rows.tokens // _PAGE > self.store._describe(layer).tokens // _PAGE:
            self._show_rows(layer)
        if rows and self.store.eviction_due(layer):
            self.store.evict(layer)
            rows.has_tiers = False

    def _follow_store(self) -> None:
        """After a rollback, which may have opened blocks again."""
        for layer, rows in self._layers.items():
            rows.has_tiers &= self.store._describe(layer).closed > 0
