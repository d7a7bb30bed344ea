"""The command line of `ask`, and the document that it names."""

import argparse
import math
import sys

from .. import _arguments
from .._errors import ArgumentError, UsageError
from .._text import MOST_MEGABYTES, STANDARD_INPUT, name_of, printable, read_text

USAGE = """kvskim ask -m GGUF -f FILE [options] QUESTION
       kvskim ask -f FILE [options] QUESTION -- llama-server ARGUMENTS..."""
ABOUT = "Answers questions about UTF-8 text. Answers go to stdout, and a report to stderr."
HELP = {
    "file": "a document; give it again for more. - is standard input, which is also the default "
    "if that is not a terminal",
    "question": "a question; give it again for more, each on the same reading",
    "interactive": "then take follow-up questions, a line each (default at a terminal, if no "
    "question is given)",
    "policy": "dense is exact, and auto is faster and smaller (default: KVSKIM_POLICY, or dense)",
    "tokens": "the longest answer (default: 256, or what fits the context)",
    "cache_dir": "keep the reading there, so that the next run starts at once",
    "temperature": "sample the answer (default: 0, which is greedy)",
    "compare": "also time dense, stock llama.cpp with flash attention on and off, and with "
    "--cache-dir the same question after a restart",
    "json": "print a JSON object in place of each answer",
}


def _temperature(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"is '{text}'; it must be a number from 0 up")


def parse(words: list[str]) -> argparse.Namespace:
    parser = _arguments.Parser("ask", USAGE, ABOUT, HELP)
    parser.add("-f", "--file", action="append", default=[])
    parser.add("-q", "--question", metavar="TEXT", action="append", default=[])
    parser.add("-i", "--interactive", action="store_true")
    parser.add("-p", "--policy")
    parser.add("-n", "--tokens", metavar="N", type=_arguments.count(1, 1 << 20))
    parser.add("--cache-dir", metavar="FOLDER")
    parser.add("--temperature", metavar="T", type=_temperature, default=0)
    parser.add("--compare", action="store_true")
    parser.add("--json", action="store_true")
    options = parser.read(words)
    # Beside -q, a bare word is more likely the rest of an unquoted question, or of a glob.
    if len(options.operands) > (not options.question):
        raise UsageError("put each question in quotes, as one argument, and give each file its -f")
    options.question += options.operands
    if sys.stdin.isatty():
        options.interactive |= not options.question
    elif not options.file:
        options.file = [STANDARD_INPUT]
    _check(options)
    options.policy = _arguments.policy(options.policy)
    return options


def _check(options: argparse.Namespace) -> None:
    questions, many = options.question, len(options.question) > 1 or options.interactive
    complete = (options.model or options.server) and options.file and (questions or many)
    for wrong, message in (
        (not complete, "ask needs -m GGUF, -f FILE and a question; see kvskim ask --help"),
        (not all(questions), "a question is empty"),
        (questions != [*map(printable, questions)], "the question is not UTF-8 text"),
        (options.file.count(STANDARD_INPUT) > 1, "standard input can be read only once"),
        (options.cache_dir == "", "--cache-dir needs a folder"),
        (options.compare and many, "--compare times one question, with no -i"),
    ):
        if wrong:
            raise UsageError(message)


def read_document(paths: list[str]) -> str:
    parts: list[str] = []
    for path in paths:
        heading = f"File: {name_of(path)}\n\n" if len(paths) > 1 else ""
        parts.append(heading + read_text(path).lstrip("\n"))
        if sum(len(part.encode()) for part in parts) > MOST_MEGABYTES << 20:
            raise ArgumentError(
                f"the files together are larger than the limit of {MOST_MEGABYTES} MiB"
            )
    return "\n\n".join(parts)
