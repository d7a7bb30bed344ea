"""Times the CPU kernels' prefill and decode on one thread, two, four and so on up to all.

The shape is Llama-3.1-8B's, and the rows are made up, with a fifth of the pages holding the
attention. The times include a call from Python.
"""

import argparse
import os
import statistics
import time

import kvskim
import numpy as np

HEADS, GROUP, WIDTH, PAGE = 8, 4, 128, 64
LAYERS = 4  # so that a step does not find its rows in the CPU's cache
CASES = (("dense", 512), ("auto", 512), ("dense", 1), ("skim", 1), ("auto", 1))


def milliseconds(policy: str, queries: int, tokens: int, threads: int) -> float:
    random = np.random.default_rng(0)
    keys = random.standard_normal((HEADS, tokens, WIDTH), np.float32).astype(np.float16)
    keys[..., 0] = 16 * (random.random((HEADS, tokens // PAGE)) < 0.2).repeat(PAGE, 1)
    asked = random.standard_normal((HEADS * GROUP, queries, WIDTH), np.float32)
    asked[..., 0] = WIDTH**0.5
    layers, calls = (LAYERS, 6 * LAYERS) if queries == 1 else (1, 2)
    store, seconds = kvskim.Store(policy, layers=layers, threads=threads), []
    for layer in range(layers):
        store.append(layer, keys, keys)
        store.evict(layer)
    for call in range(calls):
        start = time.perf_counter()
        store.attend(call % layers, asked)
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds[layers:])  # the first build an index, or scratch


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=256, help=f"of {PAGE} tokens")
    tokens = parser.parse_args(arguments).pages * PAGE
    most = len(os.sched_getaffinity(0))
    counts = sorted({min(2**i, most) for i in range(most.bit_length() + 1)})
    print(f"ms a layer at {tokens} tokens, on threads:", *counts)
    for policy, queries in CASES:
        times = [milliseconds(policy, queries, tokens, threads) for threads in counts]
        cells = (f"{own:8.2f} ({times[0] / own:4.1f}x)" for own in times)
        print(f"{policy:6}{'decode' if queries == 1 else 'prefill':8}", *cells, flush=True)


if __name__ == "__main__":
    main()
