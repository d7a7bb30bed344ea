from ctypes import c_int32, pointer
from typing import Any

import numpy as np

from . import _gpu
from ._arrays import FLOAT32, ROW_AXES, Array, BorrowedRows, SameArray, borrow, like, set_queries
from ._context import context
from ._counters import Tally
from ._cuda_layer import attend_causal
from ._eager import eager
from ._errors import ArgumentError
from ._native import Batch, View, library


class Queries:
    """One sequence's kvs_batch over the rows of a view, with room for its result."""

    def __init__(
        self, queries: Array, view: View, sinks: "Array | None", options: dict[str, Any]
    ) -> None:
        self._queries = borrow("queries", queries, ROW_AXES, FLOAT32)
        heads, tokens, head_dim = self._queries.shape
        if head_dim != view.key_width:
            raise ArgumentError(f"the queries are {head_dim} wide, and the keys {view.key_width}")
        if tokens > view.block_tokens:
            raise ArgumentError(f"there are more queries ({tokens}) than tokens")
        self._sinks = None if sinks is None else borrow("sinks", sinks, ("query heads",), FLOAT32)
        if self._sinks and self._sinks.shape[0] != heads:
            raise ArgumentError(f"there are {self._sinks.shape[0]} sinks for {heads} query heads")
        self.batch = Batch(
            lengths=pointer(c_int32(view.block_tokens)),
            query_counts=pointer(c_int32(tokens)),
            sinks=self._sinks.address if self._sinks else None,
            sequences=1,
        )
        set_queries(self.batch, self._queries, 0, options)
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
    options = {"scale": scale, "softcap": softcap, "sliding_window": sliding_window}
    if _gpu.holds(keys):
        # Queries that are no tensor are refused.
        return attend_causal(queries, keys, values, None, sinks=sinks, **options)  # type: ignore[return-value]
    rows = BorrowedRows(keys, values)
    call = Queries(queries, rows.view, sinks, options)
    own = context(threads)
    own.call(library().kvs_attend, None, None, rows.view, call.batch, call.result.ctypes.data, None)
    Tally().take(own)  # or the thread's next store would count this call
    return like(queries, call.result)
