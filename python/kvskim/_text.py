"""Users' text files."""

import os
import re
import sys

from ._errors import ArgumentError

STANDARD_INPUT = "-"
MOST_MEGABYTES = 64


def printable(name: str) -> str:
    """A file's name or an argument can be any bytes."""
    return os.fsencode(name).decode(errors="ignore")


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else printable(path)


def read_text(path: str) -> str:
    """UTF-8 text with LF line ends, no byte-order mark and no blank space at its end."""
    name, limit = name_of(path), MOST_MEGABYTES << 20
    try:
        with open(os.dup(sys.stdin.fileno()) if path == STANDARD_INPUT else path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > limit:
        raise ArgumentError(f"{name} is larger than the limit of {MOST_MEGABYTES} MiB")
    if data.startswith(b"%PDF-"):
        raise ArgumentError(
            f"{name} is a PDF. Convert it to text first: pdftotext -layout FILE.pdf FILE.txt"
        )
    try:  # NUL is valid UTF-8, but in a text it means UTF-16
        text = data.replace(b"\0", b"\xff").decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"{name}, line {line}: this is not UTF-8 text; save the file as UTF-8"
        ) from None
    text = re.sub("\r\n?", "\n", text.removeprefix("\ufeff")).rstrip(" \t\n")
    if not text:
        raise ArgumentError(f"{name} is empty")
    return text
