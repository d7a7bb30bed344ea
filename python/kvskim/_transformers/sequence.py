"""One sequence of a batch. Its store never sees the batch's padding.

It gets tensors that the model has just made. Nobody else can touch those, so it skips what makes
Store's own methods safe for any array: Python runs with cold caches between a model's layers, and
those checks cost more than a short attention. So does each call into PyTorch, even for a view,
which is why it takes and gives a batch of one, in the model's own order of axes.
"""

import bisect
import functools
from collections import deque
from ctypes import c_int32, pointer
from typing import Any

import torch
from torch import Tensor

from .._arrays import ROW_TYPES, Layout, layout_of, placed, set_queries, view_of
from .._errors import ArgumentError
from .._native import PREFILL, Batch, StoreInfo, View, library
from .._rotation import set_rotation
from .._rows import Rows
from .._scorer import ScorerInput
from .._store import Store
from .rotary import Rotary
from .settings import SCORER_QUERIES, Settings

_LAYOUTS = 32  # a model has a few kinds of layer, and each new length of prompt is another


def as_output(result: Tensor) -> Tensor:
    """From [heads, tokens, head_dim] to the model's [1, tokens, heads, head_dim]."""
    return result.transpose(0, 1)[None]


@functools.lru_cache(_LAYOUTS)
def _view_for(keys: Layout, values: Layout) -> View:
    """With no addresses."""
    key_rows, value_rows = placed(keys), placed(values)
    if key_rows.dtype not in ROW_TYPES or value_rows.dtype not in ROW_TYPES:
        raise ArgumentError(
            f"the keys have dtype {key_rows.dtype}; they must be float32, float16 or bfloat16"
        )
    if value_rows.shape[:3] != key_rows.shape[:3]:
        raise ArgumentError("the model's keys and values differ in heads or tokens")
    return view_of(key_rows, value_rows)


@functools.lru_cache(_LAYOUTS)
def _batch_for(queries: Layout, scale: float, softcap: float | None, window: int | None) -> Batch:
    """With no addresses. It owns the count that its copies point to."""
    batch = Batch(sequences=1, query_counts=pointer(c_int32(queries[1][2])))
    options = {"scale": scale, "softcap": softcap, "sliding_window": window}
    set_queries(batch, placed(queries), 0, options)
    return batch


def _last(queries: Tensor, count: int) -> Tensor:
    return queries[:, max(queries.shape[1] - count, 0) :]


class QueryWindow:
    """A layer's latest queries, up to `size` of them, and the options that they came with."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.options: dict[str, Any] = {}
        self._passes: deque[Tensor] = deque()  # not joined, or each step would copy them all
        self._held = 0
        self.has_prefill = False  # since the last `trim`

    def __len__(self) -> int:
        return min(self._held, self._size)

    def add(self, queries: Tensor, options: dict[str, Any]) -> None:
        self.options = options
        self.has_prefill |= queries.shape[1] > 1
        self._passes.append(_last(queries, self._size).detach().clone())
        self._held += self._passes[-1].shape[1]
        while self._held - self._passes[0].shape[1] >= self._size:
            self._held -= self._passes.popleft().shape[1]

    def latest(self, count: int) -> Tensor:
        """A copy of up to `count` of them."""
        return _last(torch.cat(list(self._passes), 1), min(count, self._size)).contiguous()

    def drop_last(self, count: int) -> None:
        self._hold(self.latest(self._size)[:, : max(len(self) - count, 0)])

    def trim(self) -> None:
        """Keeps only what a scorer in Python is given."""
        self._hold(self.latest(SCORER_QUERIES))
        self.has_prefill = False

    def _hold(self, queries: Tensor) -> None:
        self._passes, self._held = deque([queries]), queries.shape[1]


class Sequence:
    """Its rows are in its store. GpuSequence keeps them elsewhere, and takes the same steps."""

    def __init__(self, settings: Settings, layers: int) -> None:
        self.store = Store(settings.policy.text, layers=layers)
        self.padding: list[int] = []  # positions in the batch, rising
        self.prefill = False  # what the running pass is
        # The store has a query window of its own, so only a scorer in Python needs these.
        self._window_size = SCORER_QUERIES if settings.scorer else 0
        self.windows: dict[int, QueryWindow] = {}

    def tokens_before(self, position: int) -> int:
        return position - bisect.bisect_left(self.padding, position)

    def join(self, settings: Settings, prefill: bool) -> None:
        self.prefill = prefill
        self.store._tally = settings.tally
        self.store._threads = torch.get_num_threads()

    def attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        options: dict[str, Any],
        shared: bool,
        rotary: Rotary | None,
    ) -> Tensor:
        """`shared` if an earlier layer of the model has already brought these rows."""
        if not shared:
            self._append(layer, keys, values, options["sliding_window"])
        result = self._attend(layer, queries, keys, values, options, rotary)
        if self._window_size and not shared:
            self.windows.setdefault(layer, QueryWindow(self._window_size)).add(queries[0], options)
        return result

    def replay(
        self, layer: int, queries: Tensor, options: dict[str, Any], first: int, count: int
    ) -> None:
        sinks = None if options["sinks"] is None else options["sinks"].cpu()
        named = {"scale": options["scale"], "softcap": options["softcap"], "sinks": sinks}
        self.store.replay(layer, queries.float().cpu(), first, count, **named)

    def is_over_budget(self) -> bool:
        return self.store.eviction_due(0)

    def evict_if_due(self, layer: int, index: int, settings: Settings) -> None:
        """`layer` is the store's number, and `index` the model's."""
        if not self.store.eviction_due(layer):
            return
        if not settings.scorer:
            self.store.evict(layer)
            return
        if not (window := self.windows[layer]):  # all were cropped; the next pass brings more
            return
        settings.take_counts()  # the scorer may use kvskim itself
        rows, queries = self.store.rows(layer), window.latest(SCORER_QUERIES).float().cpu()
        keys, values, positions = map(torch.from_numpy, (rows.keys, rows.values, rows.positions))
        scale = window.options["scale"]
        scores = settings.scorer(ScorerInput(index, keys, values, positions, queries, scale))
        if not isinstance(scores, Tensor):
            raise ArgumentError(f"the scorer returned a {type(scores).__name__}, not a tensor")
        self.store.evict(layer, scores.float().contiguous())

    def roll_back(self, position: int) -> None:
        tokens = self.tokens_before(position)
        excess = [layer.tokens - tokens for layer in self.describe()]
        self._truncate(tokens)
        for layer, window in self.windows.items():
            window.drop_last(excess[layer])
        del self.padding[position - tokens :]

    # ---- The rows ----

    def describe(self) -> list[StoreInfo]:
        return self.store._describe_all()

    def rows(self, layer: int) -> Rows:
        return self.store.rows(layer)

    def _append(self, layer: int, keys: Tensor, values: Tensor, sliding_window: int | None) -> None:
        if not keys.is_cpu:
            raise ArgumentError(f"the keys are on {keys.device}; they must be on the CPU")
        view = View.from_buffer_copy(_view_for(layout_of(keys), layout_of(values)))
        view.keys, view.values = keys.data_ptr(), values.data_ptr()
        self.store._call(library().kvs_store_append, layer, view, None, view.block_tokens)

    def _attend(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        options: dict[str, Any],
        rotary: Rotary | None,
    ) -> Tensor:
        """Queries and sinks are float32, and every last axis is contiguous. The counts stay in the
        thread's context."""
        layout, sinks = layout_of(queries), options["sinks"]
        _, heads, tokens, head_dim = layout[1]
        if head_dim != keys.shape[3] or (sinks is not None and sinks.numel() != heads):
            raise ArgumentError("the model's queries do not fit its keys or its sinks")
        blank = _batch_for(layout, options["scale"], options["softcap"], options["sliding_window"])
        batch = Batch.from_buffer_copy(blank)
        batch.queries = queries.data_ptr()
        batch.sinks = None if sinks is None else sinks.data_ptr()
        batch.prefill = PREFILL if self.prefill else None
        if rotary:
            set_rotation(batch, rotary.rotation())
        result = queries.new_empty((1, tokens, heads, values.shape[3]))
        self.store._call(library().kvs_store_attend, layer, batch, result.data_ptr(), None)
        return result

    def _truncate(self, tokens: int) -> None:
        self.store.truncate(tokens)
