"""Times concurrent long requests, and one short one, on vLLM and on llama-server.

Each server first reads the prompts into its prefix cache, and then generates from them. The servers
of a host take turns at both, so that a change in the machine's speed reaches all of them.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
from loopback import Server, serve
from transformers import AutoTokenizer
from vllm_server import cache_tokens, logged_counters, serve_vllm

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
SHORT_TOKENS = 32
# A long greedy reply loops, and a loop's attention is so sharp that it would flatter sparsity.
TEMPERATURE = 0.8
PHRASE_WORDS = 8
# Holds the default load in f32, and lets three servers fit in 24 GB.
CACHE = "--kv-cache-memory-bytes=2304M"
# vLLM's guide asks for both on a CPU.
PRELOAD = f"libtcmalloc_minimal.so.4:{sys.prefix}/lib/libiomp5.so"

Reader = Callable[[str, Server, int, list[int]], None]


class Reply(NamedTuple):
    ms_per_token: float
    text: str


class Round(NamedTuple):
    seconds: float
    replies: list[Reply]

    @property
    def ms_per_token(self) -> float:
        return statistics.mean(reply.ms_per_token for reply in self.replies)


@dataclass
class Entrant:
    name: str
    server: Server
    reading_seconds: float = 0
    long: list[Round] = field(default_factory=list)
    short: list[Round] = field(default_factory=list)


def complete(server: Server, prompt: list[int], tokens: int) -> Reply:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": TEMPERATURE, "ignore_eos": True}
    times, text = [], ""
    for chunk in server.stream("/v1/completions", body):
        times.append(time.monotonic())
        text += chunk["choices"][0]["text"]
    return Reply(1000 * (times[-1] - times[0]) / max(tokens - 1, 1), text)


def generate(server: Server, prompts: list[list[int]], tokens: int) -> Round:
    start = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: complete(server, prompt, tokens), prompts))
    return Round(time.monotonic() - start, replies)


def repeated_share(text: str) -> float:
    """Of a reply's phrases, those that it has said before."""
    words = text.split()
    phrases = [tuple(words[i : i + PHRASE_WORDS]) for i in range(len(words) - PHRASE_WORDS + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0


def send(server: Server, number: signal.Signals) -> None:
    first = psutil.Process(server.process.pid)
    for process in (first, *first.children(recursive=True)):
        process.send_signal(number)


def pause(server: Server) -> None:
    """An idle server's threads spin for a while, so it is stopped between its turns."""
    time.sleep(1)  # a step that follows the last reply would time out
    send(server, signal.SIGSTOP)


def turns(entrants: list[Entrant]) -> Iterator[Entrant]:
    for entrant in entrants:
        send(entrant.server, signal.SIGCONT)
        yield entrant
        pause(entrant.server)


def read_prompt(name: str, server: Server, slot: int, prompt: list[int]) -> None:
    complete(server, prompt, 2)


def share_slots(folder: Path) -> Reader:
    """Only the first llama-server of each cache layout reads the prompts."""

    def read(name: str, server: Server, slot: int, prompt: list[int]) -> None:
        layout = "transposed" if name.endswith("-fa off") else "plain"
        file = f"{layout}{slot}"
        if (folder / file).exists():
            server.request(f"/slots/{slot}?action=restore", {"filename": file})
            return
        if slot:  # a new prompt may start as the first one does
            server.request(f"/slots/{slot}?action=restore", {"filename": f"{layout}0"})
        server.request("/completion", {"prompt": prompt, "n_predict": 2, "id_slot": slot})
        server.request(f"/slots/{slot}?action=save", {"filename": file})

    return read


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"{statistics.median(ordered):.1f} ({ordered[0]:.1f} to {ordered[-1]:.1f})"


def report(entrant: Entrant, first: Entrant, tokens: int) -> None:
    long, server = entrant.long, entrant.server
    repeats = [repeated_share(reply.text) for turn in long for reply in turn.replies]
    figures = {
        "tokens per second": spread(tokens / turn.seconds for turn in long),
        "ms per token": spread(turn.ms_per_token for turn in long),
        "one short request, ms per token": spread(turn.ms_per_token for turn in entrant.short),
        f"that as % of {first.name}'s in the same round": spread(
            100 * own.ms_per_token / theirs.ms_per_token
            for own, theirs in zip(entrant.short, first.short, strict=True)
        ),
        "repeated phrases, %": spread(100 * share for share in repeats),
    }
    if entrant.name.startswith("vLLM"):
        figures["seconds to read the prompts"] = f"{entrant.reading_seconds:.0f}"
        figures["tokens per second with that"] = spread(
            tokens / (entrant.reading_seconds + turn.seconds) for turn in long
        )
        figures["tokens that the cache holds"] = str(cache_tokens(server))
    if "kvskim: rank" in server.log.read_text():
        counters = logged_counters(server)
        figures["bytes read"] = f"{counters['bytes_read'] / counters['bytes_dense']:.1%}"
    print(entrant.name, *(f"  {what}: {it}" for what, it in figures.items()), sep="\n", flush=True)


def compare(
    starts: dict[str, AbstractContextManager[Server]],
    read: Reader,
    prompts: list[list[int]],
    options: argparse.Namespace,
) -> None:
    short = prompts[0][-SHORT_TOKENS:]
    entrants = []
    with ExitStack() as running:
        for name, start in starts.items():
            server = running.enter_context(start)
            running.callback(send, server, signal.SIGCONT)
            complete(server, short, 2)
            pause(server)
            entrants.append(Entrant(name, server))
        for slot, prompt in enumerate([*prompts, short]):
            for own in turns(entrants):
                began = time.monotonic()
                read(own.name, own.server, slot, prompt)
                if prompt is not short:
                    own.reading_seconds += time.monotonic() - began
                    print(f"{own.name}: {own.reading_seconds:.0f} s on prompts", file=sys.stderr)
        for _ in range(options.rounds):
            for own in turns(entrants):
                own.long.append(generate(own.server, prompts, options.new_tokens))
                print(f"{own.name}: a round took {own.long[-1].seconds:.0f} s", file=sys.stderr)
        for _ in range(options.short_rounds):
            for own in turns(entrants):
                own.short.append(generate(own.server, [short], SHORT_TOKENS))
        for own in turns(entrants):
            report(own, entrants[0], len(prompts) * options.new_tokens)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub")
    parser.add_argument("gguf", help="the same model for llama-server")
    parser.add_argument("text", type=Path)
    parser.add_argument("--host", choices=["vllm", "llama"], action="append", help="default: both")
    parser.add_argument("--policy", action="append", help="default: dense and auto")
    parser.add_argument("--requests", type=int, default=4)
    # One past a whole block: vLLM reads a cached prompt's last block again, however full it is.
    parser.add_argument("--tokens", type=int, default=7681, help="in each prompt")
    parser.add_argument("--shared", type=int, default=0, help="tokens that all prompts start with")
    parser.add_argument("--new-tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--short-rounds", type=int, default=21)
    parser.add_argument("--vllm", action="append", default=[], help="an option for vllm serve")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    policies, hosts = options.policy or ["dense", "auto"], options.host or ["vllm", "llama"]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode(options.text.read_text())
    if len(ids) < options.requests * options.tokens:
        sys.exit(f"{options.text} has only {len(ids)} tokens")
    prompts = [ids[i * options.tokens :][: options.tokens] for i in range(options.requests)]
    prompts = [ids[: options.shared] + prompt[options.shared :] for prompt in prompts]
    length = options.tokens + options.new_tokens
    if "vllm" in hosts:
        arguments = [options.model, f"--max-model-len={length}", CACHE]
        starts = {
            f"vLLM {policy}".strip(): serve_vllm(
                policy, *arguments, *options.vllm, LD_PRELOAD=PRELOAD
            )
            for policy in ("", *policies)
        }
        compare(starts, read_prompt, prompts, options)
    if "llama" in hosts:
        slots = options.requests + 1  # so that the short request displaces no prompt
        stock = [str(BIN / "llama-server"), "-m", options.gguf, "-t", str(os.cpu_count())]
        stock += ["-np", str(slots), "-c", str(slots * (length + 1)), "--no-kv-unified"]
        with tempfile.TemporaryDirectory() as folder:
            stock += ["--slot-save-path", folder, "--cache-ram", "0"]
            starts = {
                f"llama-server {own}": serve([str(BIN / "kvskim"), "exec", "-p", own, "--", *stock])
                for own in policies
            }
            starts |= {f"llama-server -fa {on}": serve([*stock, "-fa", on]) for on in ("on", "off")}
            compare(starts, share_slots(Path(folder)), prompts, options)


if __name__ == "__main__":
    main()
