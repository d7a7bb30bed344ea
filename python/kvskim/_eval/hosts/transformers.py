"""A transformers model in this process. Each runner reads the contexts itself, and nothing is kept,
since a model in memory has no fingerprint."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ..._counters import Counted
from ..._errors import ArgumentError, UnsupportedError
from ..._transformers.cache import StoredCache, has_recurrent_layers
from ..._transformers.chat import TokenizerChat, type_name, vocabulary_of
from ..._transformers.model import attach, decoder_of, detach, settings_of
from ..._transformers.wrappers import cache_argument
from ..cases import Context
from ..prediction import Prediction
from ..runner import Runner
from .host import MIN_P, TEMPERATURE, TIMED_STEPS, Host, Times

BATCH_TOKENS = 64  # each has a row of logits


class TransformersHost(Host):
    name = "transformers"
    chat: TokenizerChat

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.chat, decoder = TokenizerChat(tokenizer, "\nAnswer:"), decoder_of(model)
        if hasattr(decoder, "_setup_cache"):
            raise UnsupportedError(
                f"{type(model).__name__} keeps states outside its cache, so it cannot go back"
            )
        if tokenizer.vocab_size > (known := vocabulary_of(model)):
            raise ArgumentError(
                f"the tokenizer has {tokenizer.vocab_size} tokens, and the model {known}"
            )
        self._model, self._tokenizer = model, tokenizer
        self.model = (model.name_or_path or type(model).__name__).rstrip("/").rpartition("/")[2]
        self.cache_type, self.threads = type_name(str(model.dtype)), torch.get_num_threads()
        self.limit = getattr(decoder.config, "max_position_embeddings", None) or 1 << 30
        # Some of these lose their state in a later pass of several tokens.
        self._recurrent = has_recurrent_layers(decoder.config)
        ends = model.generation_config.eos_token_id
        listed = ends if isinstance(ends, list) else [ends]
        self._ends = self.chat.ends | {token for token in listed if token is not None}

    @contextmanager
    def opened(self, runners: list[Runner]) -> Iterator[None]:
        trial = Context("trial", self.chat.encode("One, two, three."))
        for runner in runners:
            with self.running(runner, [trial]):
                self.load(trial)
                self.begin([])
                self._feed(self._cache, trial.tokens[:1], 1)
        yield

    @contextmanager
    def running(self, runner: Runner, contexts: list[Context]) -> Iterator[None]:
        self._runner = runner
        if runner.is_stock:
            detach(self._model)
        else:
            attach(self._model, runner.policy.text, runner.scorer, self._tokenizer)
        yield

    def _feed(self, cache: DynamicCache | None, ids: list[int], outputs: int) -> torch.Tensor:
        inputs = torch.tensor([ids], device=self._model.device)
        named = {cache_argument(decoder_of(self._model)): cache}
        logits = self._model(inputs, use_cache=True, logits_to_keep=max(outputs, 1), **named).logits
        return logits[0, logits.shape[1] - outputs :].float().cpu()  # type: ignore[no-any-return]

    def load(self, context: Context) -> None:
        self._cache: DynamicCache | None = None
        self._unasked: DynamicCache | None = None  # after an eviction that knew of no question
        if self._runner.is_stock:
            self._context = DynamicCache(config=decoder_of(self._model).config)
        else:
            self._context = StoredCache.adopt(DynamicCache(), settings_of(self._model))
            self._context.begin_prefill()
        self._feed(self._context, context.tokens, 1)

    def _after(self, question: list[int]) -> DynamicCache:
        cache = copy.deepcopy(self._context)
        for part in (
            [[token] for token in question] if self._recurrent else filter(None, [question])
        ):
            self._feed(cache, part, 0)
        if isinstance(cache, StoredCache):
            cache.end_prefill()
        return cache

    def begin(self, question: list[int]) -> None:
        self._cache = None
        if not question and self._unasked is None:
            self._unasked = self._after([])
        self._cache = self._after(question) if question else copy.deepcopy(self._unasked)

    def _steps(self, fed: list[int]) -> Iterator[torch.Tensor]:
        """Exact attention gives the same for several tokens at once. The first is still a step,
        for the counters."""
        size = 1 if self._runner.policy.lossy or self._recurrent else BATCH_TOKENS
        for part in (fed[:1], *(fed[i : i + size] for i in range(1, len(fed), size))):
            yield from self._feed(self._cache, part, len(part))

    def _prediction(self, logits: torch.Tensor, top: int, following: list[int]) -> Prediction:
        logs = logits.double().log_softmax(0)
        values, ids = (own.tolist() for own in logs.topk(min(top, len(logs))))
        fed = logs[following[0]].item() if following else None
        return Prediction(dict(zip(ids, values, strict=True)), ids[0] in self._ends, fed)

    def predict(self, fed: list[int], first: int, free: int, top: int) -> Iterator[Prediction]:
        for i, logits in enumerate(self._steps(fed)):
            if i >= first:
                yield (latest := self._prediction(logits, top, fed[i + 1 : i + 2]))
        for _ in range(free):
            (logits,) = self._steps([latest.likeliest])
            yield (latest := self._prediction(logits, top, []))

    def sample(self, fed: list[int], count: int, seed: int) -> list[int]:
        generator, reply = torch.Generator().manual_seed(seed), list[int]()
        while len(reply) < count:
            *_, logits = self._steps(reply[-1:] or fed)
            logits[list(self._ends)] = -torch.inf
            weights = (logits - logits.max()).exp()
            weights = weights.where(weights >= MIN_P, 0) ** (1 / TEMPERATURE)
            reply.append(int(weights.multinomial(1, generator=generator)))
        return reply

    def counters(self) -> Counted:
        return {} if self._runner.is_stock else dict(settings_of(self._model).counters())

    def time(self, runner: Runner, context: Context) -> Times:
        tokens, ms = len(context.tokens), []
        with self.running(runner, [context]):
            start = time.perf_counter()
            self.load(context)
            prefill = 1e3 * (time.perf_counter() - start) / tokens
            self.begin([])
            for token in context.tokens[-TIMED_STEPS - 1 :]:
                start = time.perf_counter()
                self._feed(self._cache, [token], 1)
                ms.append(1e3 * (time.perf_counter() - start))
        return {
            "bytes_resident": self.counters().get("bytes_resident"),
            "times": [{"tokens": tokens, "ms_per_token": median(ms)}],
            "prefill": {"tokens": tokens, "ms_per_token": prefill},
        }
