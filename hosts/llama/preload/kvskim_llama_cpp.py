"""Turns flash attention on in llama-cpp-python, and keeps saved state as it would be without.

That package turns it off by default. It also calls libllama past any preloaded library, so the
calls that ours stand before are sent to them.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

ON_DEVICE = 2  # a sequence's flag: its rows stay in the context
UNKNOWN_SIZE = ctypes.c_size_t(-1).value  # from the bindings' older calls

HAS_FOLDER = "KVSKIM_DISK_FOLDER" in os.environ

preload = ctypes.CDLL(
    f"{Path(__file__).parents[1]}/libkvskim-{'disk' if HAS_FOLDER else 'attach'}.so"
)
lay_out = preload.kvskim_lay_out_values
lay_out.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool


def lay_out_file(file: int, transposed: bool) -> None:
    if size := os.fstat(file).st_size:
        with mmap.mmap(file, size) as mapped:
            lay_out(ctypes.byref(ctypes.c_char.from_buffer(mapped)), size, transposed)


def plain(given: Any) -> Any:
    return getattr(given, "value", given)


def get_data(call: Any, state: Any, *rest: Any) -> Any:
    size = call(state, *rest)
    lay_out(state, size, True)
    return size


def set_data(call: Any, state: Any, size: Any, *rest: Any) -> Any:
    if plain(size) == UNKNOWN_SIZE:
        if not isinstance(state, ctypes.Array):
            return None
        size = ctypes.sizeof(state)
    copy = (ctypes.c_uint8 * plain(size))()
    ctypes.memmove(copy, state, len(copy))
    lay_out(copy, len(copy), False)
    return call(copy, size, *rest)


def save_file(call: Any, path: Any, *rest: Any) -> Any:
    if saved := call(path, *rest):
        with open(plain(path), "r+b") as file:
            lay_out_file(file.fileno(), True)
    return saved


def load_file(call: Any, path: Any, *rest: Any) -> Any:
    if not os.path.isfile(plain(path)) or not os.access(plain(path), os.R_OK):
        return None
    in_memory = ctypes.CDLL(None).memfd_create(b"state", 0)  # conda's Python has none in os
    with open(in_memory, "wb") as copy, open(plain(path), "rb") as file:
        copy.write(file.read())
        copy.flush()
        lay_out_file(in_memory, False)
        return call(f"/proc/self/fd/{in_memory}".encode(), *rest)


def eval_with_last_logits(evaluate: Any, model: Any, tokens: Sequence[int]) -> None:
    """Llama.eval asks for logits in every chunk, and each would make the cache folder load."""
    early = 0 if model._logits_all else max(len(tokens) - 1, 0) // model.n_batch * model.n_batch
    batch = model._batch

    def set_without_logits(**chunk: Any) -> None:
        type(batch).set_batch(batch, **chunk)
        batch.batch.logits[batch.batch.n_tokens - 1] = False

    if early:
        batch.set_batch = set_without_logits
        try:
            evaluate(model, tokens[:early])
        finally:
            del batch.set_batch
    evaluate(model, tokens[early:])


class Adapter:
    def __init__(self, bindings: Any) -> None:
        for name, call in list(vars(bindings).items()):
            if hasattr(call, "argtypes") and name.startswith("llama_") and hasattr(preload, name):
                ours = getattr(preload, name)
                ours.argtypes, ours.restype = call.argtypes, call.restype
                setattr(bindings, name, ours)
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
        if HAS_FOLDER and not self.turned_on:  # by now the whole package has been imported
            llama = sys.modules["llama_cpp"].Llama
            llama.eval = partialmethod(partial(eval_with_last_logits, llama.eval))
        context = self.make_context(model, parameters)
        self.turned_on[context] = was_off
        return context

    def move_state(
        self, convert: Callable[..., Any], call: Any, name: str, context: Any, *rest: Any
    ) -> Any:
        on_device = name.endswith("_ext") and plain(rest[-1]) & ON_DEVICE
        converts = self.turned_on.get(plain(context)) and not on_device
        # Or else as it is given: llama.cpp keeps flash attention off for some models, and should
        # give its own account of a failure.
        return (converts and convert(partial(call, context), *rest)) or call(context, *rest)
