"""When a cache evicts, and the replay passes that kvzip runs first."""

import copy
from dataclasses import dataclass, field

from transformers import Cache

from . import log
from .batch import StoredBatch, evicts_for_good
from .replay import Replay


@dataclass
class Eviction:
    batch: StoredBatch
    speculating: bool = False  # the latest tokens may yet be cropped, so they must not evict any
    mid_prefill: bool = False  # more chunks of the prompt will follow
    replayed: tuple[int, int] | None = None  # the first and count of the tokens being replayed
    token_ids: list[int] = field(default_factory=list)  # to replay; may run past the cached ones

    @property
    def awaits_prompt(self) -> bool:
        """Eviction needs the whole prompt. Packing is incremental."""
        return (self.mid_prefill and not self.batch.settings.policy.may_pack) or bool(self.replayed)

    def run_if_due(self, cache: Cache) -> None:
        batch, settings = self.batch, self.batch.settings
        for sequence in () if self.awaits_prompt else batch.sequences:
            if settings.replay and sequence.is_over_budget():
                self._score(settings.replay, cache)
            for index, layer in batch.layers.items():
                sequence.evict_if_due(layer.number, index, settings)

    def _score(self, replay: Replay, cache: Cache) -> None:
        """Each pass scores one chunk of the prompt, and is then rolled back."""
        seen, stored = self.batch.seen, self.batch.layers
        for first, count, ids in replay.chunks(self.token_ids[:seen]):
            states = {
                i: copy.deepcopy(own) for i, own in enumerate(cache.layers) if i not in stored
            }
            self.replayed = first, count
            try:
                replay.run(cache, ids)
            finally:
                self.replayed = None
                self.batch.roll_back(seen)
                for index, layer in states.items():
                    cache.layers[index] = layer

    def warn_of_lost_rows(self, prefill_tokens: int) -> None:
        batch, settings = self.batch, self.batch.settings
        if settings.warned_of_lost_rows or not settings.policy.evicts:
            return
        if settings.policy.replays:  # it is made for later questions, but not for a later document
            if any(0 < layer.evicted_at < prefill_tokens for layer in batch.describe()):
                settings.warned_of_lost_rows = True
                log.document_after_replay()
        elif any(layer.evicted_at and evicts_for_good(layer) for layer in batch.describe()):
            settings.warned_of_lost_rows = True
            log.turn_after_eviction(settings.policy)
