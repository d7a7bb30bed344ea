"""One sequence of a batch. Its store never sees the batch's padding."""

import bisect
from typing import Any

import torch

from .._context import context
from .._errors import ArgumentError
from .._native import StoreInfo
from .._rows import Rows
from .._scorer import ScorerInput
from .._store import Store
from . import step
from .settings import Settings

SCORER_QUERIES = 64


class Sequence:
    def __init__(self, policy: str, layers: int) -> None:
        self.store = Store(policy, layers=layers)
        self.padding: list[int] = []  # positions in the batch, rising
        self.prefill = False  # the running pass brings prompt tokens
        # By layer, for a scorer in Python: the latest queries, and their scale.
        self._queries: dict[int, tuple[torch.Tensor, float]] = {}

    def tokens_before(self, position: int) -> int:
        return position - bisect.bisect_left(self.padding, position)

    def describe(self) -> list[StoreInfo]:
        return self.store._describe_all()

    def rows(self, layer: int) -> Rows:
        return self.store.rows(layer)

    def join(self, settings: Settings, prefill: bool) -> None:
        self.prefill = prefill
        self.store._tally = settings.tally
        self.store._threads = torch.get_num_threads()

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
        scored: bool,
    ) -> torch.Tensor:
        step.append(context(self.store._threads), self.store, layer, keys, values)
        result = self._attend_stored(layer, queries, keys, values, options)
        if scored:
            latest = queries[:, -SCORER_QUERIES:].detach()
            earlier = self._queries[layer][0] if layer in self._queries else latest[:, :0]
            latest = torch.cat((earlier, latest), 1)
            self._queries[layer] = latest[:, -SCORER_QUERIES:], options["scale"]
        return result

    def attend_shared(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """For a later layer of the model, whose rows `layer` already holds."""
        return self._attend_stored(layer, queries, keys, values, options)

    def _attend_stored(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        options: dict[str, Any],
    ) -> torch.Tensor:
        own, widths = context(self.store._threads), (keys.shape[2], values.shape[2])
        return step.attend(own, self.store, layer, queries, widths, self.prefill, **options)

    def evict_if_due(self, layer: int, index: int, settings: Settings) -> None:
        """`layer` is the store's number, and `index` the model's."""
        if not self.store.eviction_due(layer):
            return
        if not settings.scorer:
            self.store.evict(layer)
            return
        queries, scale = self._queries[layer]
        if not queries.shape[1]:  # all were cropped; the next pass brings more
            return
        settings.take_counts()  # the scorer may use kvskim itself
        rows = self.store.rows(layer)
        keys, values, positions = map(torch.from_numpy, (rows.keys, rows.values, rows.positions))
        scores = settings.scorer(
            ScorerInput(index, keys, values, positions, queries.clone(), scale)
        )
        if not isinstance(scores, torch.Tensor):
            raise ArgumentError(f"the scorer returned a {type(scores).__name__}, not a tensor")
        self.store.evict(layer, scores.float().contiguous())

    def cut_back(self, position: int) -> None:
        tokens = self.tokens_before(position)
        self._truncate(tokens)
        del self.padding[position - tokens :]

    def _truncate(self, tokens: int) -> None:
        excess = {layer: self.store._describe(layer).tokens - tokens for layer in self._queries}
        self.store.truncate(tokens)
        for layer, (queries, scale) in self._queries.items():
            self._queries[layer] = queries[:, : max(queries.shape[1] - excess[layer], 0)], scale
