"""A DynamicCache whose attention layers live in stores: the methods that transformers calls."""

import copy
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedConfig, PreTrainedModel, cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._errors import ArgumentError, UnsupportedError
from .._rows import Rows
from .batch import StoredBatch, StoredLayer
from .eviction import Eviction
from .settings import Settings
from .untraced import untraced

NewRows: TypeAlias = tuple[int, torch.Tensor, torch.Tensor]  # the model's layer index, K and V

_ATTENDING = {"full_attention", "sliding_attention"}
_WITHOUT_ROWS = {"conv", "linear_attention", "dummy"}


def check_layers(config: PreTrainedConfig) -> None:
    kinds = set(cache_utils.get_layer_types_and_kwargs(config)[0])
    if unknown := kinds - _ATTENDING - _WITHOUT_ROWS:
        raise UnsupportedError(f"kvskim cannot serve layers of type {', '.join(sorted(unknown))}")
    if not kinds & _ATTENDING:
        raise UnsupportedError("this model has no attention layer with a KV cache")


def has_recurrent_layers(config: PreTrainedConfig) -> bool:
    return not _ATTENDING.issuperset(cache_utils.get_layer_types_and_kwargs(config)[0])


class StoredCache(DynamicCache):
    batch: StoredBatch
    eviction: Eviction
    decoder: "weakref.ref[PreTrainedModel]"  # of the latest pass; a cache keeps no weights alive
    in_pass = False
    awaits_prefill = False  # the next pass is prefill, however short
    pending: NewRows | None = None  # from `update`, until attention takes them

    @classmethod
    def adopt(cls, cache: cache_utils.Cache, settings: Settings) -> "StoredCache":
        """Turns an empty DynamicCache into one of these in place, since its owner may reuse it."""
        if not isinstance(cache, cls):
            if type(cache) is not DynamicCache or cache.offloading:
                kind = "an offloaded cache" if cache.offloading else f"a {type(cache).__name__}"
                raise UnsupportedError(f"kvskim cannot use {kind}; pass an empty DynamicCache")
            if any(isinstance(own, DynamicLayer) and own.get_seq_length() for own in cache.layers):
                raise UnsupportedError("this cache was filled without kvskim; pass an empty one")
            cache.__class__ = cls
            assert isinstance(cache, cls)
            cache._take_layers(settings)
        batch, filled_by = cache.batch, cache.batch.settings
        batch.check_open()
        if not batch.seen:
            batch.sequences = []
        elif filled_by.policy != settings.policy or filled_by.scorer is not settings.scorer:
            raise ArgumentError(
                f"this cache was filled under another policy or scorer ({filled_by.policy.text}); "
                "pass an empty one"
            )
        batch.settings = settings
        return cache

    def _take_layers(self, settings: Settings) -> None:
        if self.layer_class_to_replicate:
            self.layers = DynamicCache(config=settings.config).layers
            self.layer_class_to_replicate = None
        self.batch = batch = StoredBatch(settings)
        self.eviction = Eviction(batch)
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                stored = StoredLayer(len(batch.layers), type(layer) is DynamicSlidingWindowLayer)
                self.layers[index] = batch.layers[index] = stored

    @untraced
    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *arguments: Any,
        **named: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Only remembers the rows. Attention stores them, since it alone gets the mask."""
        if not self.in_pass:
            raise UnsupportedError("this cache belongs to kvskim, which is off for this model")
        self.check_attended()
        self.pending = layer_idx, key_states, value_states
        return key_states, value_states

    def check_idle(self) -> None:
        if self.in_pass:
            raise UnsupportedError("this cache is in use; give each thread a copy.deepcopy of it")

    def check_attended(self) -> None:
        if self.pending:
            raise UnsupportedError(
                "the model has kvskim's cache but another attention; enable or disable kvskim again"
            )

    def begin_prefill(self) -> None:
        """Defers eviction until the whole prompt is in."""
        self.eviction.mid_prefill = True

    def end_prefill(self) -> None:
        self.eviction.mid_prefill = False
        self.eviction.run_if_due(self)
        self.batch.record_memory()

    @contextmanager
    def chunked_prefill(self) -> Iterator[None]:
        self.begin_prefill()
        try:
            yield
        finally:
            self.eviction.mid_prefill = False
        self.end_prefill()

    def activate_past_recording(self, **named: Any) -> None:
        super().activate_past_recording(**named)  # type: ignore[no-untyped-call]
        self.eviction.speculating = True

    def crop(self, tokens_to_remove: int) -> None:
        self.batch.check_open()
        if tokens_to_remove > 0:
            raise ArgumentError("crop takes a negative number: minus the tokens to remove")
        position = max(self.batch.seen + int(tokens_to_remove), 0)
        if not self.batch.can_roll_back(position):
            raise UnsupportedError(
                f"cannot crop {self.batch.seen - position} tokens: a sliding window has moved on. "
                "Keep a copy.deepcopy of the cache to go back to"
            )
        if self.batch.rollback_loses_rows(position) and not self.eviction.speculating:
            warnings.warn(
                "crop goes back past an eviction, whose rows stay lost. "
                "Keep a copy.deepcopy of the cache to go back to, or add archive=FOLDER",
                stacklevel=2,
            )
        super().crop(tokens_to_remove)
        self.batch.roll_back(position)
        if self.eviction.speculating:
            self.eviction.run_if_due(self)
        self.batch.record_memory()

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        chosen = self.batch.select(beam_idx)
        super().reorder_cache(beam_idx)
        self.batch.sequences = chosen

    def batch_repeat_interleave(self, repeats: int) -> None:
        numbers = torch.arange(len(self.batch.sequences)).repeat_interleave(repeats)
        chosen = self.batch.select(numbers)
        super().batch_repeat_interleave(repeats)
        self.batch.sequences = chosen

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch.sequences:
            numbers = torch.arange(len(self.batch.sequences))[torch.as_tensor(indices).cpu()]
            chosen = self.batch.select(numbers)
            super().batch_select_indices(indices)
            self.batch.sequences = chosen

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.batch.sequences, self.eviction.speculating = [], False
        self.batch.roll_back(0)

    def close(self) -> None:
        """Frees the rows now, for good."""
        self.batch.close("")

    def rows(self, layer: int, sequence: int = 0) -> Rows:
        """A copy of a layer's exact rows. Positions count the sequence's own tokens."""
        self.batch.check_open()
        if layer not in self.batch.layers or not 0 <= sequence < len(self.batch.sequences):
            raise ArgumentError(f"the cache has no rows for layer {layer} of sequence {sequence}")
        return self.batch.sequences[sequence].rows(self.batch.layers[layer].number)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredCache":
        settings = self.batch.settings
        memo[id(settings)] = settings  # the model's, and not part of the cache
        copied = StoredCache.__new__(StoredCache)
        copied.__dict__ = copy.deepcopy(self.__dict__, memo)
        return copied
