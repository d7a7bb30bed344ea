"""A DynamicCache whose attention layers live in stores."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from transformers import PreTrainedConfig, cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import _gpu
from .._counters import memory_of
from .._errors import ArgumentError, UnsupportedError
from .._native import StoreInfo
from .._rows import Rows
from . import log
from .gpu_sequence import GpuSequence
from .gpu_tiers import TieredSequence
from .mask import Mask
from .sequence import Sequence
from .settings import Settings
from .untraced import untraced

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


def _forgets(layer: StoreInfo) -> bool:
    """Whether the rows that it evicts are gone."""
    return not (layer.bytes_archived or layer.bytes_packed)


class StoredLayer(cache_utils.CacheLayerMixin):
    """Answers transformers' questions about a layer. The cache does the work for all at once."""

    is_croppable = True
    is_initialized = True
    supports_early_init = False

    def __init__(self, number: int, is_sliding: bool) -> None:
        self.number = number  # in the stores, which have only the layers that attend
        self.is_sliding = is_sliding
        self.seen = 0  # positions, padded or evicted ones too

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


class StoredCache(DynamicCache):
    _stored: dict[int, StoredLayer]  # by the model's number
    _sequences: list[Sequence]
    _closed: str | None = None  # how
    refused_early = False  # this pass failed before any layer ran
    speculating = False  # the latest tokens may yet be cropped, so they must not evict any
    awaits_prefill = False  # the next pass is prefill, however short
    _mid_prefill = False
    _in_pass = False
    _replayed: tuple[int, int] | None = None  # the first and count of the tokens that it repeats
    _token_ids: list[int]  # for a replay; they may go on past those that it holds
    _drafting = False  # several tokens in this pass are drafts
    _new_tokens = (0, 0)  # of this pass, in all sequences: prefill and decode
    # This pass's rows that later layers will attend too, and the model's number for their layer.
    _shared: tuple[tuple[int, torch.Tensor, torch.Tensor], ...] = ()
    _offered: tuple[int, torch.Tensor, torch.Tensor] | None = None
    settings: Settings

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
        cache._check_open()
        filled_by = cache.settings
        if not cache._seen:
            cache._sequences = []
        elif filled_by.policy != settings.policy or filled_by.scorer is not settings.scorer:
            raise ArgumentError(
                f"this cache was filled under another policy or scorer ({filled_by.policy.text}); "
                "pass an empty one"
            )
        cache.settings = settings
        return cache

    def _take_layers(self, settings: Settings) -> None:
        if self.layer_class_to_replicate:
            self.layers = DynamicCache(config=settings.config).layers
            self.layer_class_to_replicate = None
        self._stored, self.settings, self._token_ids = {}, settings, []
        for index, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                stored = StoredLayer(len(self._stored), type(layer) is DynamicSlidingWindowLayer)
                self.layers[index] = self._stored[index] = stored

    @property
    def _seen(self) -> int:
        return next(iter(self._stored.values())).seen

    @property
    def _awaits_prompt(self) -> bool:
        """Eviction needs the whole prompt. Packing goes on as it comes."""
        return (self._mid_prefill and not self.settings.policy.packs) or bool(self._replayed)

    @property
    def has_evicted(self) -> bool:
        return any(layer.evicted_at for layer in self._describe())

    def note_tokens(self, ids: list[int]) -> None:
        self._token_ids[self._seen :] = ids

    # ---- A forward pass ----

    @contextmanager
    def forward_pass(self, generating: bool) -> Iterator[None]:
        """A pass that fails or is interrupted takes its tokens back."""
        if self._in_pass:
            raise UnsupportedError("this cache is in use; give each thread a copy.deepcopy of it")
        if self.speculating:
            self._evict_if_due()
        seen = self._seen
        self._in_pass, self.refused_early = True, False
        self._drafting, self._new_tokens = generating and self.speculating, (0, 0)
        try:
            yield
            self._check_attended()
            if self._shared and not (self.speculating or self.settings.policy.replays):
                self._evict_if_due()
        except BaseException:
            if not self.refused_early:
                self._undo_pass(seen)
            raise
        finally:
            self._in_pass, self._offered, self._shared = False, None, ()
            self.awaits_prefill = False
            self.settings.take_counts()
        self.settings.progress.add_pass(*self._new_tokens)
        if self.settings.policy.replays and self._new_tokens[0] and not self.speculating:
            try:
                self._evict_if_due()
            except BaseException:
                if self._closed is None:
                    self._undo_pass(seen)
                raise
        self._record_memory()

    def _undo_pass(self, seen: int) -> None:
        has_states = len(self._stored) < len(self.layers)  # which cannot be taken back
        if not seen:
            self.reset()
        elif has_states or not self._can_cut_back(seen) or self._loses_rows(seen):
            self._sequences, self._closed = [], " by a failed pass that it could not take back"
        else:
            self._cut_back(seen)

    def _check_attended(self) -> None:
        if self._offered:
            raise UnsupportedError(
                "the model has kvskim's cache but another attention; enable or disable kvskim again"
            )

    def _check_open(self) -> None:
        if self._closed is not None:
            raise ArgumentError(f"the cache was closed{self._closed}")

    def begin_prefill(self) -> None:
        """Rows are chosen once, when the whole prompt is in."""
        self._mid_prefill = True

    def end_prefill(self) -> None:
        self._mid_prefill = False
        self._evict_if_due()
        self._record_memory()

    @contextmanager
    def chunked_prefill(self) -> Iterator[None]:
        self.begin_prefill()
        try:
            yield
        finally:
            self._mid_prefill = False
        self.end_prefill()

    @contextmanager
    def replaying(self, first: int, count: int) -> Iterator[None]:
        """The pass that runs meanwhile scores these tokens, and leaves nothing else behind."""
        seen, layers = self._seen, enumerate(self.layers)
        states = {i: copy.deepcopy(layer) for i, layer in layers if i not in self._stored}
        self._replayed = first, count
        try:
            yield
        finally:
            self._replayed = None
            self._cut_back(seen)
            for index, layer in states.items():
                self.layers[index] = layer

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
        if not self._in_pass:
            raise UnsupportedError("this cache belongs to kvskim, which is off for this model")
        self._check_attended()
        self._offered = layer_idx, key_states, value_states
        return key_states, value_states

    def start_layer(
        self, keys: torch.Tensor, values: torch.Tensor, mask: Mask, shares: bool
    ) -> Callable[..., torch.Tensor]:
        """Returns what attends these rows for one sequence. `shares` if later layers do too."""
        offered, self._offered = self._offered, None
        for index, shared_keys, shared_values in () if offered else self._shared:
            if shared_keys is keys and shared_values is values:
                return partial(self._attend, index, True)
        if not offered or offered[1] is not keys or offered[2] is not values:
            raise UnsupportedError(
                "kvskim cannot serve a model that changes its keys after caching them, "
                "or that attends keys which are not in its cache"
            )
        if offered[0] not in self._stored:
            raise ArgumentError("this cache belongs to another model")
        layer = self._stored[offered[0]]
        if layer.number == 0:
            on_gpu = TieredSequence if self.settings.policy.recalls else GpuSequence
            self._start_tokens(keys.shape[0], mask, on_gpu if _gpu.holds(keys) else Sequence)
        layer.seen += keys.shape[2]
        if shares:
            self._shared += (offered,)
        return partial(self._attend, offered[0], False)

    def check_batch(self, batch_size: int, mask: Mask) -> None:
        if self._seen and batch_size != len(self._sequences):
            raise ArgumentError(
                f"the batch has {batch_size} sequences and the cache {len(self._sequences)}; "
                "cache.batch_repeat_interleave multiplies them"
            )
        if self._seen and any(mask.hidden[i] != self._sequences[i].padding for i in mask.hidden):
            raise UnsupportedError("attention_mask differs from the one that filled the cache")

    def _start_tokens(self, batch_size: int, mask: Mask, kind: type[Sequence]) -> None:
        self.check_batch(batch_size, mask)
        if not self._seen:
            self._sequences = [kind(self.settings, len(self._stored)) for _ in range(batch_size)]
        prefill = (
            self.awaits_prefill or self._mid_prefill or (mask.tokens > 1 and not self._drafting)
        )
        if prefill:
            self._warn_of_lost_rows(mask.tokens)
        tokens = batch_size * mask.tokens
        for number, sequence in enumerate(self._sequences):
            sequence.join(self.settings, prefill)
            if number in mask.unpadded:
                padding = ((~mask.unpadded[number]).nonzero()[:, 0] + self._seen).tolist()
                sequence.padding += padding
                tokens -= len(padding)
        self._new_tokens = (tokens, 0) if prefill else (0, tokens)

    def _warn_of_lost_rows(self, tokens: int) -> None:
        settings = self.settings
        if settings.warned_of_lost_rows or not settings.policy.evicts:
            return
        if settings.policy.replays:  # it is made for later questions, but not for a later document
            if any(0 < layer.evicted_at < tokens for layer in self._describe()):
                settings.warned_of_lost_rows = True
                log.document_after_replay()
        elif any(layer.evicted_at and _forgets(layer) for layer in self._describe()):
            settings.warned_of_lost_rows = True
            log.turn_after_eviction(settings.policy)

    def _attend(
        self, index: int, shared: bool, number: int, *inputs: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """For sequence `number`. As each layer evicts at once, the full cache never exists.

        From the first layer that shares its rows, and under kvzip, it waits for the pass to end.
        """
        sequence, layer = self._sequences[number], self._stored[index].number
        queries, keys, values = inputs
        rotary = self.settings.rotaries.get(index)
        result = sequence.attend(layer, queries, keys, values, options, shared, rotary)
        if self._replayed and not shared:
            sequence.replay(layer, queries, options, *self._replayed)
        waits = self.speculating or self._awaits_prompt or self._shared
        if not (waits or self.settings.policy.replays):
            sequence.evict_if_due(layer, index, self.settings)
        return result

    def _evict_if_due(self) -> None:
        for sequence in () if self._awaits_prompt else self._sequences:
            if self.settings.replay and sequence.is_over_budget():
                self.settings.replay.score(self, self._token_ids[: self._seen])
            for index, layer in self._stored.items():
                sequence.evict_if_due(layer.number, index, self.settings)

    def _describe(self) -> list[StoreInfo]:
        return [layer for sequence in self._sequences for layer in sequence.describe()]

    def _record_memory(self) -> None:
        self.settings.memory = memory_of(self._describe())

    # ---- What generate and users do between passes ----

    def activate_past_recording(self, **named: Any) -> None:
        super().activate_past_recording(**named)  # type: ignore[no-untyped-call]
        self.speculating = True

    def _layers_cut_to(self, position: int) -> Iterator[tuple[int, StoreInfo]]:
        """Each store's layers, with the tokens that they would keep, unless that is none."""
        for sequence in self._sequences:
            if tokens := sequence.tokens_before(position):
                yield from ((tokens, layer) for layer in sequence.describe())

    def _can_cut_back(self, position: int) -> bool:
        return all(left >= layer.earliest_rollback for left, layer in self._layers_cut_to(position))

    def _loses_rows(self, position: int) -> bool:
        layers = self._layers_cut_to(position)
        return any(left < layer.evicted_at and _forgets(layer) for left, layer in layers)

    def _cut_back(self, position: int) -> None:
        for sequence in self._sequences:
            sequence.cut_back(position)
        for layer in self._stored.values():
            layer.seen = position

    def crop(self, tokens_to_remove: int) -> None:
        self._check_open()
        if tokens_to_remove > 0:
            raise ArgumentError("crop takes a negative number: minus the tokens to remove")
        position = max(self._seen + int(tokens_to_remove), 0)
        if not self._can_cut_back(position):
            raise UnsupportedError(
                f"cannot crop {self._seen - position} tokens: a sliding window has moved on. "
                "Keep a copy.deepcopy of the cache to go back to"
            )
        if self._loses_rows(position) and not self.speculating:
            warnings.warn(
                "crop goes back past an eviction, whose rows stay lost. "
                "Keep a copy.deepcopy of the cache to go back to, or add archive=FOLDER",
                stacklevel=2,
            )
        super().crop(tokens_to_remove)
        self._cut_back(position)
        if self.speculating:
            self._evict_if_due()
        self._record_memory()

    def _select(self, numbers: torch.Tensor) -> list[Sequence]:
        chosen: list[Sequence] = []
        for number in numbers.tolist() if self._sequences else ():
            sequence = self._sequences[number]
            chosen.append(copy.deepcopy(sequence) if sequence in chosen else sequence)
        return chosen

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        chosen = self._select(beam_idx)
        super().reorder_cache(beam_idx)
        self._sequences = chosen

    def batch_repeat_interleave(self, repeats: int) -> None:
        chosen = self._select(torch.arange(len(self._sequences)).repeat_interleave(repeats))
        super().batch_repeat_interleave(repeats)
        self._sequences = chosen

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._sequences:
            chosen = self._select(
                torch.arange(len(self._sequences))[torch.as_tensor(indices).cpu()]
            )
            super().batch_select_indices(indices)
            self._sequences = chosen

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._sequences, self.speculating = [], False
        self._cut_back(0)

    def close(self) -> None:
        """Frees the rows now, for good."""
        self._sequences, self._closed = [], ""

    def rows(self, layer: int, sequence: int = 0) -> Rows:
        """A copy of a layer's exact rows. Positions count the sequence's own tokens."""
        self._check_open()
        if layer not in self._stored or not 0 <= sequence < len(self._sequences):
            raise ArgumentError(f"the cache has no rows for layer {layer} of sequence {sequence}")
        return self._sequences[sequence].rows(self._stored[layer].number)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredCache":
        memo[id(self.settings)] = self.settings  # the model's, and not part of the cache
        copied = StoredCache.__new__(StoredCache)
        copied.__dict__ = copy.deepcopy(self.__dict__, memo)
        return copied
