"""Times one model.generate in this process, and prints the figures as JSON.

It also runs in kvpress's environment, whose transformers is older.
"""

import argparse
import ctypes
import json
import re
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESSES = {"snapkv": "SnapKVPress", "knorm": "KnormPress", "keydiff": "KeyDiffPress"}


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Clock:
    """As a streamer it notes when each token comes, and what is resident then."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.resident: list[int] = []
        self.compressing = 0.0

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) == 2:  # freed activations that malloc still holds are no tool's doing
            ctypes.CDLL(None).malloc_trim(0)
        self.resident.append(memory("VmRSS"))

    def end(self) -> None:
        pass

    def time_as_compression(self, owner: type, name: str) -> None:
        original: Callable[..., Any] = getattr(owner, name)

        def timed(*given: Any, **named: Any) -> Any:
            start = time.perf_counter()
            result = original(*given, **named)
            self.compressing += time.perf_counter() - start
            return result

        setattr(owner, name, timed)


def switch_on(model: Any, options: argparse.Namespace, clock: Clock) -> AbstractContextManager[Any]:
    if options.tool == "kvskim":
        import kvskim

        settings = "" if options.policy == "dense" else f",budget={options.budget}"
        settings += ",window=64,pool=5" if options.policy == "snapkv" else ""
        kvskim.enable(model, options.policy + settings)
        clock.time_as_compression(kvskim.Store, "evict")
    if options.tool == "kvpress":
        import kvpress

        press = getattr(kvpress, PRESSES[options.policy])
        clock.time_as_compression(press, "compress")
        pressed: AbstractContextManager[Any] = press(1 - options.budget / options.tokens)(model)
        return pressed
    return nullcontext()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "text", "dtype", "tool", "policy"):
        parser.add_argument(name)
    for name in ("tokens", "new", "budget"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(Path(options.text).read_text(), return_tensors="pt").input_ids
    ids = ids[:, : options.tokens]
    assert ids.shape[1] == options.tokens, "the text is too short"
    greedy = {"do_sample": False, "eos_token_id": None}
    model.generate(ids[:, :16], max_new_tokens=4, **greedy)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    loaded, clock = memory("VmRSS"), Clock()
    with switch_on(model, options, clock):
        result = model.generate(ids, max_new_tokens=options.new, streamer=clock, **greedy)
    prompt, _, *steps = (later - earlier for earlier, later in pairwise(clock.times))
    figures = {
        "prompt": prompt,
        "compressing": clock.compressing,
        "rate": len(steps) / sum(steps),
        "resident": statistics.median(clock.resident[1:]) - loaded,
        "peak": memory("VmHWM") - loaded,
        "tokens": result[0, options.tokens :].tolist(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
