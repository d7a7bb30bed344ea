"""Checks NumPy arrays and torch tensors, and describes them to the library where they lie."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._context import int32
from ._errors import ArgumentError
from ._native import BF16, F16, F32, View

if TYPE_CHECKING:
    import torch

Array: TypeAlias = "NDArray[Any] | torch.Tensor"
SameArray = TypeVar("SameArray", NDArray[Any], "torch.Tensor")

ROW_TYPES = {"float32": F32, "float16": F16, "bfloat16": BF16}
FLOAT32 = {"float32": F32}
ROW_AXES = ("heads", "tokens", "width")
_NUMPY_NAMES = {np.dtype(np.float32): "float32", np.dtype(np.float16): "float16"}


class Borrowed(NamedTuple):
    """While this lives, the memory at `address` can be neither freed nor resized."""

    array: NDArray[Any]
    address: int
    type: int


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


def borrow(name: str, given: Array, axes: tuple[str, ...], types: dict[str, int]) -> Borrowed:
    torch = sys.modules.get("torch")
    if isinstance(given, np.ndarray):
        dtype = _NUMPY_NAMES.get(given.dtype) or str(given.dtype)
    elif torch and isinstance(given, torch.Tensor):
        dtype = str(given.dtype).removeprefix("torch.")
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
    return Borrowed(array, array.ctypes.data, types[dtype])


class BorrowedRows:
    def __init__(self, keys: Array, values: Array) -> None:
        self._keys = borrow("keys", keys, ROW_AXES, ROW_TYPES)
        self._values = borrow("values", values, ROW_AXES, ROW_TYPES)
        key_array, value_array = self._keys.array, self._values.array
        if key_array.shape[:2] != value_array.shape[:2]:
            raise ArgumentError(
                f"keys has shape {list(key_array.shape)} and values {list(value_array.shape)}; "
                "their heads and tokens must agree"
            )
        self.view = View(
            keys=self._keys.address,
            values=self._values.address,
            key_token_stride=key_array.strides[1],
            key_head_stride=key_array.strides[0],
            value_token_stride=value_array.strides[1],
            value_head_stride=value_array.strides[0],
            key_type=self._keys.type,
            value_type=self._values.type,
            key_width=key_array.shape[2],
            value_width=value_array.shape[2],
            blocks=1,
            block_tokens=key_array.shape[1],
            heads=key_array.shape[0],
        )


def like(given: SameArray, result: NDArray[np.float32]) -> SameArray:
    same: SameArray = (
        result if isinstance(given, np.ndarray) else sys.modules["torch"].from_numpy(result)
    )
    return same
