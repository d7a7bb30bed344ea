"""One forward pass over a cache: it routes each layer's attention, and is undone if it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from .. import _gpu
from .._errors import ArgumentError, UnsupportedError
from .cache import NewRows, StoredCache
from .gpu_sequence import GpuSequence
from .gpu_tiers import TieredSequence
from .mask import Mask
from .sequence import Sequence


class ForwardPass:
    def __init__(self, cache: StoredCache) -> None:
        self._cache, self._eviction = cache, cache.eviction
        self.batch, self.settings = cache.batch, cache.batch.settings
        self.refused_early = False  # it failed before any layer ran
        self._drafting = False  # several tokens are drafts, not prefill
        self._new_tokens = (0, 0)  # in all sequences: prefill and decode
        self._shared: list[NewRows] = []  # rows that later layers will attend too

    @contextmanager
    def guard(self, generating: bool) -> Iterator[None]:
        cache, eviction, replays = self._cache, self._eviction, self.settings.policy.replays
        cache.check_idle()
        if eviction.speculating:
            eviction.run_if_due(cache)
        seen = self.batch.seen
        cache.in_pass, self._drafting = True, generating and eviction.speculating
        try:
            yield
            cache.check_attended()
            if self._shared and not (eviction.speculating or replays):
                eviction.run_if_due(cache)
        except BaseException:
            if not self.refused_early:
                self._undo(seen)
            raise
        finally:
            cache.in_pass, cache.pending, cache.awaits_prefill = False, None, False
            self._shared.clear()
            self.settings.take_counts()
        self.settings.progress.add_pass(*self._new_tokens)
        if replays and self._new_tokens[0] and not eviction.speculating:
            try:
                eviction.run_if_due(cache)
            except BaseException:
                if self.batch.closed is None:
                    self._undo(seen)
                raise
        self.batch.record_memory()

    def _undo(self, seen: int) -> None:
        batch = self.batch
        has_states = len(batch.layers) < len(self._cache.layers)  # recurrent, so with no rollback
        if not seen:
            self._cache.reset()
        elif has_states or not batch.can_roll_back(seen) or batch.rollback_loses_rows(seen):
            batch.close(" by a failed pass that it could not take back")
        else:
            batch.roll_back(seen)

    def start_layer(
        self, keys: Tensor, values: Tensor, mask: Mask, shares: bool, options: dict[str, Any]
    ) -> Callable[..., Tensor]:
        """Returns what attends these rows for one sequence. `shares` if later layers do too."""
        pending, self._cache.pending = self._cache.pending, None
        for index, shared_keys, shared_values in () if pending else self._shared:
            if shared_keys is keys and shared_values is values:
                return partial(self._attend, index, True, options)
        if not pending or pending[1] is not keys or pending[2] is not values:
            raise UnsupportedError(
                "kvskim cannot serve a model that changes its keys after caching them, "
                "or that attends keys which are not in its cache"
            )
        if (layer := self.batch.layers.get(pending[0])) is None:
            raise ArgumentError("this cache belongs to another model")
        if layer.number == 0:
            on_gpu = TieredSequence if self.settings.policy.recalls else GpuSequence
            self._start_tokens(keys.shape[0], mask, on_gpu if _gpu.holds(keys) else Sequence)
        layer.seen += keys.shape[2]
        if shares:
            self._shared.append(pending)
        return partial(self._attend, pending[0], False, options)

    def _start_tokens(self, batch_size: int, mask: Mask, kind: type[Sequence]) -> None:
        batch, eviction = self.batch, self._eviction
        batch.check_inputs(batch_size, mask)
        if not batch.seen:
            batch.sequences = [kind(self.settings, len(batch.layers)) for _ in range(batch_size)]
        announced = self._cache.awaits_prefill or eviction.mid_prefill
        if prefill := announced or (mask.tokens > 1 and not self._drafting):
            eviction.warn_of_lost_rows(mask.tokens)
        tokens = batch_size * mask.tokens
        for number, sequence in enumerate(batch.sequences):
            sequence.join(self.settings, prefill)
            if number in mask.unpadded:
                padding = ((~mask.unpadded[number]).nonzero()[:, 0] + batch.seen).tolist()
                sequence.padding += padding
                tokens -= len(padding)
        self._new_tokens = (tokens, 0) if prefill else (0, tokens)

    def _attend(
        self, index: int, shared: bool, options: dict[str, Any], number: int, *inputs: Tensor
    ) -> Tensor:
        """For sequence `number`. As each layer evicts at once, the full cache never exists.

        From the first layer that shares its rows, and under kvzip, it waits for the pass to end.
        """
        sequence, layer = self.batch.sequences[number], self.batch.layers[index].number
        queries, keys, values = inputs
        rotary, eviction = self.settings.rotaries.get(index), self._eviction
        result = sequence.attend(layer, queries, keys, values, options, shared, rotary)
        if eviction.replayed and not shared:
            sequence.replay(layer, queries[0], options, *eviction.replayed)
        policy = self.settings.policy
        sheds = policy.evicts or policy.may_pack or options["sliding_window"]
        waits = eviction.speculating or eviction.awaits_prompt or self._shared or policy.replays
        if sheds and not waits:
            sequence.evict_if_due(layer, index, self.settings)
        return result
