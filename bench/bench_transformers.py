"""Times model.generate with stock SDPA, kvpress and kvskim, in turns and a process each."""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

COLUMNS = {
    "prompt": ("Prompt, s", 1),
    "compressing": ("Of that, compression, ms", 1e3),
    "rate": ("Tokens/s", 1),
    "resident": ("Resident, MB", 1e-6),
    "peak": ("Peak, MB", 1e-6),
}


def measure(options: argparse.Namespace, tool: str, policy: str) -> Any:
    python = options.kvpress if tool == "kvpress" else sys.executable
    script = Path(__file__).with_name("time_generate.py")
    arguments = [options.model, options.text, options.dtype, tool, policy]
    arguments += [options.tokens, options.new, options.budget]
    result = subprocess.run([python, script, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{tool} {policy} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("text")
    parser.add_argument("--kvpress", required=True, help="a Python that has it")
    parser.add_argument("--policies", nargs="*", default=["snapkv", "knorm"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--new", type=int, default=64)
    parser.add_argument("--budget", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    pairs = [("stock", "dense")] + [("kvpress", policy) for policy in options.policies]
    runs: dict[tuple[str, str], list[Any]] = {
        (tool, policy): [] for peer, policy in pairs for tool in (peer, "kvskim")
    }
    for _ in range(options.rounds):
        for setting, results in runs.items():
            results.append(measure(options, *setting))

    print(f"{options.model}, {options.dtype}, {options.tokens} tokens, budget {options.budget}")
    print("Medians. Memory is beyond the loaded model's.\n")
    print("| |", " | ".join(title for title, _ in COLUMNS.values()), "|")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for setting, results in runs.items():
        cells = [
            f"{unit * statistics.median(result[name] for result in results):.1f}"
            for name, (_, unit) in COLUMNS.items()
        ]
        print("|", " ".join(setting), "|", " | ".join(cells), "|")
    print()
    for peer, policy in pairs:
        rounds = list(zip(runs["kvskim", policy], runs[peer, policy], strict=True))
        ratios = ", ".join(f"{ours['rate'] / theirs['rate']:.2f}" for ours, theirs in rounds)
        same = all(ours["tokens"] == theirs["tokens"] for ours, theirs in rounds)
        print(f"{policy}: {ratios} times {peer}'s tokens/s; same tokens: {'yes' if same else 'no'}")


if __name__ == "__main__":
    main()
