from . import _gpu
from ._arrays import Array, BorrowedRows, Queries, SameArray, like
from ._context import context
from ._counters import Tally
from ._cuda_layer import attend_causal
from ._eager import eager
from ._native import library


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
