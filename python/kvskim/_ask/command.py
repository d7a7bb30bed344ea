"""kvskim ask: answers questions about a document."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from tqdm import tqdm

from .._chat import shared_start
from .._counters import Counted, since
from .._errors import ArgumentError
from .._servers.llama import GREEDY, LlamaServer, diverging, serve
from .._servers.llama_chat import LlamaChat
from .._servers.llama_command import LlamaCommand
from .._text import STANDARD_INPUT, name_of
from . import report
from .options import parse, read_document

ANSWER_TOKENS, CONVERSATION_TOKENS = 256, 8192
LONGEST_GUESS = 1 << 15  # a larger cache is made only for tokens that were counted


class Asking:
    def __init__(self, options: Namespace) -> None:
        self._options, self._command = options, LlamaCommand(options)
        self._document = read_document(options.file)
        self._name = "the files" if len(options.file) > 1 else name_of(options.file[0])
        self._answer_tokens: int = options.tokens or ANSWER_TOKENS
        self._wanted = self._answer_tokens + CONVERSATION_TOKENS * options.interactive
        # Most text has over three bytes for each token. A wrong guess costs a restart.
        question = max(options.question, key=len, default="")
        guess = len((question + self._document).encode()) // 3
        self._context = min(guess + 512 + self._wanted, LONGEST_GUESS)
        self._conversation: list[int] = []

    def _start_counting(self, counted: Counted) -> None:
        """For the next answer, whose document may be read before the question is typed."""
        self._counted, self._seconds, self._computed = counted, 0.0, 0

    @contextmanager
    def _serve(self, policy: str | None, *flags: str, keeps: bool = False) -> Iterator[LlamaServer]:
        folder = self._options.cache_dir
        kept = ["--cache-dir", folder] if folder and keeps else []
        with serve(self._command, policy, self._context, flags, kept) as server:
            self._start_counting(server.counters())
            yield server

    def _prompt(self, question: str) -> list[int]:
        chat = self._chat
        return chat.opening + chat.encode(f"{self._document}\n\n{question}") + chat.closing

    def _plan(self, server: LlamaServer) -> int:
        """Makes the prompts, and returns the context that they need."""
        options, limit = self._options, server.limit
        self._chat = chat = LlamaChat(server)
        chat.refuse_endless(self._document, self._name, limit)
        self._turn = chat.between_turns() if options.interactive else []
        self._prompts = [*map(self._prompt, options.question)]
        bare = chat.opening + chat.encode(self._document)
        # The last token may merge with what follows, and a scorer needs its window of queries.
        self._shared = shared_start(bare[: -1 - options.policy.scored_queries], *self._prompts)
        longest = max(map(len, [bare, *self._prompts]))
        if limit - longest < (options.tokens or 1):
            raise ArgumentError(
                f"{self._name} and the question take {longest} tokens, and the model's context "
                f"holds {limit}" + f": -n can be at most {limit - longest}" * (longest < limit)
            )
        return min(longest + self._wanted, limit)

    def _events(self, server: LlamaServer, prompt: list[int], **options: Any) -> Iterator[Any]:
        """Shows the progress of reading, and passes on the rest."""
        body = {"prompt": prompt, "cache_prompt": True, "return_progress": True} | GREEDY | options
        what = f"Reading under {server.policy or 'stock'}"
        with tqdm(desc=what, total=len(prompt), unit=" tokens", leave=False, disable=None) as bar:
            for event in server.events("/completion", body):
                if "prompt_progress" in event:
                    bar.update(event["prompt_progress"]["processed"] - bar.n)
                else:
                    bar.close()
                    yield event

    def _read_document(self, server: LlamaServer, prompt: list[int]) -> None:
        """As a prompt of its own, so that a hybrid model gets a checkpoint to go back to, and a
        question is read alike whichever came before it."""
        if self._shared and not self._seconds:
            start = diverging(prompt, len(self._shared))
            *_, last = self._events(server, start, **server.picking())
            self._seconds += last["timings"]["prompt_ms"] / 1e3
            self._computed += last["timings"]["prompt_n"] - (len(start) - len(self._shared))

    def _answer(
        self, server: LlamaServer, prompt: list[int], shown: bool = False, follows: bool = False
    ) -> report.Run:
        options = self._options
        sampling = {"samplers": ["temperature"], "temperature": options.temperature}
        wanted: dict[str, Any] = sampling if options.temperature else {}
        wanted["n_predict"] = min(self._answer_tokens, self._context - len(prompt))
        wanted["cache_prompt"] = follows or not options.policy.scores_every_query
        if not follows:
            self._read_document(server, prompt)
        answer = ""
        for last in self._events(server, prompt, **wanted):
            answer += last["content"]
            if shown:
                print(last["content"], end="\n" if last["stop"] else "", flush=True)
        timings, counted = last["timings"], server.counters()
        stats, seconds = since(self._counted, counted), self._seconds
        computed = self._computed + timings["prompt_n"] - stats.get("reused_tokens", 0)
        self._start_counting(counted)
        run = {
            "answer": answer,
            "answer_tokens": timings["predicted_n"] - (last["stop_type"] == "eos"),
            "cut_short": last["stop_type"] == "limit",
            "ms_per_token": timings["predicted_ms"] / max(timings["predicted_n"] - 1, 1),
            "prompt_seconds": seconds + timings["prompt_ms"] / 1e3,
            "answer_seconds": timings["predicted_ms"] / 1e3,
            "prompt_tokens": len(prompt),
            "reused_tokens": max(len(prompt) - computed, 0),
        }
        if not server.policy:
            return run | {"cache_bytes": server.slot("save", "size")["n_written"]}
        held = stats["bytes_resident"] + stats["bytes_index"]
        return {"policy": server.policy, **run, "cache_bytes": held, "stats": stats}

    def _ask(self, server: LlamaServer, prompt: list[int], follows: bool = False) -> report.Run:
        run = self._answer(server, prompt, not self._options.json, follows)
        self._conversation = prompt + self._chat.encode(run["answer"])
        report.print_run(run)
        if self._options.json and not self._options.compare:
            print(json.dumps(run, indent=2), flush=True)
        return run

    def _follow_up(self, server: LlamaServer, question: str) -> None:
        chat = self._chat
        if self._conversation:
            prompt = self._conversation + self._turn + chat.encode(question) + chat.closing
            if self._context - len(prompt) >= self._answer_tokens:
                self._ask(server, prompt, follows=True)
                return
            _say("the context is full, so the earlier questions are left out")
        prompt = self._prompt(question)
        if self._context - len(prompt) >= (self._options.tokens or 1):
            self._ask(server, prompt)
        else:
            _say("that question is too long for the context")

    def _converse(self, server: LlamaServer, keyboard: BinaryIO) -> None:
        if not self._prompts:
            self._read_document(server, self._prompt(""))
        print("Ask a question, or end with Ctrl-D.", file=sys.stderr)
        while True:
            print("> ", end="", file=sys.stderr, flush=True)
            if not (line := keyboard.readline()):
                break
            try:
                if question := line.decode().rstrip("\r\n").strip():
                    self._follow_up(server, question)
            except UnicodeDecodeError:
                _say("the question is not UTF-8 text")
        print(file=sys.stderr)

    def _compare(self, first: report.Run) -> None:
        policy, (prompt,) = first["policy"], self._prompts
        others = []
        if policy != "dense":
            with self._serve("dense") as server:
                others.append(self._answer(server, prompt))
        # Quantised values need flash attention.
        plain = [] if self._command.has_16_bit_cache else ["-ctv", "f16"]
        for flags in (["-fa", "on"], ["-fa", "off", *plain]):
            with self._serve(None, *flags) as server:
                others.append({"stock": " ".join(flags[:2])} | self._answer(server, prompt))
        if self._options.cache_dir:
            with self._serve(policy, keeps=True) as server:
                others.append(self._answer(server, prompt) | {"restarted": True})
        report.print_comparison(first, others)
        if self._options.json:
            print(json.dumps(first | {"compare": others}, indent=2))

    def run(self, keyboard: BinaryIO | None) -> None:
        options, runs = self._options, None
        if options.policy.scores_every_query and (options.cache_dir or len(options.question) > 1):
            _say("this policy scores by every query, so each question reads the document again")
        while runs is None:
            with self._serve(options.policy.text, keeps=True) as server:
                self._context = self._plan(server)
                if self._context <= server.context:
                    server.pass_on_messages()
                    runs = [self._ask(server, prompt) for prompt in self._prompts]
                    if keyboard:
                        self._converse(server, keyboard)
        server.pass_on_messages()
        if options.compare:
            self._compare(runs[0])


def _say(message: str) -> None:
    print(f"kvskim: {message}", file=sys.stderr)


def main(words: list[str]) -> None:
    options = parse(words)
    asking = Asking(options)
    if not options.interactive or STANDARD_INPUT not in options.file:
        asking.run(sys.stdin.buffer if options.interactive else None)
        return
    try:
        terminal = open("/dev/tty", "rb")  # noqa: SIM115
    except OSError as error:
        raise ArgumentError(
            f"-i needs a terminal when the document is standard input: {error.strerror}"
        ) from None
    with terminal:
        asking.run(terminal)
