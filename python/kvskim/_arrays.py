"""Checks NumPy arrays and torch tensors, and describes them to the library where they lie."""

import functools
import sys
from collections.abc import Collection, Sequence
from ctypes import c_int32, pointer
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._context import int32
from ._errors import ArgumentError
from ._native import BF16, F16, F32, Batch, CudaBatch, View

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"
Layout: TypeAlias = "tuple[torch.dtype, Sequence[int], Sequence[int]]"  # with shape and strides
SameArray = TypeVar("SameArray", NDArray[Any], "torch.Tensor")

ROW_TYPES = {"float32": F32, "float16": F16, "bfloat16": BF16}
FLOAT32 = ("float32",)
ROW_AXES = ("heads", "tokens", "width")
_NUMPY_NAMES = {np.dtype(np.float32): "float32", np.dtype(np.float16): "float16"}


class Strided(NamedTuple):
    """Where an array lies. It keeps `array` alive."""

    array: Any
    address: int
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes


@functools.cache
def _dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: "torch.Tensor") -> Layout:
    return tensor.dtype, tensor.shape, tensor.stride()


def placed(layout: Layout, tensor: "torch.Tensor | None" = None) -> Strided:
    """With no tensor, at address 0."""
    dtype, shape, strides = layout
    address, size = 0 if tensor is None else tensor.data_ptr(), dtype.itemsize
    return Strided(tensor, address, _dtype_name(dtype), shape, [size * own for own in strides])


def strided(tensor: "torch.Tensor") -> Strided:
    """Unlike `borrow`, it checks nothing, and another thread could resize the memory."""
    return placed(layout_of(tensor), tensor)


def check_storage(name: str, tensor: "torch.Tensor") -> None:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise ArgumentError(f"{name} is a sparse, nested or negated tensor; it must be a plain one")
    # Sharded training empties the storage of tensors that keep their shape.
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise ArgumentError(f"{name} reaches past the end of its storage")


def _share_tensor(name: str, tensor: "torch.Tensor") -> NDArray[Any]:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ArgumentError(f"{name} is on {tensor.device}; it must be on the CPU")
    check_storage(name, tensor)
    plain = tensor.detach()
    return (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).numpy()


def borrow(name: str, given: Array, axes: tuple[str, ...], types: Collection[str]) -> Strided:
    """While the result lives, the memory can be neither freed nor resized."""
    torch = sys.modules.get("torch")
    if isinstance(given, np.ndarray):
        dtype = _NUMPY_NAMES.get(given.dtype) or str(given.dtype)
    elif torch and isinstance(given, torch.Tensor):
        dtype = _dtype_name(given.dtype)
    else:
        raise ArgumentError(f"{name} is a {type(given).__name__}; give a NumPy array or a tensor")
    if dtype not in types:
        raise ArgumentError(f"{name} has dtype {dtype}; it must be {' or '.join(types)}")
    # A view of our own, whose shape no other thread can change.
    array = given.view(np.ndarray) if isinstance(given, np.ndarray) else _share_tensor(name, given)
    if array.ndim != len(axes) or not array.size:
        raise ArgumentError(
            f"{name} has shape {list(array.shape)}; it must be [{', '.join(axes)}] and not empty"
        )
    contiguous = array.strides[-1] == array.itemsize or array.shape[-1] == 1
    if min(array.strides) < 0 or not contiguous or not array.flags.aligned:
        raise ArgumentError(
            f"{name} has strides of {list(array.strides)} bytes; it must be aligned, "
            "with no negative stride, and contiguous along its last axis"
        )
    int32(f"an axis of {name}", max(array.shape))
    return Strided(array, array.ctypes.data, dtype, array.shape, array.strides)


def view_of(keys: Strided, values: Strided) -> View:
    """Both are [blocks, heads, tokens, head_dim], or one block without the first axis."""
    view = View(keys.address, values.address)
    view.key_type, view.value_type = ROW_TYPES[keys.dtype], ROW_TYPES[values.dtype]
    view.blocks, view.heads, view.block_tokens, view.key_width = (1, *keys.shape)[-4:]
    view.value_width = values.shape[-1]
    view.key_head_stride, view.key_token_stride = keys.strides[-3:-1]
    view.value_head_stride, view.value_token_stride = values.strides[-3:-1]
    if len(keys.shape) == 4:
        view.key_block_stride, view.value_block_stride = keys.strides[0], values.strides[0]
    return view


def set_queries(
    batch: Batch | CudaBatch, queries: Strided, head_axis: int, options: dict[str, Any]
) -> None:
    """Heads and tokens come before the last axis, in either order. Sinks are left to the caller."""
    shape, strides = queries.shape[-3:], queries.strides[-3:]
    batch.queries, batch.query_heads = queries.address, shape[head_axis]
    batch.query_head_stride, batch.query_stride = strides[head_axis], strides[1 - head_axis]
    batch.scale = shape[2] ** -0.5 if options["scale"] is None else options["scale"]
    batch.softcap = options["softcap"] or 0
    batch.sliding_window = int32("sliding_window", options["sliding_window"] or 0)


class BorrowedRows:
    def __init__(self, keys: Array, values: Array) -> None:
        self._keys = borrow("keys", keys, ROW_AXES, ROW_TYPES)
        self._values = borrow("values", values, ROW_AXES, ROW_TYPES)
        if self._keys.shape[:2] != self._values.shape[:2]:
            raise ArgumentError(
                f"keys has shape {list(self._keys.shape)} and values {list(self._values.shape)}; "
                "their heads and tokens must agree"
            )
        self.view = view_of(self._keys, self._values)


def like(given: SameArray, result: NDArray[np.float32]) -> SameArray:
    same: SameArray = (
        result if isinstance(given, np.ndarray) else sys.modules["torch"].from_numpy(result)
    )
    return same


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
