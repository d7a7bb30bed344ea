"""Replays an agent's conversation against llama-server, stock and under kvskim.

Each turn pastes the next piece of a file and asks for 100 tokens. The servers take each turn one
after another, so that a change in the machine's speed reaches all of them.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from loopback import Server, serve

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
PIECE_CHARACTERS = 2400
REPLY_TOKENS = 100


class Turn(NamedTuple):
    seconds: list[float]  # for each server
    tokens: int


def take_turn(server: Server, history: list[dict[str, str]], piece: str) -> tuple[float, int]:
    """Returns the seconds that the turn took, and the conversation's tokens after it."""
    request = f"The read_file tool returned:\n\n{piece}\n\nExplain what this part does."
    history.append({"role": "user", "content": request})
    start = time.monotonic()
    reply = server.chat(history, max_tokens=REPLY_TOKENS, ignore_eos=True)
    seconds = time.monotonic() - start
    history.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return seconds, reply["usage"]["total_tokens"]


def replay(commands: dict[str, list[str | Path]], pieces: list[str]) -> Iterator[Turn]:
    histories: dict[str, list[dict[str, str]]] = {name: [] for name in commands}
    with ExitStack() as running:
        servers = {name: running.enter_context(serve(line)) for name, line in commands.items()}
        for piece in pieces:
            taken = [take_turn(servers[name], histories[name], piece) for name in servers]
            yield Turn([seconds for seconds, _ in taken], taken[-1][1])


def print_turn(number: int, rounds: list[Turn]) -> None:
    by_server = zip(*(turn.seconds for turn in rounds), strict=True)
    medians = [statistics.median(seconds) for seconds in by_server]
    best_stock = min(medians[:2])
    cells = (f"{seconds:.2f} ({best_stock / seconds:.2f}x)" for seconds in medians)
    row = "".join(f"{cell:>18}" for cell in cells)
    print(f"{number:4} {rounds[-1].tokens:6}{row}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=1, help="print medians of this many replays")
    parser.add_argument("--policy", action="append", help="default: dense and moira")
    arguments = parser.parse_args()
    text = arguments.file.read_text()
    if len(text) < arguments.turns * PIECE_CHARACTERS:
        parser.error(f"{arguments.file} is too short for {arguments.turns} turns")
    starts = range(0, arguments.turns * PIECE_CHARACTERS, PIECE_CHARACTERS)
    pieces = [text[start : start + PIECE_CHARACTERS] for start in starts]

    stock: list[str | Path] = [BIN / "llama-server", "-m", arguments.model]
    commands = {"-fa on": [*stock, "-fa", "on"], "-fa off": [*stock, "-fa", "off"]}
    for policy in arguments.policy or ["dense", "moira"]:
        commands[policy] = [BIN / "kvskim", "exec", "-p", policy, "--", *stock]

    print("Seconds per turn, and the speed-up over the faster stock setting")
    print("turn tokens" + "".join(f"{name:>18}" for name in commands))
    earlier = [list(replay(commands, pieces)) for _ in range(arguments.rounds - 1)]
    for index, turn in enumerate(replay(commands, pieces)):
        print_turn(index + 1, [*(turns[index] for turns in earlier), turn])


if __name__ == "__main__":
    main()
