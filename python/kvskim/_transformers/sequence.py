"""One sequence of a batch. Its store never sees the batch's padding."""

import bisect
from ctypes import c_int32, pointer
from typing import Any

import torch

from .._arrays import ROW_TYPES, set_queries, strided, view_of
from .._errors import ArgumentError
from .._native import PREFILL, Batch, StoreInfo, library
from .._rows import Rows
from .._scorer import ScorerInput
from .._store import Store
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
        self._append(layer, keys, values)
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
        heads, tokens, head_dim = queries.shape
        sinks, value_dim = options["sinks"], values.shape[2]
        if head_dim != keys.shape[2] or (sinks is not None and sinks.numel() != heads):
            raise ArgumentError("the model's queries do not fit its keys or its sinks")
        batch = Batch(sequences=1, query_counts=pointer(c_int32(tokens)))
        set_queries(batch, strided(queries), 0, options)
        batch.sinks = None if sinks is None else sinks.data_ptr()
        batch.prefill = PREFILL if self.prefill else None
        strides = (value_dim, heads * value_dim, 1)
        result = queries.new_empty_strided((heads, tokens, value_dim), strides)
        self.store._call(library().kvs_store_attend, layer, batch, result.data_ptr(), None)
        return result

    def _append(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        key_rows, value_rows = strided(keys), strided(values)
        if key_rows.dtype not in ROW_TYPES or value_rows.dtype not in ROW_TYPES or not keys.is_cpu:
            raise ArgumentError(
                f"the keys have dtype {key_rows.dtype} and are on {keys.device}; "
                "they must be float32, float16 or bfloat16, on the CPU"
            )
        if value_rows.shape[:2] != key_rows.shape[:2]:
            raise ArgumentError("the model's keys and values differ in heads or tokens")
        view = view_of(key_rows, value_rows)
        self.store._call(library().kvs_store_append, layer, view, None, view.block_tokens)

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
