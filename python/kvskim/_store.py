import ctypes
import threading
from typing import Any, NoReturn

from ._arrays import FLOAT32, Array, BorrowedRows, Queries, SameArray, borrow, like
from ._context import Handle, context, int32
from ._counters import Counters, Tally, memory_of
from ._eager import eager
from ._errors import ArgumentError, UnsupportedError
from ._native import PREFILL, Ranking, StoreInfo, library
from ._policy import named_or_default, parse
from ._rotation import Rotation, set_rotation
from ._rows import Rows, copy_rows


class Store:
    """One sequence's cache, in memory that the library owns. Threads may share it.

    For each layer in turn, `append` and then `attend`. Call `evict` for each layer when a prompt
    has ended, and later whenever `eviction_due` says so. Arrays are [heads, tokens, width].
    With no policy, it is that in KVSKIM_POLICY, or else dense.
    """

    @eager
    def __init__(
        self, policy: str | None = None, *, layers: int, threads: int | None = None
    ) -> None:
        text = named_or_default(None).text if policy is None else policy
        arguments = (parse(text), int32("layers", layers))
        made = ctypes.c_void_p()
        context(threads).call(library().kvs_store_create, *arguments, made)
        self._own(made, layers, threads)

    def _own(self, made: ctypes.c_void_p, layers: int, threads: int | None) -> None:
        self._handle = Handle(made, library().kvs_store_free)
        self._layers, self._threads = layers, threads
        self._lock = threading.RLock()
        self._tally = Tally()

    def _call(self, function: Any, *arguments: Any, counted: bool = False) -> None:
        own = context(self._threads)
        with self._lock:
            if not self._handle.free.alive:
                raise ArgumentError("the store is closed")
            own.call(function, self._handle, *arguments)
            if counted:
                self._tally.take(own)

    def _describe(self, layer: int) -> StoreInfo:
        """Its pointers last only while the lock is held."""
        info = StoreInfo()
        self._call(library().kvs_store_describe, int32("layer", layer), info)
        return info

    def _describe_all(self) -> list[StoreInfo]:
        return [self._describe(layer) for layer in range(self._layers)]

    def _describe_filled(self, layer: int) -> StoreInfo:
        info = self._describe(layer)
        if not info.rows:
            raise ArgumentError(f"layer {layer} has no rows; append them first")
        return info

    @eager
    def append(self, layer: int, keys: Array, values: Array) -> None:
        """Copies in new tokens' rows, which can be float32, float16 or bfloat16."""
        rows = BorrowedRows(keys, values)
        view, number = rows.view, int32("layer", layer)
        self._call(library().kvs_store_append, number, view, None, view.block_tokens)

    @eager
    def attend(
        self,
        layer: int,
        queries: SameArray,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sliding_window: int | None = None,
        sinks: "Array | None" = None,
        drafts: bool = False,
        rotation: Rotation | None = None,
    ) -> SameArray:
        """Attention for the tokens that were appended last. Queries and the result are float32.

        Several queries are a prompt, which reads every row, unless `drafts` lets the policy take
        them as steps. Only `expected` needs the rotation that queries and keys have had.
        """
        options = {"scale": scale, "softcap": softcap, "sliding_window": sliding_window}
        with self._lock:
            call = Queries(queries, self._describe_filled(layer).rows.contents, sinks, options)
            if queries.shape[1] > 1 and not drafts:
                call.batch.prefill = PREFILL
            set_rotation(call.batch, rotation)
            result = call.result.ctypes.data
            self._call(library().kvs_store_attend, layer, call.batch, result, None, counted=True)
        return like(queries, call.result)

    @eager
    def replay(
        self,
        layer: int,
        queries: Array,
        first: int,
        count: int,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: "Array | None" = None,
    ) -> None:
        """Under `kvzip`, scores `count` tokens from `first` by the queries of the tokens that were
        appended last, which repeat them. Truncate those afterwards."""
        options = {"scale": scale, "softcap": softcap, "sliding_window": None}
        with self._lock:
            call = Queries(queries, self._describe_filled(layer).rows.contents, sinks, options)
            chunk = int32("first", first), int32("count", count)
            self._call(library().kvs_store_replay, layer, call.batch, *chunk)

    def eviction_due(self, layer: int) -> bool:
        return bool(self._describe(layer).eviction_due)

    @eager
    def evict(self, layer: int, scores: "Array | None" = None) -> None:
        """Cuts a layer to its budget, by the policy's scores or by float32 scores[heads, rows]."""
        with self._lock:
            ranking = Ranking()
            if scores is not None:
                info = self._describe_filled(layer)
                heads = info.rows.contents.heads
                shape = [heads, max(info.lengths[:heads])]
                given = borrow("scores", scores, ("heads", "rows"), FLOAT32)
                if list(given.shape) != shape:
                    raise ArgumentError(
                        f"scores has shape {list(given.shape)}; "
                        f"it must be [heads, rows], which is {shape}"
                    )
                packed = given.array.copy()
                ranking = Ranking(packed.ctypes.data, shape[1])
            self._call(library().kvs_store_evict, int32("layer", layer), ranking, counted=True)

    def truncate(self, tokens: int) -> None:
        """Forgets all but the first tokens. Evicted rows come back only from an archive."""
        self._call(library().kvs_store_truncate, int32("tokens", tokens))

    @eager
    def rows(self, layer: int) -> Rows:
        """A copy of the rows that the layer keeps exact."""
        with self._lock:
            return copy_rows(self._describe_filled(layer))

    @eager
    def counters(self) -> Counters:
        return self._tally.report(memory_of(self._describe_all()))

    def copy(self) -> "Store":
        """A store with the same rows, which shares nothing with this one and counts from zero."""
        made = ctypes.c_void_p()
        self._call(library().kvs_store_copy, made)
        copy = Store.__new__(Store)
        copy._own(made, self._layers, self._threads)
        return copy

    def _export(self, layer: int, address: int | None = None, room: int = 0) -> int:
        """Returns the size. With no address that is all."""
        size = ctypes.c_size_t(room)
        self._call(library().kvs_store_export, layer, address, size)
        return size.value

    def _export_sizes(self) -> list[int]:
        return [self._export(layer) for layer in range(self._layers)]

    def _import(self, policy: str, address: int, size: int) -> None:
        """Takes all the layers' exports in place of its rows."""
        arguments = (parse(policy), self._layers, address, size)
        free = library().kvs_store_free
        self._handle = context(self._threads).create(
            library().kvs_store_import, *arguments, free=free
        )

    def close(self) -> None:
        """Frees the rows now. Otherwise that happens when the last reference goes."""
        with self._lock:
            self._handle.free()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> "Store":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, object]) -> "Store":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a store cannot be pickled; copy.deepcopy copies it")
