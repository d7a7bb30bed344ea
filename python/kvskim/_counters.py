import ctypes
import operator
from collections import Counter
from typing import TYPE_CHECKING, Any, TypedDict

from . import _native
from ._context import Context
from ._native import StoreInfo, library

if TYPE_CHECKING:
    import torch


class Counters(TypedDict):
    """The C library's counters, and the memory that the cache holds."""

    bytes_read: int
    bytes_dense: int
    bytes_summarized: int
    bytes_resident: int
    bytes_archived: int
    decode_steps: int
    sparse_steps: int
    prompt_queries: int
    logits_rounded: int
    logits_skipped: int
    evictions: int
    rows_recalled: int
    certified_bound: float
    fallbacks: dict[str, int]


Counted = dict[str, Any]  # Counters, or those of `kvskim exec`
_LEVELS = ("bytes_resident", "bytes_archived", "bytes_index", "certified_bound")
_Words = ctypes.c_uint64 * (ctypes.sizeof(_native.Counters) // 8)


def since(before: Counted, now: Counted) -> Counted:
    """What was counted in between. Memory is as it is now."""
    grown = dict(now)
    for name, value in now.items():
        if name == "fallbacks":
            grown[name] = dict(Counter(value) - Counter(before[name]))
        elif name not in _LEVELS:
            grown[name] = value - before[name]
    return grown


class Tally:
    """A running sum of kvs_counters, which several stores can share."""

    def __init__(self) -> None:
        self._sums = list(_Words())
        self._certified_bound = 0.0
        self._on_devices: dict[torch.device, torch.Tensor] = {}
        self._context: Context | None = None

    def own_context(self, threads: int, check_index: bool) -> Context:
        """The first call makes it. Only a report takes its counts."""
        if self._context is None:
            self._context = Context(threads, check_index)
        return self._context

    def on_device(self, device: "torch.device") -> "torch.Tensor":
        """A kvs_counters for kernels to add to. Only a report waits for it."""
        import torch

        if device not in self._on_devices:
            self._on_devices[device] = torch.zeros(len(self._sums), dtype=torch.long, device=device)
        return self._on_devices[device]

    def take(self, context: Context) -> None:
        taken = _native.Counters()
        context.call(library().kvs_context_take_counters, taken)
        self.add(taken)

    def add(self, taken: _native.Counters) -> None:
        self._certified_bound = max(self._certified_bound, taken.certified_bound)
        # In one operation, since threads share it. NumPy's would cost a pass several times as much.
        self._sums[:] = map(operator.add, self._sums, memoryview(bytes(taken)).cast("Q"))

    def report(self, memory: tuple[int, int]) -> Counters:
        if self._context is not None:
            self.take(self._context)
        counted = zip(self._sums, *(own.tolist() for own in self._on_devices.values()), strict=True)
        sums = _native.Counters.from_buffer(_Words(*map(sum, counted)))
        return Counters(
            bytes_read=sums.bytes_read,
            bytes_dense=sums.bytes_dense,
            bytes_summarized=sums.bytes_summarized,
            bytes_resident=memory[0],
            bytes_archived=memory[1],
            decode_steps=sums.decode_steps,
            sparse_steps=sums.sparse_steps,
            prompt_queries=sums.prompt_queries,
            logits_rounded=sums.logits_rounded,
            logits_skipped=sums.logits_skipped,
            evictions=sums.evictions,
            rows_recalled=sums.rows_recalled,
            certified_bound=self._certified_bound,
            fallbacks={
                library().kvs_fallback_name(reason).decode(): steps
                for reason, steps in enumerate(sums.fallbacks)
                if steps
            },
        )


def memory_of(layers: list[StoreInfo]) -> tuple[int, int]:
    """Resident and archived bytes."""
    return sum(own.bytes_resident for own in layers), sum(own.bytes_archived for own in layers)


def unpacked_bytes(layers: list[StoreInfo]) -> int:
    """What the layers' rows would take if none were packed, or 0 if none is."""
    if not any(own.bytes_packed for own in layers):
        return 0

    def whole(layer: StoreInfo) -> int:
        if not layer.bytes_packed or not layer.bytes_rows:
            return int(layer.bytes_rows)
        heads = layer.rows.contents.heads
        return int(layer.bytes_rows // sum(layer.lengths[:heads]) * heads * layer.tokens)

    return sum(map(whole, layers))
