"""Times the default policy against stock, in each kind of llama.cpp build.

A build's settings stay loaded and take turns, so that a busy moment slows all alike. Stock's figure
is the better of flash attention on and off. It prints JSON, and fails if a cell is over 3% slower.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from loopback import serve

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
EXEC = [str(BIN / "kvskim"), "exec", "-p", "dense", "--"]
DEPTHS, PROMPT, STEPS, CONTEXT = (0, 256, 4096), 256, 32, 4608
TOKENS = range(1000, 2000)
SETTLE_SECONDS = 0.3  # for the last turn's threads to stop spinning
LEAST_RATIO = 0.97
# Reads what it does not yet hold of a prompt, and takes steps. Returns the seconds for each.
Turn = Callable[[list[int], int], tuple[float, float]]


@contextmanager
def server(prefix: list[str], program: Path, model: Path, flash: str | None) -> Iterator[Turn]:
    options = ["-c", str(CONTEXT), "-np", "1", "--cache-ram", "0"]
    options += ["-fa", flash] if flash else []
    with serve([*prefix, program, "-m", model, *options]) as running:

        def turn(prompt: list[int], steps: int) -> tuple[float, float]:
            body = {"prompt": prompt, "n_predict": 1 + steps, "temperature": 0, "top_k": 1}
            timings = running.request("/completion", body | {"logit_bias": [[TOKENS[0], 100]]})
            return timings["timings"]["prompt_ms"] / 1e3, timings["timings"]["predicted_ms"] / 1e3

        yield turn


def take_turns_in_python(model: str, flash: str) -> None:
    llama = import_module("llama_cpp").Llama(
        model, n_ctx=CONTEXT, n_threads=os.cpu_count(), flash_attn=flash == "on", verbose=False
    )
    for line in sys.stdin:
        prompt, steps = json.loads(line)
        replies, start = llama.generate(prompt, top_k=1, temp=0), time.perf_counter()
        next(replies)
        read = time.perf_counter()
        for _ in range(steps):
            next(replies)
        print(json.dumps([read - start, time.perf_counter() - read]), flush=True)


@contextmanager
def python(prefix: list[str], program: Path, model: Path, flash: str | None) -> Iterator[Turn]:
    script = "import sys, bench_builds; bench_builds.take_turns_in_python(*sys.argv[1:])"
    command = [*prefix, str(program), "-c", script, str(model), flash or "off"]
    pipe, folder = subprocess.PIPE, Path(__file__).parent
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder) as running:

        def turn(prompt: list[int], steps: int) -> tuple[float, float]:
            assert running.stdout
            print(json.dumps([prompt, steps]), file=running.stdin, flush=True)
            reading, stepping = json.loads(running.stdout.readline())
            return reading, stepping

        yield turn


def ratios(turns: dict[str, Turn], depth: int, rounds: int) -> list[float]:
    """For prefill and then decode, the median over rounds of our speed over stock's."""
    held = random.Random(0).choices(TOKENS, k=depth)
    seconds: dict[tuple[int, str], list[float]] = defaultdict(list)
    for number in range(1 + rounds):  # the first reaches the depth
        fresh = random.Random(number + 1).sample(TOKENS, 1 + PROMPT)
        for name, turn in turns.items():
            time.sleep(SETTLE_SECONDS)
            seconds[0, name].append(turn(held + fresh[1:], 0)[0])
            seconds[1, name].append(turn(held + fresh[:1], STEPS)[1])
    return [
        min(
            statistics.median(
                theirs / ours
                for theirs, ours in zip(
                    seconds[test, stock][1:], seconds[test, "kvskim"][1:], strict=True
                )
            )
            for stock in ("on", "off")
        )
        for test in (0, 1)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--no-openmp", required=True, help="the folder of such a libggml-cpu")
    parser.add_argument("--conda", type=Path, required=True, help="conda-forge's bin folder")
    parser.add_argument("--python", type=Path, required=True, help="one with llama-cpp-python")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    no_openmp = ["env", f"LD_LIBRARY_PATH={options.no_openmp}"]
    builds = {
        "llama.cpp 1.0.0": (server, [], BIN / "llama-server"),
        "The same without OpenMP": (server, no_openmp, BIN / "llama-server"),
        "conda-forge's": (server, [], options.conda / "llama-server"),
        "llama-cpp-python": (python, [], options.python),
    }
    cells = [f"{test} at {depth:,}" for depth in DEPTHS for test in ("Prefill", "Decode")]
    worst, table = float("inf"), [["Speed over stock's", *cells]]
    for name, (start, launcher, program) in builds.items():
        with ExitStack() as running:
            turns = {
                flash or "kvskim": running.enter_context(
                    start(launcher + ([] if flash else EXEC), program, options.model, flash)
                )
                for flash in ("on", "off", None)
            }
            row = [ratio for depth in DEPTHS for ratio in ratios(turns, depth, options.rounds)]
        table.append([name, *(f"{ratio:.2f}x" for ratio in row)])
        print(*table[-1], file=sys.stderr, flush=True)
        worst = min(worst, *row)
    print(json.dumps(table))
    sys.exit(worst < LEAST_RATIO)


if __name__ == "__main__":
    main()
