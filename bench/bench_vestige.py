"""Times vestige against dense in one layer of Kimi Linear's shape, on made-up rows and queries.

Rows are Gaussian. Queries have logits of deviation 1.5, and 90% of their content's energy in 48
directions. How many rows fire is set by the logit that a sink gets.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import kvskim
import torch
from loopback import is_archive, page_cache_bytes
from time_generate import memory

HEADS, CONTENT, BRANCH, DIRECTIONS = 32, 512, 64, 48
SCALE, DEVIATION = 192**-0.5, 1.5
ROW_BYTES = 2 * (CONTENT + BRANCH)
CALIBRATION_STEPS, STEPS = 13, 40


class Step(NamedTuple):
    seconds: float
    read: float  # of dense's bytes
    recalled: int
    overflowed: bool


class Layer:
    def __init__(self, policy: str, rows: torch.Tensor) -> None:
        self.store, self.steps = kvskim.Store(policy, layers=1), list[Step]()
        self.store.append(0, rows, rows[..., :CONTENT])
        start = time.perf_counter()
        self.store.evict(0)
        self.choosing = time.perf_counter() - start

    def step(self, row: torch.Tensor, queries: torch.Tensor) -> None:
        before, start = self.store.counters(), time.perf_counter()
        self.store.append(0, row, row[..., :CONTENT])
        self.store.attend(0, queries, scale=SCALE)
        seconds, after = time.perf_counter() - start, self.store.counters()
        read = after["bytes_read"] - before["bytes_read"]
        self.steps.append(
            Step(
                seconds,
                read / (after["bytes_dense"] - before["bytes_dense"]),
                after["rows_recalled"] - before["rows_recalled"],
                after["fallbacks"].get("overflow") != before["fallbacks"].get("overflow"),
            )
        )


def make_rows(tokens: int) -> torch.Tensor:
    rows = torch.randn(1, tokens, CONTENT + BRANCH, dtype=torch.bfloat16)
    rows[..., -1] = 0  # the sink's channel
    return rows


def make_queries(directions: torch.Tensor, sink: float) -> torch.Tensor:
    main = torch.randn(HEADS, DIRECTIONS) @ directions * (0.9 * CONTENT / DIRECTIONS) ** 0.5
    queries = torch.cat(
        (main + 0.1**0.5 * torch.randn(HEADS, CONTENT), torch.randn(HEADS, BRANCH)), 1
    )
    queries *= DEVIATION / SCALE / queries.norm(dim=1, keepdim=True)
    queries[:, -1] = sink / SCALE
    return queries[:, None]


def resident() -> int:
    files = filter(is_archive, Path("/proc/self/fd").iterdir())
    return memory("VmRSS") + sum(map(page_cache_bytes, files))


def run(policy: str, tokens: int, sink: float) -> None:
    torch.manual_seed(0)
    rows = make_rows(tokens)
    rows[0, 0] = 0
    rows[0, 0, -1] = 1
    directions = torch.linalg.qr(torch.randn(CONTENT, DIRECTIONS)).Q.T
    dense, ours, most = Layer("dense", rows), Layer(policy, rows), 0
    for number in range(CALIBRATION_STEPS + STEPS):
        row, queries = make_rows(1), make_queries(directions, sink)
        for layer in (dense, ours):  # dense also pushes the index out of the CPU's caches
            layer.step(row, queries)
        most = max(most, resident()) if number >= CALIBRATION_STEPS else 0
    ours.store.close()
    share = (most - resident()) / (tokens * ROW_BYTES)

    unit = statistics.median(step.seconds for step in dense.steps)
    early, late = ours.steps[:CALIBRATION_STEPS], ours.steps[CALIBRATION_STEPS:]
    seconds = statistics.median(step.seconds for step in late)
    cells = [
        f"`{policy.split('=/')[0]}`",
        f"{tokens:,}",
        f"{sink:g}",
        f"{statistics.mean(step.recalled for step in late):.0f}",
        f"{statistics.mean(step.overflowed for step in late):.0%}",
        f"{statistics.mean(step.read for step in late):.1%}",
        f"{1e3 * unit:.1f}, {1e3 * seconds:.2f}",
        f"{unit / seconds:.2f}",
        f"{share:.1%}",
        f"{ours.choosing / unit:.1f}",
        f"{max(step.seconds for step in early) / unit:.1f}, "
        f"{sum(step.seconds for step in early) / unit:.0f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--folder", default="/var/tmp", help="for the archive; on a disk")
    options = parser.parse_args()
    tokens, full_tail = options.tokens, options.tokens + 4096 - CALIBRATION_STEPS - STEPS - 1
    print(
        "| Policy | Tokens | Sink | Rows recalled | Overflows | Bytes read | ms: dense, ours "
        "| Speed-up | Resident | Choosing, in dense steps | Calibrating: worst, all 13 |"
    )
    print("|---" * 11 + "|")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for archive in ("", f",archive={Path(folder).resolve()}"):
            for length, sink in ((tokens, 7), (tokens, 6), (tokens, 0), (full_tail, 7)):
                run(f"vestige{archive}", length, sink)
            run(f"vestige,limit=0{archive}", tokens, 0)
    run("vestige,recall=none", tokens, 7)
    run("vestige", 4096, 7)


if __name__ == "__main__":
    main()
