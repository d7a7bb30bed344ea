"""The C headers for ctypes, which releases the GIL during every call."""

import ctypes
import functools
import os
import sys
from ctypes import (
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent
# Has bin and lib. pip puts them in the package, and CMake puts the package in lib/kvskim/commands.
PREFIX = _PACKAGE.parents[3] if _PACKAGE.match("lib/kvskim/commands/kvskim") else _PACKAGE

F32, F16, BF16 = range(3)
FALLBACK_SLOTS = 16
_SET = ctypes.c_uint8(1)
PREFILL = ctypes.addressof(_SET)  # Batch.prefill for one sequence


class Sized(ctypes.Structure):
    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **named)


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in ((c_size_t, "size"), *groups) for name in names.split()]


class ContextOptions(Sized):
    _fields_ = _fields((c_void_p, "user parallel_for allocate release"), (c_int32, "check_index"))


class Counters(Sized):
    _fields_ = _fields(
        (c_uint64, "bytes_read bytes_dense bytes_summarized decode_steps sparse_steps"),
        (c_uint64, "prompt_queries"),
        (c_uint64 * FALLBACK_SLOTS, "fallbacks"),
        (c_uint64, "evictions rows_recalled"),
        (c_double, "certified_bound"),
        (c_uint64, "logits_rounded logits_skipped"),
    )


class PolicyInfo(Sized):
    _fields_ = _fields(
        (c_char_p, "archive"),
        (c_int32, "lossy evicts window_queries sums_attention recalls"),
        (c_int64, "whole_tokens"),
        (c_int32, "packs rounds_prefill fits_queries replays may_pack packs_evicted exact_window"),
    )


class View(Sized):
    _fields_ = _fields(
        (c_void_p, "keys values"),
        (c_size_t, "key_block_stride key_token_stride key_head_stride"),
        (c_size_t, "value_block_stride value_token_stride value_head_stride"),
        (c_int32, "key_type value_type key_width value_width blocks block_tokens heads"),
        (c_void_p, "slot_map pack"),
        (c_int32, "pack_layer"),
    )


class Rotation(Sized):
    _fields_ = _fields(
        (POINTER(c_float), "frequencies"), (c_int32, "first_channel pairs interleaved")
    )


class Batch(Sized):
    _fields_ = _fields(
        (c_void_p, "queries"),
        (c_size_t, "query_stride query_head_stride"),
        (POINTER(c_int32), "lengths query_counts block_table"),
        (c_void_p, "mask"),
        (c_size_t, "mask_stride"),
        (c_void_p, "alibi_slopes sinks rows_read"),
        (c_int32, "sequences table_width query_heads mask_type bidirectional"),
        (c_float, "scale softcap"),
        (c_int32, "sliding_window"),
        (c_void_p, "prefill"),
        (POINTER(Rotation), "rotation"),
    )


class Ranking(Sized):
    _fields_ = _fields(
        (c_void_p, "scores"), (c_size_t, "head_scores"), (c_void_p, "window lse moments")
    )


class StoreInfo(Sized):
    _fields_ = _fields(
        (POINTER(View), "rows"),
        (POINTER(c_int32), "lengths"),
        (c_void_p, "positions"),
        (c_uint64, "bytes_rows bytes_resident bytes_archived"),
        (c_int32, "tokens evicted_at eviction_due earliest_rollback closed"),
        (POINTER(c_uint64), "kept recalled"),
        (c_uint64, "bytes_packed"),
        (c_int32, "calibrating"),
    )


class CudaBatch(Sized):
    _fields_ = _fields(
        (c_void_p, "queries"),
        (c_size_t, "query_stride query_head_stride"),
        (c_void_p, "lengths block_table sinks rows_read kept kept_lengths evicted_at"),
        (c_int32, "kept_width sequences table_width query_heads sliding_window"),
        (c_float, "scale softcap"),
        (c_int64, "scratch_tokens"),
    )


class CudaBuffers(Sized):
    _fields_ = _fields(
        (c_void_p, "stream index scratch"),
        (c_size_t, "index_bytes scratch_bytes"),
        (c_void_p, "counters"),
    )


_STATUS, _HANDLE, _MADE = c_int32, c_void_p, POINTER(c_void_p)
_VIEW, _BATCH = POINTER(View), POINTER(Batch)
_LAYER = (_HANDLE, _HANDLE, c_int32)
_ON_GPU, _BUFFERS = (_HANDLE, _HANDLE, _VIEW), POINTER(CudaBuffers)
# The result, then the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kvs_version": (c_char_p,),
    "kvs_context_create": (_STATUS, POINTER(ContextOptions), _MADE),
    "kvs_context_free": (None, _HANDLE),
    "kvs_context_error": (c_char_p, _HANDLE),
    "kvs_context_set_threads": (_STATUS, _HANDLE, c_int32),
    "kvs_context_take_counters": (_STATUS, _HANDLE, POINTER(Counters)),
    "kvs_fallback_name": (c_char_p, c_int32),
    "kvs_policy_parse": (_STATUS, _HANDLE, c_char_p, _MADE),
    "kvs_policy_free": (None, _HANDLE),
    "kvs_policy_text": (c_char_p, _HANDLE),
    "kvs_policy_describe": (_STATUS, _HANDLE, _HANDLE, POINTER(PolicyInfo)),
    "kvs_index_create": (_STATUS, _HANDLE, c_int32, c_int32, _MADE),
    "kvs_index_free": (None, _HANDLE),
    "kvs_index_write": (_STATUS, _HANDLE, _HANDLE, _VIEW, _VIEW, c_void_p, c_size_t),
    "kvs_index_invalidate": (_STATUS, _HANDLE, _HANDLE, c_int64, c_size_t),
    "kvs_index_bytes": (c_size_t, _HANDLE),
    "kvs_attend": (_STATUS, _HANDLE, _HANDLE, _HANDLE, _VIEW, _BATCH, c_void_p, c_void_p),
    "kvs_store_create": (_STATUS, _HANDLE, _HANDLE, c_int32, _MADE),
    "kvs_store_copy": (_STATUS, _HANDLE, _HANDLE, _MADE),
    "kvs_store_export": (_STATUS, *_LAYER, c_void_p, POINTER(c_size_t)),
    "kvs_store_import": (_STATUS, *_LAYER, c_void_p, c_size_t, _MADE),
    "kvs_store_free": (None, _HANDLE),
    "kvs_store_append": (_STATUS, *_LAYER, _VIEW, c_void_p, c_size_t),
    "kvs_store_attend": (_STATUS, *_LAYER, _BATCH, c_void_p, c_void_p),
    "kvs_store_replay": (_STATUS, *_LAYER, _BATCH, c_int32, c_int32),
    "kvs_store_evict": (_STATUS, *_LAYER, POINTER(Ranking)),
    "kvs_store_truncate": (_STATUS, _HANDLE, _HANDLE, c_int32),
    "kvs_store_describe": (_STATUS, *_LAYER, POINTER(StoreInfo)),
    "kvs_cuda_size_buffers": (_STATUS, *_ON_GPU, POINTER(CudaBatch), _BUFFERS),
    "kvs_cuda_update": (_STATUS, *_ON_GPU, c_void_p, c_size_t, _BUFFERS),
    "kvs_cuda_append": (_STATUS, *_ON_GPU, c_void_p, c_size_t, _BUFFERS),
    "kvs_cuda_export_tiers": (_STATUS, *_LAYER, c_void_p, POINTER(c_size_t)),
    "kvs_cuda_attend": (_STATUS, *_ON_GPU, POINTER(CudaBatch), _BUFFERS, c_void_p, c_void_p),
}


def load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


@functools.cache
def library() -> ctypes.CDLL:
    """Loaded at first use, so that it joins the OpenMP runtime that PyTorch has brought by then."""
    return load(PREFIX / "lib" / "libkvskim.so")


def _load_before_fork() -> None:
    """Only once loaded can the library end PyTorch's OpenMP threads, which a child would await."""
    if "torch" in sys.modules:
        library()


os.register_at_fork(before=_load_before_fork)
