"""Copies a layer's rows out of a store, since the store's own pages come and go."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._native import BF16, F16, F32, StoreInfo

_STORED_AS = {F32: np.float32, F16: np.float16, BF16: np.uint16}


@dataclass(frozen=True)
class Rows:
    """Each head's rows, oldest first. A shorter head ends in zeros, at position -1."""

    keys: NDArray[np.float32]  # [heads, rows, head_dim]
    values: NDArray[np.float32]
    positions: NDArray[np.int32]  # [heads, rows]


def _copy(
    address: int, strides: tuple[int, int], dtype: Any, lengths: list[int], head_dim: int, fill: int
) -> NDArray[Any]:
    head_stride, row_stride = strides
    copy = np.full((len(lengths), max(lengths), head_dim), fill, dtype)
    for head, length in enumerate(lengths):
        memory = (ctypes.c_char * (length * row_stride)).from_address(address + head * head_stride)
        rows = np.frombuffer(memoryview(memory), dtype).reshape(length, row_stride // copy.itemsize)
        copy[head, :length] = rows[:, :head_dim]
    return copy


def _as_float32(
    address: int, strides: tuple[int, int], kind: int, lengths: list[int], head_dim: int
) -> NDArray[np.float32]:
    stored = _copy(address, strides, _STORED_AS[kind], lengths, head_dim, 0)
    if kind == BF16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)


def copy_rows(info: StoreInfo) -> Rows:
    view = info.rows.contents
    lengths = info.lengths[: view.heads]
    key_strides = (view.key_head_stride, view.key_token_stride)
    value_strides = (view.value_head_stride, view.value_token_stride)
    return Rows(
        _as_float32(view.keys, key_strides, view.key_type, lengths, view.key_width),
        _as_float32(view.values, value_strides, view.value_type, lengths, view.value_width),
        _copy(info.positions, (4 * view.block_tokens, 4), np.int32, lengths, 1, -1)[..., 0],
    )
