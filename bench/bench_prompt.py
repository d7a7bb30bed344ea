"""Times one long prompt in llama-server: stock, under kvskim, and in any other server given.

The servers take turns at each piece of the prompt, and a length's time is the sum of its pieces.
A server that is not kvskim's drops out once a sibling has led it on three pieces running and in the
sum, since only each build's best setting counts.
"""

import argparse
import shlex
import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loopback import Server, serve

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
SHORT, SHORT_ROUNDS = (64, 128, 512), 5
PIECE, LOSING_PIECES = 2048, 3
ROOM = 4  # for the token that each request generates


@dataclass
class Run:
    name: str
    build: str | None  # of a rival, whose settings compete
    server: Server
    pieces: list[float] = field(default_factory=list)

    def read(self, tokens: list[int], cached: bool) -> float:
        body: dict[str, Any] = {"prompt": tokens, "n_predict": 1, "cache_prompt": cached}
        # A server fails a reply that is part of a character, so it must repeat the first word.
        body |= {"temperature": 0, "logit_bias": [[tokens[0], 100]]}
        timings = self.server.request("/completion", body)["timings"]
        if timings["prompt_n"] > PIECE + ROOM:
            raise RuntimeError(f"{self.name} read {timings['prompt_n']} tokens again")
        return float(timings["prompt_ms"]) / 1e3

    def trails(self, other: "Run") -> bool:
        latest = zip(self.pieces[-LOSING_PIECES:], other.pieces[-LOSING_PIECES:], strict=True)
        return (
            self.build is not None
            and self.build == other.build
            and len(self.pieces) >= LOSING_PIECES
            and all(own > theirs for own, theirs in latest)
            and sum(self.pieces) > sum(other.pieces)
        )


def report(tokens: int, runs: list[Run], seconds: list[float]) -> None:
    stock = min(own for run, own in zip(runs, seconds, strict=True) if run.build == "stock")
    for run, own in zip(runs, seconds, strict=True):
        print(f"{tokens:6} {own:8.3f} {tokens / own:8.0f} {stock / own:6.2f}x  {run.name}")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=32768, help=f"a multiple of {PIECE}, or 0")
    parser.add_argument("--policy", action="append", help="default: auto")
    parser.add_argument("--stock", action="append", help="its options; default: -fa on, -fa off")
    parser.add_argument("--peer", action="append", default=[], help="a server and its options")
    arguments = parser.parse_args()
    stock = str(BIN / "llama-server")
    commands: list[tuple[str, str | None, list[str]]] = []
    for options in arguments.stock or ["-fa on", "-fa off"]:
        commands.append((f"stock {options}", "stock", [stock, *shlex.split(options)]))
    for peer in arguments.peer:
        commands.append((peer, shlex.split(peer)[0], shlex.split(peer)))
    for policy in arguments.policy or ["auto"]:
        commands.append((policy, None, [str(BIN / "kvskim"), "exec", "-p", policy, "--", stock]))

    common = [
        "-m",
        arguments.model,
        "-c",
        str(arguments.tokens or PIECE),
        "-np",
        "1",
        "--cache-ram",
        "0",
    ]
    with ExitStack() as running:
        runs = [
            Run(name, build, running.enter_context(serve([*command, *common])))
            for name, build, command in commands
        ]
        text = runs[0].server.request("/tokenize", {"content": arguments.file.read_text()})[
            "tokens"
        ]
        if len(text) < arguments.tokens:
            parser.error(f"{arguments.file} is too short for {arguments.tokens} tokens")
        print("tokens  seconds tokens/s over stock")
        for short in SHORT:
            rounds = [[run.read(text[:short], False) for run in runs] for _ in range(SHORT_ROUNDS)]
            report(short, runs, [statistics.median(own) for own in zip(*rounds, strict=True)])
        for end in range(PIECE, arguments.tokens + 1, PIECE):
            for run in runs:
                run.pieces.append(run.read(text[: min(end, arguments.tokens - ROOM)], end > PIECE))
            losers = [run for run in runs if any(map(run.trails, runs))]
            if losers or end.bit_count() == 1 or end == arguments.tokens:
                report(end, runs, [sum(run.pieces) for run in runs])
            runs = [run for run in runs if run not in losers]


if __name__ == "__main__":
    main()
