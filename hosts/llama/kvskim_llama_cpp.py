"""Turns flash attention on in llama-cpp-python, and keeps saved state as it would be without.

That package turns it off by default, and calls libllama past any preloaded library.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ON_DEVICE = 2  # a sequence's flag: its rows stay in the context
UNKNOWN_SIZE = ctypes.c_size_t(-1).value  # from the bindings' older calls

_lay_out_values = ctypes.CDLL(
    f"{Path(__file__).parents[1]}/libkvskim-attach.so"
).kvskim_lay_out_values
_lay_out_values.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool


def lay_out(state: Any, size: int, name: str, transposed: bool) -> None:
    """`name` is that of the call that takes or gives such a state, and tells its header."""
    start = ctypes.cast(state, ctypes.c_void_p).value or 0

    def word(at: int) -> int:
        return ctypes.c_uint32.from_address(start + at).value if at + 4 <= size else size

    at = 12 + 4 * word(8) if "file" in name else 0  # a magic number, a version and tokens
    if "seq" not in name:
        at += 4 + word(at)  # the architecture's name
    elif "file" not in name:
        at += 8  # a magic number and the sequence
    if at < size:
        _lay_out_values(start + at, size - at, transposed)


def lay_out_file(file: int, name: str, transposed: bool) -> None:
    if size := os.fstat(file).st_size:
        with mmap.mmap(file, size) as mapped:
            lay_out(ctypes.addressof(ctypes.c_char.from_buffer(mapped)), size, name, transposed)


def number(given: Any) -> Any:
    return getattr(given, "value", given)


def get_data(call: Any, name: str, context: Any, state: Any, *rest: Any) -> Any:
    size = call(context, state, *rest)
    lay_out(state, size, name, True)
    return size


def set_data(call: Any, name: str, context: Any, state: Any, size: Any, *rest: Any) -> Any:
    if number(size) == UNKNOWN_SIZE:
        if not isinstance(state, ctypes.Array):
            return call(context, state, size, *rest)
        size = ctypes.sizeof(state)
    copy = (ctypes.c_uint8 * number(size))()
    ctypes.memmove(copy, state, len(copy))
    lay_out(copy, len(copy), name, False)
    return call(context, copy, size, *rest)


def save_file(call: Any, name: str, context: Any, path: Any, *rest: Any) -> Any:
    if saved := call(context, path, *rest):
        with open(number(path), "r+b") as file:
            lay_out_file(file.fileno(), name, True)
    return saved


def load_file(call: Any, name: str, context: Any, path: Any, *rest: Any) -> Any:
    if not os.access(number(path), os.R_OK):
        return call(context, path, *rest)  # for llama.cpp's own error
    in_memory = ctypes.CDLL(None).memfd_create(b"state", 0)  # conda's Python has none in os
    with open(in_memory, "wb") as copy, open(number(path), "rb") as file:
        copy.write(file.read())
        copy.flush()
        lay_out_file(copy.fileno(), name, False)
        return call(context, f"/proc/self/fd/{copy.fileno()}".encode(), *rest)


class Adapter:
    def __init__(self, bindings: Any) -> None:
        self.bindings, self.make_context = bindings, bindings.llama_init_from_model
        self.turned_on: dict[int, bool] = {}  # by context
        bindings.llama_init_from_model = self.init_from_model
        for convert in (get_data, set_data, save_file, load_file):
            for pattern in ("llama_state_{}", "llama_state_seq_{}", "llama_state_seq_{}_ext"):
                name = pattern.format(convert.__name__)
                if call := getattr(bindings, name, None):
                    setattr(bindings, name, partial(self.move_state, convert, call, name))
        # This loads the plug-in. Llama(verbose=False) would do so with stderr closed to a refusal.
        bindings.llama_backend_init()

    def init_from_model(self, model: Any, given: Any) -> Any:
        parameters = type(given).from_buffer_copy(given)
        was_off = given.flash_attn_type == self.bindings.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if was_off:
            parameters.flash_attn_type = self.bindings.LLAMA_FLASH_ATTN_TYPE_AUTO
        context = self.make_context(model, parameters)
        self.turned_on[context] = was_off
        return context

    def move_state(
        self, convert: Callable[..., Any], call: Any, name: str, context: Any, *rest: Any
    ) -> Any:
        on_device = name.endswith("_ext") and number(rest[-1]) & ON_DEVICE
        if self.turned_on.get(number(context)) and not on_device:
            return convert(call, name, context, *rest)
        return call(context, *rest)
