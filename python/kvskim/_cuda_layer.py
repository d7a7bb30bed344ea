"""Decode steps over CUDA tensors."""

from __future__ import annotations

from ctypes import c_size_t
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from . import _gpu
from ._arrays import Strided, check_storage, set_queries, strided, view_of
from ._context import context, int32
from ._counters import Counters, Tally
from ._eager import eager
from ._errors import ArgumentError, UnsupportedError
from ._native import CudaBatch, CudaBuffers, View, library
from ._policy import describe, parse
from ._store import Store

if TYPE_CHECKING:
    from torch import Tensor

Kept: TypeAlias = "tuple[Tensor, Tensor, Tensor]"

_TYPES = ("torch.float16", "torch.bfloat16")
_QUERIES_AT_ONCE = 64


def _check(name: str, tensor: Tensor, shape: dict[str, int | None]) -> None:
    """None stands for any size."""
    if not _gpu.holds(tensor):
        raise ArgumentError(f"{name} must be a CUDA tensor")
    check_storage(name, tensor)
    if tensor.dim() != len(shape) or any(
        wanted not in (None, size)
        for size, wanted in zip(tensor.shape, shape.values(), strict=True)
    ):
        axes = ", ".join(axis if size is None else str(size) for axis, size in shape.items())
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; it must be [{axes}]")
    int32(f"an axis of {name}", max(tensor.shape))


def _strided(name: str, tensor: Tensor) -> Strided:
    """An axis of one entry may have any stride."""
    if tensor.stride(-1) != 1:
        raise ArgumentError(f"{name} must be contiguous along its last axis")
    own = strided(tensor)
    axes = zip(own.shape, own.strides, strict=True)
    return own._replace(strides=[stride if size > 1 else 0 for size, stride in axes])


def _address(name: str, tensor: Tensor | None, dtype: str, **shape: int | None) -> int | None:
    if tensor is None:
        return None
    _check(name, tensor, shape)
    if str(tensor.dtype) != f"torch.{dtype}" or not tensor.is_contiguous():
        raise ArgumentError(f"{name} must be contiguous and {dtype}")
    return tensor.data_ptr()


def _view(keys: Tensor, values: Tensor) -> View:
    _check("keys", keys, dict.fromkeys(("blocks", "heads", "tokens", "width")))
    blocks, heads, tokens, _ = keys.shape
    _check("values", values, {"blocks": blocks, "heads": heads, "tokens": tokens, "width": None})
    if str(keys.dtype) not in _TYPES or values.dtype != keys.dtype:
        raise UnsupportedError(
            f"the keys are {keys.dtype} and the values {values.dtype}; "
            "on a GPU both are float16 or both bfloat16"
        )
    return view_of(_strided("keys", keys), _strided("values", values))


def is_front_of(values: Tensor, keys: Tensor) -> bool:
    """As in an MLA cache."""
    return values.data_ptr() == keys.data_ptr() and values.stride() == keys.stride()


class CudaLayer:
    """One layer's cache on a GPU, where it lies, with a policy's index of it.

    Keys and values are [blocks, heads, tokens, width]. For MLA, values are a slice of the keys.
    `update`, `append` and `attend` only launch kernels on PyTorch's current stream, so a CUDA graph
    can capture them.
    """

    def __init__(self, policy: str, keys: Tensor, values: Tensor) -> None:
        import torch

        self._policy, self._recalls = parse(policy), describe(policy).recalls
        view = _view(keys, values)
        self._keys, self._values = keys.detach(), values.detach()
        self._index = keys.new_zeros(self._sizes(view, None).index_bytes, dtype=torch.uint8)
        self._scratch = self._index.new_empty(0)  # a call that needs more makes its own
        own_values = 0 if is_front_of(values, keys) else values.nbytes
        self._resident = keys.nbytes + own_values + self._index.nbytes
        self._tally = Tally()
        self._counters: Tensor | None = self._tally.on_device(keys.device)

    def _sizes(self, view: View, batch: CudaBatch | None) -> CudaBuffers:
        sizes = CudaBuffers()
        with _gpu.current_stream(self._keys.device):
            context().call(library().kvs_cuda_size_buffers, self._policy, view, batch, sizes)
        return sizes

    def _buffers(self, stream: int) -> CudaBuffers:
        return CudaBuffers(
            stream=stream,
            index=self._index.data_ptr(),
            index_bytes=self._index.numel(),
            counters=None if self._counters is None else self._counters.data_ptr(),
        )

    @eager
    def update(self, slots: Tensor) -> None:
        """Reports rows that were written, those that were there at the start included.

        An int64 slot is block * tokens + token, and a negative one is padding.
        """
        self._report(library().kvs_cuda_update, slots)

    @eager
    def append(self, slots: Tensor) -> None:
        """`update` for sequences' next tokens, which does nothing until they fill a page."""
        self._report(library().kvs_cuda_append, slots)

    @eager
    def load_tiers(self, store: Store, layer: int) -> None:
        """Under vestige, takes the index from a store that has the same rows.

        Call it whenever the store has evicted, been truncated or finished calibrating.
        """
        import torch

        if not self._recalls:
            raise ArgumentError("only a layer under vestige has tiers")
        image = torch.empty(self._index.numel(), dtype=torch.uint8, device="cpu")
        size = c_size_t(len(image))
        store._call(library().kvs_cuda_export_tiers, int32("layer", layer), image.data_ptr(), size)
        with torch.inference_mode():
            self._index[: size.value] = image[: size.value]

    def _report(self, function: Any, slots: Tensor) -> None:
        address = _address("slots", slots, "int64", count=None)
        view = _view(self._keys, self._values)
        with _gpu.current_stream(self._keys.device) as stream:
            arguments = (view, address, slots.numel(), self._buffers(stream))
            context().call(function, self._policy, *arguments)

    def _batch(
        self, queries: Tensor, block_table: Tensor | None, kept: Kept | None, **options: Any
    ) -> CudaBatch:
        _, heads, _, head_dim = self._keys.shape
        _check("queries", queries, {"sequences": None, "heads": None, "width": head_dim})
        if queries.dtype != self._keys.dtype:
            raise ArgumentError(f"the queries are {queries.dtype}, and the keys {self._keys.dtype}")
        count = len(queries)
        batch = CudaBatch(sequences=count)
        set_queries(batch, _strided("queries", queries), 1, options)
        if block_table is not None:
            batch.block_table = _address("block_table", block_table, "int32", n=count, blocks=None)
            batch.table_width = block_table.shape[1]
        if kept is not None:
            batch.kept = _address("kept[0]", kept[0], "int32", n=count, heads=heads, rows=None)
            batch.kept_lengths = _address("kept[1]", kept[1], "int32", n=count, heads=heads)
            batch.evicted_at = _address("kept[2]", kept[2], "int32", n=count)
            batch.kept_width = kept[0].shape[2]
        return batch

    def _scratch_bytes(self, queries: Tensor, block_table: Tensor) -> int:
        batch = self._batch(queries, block_table, None, scale=1, softcap=0, sliding_window=0)
        return int(self._sizes(_view(self._keys, self._values), batch).scratch_bytes)

    @eager
    def attend(
        self,
        queries: Tensor,
        lengths: Tensor,
        *,
        block_table: Tensor | None = None,
        kept: Kept | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sliding_window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One step for each sequence. Queries and the result are [sequences, heads, width].

        `kept` is what an eviction left: positions[sequences, KV heads, rows], how many of them
        each head has, and each sequence's length at the time. Counts and tables are int32.
        """
        options = {"scale": scale, "softcap": softcap, "sliding_window": sliding_window}
        view = _view(self._keys, self._values)
        batch = self._batch(queries, block_table, kept, **options)
        batch.lengths = _address("lengths", lengths, "int32", n=batch.sequences)
        batch.sinks = _address("sinks", sinks, "float32", heads=batch.query_heads)
        out = self._values.new_empty(batch.sequences, batch.query_heads, view.value_width)
        with _gpu.current_stream(self._keys.device) as stream:
            buffers = self._buffers(stream)
            arguments = (self._policy, view, batch, buffers)
            context().call(library().kvs_cuda_size_buffers, *arguments)
            scratch = self._scratch
            if len(scratch) < buffers.scratch_bytes:
                scratch = scratch.new_empty(buffers.scratch_bytes)
            buffers.scratch = scratch.data_ptr()
            context().call(library().kvs_cuda_attend, *arguments, out.data_ptr(), None)
        return out

    def counters(self) -> Counters:
        """Waits for the current stream. bytes_resident is the rows and the index."""
        return self._tally.report((self._resident, 0))

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a CudaLayer cannot be copied; make another over the rows")


def attend_causal(
    queries: Any, keys: Any, values: Any, kept: Kept | None, **options: Any
) -> Tensor:
    """Exact attention for one sequence's last tokens, each as a decode step. All are [heads,
    tokens, head_dim]."""
    import torch

    for name, tensor in (("queries", queries), ("keys", keys), ("values", values)):
        _check(name, tensor, dict.fromkeys(("heads", "tokens", "width")))
    count, tokens = queries.shape[1], keys.shape[1]
    if count > tokens:
        raise ArgumentError(f"there are more queries ({count}) than tokens")
    layer = CudaLayer("dense", keys[None], values[None])
    lengths = torch.arange(tokens - count + 1, tokens + 1, dtype=torch.int32, device=keys.device)
    results = []
    for own, own_lengths in zip(
        queries.transpose(0, 1).split(_QUERIES_AT_ONCE),
        lengths.split(_QUERIES_AT_ONCE),
        strict=True,
    ):
        if kept is not None:
            options["kept"] = tuple(part.repeat_interleave(len(own), 0) for part in kept)
        table = lengths.new_zeros(len(own), 1)
        results.append(layer.attend(own, own_lengths, block_table=table, **options))
    return torch.cat(results).transpose(0, 1)
