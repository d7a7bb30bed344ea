"""Times concurrent long requests, and one short one, on vLLM, and prints a table as JSON.

Each server first reads the prompts into its prefix cache, and then generates from them. The servers
take turns at both, so that a change in the machine's speed reaches all of them.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from kvskim._eval.measure import share_repeated
from loopback import Server
from transformers import AutoTokenizer
from vllm_server import cache_tokens, serve_vllm

SHORT_TOKENS = 32
# A long greedy reply loops, and a loop's attention is so sharp that it would flatter sparsity.
TEMPERATURE = 0.8
# Holds the default load in f32, and lets three servers fit in 24 GB.
CACHE = "--kv-cache-memory-bytes=2304M"
# vLLM's guide asks for both on a CPU.
PRELOAD = f"libtcmalloc_minimal.so.4:{sys.prefix}/lib/libiomp5.so"


class Reply(NamedTuple):
    ms_per_token: float
    repeated: float


class Round(NamedTuple):
    seconds: float
    replies: list[Reply]


@dataclass
class Entrant:
    name: str
    server: Server
    reading_seconds: float = 0
    long: list[Round] = field(default_factory=list)
    short: list[Reply] = field(default_factory=list)


def complete(server: Server, prompt: list[int], tokens: int) -> Reply:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": TEMPERATURE, "ignore_eos": True}
    times, reply = [], []
    for chunk in server.stream("/v1/completions", body | {"return_token_ids": True}):
        times.append(time.monotonic())
        reply += chunk["choices"][0]["token_ids"]
    return Reply(1000 * (times[-1] - times[0]) / (tokens - 1), share_repeated(reply))


def generate(server: Server, prompts: list[list[int]], tokens: int) -> Round:
    start = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: complete(server, prompt, tokens), prompts))
    return Round(time.monotonic() - start, replies)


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


def column(own: Entrant, stock: Entrant, tokens: int) -> dict[str, str]:
    seconds = median(turn.seconds for turn in own.long)
    pairs = zip(own.short, stock.short, strict=True)
    short = median(ours.ms_per_token / theirs.ms_per_token for ours, theirs in pairs)
    repeated = max(reply.repeated for turn in own.long for reply in turn.replies)
    return {
        "": own.name,
        "Seconds to read the prompts": f"{own.reading_seconds:.0f}",
        "Tokens per second while generating": f"{tokens / seconds:.1f}",
        "The same with the prompts counted": f"{tokens / (seconds + own.reading_seconds):.1f}",
        "Repeated phrases in the worst reply": f"{repeated:.0%}",
        "Tokens that the cache holds": f"{cache_tokens(own.server):,}",
        f"A token's time after a prompt of {SHORT_TOKENS}, over stock's": f"{short:.2f}",
    }


def compare(prompts: list[list[int]], options: argparse.Namespace) -> list[dict[str, str]]:
    short, entrants = prompts[0][-SHORT_TOKENS:], list[Entrant]()
    arguments = [options.model, f"--max-model-len={options.tokens + options.new_tokens}", CACHE]
    with ExitStack() as running:
        for policy in ("", *options.policies):
            start = serve_vllm(policy, *arguments, *options.vllm, LD_PRELOAD=PRELOAD)
            server = running.enter_context(start)
            running.callback(send, server, signal.SIGCONT)
            complete(server, short, 2)
            pause(server)
            entrants.append(Entrant(f"`{policy}`" if policy else "Stock", server))
        for prompt in prompts:
            for own in turns(entrants):
                own.reading_seconds += generate(own.server, [prompt], 2).seconds
                print(f"{own.name}: {own.reading_seconds:.0f} s on prompts", file=sys.stderr)
        for _ in range(options.rounds):
            for own in turns(entrants):
                own.long.append(generate(own.server, prompts, options.new_tokens))
                print(f"{own.name}: a round took {own.long[-1].seconds:.0f} s", file=sys.stderr)
        for _ in range(options.short_rounds):
            for own in turns(entrants):
                own.short.append(complete(own.server, short, SHORT_TOKENS))
        return [column(own, entrants[0], len(prompts) * options.new_tokens) for own in entrants]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("--policies", nargs="+", default=["dense", "auto"])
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
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode(options.text.read_text())
    if len(ids) < options.requests * options.tokens:
        sys.exit(f"{options.text} has only {len(ids)} tokens")
    prompts = [ids[i * options.tokens :][: options.tokens] for i in range(options.requests)]
    prompts = [ids[: options.shared] + prompt[options.shared :] for prompt in prompts]
    columns = compare(prompts, options)
    print(json.dumps([[title, *(own[title] for own in columns)] for title in columns[0]]))


if __name__ == "__main__":
    main()
