"""Runs a command that prints JSON, and saves that in bench/results for the docs."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results")
# The replies are long, and the same command gives them again.
BULKY = {"cases", "text"}


def trimmed(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: trimmed(own)
            for name, own in value.items()
            if name not in BULKY or isinstance(own, int)
        }
    if isinstance(value, list):
        return list(map(trimmed, value))
    return float(f"{value:.5g}") if isinstance(value, float) else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the result, as the docs' markers have it")
    parser.add_argument("--cpu", required=True, help="such as 'Zen 3'")
    parser.add_argument("command", nargs="+", help="after --")
    options = parser.parse_args()
    printed = subprocess.run(options.command, stdout=subprocess.PIPE, check=True).stdout
    result = {
        "command": shlex.join(options.command),
        "cpu": options.cpu,
        "report": trimmed(json.loads(printed)),
    }
    (RESULTS / f"{options.name}.json").write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
