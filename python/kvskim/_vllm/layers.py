"""A worker's caches with their indexes, and the counters that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._counters import Counters, Tally
from .._progress import Progress

_TRIAL_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Step:
    """The sequences at the front of a batch, which kvskim attends."""

    lengths: Tensor
    block_table: Tensor
    queries: int
    query_counts: Tensor | None = None  # None: one each
    prefill: Tensor | None = None  # bool: the queries are prefill, and not decode or drafts


class Layer(Protocol):
    """A cache of [blocks, heads, tokens, key and value], and the policy's index of it."""

    @property
    def nbytes(self) -> int: ...
    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        """`queries` and `out` are the whole batch's."""

    def warm_up(self, queries: Tensor, tokens: int) -> int:
        """Grows the index as sequences of up to `tokens` would. Returns their scratch bytes."""


Maker = Callable[[str, Tensor, Tally], Layer]


class Layers:
    def __init__(self, policy: str, log: Callable[[str], None]) -> None:
        self.policy = policy
        self._tally = Tally()
        self.progress = Progress(policy, self.counters, log)
        self._by_memory: WeakValueDictionary[object, Layer] = WeakValueDictionary()

    def over(self, cache: Tensor, make: Maker) -> Layer:
        """Layers that share rows, or take turns with blocks, must also share the index."""
        memory = (cache.data_ptr(), cache.shape, cache.stride(), cache.dtype)
        layer = self._by_memory.get(memory)
        if layer is None:
            layer = self._by_memory[memory] = make(self.policy, cache, self._tally)
        return layer

    def counters(self) -> Counters:
        return self._tally.report((sum(own.nbytes for own in self._by_memory.values()), 0))

    def cost(self, make: Maker, spec: Any, query_heads: int, config: Any) -> tuple[float, int]:
        """The index's share of such a cache, and the bytes of scratch."""
        like = {"dtype": spec.dtype, "device": config.device_config.device}
        shape = (_TRIAL_BLOCKS, spec.num_kv_heads, spec.block_size, 2 * spec.head_size)
        cache = torch.zeros(shape, **like)
        sequences = config.scheduler_config.max_num_seqs
        queries = torch.zeros(sequences, query_heads, spec.head_size, **like)
        layer = make(self.policy, cache, Tally())
        scratch = layer.warm_up(queries, config.model_config.max_model_len)
        return layer.nbytes / cache.nbytes - 1, scratch
