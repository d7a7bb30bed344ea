"""A model that has read one context, and can go back to it after each case.

The public methods are what an evaluation calls; cli/eval/run/session.h says what each must do.
"""

import copy
import statistics
import time
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from .._errors import ArgumentError, UnsupportedError
from .._native import FALLBACK_SLOTS, library
from .._policy import Policy, describe
from .._scorer import Scorer
from .cache import StoredCache, has_recurrent_layers
from .chat import Chat, vocabulary_of
from .model import attach, decoder_of, detach, settings_of
from .wrappers import cache_argument

STOCK = "stock"
TIMED_STEPS = 21


class Runner(NamedTuple):
    policy: Policy
    scorer: Scorer | None


class Session:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        runners: dict[str, Runner],
        timed: bool,
    ) -> None:
        self._chat = Chat(tokenizer, "\nAnswer:")
        if hasattr(decoder_of(model), "_setup_cache"):
            raise UnsupportedError(
                f"{type(model).__name__} keeps states outside its cache, so it cannot go back"
            )
        if tokenizer.vocab_size > (known := vocabulary_of(model)):
            raise ArgumentError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, and the model {known}"
            )
        # Some of these lose their state in a later pass of several tokens.
        self._recurrent = has_recurrent_layers(decoder_of(model).config)
        self._model, self._tokenizer, self._timed = model, tokenizer, timed
        self._runners = runners | {"dense": Runner(describe("dense"), None)}
        self.encode, self.decode = self._chat.encode, self._chat.decode
        self._first_context: list[int] = []
        self._times: dict[str, dict[str, Any]] = {}
        self._use(STOCK)
        self._vocabulary = self._feed(self._new_cache(), self.encode("a"), 1).shape[1]

    def _use(self, runner: str) -> None:
        self._runner = runner
        self._context: DynamicCache | None = None  # as it was read, before any eviction
        self._unasked: DynamicCache | None = None  # and after one that knew of no question
        self._cache: DynamicCache | None = None
        if runner == STOCK:
            self._lossy = False
            detach(self._model)
            return
        policy, scorer = self._runners[runner]
        self._lossy = policy.lossy
        attach(self._model, policy.text, scorer, self._tokenizer)

    def _new_cache(self) -> DynamicCache:
        if self._runner == STOCK:
            return DynamicCache(config=decoder_of(self._model).config)
        cache = StoredCache.adopt(DynamicCache(), settings_of(self._model))
        cache.begin_prefill()
        return cache

    def _feed(self, cache: DynamicCache | None, ids: list[int], outputs: int) -> torch.Tensor:
        inputs = torch.tensor([ids], device=self._model.device)
        named = {cache_argument(decoder_of(self._model)): cache}
        logits = self._model(inputs, use_cache=True, logits_to_keep=max(outputs, 1), **named).logits
        return logits[0, logits.shape[1] - outputs :].float().cpu()  # type: ignore[no-any-return]

    def _after(self, question: list[int]) -> DynamicCache | None:
        cache = copy.deepcopy(self._context)
        for part in (
            [[token] for token in question] if self._recurrent else filter(None, [question])
        ):
            self._feed(cache, part, 0)
        if isinstance(cache, StoredCache):
            cache.end_prefill()
        return cache

    def _counts(self) -> dict[str, Any]:
        return {} if self._runner == STOCK else dict(settings_of(self._model).counters())

    def _read(self, runner: str, ids: list[int]) -> float:
        self._use(runner)
        self._context = self._new_cache()
        start = time.perf_counter()
        self._feed(self._context, ids, 1)
        return time.perf_counter() - start

    def _time(self, ids: list[int], prefill_seconds: float) -> None:
        self.begin_case([])
        seconds = []
        for token in ids[-TIMED_STEPS - 1 :]:
            start = time.perf_counter()
            self._feed(self._cache, [token], 1)
            seconds.append(time.perf_counter() - start)
        self._times[self._runner] = {
            "bytes_resident": self._counts().get("bytes_resident"),
            "times": [{"tokens": len(ids), "ms_per_token": 1e3 * statistics.median(seconds)}],
            "prefill": {"tokens": len(ids), "ms_per_token": 1e3 * prefill_seconds / len(ids)},
        }

    def try_out(self, runner: str) -> None:
        """So that a policy which this model cannot take is refused before the work."""
        ids = self.encode("One, two, three.")
        self._read(runner, ids)
        self._feed(self._after([]), ids[:1], 1)

    def describe(self) -> dict[str, Any]:
        ends = self._model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]
        config = decoder_of(self._model).config
        return {
            "vocabulary": self._vocabulary,
            "context_limit": getattr(config, "max_position_embeddings", None) or 1 << 30,
            "opening": self._chat.opening,
            "closing": self._chat.closing,
            "reply_ends": [token for token in ends if token is not None],
        }

    def load(self, runner: str, ids: list[int]) -> dict[str, int]:
        seconds, counts = self._read(runner, ids), self._counts()
        self._first_context = self._first_context or ids
        if self._timed and ids == self._first_context and runner not in self._times:
            self._time(ids, seconds)
        return {name: counts.get(name, 0) for name in ("logits_rounded", "logits_skipped")}

    def begin_case(self, question: list[int]) -> None:
        self._cache = None
        if not question and self._unasked is None:
            self._unasked = self._after([])
        self._cache = self._after(question) if question else copy.deepcopy(self._unasked)
        self._question, self._counted = question, self._counts()
        self._stepped: list[int] = []

    def step(self, ids: list[int], outputs: int) -> torch.Tensor:
        """Exact attention gives the same for several tokens at once. The last is still a step, for
        the counters."""
        self._stepped += ids
        singly = self._lossy or self._recurrent
        passes = [[token] for token in ids] if singly else [ids[:-1], ids[-1:]]
        logits, unwanted = [], len(ids) - outputs
        for part in filter(None, passes):
            logits.append(self._feed(self._cache, part, max(len(part) - unwanted, 0)))
            unwanted = max(unwanted - len(part), 0)
        return torch.cat(logits)

    def take_back(self, count: int) -> None:
        """By starting again, since those steps may have had rows packed or evicted."""
        kept = self._stepped[:-count]
        self.begin_case(self._question)
        if kept:
            self.step(kept, 0)

    def work(self) -> dict[str, Any] | None:
        now, before = self._counts(), self._counted
        if not now:
            return None
        names = ("bytes_read", "bytes_dense", "decode_steps", "sparse_steps")
        work = {name: now[name] - before[name] for name in names}
        work["bytes_read"] -= now["bytes_summarized"] - before["bytes_summarized"]
        reasons = filter(None, map(library().kvs_fallback_name, range(FALLBACK_SLOTS)))
        work["fallbacks"] = [
            now["fallbacks"].get(reason, 0) - before["fallbacks"].get(reason, 0)
            for reason in map(bytes.decode, reasons)
        ]
        return work

    def times(self, runners: list[str], ids: list[int]) -> list[dict[str, Any]]:
        for runner in (STOCK, *runners):
            if runner not in self._times:
                self.load(runner, ids)
        return [self._times[runner] for runner in (STOCK, *runners)]
