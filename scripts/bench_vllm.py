"""Times concurrent long requests, and one short one, on vLLM and on llama-server.

Each server first reads the prompts into its prefix cache. The servers of a host then take turns at
generating, so that a change in the machine's speed reaches all of them.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
from loopback import Server, serve
from transformers import AutoTokenizer
from vllm_server import cache_tokens, logged_counters, serve_vllm

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
SHORT_TOKENS = 32
# vLLM's guide asks for both on a CPU.
PRELOAD = f"libtcmalloc_minimal.so.4:{sys.prefix}/lib/libiomp5.so"

Reader = Callable[[str, Server, list[list[int]]], None]


class Round(NamedTuple):
    tokens_per_second: float
    ms_per_token: float
    short_ms_per_token: float


def reply_times(server: Server, prompt: list[int], tokens: int) -> tuple[float, float]:
    """When the first token came, and the last."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    times = [time.monotonic() for _ in server.stream("/v1/completions", body)]
    return times[0], times[-1]


def generate(server: Server, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """Seconds for all, and the mean milliseconds between a reply's tokens."""
    start = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: reply_times(server, prompt, tokens), prompts))
    gaps = statistics.mean(last - first for first, last in replies) / max(tokens - 1, 1)
    return time.monotonic() - start, 1000 * gaps


def take_round(server: Server, prompts: list[list[int]], short: list[int], tokens: int) -> Round:
    seconds, gap = generate(server, prompts, tokens)
    return Round(len(prompts) * tokens / seconds, gap, generate(server, [short], SHORT_TOKENS)[1])


def send(server: Server, number: signal.Signals) -> None:
    first = psutil.Process(server.process.pid)
    for process in (first, *first.children(recursive=True)):
        process.send_signal(number)


@contextmanager
def awake(server: Server) -> Iterator[None]:
    """An idle server's threads spin for a while, so it is stopped between its turns."""
    send(server, signal.SIGCONT)
    yield
    send(server, signal.SIGSTOP)


def read_prompts(name: str, server: Server, prompts: list[list[int]]) -> None:
    seconds = generate(server, prompts[:1], 2)[0] + generate(server, prompts, 2)[0]
    print(f"{name}: read the prompts in {seconds:.0f} s", flush=True)


def share_slots(folder: Path) -> Reader:
    """Only the first llama-server of each cache layout reads the prompts."""

    def read(name: str, server: Server, prompts: list[list[int]]) -> None:
        layout = "transposed" if name.endswith("-fa off") else "plain"
        for slot, prompt in enumerate([*prompts, prompts[0][-SHORT_TOKENS:]]):
            saved = (folder / f"{layout}{slot}").exists()
            if saved or slot:  # a new prompt may start as the first one does
                source = f"{layout}{slot if saved else 0}"
                server.request(f"/slots/{slot}?action=restore", {"filename": source})
            server.request("/completion", {"prompt": prompt, "n_predict": 2, "id_slot": slot})
            server.request(f"/slots/{slot}?action=save", {"filename": f"{layout}{slot}"})

    return read


def compare(
    starts: dict[str, AbstractContextManager[Server]],
    read: Reader,
    prompts: list[list[int]],
    options: argparse.Namespace,
) -> None:
    short = prompts[0][-SHORT_TOKENS:]
    servers = {}
    rounds: dict[str, list[Round]] = {name: [] for name in starts}
    with ExitStack() as running:
        for name, start in starts.items():
            server = servers[name] = running.enter_context(start)
            running.callback(send, server, signal.SIGCONT)
            with awake(server):
                generate(server, [short], 2)
                read(name, server, prompts)
        for _ in range(options.rounds):
            for name, server in servers.items():
                with awake(server):
                    rounds[name].append(take_round(server, prompts, short, options.new_tokens))
        print("| Server | Tokens per second | ms per token | One short request, ms |")
        for name in servers:
            cells = (
                f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})"
                for own in zip(*rounds[name], strict=True)
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        for name, server in servers.items():
            if name.startswith("vLLM"):
                print(f"{name}: the cache holds {cache_tokens(server)} tokens")
            if "kvskim: rank" in server.log.read_text():
                counters = logged_counters(server)
                print(f"{name}: read {counters['bytes_read'] / counters['bytes_dense']:.1%}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub")
    parser.add_argument("gguf", help="the same model for llama-server")
    parser.add_argument("text", type=Path)
    parser.add_argument("--host", choices=["vllm", "llama"], action="append", help="default: both")
    parser.add_argument("--policy", action="append", help="default: dense and skim")
    parser.add_argument("--requests", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=7680, help="in each prompt")
    parser.add_argument("--shared", type=int, default=0, help="tokens that all prompts start with")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--vllm", action="append", default=[], help="an option for vllm serve")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    policies, hosts = options.policy or ["dense", "skim"], options.host or ["vllm", "llama"]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer.encode(options.text.read_text())
    if len(ids) < options.requests * options.tokens:
        sys.exit(f"{options.text} has only {len(ids)} tokens")
    prompts = [ids[i * options.tokens :][: options.tokens] for i in range(options.requests)]
    prompts = [ids[: options.shared] + prompt[options.shared :] for prompt in prompts]
    length = options.tokens + options.new_tokens
    if "vllm" in hosts:
        arguments = [options.model, f"--max-model-len={length}", "--kv-cache-memory-bytes=3G"]
        starts = {
            f"vLLM {policy}".strip(): serve_vllm(
                policy, *arguments, *options.vllm, LD_PRELOAD=PRELOAD
            )
            for policy in ("", *policies)
        }
        compare(starts, read_prompts, prompts, options)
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
