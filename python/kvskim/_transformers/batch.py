"""What a cache holds: a store for each sequence of the batch, and each layer's length."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers import cache_utils

from .._counters import memory_of, unpacked_bytes
from .._errors import ArgumentError, UnsupportedError
from .._native import StoreInfo
from .mask import Mask
from .sequence import Sequence
from .settings import Settings


def evicts_for_good(layer: StoreInfo) -> bool:
    return not (layer.bytes_archived or layer.bytes_packed)


class StoredLayer(cache_utils.CacheLayerMixin):
    """Answers transformers' questions about a layer. The cache does the work for all at once."""

    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, number: int, is_sliding: bool) -> None:
        self.number = number  # in the stores, which have only the layers that attend
        self.is_sliding = is_sliding
        self.seen = 0  # positions, including padded and evicted ones

    def get_seq_length(self) -> int:
        return self.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise UnsupportedError("kvskim's cache holds no tensors; cache.rows(layer) gives a copy")

    def _leave_to_cache(self, *arguments: Any, **named: Any) -> None:
        pass

    keys = values = property(_refuse)
    update = lazy_initialization = _refuse
    reset = crop = reorder_cache = _leave_to_cache
    batch_repeat_interleave = batch_select_indices = _leave_to_cache


@dataclass
class StoredBatch:
    settings: Settings
    layers: dict[int, StoredLayer] = field(default_factory=dict)  # by the model's layer index
    sequences: list[Sequence] = field(default_factory=list)
    closed: str | None = None  # how, as the end of the error message

    @property
    def seen(self) -> int:
        return next(iter(self.layers.values())).seen

    @property
    def has_evicted(self) -> bool:
        return any(layer.evicted_at for layer in self.describe())

    def describe(self) -> list[StoreInfo]:
        return [layer for sequence in self.sequences for layer in sequence.describe()]

    def record_memory(self) -> None:
        layers = self.describe()
        self.settings.memory = memory_of(layers)
        self.settings.progress.unpacked_bytes = unpacked_bytes(layers)

    def close(self, how: str) -> None:
        self.sequences, self.closed = [], how

    def check_open(self) -> None:
        if self.closed is not None:
            raise ArgumentError(f"the cache was closed{self.closed}")

    def check_inputs(self, batch_size: int, mask: Mask) -> None:
        if self.seen and batch_size != len(self.sequences):
            raise ArgumentError(
                f"the batch has {batch_size} sequences and the cache {len(self.sequences)}; "
                "cache.batch_repeat_interleave multiplies them"
            )
        if self.seen and any(mask.hidden[i] != self.sequences[i].padding for i in mask.hidden):
            raise UnsupportedError("attention_mask differs from the one that filled the cache")

    def select(self, numbers: torch.Tensor) -> list[Sequence]:
        """These sequences, with a copy for each repeat."""
        chosen: list[Sequence] = []
        for number in numbers.tolist() if self.sequences else ():
            sequence = self.sequences[number]
            chosen.append(copy.deepcopy(sequence) if sequence in chosen else sequence)
        return chosen

    def _layers_at(self, position: int) -> Iterator[tuple[int, StoreInfo]]:
        """Each store's layers, with the tokens that a rollback would leave, unless that is none."""
        for sequence in self.sequences:
            if tokens := sequence.tokens_before(position):
                yield from ((tokens, layer) for layer in sequence.describe())

    def can_roll_back(self, position: int) -> bool:
        return all(left >= layer.earliest_rollback for left, layer in self._layers_at(position))

    def rollback_loses_rows(self, position: int) -> bool:
        layers = self._layers_at(position)
        return any(left < layer.evicted_at and evicts_for_good(layer) for left, layer in layers)

    def roll_back(self, position: int) -> None:
        for sequence in self.sequences:
            sequence.roll_back(position)
        for layer in self.layers.values():
            layer.seen = position
