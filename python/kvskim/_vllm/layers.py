"""A worker's caches with their indexes, and the counters that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._counters import Counters, Tally
from .._progress import Progress
from .config import PAGE_TOKENS

_TRIAL_BLOCKS = 16


@dataclass(frozen=True, eq=False)
class Step:
    """The sequences of a batch that kvskim attends. They are its first."""

    lengths: Tensor
    block_table: Tensor
    queries: int
    query_counts: Tensor | None = None  # None: one each
    prefill: Tensor | None = None  # bool: the queries are prefill, and not decode or drafts


@dataclass
class Shared:
    """What a worker's layers have in common."""

    policy: str
    tally: Tally = field(default_factory=Tally)
    scratch: Tensor | None = None  # on a GPU, where they take turns on one stream


class Layer(Protocol):
    """A cache of [blocks, heads, tokens, key and value], and the policy's index of it."""

    @property
    def nbytes(self) -> int: ...
    def step(self, queries: Tensor, step: Step, out: Tensor, **options: Any) -> None:
        """`queries` and `out` are the whole batch's."""

    def follow_copies(self, copies: list[tuple[int, int]], blocks: int) -> None:
        """vLLM is about to copy the first block of each pair to the second. Its scheduler counts
        the cache as this many blocks, each of which may be several of the kernel's."""

    def warm_up(self, queries: Tensor, tokens: int) -> int:
        """Grows the index as sequences of up to `tokens` would. Returns their scratch bytes."""


Maker = Callable[[Tensor, Shared], Layer]


class Layers:
    def __init__(self, policy: str, log: Callable[[str], None]) -> None:
        self.shared = Shared(policy)
        self.progress = Progress(policy, self.counters, log)
        self._by_memory: WeakValueDictionary[object, Layer] = WeakValueDictionary()

    def over(self, cache: Tensor, make: Maker) -> Layer:
        """Layers that share rows, or take turns with blocks, must also share the index."""
        memory = (cache.data_ptr(), cache.shape, cache.stride(), cache.dtype)
        layer = self._by_memory.get(memory)
        if layer is None:
            layer = self._by_memory[memory] = make(cache, self.shared)
        return layer

    def follow_copies(self, copies: list[tuple[int, int]], blocks: int) -> None:
        for layer in self._by_memory.values():
            layer.follow_copies(copies, blocks)

    def counters(self) -> Counters:
        return self.shared.tally.report((sum(own.nbytes for own in self._by_memory.values()), 0))

    def cost(
        self, make: Maker, query_heads: int, heads: int, head_dim: int, config: Any
    ) -> tuple[float, int]:
        """The index's share of such a cache, and the bytes of scratch."""
        like = {"dtype": config.model_config.dtype, "device": config.device_config.device}
        cache = torch.zeros((_TRIAL_BLOCKS, heads, PAGE_TOKENS, 2 * head_dim), **like)
        queries = torch.zeros(config.scheduler_config.max_num_seqs, query_heads, head_dim, **like)
        layer = make(cache, Shared(self.shared.policy))
        # A block table is padded to whole blocks, which in a hybrid model are large.
        scratch = layer.warm_up(
            queries, config.model_config.max_model_len + 2 * config.cache_config.block_size
        )
        return layer.nbytes / cache.nbytes - 1, scratch
