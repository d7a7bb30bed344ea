"""Each thread's execution contexts, and the exceptions for their errors."""

import ctypes
import operator
import threading
import weakref
from typing import Any

from ._errors import ArgumentError, UnsupportedError
from ._native import ContextOptions, library

_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ArgumentError,
    2: UnsupportedError,
    3: MemoryError,
    5: OSError,
}


def int32(name: str, value: int) -> int:
    """ctypes would silently wrap a larger number."""
    number = operator.index(value)
    if not -(2**31) <= number < 2**31:
        raise ArgumentError(f"{name} is {number}, which is out of range")
    return number


class Handle:
    """An object of the library. Calling `free` frees it, and so does dropping the handle."""

    def __init__(self, pointer: ctypes.c_void_p, free: Any) -> None:
        self._as_parameter_ = pointer
        self.free = weakref.finalize(self, free, pointer)
        self.free.atexit = False  # a daemon thread may still be inside a call


class Context:
    def __init__(self, threads: int | None, check_index: bool = False) -> None:
        made = ctypes.c_void_p()
        if library().kvs_context_create(ContextOptions(check_index=check_index), made):
            raise MemoryError("could not allocate a context")
        self._handle = Handle(made, library().kvs_context_free)
        if threads is not None:
            self.call(library().kvs_context_set_threads, int32("threads", threads))

    def create(self, function: Any, *arguments: Any, free: Any) -> Handle:
        made = ctypes.c_void_p()
        self.call(function, *arguments, made)
        return Handle(made, free)

    def call(self, function: Any, *arguments: Any) -> None:
        if status := function(self._handle, *arguments):
            message = library().kvs_context_error(self._handle).decode(errors="replace")
            raise _EXCEPTIONS.get(status, RuntimeError)(message)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.by_threads: dict[int | None, Context] = {}


_contexts = _Contexts()


def context(threads: int | None = None) -> Context:
    """All of a thread's stores share one context, and so its scratch memory."""
    known = _contexts.by_threads
    if threads not in known:
        known[threads] = Context(threads)
    return known[threads]
