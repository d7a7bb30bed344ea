from ctypes import c_int32, pointer

import numpy as np

from . import _gpu
from ._arrays import FLOAT32, ROW_AXES, Array, BorrowedRows, SameArray, borrow, like
from ._context import context, int32
from ._counters import Tally
from ._cuda_layer import attend_causal
from ._eager import eager
from ._errors import ArgumentError
from ._native import Batch, View, library


class Queries:
    """One sequence's kvs_batch over the rows of a view, with room for its result."""

    def __init__(
        self,
        queries: Array,
        view: View,
        scale: float | None,
        softcap: float | None,
        sliding_window: int | None,
        sinks: "Array | None",
    ) -> None:
        self._queries = borrow("queries", queries, ROW_AXES, FLOAT32)
        heads, tokens, width = self._queries.array.shape
        if width != view.key_width:
            raise ArgumentError(f"the queries are {width} wide, and the keys {view.key_width}")
        if tokens > view.block_tokens:
            raise ArgumentError(f"there are more queries ({tokens}) than tokens")
        self._sinks = None if sinks is None else borrow("sinks", sinks, ("query heads",), FLOAT32)
        if self._sinks and self._sinks.array.size != heads:
            raise ArgumentError(f"there are {self._sinks.array.size} sinks for {heads} query heads")
        self.batch = Batch(
            queries=self._queries.address,
            query_stride=self._queries.array.strides[1],
            query_head_stride=self._queries.array.strides[0],
            lengths=pointer(c_int32(view.block_tokens)),
            query_counts=pointer(c_int32(tokens)),
            sinks=self._sinks.address if self._sinks else None,
            sequences=1,
            query_heads=heads,
            scale=width**-0.5 if scale is None else scale,
            softcap=softcap or 0,
            sliding_window=int32("sliding_window", sliding_window or 0),
        )
        self.result = np.empty((tokens, heads, view.value_width), np.float32).swapaxes(0, 1)


@eager
def attend(
    queries: SameArray,
    keys: Array,
    values: Array,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    sinks: "Array | None" = None,
    threads: int | None = None,
) -> SameArray:
    """Exact causal attention over rows where they lie. The queries are those of the last tokens.

    Arrays are [heads, tokens, width]. Queries and the result are float32, or on a GPU of the keys'
    dtype.
    """
    if _gpu.holds(keys):
        options = {"scale": scale, "softcap": softcap, "sliding_window": sliding_window}
        # Queries that are no tensor are refused.
        return attend_causal(queries, keys, values, None, sinks=sinks, **options)  # type: ignore[return-value]
    rows = BorrowedRows(keys, values)
    call = Queries(queries, rows.view, scale, softcap, sliding_window, sinks)
    own = context(threads)
    own.call(library().kvs_attend, None, None, rows.view, call.batch, call.result.ctypes.data, None)
    Tally().take(own)  # or the thread's next store would count this call
    return like(queries, call.result)
