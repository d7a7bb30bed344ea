"""Runs llama-bench stock and under the dense policy, and prints the ratios.

The weights are random, with 32 query and 8 KV heads of 128. llama-bench feeds random tokens, so it
cannot measure a sparse policy.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

BENCH = Path(__file__).resolve().parent
BIN = BENCH.parent / "build" / "bin"
SETTINGS = ("-fa on", "-fa off", "kvskim")


def commands(model: Path, depth: int) -> list[list[str]]:
    bench = [str(BIN / "llama-bench"), "-m", str(model), "-d", str(depth), "-o", "json"]
    bench += ["-p", "512", "-n", "32", "-r", "3", "-fa"]
    ours = [str(BIN / "kvskim"), "exec", "-p", "dense", "--", *bench, "on"]
    return [[*bench, "on"], [*bench, "off"], ours]


def measure(model: Path, depth: int) -> None:
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    for command in commands(model, depth):
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        for result in json.loads(output):
            stock = "-fa on" if result["flash_attn"] else "-fa off"
            setting = "kvskim" if "KVSKIM" in result["backends"] else stock
            rates["prompt" if result["n_prompt"] else "decode", setting] += result["samples_ts"]
    for test in ("prompt", "decode"):
        on, off, ours = (statistics.median(rates[test, setting]) for setting in SETTINGS)
        print(
            f"{model.stem:20} {depth:6} {test} {on:9.1f} {off:9.1f} {ours:9.1f}"
            f" {ours / max(on, off):7.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=16384)
    parser.add_argument("--mla", action="store_true", help="time a random MLA model")
    arguments = parser.parse_args()
    print(f"{'Tokens per second':20}  depth   test" + "".join(f"{name:>10}" for name in SETTINGS))
    with tempfile.TemporaryDirectory() as folder:
        shape, name = Path(folder) / "random.gguf", "bench-mla" if arguments.mla else "bench"
        subprocess.run([sys.executable, BENCH / "random_model.py", name, shape], check=True)
        measure(shape, arguments.depth)


if __name__ == "__main__":
    main()
