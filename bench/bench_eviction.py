"""Measures memory and time in llama-server under policies that evict, beside dense.

Each server reads one long prompt and generates. Then they take turns at short follow-ups.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from loopback import Server, serve

BUILD = Path(__file__).resolve().parent.parent / "build"
KVSKIM = BUILD / "bin" / "kvskim"
FOLLOW_UPS = 3
FOLLOW_UP_TOKENS = 32
REPLY_TOKENS = 160
# llama.cpp takes the first token from the prompt, kvskim chooses rows for the second, and it pages
# out before the fourth.
SETTLED = 4
TOKENS_PER_SAMPLE = 16


class Turn(NamedTuple):
    first: float  # seconds for that token
    second: float
    fourth: float
    later: float  # the mean of the others
    resident: int  # the most bytes seen meanwhile


def take_turn(server: Server, history: list[int]) -> Turn:
    body = {
        "prompt": history,
        "n_predict": REPLY_TOKENS,
        "ignore_eos": True,
        "temperature": 0,
    }
    arrivals, samples = [time.monotonic()], []
    for event in server.stream("/completion", body):
        if event["stop"]:
            break
        arrivals.append(time.monotonic())
        history.extend(event["tokens"])
        if len(arrivals) % TOKENS_PER_SAMPLE == 0:
            samples.append(server.memory().resident)
    first, second, _, fourth = (arrivals[i + 1] - arrivals[i] for i in range(SETTLED))
    later = (arrivals[-1] - arrivals[SETTLED]) / (len(arrivals) - 1 - SETTLED)
    return Turn(first, second, fourth, later, max(samples))


def report(policy: str, turns: list[Turn], peak: int, dense: list[Turn]) -> None:
    opening, follow_ups = turns[0], turns[1:]
    resident = max(turn.resident for turn in turns)
    saved = max(turn.resident for turn in dense) - resident
    first, second, fourth, later, _ = map(statistics.median, zip(*follow_ups, strict=True))
    print(
        f"\n{policy}\n"
        f"  resident while generating  {resident / 1e6:.0f} MB, {saved / 1e6:.0f} below dense; "
        f"peak RSS {peak / 1e6:.0f} MB\n"
        f"  prompt                     {opening.first:.1f} s\n"
        f"  second and fourth token    {opening.second:.3f} and {opening.fourth:.3f} s; the former "
        f"is {100 * opening.second / opening.first:.2f}% of the prompt's time\n"
        f"  follow-up, tokens 1, 2, 4  {first:.3f}, {second:.3f} and {fourth:.3f} s\n"
        f"  later tokens               {later * 1e3:.1f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=12288)
    parser.add_argument("--policy", action="append", help="default: graphkv,keep=0.1")
    arguments = parser.parse_args()
    policies = arguments.policy or ["graphkv,keep=0.1"]
    context = arguments.tokens + (FOLLOW_UPS + 1) * (FOLLOW_UP_TOKENS + REPLY_TOKENS)
    stock: list[str | Path] = [BUILD / "bin" / "llama-server", "-m", arguments.model]
    stock += ["-c", str(context), "-np", "1", "--cache-ram", "0"]

    with ExitStack() as running:
        archive = running.enter_context(tempfile.TemporaryDirectory(dir=BUILD))
        servers = {}
        for name in ["dense", *policies]:
            policy = name if name == "dense" else f"{name},archive={archive}"
            servers[name] = running.enter_context(
                serve([KVSKIM, "exec", "-p", policy, "--", *stock])
            )
        text = servers["dense"].request("/tokenize", {"content": arguments.file.read_text()})
        if len(text["tokens"]) < context:
            parser.error(f"{arguments.file} is too short for {arguments.tokens} tokens")
        histories: dict[str, list[int]] = {name: [] for name in servers}
        turns: dict[str, list[Turn]] = {name: [] for name in servers}
        start = 0
        for count in [arguments.tokens] + FOLLOW_UPS * [FOLLOW_UP_TOKENS]:
            for name, server in servers.items():
                histories[name] += text["tokens"][start : start + count]
                turns[name].append(take_turn(server, histories[name]))
            start += count
        print(f"A prompt of {arguments.tokens} tokens, and {len(histories['dense'])} in the end")
        for name, server in servers.items():
            report(name, turns[name], server.memory().peak, turns["dense"])


if __name__ == "__main__":
    main()
