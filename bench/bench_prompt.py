"""Measures the wait, a token and the memory along one long prompt, and prints them as JSON.

Stock llama-server, kvskim's policies and any other server take turns at each piece of the prompt,
and a length's wait is the sum of its pieces. Only a build's best setting counts, so one stops
reading once another has led it on three pieces running and in the sum. Its tokens are still timed,
on the leader's rows, so a peer's settings must share a cache type. At the end each policy is
restarted on its cache folder.
Memory is what a server holds beyond the same one with next to no context, so without the weights.
"""

import argparse
import ctypes
import json
import mmap
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from loopback import Server, serve

BUILD = Path(__file__).resolve().parent.parent / "build"
SERVER, KVSKIM = str(BUILD / "bin" / "llama-server"), str(BUILD / "bin" / "kvskim")
BATCH, PIECE, LOSING_PIECES, STEPS, QUESTION, ROOM = 512, 2048, 3, 21, 32, 256
STOCK, ATTENTION_ALONE = "stock", "attention alone"
Point = dict[str, Any]


@dataclass
class Run:
    build: str  # whose settings compete
    options: str
    command: list[str]
    server: Server = field(init=False)
    bare_bytes: int = 0
    pieces: list[float] = field(default_factory=list)
    reads: bool = True

    @contextmanager
    def started(self, model: Path, tokens: int) -> Iterator[None]:
        common = ["-m", str(model), "-c", str(tokens + ROOM), "-np", "1", "--cache-ram", "0"]
        with serve(self.command + common) as self.server:
            yield

    def read(self, tokens: list[int], most: int) -> float:
        body = {"prompt": tokens, "n_predict": 1, "cache_prompt": True, "temperature": 0}
        # A server fails a reply that is part of a character, so it must repeat the first word.
        body["logit_bias"] = [[tokens[0], 100]]
        timings = self.server.request("/completion", body)["timings"]
        if timings["prompt_n"] > most:
            raise RuntimeError(f"{self.command} read {timings['prompt_n']} tokens, and not {most}")
        return float(timings["prompt_ms"]) / 1e3

    def measured(self, prompt: list[int], reply: list[int], wait: float | None) -> Point:
        """The reply is fed, since a lossy policy's work depends on the text."""
        steps = [self.read(prompt + reply[: i + 1], 1) for i in range(STEPS)]
        point: Point = {"build": self.build, "options": self.options, "tokens": len(prompt)}
        point |= {"wait": wait, "token": median(steps)}
        point["memory"] = self.server.memory().resident - self.bare_bytes
        print(point, file=sys.stderr, flush=True)
        return point

    def trails(self, other: "Run") -> bool:
        return (
            self.build == other.build
            and len(self.pieces) > LOSING_PIECES  # the first says little of depth
            and all(self.pieces[i] > other.pieces[i] for i in range(-LOSING_PIECES, 0))
            and sum(self.pieces) > sum(other.pieces)
        )

    def follow(self, leader: "Run", slot: Path) -> None:
        """Without flash attention, a server keeps V transposed."""
        leader.server.request("/slots/0?action=save", {"filename": slot.name})
        if self.build == STOCK:
            attach = ctypes.CDLL(str(BUILD / "lib/kvskim/libkvskim-attach.so"))
            with slot.open("r+b") as file, mmap.mmap(file.fileno(), 0) as rows:
                start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(rows)))
                size = ctypes.c_size_t(len(rows))
                attach.kvskim_lay_out_values(start, size, "-fa off" in self.options)
        self.server.request("/slots/0?action=restore", {"filename": slot.name})
        slot.unlink()


def climb(
    runs: list[Run], text: list[int], reply: list[int], apart: int, slot: Path
) -> Iterator[Point]:
    for end in (BATCH, 2 * BATCH, *range(PIECE, len(text) + 1, PIECE)):
        readers = [run for run in runs if run.reads]
        for run in readers:
            run.pieces.append(run.read(text[:end], PIECE))
            os.sync()  # or its cache folder would be written in another's turn
        print(end, [round(run.pieces[-1], 1) for run in readers], file=sys.stderr, flush=True)
        for run in runs if end.bit_count() == 1 or end == len(text) else []:
            if run.reads:
                yield run.measured(text[:end], reply, sum(run.pieces))
            elif run.build != ATTENTION_ALONE:
                run.follow(next(own for own in readers if own.build == run.build), slot)
                yield run.measured(text[:end], reply, None)
        for run in readers:
            has_ended = run.build == ATTENTION_ALONE and end >= apart
            run.reads = not has_ended and not any(map(run.trails, readers))
            if has_ended:
                run.server.process.terminate()  # for its memory


def drop_from_page_cache(folder: Path) -> int:
    """Returns the bytes on disk."""
    files = list(folder.glob("*/*.kv"))
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_blocks * 512 for path in files)


def measure(arguments: argparse.Namespace, scratch: Path) -> Iterator[Point]:
    stocks = arguments.stock or ["-fa on", "-fa off"]
    folders = {own: scratch / str(i) for i, own in enumerate(arguments.policy or ["dense", "auto"])}
    slots = ["--slot-save-path", str(scratch)]
    runs = [Run(STOCK, own, [SERVER, *shlex.split(own), *slots]) for own in stocks]
    for words in map(shlex.split, arguments.peer):
        runs.append(Run(Path(words[0]).name, shlex.join(words[1:]), words + slots))
    alone = ["env", "KVSKIM_WEIGHTS=0", KVSKIM, "exec", "--", SERVER, *shlex.split(stocks[0])]
    runs.append(Run(ATTENTION_ALONE, stocks[0], alone))
    for policy, folder in folders.items():
        runs.append(
            Run(
                policy, "", [KVSKIM, "exec", "-p", policy, "--cache-dir", str(folder), "--", SERVER]
            )
        )

    with runs[0].started(arguments.model, 0):
        body = {"content": arguments.file.read_text()}
        tokens = runs[0].server.request("/tokenize", body)["tokens"]
    text, rest = tokens[: arguments.tokens], tokens[arguments.tokens :]
    if len(rest) < QUESTION + STEPS:
        sys.exit(f"{arguments.file} is too short for {arguments.tokens} tokens")
    question, reply = rest[:QUESTION], rest[QUESTION:]
    with ExitStack() as running:
        for run in runs:
            with run.started(arguments.model, 0):
                run.read(question, QUESTION)
                run.bare_bytes = run.server.memory().resident
            running.enter_context(run.started(arguments.model, len(text)))
            run.read(question, QUESTION)  # so that its weights are in memory
        yield from climb(runs, text, reply, arguments.apart, scratch / "slot")
    for run in runs[-len(folders) :]:
        run.options, disk = "restarted", drop_from_page_cache(folders[run.build])
        with run.started(arguments.model, len(text)):
            start = time.monotonic()
            run.read(text + question, len(text) + QUESTION)
            yield run.measured(text + question, reply, time.monotonic() - start) | {"disk": disk}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=8192, help=f"a multiple of {PIECE}")
    parser.add_argument("--policy", action="append", help="default: dense, auto")
    parser.add_argument("--stock", action="append", help="its options; default: -fa on, -fa off")
    parser.add_argument("--peer", action="append", default=[], help="a server and its options")
    parser.add_argument(
        "--apart", type=int, default=8192, help="tokens for dense on stock's weight products"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        points = list(measure(arguments, Path(scratch)))
    print(json.dumps({"model": arguments.model.name, "points": points}))


if __name__ == "__main__":
    main()
