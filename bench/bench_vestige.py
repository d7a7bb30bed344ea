"""Times vestige and dense in turns at each decode step, and prints a table as JSON.

There is one layer, of Kimi Linear's shape. Rows are Gaussian. Queries have logits of deviation
1.5, and 90% of their content's energy in 48 directions. A sink's logit sets how many rows fire.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import kvskim
import numpy as np
import torch
from kvskim._counters import since

HEADS, CONTENT, BRANCH, DIRECTIONS, DEVIATION = 32, 512, 64, 48, 1.5
BLOCK, PROMPT_QUERIES, CALIBRATION_STEPS, STEPS = 4096, 8, 13, 40


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def recalled(counted: Any) -> str:
    steps = counted["sparse_steps"]
    if steps < counted["decode_steps"] / 2:
        return "Overflow"
    return f"{counted['rows_recalled'] / steps:.0f}"


def made_up(tokens: int, steps: int, sink: float) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    rows = torch.randn(1, tokens + steps, CONTENT + BRANCH, dtype=torch.bfloat16)
    rows[..., -1] = rows[0, 0] = 0
    rows[0, 0, -1] = 1  # the sink, in a channel of its own
    queries = torch.randn(HEADS, PROMPT_QUERIES + steps, CONTENT + BRANCH)
    directions = torch.linalg.qr(torch.randn(CONTENT, DIRECTIONS)).Q.T
    along = torch.randn(HEADS, PROMPT_QUERIES + steps, DIRECTIONS) @ directions
    queries[..., :CONTENT] *= 0.1**0.5
    queries[..., :CONTENT] += along * (0.9 * CONTENT / DIRECTIONS) ** 0.5
    queries *= DEVIATION / queries.norm(dim=-1, keepdim=True)
    queries[..., -1] = sink
    return rows, queries


def feed(store: kvskim.Store, rows: torch.Tensor, queries: torch.Tensor) -> None:
    store.append(0, rows, rows[..., :CONTENT])
    store.attend(0, queries, scale=1)


def time_layer(policy: str, tokens: int, sink: float) -> list[str]:
    rows, queries = made_up(tokens, CALIBRATION_STEPS + STEPS, sink)
    dense, ours = stores = [kvskim.Store(own, layers=1) for own in ("dense", policy)]
    for store in stores:
        feed(store, rows[:, :tokens], queries[:, :PROMPT_QUERIES])

    def step(number: int) -> list[float]:  # dense also pushes the index out of the CPU's caches
        inputs = rows[:, tokens + number, None], queries[:, PROMPT_QUERIES + number, None]
        return [seconds(partial(feed, store, *inputs)) for store in stores]

    start = seconds(partial(ours.evict, 0)) + sum(step(i)[1] for i in range(CALIBRATION_STEPS))
    before = dict(ours.counters())
    unit, own = np.median([step(CALIBRATION_STEPS + i) for i in range(STEPS)], 0)
    counted = since(before, dict(ours.counters()))
    return [
        f"`{policy.split('=/')[0]}`",
        f"{tokens:,}",
        recalled(counted),
        f"{counted['bytes_read'] / counted['bytes_dense']:.0%}",
        f"{counted['bytes_resident'] / dense.counters()['bytes_resident']:.0%}",
        f"{unit / own:.1f}x",
        f"{start / unit:.0f}",
    ]


def time_layers(tokens: int, folder: str) -> Iterator[list[str]]:
    start = "The start, in dense steps"
    yield ["Policy", "Tokens", "Rows recalled", "Bytes read", "Memory", "Over `dense`", start]
    for sink in (7, 6, 0):
        yield time_layer("vestige", tokens, sink)
    for length in (tokens + BLOCK - CALIBRATION_STEPS - STEPS - 1, BLOCK):
        yield time_layer("vestige", length, 7)
    yield time_layer("vestige,calibrate=prompt", tokens, 7)
    with tempfile.TemporaryDirectory(dir=folder) as archive:
        for sink in (7, 6):
            yield time_layer(f"vestige,archive={Path(archive).resolve()}", tokens, sink)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--folder", default="/var/tmp", help="for the archive; on a disk")
    options = parser.parse_args()
    print(json.dumps(list(time_layers(options.tokens, options.folder))))


if __name__ == "__main__":
    main()
