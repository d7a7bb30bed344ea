"""Measures the cache folder in llama-server: a miss, a restart, a turn, and a large folder.

One server reads a long prompt into the folder. At its first batches, where storing is the largest
share, it takes turns with one that has no folder. Then it is restarted, with its files dropped from
the page cache.
"""

import argparse
import json
import mmap
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loopback import Server, serve

BUILD = Path(__file__).resolve().parent.parent / "build"
BATCH, IN_TURNS, QUESTION, TURN, REPLY, MANY_BLOCKS = 512, 3072, 32, 500, 16, 100_000


def complete(server: Server, tokens: list[int], count: int = 1) -> tuple[float, Any]:
    body = {"prompt": tokens, "n_predict": count, "temperature": 0, "return_tokens": True}
    start = time.monotonic()
    reply = server.request("/completion", body)
    return time.monotonic() - start, reply["tokens"]


def files_in(folder: Path) -> list[Path]:
    return list(folder.glob("*/*.kv"))


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in files_in(folder))


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speed(folder: Path) -> float:
    """The best of plain reads of the same files, by one thread and by four, in bytes a second."""

    def read(paths: list[Path]) -> int:
        room = mmap.mmap(-1, max(path.stat().st_size for path in paths))
        total = 0
        for path in paths:
            with path.open("rb", buffering=0) as file:
                total += file.readinto(room)
        return total

    speeds, paths = [], files_in(folder)
    for threads in (1, 4):
        drop_from_page_cache(folder)
        start = time.monotonic()
        with ThreadPoolExecutor(threads) as pool:
            total = sum(pool.map(read, [paths[i::threads] for i in range(threads)]))
        speeds.append(total / (time.monotonic() - start))
    return max(speeds)


class Bench:
    def __init__(self, model: Path, tokens: int, policy: str, scratch: Path) -> None:
        self.folder, self.stats, self.length = scratch / "kept", scratch / "stats", tokens
        self.launcher: list[str | Path] = [BUILD / "bin" / "kvskim", "exec", "-p", policy]
        self.stock: list[str | Path] = [BUILD / "bin" / "llama-server", "-m", model, "-np", "1"]
        self.stock += ["-c", str(tokens + 2 * BATCH)]

    @contextmanager
    def server(self, folder: bool = True) -> Iterator[Server]:
        options: list[str | Path] = ["--cache-dir", self.folder, "--stats", self.stats]
        with serve([*self.launcher, *options * folder, "--", *self.stock]) as server:
            yield server

    def start_up_seconds(self, tokens: list[int]) -> float:
        start = time.monotonic()
        with self.server() as server:
            complete(server, tokens)
            return time.monotonic() - start

    def run(self, content: str) -> dict[str, Any]:
        with self.server() as storing, self.server(folder=False) as plain:
            text = plain.request("/tokenize", {"content": content})["tokens"]
            document, asked = text[: self.length], text[: self.length] + text[-QUESTION:]
            miss, usual = [], []
            for end in range(BATCH, self.length + 1, BATCH):
                miss.append(complete(storing, document[:end])[0])
                if end <= IN_TURNS:
                    usual.append(complete(plain, document[:end])[0])
            miss.append(complete(storing, asked)[0])
            expected = complete(storing, asked, REPLY)[1]
        stored, speed = bytes_in(self.folder), disk_speed(self.folder)

        drop_from_page_cache(self.folder)
        with self.server() as server:
            first_token = complete(server, asked)[0]
            same = complete(server, asked, REPLY)[1] == expected
            ((tokens, seconds),) = re.findall(r"loaded (\d+) .* in (\S+) s", server.log.read_text())
        before = bytes_in(self.folder)
        with self.server() as server:
            complete(server, asked + text[-TURN - 100 : -100])
        turn = bytes_in(self.folder) - before

        empty = min(self.start_up_seconds(text[-300:]) for _ in range(3))
        (own,) = self.folder.iterdir()
        for i in range(MANY_BLOCKS):
            (own / f"{i:032x}-64.kv").touch()
        crowded = min(self.start_up_seconds(text[-300:]) for _ in range(3))
        return {
            "cold_seconds": sum(miss),
            "miss_ratio": sum(miss[: len(usual)]) / sum(usual),
            "first_token_seconds": first_token,
            "loaded_tokens": int(tokens),
            "load_seconds": float(seconds),
            "disk_seconds": stored / speed,
            "stored_bytes": stored,
            "turn_bytes": turn,
            "same_tokens": same,
            "start_up_seconds": [empty, crowded],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=16384, help=f"a multiple of {BATCH}")
    parser.add_argument("--policy", action="append")
    options = parser.parse_args()
    report = {}
    for policy in options.policy or ["dense", "auto"]:
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            bench = Bench(options.model, options.tokens, policy, Path(scratch))
            report[policy] = bench.run(options.file.read_text())
    print(json.dumps({"tokens": options.tokens, "turn_tokens": TURN, "policies": report}))


if __name__ == "__main__":
    main()
