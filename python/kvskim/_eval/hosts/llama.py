"""llama-server, with a process for each runner.

A request whose prompt is cached but for one token is a decode step, so a reply is forced by one
request for each token. Dense's readings are kept by the cache folder, and go as slot files to the
runners that leave prefill as it is.
"""

import ctypes
import mmap
import os
import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from statistics import median
from time import monotonic
from typing import Any

from ..._arguments import CACHE_BITS, CACHE_TYPES
from ..._counters import Counted, since
from ..._errors import ServerError, UsageError
from ..._native import PREFIX
from ..._servers.llama import LlamaServer, diverging, serve
from ..._servers.llama_chat import LlamaChat
from ..._servers.llama_command import LlamaCommand, with_other_parts
from ..._servers.process import scratch_folder
from ..._text import printable
from ..cases import Context
from ..prediction import Prediction
from ..results import digest
from ..runner import Runner
from .host import MIN_P, TEMPERATURE, TIMED_STEPS, Host, Times

CONTEXT_STEP = 4096  # the server's context is a multiple, so that a longer case rarely changes it
FOLDER_GIGABYTES = 100
CHUNK_TOKENS = 512
# Queries and keys each grow by this, so the control's logits are a millionth larger than dense's.
_NUDGE = {"LLAMA_ARG_YARN_ATTN_FACTOR": "1.0000005"}


def _keeps_own_rows(runner: Runner) -> bool:
    return bool(runner.is_reference or runner.cache_type or runner.policy.rounds_prefill)


class LlamaHost(Host):
    name = "llama.cpp"
    takes_beside = True
    chat: LlamaChat

    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self._command, self._folder = LlamaCommand(options), options.dir
        self.cache_type = self._command.cache_type
        self.packs = self._command.has_16_bit_cache
        threads = options.threads or self._command.value("THREADS", "-t", "--threads")
        self.threads = int(str(threads)) if str(threads).isdigit() else None
        self._context_tokens = CONTEXT_STEP
        self._texts: dict[int, str] = {}
        self._waits: dict[tuple[Runner, int], float] = {}  # for a context that was read cold

    def command(self, policy: str) -> str:
        return printable(shlex.join(["kvskim", "exec", "-p", policy, "--", *self._command.given]))

    def _serve(
        self, runner: Runner, *flags: str, **more: Any
    ) -> AbstractContextManager[LlamaServer]:
        if runner.cache_type:
            flags += ("-ctk", runner.cache_type, "-ctv", runner.cache_type)
            more |= _NUDGE if runner.cache_type == self.cache_type else {}
        policy = None if runner.is_stock else runner.policy.text
        return serve(self._command, policy, self._context_tokens, flags, **more)

    @contextmanager
    def opened(self, runners: list[Runner]) -> Iterator[None]:
        for runner in runners:
            if runner.policy.replays:
                raise UsageError(f"{runner.name} runs only in transformers; use kvskim.evaluate")
            if runner.cache_type and self.cache_type not in CACHE_BITS:
                raise UsageError(f"--beside needs the cache in use to be one of {CACHE_TYPES}")
            if runner.policy.packs and not self.packs:
                raise UsageError("pack takes an f16 or bf16 cache; drop --cache-type")
        for runner in runners:  # a refusal would otherwise show only after dense's long run
            if runner.is_lossy:
                with self._serve(runner) as server:
                    server.complete([0, 1])
        with self._serve(Runner.reference()) as self._server:
            self.chat, self.limit = LlamaChat(self._server, fixed_date=True), self._server.limit
            self.model = printable(Path(self._server.properties["model_path"]).name)
            self._server.complete([0, 1])
            yield

    def prepare(self, contexts: list[Context]) -> str:
        needed = max(len(own.tokens) + max(own.reserve, 2 * TIMED_STEPS) for own in contexts)
        self._context_tokens = min(-(-needed // CONTEXT_STEP) * CONTEXT_STEP, self.limit)
        mapped = Path(f"/proc/{self._server.pid}/maps").read_text(errors="surrogateescape")
        code = [line.split(maxsplit=5)[-1] for line in mapped.splitlines() if " r-xp " in line]
        named = {*code, *self._command.words, self._server.properties["model_path"]}
        paths = {part for name in named for part in with_other_parts(Path(name))}
        found = [path.stat() for path in sorted(paths) if os.path.isfile(path)]
        files = [(own.st_ino, own.st_size, own.st_mtime_ns) for own in found]
        prefixes = ("GGML_", "LLAMA_", "KVSKIM_KERNELS", "KVSKIM_WEIGHTS")
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        return repr((self._command.words, files, variables, self._context_tokens))

    # ---- Readings ----

    @cached_property
    def _slots(self) -> Path:
        return self.enter_context(scratch_folder(self._folder))

    def _slot_file(self, context: Context) -> Path:
        return self._slots / digest(context.tokens)

    def _save_readings(self, contexts: list[Context]) -> None:
        if missing := [own for own in contexts if not self._slot_file(own).exists()]:
            with self.running(Runner.reference(), missing):
                for context in missing:
                    self.load(context)

    def _transposed(self, context: Context) -> str | None:
        """The reading for a server without flash attention, which keeps V transposed."""
        copy = shutil.copyfile(self._slot_file(context), self._slots / "transposed")
        lay_out = ctypes.CDLL(str(PREFIX / "lib/kvskim/libkvskim-attach.so")).kvskim_lay_out_values
        lay_out.restype = ctypes.c_bool
        with copy.open("r+b") as file, mmap.mmap(file.fileno(), 0) as rows:
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(rows)))
            return copy.name if lay_out(start, ctypes.c_size_t(len(rows)), True) else None

    def _has_plain_attention(self, context: Context) -> bool:
        return self.packs and self._transposed(context) is not None

    @contextmanager
    def _started(self, runner: Runner, restores: bool, flash: bool) -> Iterator[None]:
        kept = ["--cache-dir", str(self._folder), "--cache-size", str(FOLDER_GIGABYTES)]
        folder = [] if restores or runner.policy.scores_every_query else kept
        flags = ["-fa", "on" if flash else "off"] * runner.is_stock
        with self._serve(runner, *flags, folder_options=folder, slots=self._slots) as self._server:
            self.chat.server = self._server
            self._runner, self._restores, self._flash = runner, restores, flash
            yield

    @contextmanager
    def running(self, runner: Runner, contexts: list[Context]) -> Iterator[None]:
        restores = not (_keeps_own_rows(runner) or runner.policy.scores_every_query)
        if restores:
            self._save_readings(contexts)
        # Stock's flash attention is much slower on short batches.
        flash = not (runner.is_stock and self._has_plain_attention(contexts[0]))
        with self._started(runner, restores, flash):
            yield

    def _read(self, context: Context) -> float:
        start = monotonic()
        self._server.complete(context.tokens, cache_prompt=False)
        return monotonic() - start

    def load(self, context: Context) -> None:
        self._context, self._restores_each_case = context.tokens, False
        self._saved = self._slot_file(context).name if self._flash else self._transposed(context)
        if self._restores:
            self._server.slot("restore", str(self._saved))
            return
        before, seconds = self.counters(), self._read(context)
        if not since(before, self.counters())["reused_tokens"]:
            self._waits[self._runner, id(context)] = seconds
        if self._runner.is_reference:
            self._server.slot("save", str(self._saved))

    # ---- Cases ----

    def _send(self, **options: Any) -> Any:
        reply = self._server.complete(self._prompt, **options)
        # If a recurrent or sliding layer made it read the context again, restoring is sooner.
        read_again = reply["timings"]["cache_n"] < len(self._context)
        has_file = self._restores or self._runner.is_reference
        self._restores_each_case |= read_again and has_file and not self._runner.policy.evicts
        return reply

    def begin(self, question: list[int]) -> None:
        policy, context = self._runner.policy, self._context
        self._prompt = context + question
        if self._restores_each_case:
            self._server.slot("restore", str(self._saved))
        rewinds = policy.evicts and not policy.scores_every_query
        if rewinds:  # so that its scorer sees the last queries, and rows are chosen afresh
            self._server.complete(diverging(context, max(len(context) - policy.scored_queries, 0)))
        if question or rewinds:
            self._send(cache_prompt=not policy.scores_every_query)

    def _is_text(self, token: int) -> bool:
        if token not in self._texts:
            self._texts[token] = self.chat.decode([token])
        return "\ufffd" not in self._texts[token]

    def _step(self, token: int, top: int, following: int | None) -> Prediction:
        """The server also tells the probability of the token that it picks."""
        self._prompt.append(token)
        known = following is not None and self._is_text(following)
        picking = self._server.picking(following if known else None)
        (picked,) = self._send(n_probs=top, **picking)["completion_probabilities"]
        listed = picked["top_logprobs"]
        if any(own["logprob"] is None for own in listed):
            raise ServerError("the model's logits are not finite")
        top_logs = {own["id"]: own["logprob"] for own in listed}
        # A control token has no text.
        return Prediction(top_logs, not listed[0]["bytes"], picked["logprob"] if known else None)

    def _feed(self, tokens: list[int]) -> None:
        for token in tokens:
            self._prompt.append(token)
            self._send()

    def predict(self, fed: list[int], first: int, free: int, top: int) -> Iterator[Prediction]:
        self._feed(fed[:first])
        for token, following in zip(fed[first:], [*fed[first + 1 :], None], strict=True):
            yield (latest := self._step(token, top, following))
        for _ in range(free):
            yield (latest := self._step(latest.likeliest, top, None))

    def sample(self, fed: list[int], count: int, seed: int) -> list[int]:
        self._feed(fed[:-1])
        drawing = {"samplers": ["min_p", "temperature"], "min_p": MIN_P, "temperature": TEMPERATURE}
        drawing |= {"n_predict": count, "seed": seed, "ignore_eos": True, "return_tokens": True}
        drawing["logit_bias"] = []
        return list(self._server.complete(self._prompt + fed[-1:], **drawing)["tokens"])

    def counters(self) -> Counted:
        return self._server.counters()

    # ---- Times ----

    def _timed(self, prompt: list[int]) -> dict[str, float]:
        before = self.counters()
        timings = self._server.complete(prompt)["timings"]
        tokens, counted = timings["prompt_n"], since(before, self.counters())
        times = {"tokens": tokens, "ms_per_token": timings["prompt_ms"] / tokens}
        if counted:
            times["attention_ms"] = 1e3 * counted["attention_seconds"] / tokens
        return times

    def _time_steps(self, prompt: list[int]) -> tuple[dict[str, float], bool]:
        """Also tells whether the cache could be cut. The last tokens are read again, for a scorer,
        and so that restored rows are packed. The first step may choose rows, and is left out."""
        kept = max(len(prompt) - 8, 0)
        cut = self._server.complete(diverging(prompt, kept))["timings"]["cache_n"] == kept
        self._server.complete(prompt)
        fed = (prompt * TIMED_STEPS)[: TIMED_STEPS + 1]
        steps = [self._timed(prompt + fed[: i + 1]) for i in range(len(fed))][1:]
        medians = {key: median(own[key] for own in steps) for key in steps[0]}
        return medians | {"tokens": len(prompt)}, cut

    def _time(self, runner: Runner, context: Context, flash: bool) -> Times:
        """Each depth is half the last. A cache that cannot be cut is timed at its full length."""
        tokens, chunk = context.tokens, min(len(context.tokens) // 4, CHUNK_TOKENS)
        with self._started(runner, True, flash):
            self.load(context)
            point, cut = self._time_steps(tokens)
            times, held, prefill = [point], self.counters(), {}
            if chunk >= 8:
                self._server.complete(diverging(tokens, len(tokens) - chunk))
                prefill = self._timed(tokens)
            for depth in (len(tokens) >> i for i in (1, 2, 3)):
                if depth > 400 and cut:
                    point, cut = self._time_steps(tokens[:depth])
                    times.append(point)
        memory = held["bytes_resident"] + held["bytes_index"] if held else None
        return {"bytes_resident": memory, "times": times, "prefill": prefill}

    def time(self, runner: Runner, context: Context) -> Times:
        self._save_readings([context])
        best = self._time(runner, context, flash=True)
        if runner.is_stock and self._has_plain_attention(context):
            other = self._time(runner, context, flash=False)
            pairs = zip(
                [best["prefill"], *best["times"]], [other["prefill"], *other["times"]], strict=False
            )
            for own, plain in pairs:
                if own and plain["ms_per_token"] < own["ms_per_token"]:
                    own |= plain
        if _keeps_own_rows(runner):
            best["wait"] = self._waits.get((runner, id(context)))
            with self._started(runner, restores=False, flash=True):
                best["wait_restarted"] = self._read(context)
        return best
