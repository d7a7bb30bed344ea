"""How much of the cache a request reads in llama-server, alone and among others.

The server has its default cache, in which all requests' cells lie mixed.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from loopback import Server, serve

BIN = Path(__file__).resolve().parent.parent / "build" / "bin"
REQUESTS = 4
PROMPT_TOKENS = REPLY_TOKENS = 1024
LONG_PROMPT_TOKENS = 6144
SHORT_REPLY_TOKENS = 64


def completion(prompt: list[int], tokens: int) -> dict[str, Any]:
    # Sampled, since a greedy reply falls into a loop, and a loop is read very sparsely.
    return {"prompt": prompt, "n_predict": tokens, "seed": 1, "ignore_eos": True}


class Trial:
    def __init__(self, server: Server, stats: Path, text: str) -> None:
        self.server, self.stats = server, stats
        tokens = server.request("/tokenize", {"content": text})["tokens"]
        if len(tokens) < REQUESTS * PROMPT_TOKENS + LONG_PROMPT_TOKENS:
            raise SystemExit("the text is too short")
        self.prompts = [tokens[i * PROMPT_TOKENS :][:PROMPT_TOKENS] for i in range(REQUESTS)]
        self.long_prompt = tokens[REQUESTS * PROMPT_TOKENS :][:LONG_PROMPT_TOKENS]

    def complete(self, prompt: list[int], tokens: int = REPLY_TOKENS) -> None:
        self.server.request("/completion", completion(prompt, tokens))

    def bytes_so_far(self) -> tuple[int, int]:
        time.sleep(2.5)  # the file is rewritten every second
        stats = json.loads(self.stats.read_text())
        return stats["bytes_read"], stats["bytes_dense"]

    def four_requests(self, at_once: int) -> float:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(self.complete, self.prompts))
        read, dense = self.bytes_so_far()
        return read / dense

    def first_step_over_later(self) -> float:
        """The first token comes with the prompt, so the first step is the wait for the second."""
        body = completion(self.long_prompt, SHORT_REPLY_TOKENS)
        times = [time.monotonic() for _ in self.server.stream("/completion", body)]
        first, *later = (end - start for start, end in pairwise(times))
        return first / statistics.median(later)

    def read_long_prompt_among_others(self) -> None:
        """One of four requests ends early, and the prompt takes its cells, between the others'."""
        with ExitStack() as others:
            for prompt in self.prompts[1:]:
                stream = self.server.stream("/completion", completion(prompt, REPLY_TOKENS))
                next(others.enter_context(closing(stream)))
            self.complete(self.prompts[0], REPLY_TOKENS // 2)
            self.complete(self.long_prompt, 1)

    def long_prompts_share(self) -> float:
        """The counters are the whole server's, so the prompt is answered again, from its cells."""
        before = self.bytes_so_far()
        self.complete(self.long_prompt, SHORT_REPLY_TOKENS)
        after = self.bytes_so_far()
        return (after[0] - before[0]) / (after[1] - before[1])


@contextmanager
def start(program: Path, arguments: argparse.Namespace) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder) / "stats.json"
        command: list[str | Path] = [program, "exec", "-p", arguments.policy, "--stats", stats]
        with serve([*command, "--", BIN / "llama-server", "-m", arguments.model]) as server:
            yield Trial(server, stats, arguments.text.read_text())


def print_shares(name: str, alone: float, mixed: float) -> None:
    print(f"  {name}: {alone:.1%} alone, {mixed:.1%} mixed, {mixed / alone:.2f} times", flush=True)


def measure(program: Path, arguments: argparse.Namespace) -> None:
    print(program)
    shares = []
    for at_once in (1, REQUESTS):
        with start(program, arguments) as trial:
            shares.append(trial.four_requests(at_once))
    print_shares("four requests", *shares)
    with start(program, arguments) as trial:
        first_step = trial.first_step_over_later()
        alone = trial.long_prompts_share()
    with start(program, arguments) as trial:
        trial.read_long_prompt_among_others()
        print_shares("a long prompt", alone, trial.long_prompts_share())
    print(f"  its first step takes {first_step:.2f} times a later one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--policy", default="skim")
    parser.add_argument("--other", type=Path, help="another build's kvskim, to measure as well")
    arguments = parser.parse_args()
    for program in filter(None, (BIN / "kvskim", arguments.other)):
        measure(program, arguments)


if __name__ == "__main__":
    main()
