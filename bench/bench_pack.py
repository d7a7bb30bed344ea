"""Measures the cache's memory, the prompt's time and decode attention in llama-server under pack.

The servers take turns, at each batch of one long prompt and then at generating. A policy's cache is
all that its server holds beyond what dense's does apart from its f16 cache.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loopback import Server, serve

BUILD = Path(__file__).resolve().parent.parent / "build"
BATCH, ROUNDS, REPLY_TOKENS = 512, 7, 24
STATS_SECONDS = 1.2  # `kvskim exec` writes the counters once a second


@dataclass
class Run:
    server: Server
    stats_path: Path
    prompt_seconds: float = 0
    attention: list[float] = field(default_factory=list)  # seconds for a token, in each round
    whole: list[float] = field(default_factory=list)

    def stats(self) -> Any:
        return json.loads(self.stats_path.read_text())

    def complete(self, tokens: list[int], count: int) -> Any:
        body = {"prompt": tokens, "n_predict": count, "ignore_eos": True, "seed": 1}
        return self.server.request("/completion", body)["timings"]


def read_prompt(runs: list[Run], tokens: list[int]) -> None:
    for end in range(BATCH, len(tokens) + BATCH, BATCH):
        for run in runs:
            run.prompt_seconds += run.complete(tokens[:end], 1)["prompt_ms"] / 1e3


def generate(runs: list[Run], text: list[int], length: int) -> None:
    """Each round adds one token of the text, so that all of its work is decode steps."""
    for run in runs:
        run.complete(text[: length + 1], 2)
    for added in range(2, ROUNDS + 2):
        time.sleep(STATS_SECONDS)
        before = [run.stats() for run in runs]
        for run in runs:
            timings = run.complete(text[: length + added], REPLY_TOKENS)
            run.whole.append(timings["predicted_per_token_ms"] / 1e3)
        time.sleep(STATS_SECONDS)
        for run, old in zip(runs, before, strict=True):
            new = run.stats()
            seconds = new["attention_seconds"] - old["attention_seconds"]
            run.attention.append(seconds / (new["decode_tokens"] - old["decode_tokens"]))


def report(name: str, run: Run, dense: Run, restored: bool) -> None:
    stats, full = run.stats(), dense.stats()["bytes_resident"]
    own, base = run.server.memory(), dense.server.memory()
    speed = statistics.median(a / b for a, b in zip(dense.attention, run.attention, strict=True))
    print(f"\n{name}")
    if not restored:  # or else only one server has used the memory for a prompt's batches
        share = 1 + (own.resident - base.resident) / full
        print(f"  cache      {share:.1%} of {full / 1e6:.0f} MB")
        print(f"  peak       {1 + (own.peak - base.peak) / full:.1%}")
        ratio = run.prompt_seconds / dense.prompt_seconds
        print(f"  prompt     {run.prompt_seconds:.1f} s, {ratio:.2f} of dense's")
    print(
        f"  attention  {statistics.median(run.attention) * 1e3:.2f} ms a token, {speed:.2f}x dense"
    )
    print(f"  token      {statistics.median(run.whole) * 1e3:.1f} ms")
    print(f"  read       {stats['bytes_read'] / stats['bytes_dense']:.1%} of dense's bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=8192, help="of the cache, a multiple of 256")
    parser.add_argument("--policy", action="append")
    parser.add_argument(
        "--restore", action="store_true", help="only the last policy reads the prompt"
    )
    arguments = parser.parse_args()
    names = ["dense", *(arguments.policy or ["pack", "pack,skip=0"])]
    length = arguments.tokens - ROUNDS - REPLY_TOKENS - 8

    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir=BUILD)))
        stock: list[str | Path] = [BUILD / "bin" / "llama-server", "-m", arguments.model]
        stock += ["-c", str(arguments.tokens), "-np", "1", "--slot-save-path", folder]
        runs = []
        for number, name in enumerate(names):
            stats_path = folder / f"{number}.json"
            under = ["exec", "-p", name, "--stats", str(stats_path), "--"]
            server = running.enter_context(serve([BUILD / "bin" / "kvskim", *under, *stock]))
            runs.append(Run(server, stats_path))
        body = {"content": arguments.file.read_text()}
        for run in runs:  # each, since that takes memory
            text = run.server.request("/tokenize", body)["tokens"]
        if len(text) < arguments.tokens:
            parser.error(f"{arguments.file} is too short for {arguments.tokens} tokens")
        read_prompt(runs[-1:] if arguments.restore else runs, text[:length])
        for run in runs[::-1] if arguments.restore else []:
            action = "save" if run is runs[-1] else "restore"
            run.server.request(f"/slots/0?action={action}", {"filename": "prompt"})
        generate(runs, text, length)
        for name, run in zip(names, runs, strict=True):
            report(name, run, runs[0], arguments.restore)


if __name__ == "__main__":
    main()
