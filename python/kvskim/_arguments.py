"""What the command lines of `ask` and `eval` share."""

import argparse
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NoReturn

from ._errors import ArgumentError, UsageError
from ._policy import Policy, named_or_default

# For each element.
CACHE_BITS = {"f16": 16, "bf16": 16, "f8_e4m3": 8, "q8_0": 8.5, "q4_0": 4.5}
CACHE_TYPES = ", ".join(CACHE_BITS)
MOST_THREADS = 512  # KVS_MAX_THREADS


def count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"is '{text}'; it must be a whole number from {least} to {most}"
        )

    return parse


def one_of(names: Collection[str], text: str) -> str:
    if text.lower() not in names:
        raise argparse.ArgumentTypeError(f"is '{text}'; choose from {', '.join(names)}")
    return text.lower()


def policy(text: str | None) -> Policy:
    try:
        return named_or_default(text)
    except ArgumentError as error:
        raise UsageError(str(error)) from None


class Parser(argparse.ArgumentParser):
    """Has the options that choose a server. Its result has `server`, the command after `--`, and
    `operands`."""

    def __init__(self, name: str, usage: str, about: str, helps: dict[str, str]) -> None:
        raw = argparse.RawDescriptionHelpFormatter
        super().__init__(f"kvskim {name}", usage, about, formatter_class=raw)
        self._helps = helps | {
            "operands": argparse.SUPPRESS,
            "model": "run this on the CPU, with the llama-server in PATH or else the installed one",
            "threads": "(default: the server's)",
            "cache_type": f"{CACHE_TYPES} (default: f16)",
        }
        self.add("operands", nargs="*")
        self.add("-m", "--model", metavar="GGUF")
        self.add("-t", "--threads", metavar="N", type=count(1, MOST_THREADS))
        self.add("--cache-type", metavar="TYPE", type=partial(one_of, CACHE_BITS))

    def add(self, *names: str, **settings: Any) -> None:
        action = self.add_argument(*names, **settings)
        action.help = self._helps[action.dest]

    def error(self, message: str) -> NoReturn:
        if message.startswith("argument "):
            option, _, message = message.removeprefix("argument ").partition(": ")
            message = f"{option.split('/')[-1]} {message}"
        raise UsageError(message)

    def read(self, words: list[str]) -> argparse.Namespace:
        end = words.index("--") if "--" in words else len(words)
        options, unknown = self.parse_known_intermixed_args(words[:end])
        if unknown:
            self.error(f"unknown option {unknown[0]}; see {self.prog} --help")
        rest = words[end + 1 :]
        options.server = [] if options.model else rest
        options.operands += rest if options.model else []
        return options
