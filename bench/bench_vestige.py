"""Times vestige against dense in decode, the two taking turns at each step.

By default in one layer of Kimi Linear's shape. Rows are Gaussian. Queries have logits of deviation
1.5, and 90% of their content's energy in 48 directions. A sink's logit sets how many rows fire.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import kvskim
import numpy as np
import torch
from kvskim._counters import since
from kvskim._transformers.model import settings_of
from recall_task import KEY_TOKENS, RECORD_TOKENS, make_case
from transformers import AutoModelForCausalLM, DynamicCache

HEADS, CONTENT, BRANCH, DIRECTIONS, DEVIATION = 32, 512, 64, 48, 1.5
BLOCK, PROMPT_QUERIES, CALIBRATION_STEPS, STEPS = 4096, 8, 13, 40
RECORDS, QUESTIONS = 1024, 64


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def show_heading(*cells: str) -> None:
    show(*cells)
    print("|---" * len(cells) + "|")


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


def time_layer(policy: str, tokens: int, sink: float) -> None:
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
    show(
        f"`{policy.split('=/')[0]}`",
        f"{tokens:,}",
        recalled(counted),
        f"{counted['bytes_read'] / counted['bytes_dense']:.0%}",
        f"{counted['bytes_resident'] / dense.counters()['bytes_resident']:.0%}",
        f"{unit / own:.1f}x",
        f"{start / unit:.0f}",
    )


def time_layers(tokens: int, folder: str) -> None:
    start = "The start, in dense steps"
    show_heading("Policy", "Tokens", "Rows recalled", "Bytes read", "Memory", "Over `dense`", start)
    for sink in (7, 6, 0):
        time_layer("vestige", tokens, sink)
    for length in (tokens + BLOCK - CALIBRATION_STEPS - STEPS - 1, BLOCK):
        time_layer("vestige", length, 7)
    time_layer("vestige,calibrate=prompt", tokens, 7)
    with tempfile.TemporaryDirectory(dir=folder) as archive:
        for sink in (7, 6):
            time_layer(f"vestige,archive={Path(archive).resolve()}", tokens, sink)


class Run:
    """A model under one policy, which has read the context."""

    def __init__(self, folder: Path, policy: str, context: torch.Tensor) -> None:
        self.policy, self.model = policy, AutoModelForCausalLM.from_pretrained(folder)
        kvskim.enable(self.model, policy)
        self.cache = DynamicCache(config=self.model.config)
        self.model.model(context[None], cache=self.cache)
        self.guesses, self.times = list[int](), list[tuple[float, ...]]()

    def step(self, token: int) -> None:
        progress, in_library = settings_of(self.model).progress, list[float]()
        progress.attention_seconds, call = 0, kvskim.Store._call

        def timed(*arguments: Any, **named: Any) -> None:
            in_library.append(seconds(partial(call, *arguments, **named)))

        with patch.object(kvskim.Store, "_call", timed):
            start = time.perf_counter()
            logits = self.model(torch.tensor([[token]]), cache=self.cache).logits
            whole = time.perf_counter() - start
        self.times.append((sum(in_library), progress.attention_seconds, whole))
        self.guesses.append(int(logits.argmax()))


@torch.inference_mode()
def time_model(tokens: int, folder: Path) -> None:
    logging.getLogger("kvskim").disabled = True
    case = make_case(np.random.default_rng(0), tokens, RECORDS, QUESTIONS)
    policies = ("dense", "vestige", "vestige,margin=2", "vestige,calibrate=prompt")
    runs = [Run(folder, policy, torch.from_numpy(case.context)) for policy in policies]
    for token in case.questions.ravel().tolist():
        for run in runs:
            run.step(token)
    parts = ("In the library", "In attention, with Python", "A whole token")
    show_heading("Policy", f"Right, of {QUESTIONS}", "Rows recalled", *parts)
    dense = np.median(runs[0].times, 0)
    for run in runs:
        counted, times = kvskim.counters(run.model), np.median(run.times, 0)
        show(
            f"`{run.policy}`",
            np.equal(run.guesses[KEY_TOKENS - 1 :: RECORD_TOKENS], case.questions[:, -1]).sum(),
            recalled(counted) if run is not runs[0] else "",
            *(
                f"{1e3 * own:.2f} ms, {unit / own:.1f}x"
                for own, unit in zip(times, dense, strict=True)
            ),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--folder", default="/var/tmp", help="for the archive; on a disk")
    parser.add_argument("--model", type=Path, help="train_recall_model.py's, to time transformers")
    options = parser.parse_args()
    if options.model:
        time_model(options.tokens, options.model)
    else:
        time_layers(options.tokens, options.folder)


if __name__ == "__main__":
    main()
